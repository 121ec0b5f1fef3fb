import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mhc_compile as mhc
from examples import gpt
from tests import oracle, zoo
from tests.helpers import build, randomise
from tests.passes import test_idioms

GPT = Path(gpt.__file__).read_text()
BLOCKS, ROOT = GPT[: GPT.index("class GPT(")], GPT[GPT.index("class GPT(") :]


def passes_ruff(path):
    return subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", path]).returncode == 0


def check_written(path, config=None, **options):
    """The file builds, at a size of its own, what `transform` does."""
    config = config or {"n_layer": 3, "width": 24, "n_head": 2}
    written = runpy.run_path(str(path))
    model, reference = (
        written["GPT"](written["GPTConfig"](**config)),
        mhc.transform(gpt.GPT(gpt.GPTConfig(**config)), **options),
    )
    for site, expected in zip(mhc.report(model).sites, mhc.report(reference).sites, strict=True):
        assert (site.name, site.layer, site.group) == (expected.name, expected.layer, expected.group)
        assert torch.equal(site.connection.bias, expected.connection.bias)
    model.load_state_dict(randomise(reference).state_dict())
    ids = torch.randint(256, (2, 9))
    assert oracle.error(model(ids), reference(ids)) < 1e-6


def test_writes_a_readable_file_and_the_kernels(run):
    Path("model.py").write_text(GPT)
    code, out = run("model.py", "--diff", "--emit-kernels", "kernels", "--streams", 2, "--recompute", "3")
    text = Path("model_mhc.py").read_text()
    assert code == 0 and "blocks.3.mlp_mhc" in out and "+        x, skip = self.attn_mhc(x)" in out
    assert "x = skip.write(self.attn(self.attn_norm(x)))  # tokens look at each other" in text
    assert passes_ruff("model.py") and passes_ruff("model_mhc.py")
    check_written("model_mhc.py", streams=2, recompute=3)
    sources = [path.read_text() for path in Path("kernels").glob("*.py")]
    assert len(sources) > 6 and all("@triton.jit" in source and compile(source, "kernel", "exec") for source in sources)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.py", GPT.encode("utf-8-sig")),
        ("crlf.py", GPT.replace("\n", "\r\n").encode()),
        ("tabs.py", GPT.replace("    ", "\t").encode()),
        ("latin.py", ("# -*- coding: latin-1 -*-\n" + GPT.replace("think alone", "réfléchir")).encode("latin-1")),
        ("my model (2).py", GPT.rstrip().encode()),
        ("模型.py", GPT.replace("x = x + self.attn(", "é = 'ü'; x = x + self.attn(").encode()),
        ("torch.py", (GPT + "\nif __name__ == '__main__':\n    raise SystemExit('trained')\n").encode()),
        ("instance.py", (GPT + "\nprint('building')\nmodel = GPT(GPTConfig(n_layer=2))\n").encode()),
        ("factory.py", (GPT + "\ndef small():\n    return GPT(GPTConfig(n_layer=2))\n").encode()),
        ("one_layer.py", GPT.replace("n_layer: int = 4", "n_layer: int = 1").encode()),
        ("formfeed.py", GPT.replace("class Block", "\f\nclass Block").encode()),
    ],
)
def test_files_as_people_save_them(run, name, content):
    path = Path("a folder") / name
    path.parent.mkdir()
    path.write_bytes(content)
    assert run(path)[0] == 0
    written = path.with_stem(path.stem + "_mhc")
    assert (b"\r\n" in written.read_bytes()) == (name == "crlf.py")
    check_written(written)


@pytest.mark.parametrize("package", [False, True])
def test_blocks_from_a_neighbouring_file(run, package, tmp_path):
    folder, module = Path(f"project{package}"), f"parts{package}"
    folder.mkdir()
    (folder / f"{module}.py").write_text(BLOCKS)
    (folder / "model.py").write_text(
        f"import torch\nfrom torch import Tensor, nn\nfrom {'.' * package}{module} import Block, GPTConfig\n\n\n{ROOT}"
    )
    if package:
        (folder / "__init__.py").touch()
    code, out = run(folder / "model.py")
    assert code == 0 and "Block is defined in another file" in out
    written = runpy.run_module(f"{folder}.model_mhc" if package else "model_mhc")
    assert len(mhc.report(written["GPT"](written["GPTConfig"](n_layer=5))).sites) == 10


@pytest.mark.parametrize(
    "expression",
    [
        *(
            f"LanguageModel({name})"
            for name in ("InplaceBlock", "DeepNormBlock", "SkipFirstParallelBlock", "MoEBlock", "wrapped_block")
        ),
        *("InlineModel()", "LoopedModel()", "InjectingModel()", "DeferredModel(DeferredBlock)"),
        *("LanguageModel(InlineNorm)", "LanguageModel(TrainingArm)", "Pairs()", "Indexed()", "Taps()"),
    ],
)
def test_idioms_are_written_into_the_classes(run, expression):
    idioms = Path(test_idioms.__file__).read_text()
    Path("zoo.py").write_text(
        Path(zoo.__file__).read_text() + "\n\n" + idioms[idioms.index("def residual(") : idioms.index("BLOCKS = ")]
    )
    code, out = run("zoo.py", "--build", expression)
    assert code == 0 and "calls mhc.transform" not in out, out
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--output-format", "json"]
    before, after = (
        sorted(e["code"] for e in json.loads(subprocess.run([*lint, f], capture_output=True).stdout))
        for f in ("zoo.py", "zoo_mhc.py")
    )
    assert after == before


def test_a_library_model_and_a_model_that_takes_floats(run):
    Path("hub.py").write_text(
        "import transformers\n\n\ndef make():\n    return transformers.GPT2LMHeadModel.from_pretrained('plain')\n"
    )
    build("gpt2").save_pretrained("plain")
    assert run("hub.py")[0] == 0
    assert len(mhc.report(runpy.run_path("hub_mhc.py")["make"]()).sites) == 4
    Path("floats.py").write_text("from torch import nn\n\nmodel = nn.Transformer(16, 2, 1, 1, 8)\n")
    assert run("floats.py", "--example-inputs", "torch.randn(3, 2, 16), torch.randn(4, 2, 16)")[0] == 0
    assert len(mhc.report(runpy.run_path("floats_mhc.py")["model"]).sites) == 5


def test_a_factory_that_calls_an_imported_one(run):
    Path("model.py").write_text("from tests.helpers import llama\n\n\ndef build():\n    return llama(3)\n")
    assert "6 sites" in run("inspect", "model.py")[1]


def test_a_hugging_face_folder(run):
    plain, inputs = build("llama"), zoo.tokens()
    plain.save_pretrained("tiny")
    assert run("tiny", "--streams", 2)[0] == 0
    assert oracle.error(mhc.from_pretrained("tiny_mhc")(**inputs).logits, plain(**inputs).logits) < 1e-5
    assert "exists already" in run("tiny")[1]
    assert [len(json.loads(run("inspect", name, "--json")[1])["sites"]) for name in ("tiny", "tiny_mhc")] == [4, 4]


def test_inspect_writes_nothing(run):
    Path("model.py").write_text(GPT + "print('noise')\n")
    report = json.loads(run("inspect", "model.py", "--json", "--layers", "1:3")[1])
    assert [site["layer"] for site in report["sites"]] == [1, 1, 2, 2] and "self.attn(" in report["sites"][0]["source"]
    assert [path.name for path in Path().iterdir()] == ["model.py"]


def test_only_its_own_unedited_output_is_replaced(run):
    Path("model.py").write_text(GPT)
    assert [run("model.py", "--streams", n)[0] for n in (2, 3)] == [0, 0]
    edited = Path("model_mhc.py").read_text().replace("think alone", "my note")
    Path("model_mhc.py").write_text(edited)
    assert "has been edited" in run("model.py")[1] and "not written by" in run("model.py", "-o", "model.py")[1]
    assert (Path("model.py").read_text(), Path("model_mhc.py").read_text()) == (GPT, edited)
    assert "already been transformed" in run("model_mhc.py")[1]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "no such file"),
        (b"", [], "defines no torch.nn.Module"),
        (b"def f(:\n", [], "line 1"),
        (GPT.encode("utf-16"), [], "not Python source"),
        (b"import not_installed\n", [], "model.py:1: running the file raised ModuleNotFoundError"),
        (b"import sys\nsys.exit(0)\n", [], "SystemExit"),
        (GPT.replace("x + ", "").encode(), [], "no residual site"),
        (
            GPT.replace(
                "GPT(nn.Module):\n    def __init__(self, ", "GPT(nn.Module):\n    def __init__(self, k, "
            ).encode(),
            [],
            '--build "GPT(k=..., config=...)"',
        ),
        ((GPT + "\na, b = GPT(GPTConfig()), GPT(GPTConfig())\n").encode(), [], '--build "b"'),
        (GPT.encode(), ["--build", "GPTConfig()"], "not a torch.nn.Module"),
        (GPT.encode(), ["--build", "GPT("], "SyntaxError"),
        (GPT.encode(), ["--streams", "12"], "streams must be"),
        (GPT.encode(), ["--layers", "a-b"], "--layers takes"),
    ],
)
def test_a_bad_file_is_a_short_error_and_no_output(run, content, flags, message):
    if content is not None:
        Path("model.py").write_bytes(content)
    code, error = run("model.py", *flags)
    assert code == 1 and message in error and "Traceback" not in error and len(error) < 500
    assert {path.name for path in Path().iterdir()} <= {"model.py"}


def test_the_help_says_that_the_file_is_executed(run):
    assert all(
        "executed" in run(*command, "--help")[1]
        for command in ([], ["convert"], ["inspect"], ["plan"], ["bench"], ["compare"])
    )


SMALL = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, crosses):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / 4)
        self.cross = nn.Linear(width, width) if crosses else None

    def forward(self, x):
        x = x + nn.functional.linear(x.tanh(), self.weight.to(x.dtype))
        if self.cross is not None:
            x = x + self.cross(x)
        return x


class Net(nn.Module):
    def __init__(self, width=16, layers=3):
        super().__init__()
        self.embed = nn.Embedding(40, width)
        self.blocks = nn.ModuleList(Block(width, i % 2) for i in range(layers))

    def forward(self, tokens, normalise=False):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
            if normalise:
                x = x / x.norm(dim=-1, keepdim=True)
        return x
"""
WITH_INIT_LOOP = """

class LM(nn.Module):
    def __init__(self, width=16, layers=3):
        super().__init__()
        self.body = Net(width, layers)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2)

    def forward(self, tokens, normalise=False):
        return self.body(tokens, normalise)
"""


@pytest.mark.parametrize("name", ["Net", "LM"])
def test_cast_weights_optional_sites_unseen_lines_and_init_loops_get_the_real_edit(run, name):
    Path("net.py").write_text(SMALL + WITH_INIT_LOOP)
    code, out = run("net.py", "--build", f"{name}()")
    assert code == 0 and "calls mhc.transform" not in out, out
    plain, model = (runpy.run_path(file)[name](24, 5) for file in ("net.py", "net_mhc.py"))
    model.load_state_dict(plain.state_dict(), strict=False)
    ids = torch.randint(40, (2, 5))
    assert len(mhc.report(model).sites) == 7
    assert all(oracle.error(model(ids, flag), plain(ids, flag)) < 1e-5 for flag in (False, True))


def test_a_file_that_calls_transform_builds_at_other_widths(run):
    Path("net.py").write_text(
        "from torch import nn\n\n\nclass Net(nn.Sequential):\n    def __init__(self, width=16):\n"
        "        super().__init__(*(nn.TransformerEncoderLayer(width, 2, 40) for _ in range(2)))\n"
    )
    assert "calls mhc.transform" in run("net.py", "--example-inputs", "(torch.randn(2, 5, 16),)")[1]
    assert {site.connection.width for site in mhc.report(runpy.run_path("net_mhc.py")["Net"](32)).sites} == {32}


def test_the_error_for_a_missing_set_up_call_shows_what_to_type(run):
    needs_it = SMALL.replace("x = self.embed(tokens)", "x = self.embed(tokens) * self.scale")
    Path("net.py").write_text(needs_it + "\n    def setup_caches(self):\n        self.scale = 2\n")
    code, error = run("net.py")
    assert code == 1 and run("net.py", "--build", error.split('--build "')[1].split('"')[0])[0] == 0


def test_the_error_for_a_script_names_the_main_guard(run):
    Path("net.py").write_text(SMALL + "\nrank = int({}['RANK'])\n")
    assert 'if __name__ == "__main__":' in run("net.py")[1]


def test_a_files_name_is_printed_as_text(run):
    Path("a\x1b[2Jb.py").write_text(SMALL)
    outputs = run("a\x1b[2Jb.py", "--diff")[1], run("a\x1b[2Jb.py", "--build", "Net(")[1]
    assert all("a\\x1b[2Jb" in text and "\x1b" not in text for text in outputs)
