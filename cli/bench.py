"""The `bench` command."""

import copy
import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import mhc_compile as mhc
from mhc_compile.cli import flags
from mhc_compile.cli.loading import open_model, running
from mhc_compile.diagnostics import measure
from mhc_compile.runtime.display import format_bytes, format_table


@flags.with_options()
def bench(
    model: flags.Model,
    options: dict[str, Any],
    build: flags.Build = None,
    example_inputs: flags.ExampleInputs = None,
    batch: flags.Batch = 4,
    length: flags.Length = 64,
    device: flags.Device = None,
    compile: Annotated[bool | None, typer.Option(help="Use torch.compile for both. By default, only on a GPU.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed steps.")] = 10,
    as_json: flags.AsJson = False,
) -> None:
    """Measure the step time and memory that mHC adds, in bf16 if on a GPU. The file is executed."""
    source, place = open_model(model, build), flags.pick_device(device)
    plain = source.model(weights=True).to(place, torch.bfloat16 if place.type == "cuda" else None).train()
    inputs = measure.batch_for(plain, example_inputs and source.evaluate(example_inputs), batch, length)
    models: dict[str, Any] = {
        "plain": plain,
        "mhc": mhc.transform(copy.deepcopy(plain), inputs if example_inputs else None, **options),
    }
    if compile or (compile is None and place.type == "cuda"):
        models = {
            name: torch.compile(each, backend="mhc" if name == "mhc" else "inductor") for name, each in models.items()
        }

    steps = {name: partial(measure.training_step, each, inputs) for name, each in models.items()}
    with running(Path(model).resolve(), "a training step"):
        results: dict[str, Any] = {
            name: {"step_seconds": t} for name, t in measure.wall_seconds(steps, place, repeats).items()
        }
    for name, each in models.items():
        results[name]["activation_bytes"] = measure.saved_bytes(each, partial(inputs.feed, each))
        results[name]["peak_bytes"] = measure.peak_bytes(steps[name], place)
        results[name]["parameters"] = sum(parameter.numel() for parameter in each.parameters())
    if as_json:
        return typer.echo(json.dumps({"device": str(place), **results}, indent=2))
    shown: dict[str, Any] = {
        "step_seconds": lambda t: f"{1e3 * t:.1f} ms",
        "activation_bytes": format_bytes,
        "peak_bytes": format_bytes,
        "parameters": "{:,}".format,
    }
    pairs = [(key, show, results["plain"][key], results["mhc"][key]) for key, show in shown.items()]
    rows = [(key.split("_")[0], show(a), show(b), f"{b / a - 1:+.1%}") for key, show, a, b in pairs if a]
    return typer.echo(
        f"{format_table(['', 'plain', 'mHC', 'added'], rows)}\nForward and backward, measured on {place}."
    )
