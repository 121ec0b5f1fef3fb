"""Predicted time and memory of a layer for one microbatch, from its captured ops."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from torch.fx import Node

from mhc_compile.passes.capture.facts import ADDS, ATTENTION, CASTS, CONVOLUTIONS, PERMUTES, RESHAPES, facts
from mhc_compile.scheduler.layers import Layer

_VIEWS = RESHAPES | PERMUTES | {"getitem", "item_of", "expand", "split", "chunk", "unbind", "narrow", "detach", "after"}
_SAVES_NOTHING = _VIEWS | ADDS | CASTS | {"neg", "cat", "stack", "sum", "mean", "embedding", "read", "write", "dropout"}


@dataclass(frozen=True)
class Hardware:
    """Sustained rates, per second. The defaults are round figures for an H100 in bf16 on a 400 Gb/s link."""

    flops: float = 600e12
    memory_bytes: float = 3e12
    link_bytes: float = 50e9


class Cost(NamedTuple):
    """Seconds."""

    forward: float
    backward_input: float
    backward_weight: float


def nbytes(node: Node) -> int:
    found = facts(node)
    return prod(found.shape) * found.dtype.itemsize if found.shape is not None and found.dtype else 0


def _flops(node: Node) -> int:
    found = facts(node)
    shapes = [facts(source).shape or (1,) for source in found.inputs]
    if not found.matmul or found.name == "read":
        return 0
    if found.name == "multi_head_attention_forward":
        return prod(shapes[0]) * (8 * shapes[0][-1] + 4 * shapes[0][0])
    if found.name in ATTENTION:
        return 4 * prod(shapes[0]) * shapes[min(1, len(shapes) - 1)][-2]
    if found.name in CONVOLUTIONS:
        return 2 * prod(found.shape or ()) * prod(shapes[1][1:])
    return 2 * prod(found.shape or ()) * shapes[found.name in ("addmm", "baddbmm")][-1]


def layer_cost(layer: Layer, hardware: Hardware) -> Cost:
    """Each op takes as long as its arithmetic or its traffic, whichever is slower."""
    forward = backward = weights = 0.0
    for node in layer.nodes:
        found = facts(node)
        if found.name in _VIEWS or found.idle:
            continue
        inputs = [] if found.name == "embedding" else found.inputs[: 2 if found.name == "write" else None]
        moved = nbytes(node) + sum(map(nbytes, inputs)) + (nbytes(inputs[0]) if found.name == "read" else 0)
        time = max(_flops(node) / hardware.flops, moved / hardware.memory_bytes)
        forward += time
        if found.learned and found.name != "read":
            backward, weights = backward + time, weights + time
        else:
            backward += 2 * time
    return Cost(forward, backward, weights)


def _base(node: Node) -> Node:
    while (facts(node).name in _VIEWS or facts(node).idle) and facts(node).inputs:
        node = facts(node).inputs[0]
    return node


def branch_bytes(nodes: list[Node]) -> int:
    """The activations that these ops save for the backward pass, without those of the sites."""
    saving = [node for node in nodes if facts(node).name not in _SAVES_NOTHING and not facts(node).idle]
    saved = {_base(source) for node in saving for source in facts(node).inputs}
    return sum(nbytes(node) for node in saved if not facts(node).weight)
