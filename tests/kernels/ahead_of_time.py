"""Compiles the kernels for GPUs that need not be present, and checks their resources.

    python -m tests.kernels.ahead_of_time [--all] [target ...]

It needs a process of its own, without the interpreter.
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mhc_compile import functional
from mhc_compile.kernels import generate, site, survey, tiles
from mhc_compile.kernels.launch import compiler_options, dry_run
from mhc_compile.kernels.spec import Spec

SHARED_LIMIT = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
SPILL_LIMIT = 32  # bytes; ptxas trades a few for occupancy, and the widest backward kernel is at the register limit
TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

CASES = [
    (Spec(group=5), 4096, BF16, {"sites": 5}),
    (Spec(variant="single-pass"), 4096, BF16, {}),
    (Spec(8), 2560, BF16, {"norm": "layer"}),
    (Spec(3, "hc"), 100, FP32, {}),
]
MORE_CASES = [
    (Spec(), 4096, BF16, {"fused": False}),
    (Spec(), 4096, BF16, {"tokens": 16}),
    (Spec(group=9), 7168, BF16, {"sites": 9, "norm": "layer"}),
    (Spec(2, group=6), 768, FP16, {"sites": 6}),
    (Spec(), 5120, FP16, {}),
    (Spec(), 4096, FP32, {}),
    (Spec(), 1001, BF16, {}),
    (Spec(8), 1024, FP32, {}),
    (Spec(8), 4096, FP16, {"tokens": 16}),
    (Spec(6, eps=1e-6, mix_tanh=True, mix_top_k=2), 1024, BF16, {}),
    (Spec(2, "single-pass"), 1000, BF16, {"norm": "layer"}),
    (Spec(dynamic=False), 4096, BF16, {}),
]


def build(kernel):
    target, function = kernel.problem.target, generate.load(kernel)
    signature = {
        name: f"tensordesc<{TYPES[dtype]}{list(block)}>" if block else f"*{TYPES[dtype]}"
        for name, dtype, block in kernel.operands
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, operand in enumerate(kernel.operands) if not operand.block}
    return triton.compile(
        ASTSource(function, signature | dict.fromkeys(kernel.sizes, "i32"), attrs=aligned),
        target=GPUTarget(target.backend, target.arch, 32 if target.backend == "cuda" else 64),
        options=compiler_options(kernel.tile),
    )


def registers_and_spills(compiled):
    if "amdgcn" in compiled.asm:
        usage, patterns = compiled.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, usage)[1]) for pattern in patterns]


def other_launches(target):
    """The public functions, and the mixed dtypes of autocast."""

    def leaf(*shape, dtype=FP32):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    routing, text = (leaf(24, 4096), leaf(24), leaf(3)), Spec(kernels="triton").encode()
    with dry_run(target) as found:
        x = leaf(999, 4, 1024, dtype=BF16)
        functional.write(x, *functional.read(x, *routing, kernels="triton"), kernels="triton").sum().backward()
        functional.sinkhorn(leaf(999, 3, 3), kernels="triton").sum().backward()
        for streams, normed in (FP32, FP32), (BF16, FP32):
            x, arguments = (
                leaf(999, 4096, dtype=streams),
                (*routing, text, "layer", 1e-5, leaf(1024), leaf(1024), normed),
            )
            u, *rest = site.read(x, *arguments)
            x, u, *rest = site.boundary(x, u.to(BF16), *rest, *arguments)
            site.write(x, u.to(BF16), *rest, text).sum().backward()
    return found


def cases(target, everything):
    for spec, width, dtype, options in CASES + MORE_CASES * everything:
        label = f"{spec.variant} n={spec.streams} C={width} {dtype} {options}"
        yield label, survey.launches(spec, width, dtype, target=target, **options)
    if everything or target.has_tma:
        yield "functions and autocast", other_launches(target)


def main(arguments):
    failures = 0
    for name in [name for name in arguments if name != "--all"] or tiles.TARGETS:
        for label, found in cases(tiles.TARGETS[name], "--all" in arguments):
            for kernel in dict.fromkeys(launch.kernel for launch in found):
                compiled = build(kernel)
                registers, spilled = registers_and_spills(compiled)
                bad = spilled > SPILL_LIMIT or compiled.metadata.shared > SHARED_LIMIT[name]
                failures += bad
                print(
                    f"{'FAIL' if bad else 'ok  '} {name} {label} "
                    f"{kernel.name}: {registers} registers, {spilled} B spilled, {compiled.metadata.shared} B shared",
                    flush=True,
                )
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
