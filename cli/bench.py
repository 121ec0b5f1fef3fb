"""The `bench` command."""

import copy
import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy
import torch
import typer

import mhc_compile as mhc
from mhc_compile.cli import flags
from mhc_compile.cli.loading import open_model, running
from mhc_compile.diagnostics import measure
from mhc_compile.runtime.display import format_bytes, format_table


def _times(name: str, times: list[float]) -> dict[str, Any]:
    low, middle, high = numpy.quantile(times, [0.25, 0.5, 0.75]).tolist()
    return {f"{name}_seconds": middle, f"{name}_quartiles": [low, high]}


def _cell(result: dict[str, Any], key: str) -> str:
    if key.endswith("seconds"):
        low, high = result[key.replace("seconds", "quartiles")]
        return f"{1e3 * result[key]:.3g} ms ({1e3 * low:.3g} to {1e3 * high:.3g})"
    return format_bytes(result[key]) if key.endswith("bytes") else f"{result[key]:,}"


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
    """Measure the step time, decoding time and memory that mHC adds, in bf16 if on a GPU. The file is executed."""
    source, place = open_model(model, build), flags.pick_device(device)
    plain = source.model(weights=True).to(place, torch.bfloat16 if place.type == "cuda" else None).train()
    inputs = measure.batch_for(plain, example_inputs and source.evaluate(example_inputs), batch, length)
    models: dict[str, Any] = {
        "plain": plain,
        "mhc": mhc.transform(copy.deepcopy(plain), inputs if example_inputs else None, **options),
    }
    eager = dict(models)
    if compile or (compile is None and place.type == "cuda"):
        models = {
            name: torch.compile(each, backend="mhc" if name == "mhc" else "inductor") for name, each in models.items()
        }

    steps = {name: partial(measure.training_step, each, inputs) for name, each in models.items()}
    with running(Path(model).resolve(), "a training step"):
        results = {name: _times("step", times) for name, times in measure.timings(steps, place, repeats).items()}
    for name, each in models.items():
        results[name]["activation_bytes"] = measure.saved_bytes(each, partial(inputs.feed, each))
        results[name]["peak_bytes"] = measure.peak_bytes(steps[name], place)
        results[name]["parameters"] = sum(parameter.numel() for parameter in each.parameters())
    if not example_inputs:  # it takes tokens
        decoding = {name: partial(measure.decoding_step, each.eval(), inputs) for name, each in eager.items()}
        with running(Path(model).resolve(), "a single token"):
            for name, times in measure.timings(decoding, place, 5 * repeats).items():
                results[name] |= _times("token", times)
    if as_json:
        return typer.echo(json.dumps({"device": str(place), **results}, indent=2))
    before, after = results["plain"], results["mhc"]
    keys = filter(before.get, ("step_seconds", "token_seconds", "activation_bytes", "peak_bytes", "parameters"))
    rows = [
        (key.split("_")[0], _cell(before, key), _cell(after, key), f"{after[key] / before[key] - 1:+.1%}")
        for key in keys
    ]
    return typer.echo(
        f"{format_table(['', 'plain', 'mHC', 'added'], rows)}\nMedians and quartiles on {place}. "
        "A step is forward and backward; a token is decoded eagerly, without a cache."
    )
