"""The streams' dtype and device: autocast, `stream_dtype`, and a stack that ends on another device."""

import pytest
import torch
from torch import nn

import mhc_compile as mhc
from mhc_compile.kernels import ops
from mhc_compile.passes.capture.recorder import main_output
from tests import oracle, zoo
from tests.helpers import assert_same, build, converted, gradients, randomise
from tests.zoo import tokens

BF16 = torch.bfloat16


def stream_dtypes(model):
    seen = set()
    for site in mhc.report(model).sites:
        site.connection.register_forward_hook(lambda _, args, out: seen.add(out[1].streams.dtype))
    return seen


def runner(model, backend):
    torch.compiler.reset()
    return torch.compile(model, backend=backend) if backend else model


@pytest.mark.parametrize("backend", [None, "mhc"])
def test_autocast_keeps_fp32_streams_and_never_widens_a_branch(monkeypatch, backend):
    from mhc_compile.kernels import torch_engine

    model, seen, inner = converted("toy", kernels="torch"), [], torch_engine.read_backward
    monkeypatch.setattr(torch_engine, "read_backward", lambda s, saved: seen.append(saved) or inner(s, saved))
    with torch.autocast("cpu", BF16):
        out = runner(model, backend)(**tokens())
    out.sum().backward()
    assert len(seen) == 4 and {(saved.x.dtype, saved.y.dtype) for saved in seen} == {(torch.float32, BF16)}


def test_an_fp32_branch_under_autocast_keeps_its_precision():
    site, x, results = mhc.Connection(8), torch.randn(5, 32), []
    for enabled in False, True:
        with torch.autocast("cpu", BF16, enabled):
            u, skip = site(x)
            results.append(gradients(site, skip.write(u.tanh()).sin().sum()))
    assert_same(*results, 0)


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "bert", "opt", "gemma2", "mamba", "t5", "toy_deepnorm", "toy_inject"]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_streams_in_an_fp32_model(name, autocast):
    inputs, results = zoo.ZOO[name].inputs(), []
    for dtype in None, BF16:
        model = converted(name, stream_dtype=dtype, collapse="learned")
        seen = stream_dtypes(model)
        with torch.autocast("cpu", BF16, autocast):
            out = main_output(model(**inputs))
        results.append((out.dtype, {"output": out} | gradients(model, out.float().square().mean())))
        assert seen == {dtype or torch.float32}
    assert results[0][0] == results[1][0]
    assert oracle.error(results[1][1]["output"], results[0][1]["output"]) < 3e-2
    assert_same(results[1][1], results[0][1], 0.3)


def test_bf16_streams_through_the_backend_keep_their_replay(monkeypatch):
    model, inputs, replays, write = converted("llama", stream_dtype=BF16, recompute=4), tokens(), [], ops.write_forward
    monkeypatch.setattr(ops, "write_forward", lambda x, ys, *rest: replays.append(len(ys)) or write(x, ys, *rest))
    results = []
    for backend in None, "mhc":
        with torch.autocast("cpu", BF16):
            loss = runner(model, backend)(**inputs, use_cache=False).logits.float().square().mean()
        results.append(gradients(model, loss))
    assert_same(*results, 0.1)
    assert max(replays) == 3


@pytest.mark.parametrize("variant", ["mhc", "single-pass"])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_streams_of_the_other_16_bit_dtype_than_autocasts(name, variant):
    inputs = tokens()
    with torch.autocast("cpu", torch.float16):
        got, want = (converted(name, variant=variant, stream_dtype=dtype)(**inputs).logits for dtype in (BF16, None))
    assert oracle.error(got, want) < 3e-2


def test_the_report_does_not_promise_pytorch_where_triton_was_demanded():
    assert 'kernels="triton" will raise' in str(mhc.report(converted("toy", kernels="triton").double()))


def test_fp32_streams_in_a_model_that_is_cast_to_bf16_later():
    model, inputs = converted("llama", stream_dtype="float32"), tokens()
    want, seen = model(**inputs).logits, stream_dtypes(model)
    got = model.bfloat16()(**inputs).logits
    assert seen == {torch.float32} and got.dtype == BF16 and oracle.error(got, want) < 3e-2


def test_stream_dtype_is_saved_and_may_change_on_loading(tmp_path):
    converted("llama", stream_dtype=BF16).save_pretrained(tmp_path)
    assert mhc.report(mhc.from_pretrained(tmp_path)).options.stream_dtype == BF16
    assert mhc.report(mhc.from_pretrained(tmp_path, stream_dtype=None)).options.stream_dtype is None
    with pytest.raises(ValueError, match="stream_dtype must be"):
        mhc.transform(build("toy"), stream_dtype=torch.int8)


class TwoDevices(zoo.LanguageModel):
    def forward(self, input_ids):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x.to(block.norm1.weight.device))
        return self.head(x)


def test_a_learned_collapse_is_on_the_device_where_the_stack_ends():
    model = TwoDevices()
    nn.ModuleList([model.blocks[-1], model.head]).to("meta")
    mhc.transform(model, tokens(), collapse="learned")
    assert model.mhc_streams.phi.is_meta and not mhc.report(model).sites[0].connection.phi.is_meta
    assert model(**tokens()).is_meta


def test_static_cache_decoding_is_one_graph():
    from transformers import StaticCache

    model, ids, results = randomise(converted("llama")), tokens(1, 4)["input_ids"], []
    torch.compiler.reset()
    for run in model, torch.compile(model, backend="aot_eager", fullgraph=True):
        cache = StaticCache(model.config, 8)
        with torch.no_grad():
            model(ids, past_key_values=cache)
            results.append(run(ids[:, :1], past_key_values=cache).logits)
    assert oracle.error(*results) < 1e-6
