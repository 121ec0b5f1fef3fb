"""A module does not know its parents. The garbage collector does."""

import gc
from collections import defaultdict
from collections.abc import Callable

from torch import nn


def with_ancestors(wanted: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The live modules that are `wanted`, and every module that holds one of them."""
    modules = [value for value in gc.get_objects() if issubclass(type(value), nn.Module) and "_modules" in vars(value)]
    parents = defaultdict(list)
    for module in modules:
        for child in module._modules.values():
            parents[id(child)].append(module)
    found = list(filter(wanted, modules))
    for module in found:  # grows as it goes
        found += parents.pop(id(module), [])
    return found
