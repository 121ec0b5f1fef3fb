"""One site beside the peers, in one run. Results are checked against fp64 before they are timed."""

from functools import partial

import torch

from benchmarks import chains, timing
from benchmarks.timing import DEVICE, ON_GPU
from mhc_compile.diagnostics import measure
from mhc_compile.kernels.triton import survey
from tests import oracle

SITES = 8
CHECKED_TOKENS = 64
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def reference(chain, x, grad, options):
    """The output and input gradient of the first tokens. Tokens are independent, so these stand for all."""
    x = x[:CHECKED_TOKENS].double().requires_grad_()
    sites = [(s.phi, s.bias, s.alpha, norm) for s, norm in zip(chain.double().sites, chain.norms, strict=True)]
    out = oracle.stack(x, sites, **options)
    return out, torch.autograd.grad(out, x, grad[:CHECKED_TOKENS].double())[0]


def train(model, x, grad):
    out = model(x)
    return out, torch.autograd.grad(out, [x, *model.parameters()], grad, allow_unused=True)[0]


@torch.no_grad()
def infer(model, x):
    return model(x)


def run(tokens, width, names, dtype, streams=4, norm="rms", **options):
    """One row for each implementation that could run. Times are per site."""
    make = partial(chains.Chain, streams, width, dtype, DEVICE, SITES, norm, **options)
    x, grad = torch.randn(2, tokens, streams, width, device=DEVICE, dtype=dtype)
    want, steps, rows = reference(make(), x, grad, options), {}, {}
    torch.compiler.reset()
    for name in names:
        try:
            if name in chains.NEED_A_GPU and not ON_GPU:
                raise RuntimeError("it needs a GPU")
            model, pack, unpack = (chains.OURS | chains.PEERS)[name](make())
            packed = pack(x).detach().requires_grad_()
            packed_grad = pack(grad) - pack(torch.zeros_like(grad))
            got = train(model, packed, packed_grad)
        except Exception as error:
            if name in chains.OURS:
                raise
            print(f"{name}: skipped, {'not installed' if isinstance(error, ImportError) else str(error)[:200]}")
            continue
        error = unpack and max(oracle.error(unpack(a)[:CHECKED_TOKENS], b) for a, b in zip(got, want, strict=True))
        if name in chains.OURS and not error < TOLERANCE[dtype]:
            raise AssertionError(f"{name} is off by {error} at T={tokens}, C={width}")
        case = {"tokens": tokens, "width": width, "streams": streams, "dtype": str(dtype), "norm": norm, **options}
        rows[name] = {"name": name, **case, "error": error}
        steps[name, "forward"] = partial(infer, model, packed.detach())
        steps[name, "train"] = partial(train, model, packed, packed_grad)

    for (name, kind), seconds in measure.wall_seconds(steps, DEVICE, repeats=9).items():
        kernels = timing.kernel_seconds(steps[name, kind]) if ON_GPU else None
        rows[name] |= {f"{kind}_wall": seconds / SITES, f"{kind}_kernel": kernels and kernels.total() / SITES}
        if kind == "train":
            rows[name] |= {"peak_bytes": measure.peak_bytes(steps[name, kind], DEVICE), "kernels": kernels}
    if "backend" in rows:
        planned = sum(survey.traffic(make().sites[0].spec, dtype=dtype).values()) * x[:, 0].nbytes
        row = rows["backend"]
        row["copy_share"] = planned / (row["train_kernel"] or row["train_wall"]) / timing.copy_bytes_per_second()
    return list(rows.values())
