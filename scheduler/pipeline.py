"""Trains a converted model in stages, on torch's pipeline engine."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import tree_map_only
from mhc_compile.passes.capture.inputs import Inputs, without_cache
from mhc_compile.passes.convert import convert
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.options import Options, check_count
from mhc_compile.runtime.record import records
from mhc_compile.scheduler import batches, initialising, placement, sharding
from mhc_compile.scheduler.copies import Copies
from mhc_compile.scheduler.layers import Chain
from mhc_compile.scheduler.meshes import Ranks
from mhc_compile.scheduler.objective import Objective, takes_outputs
from mhc_compile.scheduler.payloads import Form, Payload
from mhc_compile.scheduler.planning import MAX_COUNT, PipelinePlan, Planner
from mhc_compile.scheduler.stage import Stage, Step


class Pipeline:
    """This rank's stages. Every rank must make the same calls with the same batch. Build it with `pipeline`."""

    def __init__(
        self,
        model: nn.Module,
        planner: Planner,
        plan: PipelinePlan,
        objective: Objective,
        ranks: Ranks,
        device: torch.device,
        init: initialising.Initialiser | None,
        tp_plan: Any,
    ) -> None:
        self.model, self.plan, self.device = model, plan, device
        self._planner, self._objective, self._ranks, self._steps = planner, objective, ranks, 0
        self._names = [planner.names(stage.layers) for stage in plan.stages]
        own = [stage for stage in plan.stages if stage.rank == ranks.place("pp")]
        holders = {n: sorted({s.rank for s in plan.stages if n in self._names[s.index]}) for n in planner.parameters}
        self._copies = Copies(model, holders, ranks, device)
        self._seed = self._copies.agreed(torch.initial_seed() % 2**31)

        if fresh := placement.keep_only(model, set().union(*(self._names[stage.index] for stage in own)), device):
            initialising.initialise(model, fresh, init, self._seed)
        self._copies.equalise()
        if tp_plan is not None:
            sharding.apply_tensor_plan(model, ranks.tensor_mesh, tp_plan)
        layers = [planner.layers[i].parameters for stage in own for i in stage.layers]
        self._shards = sharding.Shards(model, layers, ranks.mesh[tuple(ranks.data)]) if ranks.sharded else None

        self.stages = {s.index: Stage(model, s.index, s.layers, self._names[s.index], device) for s in own}
        for planned in own:
            stage, sites = (
                self.stages[planned.index],
                [site for i in planned.layers for site in planner.layers[i].sites],
            )
            connections = [
                m for site in sites for m in model.get_submodule(site.name).modules() if isinstance(m, Connection)
            ]
            for connection in connections:
                connection.configure(planned.group)
            stage.sends_away, stage.is_compiled = planned.bytes_sent > 0, not planner.splits_backward
            stage.lane = ranks.place("tp") if any(connection.split_tokens for connection in connections) else 0
        self._engines: dict[bool, tuple[Any, list[Payload], Any]] = {}

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's share, under the model's own names."""
        return self._copies.named_parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return self.model.named_modules()

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def _check_layers(self, chain: Chain) -> None:
        layers = chain.layers
        for stage in self.plan.stages:
            needed = set().union(*(layer.parameters for layer in layers[stage.layers.start : stage.layers.stop]))
            if (
                len(layers) != len(self._planner.layers)
                or layers[stage.layers.start].obstacle
                or (stage.index and needed - self._names[stage.index])
            ):
                raise ValueError("These inputs take another path through the model than the example inputs did.")

    def _payloads(self, step: Step) -> list[Payload]:
        """What each stage but the last sends. Only a run can tell what a tensor-parallel plan makes of it."""
        from mhc_compile.passes.capture.untouched import untouched

        payloads, mesh = list[Payload](), self._ranks.tensor_mesh
        for planned in self.plan.stages[:-1]:
            carried = [each.node for layer in step.layers[: planned.layers.stop] for each in layer.carried]
            forms: list[Any] = [list(map(Form.of, [step.layers[planned.layers.stop].trunk, *carried]))]
            if mesh is not None:
                if stage := self.stages.get(planned.index):
                    given = payloads[-1].unpack(*payloads[-1].blanks(self.device)) if payloads else (None, [])
                    stage.step, is_compiled, stage.is_compiled = step, stage.is_compiled, False
                    with untouched(self.model, self.model.training):
                        streams, made = stage.run(0, *given)
                    stage.is_compiled, forms[0] = is_compiled, list(map(Form.of, [streams, *made]))
                    stage.tapped.clear()  # the hooks of that run are gone
                group = self._ranks.group("pp")
                dist.broadcast_object_list(forms, group=group, group_src=planned.rank, device=self.device)
            payloads.append(Payload(forms[0][0], forms[0][1:], mesh))
        return payloads

    def _engine(self, step: Step, backward: bool) -> tuple[list[Payload], Any]:
        """The engine's payloads have fixed sizes, so a new shape of microbatch gets a new engine."""
        from mhc_compile.scheduler.private_pipelining import RankSchedule

        key = batches.signature(step.microbatches[0][0]), self.model.training
        if self._engines.get(backward, ("",))[0] != key:
            payloads = self._payloads(step)
            start = torch.empty(1, dtype=torch.float32, device="meta")
            loss = torch.empty((), dtype=torch.float64, device="meta", requires_grad=True)
            blanks = [(start,), *(payload.blanks("meta") for payload in payloads), (loss,)]
            schedule, count, group = self.plan.schedule, self.plan.microbatches, self._ranks.group("pp")
            engine = RankSchedule(schedule, self.stages, blanks, count, self.device, group, backward)
            self._engines[backward] = key, payloads, engine
        return self._engines[backward][1:]

    def _run(self, inputs: Inputs, target: Any, backward: bool) -> Tensor:
        count, data = self.plan.microbatches, self._ranks.data
        everyones = batches.split(without_cache(self.model, inputs), target, count * self._ranks.size(*data))
        chain = self._planner.chains(everyones[0][0])[self.model.training]
        self._check_layers(chain)
        self._objective.check(chain, target)
        own = range(self._ranks.place(*data) * count, (self._ranks.place(*data) + 1) * count)
        parts = tree_map_only(Tensor, lambda x: x.to(self.device), everyones[own.start : own.stop])
        seeds = [hash((self._seed, self._steps, number)) % 2**63 for number in own]
        self._steps += backward
        is_last = len(self.plan.stages) - 1 in self.stages
        changes, loss_of = self._objective.for_batch(chain, everyones, self.model.training) if is_last else (None, None)
        step = Step(chain.layers, [], parts, seeds, changes, loss_of)
        payloads, engine = self._engine(step, backward)
        for stage in self.stages.values():
            stage.step = step._replace(payloads=payloads)
        with self._copies.summing(len(everyones)) if backward else nullcontext():
            results = engine.run(self._ranks.group("pp"))
        loss = torch.zeros((), dtype=torch.float64, device=self.device) + sum(x.detach() for x in results)
        for name in "pp", *data:
            dist.all_reduce(loss, group=self._ranks.group(name))
        loss /= len(everyones)
        return loss if any(p.dtype == torch.float64 for p in self.parameters()) else loss.float()

    def step(self, *args: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """Runs a batch forward and backward, adds to the gradients, and returns its loss.

        Under `torch.no_grad()` it runs forward only.
        """
        with self._shards.gathered(self.device) if self._shards else nullcontext():
            return self._run(Inputs(args, kwargs), target, torch.is_grad_enabled())

    @torch.no_grad()
    def evaluate(self, *args: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """The loss in eval mode, without gradients."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            return self.step(*args, target=target, **kwargs)
        finally:
            for module, mode in modes.items():
                module.training = mode

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips by the norm of the whole model's gradient, in which a tied weight counts once. Returns that norm."""
        norm = self._copies.gradient_norm()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for parameter in self.parameters():
            if parameter.grad is not None:
                sharding.local(parameter.grad).mul_(factor)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """This rank's weights, and the buffers of the layers that it is the first to run."""
        first: dict[str, int] = {}
        for stage in self.plan.stages:
            for name in (name for i in stage.layers for name in self._planner.layers[i].buffers):
                first.setdefault(name, stage.rank)
        rank, state = self._ranks.place("pp"), self.model.state_dict()
        return {
            name: value for name, value in state.items() if placement.is_here(value) and first.get(name, rank) == rank
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes this rank's share from a state dict, which may be the whole model's."""
        present = {name: value for name, value in self.model.state_dict().items() if placement.is_here(value)}
        names = self.state_dict().keys() | (present.keys() & state.keys())
        self.model.load_state_dict({name: sharding.like(state[name], present[name]) for name in names}, strict=False)

    def save(self, path: str | Path, optimizer: torch.optim.Optimizer | None = None, **extra: Any) -> None:
        """Writes a checkpoint folder that loads under any partition, or in one process. `load` returns `extra`."""
        from mhc_compile.scheduler import checkpoints

        state = self.state_dict() | {checkpoints.DRAWS: (self._seed, self._steps)}
        checkpoints.save(Path(path).resolve(), self.model, state, optimizer, extra)

    def load(self, path: str | Path, optimizer: torch.optim.Optimizer | None = None) -> dict[str, Any]:
        from mhc_compile.scheduler import checkpoints

        extra, draws = checkpoints.load(Path(path).resolve(), self.model, optimizer)
        self._seed, self._steps = draws or (self._seed, self._steps)
        return extra


def pipeline(
    model: nn.Module,
    example_inputs: Any,
    schedule: str = "1f1b",
    microbatches: int = 8,
    *,
    loss_fn: Callable[..., Tensor] | None = None,
    mesh: Any = None,
    tp_plan: Any = None,
    compile: bool = False,
    device: torch.device | str | None = None,
    init: initialising.Initialiser | None = None,
    timeout: float = 600,
    priority_write: bool = False,
    **settings: Any,
) -> Pipeline:
    """Builds this rank's stages from `model`, which keeps only this rank's weights. Start the job with torchrun.

    Args:
        model: a converted model, which may be on the meta device. A plain one is converted with the default options.
        example_inputs: one whole batch, as a tuple or dict.
        loss_fn: takes the model's main output and the target of one microbatch and, if it has a parameter `outputs`,
            all that the model returns. By default the loss is the model's own.
        mesh: a `DeviceMesh` with a dimension "pp". "fsdp" shards, "tp" is for `tp_plan`, and another name replicates.
        tp_plan: the plain model's plan for `parallelize_module`, or a function of the model and the "tp" mesh.
        compile: whether the stages' blocks go through the "mhc" backend.
        init: gives values to one module that was on the meta device. By default, the model's own initialisers.
        timeout: seconds to wait for another rank, if this call starts the process group.
        priority_write: on CUDA, runs each eager stage's last write on a high-priority stream.
        settings: `memory_cap`, `costs`, `cuts` and `hardware`, as for `plan_pipeline`.
    """
    if not (dist.is_initialized() or "WORLD_SIZE" in os.environ):
        raise RuntimeError("There is no process group. Start the script with torchrun.")
    ranks = Ranks(mesh)
    if (tp_plan is None and ranks.size("tp") > 1) or (tp_plan is not None and ranks.tensor_mesh is None):
        raise ValueError('tp_plan and a mesh dimension "tp" go together.')
    check_count("microbatches", microbatches, 1, MAX_COUNT)
    planner = Planner(model, example_inputs, microbatches * ranks.size(*ranks.data), takes_outputs(loss_fn))
    planner.shards, planner.splits_backward = ranks.size(*ranks.sharded), not compile
    objective = Objective(loss_fn, planner.model)
    objective.check(planner.chain, None)
    plan = planner.plan(ranks.size("pp"), microbatches, schedule, **settings)
    if not records(model):
        place = next(model.parameters()).device
        example, _ = batches.split(without_cache(model, Inputs.of(example_inputs)), None, microbatches)[0]
        convert(model, tree_map_only(Tensor, lambda x: x.to(place), example), Options())

    device = ranks.default_device() if device is None else torch.device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device if device.index is not None else torch.cuda.current_device())
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
    result = Pipeline(model, planner, plan, objective, ranks, device, init, tp_plan)
    for stage in result.stages.values() if priority_write and device.type == "cuda" else ():
        stage.write_with_priority()
    return result
