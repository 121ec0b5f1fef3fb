"""Every idiom in the zoo converts. `transform` itself checks each against the graph rewrite with random routing."""

import pytest
import torch
import transformers

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import main_output, output_tensors
from tests import oracle
from tests.helpers import build, randomise
from tests.zoo import ZOO


@pytest.mark.parametrize("name", [name for name in ZOO if name != "convnext"])
def test_converts_starts_exact_and_trains(name):
    model, inputs = build(name), ZOO[name].inputs(3, 5)
    want, keys = main_output(model(**inputs)), set(model.state_dict())
    assert mhc.transform(model, ZOO[name].inputs() if name.startswith("nn_") else None) is model
    report = mhc.report(model)
    assert len(report.sites) == ZOO[name].sites
    assert keys < set(model.state_dict())
    with torch.no_grad():
        assert oracle.error(main_output(model(**inputs)), want) < 1e-5

    output = main_output(randomise(model).train()(**inputs))
    (output * torch.randn_like(output)).sum().backward()
    assert output.shape == want.shape
    reached = [site.connection.phi.grad is not None and site.connection.phi.grad.norm() > 0 for site in report.sites]
    assert any(reached) if "layerdrop" in ZOO[name].kind else all(reached)


@pytest.mark.parametrize("name", ["gpt2", "bert", "opt", "t5", "toy_inject", "toy_deepnorm", "toy_deferred", "mamba"])
@pytest.mark.parametrize(
    "options",
    [{"variant": "single-pass"}, {"variant": "hc", "collapse": "learned", "streams": 3}, {"streams": 1}],
    ids=str,
)
def test_other_connections_start_exact(name, options):
    model, inputs = build(name), ZOO[name].inputs(3, 5)
    want = main_output(model(**inputs))
    assert oracle.error(main_output(mhc.transform(model, **options)(**inputs)), want) < 1e-5


@pytest.mark.parametrize("name", ["gpt2", "bert", "mamba", "t5", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast_first", [True, False])
def test_16_bit_models(name, dtype, cast_first):
    inputs = ZOO[name].inputs()
    want = build(name).to(dtype)(**inputs).logits
    model = mhc.transform(build(name).to(dtype)) if cast_first else mhc.transform(build(name)).to(dtype)
    got = model(**inputs).logits
    assert got.dtype == want.dtype
    assert oracle.error(got, want) < 2e-2


@pytest.mark.parametrize("name", ["gpt2", "bert", "bloom", "falcon", "toy", "toy_moe", "dinov2"])
def test_dropout_is_drawn_as_in_the_original(name):
    model, inputs, outputs = build(name).train(), ZOO[name].inputs(), []
    for step in (lambda model: model), mhc.transform:
        step(model)
        torch.manual_seed(3)
        outputs.append(main_output(model(**inputs)))
    assert oracle.error(*outputs) < 1e-5


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "bert", "t5", "bloom", "gptj", "mamba", "swin", "xlnet", "vit", "whisper"]
)
@pytest.mark.parametrize("return_dict", [True, False])
def test_hidden_states_keep_their_shape_and_start(name, return_dict):
    model, inputs = build(name), ZOO[name].inputs() | {"output_hidden_states": True, "return_dict": return_dict}
    want = output_tensors(model(**inputs))
    got = output_tensors(mhc.transform(model)(**inputs))
    assert all(oracle.error(a, b) < 1e-5 for a, b in zip(got, want, strict=True))


def test_channels_first_is_refused():
    with pytest.raises(mhc.UnsupportedModel, match=r"modeling_convnext.py:\d+.*channels are not the last"):
        mhc.transform(build("convnext"))


def test_hidden_states_of_a_pyramid_whose_widths_collide():
    sizes = {"hidden_sizes": [8, 16, 32, 64], "num_attention_heads": [1] * 4, "depths": [2] * 4, "image_size": 64}
    model, pixels = transformers.PvtModel(transformers.PvtConfig(**sizes)).eval(), torch.randn(2, 3, 64, 64)
    want = model(pixels, output_hidden_states=True).hidden_states
    got = mhc.transform(model)(pixels, output_hidden_states=True).hidden_states
    assert all(oracle.error(a, b) < 1e-5 for a, b in zip(got, want, strict=True))
