"""Each way into a saved folder gives the model with its routing, or raises."""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

import mhc_compile as mhc
from mhc_compile.passes import convert
from mhc_compile.passes.capture.recorder import main_output
from tests.helpers import FAMILIES, build, converted, llama, randomise
from tests.zoo import ZOO

STORED = Path(__file__).parent.parent / "stored"


def output(model, name="llama"):
    torch.manual_seed(0)
    return main_output(model.eval()(**ZOO[name].inputs()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, models = tmp_path_factory.mktemp("saved"), {name: converted(name, collapse="learned") for name in FAMILIES}
    for name, model in models.items():
        model.save_pretrained(root / name)
    return {name: (root / name, model) for name, model in models.items()}


@pytest.fixture
def no_probe(monkeypatch):
    monkeypatch.setattr(convert, "passes_for", None)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_auto_class_loads_the_routing(saved, name, no_probe):
    folder, model = saved[name]
    config = json.loads((folder / "config.json").read_text())
    assert config["model_type"] == f"mhc_{name}" and config["architectures"] == [f"Mhc{type(model).__name__}"]
    routing = {tuple(p.flatten().tolist()) for _, p in mhc.routing_parameters(model)}
    assert len(config["auto_map"]) > 5
    for auto in config["auto_map"].keys() - {"AutoConfig"}:
        again = getattr(transformers, auto).from_pretrained(folder)
        own = {tuple(p.flatten().tolist()) for _, p in mhc.routing_parameters(again)}
        assert own == routing or (name == "t5" and len(own & routing) == len(own) == 15), auto  # or the encoder alone
        if type(again).__name__ == type(model).__name__:
            assert torch.equal(output(again, name), output(model, name))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_new_head_gets_the_trunk_and_saves_again(saved, name, tmp_path, no_probe):
    folder, model = saved[name]
    headed = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    headed.save_pretrained(tmp_path)
    again = mhc.from_pretrained(tmp_path)
    assert type(again).__name__ == type(headed).__name__ and again.config.num_labels == 3
    bare = transformers.AutoModel.from_pretrained(folder)
    assert torch.equal(output(again.base_model, name), output(bare, name))
    assert name == "t5" or torch.equal(output(bare, name), output(model.base_model, name))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_from_config(saved, name, device, no_probe):
    folder, model = saved[name]
    with torch.device(device):
        again = getattr(transformers, FAMILIES[name]).from_config(transformers.AutoConfig.from_pretrained(folder))
    assert {p.device.type for p in again.parameters()} == {device}
    assert [site.name for site in mhc.report(again).sites] == [site.name for site in mhc.report(model).sites]
    if device == "cpu":
        assert not any(site.connection.phi.any() for site in mhc.report(again).sites)
        again.load_state_dict(model.state_dict())
        assert torch.equal(output(pickle.loads(pickle.dumps(copy.deepcopy(again))), name), output(model, name))


NEW_PROCESS = """
import sys, torch, transformers
for folder, auto, file in zip(*[iter(sys.argv[1:])] * 3):
    for loader, flag in (getattr(transformers, auto), False), (transformers.CLIPTextModel, True):
        try:
            loader.from_pretrained(folder, trust_remote_code=flag)
            sys.exit("A plain model was returned.")
        except (ValueError, TypeError, AttributeError):
            pass
    inputs, want = torch.load(file)
    assert torch.equal(getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True)(**inputs)[0], want)
    assert torch.equal(getattr(transformers, auto).from_pretrained(folder)(**inputs)[0], want)
assert "mhc_compile.passes.convert" not in sys.modules
"""


def test_a_new_process_needs_the_flag_and_not_the_compiler(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path))
    arguments = []
    for name, (folder, model) in saved.items():
        torch.save((inputs := ZOO[name].inputs(), model(**inputs)[0]), tmp_path / name)
        arguments += [folder, FAMILIES[name], tmp_path / name]
    subprocess.run([sys.executable, "-c", NEW_PROCESS, *arguments], check=True, stdin=subprocess.DEVNULL)


def test_the_class_of_one_part_refuses_too(tmp_path):
    converted("clip").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"mhc_compile\.from_pretrained"):
        transformers.CLIPTextModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(("name", "task"), [("llama", "text-generation"), ("bert", "fill-mask")])
def test_pipeline(saved, name, task, tmp_path):
    import tokenizers

    folder, model = saved[name]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(97)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, mask_token="9").save_pretrained(tmp_path)
    options = {"max_new_tokens": 1, "do_sample": False, "return_tensors": True} if name == "llama" else {}
    result = transformers.pipeline(task, str(tmp_path))("5 6 9", **options)[0]
    best = result["token"] if name == "bert" else result["generated_token_ids"][-1]
    assert best == model(torch.tensor([[5, 6, 9]])).logits[0, -1].argmax()


def test_no_code_of_the_folder_runs(saved, tmp_path):
    shutil.copytree(saved["llama"][0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "modeling_mhc.py").write_text("raise SystemExit")
    assert torch.equal(output(mhc.from_pretrained(tmp_path)), output(saved["llama"][1]))


@pytest.mark.parametrize("stored", [False, True])
def test_the_arguments_of_transformers(saved, stored):
    folder = STORED / "format1" / "llama-mhc" if stored else saved["llama"][0]
    whole, ids = mhc.from_pretrained(folder), torch.tensor([[3, 4, 5]])
    model, info = mhc.from_pretrained(
        folder, attention_dropout=0.25, attn_implementation="eager", dtype=torch.bfloat16, output_loading_info=True
    )
    assert (model.config.attention_dropout, model.config._attn_implementation) == (0.25, "eager")
    assert not info["missing_keys"] and not info["unexpected_keys"] and model.dtype == torch.bfloat16
    assert all(map(torch.equal, *([p for _, p in mhc.routing_parameters(m)] for m in (model, whole))))
    plain = transformers.LlamaConfig.from_pretrained(folder, rms_norm_eps=0.5)
    for config in plain, copy.deepcopy(model.config):
        config.rms_norm_eps = 0.5
        again = mhc.from_pretrained(folder, config=config, dtype=torch.float32)
        torch.testing.assert_close(again(ids).logits, mhc.from_pretrained(folder, rms_norm_eps=0.5)(ids).logits)
        assert not torch.allclose(again(ids).logits, whole(ids).logits)


def test_fewer_layers_load_and_more_are_refused(saved):
    folder, model = saved["llama"]
    shorter = copy.deepcopy(model)
    del shorter.model.layers[1]
    assert torch.equal(output(mhc.from_pretrained(folder, num_hidden_layers=1)), output(shorter))
    with pytest.raises(mhc.CheckpointMismatch, match="has 3 layers, not 2"):
        mhc.from_pretrained(folder, num_hidden_layers=3)


@pytest.mark.parametrize("name", FAMILIES)
def test_offloading(saved, name, tmp_path):
    folder, model = saved[name]
    offload = {"device_map": "auto", "max_memory": {"cpu": 60_000}, "offload_folder": tmp_path / "spill"}
    loaded = mhc.from_pretrained(folder, **offload)
    assert any(p.is_meta for p in loaded.parameters())
    torch.testing.assert_close(output(loaded, name), output(model, name))

    build(name).save_pretrained(tmp_path / "plain")
    offloaded = getattr(transformers, FAMILIES[name]).from_pretrained(tmp_path / "plain", **offload)
    randomise(mhc.transform(offloaded, collapse="learned")).save_pretrained(tmp_path / "again")
    torch.testing.assert_close(output(offloaded, name), output(model, name))
    torch.testing.assert_close(output(mhc.from_pretrained(tmp_path / "again"), name), output(model, name))


def same_sites(self, hidden_states, **kwargs):
    hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
    return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


def one_site(self, hidden_states, **kwargs):
    normed = self.input_layernorm(hidden_states)
    return hidden_states + (self.self_attn(normed, **kwargs)[0] + self.mlp(normed))


def with_layer_code(monkeypatch, forward):
    forward = type(forward)(forward.__code__, globals())
    source = Path(__file__).read_text().replace(f"def {forward.__name__}(", "def forward(")
    name = f"{forward.__name__}.py"
    monkeypatch.setitem(sys.modules["linecache"].cache, name, (1, None, source.splitlines(True), name))
    code = forward.__code__.replace(co_name="forward", co_filename=name)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", type(forward)(code, globals()))


def test_other_code_in_transformers_loads_only_if_it_has_the_same_sites(saved, monkeypatch):
    folder, model = saved["llama"]
    want = output(model)
    with_layer_code(monkeypatch, same_sites)
    with pytest.warns(UserWarning, match="found the same sites"):
        assert torch.equal(output(transformers.AutoModelForCausalLM.from_pretrained(folder)), want)
    with_layer_code(monkeypatch, one_site)
    with pytest.raises(mhc.CheckpointMismatch, match=r"LlamaDecoderLayer\.forward.*other sites"):
        mhc.from_pretrained(folder)


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path, *(place for key, item in items for place in places(item, (*path, key)))]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data(), junk=st.sampled_from([None, -1, 10**10, "x", [], {}, [[10**6, 10**6]], 3, ...]))
def test_a_damaged_entry_is_refused_or_harmless(saved, tmp_path_factory, data, junk):
    (source, model), folder = saved["llama"], tmp_path_factory.mktemp("damaged")
    shutil.copytree(source, folder, dirs_exist_ok=True)

    def damage(config):
        *path, last = data.draw(st.sampled_from(places(config["mhc"], ("mhc",))))
        for key in path:
            config = config[key]
        config.pop(last) if junk is ... else config.__setitem__(last, junk)

    edit_config(folder, damage)
    try:
        again = mhc.from_pretrained(folder)
    except mhc.CheckpointMismatch:
        return
    assert torch.equal(output(again), output(model))


@pytest.mark.parametrize(
    "item",
    [
        {"shape": [10**5, 2 * 10**5], "float": True},
        {"shape": [1, 10**10], "dtype": "torch.int64", "runs": [[1, 10**10]]},
        {"shape": [1, 2], "dtype": "torch.int64", "runs": [[1, 10**10]]},
        {"shape": [1, 2], "dtype": "torch.load", "runs": [[1, 2]]},
    ],
)
def test_absurd_inputs_in_format_1_are_refused(tmp_path, item):
    shutil.copytree(STORED / "format1" / "llama-mhc", tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, lambda config: config["mhc"].update(inputs={"args": [item], "kwargs": {}}))
    with pytest.raises(mhc.CheckpointMismatch, match="damaged"):
        mhc.from_pretrained(tmp_path)


def test_a_missing_routing_weight_is_refused(saved, tmp_path):
    shutil.copytree(saved["llama"][0], tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "1.mlp_mhc.phi" not in k}, tmp_path / "model.safetensors")
    with pytest.raises(mhc.CheckpointMismatch, match=r"1\.mlp_mhc\.phi"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_state_dicts_average():
    models = [randomise(mhc.transform(llama()), seed) for seed in range(3)]
    states = [model.state_dict() for model in models]
    want = sum(state["model.layers.0.mlp_mhc.phi"] for state in states) / 3
    models[0].load_state_dict({key: sum(state[key] / 3 for state in states) for key in states[0]})
    torch.testing.assert_close(models[0].model.layers[0].mlp_mhc.phi, want)


def test_what_servers_assume(saved, no_probe):
    """They build the bare model on meta, decorate its class, swap its layers and copy in the weights by name."""
    (folder, model), ids, calls = saved["llama"], torch.tensor([[3, 4, 5, 6]]), []
    config = transformers.AutoConfig.from_pretrained(folder)
    assert not hasattr(transformers, config.architectures[0])
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        cls = type(transformers.AutoModel.from_config(config))
        patch.setattr(cls, "__init__", lambda self, config, inner=cls.__init__: calls.append(inner(self, config)))
        bare = transformers.AutoModel.from_config(config, trust_remote_code=True)
    assert type(bare) is cls and calls and bare.is_backend_compatible()
    for name, module in list(bare.named_modules()):
        if isinstance(module, torch.nn.Linear):
            bare.set_submodule(name, torch.nn.Linear(module.in_features, module.out_features, False))
    bare.rotary_emb = model.model.rotary_emb
    for key, value in load_file(folder / "model.safetensors").items():
        owner, _, name = key.removeprefix("model.").rpartition(".")
        is_ignored = any(re.search(pattern, key) for pattern in bare._keys_to_ignore_on_load_unexpected)
        if key.startswith("model.") and not is_ignored:
            assert ("mhc" in key) == any(part in bare._keep_in_fp32_modules_strict for part in key.split("."))
            assert isinstance(getattr(bare.get_submodule(owner), name), torch.nn.Parameter)
            setattr(bare.get_submodule(owner), name, torch.nn.Parameter(value))
    with torch.inference_mode():
        packed = bare(inputs_embeds=bare.embed_tokens(ids), use_cache=False, return_dict=False)[0]
    assert torch.equal(packed, model.model(ids)[0])


@pytest.mark.parametrize("loader", [transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_a_plain_config_does_not_get_a_plain_model(saved, loader):
    with pytest.raises(mhc.CheckpointMismatch, match="would drop"):
        loader.from_pretrained(saved["llama"][0], config=build("llama").config)


def test_a_variant_of_the_weights_and_a_device_map_for_the_plain_model(saved, tmp_path):
    model = saved["llama"][1]
    model.save_pretrained(tmp_path, variant="fp16", max_shard_size="30KB")
    names = ["embed_tokens", "layers.0", "norm", "rotary_emb"]
    places = {f"model.{name}": "cpu" for name in names} | {"model.layers.1": "disk", "lm_head": "cpu"}
    again = mhc.from_pretrained(tmp_path, variant="fp16", device_map=places, offload_folder=tmp_path / "spill")
    torch.testing.assert_close(output(again), output(model))
