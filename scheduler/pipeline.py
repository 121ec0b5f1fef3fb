"""Trains a converted model in stages, on torch's pipeline engine."""

import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import tree_map_only
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.inputs import Inputs, without_cache
from mhc_compile.passes.convert import convert
from mhc_compile.runtime.options import Options, check_count
from mhc_compile.runtime.record import records
from mhc_compile.runtime.training import routing_parameters
from mhc_compile.scheduler import batches, placement
from mhc_compile.scheduler.layers import Layer, find_layers, on_meta
from mhc_compile.scheduler.planning import MAX_COUNT, PipelinePlan, Planner
from mhc_compile.scheduler.stage import Stage


class Pipeline:
    """This rank's stages. Every rank must make the same calls with the same batch. Build it with `pipeline`."""

    def __init__(
        self,
        model: nn.Module,
        planner: Planner,
        plan: PipelinePlan,
        loss_fn: Callable[[Tensor, Any], Tensor],
        groups: tuple[Any, Any],
        device: torch.device,
        init: placement.Initialiser | None,
        priority_write: bool,
    ) -> None:
        self.model, self.plan, self.device, self.loss_fn = model, plan, device, loss_fn
        self._planner, (self._group, self._replicas) = planner, groups
        self._rank = dist.get_rank(self._group)
        self._holders: dict[str, list[int]] = {name: [] for name in planner.parameters}
        self._names = [planner.names(stage.layers) for stage in plan.stages]
        for rank in range(plan.ranks):
            for name in set().union(*(self._names[stage.index] for stage in plan.stages if stage.rank == rank)):
                self._holders[name].append(rank)

        seed = torch.tensor(torch.initial_seed() % 2**31, device=device)
        dist.broadcast(seed, group=self._group, group_src=0)
        placement.keep_only(
            model, {n for n, ranks in self._holders.items() if self._rank in ranks}, device, init, int(seed)
        )
        self._equalise_copies()
        self.stages = {
            stage.index: self._stage(stage.index, priority_write) for stage in plan.stages if stage.rank == self._rank
        }
        self._payloads: dict[str, list[Tensor]] = {}
        self._engines: dict[bool, tuple[str, Any]] = {}

    def _stage(self, index: int, priority_write: bool) -> Stage:
        planned, layers = self.plan.stages[index], self._planner.layers
        for site in (site for i in planned.layers for site in layers[i].sites):
            self.model.get_submodule(site.name).configure(planned.group)  # type: ignore[operator]
        own = {name: p for name, p in self.named_parameters() if name in self._names[index] and p.requires_grad}
        routing = [own.pop(name) for name, _ in routing_parameters(self.model) if name in own]
        stage = Stage(self.model, layers, planned.layers, list(own.values()), routing, self.device, priority_write)
        stage.receives_gradient = planned.bytes_sent > 0
        return stage

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's share, under the model's own names."""
        return ((name, p) for name, p in self.model.named_parameters() if not p.is_meta)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return self.model.named_modules()

    def zero_grad(self) -> None:
        self.model.zero_grad()

    @torch.no_grad()
    def _equalise_copies(self) -> None:
        for name, parameter in self.named_parameters():
            if len(self._holders[name]) > 1:
                parameter.copy_(placement.gather_copies(parameter.detach(), self._holders[name], self._group)[0])
            if self._replicas is not None:
                dist.broadcast(parameter.detach(), group=self._replicas, group_src=0)

    def _check_layers(self, layers: list[Layer]) -> None:
        for stage in self.plan.stages:
            needed = set().union(*(layer.parameters for layer in layers[stage.layers.start : stage.layers.stop]))
            if (
                len(layers) != len(self._planner.layers)
                or layers[stage.layers.start].obstacle
                or (stage.index and needed - self._names[stage.index])
            ):
                raise ValueError("These inputs take another path through the model than the example inputs did.")

    def _engine(self, microbatch: Inputs, backward: bool) -> Any:
        """The engine's buffers have fixed sizes, so a new shape of microbatch gets a new engine."""
        from mhc_compile.scheduler.private_pipelining import RankSchedule

        key = repr(tree_map_only(Tensor, lambda x: (x.shape, x.dtype), microbatch))
        if key not in self._payloads:
            layers = find_layers(self._planner.model, on_meta(microbatch))
            self._check_layers(layers)
            trunks = [facts(layers[stage.layers.start].trunk) for stage in self.plan.stages[1:]]
            wide = [torch.empty(t.shape or (), dtype=t.dtype, device="meta", requires_grad=True) for t in trunks]
            loss = torch.empty((), dtype=torch.float64, device="meta", requires_grad=True)
            self._payloads[key] = [torch.empty(1, dtype=torch.float32, device="meta"), *wide, loss]
        for index, stage in self.stages.items():
            stage.send_dtype = self._payloads[key][index + 1].dtype
        if self._engines.get(backward, ("",))[0] != key:
            self._engines.pop(backward, None)
            engine = RankSchedule(
                self.plan.schedule,
                self.stages,
                self._payloads[key],
                self.plan.microbatches,
                self.device,
                self._group,
                backward,
            )
            self._engines[backward] = key, engine
        return self._engines[backward][1]

    def _run(self, inputs: Inputs, target: Any, backward: bool) -> Tensor:
        count = self.plan.microbatches
        replica, replicas = (0, 1) if self._replicas is None else (self._replicas.rank(), self._replicas.size())
        parts = batches.split(without_cache(self.model, inputs), target, count * replicas)
        parts = tree_map_only(Tensor, lambda x: x.to(self.device), parts[replica * count : (replica + 1) * count])
        engine = self._engine(parts[0][0], backward)
        for stage in self.stages.values():
            stage.microbatches = parts
            stage.loss = lambda output, target: self.loss_fn(output, target).double() / (count * replicas)
        loss = torch.zeros((), dtype=torch.float64, device=self.device) + sum(x.detach() for x in engine.run())
        for group in self._group, self._replicas:
            if group is not None:
                dist.all_reduce(loss, group=group)
        return loss if any(p.dtype == torch.float64 for p in self.parameters()) else loss.float()

    def step(self, *args: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """Runs a batch forward and backward, adds to the gradients, and returns the mean loss of its microbatches.

        Under `torch.no_grad()` it runs forward only.
        """
        if not torch.is_grad_enabled():
            return self._run(Inputs(args, kwargs), target, backward=False)
        copied = {
            n: p
            for n, p in self.named_parameters()
            if p.requires_grad and (self._replicas or len(self._holders[n]) > 1)
        }
        earlier = {name: parameter.grad for name, parameter in copied.items()}  # already summed over the copies
        try:
            for parameter in copied.values():
                parameter.grad = None
            loss = self._run(Inputs(args, kwargs), target, backward=True)
            self._sum_gradients(copied)
        finally:
            for name, parameter in copied.items():
                if (old := earlier[name]) is not None:
                    parameter.grad = old if parameter.grad is None else old.add_(parameter.grad)
        return loss

    def _sum_gradients(self, parameters: dict[str, nn.Parameter]) -> None:
        pending = []
        for name, parameter in parameters.items():
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
            if len(self._holders[name]) > 1:
                grad = torch.stack(placement.gather_copies(grad, self._holders[name], self._group)).sum(0)
            parameter.grad = grad
            if self._replicas is not None:
                pending.append(dist.all_reduce(grad, group=self._replicas, async_op=True))
        for work in pending:
            work.wait()

    @torch.no_grad()
    def evaluate(self, *args: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """The mean loss in eval mode, without gradients."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            return self.step(*args, target=target, **kwargs)
        finally:
            for module, mode in modes.items():
                module.training = mode

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips by the norm of the whole model's gradient, in which a tied weight counts once. Returns that norm."""
        grads = [
            p.grad for name, p in self.named_parameters() if p.grad is not None and self._holders[name][0] == self._rank
        ]
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        squares += sum(
            torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)) ** 2 for g in grads
        )
        dist.all_reduce(squares, group=self._group)
        nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, squares.sqrt())
        return squares.sqrt()

    def state_dict(self) -> dict[str, Any]:
        from mhc_compile.scheduler.checkpoints import own_state

        return own_state(self.model)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes this rank's share from a state dict, which may be the whole model's."""
        self.model.load_state_dict({name: state[name] for name in self.state_dict()}, strict=False)

    def save(self, path: str | Path, optimizer: torch.optim.Optimizer | None = None, **extra: Any) -> None:
        """Writes a checkpoint folder that loads under any partition, or in one process. `load` returns `extra`."""
        from mhc_compile.scheduler import checkpoints

        checkpoints.save(Path(path), self.model, optimizer, extra)

    def load(self, path: str | Path, optimizer: torch.optim.Optimizer | None = None) -> dict[str, Any]:
        from mhc_compile.scheduler import checkpoints

        return checkpoints.load(Path(path), self.model, optimizer)


def _default_device() -> torch.device:
    on_gpu = "nccl" in dist.get_backend() if dist.is_initialized() else torch.cuda.is_available()
    if not (on_gpu and torch.cuda.is_available()):
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def pipeline(
    model: nn.Module,
    example_inputs: Any,
    schedule: str = "1f1b",
    microbatches: int = 8,
    *,
    loss_fn: Callable[[Tensor, Any], Tensor],
    mesh: Any = None,
    device: torch.device | str | None = None,
    init: placement.Initialiser | None = None,
    timeout: float = 600,
    priority_write: bool = False,
    **settings: Any,
) -> Pipeline:
    """Builds this rank's stages from `model`, which keeps only this rank's weights. Start the job with torchrun.

    Args:
        model: a converted model, which may be on the meta device. A plain one is converted with the default options.
        example_inputs: one whole batch, as a tuple or dict.
        loss_fn: takes the model's main output and the target of one microbatch.
        mesh: a `DeviceMesh` with a dimension "pp", and optionally another for data parallelism.
        init: gives values to one module that was on the meta device. By default, the model's own initialisers.
        timeout: seconds to wait for another rank, if this call starts the process group.
        priority_write: on CUDA, runs each stage's last write on a high-priority stream.
        settings: `memory_cap`, `costs`, `cuts` and `hardware`, as for `plan_pipeline`.
    """
    if not (dist.is_initialized() or "WORLD_SIZE" in os.environ):
        raise RuntimeError("There is no process group. Start the script with torchrun.")
    names = () if mesh is None else mesh.mesh_dim_names or ("pp",)[: mesh.ndim == 1]
    if mesh is not None and ("pp" not in names or len(names) > 2):
        raise ValueError(f'mesh needs a dimension named "pp" and at most one other, not {names}.')
    sizes = dict(zip(names, mesh.shape, strict=True)) if names else {}
    ranks = sizes.pop("pp", None) or (dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"]))
    check_count("microbatches", microbatches, 1, MAX_COUNT)
    planner = Planner(model, example_inputs, microbatches * max(sizes.values(), default=1))
    plan = planner.plan(ranks, microbatches, schedule, **settings)
    if init is None and any(parameter.is_meta for parameter in model.parameters()):
        init = placement.default_initialiser(model)
    if not records(model):
        place = next(model.parameters()).device
        example, _ = batches.split(without_cache(model, Inputs.of(example_inputs)), None, microbatches)[0]
        convert(model, tree_map_only(Tensor, lambda x: x.to(place), example), Options())

    device = _default_device() if device is None else torch.device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device if device.index is not None else torch.cuda.current_device())
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
    group = dist.group.WORLD if mesh is None else mesh.get_group(names.index("pp"))
    replicas = next((mesh.get_group(name) for name in sizes), None)
    return Pipeline(model, planner, plan, loss_fn, (group, replicas), device, init, priority_write)
