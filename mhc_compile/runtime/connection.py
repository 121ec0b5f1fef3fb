"""The module of one site."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels import autocast, engine, site
from mhc_compile.kernels.private_torch import own_parameters
from mhc_compile.kernels.spec import routing_dtype
from mhc_compile.runtime.callers import check_caller
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.places import refusal
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.sharded import Layout, is_dtensor, may_be_sharded
from mhc_compile.runtime.skip import Skip
from mhc_compile.runtime.unseen import settled


class Connection(Routing):
    """Turns `x + F(x)` into an mHC site:

        x, skip = connection(x)
        x = skip.write(F(x))

    `x` is `[..., streams * width]`, stream-major. An `x` of the plain width is first copied into every stream.
    `index` is the site's place in its stack, which decides the stream that it starts out reading.
    The other arguments are those of `transform`.
    """

    def __init__(
        self,
        width: int,
        *,
        index: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, Options(**options), dtype)
        self.index = index
        self.watcher: Tensor | None = None
        """Set by `monitor` while it is on."""
        self.add_parameters(self.spec.definition.shapes(self.spec, width), device, dtype)

    def configure(self, group: int = 1) -> None:
        """Sets how many sites share one saved copy of the streams."""
        self.spec = self.options.spec(group)

    def start(self) -> Tensor:
        return self.spec.definition.start(self.spec, self.index)

    def expand(self, x: Tensor) -> Tensor:
        """Copies `x` into every stream."""
        return self.spec.definition.expand(self.spec, x)

    def forward(self, x: Tensor, terms: int = 1) -> tuple[Tensor, Skip]:
        """Returns the branch's input, and the skip to which `terms` tensors will be added."""
        spec, pinned = self.spec, self.options.stream_dtype
        if spec.streams == 1:
            return x, Skip(x, x, x, terms)
        if x.is_nested:
            raise refusal("A nested tensor has reached a residual site: `{line}`.", "Pad it instead.")
        source = x = settled(x)
        is_simple = pinned is None and self.watcher is None and site.is_bare_inference(x)
        if is_simple and (direct := engine.direct(spec.text, self.width, x.dtype)):
            own = own_parameters(self)
            phi = own.get("phi")
            phi = phi if phi is None else spec.definition.projection(spec, phi)
            if "bias" in own and (opened := direct.read(x, phi, own["bias"], own.get("alpha"))):
                skip = Skip(x, x, opened[0], terms, opened[1], spec_text=spec.text)
                skip.direct = direct
                return opened[0], skip
        layout = Layout.of(x) if is_dtensor(x) else None
        x = x if layout is None else layout.local(x)
        streams, size = x if pinned is None else x.to(pinned), x.shape[-1]
        if size == self.width:
            check_caller()
            streams = self.expand(streams)
        elif size != spec.row(self.width):
            raise ValueError(
                f"This connection takes a last dimension of {self.width} or {spec.row(self.width)}, not {size}."
            )
        phi, bias, alpha = self.exact(streams, layout)
        if bias is None:
            bias = spec.definition.fixed_bias(spec, streams.device, routing_dtype(streams.dtype))
        phi = phi if phi is None else spec.definition.projection(spec, phi)
        dtype = streams.dtype if pinned is None else self.model_dtype
        u, h, *links = site.read(
            streams, phi, bias, alpha, spec.text, "", 0.0, None, None, dtype, _short_branch_dtype(streams, dtype)
        )
        if self.watcher is not None:
            torch.ops.mhc.observe(self.watcher, streams.detach(), h.detach(), size == self.width)
        seen = (streams, u) if layout is None else (layout.spread(streams), layout.spread(u))
        skip = Skip(source, seen[0], seen[1], terms, h, site.Links(*links), spec.text, pinned is not None)
        if spec.definition.trunk_streams(spec) < spec.streams:
            skip.scaled = spec.definition.trunk_streams(spec)
        if layout is not None:
            skip.local_streams = streams
        elif not torch.compiler.is_compiling() and not self.is_checked and h.requires_grad and may_be_sharded():
            skip.unchecked = self
        return seen[1], skip

    def extra_repr(self) -> str:
        settings = {"streams": self.spec.streams} | self.options.changed()
        return ", ".join([str(self.width), *(f"{name}={value!r}" for name, value in settings.items())])


def _short_branch_dtype(streams: Tensor, dtype: torch.dtype) -> torch.dtype | None:
    """The 16-bit dtype that a branch on fp32 streams is likely to give, if its input has `dtype`."""
    if streams.dtype != torch.float32:
        return None
    dtype = autocast.dtype_for(streams) or dtype
    return dtype if dtype.itemsize == 2 else None


class Connections(nn.ModuleList):
    """The connections of a site that is written inline in a loop: one for each of the loop's `layers`."""

    def __init__(self, layers: Iterable[nn.Module | int], connections: Iterable[nn.Module], name: str) -> None:
        super().__init__(connections)
        self.tag = f"{name}_index"
        self.otherwise: Any = None
        """Stands in for the connection of a layer that was left plain."""
        self.by_number: dict[int, int] = {}
        for position, layer in enumerate(layers):
            if isinstance(layer, int):
                self.by_number[layer] = position
            else:
                setattr(layer, self.tag, position)

    @classmethod
    def over(cls, layers: Iterable[nn.Module | int], width: int, name: str, **options: Any) -> "Connections":
        distinct = list(dict.fromkeys(layers))
        return cls(distinct, [Connection(width, **options) for _ in distinct], name)

    def of(self, layer: nn.Module | int) -> Any:
        position = self.by_number.get(layer) if isinstance(layer, int) else getattr(layer, self.tag, None)
        if position is None and self.otherwise is None:
            raise refusal("This layer has no connection: it did not run when the model was converted.")
        return self.otherwise if position is None else self[position]
