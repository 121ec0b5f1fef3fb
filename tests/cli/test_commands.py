import json
from pathlib import Path

import pytest
import torch

from examples import gpt
from mhc_compile.cli.app import main
from mhc_compile.diagnostics.comparison import Trial
from tests.helpers import build

SMALL = [gpt.__file__, "--build", "GPT(GPTConfig(n_layer=2, width=32))"]
TEXT = "the quick brown fox jumps over the lazy dog, naïvely.\n" * 60


def test_plan(run):
    plan = json.loads(run("plan", gpt.__file__, "--ranks", 2, "--schedule", "zbv", "--json", "--plot", "plan.png")[1])
    assert [stage["layers"] for stage in plan["stages"]] == [[0], [1], [2], [3]] and Path("plan.png").exists()
    assert "predicted bubble" in run("plan", gpt.__file__)[1]
    assert run("plan", gpt.__file__, "--ranks", 5) == (
        1,
        "error: 1f1b on 5 ranks makes 5 stages, and the model has only 4 layers.\n",
    )


def test_bench(run):
    result = json.loads(run("bench", *SMALL, "--repeats", 1, "--json")[1])
    assert result["mhc"]["activation_bytes"] > result["plain"]["activation_bytes"] > 0
    assert result["mhc"]["parameters"] - result["plain"]["parameters"] == 4 * (24 * 128 + 27)
    assert "added" in run("bench", *SMALL, "--repeats", 1)[1]


def losses(run, *flags):
    runs = json.loads(run("compare", *SMALL, "--length", 16, "--batch", 4, "--json", "--seeds", 1, *flags)[1])["runs"]
    return {(r["variant"], r["seed"]): [point["validation_loss"] for point in r["history"]] for r in runs}


def test_compare_gives_every_variant_the_same_start_and_batches(run):
    frozen = losses(run, "--steps", 1, "--lr", 0, "--variants", "hc,mhc,single-pass", "--seeds", 2)
    for (_, seed), history in frozen.items():
        assert history == pytest.approx(frozen["residual", seed], abs=1e-3)
    assert len(frozen) == 8 and frozen["mhc", 0] != frozen["mhc", 1]
    one_stream = losses(run, "--steps", 20, "--streams", 1, "--plot", "curves.png")
    assert one_stream["mhc", 0] == pytest.approx(one_stream["residual", 0], abs=1e-3)
    assert one_stream["mhc", 0][-1] < one_stream["mhc", 0][0] - 0.5 and Path("curves.png").exists()


def test_compare_reads_text_as_windows_saves_it(run):
    Path("clean.txt").write_bytes(TEXT.encode())
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert losses(run, "--steps", 1, "--data", "clean.txt") == losses(run, "--steps", 1, "--data", "windows.txt")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (b"", [], "empty"),
        (b"short", [], "5 tokens"),
        (TEXT.encode(), ["--variants", "dense"], "--variants takes"),
        (TEXT.encode(), ["--length", 200], "sequences of 200 tokens"),
        (TEXT.encode(), ["--tokenizer", "distilbert/distilgpt2", "--length", 8], "vocabulary is 256"),
    ],
)
def test_compare_names_what_is_wrong(run, content, flags, message):
    Path("text.txt").write_bytes(content)
    code, error = run("compare", *SMALL, "--data", "text.txt", *flags)
    assert code == 1 and message in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_tune_without_a_gpu_says_so(run):
    code, out = run("tune", "model.py")
    assert code == 1 and "there is no GPU here" in out


def test_compare_tries_each_rate_and_resumes_from_its_results(run):
    flags = "compare", *SMALL, "--length", 16, "--batch", 4, "--steps", 2, "--lr", "0,1e-2", "--results", "runs.jsonl"
    first = json.loads(run(*flags, "--seeds", 1, "--json")[1])
    assert [row["lr"] for row in first["summary"]] == [1e-2, 1e-2] and "too short" in first["verdicts"][0]
    with open("runs.jsonl", "a") as file:
        file.write('\n{"variant": "mh')
    second = json.loads(run(*flags, "--seeds", 2, "--json")[1])["runs"]
    assert second[:4] == first["runs"] and len(second) == 8
    assert "against residual" in run(*flags, "--seeds", 2)[1]


TINY = "--length", 16, "--batch", 4, "--steps", 1, "--json"


def test_an_interrupted_comparison_judges_whole_seeds(run, monkeypatch, capsys):
    inner, allowed = Trial.run, iter(range(7))

    def interrupted(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return inner(*arguments)

    monkeypatch.setattr(Trial, "run", interrupted)
    with pytest.raises(SystemExit):
        main([*map(str, ["compare", *SMALL, *TINY, "--lr", "0,1e-2"])])
    result = json.loads(capsys.readouterr().out)
    assert len(result["runs"]) == 7 and "1 of 3 seeds" in result["verdicts"][-1]
    assert [row["loss"] for row in result["summary"]] == [
        r["history"][-1]["validation_loss"] for r in result["runs"][2:4]
    ]


def test_compare_seeds_an_instance_and_drops_the_runs_of_other_weights(run):
    def starts(*arguments):
        runs = json.loads(run("compare", *arguments, *TINY, "--seeds", 2, "--results", "runs.jsonl")[1])["runs"]
        return [r["history"][0]["validation_loss"] for r in runs]

    Path("instance.py").write_text("from examples.gpt import *\nmodel = GPT(GPTConfig(n_layer=1, width=32))")
    starts("instance.py", "--build", "model", "--variants", "residual")
    a, b, c, d = starts("instance.py", "--build", "model")
    assert (a, c) == pytest.approx((b, d), abs=1e-5) and a != c
    Path("text.txt").write_text("AB C" * 100)
    build("llama").save_pretrained("folder")
    starts("folder", "--tokenizer", "bytes", "--data", "text.txt", "--variants", "residual")
    build("llama", seed=1).save_pretrained("folder")
    a, b, *_ = starts("folder", "--tokenizer", "bytes", "--data", "text.txt")
    assert a == pytest.approx(b, abs=1e-5)


def test_compare_refuses_a_model_that_sees_its_targets_or_has_no_tokenizer(run):
    Path("text.txt").write_text("THE QUICK BROWN FOX " * 20)
    build("bert").save_pretrained("folder")
    assert "has no tokenizer" in run("compare", "folder", *TINY)[1]
    assert "sees later tokens" in run("compare", "folder", *TINY, "--tokenizer", "bytes", "--data", "text.txt")[1]
