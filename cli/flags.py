"""The arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import torch
import typer

from mhc_compile.cli.loading import UserError
from mhc_compile.runtime.options import CHOICES, Options

Model = Annotated[str, typer.Argument(help="A Python file, which is executed, or a Hugging Face model id or folder.")]
Build = Annotated[str | None, typer.Option(help='How to construct the model, such as "GPT(GPTConfig(n_layer=2))".')]
ExampleInputs = Annotated[
    str | None,
    typer.Option(
        "--example-inputs", help='Inputs to call it with, such as "(torch.randn(2, 8, 64),)". Token models need none.'
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Device = Annotated[str | None, typer.Option(help="By default a GPU if there is one, else the CPU.")]
Batch = Annotated[int, typer.Option(min=1, help="Sequences in a step.")]
Length = Annotated[int, typer.Option(min=1, help="Tokens in a sequence.")]

_OPTIONS: dict[str, tuple[Any, str]] = {
    "streams": (int | None, "Residual streams, 1 to 8. By default 4, or as many as the variant has."),
    "variant": (str, f"One of {', '.join(CHOICES['variant'])}."),
    "dynamic": (bool, "Whether the coefficients depend on the token."),
    "sinkhorn_iters": (int, "Rounds of Sinkhorn."),
    "collapse": (str, "How a stack ends: mean, sum or learned."),
    "kernels": (str, "auto, triton, cpu or torch."),
    "recompute": (str, "auto, false, or the sites that share one saved copy of the streams."),
    "stream_dtype": (str | None, "bfloat16, float16 or float32. By default the model's own."),
    "layers": (str | None, "The layers to convert: 2:6, or 0,2,4."),
    "eps": (float, "DeepSeek-V4's eps; its checkpoints use 1e-6."),
    "mix_tanh": (bool, "Bound the mix logits with tanh."),
    "mix_top_k": (int | None, "Keep this many entries in each row of the mix."),
}


def pick_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} cannot be used: {error}") from error


def _parse_layers(text: str) -> slice | list[int]:
    try:
        if ":" in text:
            return slice(*(int(part) if part.strip() else None for part in text.split(":")))
        return [int(part) for part in text.split(",")]
    except (ValueError, TypeError) as error:
        raise UserError(f"--layers takes a slice such as 2:6 or a list such as 0,2,4, not {text!r}.") from error


def with_options(*without: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command one flag for each option of `transform`. It receives the changed ones as `options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = {name: entry for name, entry in _OPTIONS.items() if name not in without}

        @wraps(command)
        def run(**arguments: Any) -> None:
            options = {name: arguments.pop(name) for name in flags}
            options = {name: value for name, value in options.items() if value is not None}
            recompute = options["recompute"].lower()
            options["recompute"] = (
                int(recompute) if recompute.isdecimal() else {"false": False, "off": False}.get(recompute, recompute)
            )
            if options.get("layers") is not None:
                options["layers"] = _parse_layers(options["layers"])
            command(**arguments, options=Options(**options).changed())

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        for name, (kind, text) in flags.items():
            annotation = Annotated[kind, typer.Option(help=text, rich_help_panel="Connection")]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(
                    name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=None if name == "streams" else getattr(Options, name),
                    annotation=annotation,
                )
            )
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
