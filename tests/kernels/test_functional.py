"""The faults that other mHC kernels have had, ruled out through the public functions on each engine."""

import subprocess
import sys

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_compile import functional
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton import generate, survey
from tests import oracle
from tests.helpers import DEVICE, ENGINES, assert_same


@pytest.fixture(params=ENGINES)
def kernels(request):
    return request.param


def routing(n=4, width=24, spread=1.0, device=DEVICE):
    logits = n * (n + 2)
    values = torch.randn(logits, n * width) / (n * width) ** 0.5, spread * torch.randn(logits), spread * torch.ones(3)
    return [value.to(device) for value in values]


def site(x, parameters, kernels, iters=20):
    u, h_write, h_mix = functional.read(x, *parameters, iters, kernels=kernels)
    return functional.write(x, u.tanh(), h_write, h_mix, kernels=kernels)


def check(x, parameters, kernels, iters=20, grad=None, tolerance=1e-4):
    results = []
    for exact in False, True:
        leaves = [(t.double() if exact else t).detach().requires_grad_() for t in (x, *parameters)]
        out = (
            oracle.stack(leaves[0], [(*leaves[1:], torch.tanh)], sinkhorn_iters=iters)
            if exact
            else site(leaves[0], leaves[1:], kernels, iters)
        )
        grad = torch.randn_like(out) if grad is None else grad
        results.append(dict(enumerate([out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))])))
    assert_same(*results, tolerance)


def test_the_worked_example(kernels):
    logits = torch.tensor([[-0.5, 2.1, 0.8], [1.3, -4.0, 1.9], [0.1, 0.6, -0.2]], device=DEVICE)
    one = [[0.097, 0.705, 0.198], [0.497, 0.001, 0.501], [0.435, 0.386, 0.178]]
    twenty = [[0.102, 0.653, 0.244], [0.457, 0.001, 0.542], [0.441, 0.346, 0.213]]
    for iters, want in (1, one), (20, twenty):
        assert numpy.allclose(functional.sinkhorn(logits, iters, kernels=kernels).cpu(), want, atol=6e-4)


def test_sinkhorn_tames_the_gain_of_sixty_layers():
    rng, drawn, projected = numpy.random.default_rng(0), torch.eye(4).double(), torch.eye(4).double()
    for _ in range(60):
        matrix = torch.from_numpy(numpy.eye(4) + 0.3 * rng.standard_normal((4, 4)))
        drawn, projected = matrix @ drawn, functional.sinkhorn(matrix) @ projected
    assert functional.amax_gain(drawn) == pytest.approx(1906.8, abs=0.05)
    assert functional.amax_gain(projected) == pytest.approx(1.0, abs=1e-6)


def test_the_mix_carries_column_into_row(kernels):
    x = torch.arange(4.0, device=DEVICE).view(1, 4, 1).expand(3, 4, 8)
    shift = torch.eye(4, device=DEVICE).roll(1, 1)
    out = functional.write(x, x[:, 0], torch.zeros(4, device=DEVICE), shift, kernels=kernels)
    assert out[0, :, 0].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("lead", [(), (1,), (4,), (7,), (2, 4), (2, 1, 4)])
def test_any_leading_shape(kernels, lead):
    check(torch.randn(*lead, 4, 24, device=DEVICE), routing(), kernels, iters=3)


def test_no_tokens(kernels):
    x, parameters = torch.randn(2, 0, 4, 24, device=DEVICE, requires_grad=True), [p.requires_grad_() for p in routing()]
    site(x, parameters, kernels).sum().backward()
    assert x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in parameters)


@pytest.mark.parametrize("iters", [1, 2, 20])
def test_the_gradient_is_that_of_the_rounds_as_run(kernels, iters):
    check(torch.randn(5, 4, 24, device=DEVICE), routing(spread=8 / 2**0.5), kernels, iters, tolerance=1e-3)
    logits, grad = 8 * torch.randn(9, 5, 5, device=DEVICE), torch.randn(9, 5, 5, device=DEVICE)
    got = torch.autograd.functional.vjp(lambda x: functional.sinkhorn(x, iters, kernels=kernels), logits, grad)
    want = torch.autograd.functional.vjp(lambda x: oracle.sinkhorn(x, iters), logits.double(), grad.double())
    assert_same(dict(enumerate(got)), dict(enumerate(want)))


@pytest.mark.parametrize("layout", ["sliced", "transposed", "expanded", "offset"])
def test_any_strides(kernels, layout):
    def make():
        return {
            "sliced": torch.randn(6, 4, 48, device=DEVICE)[:, :, ::2],
            "transposed": torch.randn(24, 4, 6, device=DEVICE).permute(2, 1, 0),
            "expanded": torch.randn(1, 4, 24, device=DEVICE).expand(6, 4, 24),
            "offset": torch.randn(577, device=DEVICE)[1:].view(6, 4, 24),
        }[layout]

    phi, *rest = routing()
    check(make(), [phi.T.contiguous().T, *rest], kernels, iters=2, grad=make())


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("n", [3, 4])
@pytest.mark.parametrize("case", ["signs", "row", "column", "zero streams"])
def test_extreme_logits_stay_finite_and_in_range(kernels, n, case):
    phi, bias, alpha = routing(n)
    bias, x = 100 * bias.sign(), torch.randn(3, n, 24, device=DEVICE) * (case != "zero streams")
    if case in ("row", "column"):
        mix = bias[2 * n :].view(n, n).fill_(100)
        (mix if case == "row" else mix.T)[1] = -100
    leaves = [t.requires_grad_() for t in (x, phi, bias, alpha)]
    u, h_write, h_mix = functional.read(*leaves, kernels=kernels)
    assert oracle.error(h_mix, oracle.coefficients(*(leaf.double() for leaf in leaves))[2]) < 1e-3
    assert h_write.min() >= 0 and h_write.max() <= 2
    grads = torch.autograd.grad(functional.write(x, u, h_write, h_mix, kernels=kernels).sum(), leaves)
    assert all(grad.isfinite().all() for grad in grads)


def test_a_16_bit_branch_on_fp32_streams(kernels):
    x, y = torch.randn(5, 4, 24, device=DEVICE), torch.randn(5, 24, device=DEVICE).bfloat16().requires_grad_()
    _, h_write, h_mix = functional.read(x, *routing(), kernels=kernels)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = functional.write(x, y, h_write, h_mix, kernels=kernels)
    assert oracle.error(out, oracle.write(x, y.float(), h_write, h_mix)) < 1e-6
    out.sum().backward()
    assert oracle.error(y.grad, h_write.sum(1, keepdim=True).expand(5, 24)) < 1e-2


def test_inference_equals_training(kernels):
    x, parameters = torch.randn(5, 4, 24, device=DEVICE), [p.requires_grad_() for p in routing()]
    want = site(x, parameters, kernels, 2)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert torch.equal(site(x.clone(), parameters, kernels, 2), want)


def test_new_lengths_generate_no_new_kernels():

    sources = {
        generate.source(kernel)
        for kernel in {
            launch.kernel
            for i in range(50)
            for launch in survey.launches(Spec(), 4096, torch.bfloat16, tokens=1 + 7 * i * i)
        }
    }
    assert len(sources) <= 20  # ten kernels, in a small and a large tiling
    assert all('do_not_specialize=["T"' in source for source in sources if ", T" in source)
    assert not any("atomic_" in source for source in sources)


@given(st.integers(1, 10), st.floats(0.1, 60), st.integers(1, 30), st.integers(0, 99))
def test_sinkhorn_rows_sum_to_one(n, spread, iters, seed):
    mix = functional.sinkhorn(spread * torch.randn(3, n, n, generator=torch.Generator().manual_seed(seed)), iters)
    assert mix.min() >= 0
    assert torch.allclose(mix.sum(-1), torch.ones(3, n), atol=1e-5)


def test_bad_arguments_are_named():
    x, (phi, bias, alpha) = torch.randn(5, 4, 24), routing(device="cpu")
    with pytest.raises(ValueError, match="sinkhorn_iters must be"):
        functional.read(x, phi, bias, alpha, 0)
    with pytest.raises(ValueError, match=r"phi must be \[24, 96\]"):
        functional.read(x, phi.T, bias, alpha)
    with pytest.raises(ValueError, match="bf16, fp16 or fp32"):
        functional.read(x.double(), phi, bias, alpha, kernels="triton")


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_functions_compile_as_one_graph(dynamic):
    x, parameters = torch.randn(5, 4, 24, device=DEVICE), routing()
    torch.compiler.reset()
    compiled = torch.compile(site, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert torch.equal(compiled(x, parameters, "auto"), site(x, parameters, "auto"))


def test_works_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None; import torch, mhc_compile as mhc; from examples.gpt import *\n"
        "mhc.transform(GPT(GPTConfig(n_layer=2)))(torch.ones(1, 3).long()).sum().backward()\n"
        "mhc.functional.sinkhorn(torch.eye(3), kernels='triton')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "line 3" in result.stderr and "Triton is not installed" in result.stderr


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB")
    x, parameters = torch.randn(132_001, 4, 4096, device="cuda", dtype=torch.bfloat16), routing(width=4096)
    results = []
    for part in x, x[-300:].clone():
        out = site(part.requires_grad_(), parameters, "triton")
        results.append(
            {"out": out[-300:].float(), "dx": torch.autograd.grad(out, part, out.detach())[0][-300:].float()}
        )
    assert_same(*results, 2e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_input():
    check(torch.randn(5, 4, 24, device="cuda:1"), routing(device="cuda:1"), "triton")
