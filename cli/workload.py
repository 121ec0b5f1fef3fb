"""The device and the batch for the commands that run a model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mhc_compile.cli.loading import Pretrained, Source, UserError
from mhc_compile.passes.probe import Inputs, guess_inputs
from mhc_compile.scheduler.batches import without_cache


def pick_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} cannot be used: {error}") from error


def batch_for(source: Source | Pretrained, model: nn.Module, expression: str | None, batch: int, length: int) -> Inputs:
    """The user's example inputs, or random tokens of the given size."""
    device = next(model.parameters()).device
    if expression:
        return without_cache(
            model, tree_map_only(Tensor, lambda x: x.to(device), Inputs.of(source.evaluate(expression)))
        )

    def resized(x: Tensor) -> Any:
        if x.is_floating_point():
            raise UserError("This model does not take tokens alone. Add example_inputs.")
        return x.flatten()[torch.randint(x.numel(), (batch, length), device=device)]

    return without_cache(model, tree_map_only(Tensor, resized, next(guess_inputs(model))))
