"""The commands, and the one place where errors become messages."""

import sys

import typer

from mhc_compile import UnsupportedModel
from mhc_compile.cli.bench import bench
from mhc_compile.cli.compare import compare
from mhc_compile.cli.convert import convert, inspect
from mhc_compile.cli.loading import UserError
from mhc_compile.cli.plan import plan
from mhc_compile.cli.tune import tune
from mhc_compile.runtime.display import printable

COMMANDS = (convert, inspect, bench, tune, plan, compare)

app = typer.Typer(
    help="Gives a residual Transformer Manifold-Constrained Hyper-Connections.\n\n"
    "`mhc-compile model.py` is short for `mhc-compile convert model.py`; see `mhc-compile convert --help` for "
    "its flags, such as -o, --build, --diff and --emit-kernels. "
    "A Python file is executed, so use only code that you trust.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] not in ("-h", "--help", *(command.__name__ for command in COMMANDS)):
        arguments = ["convert", *arguments]
    try:
        app(arguments, prog_name="mhc-compile")
    except (UserError, UnsupportedModel, ValueError, OSError) as error:
        lines = f"error: {error}".replace("example_inputs", "--example-inputs").split("\n")
        typer.echo("\n".join(map(printable, lines)), err=True)
        sys.exit(1)
