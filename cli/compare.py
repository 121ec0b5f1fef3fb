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
from mhc_compile.cli.loading import Pretrained, Source, UserError, open_model, running
from mhc_compile.cli.output import staged
from mhc_compile.diagnostics import plots, verdicts
from mhc_compile.diagnostics.comparison import Trial
from mhc_compile.diagnostics.verdicts import Run
from mhc_compile.runtime.display import format_table
from mhc_compile.runtime.options import CHOICES
from mhc_compile.runtime.private_transformers import file_if_present
from mhc_compile.runtime.record import records

VARIANTS = ("residual", *CHOICES["variant"])
LARGEST_TEXT = 2**30


def _tokens(data: Path | None, tokenizer: str) -> Tensor:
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
    if tokenizer == "bytes":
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


def _own_tokenizer(source: Source | Pretrained) -> str:
    if not isinstance(source, Pretrained):
        return "bytes"
    with running(Path(source.name), "looking for its tokenizer"):
        names = "tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"
        if any(file_if_present(source.name, name) for name in names):
            return source.name
    raise UserError(f"{source.name} has no tokenizer. Name one with --tokenizer, or pass --tokenizer bytes.")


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


def _stored(results: Path | None, settings: str) -> dict[tuple[Any, ...], Run]:
    """The runs in the file that were made with these settings. A line that was cut short is left out."""
    if results is None:
        return {}
    if results.suffix != ".jsonl":
        raise UserError("--results takes a .jsonl file.")
    results.open("a").close()
    found = {}
    for line in results.read_text(encoding="utf-8").splitlines():
        with suppress(ValueError, KeyError, TypeError):
            if (run := json.loads(line))["settings"] == settings:
                found[run["variant"], run["seed"], run["lr"]] = run
    return found


def _plain(name: str, build: str | None, seed: int, trial: Trial) -> tuple[nn.Module, float]:
    """The model for a seed, and its starting loss. The file runs again, since it may hold an instance."""
    torch.manual_seed(seed)
    source = open_model(name, build)
    torch.manual_seed(seed)
    model = source.model(weights=True)
    _check(model := model.float() if isinstance(source, Pretrained) else model, trial.tokens)
    twin = copy.deepcopy(model).to(trial.device)
    with running(Path(name).resolve(), f"training on sequences of {trial.length} tokens"):
        sees_ahead, start = trial.sees_ahead(twin), trial.evaluate(twin)["validation_loss"]
    if sees_ahead:
        raise UserError("This model sees later tokens, which are its targets here. compare needs a causal model.")
    return model, start


def _show(
    runs: list[Run], seeds: int, for_each_seed: int, device: torch.device, is_pretrained: bool, as_json: bool
) -> list[Run]:
    """Only seeds that have all their runs are judged. Returns the runs that the table shows."""
    judged = runs[: len(runs) // for_each_seed * for_each_seed]
    rows = verdicts.summaries(judged or runs)
    sentences = [verdicts.verdict(row, rows[0], is_pretrained) for row in rows[1:] if judged]
    if len(judged) < seeds * for_each_seed:
        sentences.append(f"Interrupted: {len(judged) // for_each_seed} of {seeds} seeds are finished and judged.")
    whole = {"device": str(device), "summary": rows, "verdicts": sentences, "runs": runs}
    finite = json.loads(json.dumps(whole), parse_constant=lambda _: None)
    typer.echo(json.dumps(finite, indent=2) if as_json else "\n".join([_table(rows), *sentences]))
    return [run for best in verdicts.best_runs(judged or runs).values() for run in best]


@flags.with_options("variant")
def compare(
    model: flags.Model,
    options: dict[str, Any],
    data: Annotated[
        Path | None, typer.Option(help="UTF-8 text. By default, the reference manual that comes with Python.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face tokenizer, or bytes. By default a pretrained model's own.")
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
        Path | None, typer.Option(help="Adds each finished run to this .jsonl file, and skips those that it has.")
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
    tokens = _tokens(data, tokenizer or _own_tokenizer(source))
    trial = Trial(tokens, steps, batch, length, place, routing_lr, compile)
    what = getattr(source, "text", model), build, options, steps, batch, length, routing_lr, compile, str(place)
    settings = hashlib.sha256(repr(what).encode() + tokens.numpy().tobytes()).hexdigest()[:16]
    stored, runs = _stored(results, settings), list[Run]()
    try:
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("training", total=steps * seeds * len(rates) * len(chosen))
            for seed in range(seeds):
                plain, start = _plain(model, build, seed, trial)
                # All of them now, so that a refusal comes before any training.
                models = {name: mhc.transform(copy.deepcopy(plain), variant=name, **options) for name in chosen[1:]}
                shared = {"seed": seed, "settings": settings, "plain_start": start, "tokens": steps * batch * length}
                shared["parameters"] = sum(parameter.numel() for parameter in plain.parameters())
                for rate, name in product(rates, chosen):
                    run = stored.get((name, seed, rate))
                    if run and math.isclose(run["plain_start"], start, rel_tol=1e-6):  # else the model has changed
                        progress.advance(task, steps)
                    else:
                        trained = copy.deepcopy(models.get(name, plain)).to(place)
                        with running(Path(model).resolve(), f"training on sequences of {length} tokens"):
                            history = trial.run(trained, seed, rate, partial(progress.advance, task))
                        run = {"variant": name, "lr": rate, **shared, "history": history}
                        if results:
                            with results.open("a", encoding="utf-8") as file:
                                file.write(f"\n{json.dumps(run)}")
                    runs.append(run)
    finally:  # an interrupted comparison shows what it has finished
        shown = _show(runs, seeds, len(rates) * len(chosen), place, is_pretrained, as_json) if runs else []
        if shown and plot:
            with staged(plot) as draft:
                plots.comparison(shown, draft)
