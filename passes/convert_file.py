"""Converting a Python file: the text of `model_mhc.py`, checked against the converted model itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from mhc_compile.passes.capture.inputs import Inputs, run_on_inputs
from mhc_compile.passes.capture.recorder import output_tensors
from mhc_compile.passes.capture.untouched import untouched
from mhc_compile.passes.checks.graph import differs, random_routing
from mhc_compile.passes.convert import convert
from mhc_compile.passes.source.emit import Emitter, NotInThisFile
from mhc_compile.passes.source.syntax import File
from mhc_compile.runtime.errors import UnsupportedModel
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import records


class ModelFile(NamedTuple):
    path: str
    text: str
    module_name: str
    model_name: str | None
    """The variable, factory or class that gives the model."""
    inputs_expression: str | None
    rebuild: Callable[[str], nn.Module]
    """Runs another text in the file's place, and builds the model from it in the same way."""


class Converted(NamedTuple):
    text: str
    note: str | None
    """Why the file calls `transform` instead of showing the edits, if it does."""


def convert_file(file: ModelFile, model: nn.Module, example_inputs: Any = None, **options: Any) -> Converted:
    """Transforms `model`, which `file` built, and returns a text that builds the same."""
    settings, inputs = Options(**options), None if example_inputs is None else Inputs.of(example_inputs)
    source = convert(model, inputs, settings).source
    emitter = Emitter(File(file.path, file.text), file.module_name, settings)
    try:
        if source is None:
            raise NotInThisFile("the model is a traced graph")
        trunk_ops = sum(not site.follows_write for site in records(model)[""].sites) > len(source.homes)
        text = emitter.in_the_classes(model, source, trunk_ops)
        if not _same(model, file, text, inputs):
            raise NotInThisFile("its classes are not used in the same way everywhere")
        return Converted(text, None)
    except NotInThisFile as reason:
        text = emitter.at_construction(model, file.model_name, file.inputs_expression)
        if not _same(model, file, text, inputs):
            raise UnsupportedModel(
                "The converted file does not build the same model.",
                "Call mhc_compile.transform in your code.",
                file.path,
                1,
            ) from reason
        return Converted(text, str(reason))


def _same(model: nn.Module, file: ModelFile, text: str, inputs: Inputs | None) -> bool:
    try:
        other = file.rebuild(text)
        other.load_state_dict(model.state_dict())
    except Exception:
        return False
    if any(parameter.is_meta for parameter in model.parameters()):
        return True
    for name, buffer in model.named_buffers():
        other.get_buffer(name).copy_(buffer)

    def outputs(attempt: Inputs) -> list[list[torch.Tensor]]:
        results = []
        with random_routing(model), random_routing(other):
            other.load_state_dict(model.state_dict())
            for each in model, other:
                with untouched(each):
                    results.append(output_tensors(attempt.copy().feed(each)))
        return results

    try:
        want, got = run_on_inputs(model, inputs, outputs)
    except UnsupportedModel:
        return False
    return len(want) == len(got) and not any(differs(a, b, 1e-4) for a, b in zip(got, want, strict=True))
