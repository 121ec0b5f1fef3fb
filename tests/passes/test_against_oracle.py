"""The source rewrite, the graph rewrite and the backend, against a hand-written fp64 model."""

import pytest
import torch
from torch import fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import mhc_compile as mhc
from examples.gpt import GPT, GPTConfig
from mhc_compile.passes.capture.recorder import main_output
from tests import oracle
from tests.helpers import DEVICE, assert_same, build, gradients, randomise
from tests.zoo import ZOO

pytestmark = pytest.mark.device


class Traceable(GPT):
    def forward(self, tokens):
        x = self.embed(tokens) + self.position.weight[:5]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def gpt(dtype=torch.float64):
    torch.manual_seed(0)
    return Traceable(GPTConfig(n_layer=2, width=16)).to(DEVICE, dtype)


def by_hand(model, connections, tokens, options):
    x = model.embed(tokens) + model.position.weight[:5]
    branches = [f for b in model.blocks for f in (nn.Sequential(b.attn_norm, b.attn), nn.Sequential(b.mlp_norm, b.mlp))]
    sites = [(c.phi, c.bias, c.alpha, branch) for c, branch in zip(connections, branches, strict=True)]
    x = oracle.stack(torch.stack([x] * options.get("streams", 4), -2), sites, **options)
    return model.head(model.norm(x.sum(-2) if options.get("collapse") == "sum" else x.mean(-2)))


@sdpa_kernel(SDPBackend.MATH)  # torch 2.11 cannot compile its fused attention in fp64
def check(route, options, dtype=torch.float64, tolerance=1e-9):
    tokens, model = torch.randint(256, (3, 5), device=DEVICE), gpt(dtype)
    if route == "symbolic":
        model = fx.symbolic_trace(model)
    elif route == "export":
        model = torch.export.export(model, (tokens,)).module()
    randomise(mhc.transform(model, (tokens,), **options))
    run = model
    if route in ("mhc", "inductor"):
        torch.compiler.reset()
        run = torch.compile(model, backend=route, fullgraph=True)

    plain, sites = gpt(dtype).double(), mhc.report(model).sites
    twins = [mhc.Connection(16, **options).to(DEVICE, torch.float64) for _ in sites]
    for twin, site in zip(twins, sites, strict=True):
        twin.load_state_dict(site.connection.state_dict())
    got, want = run(tokens), by_hand(plain, twins, tokens, options)
    weights = torch.randn_like(got)
    expected = gradients(plain, (want * weights).sum())
    expected |= {
        f"{s.name}.{name}": p.grad for s, twin in zip(sites, twins, strict=True) for name, p in twin.named_parameters()
    }
    assert_same({"output": got} | gradients(model, (got * weights).sum()), {"output": want} | expected, tolerance)


@pytest.mark.parametrize("route", ["source", "symbolic", "export", "mhc"])
@pytest.mark.parametrize("variant", ["mhc", "hc", "single-pass", "identity", "lite"])
def test_outputs_and_every_gradient(route, variant):
    check(route, {"variant": variant})


@pytest.mark.parametrize(
    "options",
    [
        {"streams": 2, "collapse": "sum"},
        {"streams": 8, "recompute": False},
        {"dynamic": False, "sinkhorn_iters": 1},
        {"mix_tanh": True, "mix_top_k": 2, "recompute": 4},
    ],
    ids=str,
)
def test_options(options):
    check("source", options)


def test_plain_inductor():
    check("inductor", {})


@pytest.mark.parametrize("route", ["source", "mhc"])
def test_on_the_triton_kernels(route):
    check(route, {"kernels": "triton"}, torch.float32, 2e-4)


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "bert",
        "opt",
        "gptj",
        "t5",
        "toy_deepnorm",
        "toy_functional_add",
        "toy_inplace",
        "toy_inject",
        "toy_looped",
    ],
)
def test_an_exported_graph_converts_like_its_source(name):
    inputs = ZOO[name].inputs() | ({"use_cache": False} if name in ("llama", "opt", "gptj", "t5") else {})
    graph = randomise(mhc.transform(torch.export.export(build(name), (), inputs).module()))
    model = randomise(mhc.transform(build(name)))
    assert oracle.error(main_output(graph(**inputs)), main_output(model(**inputs))) < 1e-5


@pytest.mark.parametrize("strict", [True, False])
def test_a_converted_model_exports_and_the_export_trains(strict):
    model, tokens = (
        randomise(mhc.transform(gpt(), (torch.zeros(1, 5, dtype=torch.long, device=DEVICE),))),
        torch.randint(256, (3, 5), device=DEVICE),
    )
    program = torch.export.export(model, (tokens,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict)
    exported = program.module()
    assert_same(
        gradients(exported, exported(tokens[:2]).square().sum()), gradients(model, model(tokens[:2]).square().sum())
    )
    assert oracle.error(program.run_decompositions().module()(tokens), model(tokens)) < 1e-12
