"""The `convert` and `inspect` commands."""

import difflib
import json
import sys
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import nn

import mhc_compile as mhc
from mhc_compile.cli import flags
from mhc_compile.cli.loading import Pretrained, Source, UserError, open_model
from mhc_compile.cli.output import check_replaceable, staged, write_source
from mhc_compile.passes.convert_file import convert_file
from mhc_compile.runtime.display import printable
from mhc_compile.runtime.record import records


def _write_checkpoint(source: Pretrained, model: Any, folder: Path) -> None:
    import transformers

    with staged(folder) as draft:
        model.save_pretrained(draft)
        with suppress(OSError, ValueError, TypeError):  # not every model has a tokenizer or a processor
            processor = transformers.AutoProcessor.from_pretrained(source.name)
            if (
                len(getattr(processor, "get_vocab", lambda: range(99))()) > 8
            ):  # an empty one is made up for a bare config
                processor.save_pretrained(draft)


def _convert_source(
    source: Source, output: Path, expression: str | None, diff: bool, options: dict[str, Any]
) -> nn.Module:
    check_replaceable(output)
    model, inputs = source.model(), expression and source.evaluate(expression)
    with redirect_stdout(sys.stderr), source.advising(model):
        text, note = convert_file(source.as_model_file(expression), model, inputs, **options)
    if diff:
        lines = difflib.unified_diff(
            source.text.splitlines(True), text.splitlines(True), printable(source.path.name), printable(output.name)
        )
        typer.echo("".join(lines))
    write_source(output, text, source.encoding, source.newline)
    if note:
        typer.echo(f"{printable(output.name)} calls mhc.transform when it builds the model, because {note}.")
    return model


@flags.with_options()
def convert(
    model: flags.Model,
    options: dict[str, Any],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where to write. By default NAME_mhc.py, or the folder NAME_mhc."),
    ] = None,
    build: flags.Build = None,
    example_inputs: flags.ExampleInputs = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show the edit.")] = False,
    emit_kernels: Annotated[
        Path | None, typer.Option(help="Write the Triton source for this model to a folder.")
    ] = None,
) -> None:
    """Write the model with mHC, and print its sites. The file is executed, so convert only code that you trust."""
    if emit_kernels and emit_kernels.is_file():
        raise UserError(f"{emit_kernels} is a file, and --emit-kernels takes a folder.")
    source = open_model(model, build)
    if isinstance(source, Source):
        output = output or Path(model).expanduser().with_name(f"{source.path.stem}_mhc.py")
        converted = _convert_source(source, output, example_inputs, diff, options)
    else:
        folder = Path(source.name).resolve()
        output = output or (folder.parent if folder.is_dir() else Path()) / f"{folder.name}_mhc"
        if output.is_file() or (output.exists() and any(output.iterdir())):
            raise UserError(f"{output} exists already. Remove it, or name another folder with -o.")
        converted = mhc.transform(source.model(), example_inputs and source.evaluate(example_inputs), **options)
        _write_checkpoint(source, converted, output)
    typer.echo(f"{mhc.report(converted)}\nWrote {printable(output)}.")
    if emit_kernels:
        typer.echo(f"Wrote {len(mhc.emit_kernels(converted, emit_kernels))} kernels to {printable(emit_kernels)}.")


@flags.with_options()
def inspect(
    model: flags.Model,
    options: dict[str, Any],
    build: flags.Build = None,
    example_inputs: flags.ExampleInputs = None,
    as_json: flags.AsJson = False,
) -> None:
    """Print the model's sites without writing anything. The file is executed."""
    source = open_model(model, build)
    built = source.model(weights=None if isinstance(source, Source) else False)
    if not records(built):
        with redirect_stdout(sys.stderr), source.advising(built) if isinstance(source, Source) else nullcontext():
            mhc.transform(built, example_inputs and source.evaluate(example_inputs), **options)
    typer.echo(json.dumps(mhc.report(built).to_dict(), indent=2) if as_json else str(mhc.report(built)))
