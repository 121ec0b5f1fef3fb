"""The `plan` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import mhc_compile as mhc
from mhc_compile.cli import flags
from mhc_compile.cli.loading import open_model
from mhc_compile.cli.output import staged
from mhc_compile.diagnostics import measure
from mhc_compile.runtime.record import records


@flags.with_options()
def plan(
    model: flags.Model,
    options: dict[str, Any],
    ranks: Annotated[int, typer.Option(help="Pipeline ranks.")] = 4,
    microbatches: Annotated[int | None, typer.Option(help="By default, twice the ranks.")] = None,
    schedule: Annotated[str, typer.Option(help="1f1b, interleaved, zbv or dualpipev.")] = "1f1b",
    memory_cap: Annotated[float | None, typer.Option(help="GB that a rank may use.")] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Sequences in a step. By default, one for each microbatch.")
    ] = None,
    length: flags.Length = 16,
    build: flags.Build = None,
    example_inputs: flags.ExampleInputs = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the predicted timeline to this image.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Split the model into pipeline stages, and predict their time and memory. The file is executed."""
    source, microbatches = open_model(model, build), 2 * ranks if microbatches is None else microbatches
    built = source.model(weights=False)
    inputs = measure.batch_for(
        built, example_inputs and source.evaluate(example_inputs), batch or max(1, microbatches), length
    )
    if not records(built):
        mhc.transform(built, inputs if example_inputs else None, **options)
    result = mhc.plan_pipeline(built, inputs, ranks, microbatches, schedule, memory_cap=memory_cap and memory_cap * 1e9)
    if plot:
        with staged(plot) as draft:
            result.plot(draft)
    typer.echo(json.dumps(result.to_dict(), indent=2) if as_json else str(result))
