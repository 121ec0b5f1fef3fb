"""What is particular to the variants without Sinkhorn."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.hy_v4.modeling_hy_v4 import HYV4HyperConnection

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import main_output
from tests import oracle
from tests.helpers import DEVICE, ENGINES, assert_same, build, converted, gradients
from tests.zoo import ZOO


def test_identity_is_hy_v4():
    ours = mhc.Connection(32, variant="identity")
    for parameter in ours.parameters():
        nn.init.normal_(parameter, std=0.3)
    theirs = HYV4HyperConnection(transformers.HYV4Config(hidden_size=32, hc_mult=4, hc_eps=0.0, rms_norm_eps=1e-6))
    theirs.load_state_dict({"fn": ours.phi, "base": ours.bias, "scale": ours.alpha[:2]})
    x, y = torch.randn(2, 5, 4, 32), torch.randn(2, 5, 32)
    (write, want), (got, skip) = theirs(x), ours(x.flatten(-2))
    torch.testing.assert_close((got, skip + y), (want, (x + write[..., None] * y[..., None, :]).flatten(-2)))


@pytest.mark.parametrize(("name", "variant"), [("llama", "identity"), ("gpt2", "lite"), ("bert", "dual")])
def test_the_start_is_exact(name, variant):
    model, inputs = build(name), ZOO[name].inputs()
    want = main_output(model(**inputs))
    assert oracle.error(main_output(mhc.transform(model, variant=variant)(**inputs)), want) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "dual"}, "norm"),
        ({"variant": "dual", "streams": 3}, "streams"),
        ({"variant": "lite", "streams": 5}, "streams"),
    ],
    ids=str,
)
def test_refusals_leave_the_model_untouched(options, message):
    model = build("llama")
    with pytest.raises((ValueError, mhc.UnsupportedModel), match=message):
        mhc.transform(model, **options)
    assert not list(mhc.routing_parameters(model))


class PostNorm(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.branch, self.norm, self.factor = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), nn.LayerNorm(16), factor

    def forward(self, x):
        return self.norm(x * self.factor + self.branch(x))


class Stack(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.blocks = nn.ModuleList(PostNorm(factor) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("factor", [1, 1.5])
@pytest.mark.parametrize(
    ("route", "kernels"), [*(("source", name) for name in ENGINES), ("mhc", "auto"), ("export", "auto")]
)
def test_dual_against_its_oracle(route, kernels, factor):
    model, x = Stack(factor).to(DEVICE), torch.randn(2, 5, 16, device=DEVICE)
    plain = copy.deepcopy(model).double()
    model = torch.export.export(model, (x,)).module() if route == "export" else model
    mhc.transform(model, (x,), variant="dual", kernels=kernels)
    [(name, gain)] = mhc.routing_parameters(model)
    exact = nn.init.normal_(gain).detach().double().requires_grad_()
    torch.compiler.reset()
    got = (torch.compile(model, backend="mhc", fullgraph=True) if route == "mhc" else model)(x)
    want = oracle.dual(x.double(), [(block.branch, block.norm) for block in plain.blocks], exact, factor)
    weights = torch.randn_like(got)
    expected = {"output": want} | gradients(plain, (want * weights).sum()) | {name: exact.grad}
    assert_same({"output": got} | gradients(model, (got * weights).sum()), expected)


def test_the_monitor_watches_dual():
    model = converted("bert", variant="dual")
    with mhc.monitor(model) as watching:
        model(**ZOO["bert"].inputs())
    assert watching.sites[-1]["write"] == [1, 1] and watching.sites[-1]["spread"] > 0
