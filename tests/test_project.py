"""The project as a user meets it: installed, its examples, and the code in its docs."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python\n" in page.read_text()]
COMPILE = """
import torch, mhc_compile, gpt_mhc
assert "venv" in mhc_compile.__file__
model, ids = gpt_mhc.GPT(gpt_mhc.GPTConfig(n_layer=1)), torch.ones(1, 4).long()
with torch.no_grad():
    assert torch.allclose(torch.compile(model, backend="mhc")(ids), model(ids), atol=1e-4)
"""


def run(*command, **settings):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def torchrun(*arguments, **settings):
    return run(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        *arguments,
        **settings,
    )


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, route):
    source, pip = tmp_path / "source", [tmp_path / "venv/bin/python", "-m", "pip"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    venv.create(tmp_path / "venv", symlinks=True)
    # The dependencies come from this environment. Its editable install of the project does not: that is a .pth file.
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, source)
        [target] = tmp_path.glob("*.whl")
    else:
        for command in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test":
            run("git", *command.split(), cwd=source)
        target = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--ignore-installed", target)
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"mhc_compile", "dependencies.pth"}
    shutil.copy(ROOT / "examples/gpt.py", tmp_path)
    shutil.rmtree(source)
    assert "8 sites" in run(tmp_path / "venv/bin/mhc-compile", "gpt.py", "--emit-kernels", "out", cwd=tmp_path)
    run(pip[0], "-c", COMPILE, cwd=tmp_path)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_training_example_learns():
    first, last = losses(run(sys.executable, ROOT / "examples/train.py", "--steps", 12))
    assert last < first - 1


def test_the_pipeline_example_learns_and_resumes(tmp_path):
    script, on_cpu = (
        [ROOT / "examples/train_pipeline.py", "--steps=3", "--checkpoint", tmp_path / "saved"],
        os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    before, after = losses(torchrun(*script, env=on_cpu)), losses(torchrun(*script, "--schedule=1f1b", env=on_cpu))
    assert after[0] < before[-1] < before[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(tmp_path, page):
    script = tmp_path / "sample.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}}
    torchrun(script, **settings) if "mhc.pipeline(" in script.read_text() else run(sys.executable, script, **settings)
