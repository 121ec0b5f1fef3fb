"""Chains of sites on each engine, fused and not, against the oracle."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mhc_compile.kernels import ops, pending, site
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton import targets, tiles
from tests import oracle
from tests.helpers import ENGINES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 3e-2}
NORMS = {
    "": lambda u, w, b: u,
    "rms": lambda u, w, b: F.rms_norm(u, u.shape[-1:], w, 1e-5),
    "layer": lambda u, w, b: F.layer_norm(u, u.shape[-1:], w, b, 1e-5),
}


def problem(spec, tokens, width, dtype, depth):
    n, routing = spec.streams, torch.promote_types(dtype, torch.float32)
    phi_shape = (spec.logits, n * width) if spec.variant != "hc" else (n + 2, width)
    leaves = {"x": torch.randn(tokens, n, width).to(dtype)}
    for k in range(depth):
        if spec.dynamic:
            leaves[f"phi{k}"] = (torch.randn(phi_shape) / phi_shape[1] ** 0.5).to(routing)
            leaves[f"alpha{k}"] = (0.7 + 0.2 * torch.randn(3)).to(routing)
        leaves[f"bias{k}"] = torch.randn(spec.logits).to(routing) * (1 if spec.variant != "hc" else 0.3)
        leaves[f"w{k}"], leaves[f"b{k}"] = (1 + 0.2 * torch.randn(width)).to(dtype), torch.randn(width).to(dtype)
    return {name: leaf.to(DEVICE).requires_grad_() for name, leaf in leaves.items()}


def branch(u):
    return torch.tanh(u).flip(-1)


def run(spec, leaves, depth, mode, norm):
    n, text, x = spec.streams, spec.text, leaves["x"].flatten(1)
    if spec.tail:
        x = torch.cat([x, pending.pack(torch.eye(n, device=DEVICE)[0].expand(len(x), n), x.dtype)], 1)
    y = h = links = None
    for k in range(depth):
        phi, w, b = leaves.get(f"phi{k}"), leaves[f"w{k}"], leaves[f"b{k}"]
        phi = phi if phi is None else spec.definition.projection(spec, phi)
        arguments = phi, leaves[f"bias{k}"], leaves.get(f"alpha{k}"), text
        fused_norm = (norm, 1e-5, w, b if norm == "layer" else None) if norm and mode == "fused" else ()
        if mode == "fused" and k:
            x, u, h, *links = site.boundary(x, y, h, *links, *arguments, *fused_norm)
        else:
            x = site.write(x, y, h, *links, text) if k else x
            u, h, *links = site.read(x, *arguments, *fused_norm)
        links = (None, None) if mode == "unlinked" else links[:2]
        y = branch(u if fused_norm else NORMS[norm](u, w, b))
    return site.write(x, y, h, *links, text)[:, : x.shape[1] - spec.tail].unflatten(1, (n, -1))


def check(spec, tokens=19, width=40, dtype=torch.float32, mode="fused", norm="rms", depth=3):
    leaves = problem(spec, tokens, width, dtype, depth)
    exact = {name: leaf.detach().double().requires_grad_() for name, leaf in leaves.items()}
    sites = [
        (
            *(exact.get(f"{name}{k}") for name in ("phi", "bias", "alpha")),
            lambda u, k=k: branch(NORMS[norm](u, exact[f"w{k}"], exact[f"b{k}"])),
        )
        for k in range(depth)
    ]
    got, want = run(spec, leaves, depth, mode, norm), oracle.stack(exact["x"], sites, **vars(spec))
    grad = torch.randn_like(got)
    got.backward(grad)
    want.backward(grad.double())
    errors = {name: oracle.error(leaves[name].grad, leaf.grad) for name, leaf in exact.items() if leaf.grad is not None}
    errors["output"] = oracle.error(got, want)
    # The three alphas' gradients are sums over every token and logit, which mostly cancel.
    assert all(error < TOLERANCE[dtype] * (4 if "alpha" in name else 1) for name, error in errors.items()), errors


@pytest.fixture(params=ENGINES)
def kernels(request):
    return request.param


@pytest.fixture
def gpu_tiles(request, monkeypatch):
    """The interpreter runs a GPU's own forms and tiles. So that it ends soon, 17 tokens count as many."""
    monkeypatch.setattr(tiles, "FEW_TOKENS", 16)
    with targets.assume(targets.TARGETS[getattr(request, "param", "sm_90")]):
        yield


@pytest.mark.parametrize("gpu_tiles", targets.TARGETS, indirect=True)
@pytest.mark.parametrize(
    ("dtype", "tokens", "mode", "norm"),
    [(torch.bfloat16, 35, "fused", "rms"), (torch.float32, 19, "fused", "layer"), (torch.float16, 3, "linked", "")],
)
def test_the_tiles_of_each_gpu(gpu_tiles, dtype, tokens, mode, norm):
    spec = Spec(sinkhorn_iters=2, kernels="triton", group=2)
    dtype = torch.float16 if targets.obstacle(spec, dtype, torch.device(DEVICE)) else dtype
    check(spec, tokens, 136, dtype, mode, norm, depth=2)


@pytest.mark.parametrize(
    ("streams", "variant", "dtype", "width"),
    [
        (2, "hc", torch.float16, 136),
        (8, "mhc", torch.bfloat16, 72),
        (7, "mhc", torch.float32, 37),
        (4, "single-pass", torch.bfloat16, 136),
        (4, "lite", torch.bfloat16, 72),
        (2, "lite", torch.float32, 37),
        (5, "identity", torch.float16, 72),
    ],
)
def test_the_other_forms_on_hoppers_tiles(gpu_tiles, streams, variant, dtype, width):
    check(Spec(streams, variant, sinkhorn_iters=2, kernels="triton", group=2), 19, width, dtype, "fused", "layer", 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["x", "y", "h"])
@pytest.mark.parametrize(("streams", "dtype"), [(4, torch.bfloat16), (2, torch.float16), (3, torch.float32)])
@torch.no_grad()
def test_a_token_that_is_not_finite_leaves_the_others_as_they_were(gpu_tiles, kernels, streams, dtype, where, value):
    spec, bad = Spec(streams, sinkhorn_iters=1, kernels=kernels), 5
    leaves = problem(spec, 19, 72, dtype, 1)
    routing = leaves["phi0"], leaves["bias0"], leaves["alpha0"], spec.text
    x = leaves["x"].flatten(1)
    y, h, *_ = site.read(x, *routing)

    def results():
        replayed = ops.write_forward(x, [y, y], [h, h], None, spec.text)
        new, u, coefficients, *_ = site.boundary(x, y, h, None, None, *routing)
        return torch.cat([site.write(x, y, h, None, None, spec.text), *replayed, new, u, coefficients.T], 1)

    want = results()
    {"x": x, "y": y, "h": h.T}[where][bad, -1] = value
    got, others = results(), torch.arange(19) != bad
    assert torch.equal(got[others], want[others])
    assert not got[bad, : x.shape[1]].isfinite().all()


@pytest.mark.parametrize("streams", range(2, 9))
def test_every_stream_count(kernels, streams):
    check(Spec(streams, kernels=kernels, group=2), norm="layer" if streams % 2 else "rms")


@pytest.mark.parametrize("mode", ["fused", "linked", "unlinked"])
@pytest.mark.parametrize("variant", ["mhc", "hc", "single-pass", "identity", "lite"])
@pytest.mark.parametrize("dynamic", [True, False])
def test_every_variant(kernels, mode, variant, dynamic):
    spec = Spec(3, variant, dynamic, sinkhorn_iters=4, kernels=kernels, group=3)
    check(spec, tokens=5, mode=mode, norm="rms")


@pytest.mark.parametrize(
    "options", [{"eps": 1e-2}, {"mix_tanh": True}, {"mix_top_k": 2}, {"mix_top_k": 3, "eps": 1e-2}]
)
@pytest.mark.parametrize("streams", [4, 5])
def test_mix_options(kernels, options, streams):
    check(Spec(streams, sinkhorn_iters=3, kernels=kernels, **options), tokens=5, depth=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("streams", "variant", "tokens", "mode", "norm"),
    [
        (4, "mhc", 21, "fused", "rms"),
        (4, "mhc", 259, "fused", "layer"),
        (2, "mhc", 259, "linked", ""),
        (4, "hc", 259, "unlinked", ""),
        (4, "single-pass", 259, "fused", ""),
    ],
)
def test_16_bit_streams_on_both_sides_of_the_tiling_threshold(kernels, dtype, streams, variant, tokens, mode, norm):
    check(Spec(streams, variant, kernels=kernels, group=3), tokens, 136, dtype, mode, norm)


@pytest.mark.parametrize("width", [1, 72, 100, 20480])
def test_every_element_is_written_at_any_width(kernels, width):
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
    try:
        check(Spec(kernels=kernels), tokens=3, width=width, norm="rms" if 1 < width < 1000 else "", depth=2)
    finally:
        torch.use_deterministic_algorithms(False)


@given(
    streams=st.integers(2, 8),
    variant=st.sampled_from(["mhc", "hc", "single-pass"]),
    tokens=st.integers(1, 9),
    width=st.integers(3, 20),
    group=st.integers(1, 5),
    mode=st.sampled_from(["fused", "linked", "unlinked"]),
)
def test_fp64_is_exact_for_any_shape(streams, variant, tokens, width, group, mode):
    check(Spec(streams, variant, group=group), tokens, width, torch.float64, mode, "layer", depth=4)


@pytest.mark.parametrize("mode", ["fused", "linked"])
@pytest.mark.parametrize(("dtype", "tokens", "depth"), [(torch.float32, 3, 11), (torch.bfloat16, 259, 3)])
def test_results_repeat_bit_for_bit_with_and_without_replay(kernels, mode, dtype, tokens, depth):
    leaves = problem(Spec(), tokens, 24, dtype, depth)

    def gradients(group):
        out = run(Spec(sinkhorn_iters=2, kernels=kernels, group=group), leaves, depth, mode, "layer")
        return torch.autograd.grad(out.float().square().sum(), list(leaves.values()))

    assert all(map(torch.equal, gradients(1), gradients(depth)))


@pytest.mark.parametrize(("streams", "norm", "group"), [(4, "rms", 3), (4, "layer", 1), (2, "", 2)])
def test_the_single_pass_kernels(streams, norm, group):
    check(Spec(streams, "single-pass", kernels="triton", group=group), 37, 136, torch.bfloat16, "fused", norm, depth=4)


@pytest.mark.parametrize("lazy", [torch.sgn, torch._neg_view], ids=["a gradient without memory", "a negated view"])
def test_tensors_whose_memory_does_not_hold_their_values(kernels, lazy):
    leaves = problem(Spec(), 5, 12, torch.float32, 1)

    def results(text):
        x = leaves["x"].flatten(1)
        u, h, *links = site.read(x, leaves["phi0"], leaves["bias0"], leaves["alpha0"], text)
        out = site.write(x, lazy(u), h, *links[:2], text)
        return out, *torch.autograd.grad(lazy(out), leaves["x"], torch.ones_like(out))

    torch.testing.assert_close(*(results(Spec(sinkhorn_iters=2, kernels=name).text) for name in (kernels, "torch")))
