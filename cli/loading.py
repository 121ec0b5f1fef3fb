"""Runs a user's file, or opens a Hugging Face model, and gives back the model."""

import ast
import inspect
import linecache
import math
import re
import sys
import tokenize
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mhc_compile.api import from_pretrained
from mhc_compile.cli.discovery import candidates
from mhc_compile.passes.capture.inputs import DidNotRun
from mhc_compile.passes.convert_file import ModelFile

_MAIN_GUARD = '`if __name__ == "__main__":`'
LARGEST_FILE = 5 * 2**20
MOST_PARAMETERS_TO_ALLOCATE = 500_000_000


class UserError(Exception):
    """Something for the user to fix. It is shown without a traceback."""


@contextmanager
def running(path: Path, what: str, script_after: float = math.inf) -> Iterator[None]:
    """Runs the user's code. What it prints stays out of our output, and what it raises becomes one line."""
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(path)
        ]
        place = f"{path.name}:{lines[-1]}" if lines else path.name
        is_script = lines and lines[0] > script_after
        advice = (
            f"\nIf the file is a script from line {lines[0]} on, put that part under {_MAIN_GUARD}" if is_script else ""
        )
        raise UserError(f"{place}: {what} raised {type(error).__name__}: {error}{advice}") from error
    finally:
        sys.argv = arguments


def _package_of(path: Path) -> tuple[Path, str]:
    """The folder to import from, and the dotted name of the package that holds the file."""
    root, parts = path.parent, list[str]()
    while (root / "__init__.py").exists() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts)


def _execute(path: Path, text: str, name: str) -> dict[str, Any]:
    root, package = _package_of(path)
    sys.path[:0] = [str(root), str(path.parent)] if str(root) not in sys.path else []
    if package:
        __import__(package)
    module = ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    sys.modules[name] = module
    linecache.cache[str(path)] = (len(text), None, [line + "\n" for line in text.split("\n")], str(path))
    exec(compile(text, str(path), "exec", dont_inherit=True), vars(module))
    return vars(module)


@dataclass
class Source:
    """A Python file that has been run."""

    path: Path
    text: str
    encoding: str
    newline: str
    namespace: dict[str, Any]
    build: str = ""
    on_meta: bool = False

    @classmethod
    def open(cls, path: Path, build: str | None) -> "Source":
        path = path.resolve()
        if path.stat().st_size > LARGEST_FILE:
            raise UserError(f"{path.name} is larger than {LARGEST_FILE >> 20} MiB, the limit for a model file.")
        try:
            with tokenize.open(path) as file:
                text, encoding, newline = file.read(), file.encoding, "\r\n" if file.newlines == "\r\n" else "\n"
            tree = ast.parse(text, path.name)
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{path.name} is not Python source that can be read: {error}") from error
        definitions = [node.end_lineno or 0 for node in tree.body if isinstance(node, ast.ClassDef)]
        with running(path, "running the file", script_after=min(definitions, default=math.inf)):
            source = cls(path, text, encoding, newline, _execute(path, text, "mhc_compile_input"))
        source.build = build or source._choose(candidates(tree, source.namespace))
        return source

    def evaluate(self, expression: str, namespace: dict[str, Any] | None = None) -> Any:
        with running(self.path, f"`{expression}`"):
            return eval(expression, {"torch": torch, **(namespace or self.namespace)})

    def _preview(self, expression: str) -> nn.Module | None:
        """The model without its weights, if it can be built that way."""
        with suppress(UserError), torch.device("meta"), torch.random.fork_rng([]):
            model = self.evaluate(expression)
            return model if isinstance(model, nn.Module) else None
        return None

    def _choose(self, kinds: list[list[str]]) -> str:
        for expressions in kinds:
            if len(expressions) > 1:  # leave out helpers, which have no list of blocks
                previews = {e: self._preview(e) for e in expressions if "=..." not in e}
                helpers = {
                    e
                    for e, m in previews.items()
                    if m and not any(isinstance(p, nn.ModuleList | nn.Sequential) for p in m.modules())
                }
                expressions = [
                    e for e in expressions if e not in helpers and ("=..." not in e or len(helpers) == len(previews))
                ]
            if len(expressions) == 1 and "=..." not in expressions[0]:
                return expressions[0]
            if expressions:
                break
        options = "".join(f'\n  --build "{expression}"' for expressions in kinds for expression in expressions)
        if not options:
            raise UserError(
                f'{self.path.name} defines no torch.nn.Module. If it imports one, add --build "Model(...)".'
            )
        raise UserError(f"Cannot tell how to build the model in {self.path.name}. Add one of:{options}")

    def model(self, weights: bool | None = None, namespace: dict[str, Any] | None = None) -> nn.Module:
        """Builds the model. By default a very large one is built without weights."""
        if namespace is None and not weights and (preview := self._preview(self.build)):
            size = sum(parameter.numel() for parameter in preview.parameters())
            self.on_meta = weights is False or size > MOST_PARAMETERS_TO_ALLOCATE
        with torch.device("meta") if self.on_meta and not weights else nullcontext():
            model = self.evaluate(self.build, namespace)
        if not isinstance(model, nn.Module):
            raise UserError(f"`{self.build}` gives a {type(model).__name__}, not a torch.nn.Module.")
        return model

    @contextmanager
    def advising(self, model: nn.Module) -> Iterator[None]:
        """A model that does not run may lack a set-up call and not inputs."""
        try:
            yield
        except DidNotRun as error:
            own = [name for name in vars(type(model)) if re.match(r"set_?up|prepare|init|build|allocate", name)]
            arguments = "..." if not own or len(inspect.signature(getattr(model, own[0])).parameters) else ""
            call = f"model.{own[0] if own else 'set_up'}({arguments})"
            advice = f'If it needs a set-up call first, add --build "(model := {self.build}, {call})[0]".'
            raise UserError(f"{error}\n{advice}") from error

    def as_model_file(self, inputs: str | None) -> ModelFile:
        def rebuild(text: str) -> nn.Module:
            with running(self.path, "running the converted file"):
                namespace = _execute(self.path.with_stem(self.path.stem + "_mhc"), text, "mhc_compile_output")
            return self.model(namespace=namespace)

        name = self.build.split("(")[0].strip()
        return ModelFile(str(self.path), self.text, self.namespace["__name__"], name, inputs, rebuild)


def _model_class(transformers: Any, config: Any) -> Any:
    """The class that a config was saved from, or the Auto class that gives it."""
    name = (config.architectures or ["AutoModel"])[0].removeprefix("FSDP")
    remote = [auto for auto, target in getattr(config, "auto_map", {}).items() if target.endswith(f".{name}")]
    if not remote and not hasattr(transformers, name):
        raise UserError(f"transformers has no class {name}. Build the model in a Python file, and name that.")
    return getattr(transformers, remote[0] if remote else name)


@dataclass
class Pretrained:
    """A Hugging Face model id or folder."""

    name: str

    def evaluate(self, expression: str) -> Any:
        with running(Path(self.name), f"`{expression}`"):
            return eval(expression, {"torch": torch})

    def model(self, weights: bool | None = None) -> nn.Module:
        try:
            import transformers
        except ImportError as error:
            raise UserError(
                f"{self.name} is not a Python file, and a Hugging Face model needs transformers."
            ) from error
        with running(Path(self.name), "loading it as a Hugging Face model"):
            if "mhc" in transformers.PreTrainedConfig.get_config_dict(self.name)[0]:
                return from_pretrained(self.name)
            config = transformers.AutoConfig.from_pretrained(self.name)
            cls = _model_class(transformers, config)
            if weights is False:
                with torch.device("meta"):
                    return getattr(cls, "from_config", cls)(config).to(config.dtype or torch.float32)
            return cls.from_pretrained(self.name)


def open_model(name: str, build: str | None) -> Source | Pretrained:
    path = Path(name).expanduser()
    if path.is_file():
        return Source.open(path, build)
    if path.suffix == ".py" or (not path.is_dir() and (path.is_absolute() or name.startswith("."))):
        raise UserError(f"{name}: no such file.")
    if path.is_dir() and not (path / "config.json").exists():
        raise UserError(f"{name} is a folder without a config.json. Name a Python file or a Hugging Face model.")
    if build:
        raise UserError("--build applies only to a Python file.")
    return Pretrained(str(path) if path.is_dir() else name)
