"""The module of one site."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels import pending, site
from mhc_compile.kernels.spec import routing_dtype
from mhc_compile.options import Options
from mhc_compile.routing import Routing
from mhc_compile.skip import Skip

START_ALPHA = 0.01
START_READ = 0.94
START_MIX = 6.0


class Connection(Routing):
    """Turns `x + F(x)` into an mHC site:

        x, skip = connection(x)
        x = skip.write(F(x))

    `x` is `[..., streams * width]`, stream-major. An `x` of the plain width is first copied into every stream.
    `index` is the site's place in its stack, which decides the stream that it starts out reading.
    The other arguments are those of `transform`.
    """

    phi: nn.Parameter | None
    bias: nn.Parameter
    alpha: nn.Parameter | None

    def __init__(
        self,
        width: int,
        *,
        index: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.width, self.index, self.options = width, index, Options(**options)
        self.watcher: Tensor | None = None
        """Set by `monitor` while it is on."""
        self.configure()
        n, logits = self.spec.streams, self.spec.logits
        shapes: dict[str, Any] = {
            "phi": (logits, n * width) if self.spec.constrained else (n + 2, width),
            "bias": logits,
            "alpha": 3,
        }
        for name, shape in shapes.items():
            values = torch.empty(shape, device=device, dtype=routing_dtype(dtype or torch.get_default_dtype()))
            needed = n > 1 and (self.spec.dynamic or name == "bias")
            self.register_parameter(name, nn.Parameter(values) if needed else None)
        self.reset_parameters()

    def configure(self, group: int = 1) -> None:
        """Sets how many sites share one saved copy of the streams."""
        self.spec = self.options.spec(group)
        self.spec_text = self.spec.encode()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Sets the values at which the site computes exactly `x + F(x)`."""
        n = self.spec.streams
        if n == 1:
            return
        identity = torch.eye(n, dtype=torch.float64, device="cpu")
        favoured = identity[(self.index + self.spec.single_pass) % n]
        if self.spec.constrained:
            read = favoured * START_READ + (1 - favoured) * (1 - START_READ) / (n - 1) - self.spec.eps
            bias = [read.logit(), torch.zeros_like(read), START_MIX * identity.flatten()]
        else:
            bias = [favoured, torch.ones_like(favoured), identity.flatten()]
        self.fill("bias", torch.cat(bias))
        if self.phi is not None and self.alpha is not None:
            self.phi.zero_()
            self.alpha.fill_(START_ALPHA)

    def expand(self, x: Tensor) -> Tensor:
        """Copies `x` into every stream."""
        parts = [x] * self.spec.streams
        if self.spec.single_pass:  # the first read takes stream 0
            first = torch.eye(self.spec.streams, device=x.device)[0]
            parts.append(pending.pack(first, x.dtype).expand(*x.shape[:-1], -1))
        return torch.cat(parts, -1)

    def forward(self, x: Tensor, terms: int = 1) -> tuple[Tensor, Skip]:
        """Returns the branch's input, and the skip to which `terms` tensors will be added."""
        if self.spec.streams == 1:
            return x, Skip(x, x, x, terms)
        streams = self.expand(x) if x.shape[-1] == self.width else x
        if streams.shape[-1] != self.spec.row(self.width):
            raise ValueError(
                f"This connection takes a last dimension of {self.width} or {self.spec.row(self.width)}, "
                f"not {x.shape[-1]}."
            )
        phi = self.exact("phi", x)
        if phi is not None and not self.spec.constrained:
            phi = site.spread_phi(phi, self.spec.streams)
        u, h, *links = site.read(streams, phi, self.exact("bias", x), self.exact("alpha", x), self.spec_text)
        if self.watcher is not None:
            torch.ops.mhc.observe(self.watcher, streams.detach(), h.detach(), streams is not x)
        return u, Skip(x, streams, u, terms, h, links, self.spec_text)

    def extra_repr(self) -> str:
        settings = {"streams": self.spec.streams} | self.options.changed()
        return ", ".join([str(self.width), *(f"{name}={value!r}" for name, value in settings.items())])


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
            raise KeyError("This layer has no connection: it did not run when the model was converted.")
        return self.otherwise if position is None else self[position]
