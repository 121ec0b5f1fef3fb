"""Sweeps the tiles of each kernel on this GPU: `python -m benchmarks.tiles [--streams 4 --width 4096 ...]`.

It tries the neighbours of the planned tile in `kernels/tiles.py`, checks each result, and prints the times.
"""

import argparse
import itertools
from unittest import mock

import torch

from benchmarks import timing
from benchmarks.timing import DEVICE, ON_GPU
from mhc_compile import measure
from mhc_compile.kernels import site, tiles
from mhc_compile.kernels.spec import Spec
from tests import oracle

KERNELS = ["project", "inner_products", "streams_backward", "write", "single_pass_backward", "parameters_backward"]


def neighbours(kernel, tile):
    fixed_tokens = tile.blocks or kernel in ("inner_products", "single_pass_backward")
    tokens = [tile.tokens] if fixed_tokens else [tile.tokens, 2 * tile.tokens]
    options = itertools.product(tokens, (tile.columns // 2, tile.columns, 2 * tile.columns), (4, 8), (2, 3, 4))
    return list(dict.fromkeys([tile, *(tiles.Tile(*option, tile.blocks) for option in options if option[1] >= 16)]))


def workload(arguments):
    """Three fused sites with a replay, which launch every kernel."""
    spec, dtype, width = (
        Spec(arguments.streams, arguments.variant, kernels="triton", group=3),
        getattr(torch, arguments.dtype),
        arguments.width,
    )
    x = torch.randn(arguments.tokens, spec.row(width), device=DEVICE, dtype=dtype, requires_grad=True)
    phi = torch.randn(spec.logits, spec.streams * width, device=DEVICE) * x.shape[1] ** -0.5
    rest = phi, phi[:, 0].clone(), phi.new_ones(3), spec.encode(), "rms", 1e-6, torch.ones_like(x[0, :width])

    def step():
        streams, opened = x, site.read(x, *rest)
        for _ in range(2):
            streams, *opened = site.boundary(streams, *opened, *rest)
        return torch.autograd.grad(site.write(streams, *opened, spec.encode()), x, x.detach())[0]

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"streams": 4, "width": 4096, "tokens": 8192, "dtype": "bfloat16", "most": 40}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--variant", default="mhc")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    arguments = parser.parse_args()
    step = workload(arguments)
    want = step()
    for kernel in arguments.kernels:
        with mock.patch.object(tiles, kernel, wraps=getattr(tiles, kernel)) as spy:
            step()
        if not spy.called:
            continue
        for tile in neighbours(kernel, getattr(tiles, kernel)(*spy.call_args.args))[: arguments.most]:
            with mock.patch.object(tiles, kernel, return_value=tile):
                try:
                    error = oracle.error(step(), want)
                except Exception as failure:
                    print(f"{kernel} {tile}: {type(failure).__name__}")
                    continue
                seconds = (
                    timing.kernel_seconds(step)[kernel] if ON_GPU else measure.wall_seconds({0: step}, DEVICE, 1, 0)[0]
                )
            print(f"{kernel} {tile}: {1e6 * seconds:.0f} us for three sites, off by {error:.1e}", flush=True)


if __name__ == "__main__":
    main()
