"""Whether the CPU kernels can run a site."""

from dataclasses import replace
from functools import cache

import torch

from mhc_compile.kernels.spec import Spec


def obstacle(spec: Spec, dtype: torch.dtype) -> str:
    """Why not, or an empty string."""
    try:
        from mhc_compile.kernels.cpu import build
    except ImportError:
        return "llvmlite is not installed"
    if dtype not in (torch.float32, torch.bfloat16) and not (dtype == torch.float16 and build.host().has_fp16):
        return f"the CPU kernels do not take {dtype}"
    is_ours = type(spec.definition).__module__.startswith("mhc_compile.")
    return "" if is_ours else _untraceable(replace(spec, kernels="auto", group=1), spec.definition)


@cache
def _untraceable(spec: Spec, variant: object) -> str:
    from mhc_compile.kernels.cpu import build

    try:
        build.source(build.Kernel("forward.read", spec, "", 0.0, (*(torch.float32,) * 12,)))
    except (AttributeError, TypeError) as error:
        return f'the CPU kernels cannot follow variant="{spec.variant}" ({error})'
    return ""
