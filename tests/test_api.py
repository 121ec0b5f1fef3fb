"""A converted model is still the user's model. Routing is random throughout, unless a test is about the start."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import main_output
from tests import oracle, zoo
from tests.helpers import assert_same, build, converted, gradients, llama, randomise
from tests.zoo import tokens


def test_pretrained_distilgpt2_starts_exact_and_its_streams_separate():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The streams of a residual network", return_tensors="pt")
    logits, text = model(**inputs).logits, model.generate(**inputs, max_new_tokens=8, do_sample=False)
    for variant in "hc", "single-pass", "mhc":
        twin = mhc.transform(copy.deepcopy(model), variant=variant)
        assert oracle.error(twin(**inputs).logits, logits) < 1e-5
        assert torch.equal(twin.generate(**inputs, max_new_tokens=8, do_sample=False), text)
    optimizer, losses = torch.optim.Adam([p for _, p in mhc.routing_parameters(twin)], 1e-2), []
    with mhc.monitor(twin) as watching:
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(twin(**inputs, labels=inputs.input_ids).loss)
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0]
    assert watching.sites[-1]["spread"] > 1e-3


@pytest.mark.parametrize(
    "options", [{}, {"variant": "hc"}, {"variant": "single-pass"}, {"dynamic": False}, {"collapse": "learned"}], ids=str
)
def test_learns_and_every_routing_tensor_moves(options):
    model, inputs = mhc.transform(llama(), **options), tokens()
    start = {name: p.detach().clone() for name, p in mhc.routing_parameters(model)}
    optimizer, losses = torch.optim.AdamW(mhc.param_groups(model, 0.0), 1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(model(**inputs, labels=inputs["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert not [name for name, p in mhc.routing_parameters(model) if torch.equal(p, start[name])]


def test_starting_values():
    for k, site in enumerate(mhc.report(mhc.transform(llama(3))).sites):
        read, write, mix = site.connection.bias.split([4, 4, 16])
        assert torch.allclose(read.sigmoid(), torch.tensor([0.94, 0.02, 0.02, 0.02]).roll(k))
        assert not write.any() and not site.connection.phi.any() and torch.equal(mix, 6 * torch.eye(4).flatten())
        assert site.connection.phi.shape == (24, 128) and site.connection.alpha.tolist() == pytest.approx([0.01] * 3)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("variant", ["mhc", "single-pass"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_with_cache_padding_and_beams(name, variant, beams):
    model, ids = converted(name, variant=variant), tokens(2, 5)["input_ids"]
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": beams, "do_sample": False}
    cached = model.generate(ids, attention_mask=mask, **settings)
    assert torch.equal(cached, model.generate(ids, attention_mask=mask, use_cache=False, **settings))
    assert torch.equal(cached[1, 2:], model.generate(ids[1:, 2:], **settings)[0])


def test_labels_hidden_states_and_any_shape():
    model = converted("llama")
    for batch, length in (1, 2), (4, 4), (3, 32):
        ids = tokens(batch, length)["input_ids"]
        output = model(ids, labels=ids, output_hidden_states=True)
        assert torch.allclose(
            output.loss, nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        )
        assert [state.shape for state in output.hidden_states] == [(batch, length, 32)] * 3


def test_train_and_eval_still_switch_dropout():
    model, inputs = converted("gpt2"), tokens()
    assert torch.equal(model(**inputs).logits, model(**inputs).logits)
    assert not torch.equal(model.train()(**inputs).logits, model(**inputs).logits)


def test_the_class_looks_the_same_and_other_instances_are_unchanged():
    other, inputs = build("llama"), tokens()
    want, model = other(**inputs).logits, converted("llama")
    assert isinstance(model, type(other)) and str(type(model)) == str(type(other))
    assert inspect.signature(model.model.forward) == inspect.signature(other.model.forward)
    assert torch.equal(other(**inputs).logits, want) and torch.equal(build("llama")(**inputs).logits, want)


@pytest.mark.parametrize("name", ["bert", "toy_inline"])
def test_deepcopy_is_independent(name):
    model, inputs = converted(name, collapse="learned"), tokens()
    twin, want = copy.deepcopy(model), main_output(model(**inputs))
    randomise(model, seed=2)
    assert torch.equal(main_output(twin(**inputs)), want)


def test_pickle_into_a_new_process(tmp_path):
    model, inputs = converted("gpt2", layers=[0]), tokens()
    (tmp_path / "model").write_bytes(pickle.dumps((model, inputs, model(**inputs).logits.detach())))
    script = "import pickle, sys; m, i, want = pickle.load(open(sys.argv[1], 'rb'))\n"
    script += "assert m(**i).logits.allclose(want, atol=1e-6)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_autocast(name):
    model, inputs = converted(name, collapse="learned"), tokens()
    want = gradients(model, model(**inputs, labels=inputs["input_ids"]).loss)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
    assert_same(gradients(model, loss), want, 0.1)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize("variant", ["mhc", "single-pass"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(name, variant, reentrant):
    model, inputs, results = converted(name, variant=variant, recompute=4).train(), tokens(), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(gradients(model, model(**inputs, labels=inputs["input_ids"]).loss))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*results, 1e-6)


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "mixtral", "deepseek_v3", "qwen2_moe", "bert", "t5", "mamba", "toy_moe", "swin"]
)
def test_on_the_meta_device(name):
    with torch.device("meta"):
        model = zoo.ZOO[name].build()
    mhc.transform(model)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.state_dict().keys() == converted(name).state_dict().keys()


def test_a_meta_model_can_be_filled():
    with torch.device("meta"):
        model = mhc.transform(zoo.ZOO["toy"].build())
    source, inputs = converted("toy"), tokens()
    model.to_empty(device="cpu").eval().load_state_dict(source.state_dict())
    assert torch.equal(model(**inputs), source(**inputs))


def test_deepseek_v3_671b_converts_without_weights():
    with torch.device("meta"):
        model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config())
    assert len(mhc.report(mhc.transform(model)).sites) == 122
    plan = mhc.plan_pipeline(model, {"input_ids": torch.ones(32, 256).long()}, 16, 32, "dualpipev")
    assert sum(stage.parameters for stage in plan.stages) == sum(p.numel() for p in model.parameters())


def test_the_weights_are_not_copied_and_the_probe_leaves_no_trace():
    model = build("toy").train()
    model.blocks[0].norm1 = nn.Sequential(nn.BatchNorm1d(7), nn.LayerNorm(32))
    model.blocks[1].eval()
    state, addresses = copy.deepcopy(model.state_dict()), {name: p.data_ptr() for name, p in model.named_parameters()}
    modes, inputs = {module: module.training for module in model.modules()}, tokens()
    random_state = torch.get_rng_state()
    mhc.transform(model, inputs)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training == mode for module, mode in modes.items())
    assert all(torch.equal(model.state_dict()[name], value) for name, value in state.items())
    assert all(model.get_parameter(name).data_ptr() == address for name, address in addresses.items())


@pytest.mark.parametrize(
    "cast", [nn.Module.half, nn.Module.bfloat16, lambda m: m.to("cpu", torch.bfloat16), lambda m: m.double().half()]
)
def test_routing_stays_fp32(cast):
    model = converted("llama", collapse="learned")
    before = {name: p.detach().clone() for name, p in mhc.routing_parameters(model)}
    assert all(
        p.dtype == torch.float32 and torch.equal(p, before[name]) for name, p in mhc.routing_parameters(cast(model))
    )
    model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()}, assign=True)
    assert {p.dtype for _, p in mhc.routing_parameters(model)} == {torch.float32}


def test_a_second_transform_is_an_error():
    with pytest.raises(mhc.UnsupportedModel, match="already been transformed"):
        mhc.transform(converted("toy"))


@pytest.mark.parametrize(
    "options",
    [
        {"streams": 9},
        {"streams": 2.0},
        {"sinkhorn_iters": 0},
        {"variant": "x"},
        {"recompute": 0},
        {"mix_top_k": 5},
        {"layers": [2]},
        {"layers": []},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mhc.transform(build("toy"), **options)


def test_param_groups():
    model = converted("gpt2", collapse="learned")
    groups = mhc.param_groups(model, 0.1, routing_lr=0.5, routing_weight_decay=0.2)
    settings = {id(p): (group["weight_decay"], group.get("lr")) for group in groups for p in group["params"]}
    assert len(settings) == sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    for name, parameter in model.named_parameters():
        want = (0.2 * name.endswith("phi"), 0.5) if "mhc" in name else (0.1 * (parameter.ndim > 1), None)
        assert settings[id(parameter)] == want


def test_a_converted_graph_can_be_copied_and_pickled():
    blocks = zoo.Residual(zoo.mlp()), zoo.Residual(zoo.mlp())
    graph = randomise(
        mhc.transform(torch.fx.symbolic_trace(nn.Sequential(nn.Embedding(zoo.VOCAB, 32), *blocks).eval()))
    )
    ids = tokens()["input_ids"]
    for twin in copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)):
        assert torch.equal(twin(ids), graph(ids)) and len(mhc.report(twin).sites) == 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    model = llama()
    model.set_attn_implementation("flex_attention")
    assert len(mhc.report(mhc.transform(model)).sites) == 4


def test_given_the_models_rate_only_alpha_takes_a_tenth():
    model = mhc.transform(llama(), collapse="learned")
    rates = {p: group["lr"] for group in mhc.param_groups(model, lr=2.0) for p in group["params"]}
    assert all(rates[p] == (0.2 if name.endswith(".alpha") else 2.0) for name, p in model.named_parameters())
