"""The `compare` command."""

import copy
import hashlib
import json
import math
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

import mhc_compile as mhc
from mhc_compile.cli import flags
from mhc_compile.cli.loading import Pretrained, UserError, open_model, running
from mhc_compile.cli.output import staged
from mhc_compile.diagnostics import plots, verdicts
from mhc_compile.diagnostics.comparison import Trial
from mhc_compile.runtime.display import format_table
from mhc_compile.runtime.options import CHOICES
from mhc_compile.runtime.private_transformers import file_if_present
from mhc_compile.runtime.record import records

VARIANTS = ("residual", *CHOICES["variant"])
LARGEST_TEXT = 2**30


def _tokens(data: Path | None, tokenizer: str | None) -> Tensor:
    if data and data.stat().st_size > LARGEST_TEXT:
        raise UserError(f"{data} is larger than 1 GiB, the limit for a comparison. Use a part of it.")
    try:
        text = data.read_text(encoding="utf-8-sig") if data else "\n".join(topics.values())
    except UnicodeDecodeError as error:
        raise UserError(
            f"{data} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from error
    if not text:
        raise UserError(f"{data} is empty.")
    if tokenizer is None:
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    with running(Path(tokenizer), "loading the tokenizer"):
        import transformers

        return torch.tensor(transformers.AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids)


def _check(model: nn.Module, tokens: Tensor) -> None:
    if records(model):
        raise UserError("This model is already converted. Give compare the plain one.")
    size = next((module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)), 0)
    if int(tokens.max()) >= size:
        raise UserError(
            f"The text has token {int(tokens.max())}, and the model's vocabulary is {size}. Name its --tokenizer."
        )


def _rates(text: str) -> list[float]:
    with suppress(ValueError):
        rates = [float(part) for part in text.split(",")]
        if all(0 <= rate < math.inf for rate in rates):
            return list(dict.fromkeys(rates))
    raise UserError(f"--lr takes rates such as 3e-3 or 2e-3,4e-3,8e-3, not {text!r}.")


def _own_tokenizer(source: Pretrained) -> str | None:
    with running(Path(source.name), "looking for its tokenizer"):
        names = "tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"
        return source.name if any(file_if_present(source.name, name) for name in names) else None


def _table(rows: list[dict[str, Any]]) -> str:
    def number(value: float | None, form: str = ".3f") -> str:
        return "" if value is None else format(value, form)

    cells = [
        (
            row["variant"],
            f"{row['lr']:g}",
            *(number(row[key]) for key in ("starting_loss", "loss")),
            " ± ".join(filter(None, (number(row["difference"], "+.3f"), number(row["uncertainty"])))),
            number(row["loss_at_equal_time"]),
            number(row["seconds"], ".1f"),
            *(number(row[key], ".2f") for key in ("spread", "composite_gain")),
        )
        for row in rows
    ]
    headings = [
        "variant",
        "best rate",
        "start",
        "loss",
        "against residual",
        "at equal time",
        "seconds",
        "spread",
        "gain",
    ]
    return format_table(headings, cells)


def _finished(results: Path | None, settings: str) -> dict[tuple[Any, ...], dict[str, Any]]:
    """The runs in the file that were made with these settings. A line that was cut short is left out."""
    found = {}
    for line in results.read_text(encoding="utf-8").splitlines() if results and results.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            if (run := json.loads(line))["settings"] == settings:
                found[run["variant"], run["seed"], run["lr"]] = run
    return found


def _show(
    runs: list[dict[str, Any]], device: torch.device, is_pretrained: bool, as_json: bool, plot: Path | None
) -> None:
    rows = verdicts.summaries(runs)
    sentences = [verdicts.verdict(row, rows[0], is_pretrained) for row in rows if row["difference"] is not None]
    whole = {"device": str(device), "summary": rows, "verdicts": sentences, "runs": runs}
    typer.echo(json.dumps(whole, indent=2) if as_json else "\n".join([_table(rows), *sentences]))
    if plot:
        with staged(plot) as draft:
            plots.comparison([run for best in verdicts.best_runs(runs).values() for run in best], draft)


@flags.with_options("variant")
def compare(
    model: flags.Model,
    options: dict[str, Any],
    data: Annotated[
        Path | None, typer.Option(help="UTF-8 text. By default, the reference manual that comes with Python.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face tokenizer. By default the model's, or bytes.")
    ] = None,
    variants: Annotated[
        str, typer.Option(help=f"Some of {','.join(VARIANTS)}. The residual always runs.")
    ] = "residual,mhc",
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each variant at each rate.")] = 3,
    steps: Annotated[int, typer.Option(min=1)] = 200,
    batch: flags.Batch = 16,
    length: flags.Length = 64,
    lr: Annotated[
        str | None,
        typer.Option(
            help="AdamW's peak rates to try, such as 2e-3,4e-3. By default 3e-3, or 5e-5 for a pretrained model."
        ),
    ] = None,
    routing_lr: Annotated[float | None, typer.Option(min=0, help="One rate for all of the routing.")] = None,
    compile: Annotated[bool, typer.Option(help="Use torch.compile for all.")] = False,
    results: Annotated[
        Path | None, typer.Option(help="Adds each finished run to this file, and skips those that it has.")
    ] = None,
    build: flags.Build = None,
    device: flags.Device = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the curves to this image.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Train the plain model and mHC variants from the same seed on the same batches. The file is executed."""
    chosen = list(dict.fromkeys(["residual", *(name.strip().lower() for name in variants.split(","))]))
    if unknown := [name for name in chosen if name not in VARIANTS]:
        raise UserError(f"--variants takes {', '.join(VARIANTS)}, not {unknown[0]!r}.")
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise UserError("--plot takes a .png, .svg or .pdf file.")
    source, place = open_model(model, build), flags.pick_device(device)
    is_pretrained = isinstance(source, Pretrained)
    rates = _rates(lr or ("5e-5" if is_pretrained else "3e-3"))
    tokens = _tokens(data, tokenizer or (_own_tokenizer(source) if isinstance(source, Pretrained) else None))
    trial = Trial(tokens, steps, batch, length, place, routing_lr, compile)
    what = getattr(source, "text", model), build, options, steps, batch, length, routing_lr, compile, str(place)
    settings = hashlib.sha256(repr(what).encode() + tokens.numpy().tobytes()).hexdigest()[:16]
    done, wanted = _finished(results, settings), list(product(range(seeds), rates, chosen))
    try:
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("training", total=steps * sum((v, s, r) not in done for s, r, v in wanted))
            for seed in range(seeds):
                torch.manual_seed(seed)
                plain = source.model(weights=True)
                _check(plain := plain.float() if is_pretrained else plain, tokens)
                # All of them now, so that a refusal comes before any training.
                models = {name: mhc.transform(copy.deepcopy(plain), variant=name, **options) for name in chosen[1:]}
                for rate, name in (pair for pair in product(rates, chosen) if (pair[1], seed, pair[0]) not in done):
                    trained = copy.deepcopy(models.get(name, plain)).to(place)
                    with running(Path(model).resolve(), f"training on sequences of {length} tokens"):
                        history = trial.run(trained, seed, rate, partial(progress.advance, task))
                    sizes = {
                        "tokens": steps * batch * length,
                        "parameters": sum(p.numel() for p in trained.parameters()),
                    }
                    run = {"variant": name, "seed": seed, "lr": rate, "settings": settings, **sizes, "history": history}
                    done[name, seed, rate] = run
                    if results:
                        with results.open("a", encoding="utf-8") as file:
                            file.write(f"\n{json.dumps(run)}")
    finally:  # an interrupted comparison shows what it has finished
        if runs := [done[name, seed, rate] for seed, rate, name in wanted if (name, seed, rate) in done]:
            _show(runs, place, is_pretrained, as_json, plot)
