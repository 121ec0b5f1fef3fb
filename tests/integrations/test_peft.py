import json

import peft
import pytest
import torch
import transformers

import mhc_compile as mhc
from tests.helpers import FAMILIES, build, converted, randomise
from tests.zoo import ZOO

TASKS = {"llama": "CAUSAL_LM", "bert": None, "t5": "SEQ_2_SEQ_LM"}


def logits(model, name="llama"):
    torch.manual_seed(0)
    return model.eval()(**ZOO[name].inputs()).logits


def base(folder, name="llama"):
    """A plain model that knows where it came from."""
    plain = build(name)
    plain.save_pretrained(folder / "base")
    return type(plain).from_pretrained(folder / "base")


def train(model, name="llama"):
    """Returns whether the routing changed."""
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-2)
    before = {key: p.clone() for key, p in mhc.routing_parameters(model) if "original_module" not in key}
    for _ in range(3):
        optimizer.zero_grad()
        logits(model, name).sin().sum().backward()
        optimizer.step()
    changed = {not torch.equal(model.get_parameter(key), p) for key, p in before.items() if key.endswith("phi")}
    assert len(changed) == 1
    return changed.pop()


@pytest.mark.parametrize("name", FAMILIES)
def test_an_ordinary_config_trains_and_saves_a_fresh_routing(tmp_path, name):
    config = peft.LoraConfig(task_type=TASKS[name])
    model = peft.get_peft_model(mhc.transform(base(tmp_path, name), streams=3, collapse="learned"), config)
    assert train(model, name) and config.modules_to_save is None
    model.save_pretrained(tmp_path / "adapter")
    want = logits(model, name)
    again = mhc.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(again, name), want)
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(mhc.from_pretrained(tmp_path / "merged"), name), want, atol=1e-4, rtol=1e-4)
    with model.disable_adapter():
        torch.testing.assert_close(logits(model, name), logits(build(name), name), atol=1e-4, rtol=1e-4)

    for other, cause in [(build(name), "base is plain"), (mhc.transform(build(name), streams=3), "collapse='learned'")]:
        with pytest.raises(mhc.CheckpointMismatch, match=cause):
            peft.PeftModel.from_pretrained(other, tmp_path / "adapter")
        with pytest.raises(mhc.CheckpointMismatch, match=cause):
            other.load_adapter(str(tmp_path / "adapter"))


def test_a_trained_routing_stays_frozen_and_is_needed(tmp_path):
    converted("llama").save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(mhc.from_pretrained(tmp_path / "base"), peft.LoraConfig())
    assert not train(model)
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(mhc.from_pretrained(tmp_path / "adapter")), logits(model))
    with pytest.raises(mhc.CheckpointMismatch, match="another routing"):
        peft.PeftModel.from_pretrained(mhc.transform(build("llama")), tmp_path / "adapter")


def test_a_trained_routing_can_be_named(tmp_path):
    model = randomise(mhc.transform(base(tmp_path)))
    model = peft.get_peft_model(model, peft.LoraConfig(modules_to_save=list(mhc.routing_modules(model))))
    assert train(model)
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(mhc.from_pretrained(tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("way", ["adapter first", "add_adapter", "prompt"])
def test_other_ways_to_an_adapter(tmp_path, way):
    model, lora = base(tmp_path), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    if way == "adapter first":
        model = mhc.transform(peft.get_peft_model(model, lora))
    elif way == "add_adapter":
        mhc.transform(model).add_adapter(lora)
    else:
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(mhc.transform(model), prompt)
    assert train(model) and len(mhc.report(model).sites) == 4
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(mhc.from_pretrained(tmp_path / "adapter")), logits(model))


def test_an_adapter_on_a_plain_model_is_as_before(tmp_path):
    peft.get_peft_model(base(tmp_path), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert "mhc" not in config and config["modules_to_save"] is None
    model = peft.PeftModel.from_pretrained(mhc.transform(base(tmp_path)), tmp_path / "adapter", is_trainable=True)
    assert train(model)
    model.save_pretrained(tmp_path / "more")
    torch.testing.assert_close(logits(mhc.from_pretrained(tmp_path / "more")), logits(model))


@pytest.mark.parametrize("how", ["trained in memory", "changed after loading", "unfrozen by hand"])
def test_a_routing_that_the_bases_folder_lacks_goes_with_the_adapter(tmp_path, how):
    converted("llama").save_pretrained(tmp_path / "saved")
    model = mhc.transform(base(tmp_path)) if how == "trained in memory" else mhc.from_pretrained(tmp_path / "saved")
    model = peft.get_peft_model(model if how == "unfrozen by hand" else randomise(model, 2), peft.LoraConfig())
    for _, parameter in mhc.routing_parameters(model):
        parameter.requires_grad_(how == "unfrozen by hand")
    train(model)
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(mhc.from_pretrained(tmp_path / "adapter")), logits(model))
    with pytest.raises(mhc.CheckpointMismatch, match="another routing"):
        peft.PeftModel.from_pretrained(mhc.from_pretrained(tmp_path / "saved"), tmp_path / "adapter")


def test_an_adapters_routing_survives_transformers_own_loader_and_combining(tmp_path):
    mhc.transform(build("llama"), collapse="learned").save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(mhc.from_pretrained(tmp_path / "base"), peft.LoraConfig())
    assert train(model)
    model.save_pretrained(tmp_path / "adapter")
    want = logits(model)
    torch.testing.assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), want)
    model.add_weighted_adapter(["default"], [1.0], "combined", combination_type="cat")
    model.set_adapter("combined")
    torch.testing.assert_close(logits(model), want)


def test_a_reward_adapter_keeps_its_number_of_labels(tmp_path):
    converted("llama").save_pretrained(tmp_path / "base")
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    model = peft.get_peft_model(scorer, peft.LoraConfig(task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "mhc_base_routing.safetensors").exists()
    torch.testing.assert_close(logits(mhc.from_pretrained(tmp_path / "adapter")), logits(model))
