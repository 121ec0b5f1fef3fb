"""Whole models on a GPU: compiled, captured in CUDA graphs, under autocast and across two devices."""

import copy

import pytest
import torch

import mhc_compile as mhc
from tests import oracle
from tests.helpers import assert_same, gradients, llama, randomise

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def twins(dtype, layers=3, **options):
    """One model on the kernels, and the same on the PyTorch path."""
    plain = llama(layers, hidden_size=256).to("cuda", dtype)
    return [randomise(mhc.transform(copy.deepcopy(plain), kernels=kernels, **options)) for kernels in ("auto", "torch")]


def step(model, run, ids):
    return gradients(model, run(ids, use_cache=False).logits.float().square().mean())


def batch():
    return torch.randint(32, (16, 32), device="cuda")


@pytest.mark.parametrize("variant", ["mhc", "single-pass"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float32, 2e-3)])
def test_the_backend_follows_the_pytorch_path_and_repeats_bit_for_bit(variant, dtype, tolerance):
    (model, twin), ids = twins(dtype, variant=variant, recompute=3), batch()
    compiled = torch.compile(model, backend="mhc")
    assert_same(step(model, compiled, ids), step(twin, twin, ids), tolerance)
    assert "Kernels: Triton." in str(mhc.report(model))
    logits = compiled(ids, use_cache=False).logits
    assert all(torch.equal(compiled(ids, use_cache=False).logits, logits) for _ in range(30))


@pytest.mark.parametrize("stream_dtype", [None, torch.bfloat16])
def test_autocast(stream_dtype):
    (model, twin), ids = twins(torch.float32, stream_dtype=stream_dtype), batch()

    def under_autocast(run):
        return torch.autocast("cuda", torch.bfloat16)(lambda *args, **kwargs: run(*args, **kwargs))

    for run in model, torch.compile(model, backend="mhc"):
        assert_same(step(model, under_autocast(run), ids), step(twin, under_autocast(twin), ids), 0.1)


def test_reduce_overhead():
    from torch._dynamo.utils import counters

    model, _ = twins(torch.bfloat16)
    compiled, skips = (
        torch.compile(model, backend="mhc", mode="reduce-overhead"),
        counters["inductor"]["cudagraph_skips"],
    )
    for _ in range(4):  # it warms up, records, then replays
        torch.compiler.cudagraph_mark_step_begin()
        ids = batch()
        assert_same(step(model, compiled, ids), step(model, model, ids), 0.1)
    assert counters["inductor"]["cudagraph_skips"] == skips


@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 300])
def test_an_eager_site_in_a_cuda_graph(tokens):
    site, x = mhc.Connection(256, device="cuda"), torch.randn(tokens, 1024, device="cuda", dtype=torch.bfloat16)
    site.phi.normal_()

    def run():
        u, skip = site(x)
        return skip.write(u)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    x.normal_()
    graph.replay()
    assert torch.equal(captured, run())


def test_generate_with_a_static_cache():
    model, twin = twins(torch.float32)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    ids = batch()[:1, :5]
    assert torch.equal(
        model.eval().generate(ids, cache_implementation="static", **settings), twin.generate(ids, **settings)
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_two_gpus():
    from accelerate import dispatch_model

    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "model.layers.1": 1, "model.norm": 1}
    model, ids = dispatch_model(llama(), places | {"lm_head": 1}), batch()
    want = model(ids).logits
    assert oracle.error(mhc.transform(model, collapse="learned")(ids).logits, want) < 1e-3
