"""The kernels that a site launches, found by a dry run on the meta device: their source and their traffic."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mhc_compile.kernels import site
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton import generate, targets
from mhc_compile.kernels.triton.forms import read
from mhc_compile.kernels.triton.plan import Launch


def run_chain(
    spec: Spec,
    width: int,
    dtype: torch.dtype,
    *,
    device: torch.device | str = "meta",
    tokens: int = 8192,
    norm: str = "rms",
    fused: bool = True,
    sites: int = 2,
    trunk_dtype: torch.dtype | None = None,
    branch_dtype: torch.dtype | None = None,
    backward: bool = True,
    random: bool = False,
) -> None:
    """Runs a chain of sites, by default on unset values. `fused` is what the backend runs."""

    def leaf(*shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype, device=device)
        return (values.normal_(std=std) if random else values).requires_grad_()

    text, trunk_dtype = replace(spec, kernels="triton").text, trunk_dtype or dtype
    phi = leaf(spec.logits, spec.streams * width, std=(spec.streams * width) ** -0.5) if spec.dynamic else None
    alpha = leaf(3) if spec.dynamic else None
    norm = norm if fused and read.fuses_norm(spec.streams, width) else ""
    weight, bias = (
        leaf(width, dtype=trunk_dtype) if norm in kinds else None for kinds in (["rms", "layer"], ["layer"])
    )
    arguments = (
        phi,
        leaf(spec.logits),
        alpha,
        text,
        norm,
        1e-6 if norm else 0.0,
        weight,
        bias,
        trunk_dtype,
        branch_dtype,
    )
    with torch.set_grad_enabled(backward):
        x = leaf(tokens, spec.row(width), dtype=dtype)
        u, h, *links = site.read(x, *arguments)
        for i in range(sites):
            y = u.to(branch_dtype or dtype)
            closing = x, y, h, *site.Links(*links).for_branch(y)
            if fused and i + 1 < sites:
                x, u, h, *links = site.boundary(*closing, *arguments)
            else:
                x = site.write(*closing, text)
                u, h, *links = site.read(x, *arguments) if i + 1 < sites else (u, h)
        if backward:
            x.backward(leaf(*x.shape, dtype=dtype).detach())


def launches(
    spec: Spec, width: int, dtype: torch.dtype, *, target: targets.Target = targets.TARGETS["sm_90"], **chain: Any
) -> list[Launch]:
    """Every launch of `run_chain` on `target`."""
    with targets.dry_run(target) as found:
        run_chain(spec, width, dtype, **chain)
    return found


def traffic(spec: Spec, *, fused: bool = True, dtype: torch.dtype = torch.bfloat16) -> dict[str, float]:
    """What one more site makes each kernel move, in units of one `[T, C]` tensor of the streams' dtype.

    Counts the operands that grow with both T and C. The tables and parameters add about 1% at C = 4096.
    """
    tokens, width, units = 8192, 4096, dict[str, float]()
    unit = tokens * width * dtype.itemsize
    for sites, sign in (3, 1), (2, -1):
        for launch in launches(replace(spec, group=1), width, dtype, tokens=tokens, fused=fused, sites=sites):
            moved = sum(buffer.nbytes for buffer in launch.buffers if buffer.nbytes >= unit)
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
