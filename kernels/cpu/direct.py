"""A short way to the same kernels for a few tokens without gradients, where Python's own time is most of a site's."""

from array import array
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels.cpu import build
from mhc_compile.kernels.private_torch import is_lazy
from mhc_compile.kernels.spec import Spec

_MOST_TOKENS = 32
_PLAIN = Tensor, torch.nn.Parameter


class Direct:
    """Each method gives None for what it does not take."""

    def __init__(self, spec: Spec, width: int, dtype: torch.dtype) -> None:
        exact, own = torch.float32, torch.float32 if spec.dynamic else None
        self.dtype, self.width, self.row, self.coefficients = dtype, width, spec.row(width), spec.coefficients
        self.sizes = (spec.logits, spec.streams * width), (spec.logits,)
        self.is_dynamic, spec = spec.dynamic, replace(spec, kernels="auto", group=1)
        dtypes = dtype, None, None, own, exact, own, None, None, None, dtype, exact, None
        self._read = build.load(build.Kernel("forward.read", spec, "", 0.0, dtypes))
        self._write = build.load(build.Kernel("forward.write", spec, "", 0.0, (dtype, dtype, exact, dtype)))

    def _call(self, function: Any, tokens: int, *addresses: int) -> None:
        arguments = array("q", (0, 0, 0, tokens, self.width, _MOST_TOKENS, 1, 0, 0, 0, 0, *addresses))
        function(arguments.buffer_info()[0])

    def read(self, x: Tensor, phi: Any, bias: Any, alpha: Any) -> tuple[Tensor, Tensor] | None:
        shape, addresses = x.shape, []
        tokens = shape.numel() // self.row
        if shape[-1] != self.row or not 0 < tokens <= _MOST_TOKENS or not x.is_contiguous() or is_lazy(x):
            return None
        for each in phi, bias, alpha:
            is_usable = each is None or (type(each) in _PLAIN and each.dtype is torch.float32 and each.is_cpu)
            addresses.append(0 if each is None else is_usable and each.is_contiguous() and each.data_ptr())
        fits = phi is not None and phi.shape == self.sizes[0] and all(addresses) if self.is_dynamic else addresses[1]
        if not fits or bias.shape != self.sizes[1]:
            return None
        u, h = x.new_empty((*shape[:-1], self.width)), bias.new_empty((self.coefficients, tokens))
        self._call(self._read, tokens, x.data_ptr(), 0, 0, *addresses, 0, 0, 0, u.data_ptr(), h.data_ptr(), 0)
        return u, h

    def write(self, x: Tensor, y: Tensor, h: Tensor) -> Tensor | None:
        """`y` has the shape of what `read` gave."""
        if y.dtype is not self.dtype or not y.is_cpu or not y.is_contiguous() or is_lazy(y):
            return None
        out = torch.empty_like(x)
        self._call(self._write, h.shape[1], x.data_ptr(), y.data_ptr(), h.data_ptr(), out.data_ptr())
        return out
