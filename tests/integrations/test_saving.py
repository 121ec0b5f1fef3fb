import contextlib
import copy
import gc
import itertools
import json
import pathlib
import pickle
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import main_output
from tests import oracle
from tests.helpers import build, converted, randomise
from tests.zoo import ZOO


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"streams": 3, "sinkhorn_iters": 5, "collapse": "learned", "eps": 1e-6, "mix_top_k": 2}),
        ("gpt2", {"variant": "single-pass", "layers": slice(1, None)}),
        ("mixtral", {"variant": "hc", "dynamic": False, "layers": range(1)}),
        ("llama", {"streams": 1}),
        ("llama", {"variant": "identity"}),
        ("gpt2", {"variant": "lite", "streams": 3}),
        ("bert", {"variant": "dual"}),
        ("t5", {}),
        ("bert", {}),
        ("vit", {}),
        ("gpt_neox", {}),
        ("whisper", {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_round_trip(tmp_path, name, options, dtype):
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in ZOO[name].inputs().items()}
    model = randomise(mhc.transform(build(name).to(dtype), inputs if name in ("t5", "whisper") else None, **options))
    model.save_pretrained(tmp_path, max_shard_size="40KB" if dtype == torch.float32 else "1GB")
    again = mhc.from_pretrained(tmp_path)
    assert again.state_dict().keys() == model.state_dict().keys()
    assert all(torch.equal(value, again.state_dict()[key]) for key, value in model.state_dict().items())
    assert oracle.error(main_output(again(**inputs)), main_output(model(**inputs))) < (
        1e-6 if dtype == torch.float32 else 1e-2
    )
    again.save_pretrained(tmp_path / "again")
    assert mhc.report(mhc.from_pretrained(tmp_path / "again")).options == mhc.report(model).options


@pytest.mark.parametrize("loader", ["LlamaForCausalLM", "LlamaModel", "LlamaForSequenceClassification"])
def test_no_plain_loader_drops_the_routing(tmp_path, loader):
    converted("llama").save_pretrained(tmp_path)
    for settings in {}, {"config": transformers.AutoConfig.from_pretrained(tmp_path)}:
        with pytest.raises(ValueError, match=r"mhc_compile\.from_pretrained"):
            getattr(transformers, loader).from_pretrained(tmp_path, **settings)


def test_the_inner_model_is_marked_when_it_is_saved_alone(tmp_path):
    model, inputs = converted("llama"), ZOO["llama"].inputs()
    model.model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"mhc_compile\.from_pretrained"):
        transformers.LlamaModel.from_pretrained(tmp_path)
    assert torch.equal(mhc.from_pretrained(tmp_path)(**inputs)[0], model.model(**inputs)[0])


def test_a_model_converted_through_its_inner_model_is_marked(tmp_path):
    model = build("llama")
    mhc.transform(model.model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"mhc_compile\.from_pretrained"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)


def test_the_model_around_a_converted_one_is_marked_after_the_collector_is_frozen(tmp_path):
    model, inputs = build("llama"), ZOO["llama"].inputs()
    gc.freeze()
    try:
        randomise(mhc.transform(model.model))
    finally:
        gc.unfreeze()
    model.generate(**inputs, max_new_tokens=1)
    pickle.loads(pickle.dumps(copy.deepcopy(model))).save_pretrained(tmp_path)
    assert torch.equal(mhc.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(("name", "part"), [("clip", "text_model"), ("mixtral", "model"), ("bart", "model.encoder")])
@pytest.mark.parametrize("grafted", [False, True])
def test_a_model_with_one_converted_part_round_trips(tmp_path, name, part, grafted):
    model, inputs = build(name), ZOO[name].inputs()
    converted_part = randomise(mhc.transform((build(name) if grafted else model).get_submodule(part)))
    model.set_submodule(part, converted_part)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"mhc_compile\.from_pretrained"):
        type(model).from_pretrained(tmp_path)
    assert torch.equal(main_output(mhc.from_pretrained(tmp_path)(**inputs)), main_output(model(**inputs)))


def test_a_plain_model_that_shares_its_config_with_a_converted_inner_one_saves_as_before(tmp_path):
    plain = build("llama")
    mhc.transform(type(plain)(plain.config).model)
    plain.save_pretrained(tmp_path)
    assert type(plain).from_pretrained(tmp_path).state_dict().keys() == plain.state_dict().keys()


def test_a_plain_model_with_the_same_config_object_saves_as_before(tmp_path):
    plain = build("llama")
    mhc.transform(type(plain)(plain.config)).save_pretrained(tmp_path / "mhc")
    plain.save_pretrained(tmp_path)
    assert type(plain).from_pretrained(tmp_path).state_dict().keys() == plain.state_dict().keys()
    with pytest.raises(mhc.CheckpointMismatch, match="not an mHC checkpoint"):
        mhc.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "options", [{"sinkhorn_iters": 3}, {"variant": "single-pass"}, {"collapse": "sum"}, {"eps": 1e-6}], ids=str
)
def test_other_options_are_refused_before_any_routing_is_loaded(tmp_path, options):
    saved, model = converted("llama"), mhc.transform(build("llama"), **options)
    with pytest.raises(mhc.CheckpointMismatch, match=next(iter(options))):
        model.load_state_dict(saved.state_dict(), strict=False)
    assert not any(site.connection.phi.any() for site in mhc.report(model).sites)
    saved.save_pretrained(tmp_path)
    with pytest.raises(mhc.CheckpointMismatch):
        mhc.from_pretrained(tmp_path, **options)
    assert mhc.report(mhc.from_pretrained(tmp_path, recompute=False, kernels="torch")).options.recompute is False


def test_a_newer_format_is_refused(tmp_path):
    converted("llama").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["mhc"]["format"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(mhc.CheckpointMismatch, match="Upgrade"):
        mhc.from_pretrained(tmp_path)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.device
def test_deepseek_v4_weights_at_large_logits(kernels):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.DeepseekV4Config(hidden_size=16)
    theirs, head = v4.DeepseekV4HyperConnection(config).to(device), v4.DeepseekV4HyperHead(config).to(device)
    for name, parameter in [*theirs.named_parameters(), *head.named_parameters()]:
        torch.nn.init.normal_(parameter, std=0.3 if name.endswith("fn") else 3)
    ours = mhc.Connection(16, eps=1e-6, kernels=kernels, device=device)
    collapse = mhc.Streams(16, eps=1e-6, collapse="learned", device=device)
    for module, source in (ours, theirs), (collapse, head):
        mhc.load_deepseek(module, source.state_dict())
        assert all(torch.equal(value, source.state_dict()[key]) for key, value in mhc.to_deepseek(module).items())

    x = torch.randn(2, 9, 4, 16, device=device)
    post, comb, u = theirs(x)
    got, skip = ours(x.flatten(2))
    assert oracle.error(got, u) < 1e-5
    assert oracle.error(skip.write(u), (post[..., None] * u[..., None, :] + comb.mT @ x).flatten(2)) < 1e-5
    assert oracle.error(collapse(x.flatten(2)), head(x)) < 1e-5
    with pytest.raises(mhc.CheckpointMismatch, match="eps=1e-06"):
        mhc.load_deepseek(mhc.Connection(16), theirs.state_dict())


def test_the_example_text_stays_out_of_the_checkpoint(tmp_path):
    mhc.transform(build("llama"), {"input_ids": torch.tensor([[71, 83, 59]])}).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["mhc"]["inputs"]["kwargs"]["input_ids"]["runs"] == [
        [1, 3]
    ]


def logits(model):
    return model(torch.tensor([[3, 4, 5]])).logits


@pytest.mark.parametrize(("before", "after"), [("1GB", "1GB"), ("30KB", "30KB"), ("1GB", "30KB"), ("30KB", "1GB")])
def test_a_save_that_stops_at_any_rename_leaves_a_whole_model(tmp_path, monkeypatch, before, after):
    old, new = converted("llama"), randomise(mhc.transform(build("llama", 1)), 2)
    replace, stops = pathlib.Path.replace, 0

    def failing(self, target):
        if next(count) == stops:
            raise OSError("stopped")
        return replace(self, target)

    while True:
        folder, count = tmp_path / str(stops), itertools.count()
        old.save_pretrained(folder, max_shard_size=before)
        with monkeypatch.context() as patch:
            patch.setattr(pathlib.Path, "replace", failing)
            try:
                new.save_pretrained(folder, max_shard_size=after)
                break
            except OSError:
                stops += 1
        assert torch.equal(logits(mhc.from_pretrained(folder)), logits(old))
    assert stops > 3 and torch.equal(logits(mhc.from_pretrained(folder)), logits(new))
    new.save_pretrained(tmp_path / "clean", max_shard_size=after)
    assert len(list(folder.iterdir())) == len(list((tmp_path / "clean").iterdir()))


@pytest.mark.parametrize("grafted", [False, True])
def test_the_config_alone_keeps_the_marks(tmp_path, grafted):
    model = converted("llama")
    if grafted:
        trunk, model = model.model, build("llama")
        model.model = trunk
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    (tmp_path / "modeling_mhc.py").unlink()
    model.config.attention_dropout = 0.25
    copy.deepcopy(model).config.save_pretrained(tmp_path)
    again = mhc.from_pretrained(tmp_path)
    assert torch.equal(logits(again), logits(model)) and again.config.attention_dropout == 0.25
    assert (tmp_path / "modeling_mhc.py").exists()


def test_the_users_config_object_stays_plain_and_in_step():
    config = build("llama").config
    model = mhc.transform(transformers.AutoModelForCausalLM.from_config(config))
    config.use_cache = False
    assert model.config.use_cache is model.model.config.use_cache is False and model.config.model_type == "llama"
    assert not list(mhc.routing_parameters(transformers.AutoModelForCausalLM.from_config(config)))


@pytest.mark.parametrize("fails", [False, True])
def test_push_to_hub_on_saving(tmp_path, monkeypatch, fails):
    uploads = {}

    def commit(self, repo_id, operations, **_):
        uploads[repo_id] = {each.path_in_repo: pathlib.Path(each.path_or_fileobj).read_bytes() for each in operations}
        if fails:
            raise ConnectionError

    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda self, name, **_: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", commit)
    monkeypatch.setattr(
        transformers.modeling_utils, "create_and_tag_model_card", lambda *_, **__: huggingface_hub.ModelCard("")
    )
    with pytest.raises(ConnectionError) if fails else contextlib.nullcontext():
        converted("llama").save_pretrained(tmp_path / "tuned", push_to_hub=True)
    assert uploads == {"tuned": {path.name: path.read_bytes() for path in (tmp_path / "tuned").iterdir()}}
    assert {"modeling_mhc.py", "model.safetensors"} < uploads["tuned"].keys()
