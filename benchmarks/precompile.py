"""Fills Triton's cache with the benchmark's kernels, on every core: `python -m benchmarks.precompile [--mock]`."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks import shapes
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton import launch, survey, targets

MOCK = "--mock" in sys.argv


def chains():
    bf16, width = torch.bfloat16, shapes.TUNED[0][1]
    for fused in True, False:
        for tokens, each in [*shapes.TUNED, *shapes.UNTUNED, (1, width)]:
            yield Spec(), each, bf16, {"tokens": tokens, "fused": fused}
        for streams in torch.float32, bf16:
            yield Spec(), width, streams, {"fused": fused, "trunk_dtype": torch.float32, "branch_dtype": bf16}
    for form in shapes.FORMS + shapes.GPU_FORMS:
        options = {name: value for name, value in form.items() if name not in ("dtype", "norm")}
        yield Spec(**options), width, form.get("dtype", bf16), {"norm": form.get("norm", "rms"), "sites": 3}


def build(share, shares):
    if MOCK:
        from tests.kernels.mock_gpu import MockGPU

        MockGPU("sm_90").install()
    target = targets.target_for(torch.device("cpu" if MOCK else "cuda"))
    found = [
        each
        for spec, width, dtype, settings in list(chains())[: 1 if MOCK else None]
        for each in survey.launches(spec, width, dtype, target=target, **settings)
    ]
    return len([launch.compiled_for(x) for x in [*{x.kernel: x for x in found}.values()][share::shares]])


if __name__ == "__main__":
    cores = min(16, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        print(f"built {sum(pool.map(build, range(cores), [cores] * cores))} kernels")
