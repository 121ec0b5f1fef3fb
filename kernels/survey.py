"""The kernels that a site launches, found by a dry run on the meta device: their source and their traffic."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from mhc_compile.kernels import generate, site, tiles
from mhc_compile.kernels.launch import Launch, dry_run
from mhc_compile.kernels.spec import Spec


def launches(
    spec: Spec,
    width: int,
    dtype: torch.dtype,
    *,
    tokens: int = 8192,
    norm: str = "rms",
    fused: bool = True,
    sites: int = 2,
    target: tiles.Target = tiles.TARGETS["sm_90"],
) -> list[Launch]:
    """Every launch of a chain of sites, forward and then backward. `fused` is what the backend runs."""

    def leaf(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    text = replace(spec, kernels="triton").encode()
    phi, alpha = (leaf(spec.logits, spec.streams * width), leaf(3)) if spec.dynamic else (None, None)
    arguments: tuple[object, ...] = (phi, leaf(spec.logits), alpha, text)
    if norm and fused and tiles.fuses_norm(spec.streams, width):
        arguments += (norm, 1e-6, leaf(width, dtype=dtype), leaf(width, dtype=dtype) if norm == "layer" else None)
    with dry_run(target) as found, torch.enable_grad():
        x = leaf(tokens, spec.row(width), dtype=dtype)
        opened = site.read(x, *arguments)
        for _ in range(sites - 1):
            if fused:
                x, *opened = site.boundary(x, *opened, *arguments)
            else:
                x = site.write(x, *opened, text)
                opened = site.read(x, *arguments)
        x = site.write(x, *opened, text)
        x.backward(torch.empty_like(x))
    return found


def traffic(spec: Spec, *, fused: bool = True, dtype: torch.dtype = torch.bfloat16) -> dict[str, float]:
    """What one more site makes each kernel move, in units of one `[T, C]` tensor of the streams' dtype.

    Counts the operands that grow with both T and C. The tables and parameters add about 1% at C = 4096.
    """
    tokens, width, units = 8192, 4096, dict[str, float]()
    unit = tokens * width * dtype.itemsize
    for sites, sign in (3, 1), (2, -1):
        for launch in launches(replace(spec, group=1), width, dtype, tokens=tokens, fused=fused, sites=sites):
            moved = sum(size for size in launch.nbytes.values() if size >= unit)
            units[launch.kernel.name] = units.get(launch.kernel.name, 0) + sign * moved / unit
    return {name: value for name, value in units.items() if value}


def write_sources(found: Iterable[Launch], folder: Path) -> list[Path]:
    """Writes each distinct kernel to a file named for its contents."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = {generate.source(launch.kernel): launch.kernel.name for launch in found}
    paths = [folder / generate.filename(name, text) for text, name in texts.items()]
    for path, text in zip(paths, texts, strict=True):
        if not path.exists():  # one that does has this text, or the user's edits to it
            path.write_text(text, encoding="utf-8")
    return paths
