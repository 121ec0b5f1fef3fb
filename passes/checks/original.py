"""Checks a converted model against the model as it was: outputs and gradients, in eval and in train mode.

The two rewrites come from one detection and share its mistakes. The original does not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import tree_leaves
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.passes.capture.recorder import output_tensors
from mhc_compile.passes.capture.untouched import untouched
from mhc_compile.passes.checks.graph import WAY_OUT, Decisions, differs
from mhc_compile.runtime.errors import UnsupportedModel
from mhc_compile.runtime.routing import Routing

_MOST_VALUES = 2**22
"""Gradients are taken for the smallest parameters, up to so many values, and for the inputs."""


class Behaviour(NamedTuple):
    training: bool
    inputs: Inputs
    outputs: list[Tensor]
    gradients: Tensor | None
    """Flat. None if the model has none, or cannot give them."""
    decisions: list[tuple[Any, Any]]

    @property
    def mode(self) -> str:
        return "train" if self.training else "eval"


def _chosen_parameters(model: nn.Module) -> list[nn.Parameter]:
    routing = {p for module in model.modules() if isinstance(module, Routing) for p in module.parameters()}
    own = {name: p for name, p in model.named_parameters() if p not in routing and p.is_floating_point()}
    chosen, count = list[nn.Parameter](), 0
    for name in sorted(own, key=lambda name: (own[name].numel(), name)):
        count += own[name].numel()
        chosen += [own[name]] * ((count <= _MOST_VALUES or not chosen) and not own[name].is_inference())
    return chosen


@contextmanager
def _requiring_grad(tensors: list[Any]) -> Iterator[None]:
    frozen = [x.requires_grad_() for x in tensors if not x.requires_grad]
    try:
        yield
    finally:
        for x in frozen:
            x.requires_grad_(False)


def _run(model: nn.Module, inputs: Inputs, training: bool, gradients: bool, decisions: Decisions) -> Behaviour:
    given = inputs.copy()
    floats = [x for x in tree_leaves(given) if isinstance(x, Tensor) and x.is_floating_point()]
    leaves = [*_chosen_parameters(model), *floats] if gradients else []
    with _requiring_grad(leaves), untouched(model, training, gradients):
        with decisions:
            outputs = output_tensors(given.feed(model))
        flat, generator = None, torch.Generator().manual_seed(0)
        if roots := [x for x in outputs if x.requires_grad and gradients]:
            weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in roots]
            found = torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
            flat = torch.cat([grad.to_dense().flatten().cpu().double() for grad in found])
        return Behaviour(training, inputs, [x.detach().clone() for x in outputs], flat, decisions.made)


def observe(model: nn.Module, inputs: Inputs, training: bool) -> Behaviour:
    """Raises what the model raises. Some models run and have no gradients, as under reentrant checkpointing."""
    try:
        return _run(model, inputs, training, True, Decisions())
    except RuntimeError:
        return _run(model, inputs, training, False, Decisions())


@contextmanager
def _exact_start(model: nn.Module) -> Iterator[None]:
    """Sets aside the options under which a model is not meant to start exactly as it was."""
    before: dict[Any, Any] = {m: (m.spec, m.options) for m in model.modules() if isinstance(m, Routing)}
    for module, (spec, options) in before.items():
        collapse = "mean" if options.collapse == "sum" else options.collapse
        module.spec = replace(spec, kernels="torch", eps=0.0)
        module.options = replace(options, collapse=collapse, stream_dtype=None)
        module.reset_parameters(["bias"])
    try:
        yield
    finally:
        for module, (module.spec, module.options) in before.items():
            module.reset_parameters(["bias"])


def _tolerances(model: nn.Module, want: Behaviour) -> tuple[float, float]:
    """For outputs and for gradients. The two models round alike, but not always to the same bits."""
    sizes = {x.dtype.itemsize for x in (*want.outputs, *model.parameters()) if x.is_floating_point()}
    if min(sizes) < 4 or any(torch.is_autocast_enabled(x.device.type) for x in want.outputs):
        return 0.1, 0.5
    on_tf32 = any(x.is_cuda for x in want.outputs) and torch.get_float32_matmul_precision() != "highest"
    return (1e-2, 0.1) if on_tf32 else (1e-3, 1e-2) if min(sizes) == 4 else (1e-4, 1e-4)


def check(model: nn.Module, want: Behaviour, where: tuple[Any, ...]) -> str:
    """Returns what was checked. A guard that refuses a training-only line leaves the model good for eval mode."""
    try:
        with _exact_start(model):
            got = _run(model, want.inputs, want.training, want.gradients is not None, Decisions(want.decisions))
    except UnsupportedModel as error:
        if not want.training:
            raise
        return f"in eval mode only: in train mode the converted model raises at {error}".rstrip(".")
    except Exception as error:
        cause = f"The converted model failed its check in {want.mode} mode. {type(error).__name__}: {error}"
        raise UnsupportedModel(cause, WAY_OUT, *where) from error
    for_outputs, for_gradients = _tolerances(model, want)
    pairs = list(zip(got.outputs, want.outputs, strict=False))
    wrong = (
        "outputs" if len(got.outputs) != len(want.outputs) or any(differs(*pair, for_outputs) for pair in pairs) else ""
    )
    if not wrong and want.gradients is not None:
        wrong = "gradients" if got.gradients is None or differs(got.gradients, want.gradients, for_gradients) else ""
    if wrong:
        raise UnsupportedModel(
            f"The converted model's {wrong} differ from the original's in {want.mode} mode.", WAY_OUT, *where
        )
    return f"against the original's outputs{'' if want.gradients is None else ' and gradients'} in {want.mode} mode"
