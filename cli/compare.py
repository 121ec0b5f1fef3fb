"""The `compare` command."""

import copy
import json
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

import mhc_compile as mhc
from mhc_compile.cli import flags
from mhc_compile.cli.loading import UserError, open_model, running
from mhc_compile.cli.output import staged
from mhc_compile.diagnostics import plots
from mhc_compile.diagnostics.comparison import Trial
from mhc_compile.runtime.display import format_table
from mhc_compile.runtime.options import CHOICES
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


def _table(runs: list[dict[str, Any]]) -> str:
    rows = []
    for variant in dict.fromkeys(run["variant"] for run in runs):
        ends = [run["history"][-1] for run in runs if run["variant"] == variant]
        points = [point for run in runs if run["variant"] == variant for point in run["history"]]
        losses = [end["validation_loss"] for end in ends]
        largest = (f"{max(point[key] for point in points):.2f}" for key in ("gradient_norm", "composite_gain"))
        rows.append(
            (
                variant,
                f"{mean(losses):.3f}",
                ", ".join(f"{x:.3f}" for x in losses),
                f"{mean(end['seconds'] for end in ends):.1f}",
                *largest,
            )
        )
    return format_table(
        ["variant", "validation loss", "by seed", "seconds", "largest gradient norm", "largest composite gain"], rows
    )


@flags.with_options("variant")
def compare(
    model: flags.Model,
    options: dict[str, Any],
    data: Annotated[
        Path | None, typer.Option(help="UTF-8 text. By default, the reference manual that comes with Python.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A Hugging Face tokenizer. By default, bytes.")] = None,
    variants: Annotated[
        str, typer.Option(help=f"Some of {','.join(VARIANTS)}. The residual always runs.")
    ] = "residual,mhc",
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each variant.")] = 1,
    steps: Annotated[int, typer.Option(min=1)] = 200,
    batch: flags.Batch = 16,
    length: flags.Length = 64,
    lr: Annotated[float, typer.Option(min=0, help="AdamW's peak rate.")] = 3e-3,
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
    source, runs = open_model(model, build), []
    trial = Trial(_tokens(data, tokenizer), steps, batch, length, lr, flags.pick_device(device))
    with Progress(console=Console(stderr=True)) as progress:
        for seed in range(seeds):
            torch.manual_seed(seed)
            plain = source.model(weights=True)
            _check(plain, trial.tokens)
            models = {name: copy.deepcopy(plain) for name in chosen}
            for name in chosen[1:]:  # all of them now, so that a refusal comes before any training
                mhc.transform(models[name], variant=name, **options)
            for name in chosen:
                advance = partial(progress.advance, progress.add_task(f"{name}, seed {seed}", total=steps))
                with running(Path(model).resolve(), f"training on sequences of {length} tokens"):
                    runs.append(
                        {
                            "variant": name,
                            "seed": seed,
                            "history": trial.run(models.pop(name).to(trial.device), seed, advance),
                        }
                    )
    typer.echo(json.dumps({"device": str(trial.device), "runs": runs}, indent=2) if as_json else _table(runs))
    if plot:
        with staged(plot) as draft:
            plots.comparison(runs, draft)
