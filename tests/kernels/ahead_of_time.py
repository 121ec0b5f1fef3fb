"""Checks what GPUs would be given, without one: `python -m tests.kernels.ahead_of_time [--all] [target ...]`.

Each case trains a chain of sites through Triton's own launch path on a mock driver. Every kernel must build in its
first-choice tile, fit the card, spill next to nothing, and be free of the prefetch race.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from mhc_compile import functional
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.steps import DoesNotFit
from mhc_compile.kernels.triton import launch, survey, targets
from mhc_compile.runtime.groups import group_size
from mhc_compile.runtime.options import Options

SPILL_LIMIT = 32  # bytes; ptxas trades a few for occupancy, and the widest backward kernel is at the register limit
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOKENS = 272
AUTOCAST = {"norm": "layer", "branch_dtype": BF16}


def chain(spec, width, dtype, **settings):
    def run(device, short):
        """`short` stands for bf16 on a card that lacks it."""
        given = {key: short if value == BF16 else value for key, value in (settings | {"dtype": dtype}).items()}
        survey.run_chain(spec, width, device=device, **{"tokens": TOKENS} | given)

    return spec, dtype, run


def model(layers, width, dtype=BF16, **settings):
    """One recompute group of a model with so many layers, under the default options."""
    group = group_size(Options(), 2 * layers)
    return chain(Spec(group=group), width, dtype, sites=group, **settings)


def functions(device, short):
    def leaf(*shape, dtype=FP32):
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=True)

    x, routing = leaf(TOKENS, 4, 1024, dtype=short), (leaf(24, 4096), leaf(24), leaf(3))
    functional.write(x, *functional.read(x, *routing, kernels="triton"), kernels="triton").sum().backward()
    functional.sinkhorn(leaf(TOKENS, 3, 3), kernels="triton").sum().backward()


CASES = {
    "24 layers": model(24, 4096),
    "61 layers": model(61, 4096),
    "eager": chain(Spec(), 4096, BF16, fused=False),
    "autocast": model(12, 768, FP32, **AUTOCAST),
    "single-pass": chain(Spec(variant="single-pass"), 4096, BF16, sites=3),
    "three streams": chain(Spec(3), 1024, BF16),
}
MORE_CASES = {
    **{f"{layers} layers": model(layers, 4096) for layers in (4, 12, 16, 32, 40, 80, 126)},
    "decoding": chain(Spec(), 4096, BF16, tokens=16),
    "eager decoding": chain(Spec(), 4096, BF16, tokens=1, fused=False),
    "eager autocast": chain(Spec(), 768, FP32, fused=False, **AUTOCAST),
    "fp16 autocast": chain(Spec(), 768, FP32, norm="layer", branch_dtype=FP16),
    "stream_dtype": model(12, 768, trunk_dtype=FP32, **AUTOCAST),
    "eager stream_dtype": chain(Spec(), 768, BF16, fused=False, trunk_dtype=FP32),
    "wide LayerNorm": chain(Spec(group=9), 7168, BF16, sites=9, norm="layer"),
    "fp16": chain(Spec(), 5120, FP16),
    "fp32": chain(Spec(), 4096, FP32),
    "odd width": chain(Spec(), 1001, BF16),
    "narrow": chain(Spec(), 24, BF16, norm="layer"),
    "two streams": chain(Spec(2, group=6), 768, FP16, sites=6),
    "eight streams": chain(Spec(8), 2560, BF16, norm="layer"),
    "eight fp32 streams": chain(Spec(8), 1024, FP32),
    "eight streams decoding": chain(Spec(8), 4096, FP16, tokens=16),
    "Sinkhorn's variations": chain(Spec(6, eps=1e-6, mix_tanh=True, mix_top_k=2), 1024, BF16),
    "hc": chain(Spec(3, "hc"), 100, FP32),
    "identity": chain(Spec(4, "identity"), 1024, BF16),
    "lite": chain(Spec(4, "lite"), 1024, BF16),
    "dual": chain(Spec(2, "dual", dynamic=False), 1024, BF16),
    "static": chain(Spec(dynamic=False), 4096, BF16),
    "two single-pass streams": chain(Spec(2, "single-pass"), 1000, BF16, norm="layer", sites=3),
    "eager single-pass": chain(Spec(variant="single-pass"), 4096, BF16, fused=False),
    "functions": (Spec(), BF16, functions),
}
ALL_CASES = CASES | MORE_CASES


def check(name, labels):
    """Prints a line for each kernel, and returns how many failed."""
    from tests.kernels.mock_gpu import MockGPU, registers_and_spills

    gpu, target, seen, failures = MockGPU(name).install(), targets.TARGETS[name], set(), 0
    short = BF16 if target.tensor_cores else FP16
    for label in labels:
        spec, dtype, run = ALL_CASES[label]
        if reason := targets.obstacle(spec, short if dtype == BF16 else dtype, torch.device("cpu")):
            print(f"ok   {name} {label}: PyTorch, because {reason}", flush=True)
            continue
        with targets.dry_run(target) as planned:
            run("meta", short)
        for each in {each.kernel: each for each in planned if each.kernel not in seen}.values():
            seen.add(each.kernel)
            try:
                compiled = launch.compiled_for(each)
                registers, spilled = registers_and_spills(compiled)
                good = spilled <= SPILL_LIMIT
                finding = f"{registers} registers, {spilled} B spilled, {compiled.metadata.shared} B shared"
            except DoesNotFit as error:
                good, finding = False, str(error)
            failures += not good
            print(f"{'ok  ' if good else 'FAIL'} {name} {label} {each.kernel.name}: {finding}", flush=True)
        if not failures:
            gpu.launched.clear()
            run("cpu", short)
            assert [(x.name, x.grid) for x in gpu.launched] == [(x.kernel.name, x.grid) for x in planned]
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"some of: {', '.join(targets.TARGETS)}")
    parser.add_argument("--all", action="store_true", help="also other depths, dtypes, widths and variants")
    parser.add_argument("--case", action="append", choices=ALL_CASES, help="only this case")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - targets.TARGETS.keys():
        parser.error(f"no target {unknown.pop()}")
    names, labels = (
        arguments.targets or list(targets.TARGETS),
        arguments.case or [*(ALL_CASES if arguments.all else CASES)],
    )
    os.environ.pop("TRITON_INTERPRET", None)
    if len(names) == 1:
        return check(names[0], labels)
    with ProcessPoolExecutor(min(len(names), os.cpu_count()), get_context("spawn")) as pool:
        return sum(pool.map(check, names, [labels] * len(names)))


if __name__ == "__main__":
    sys.exit(bool(main()))
