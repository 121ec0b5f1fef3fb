"""Is the routing stable, and are the streams used? Numbers for each site of the latest forward pass."""

from itertools import count
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from mhc_compile.diagnostics import plots
from mhc_compile.kernels.private_torch import in_backward, without_autocast
from mhc_compile.runtime.sites import sites_of

MOST_TOKENS = 4096
"""A longer batch is sampled evenly."""

_numbers = count()
_monitors: "WeakValueDictionary[int, Monitor]" = WeakValueDictionary()


@torch.library.custom_op("mhc::observe", mutates_args=["watcher"])
def _observe(watcher: Tensor, x: Tensor, h: Tensor, starts_stack: bool) -> None:
    """An op, so that a compiled graph keeps the call. It claims to change `watcher` only to keep its place."""
    number, site = watcher.tolist()
    is_checkpoint_rerun = in_backward()
    if number in _monitors and not is_checkpoint_rerun and x.numel():
        with without_autocast():
            _monitors[number].record(site, x, h, starts_stack)


def _gains(mix: Tensor) -> tuple[Tensor, Tensor]:
    """The largest absolute row sum and column sum, averaged over the tokens."""
    return mix.sum(-1).abs().amax(-1).mean(), mix.sum(-2).abs().amax(-1).mean()


class Monitor:
    """Records from `start` to `stop`, or inside a `with` block. While it is off, the model runs no code of it."""

    def __init__(self, model: nn.Module) -> None:
        self._sites = [site for site in sites_of(model) if site.connection.spec.streams > 1]
        self._rows: dict[int, list[dict[str, Any]]] = {}
        self._products: dict[int, Tensor] = {}
        self._number = next(_numbers)
        _monitors[self._number] = self

    def start(self) -> Self:
        for i, site in reversed(list(enumerate(self._sites))):
            site.connection.watcher = torch.tensor([self._number, i], device="cpu")
        return self

    def stop(self) -> None:
        for site in self._sites:
            site.connection.watcher = None

    __enter__ = start

    def __exit__(self, *error: object) -> None:
        self.stop()

    def record(self, index: int, x: Tensor, h: Tensor, starts_stack: bool) -> None:
        site = self._sites[index]
        n, width, step = site.connection.spec.streams, site.connection.width, -(-h.shape[1] // MOST_TOKENS)
        read, write, mix = h[:, ::step].T.split([n, n, n * n], 1)
        streams = x.reshape(-1, x.shape[-1])[::step, : n * width].unflatten(1, (n, width)).to(h.dtype)
        mix, before = mix.unflatten(1, (n, n)), self._products.get(site.stack)
        rows = self._rows.setdefault(site.stack, [])
        if starts_stack or len(rows) == sum(other.stack == site.stack for other in self._sites):
            rows.clear()
        product = self._products[site.stack] = (
            mix @ before if rows and before is not None and len(before) == len(mix) else mix
        )
        row = dict(zip(("forward_gain", "backward_gain"), _gains(mix), strict=True))
        row |= zip(("composite_forward_gain", "composite_backward_gain"), _gains(product), strict=True)
        row["sinkhorn_error"] = torch.maximum((mix.sum(-1) - 1).abs().max(), (mix.sum(-2) - 1).abs().max())
        row["spread"] = (streams - streams.mean(1, keepdim=True)).norm() / streams.norm().clamp_min(1e-30)
        row |= {"read": read.mean(0), "write": write.mean(0), "mix": mix.mean(0), "composite_mix": product.mean(0)}
        rows.append({"name": site.name, "stack": site.stack} | row)

    @property
    def sites(self) -> list[dict[str, Any]]:
        """One dict of plain numbers and lists for each site, in execution order."""
        rows = [row for stack in sorted(self._rows) for row in self._rows[stack]]
        return [
            {key: value.tolist() if isinstance(value, Tensor) else value for key, value in row.items()} for row in rows
        ]

    def scalars(self) -> dict[str, float]:
        """Flat names and floats, for TensorBoard or any logger. `mhc/NAME` is the largest over the sites."""
        values: dict[str, float] = {}
        for i, row in enumerate(self.sites):
            for key, value in row.items():
                if isinstance(value, float):
                    values[f"mhc/{key}/{i}"] = value
                    values[f"mhc/{key}"] = max(value, values.get(f"mhc/{key}", value))
            for key in "read", "write":
                values[f"mhc/{key}/{i}"] = sum(row[key]) / len(row[key])
            values[f"mhc/mix_diagonal/{i}"] = sum(line[j] for j, line in enumerate(row["mix"])) / len(row["mix"])
        return values

    def plot(self, path: str | Path) -> None:
        """Draws gain against depth, the spread, and heat maps of the mixes."""
        if not self._rows:
            raise ValueError("Nothing has been recorded. Run the model while the monitor is on.")
        plots.routing(self.sites, Path(path))


def monitor(model: nn.Module) -> Monitor:
    """Starts recording. Use it as `with mhc.monitor(model) as m:`, or call `stop` on the result."""
    return Monitor(model).start()
