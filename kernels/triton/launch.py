"""Runs a step's plan. It is made and compiled once for its shapes, so a call only allocates and launches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.kernels.private_torch import dense, is_lazy
from mhc_compile.kernels.spec import Spec, decode
from mhc_compile.kernels.steps import DoesNotFit, Settings
from mhc_compile.kernels.triton import generate, targets, tuned
from mhc_compile.kernels.triton.plan import Buffer, Chooser, Launch, LaunchPlan, Tiled
from mhc_compile.kernels.triton.races import racing_rings
from mhc_compile.kernels.triton.tiles import Tile, ceil_div

Results = Sequence[Buffer | None]
Signature = tuple[tuple[torch.Size, torch.dtype, torch.device] | None, ...]
_SCRATCH_ALIGNMENT = 256


class StepCall(NamedTuple):
    """One call of a step, without its data."""

    lay_out: Callable[..., Results]
    """Takes a plan, the settings and a buffer or None for each input. Adds the launches, and returns the results."""
    settings: Settings
    signature: Signature

    def plan(self, target: targets.Target, chooser: Chooser) -> tuple[LaunchPlan, Results, Results]:
        """The plan, its inputs and its results."""
        inputs = [entry and Buffer(tuple(entry[0]), entry[1]) for entry in self.signature]
        assert inputs[0] is not None
        plan = LaunchPlan(_maths_only(self.settings.text), inputs[0], target, chooser)
        return plan, inputs, self.lay_out(plan, self.settings, *inputs)

    def case(self, target: targets.Target) -> str:
        """What a tuned tile was checked for: all that decides the step's kernels, but for the norm's eps."""
        plan, inputs, _ = self.plan(target, own_tile)
        dtypes = " ".join(str(buffer and buffer.dtype) for buffer in inputs)
        settings = self.settings._replace(text=plan.spec.text, norm_eps=0)
        return f"{self.lay_out.__name__} {plan.width} few={plan.problem.few} {tuple(settings)} {dtypes}"


@lru_cache
def _maths_only(text: str) -> Spec:
    return replace(decode(text), kernels="triton", group=1)


def own_tile(form: str, tile: Tile, free: str) -> Tile:
    return tile


def _unpipelined(form: str, tile: Tile, free: str) -> Tile:
    return tile._replace(stages=1)


def compiler_options(tile: Tile) -> dict[str, Any]:
    return {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}  # Triton 3.10 turns it off


def _descriptor(operand: Tiled, base: Any) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    rows = operand.buffer.numel // operand.width
    return TensorDescriptor(base, [rows, operand.width], [operand.width, 1], list(operand.block))


def _arguments(launch: Launch, value: Callable[[Buffer], Any]) -> list[Any]:
    operands = launch.operands.values()
    return [*(_descriptor(x, value(x.buffer)) if isinstance(x, Tiled) else value(x) for x in operands), *launch.sizes]


@cache
def _races(compiled: Any) -> bool:
    return bool(racing_rings(compiled.asm["ttgir"]))


def compiled_for(launch: Launch) -> Any:
    """The launch's kernel, built for the current GPU and loaded there."""
    function, kernel = generate.load(launch.kernel), launch.kernel
    where = f"the kernel {kernel.name} on {kernel.problem.target.name}"
    try:
        compiled = function.warmup(*_arguments(launch, lambda x: x), grid=launch.grid, **compiler_options(kernel.tile))
        compiled[launch.grid]  # loads it, which checks its shared memory and its threads
    except Exception as error:  # each of Triton's stages raises an error of its own
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise DoesNotFit(f"Triton could not build {where} ({cause[0][:200]})") from error
    if kernel.problem.target.hopper and _races(compiled):
        raise DoesNotFit(f"Triton built {where} with a race")
    return compiled


class _Program:
    """A plan, bound to compiled kernels. Operands are passed as addresses, and the scratch shares one allocation."""

    def __init__(self, device: torch.device, plan: LaunchPlan, inputs: Results, results: Results) -> None:
        from triton.runtime import driver

        operands = [operand for launch in plan.launches for operand in launch.operands.values()]
        described = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Tiled)))
        allocated = list(dict.fromkeys(x for x in (*results, *(d.buffer for d in described)) if x and x not in inputs))
        tensors: list[Any] = [*inputs, *allocated, None]
        scratch = list(dict.fromkeys(x for x in operands if isinstance(x, Buffer) and x not in tensors))

        self.device, self.index, self.driver = device, driver.active.get_current_device(), driver.active
        self.allocations = [(buffer.shape, buffer.dtype) for buffer in allocated]
        self.offsets, self.scratch_bytes = list[int](), 0
        for buffer in scratch:
            self.offsets.append(self.scratch_bytes)
            self.scratch_bytes += ceil_div(buffer.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self.descriptors = [(_descriptor(d, d.buffer), tensors.index(d.buffer)) for d in described]
        self.results = [tensors.index(buffer) if buffer else -1 for buffer in results]

        values, self.sizes, self.launches = [*tensors, *scratch, *described], list[int](), []
        for launch in plan.launches:
            first_size = len(values) + len(self.sizes)
            self.sizes += launch.sizes
            places = [*map(values.index, launch.operands.values()), *range(first_size, first_size + len(launch.sizes))]
            self.launches.append((compiled_for(launch)[launch.grid], itemgetter(*places)))

    def __call__(self, inputs: Sequence[Tensor | None]) -> list[Any]:
        device, empty = self.device, torch.empty
        if self.driver.get_current_device() != self.index:
            with targets.made_current(device):
                return self(inputs)
        tensors = [*inputs, *[empty(shape, dtype=dtype, device=device) for shape, dtype in self.allocations], None]
        values: list[Any] = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        for i, tensor in enumerate(inputs):  # kernels take contiguous tensors that start on a 16-byte boundary
            if tensor is not None and (values[i] % 16 or not tensor.is_contiguous() or is_lazy(tensor)):
                tensors[i] = copy = empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
                values[i] = copy.data_ptr()
        if self.offsets:
            scratch = empty(self.scratch_bytes, dtype=torch.uint8, device=device)
            start = scratch.data_ptr()
            values += [start + offset for offset in self.offsets]
        for checked, i in self.descriptors:  # a copy skips the checks, which depend on the shapes alone
            descriptor = object.__new__(type(checked))
            descriptor.__dict__ = {**checked.__dict__, "base": tensors[i]}
            values.append(descriptor)
        values += self.sizes
        stream = self.driver.get_current_stream(self.index)
        for run, pick in self.launches:
            run(*pick(values), stream=stream)
        return [tensors[i] for i in self.results]


def _interpret(
    device: torch.device, plan: LaunchPlan, inputs: Results, results: Results, given: Sequence[Any]
) -> list[Any]:
    """New memory is filled with NaN, so that an element that no kernel writes cannot pass for a result."""
    tensors = {x: dense(t.detach()).clone() for x, t in zip(inputs, given, strict=True) if x}

    def tensor_for(buffer: Buffer) -> Tensor:
        if buffer not in tensors:
            tensors[buffer] = torch.full(buffer.shape, torch.nan, dtype=buffer.dtype, device=device)
        return tensors[buffer]

    for launch in plan.launches:
        generate.load(launch.kernel)[launch.grid](*_arguments(launch, tensor_for))
    return [buffer and tensor_for(buffer) for buffer in results]


def program_for(step: StepCall, choosers: Sequence[Chooser] | None = None) -> Callable[[Sequence[Any]], list[Any]]:
    """Tries tiles until the kernels fit: by default the tuned ones, the forms' own, then those without pipelining."""
    devices = list(dict.fromkeys(entry[2] for entry in step.signature if entry))
    if len(devices) > 1:
        raise RuntimeError(f"A site got tensors on {devices[0]} and on {devices[1]}. They must be on one device.")
    [device], target = devices, targets.target_for(devices[0])
    assert isinstance(target, targets.Target)
    if target.interpreted:
        return partial(_interpret, device, *step.plan(target, choosers[0] if choosers else own_tile))
    *earlier, last = choosers or [*tuned.choosers(device, partial(step.case, target)), own_tile, _unpipelined]
    with targets.made_current(device):
        for chooser in earlier:
            try:
                return _Program(device, *step.plan(target, chooser))
            except DoesNotFit:
                continue
        return _Program(device, *step.plan(target, last))


@lru_cache(maxsize=4096)
def _cached_program(lay_out: Callable[..., Results], settings: Settings, signature: Signature) -> Any:
    step = StepCall(lay_out, settings, signature)
    if not targets.trials:
        return program_for(step)
    chooser, steps = targets.trials[-1]
    steps.append(step)
    return program_for(step, [chooser])


@contextmanager
def trying(tiles: dict[str, Tile]) -> Iterator[list[StepCall]]:
    """Runs with these tiles and otherwise the forms' own, whether they fit or not. Collects the steps that it plans."""
    targets.trials.append((tuned.chooser_of(tiles), []))
    _cached_program.cache_clear()
    try:
        yield targets.trials[-1][1]
    finally:
        targets.trials.pop()
        _cached_program.cache_clear()


targets.on_change += [_cached_program.cache_clear, _races.cache_clear]
tuned.on_store.append(_cached_program.cache_clear)


def signature_of(inputs: Sequence[Tensor | None]) -> Signature:
    return tuple([None if x is None else (x.shape, x.dtype, x.device) for x in inputs])


def run(lay_out: Callable[..., Results], settings: Settings, inputs: Sequence[Any]) -> list[Any]:
    """The first input gives the tokens, the width and the streams' dtype."""
    if not inputs[0].is_meta:
        return _cached_program(lay_out, settings, signature_of(inputs))(inputs)
    target: Any = targets.target_for(inputs[0].device)
    plan, _, results = StepCall(lay_out, settings, signature_of(inputs)).plan(target, own_tile)
    targets.dry_launches().extend(plan.launches)
    return [buffer and torch.empty(buffer.shape, dtype=buffer.dtype, device="meta") for buffer in results]
