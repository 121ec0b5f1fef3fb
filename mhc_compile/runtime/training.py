"""Helpers for optimizers and fine-tuning."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn, optim

from mhc_compile.runtime.routing import Routing

RATES = {"alpha": 0.1}
"""Multiples of the model's rate, from `benchmarks/recipe.py`."""


def routing_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules with parameters that `transform` added, by name. The names suit PEFT's `modules_to_save`."""
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, Routing) and list(module.parameters())}


def routing_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yields (name, parameter) for everything that `transform` added."""
    for path, module in routing_modules(model).items():
        yield from module.named_parameters(path)


def param_groups(
    model: nn.Module,
    weight_decay: float = 0.1,
    *,
    lr: float | None = None,
    routing_lr: float | None = None,
    routing_weight_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Optimizer groups in which only matrices decay: not biases, norms, gates or the static parts of the routing.

    Given the optimizer's rate as `lr`, `alpha` gets a tenth of it: it scales all that `phi` learns, and at a rate that
    suits the weights the two together move too fast. `routing_lr` is one rate for all of the routing, in place of that.
    """
    routing = {parameter for _, parameter in routing_parameters(model)}
    decays = {False: weight_decay, True: weight_decay if routing_weight_decay is None else routing_weight_decay}
    groups: dict[tuple[bool, bool, Any], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            routes, is_matrix = parameter in routing, parameter.ndim > 1 and not name.endswith("bias")
            group = {"params": [], "weight_decay": decays[routes] if is_matrix else 0.0}
            if routes and routing_lr is not None:
                group["lr"] = routing_lr
            elif lr is not None:
                group["lr"] = lr * (RATES.get(name.rpartition(".")[2], 1) if routes else 1)
            groups.setdefault((routes, not is_matrix, group.get("lr", 0)), group)["params"].append(parameter)
    return [groups[key] for key in sorted(groups)]


def warm_up_then_cosine(optimizer: optim.Optimizer, steps: int, warm_up: float = 0.05) -> optim.lr_scheduler.LambdaLR:
    """Raises the rate linearly over the first `warm_up` of the steps, then lowers it to a tenth."""

    def factor(step: int) -> float:
        return min((step + 1) / max(1, warm_up * steps), 0.55 + 0.45 * math.cos(math.pi * min(1, step / steps)))

    return optim.lr_scheduler.LambdaLR(optimizer, factor)
