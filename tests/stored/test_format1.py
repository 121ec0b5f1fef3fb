"""What users stored with format 1 still opens, and gives the same outputs. Commit 13cdcd0 wrote `format1/`."""

import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch

import mhc_compile as mhc
from examples.gpt import GPT, GPTConfig
from mhc_compile.kernels.spec import REVISION
from tests import oracle
from tests.passes.test_exactness import Queries
from tests.ranks import on_ranks

STORED = Path(__file__).parent / "format1"
SIZES = {"vocab_size": 16, "context": 8, "n_layer": 2, "n_head": 2, "width": 8}
OUTPUTS = torch.load(STORED / "outputs.pt")
IDS = OUTPUTS["ids"]


def check(name, output):
    assert oracle.error(getattr(output, "logits", output), OUTPUTS[name]) < 1e-5


@pytest.mark.parametrize("name", ["llama-mhc", "bert-hc", "gpt2-single-pass", "t5-static"])
def test_transformers_folders(name):
    model = mhc.from_pretrained(STORED / name)
    check(name, model(IDS, **({"decoder_input_ids": IDS} if "t5" in name else {})))


def test_a_state_dict():
    model = mhc.transform(GPT(GPTConfig(**SIZES)), collapse="learned")
    model.load_state_dict(torch.load(STORED / "state_dict.pt"))
    check("state_dict.pt", model(IDS))


def test_a_file_that_the_command_wrote(tmp_path):
    written = runpy.run_path(shutil.copy(STORED / "gpt_mhc.py.txt", tmp_path / "gpt_mhc.py"))
    model = written["GPT"](written["GPTConfig"](**SIZES))
    model.load_state_dict(torch.load(STORED / "state_dict.pt"))
    check("state_dict.pt", model(IDS))


@pytest.mark.parametrize("name", ["gpt.pickle", "llama.pickle"])
def test_pickles(name, tmp_path):
    model = pickle.loads((STORED / name).read_bytes())
    check(name, model(IDS))
    check(name, pickle.loads(pickle.dumps(model))(IDS))
    assert all(site.connection.spec.text.startswith(REVISION) for site in mhc.report(model).sites)
    if name == "llama.pickle":
        model.save_pretrained(tmp_path)
        check(name, mhc.from_pretrained(tmp_path)(IDS))


def test_a_pickle_trains_in_a_new_process_without_loading_the_compiler():
    script = (
        "import pickle, sys, torch; model = pickle.load(open(sys.argv[1], 'rb'))\n"
        "model(torch.ones(1, 3).long()).sum().backward()\n"
        "print(*[name for name, module in sys.modules.items() if getattr(module, '__file__', None)])"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, STORED / "gpt.pickle"], text=True).split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("mhc_compile.")}
    assert parts - {"passes"} == {"kernels", "runtime", "functional"} and "matplotlib" not in loaded
    # The pickle names a module that was once in these two packages, which hold nothing themselves.
    assert {name for name in loaded if "mhc_compile.passes" in name} <= {
        "mhc_compile.passes",
        "mhc_compile.passes.source",
    }


def test_a_peft_adapter():
    check("adapter", peft.PeftModel.from_pretrained(mhc.from_pretrained(STORED / "llama-mhc"), STORED / "adapter")(IDS))


def resume_the_pipeline():
    def loss_fn(logits, target):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())

    model = mhc.transform(GPT(GPTConfig(**SIZES)), streams=2)
    pipe = mhc.pipeline(model, {"tokens": IDS}, schedule="dualpipev", microbatches=2, loss_fn=loss_fn)
    optimizer = torch.optim.AdamW(mhc.param_groups(pipe), lr=1e-2)
    assert pipe.load(STORED / "pipeline", optimizer) == {"step": 1}
    pipe.step(tokens=IDS, target=IDS)
    optimizer.step()
    assert oracle.error(model(IDS), OUTPUTS["pipeline"]) < 1e-3  # Adam magnifies the rounding of tiny gradients


def test_a_pipeline_checkpoint_with_its_optimizer():
    on_ranks(1, resume_the_pipeline)


def test_a_checkpoint_of_a_model_in_which_more_sites_are_found_now():
    stored = torch.load(STORED / "learned_query.pt")
    model = mhc.transform(Queries(), stored["input"])
    model.load_state_dict(stored["state"])
    assert len(mhc.report(model).sites) == 3 and sum(key.endswith("phi") for key in stored["state"]) == 2
    assert oracle.error(model(stored["input"]), stored["output"]) < 1e-5
