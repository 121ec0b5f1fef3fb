"""Checks the kernels of a kind of site on the present GPU, and times the neighbours of their tiles."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.kernels.private_torch import TorchDispatchMode, tree_leaves, tree_map_only
from mhc_compile.kernels.spec import Spec, decode
from mhc_compile.kernels.steps import DoesNotFit
from mhc_compile.kernels.triton import launch, survey, targets, tuned
from mhc_compile.kernels.triton.tiles import Tile, neighbours

REPEATS = 30
DECODING_TOKENS = 8
TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_LEAST_GAIN = 0.01
"""A smaller one may be noise."""


class Workload(NamedTuple):
    spec: Spec
    width: int
    norm: str
    dtype: torch.dtype
    """Of the streams."""
    trunk_dtype: torch.dtype
    branch_dtype: torch.dtype


class OpCall(NamedTuple):
    """One call of a step's op."""

    op: Any
    arguments: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.op.name().removeprefix("mhc::")

    def __call__(self, kernels: str = "triton") -> list[Tensor]:
        text, *rest = self.arguments
        results = self.op(replace(decode(text), kernels=kernels).text, *rest)
        return results[:-2] if self.name == "read_forward" else results  # z and stats are each engine's own


class Finding(NamedTuple):
    step: str
    case: str
    tokens: int
    fault: str = ""
    """How the forms' own tiles failed their check, if they did."""
    tiles: dict[str, Tile] = {}  # noqa: RUF012
    seconds_before: float | None = None
    seconds: float | None = None


class _Recorder(TorchDispatchMode):
    """Keeps the first call of each kind."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, OpCall] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "mhc":
            kind = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves(args)]
            self.calls.setdefault(repr([func, kind]), OpCall(func, tree_map_only(Tensor, Tensor.detach, args)))
        return func(*args, **kwargs or {})


def calls_of(workload: Workload, device: torch.device, tokens: int) -> list[OpCall]:
    """The steps that such sites take in training and in decoding, through the backend and eagerly, on random values."""
    spec, width, norm, dtype, trunk_dtype, branch_dtype = workload
    settings: dict[str, Any] = dict(device=device, norm=norm, trunk_dtype=trunk_dtype, branch_dtype=branch_dtype)
    with _Recorder() as recorder:
        for count, backward in (tokens, True), (DECODING_TOKENS, False):
            for fused in True, False:
                sites = max(3, spec.group) if fused and backward else 2
                survey.run_chain(
                    spec,
                    width,
                    dtype,
                    tokens=count,
                    fused=fused,
                    sites=sites,
                    backward=backward,
                    random=True,
                    **settings,
                )
    return list(recorder.calls.values())


def fault_of(call: OpCall, want: list[Tensor]) -> str:
    """Why the kernels' results cannot be trusted, if they cannot."""
    got = call()
    tolerance = max(TOLERANCE[x.dtype] for x in (*tree_leaves(call.arguments), *got) if isinstance(x, Tensor))
    for ours, theirs in zip(got, want, strict=True):
        error = float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp_min(1e-30))
        if not error <= tolerance * (10 if ours.numel() <= 3 else 1):  # alpha's gradients are sums that mostly cancel
            return f"it is {error:.1e} away from the PyTorch path"
    if not all(all(map(torch.equal, call(), got)) for _ in range(REPEATS)):
        return "its results differ from run to run"
    return ""


def seconds_of(call: OpCall, device: torch.device) -> float:
    """On a GPU, in a CUDA graph, which leaves the host out."""
    if targets.is_gpu(device):
        from triton.testing import do_bench_cudagraph

        return 1e-3 * do_bench_cudagraph(call, rep=3, return_mode="median")
    call()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _candidates(step: launch.StepCall, target: targets.Target) -> list[tuple[str, Tile]]:
    """The likeliest tile of each form comes first."""
    ranked: dict[tuple[str, Tile], int] = {}

    def note(form: str, tile: Tile, free: str) -> Tile:
        ranked.update({(form, other): rank for rank, other in enumerate(neighbours(tile, free))})
        return tile

    step.plan(target, note)
    return sorted(ranked, key=ranked.__getitem__)


def _built(
    step: launch.StepCall, device: torch.device, candidates: list[tuple[str, Tile]], deadline: float
) -> list[Any]:
    """Compiles the candidates side by side. Returns those that were done by the deadline."""
    target: Any = targets.target_for(device)

    def build(form: str, tile: Tile) -> None:
        with suppress(DoesNotFit), targets.made_current(device):
            for each in () if target.interpreted else step.plan(target, tuned.chooser_of({form: tile}))[0].launches:
                launch.compiled_for(each)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(build, *candidate) for candidate in candidates]
        wait(jobs, max(0.0, deadline - time.monotonic()))
        pool.shutdown(cancel_futures=True)
    return [candidate for candidate, job in zip(candidates, jobs, strict=True) if not job.cancelled()]


def tune(call: OpCall, device: torch.device, deadline: float) -> Finding:
    """Checks the forms' own tiles. Until the deadline, takes each neighbour that is faster and passes too."""
    target: Any = targets.target_for(device)
    want = call("torch")
    with launch.trying({}) as steps:
        try:
            fault = fault_of(call, want)
        except DoesNotFit as error:
            fault = str(error)
        step = steps[-1]
        finding = Finding(call.name, step.case(target), step.plan(target, launch.own_tile)[0].tokens, fault)
        if fault or time.monotonic() > deadline:
            return finding
        seconds = seconds_of(call, device)
    finding = finding._replace(seconds_before=seconds)
    for form, tile in _built(step, device, _candidates(step, target), deadline):
        tiles = finding.tiles | {form: tile}
        with suppress(DoesNotFit), launch.trying(tiles):
            if (faster := seconds_of(call, device)) < seconds * (1 - _LEAST_GAIN) and not fault_of(call, want):
                finding, seconds = finding._replace(tiles=tiles), faster
    return finding._replace(seconds=seconds)


def tune_all(
    workloads: list[Workload],
    device: torch.device,
    seconds: float,
    tokens: int | None,
    progress: Callable[[float], Any],
) -> Iterator[Finding]:
    """Gives each step an equal share of the time that is left, and stores each winner as it is found."""
    end = time.monotonic() + seconds
    for done, workload in enumerate(workloads):
        count = tokens or min(16384, max(1024, 2**24 // workload.width))  # streams that no cache holds
        with targets.made_current(device):
            calls = calls_of(workload, device, count)
            for i, call in enumerate(calls):
                now, left = time.monotonic(), len(calls) * (len(workloads) - done) - i
                finding = tune(call, device, now + (end - now) / left)
                if finding.fault or finding.seconds:
                    tuned.store(device, {finding.case: finding.tiles})
                progress((done + (i + 1) / len(calls)) / len(workloads))
                yield finding
