"""The `tune` command."""

import json
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from torch import nn

import mhc_compile as mhc
from mhc_compile.cli import flags
from mhc_compile.cli.loading import Source, UserError, open_model
from mhc_compile.diagnostics.reporting import model_dtype
from mhc_compile.kernels.triton import targets
from mhc_compile.runtime.display import format_table
from mhc_compile.runtime.options import STREAM_DTYPES
from mhc_compile.runtime.record import records


def workloads_of(model: nn.Module, device: torch.device) -> list[Any]:
    """One for each kind of site. With fp32 weights there is one more, under autocast."""
    from mhc_compile.kernels.triton import tuning

    trunk, modules, found = model_dtype(model), dict(model.named_modules()), []
    modern = getattr(targets.target_for(device), "tensor_cores", True)
    for site in mhc.report(model).sites:
        block = modules.get(site.block, model)
        norm = "layer" if any(isinstance(module, nn.LayerNorm) for module in block.modules()) else "rms"
        streams = site.connection.options.stream_dtype or trunk
        for branch in [torch.bfloat16 if modern else torch.float16] * (trunk == torch.float32) + [trunk]:
            branch = branch if streams == torch.float32 else streams
            found.append(tuning.Workload(site.connection.spec, site.connection.width, norm, streams, trunk, branch))
    return list(dict.fromkeys(found))


def _gpu(name: str | None) -> torch.device:
    device = flags.pick_device(name)
    if not targets.is_gpu(device):
        found = f"{device} is not one" if name else "there is no GPU here"
        raise UserError(f"tune times the Triton kernels on a GPU, and {found}. Without one there is nothing to tune.")
    return device


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e6 * seconds:.1f} us"


@flags.with_options("kernels")
def tune(
    model: flags.Model,
    options: dict[str, Any],
    build: flags.Build = None,
    example_inputs: flags.ExampleInputs = None,
    dtype: Annotated[str | None, typer.Option(help="The weights' dtype in training, if not the model's own.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=2**20, help="In a step. By default enough to fill the GPU.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Stop trying tiles after this long.")] = 90,
    device: flags.Device = None,
    as_json: flags.AsJson = False,
) -> None:
    """Check the kernels for this model on this GPU, and store their fastest tiles. The file is executed."""
    from mhc_compile.kernels.triton import tuned, tuning  # slow to import

    if dtype not in (None, *STREAM_DTYPES):
        raise UserError(f"--dtype takes {', '.join(STREAM_DTYPES)}, not {dtype!r}.")
    place, source = _gpu(device), open_model(model, build)
    built = source.model(weights=None if isinstance(source, Source) else False)
    if not records(built):
        mhc.transform(built, example_inputs and source.evaluate(example_inputs), **options)
    workloads = workloads_of(built.to(STREAM_DTYPES[dtype]) if dtype else built, place)
    if workloads[0].spec.streams == 1:
        raise UserError("One stream is the plain residual, which has no kernels to tune.")
    obstacles = {workload: targets.obstacle(workload.spec, workload.dtype, place) for workload in workloads}
    if all(obstacles.values()):
        raise UserError(
            f"This model runs in PyTorch here, because {obstacles[workloads[0]]}. There is nothing to tune."
        )

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task, runnable = bar.add_task("tuning", total=1), [w for w in workloads if not obstacles[w]]
        findings = list(
            tuning.tune_all(runnable, place, seconds, tokens, lambda done: bar.update(task, completed=done))
        )
    if as_json:
        typer.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        rows = [
            (f.step, f.tokens, f.fault or "ok", *map(_microseconds, (f.seconds_before, f.seconds)), ", ".join(f.tiles))
            for f in findings
        ]
        typer.echo(format_table(["step", "tokens", "check", "before", "after", "new tiles for"], rows))
        if untimed := sum(not (finding.fault or finding.seconds) for finding in findings):
            typer.echo(
                f"Time ran out for {untimed} steps. Run this again, with their kernels now built, or raise --seconds."
            )
        if any(finding.tiles for finding in findings):
            typer.echo(f"Later runs on this GPU use the tiles in {tuned.path_for(place)}.")
    if failed := [finding for finding in findings if finding.fault]:
        raise UserError(f'{failed[0].step} failed its check: {failed[0].fault}. Use kernels="torch" on this GPU.')
