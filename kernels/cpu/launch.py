"""Runs a kernel on torch's own threads."""

import ctypes
import mmap
import os
import threading
from array import array
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels.cpu import build
from mhc_compile.kernels.private_torch import openmp_library
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.steps import Settings

_LANES = build.host().lanes
_WORTH_THREADS = 1 << 15
"""Values of the streams."""
_MOST_SUMS = 32

# A second pool would fight with torch's, whose threads spin for a while after each op.
_parallel: Any = getattr(openmp_library(), "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes, _parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
os.register_at_fork(after_in_child=lambda: globals().update(_parallel=None))  # its threads are gone there

_HUGE = 4 << 20
_advise: Any = hasattr(mmap, "MADV_HUGEPAGE") and ctypes.CDLL(None).madvise
if _advise:
    _advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Workspace(threading.local):
    size = address = 0

    def grow(self, size: int) -> None:
        self.memory = (ctypes.c_float * (size + _LANES))()
        self.size, self.address = size, -(-ctypes.addressof(self.memory) // 64) * 64


_workspace = _Workspace()
_functions: dict[Any, Any] = {}


def _group_size(tokens: int, has_sums: bool) -> int:
    """Each group has sums of its own, as large as `phi`, so there are few of those."""
    size = max(32, min(128, tokens // 8), -(-tokens // _MOST_SUMS)) if has_sums else 32
    return -(-size // 16) * 16


def run(name: str, spec: Spec, settings: Settings, tokens: int, width: int, tensors: Any, sums: int = 0) -> None:
    """`tensors` are contiguous, or None. `sums` is how many floats each group adds up."""
    key: Any = name, settings, *[x if x is None else x.dtype for x in tensors]
    function = _functions.get(key)
    if function is None:
        kernel = build.Kernel(name, replace(spec, kernels="auto", group=1), settings.norm, settings.norm_eps, key[2:])
        function = _functions[key] = build.load(kernel)
    group = _group_size(tokens, sums > 0)
    groups, scratch = -(-tokens // group), (_LANES + 1) * (-(-width // _LANES) * _LANES)
    is_large = groups > 1 and tokens * (width + 16) * spec.streams >= _WORTH_THREADS
    threads = torch.get_num_threads() if is_large and _parallel else 1
    if (size := threads * scratch + groups * sums) > _workspace.size:
        _workspace.grow(size)
    start = _workspace.address
    words = [0, 0, 0, tokens, width, group, groups, start, scratch, start + 4 * threads * scratch, sums]
    arguments = array("q", words + [0 if x is None else x.data_ptr() for x in tensors])
    if threads > 1:
        _parallel(function, arguments.buffer_info()[0], threads, 0)
    else:
        function(arguments.buffer_info()[0])


def fresh(like: Tensor, shape: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous result. A large one asks for huge pages: the faults of small ones cost more than the kernels do."""
    result = like.new_empty(like.shape if shape is None else shape, dtype=dtype)
    if _advise and result.nbytes >= _HUGE:
        _advise(result.data_ptr() & -mmap.PAGESIZE, result.nbytes, mmap.MADV_HUGEPAGE)
    return result


def sums_size(spec: Spec, width: int) -> int:
    """The norm's two gradients, a vector for each bias and alpha, and the gradient of `phi`."""
    padded, body = -(-width // _LANES) * _LANES, -(-width * spec.streams // (2 * _LANES)) * 2 * _LANES
    return 2 * padded + (spec.logits + 3) * _LANES + spec.dynamic * spec.logits * body
