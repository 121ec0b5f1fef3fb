"""The GPU that kernels are made for, and what it cannot run. Nothing here imports Triton until a GPU is in use."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from mhc_compile.kernels.spec import MAX_STREAMS, Spec


class Target(NamedTuple):
    backend: str
    arch: int | str
    processors: int
    interpreted: bool = False
    coarse: bool = False
    """Whether tiles are made large, because the interpreter's time follows the number of programs."""

    @property
    def name(self) -> str:
        return f"sm_{self.arch}" if self.backend == "cuda" else str(self.arch)

    @property
    def hopper(self) -> bool:
        return self.arch == 90

    @property
    def blackwell(self) -> bool:
        """The data-centre kind, with tensor memory."""
        return self.arch in (100, 103)

    @property
    def roomy(self) -> bool:
        """Whether a program may take more than 100 KiB of shared memory."""
        return self.arch == 80 or self.hopper or self.blackwell

    @property
    def tensor_cores(self) -> bool:
        """Whether Triton uses them. Before sm_80 its products are plain multiply-adds."""
        return not isinstance(self.arch, int) or self.arch >= 80


TARGETS = {
    target.name: target
    for target in [
        *(Target("cuda", *card) for card in [(75, 40), (80, 108), (86, 82), (90, 132), (100, 148), (120, 170)]),
        Target("hip", "gfx90a", 104),
        Target("hip", "gfx942", 304),
    ]
}
"""A T4, A100, RTX 3090, H100, B200, RTX 5090, MI210 and MI300X."""

INTERPRETER = Target("cuda", 90, 2, interpreted=True, coarse=True)

on_change: list[Callable[[], None]] = []
"""Each forgets what it worked out for the present GPUs."""

trials: list[tuple[Any, list[Any]]] = []
"""While tiles are being tried: what chooses them, and the steps planned so far."""

_assumed: list[Target] = []
_dry_runs: list[tuple[Target, list[Any]]] = []


def changed() -> None:
    _found_on.cache_clear()
    for forget in on_change:
        forget()


@contextmanager
def assume(target: Target) -> Iterator[None]:
    """Plans for `target` in the interpreter, which then runs that GPU's own forms and tiles."""
    _assumed.append(target._replace(interpreted=True))
    changed()
    try:
        yield
    finally:
        _assumed.pop()
        changed()


@contextmanager
def dry_run(target: Target) -> Iterator[list[Any]]:
    """Collects the launches that steps on the meta device would make on `target`."""
    _dry_runs.append((target, []))
    try:
        yield dry_launches()
    finally:
        _dry_runs.pop()


def is_dry_run() -> bool:
    return bool(_dry_runs)


def dry_launches() -> list[Any]:
    return _dry_runs[-1][1]


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton compiles for, and launches on, the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def _found_on(device: torch.device) -> Target | str:
    """The target, or why there is none."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return _assumed[-1] if _assumed else INTERPRETER
    from triton.runtime import driver

    off_gpu = f"the streams are on {device}, and Triton needs a GPU or TRITON_INTERPRET=1 set before Python starts"
    try:
        with made_current(device):
            if driver.active.get_active_torch_device().type != device.type:
                return off_gpu
            gpu = driver.active.get_current_target()
            properties = driver.active.utils.get_device_properties(driver.active.get_current_device())
    except Exception as error:  # such as no C compiler, which Triton needs for its driver
        return f"Triton's driver did not start ({error})" if is_gpu(device) else off_gpu
    return Target(gpu.backend, gpu.arch, properties["multiprocessor_count"])


def target_for(device: torch.device) -> Target | str:
    if device.type == "meta":
        return _dry_runs[-1][0] if _dry_runs else "the model is on the meta device"
    return _found_on(device)


def unfit(spec: Spec, dtype: torch.dtype) -> str:
    """Why no GPU has kernels for such a site, if none has."""
    if dtype not in (torch.bfloat16, torch.float16, torch.float32) or not 2 <= spec.streams <= MAX_STREAMS:
        return f"the kernels take 2 to {MAX_STREAMS} streams in bf16, fp16 or fp32, not {spec.streams} in {dtype}"
    return "" if spec.definition.triton_mix else f"the variant {spec.variant!r} has no kernels"


def obstacle(spec: Spec, dtype: torch.dtype, device: torch.device) -> str:
    """Why the kernels cannot run such a site on `device`, if they cannot."""
    if reason := unfit(spec, dtype):
        return reason
    target = target_for(device)
    if isinstance(target, str):
        return target
    if isinstance(target.arch, int) and target.arch < 75:
        return f"the kernels need sm_75 or later, and this GPU is {target.name}"
    if not target.tensor_cores and (dtype == torch.bfloat16 or spec.streams > 4):
        return f"on {target.name} the kernels take at most 4 streams, in fp16 or fp32"
    return ""
