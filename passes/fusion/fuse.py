"""Fuses each read with its norm, and each write with the next read. What it cannot prove, it leaves as it is."""

import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from mhc_compile.kernels import site
from mhc_compile.kernels.engine import engine_for
from mhc_compile.kernels.spec import decode
from mhc_compile.passes.capture.facts import CASTS, POINTWISE, RESHAPES, op_name
from mhc_compile.passes.fusion.norms import find_norm, value_of

READ, WRITE, BOUNDARY = torch.ops.mhc.read.default, torch.ops.mhc.write.default, torch.ops.mhc.boundary.default
_MOVABLE = POINTWISE | RESHAPES | {"getitem", "eye", "detach"}
_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.setitem)


class Fused(NamedTuple):
    boundaries: int
    norms: int


def _has_effects(node: Node) -> bool:
    """Whether the node changes a tensor or a mode such as autocast, so that nothing may move across it."""
    if node.op in ("placeholder", "get_attr"):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    in_place = name.split(".")[0].endswith("_") or node.target in _IN_PLACE or node.kwargs.get("inplace")
    return bool(in_place or "out" in node.kwargs or name.startswith(("_set_", "_enter_", "_exit_")))


def _span(first: Node, last: Node) -> list[Node]:
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def _hoist(arguments: Any, before: Node) -> bool:
    """Moves the cheap ops that compute `arguments`, such as `1 + weight`, ahead of `before`, if they can go there."""
    late: set[Node] = set()
    stack = [arg for arg in arguments if isinstance(arg, Node)]
    while stack:
        node = stack.pop()
        if node >= before and node not in late:
            if node is before or not (node.op in ("placeholder", "get_attr") or op_name(node.target) in _MOVABLE):
                return False
            late.add(node)
            stack += node.all_input_nodes
    for node in sorted(late):
        before.prepend(node)
    return True


def _output(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == index), None)


def _arguments(read: Node) -> dict[str, Any]:
    """All of a read's arguments, by name."""
    bound = inspect.signature(site.read).bind(*read.args, **read.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _has_private_links(write: Any) -> bool:
    """Whether the write's links come from a read in this graph, and go nowhere else."""
    if write.args[3].target is not operator.getitem or write.args[3].args[0].target not in (READ, BOUNDARY):
        return False
    opener = write.args[3].args[0]
    links = [output for output in opener.users if output.args[1] >= write.args[3].args[1]]
    return all(link.users.keys() <= {write} for link in links)


def fuse_norm(read: Node) -> bool:
    given, u = _arguments(read), _output(read, 0)
    x, spec = value_of(given["x"]), decode(given["text"])
    if u is None or given["norm_kind"] or not engine_for(spec.text, x).fuses_norm(spec, spec.width(x)):
        return False
    norm = find_norm(u)
    if norm is None or value_of(norm.nodes[-1]).shape != value_of(u).shape:
        return False
    result = norm.nodes[-1]
    if any(map(_has_effects, _span(read, result.next))) or not _hoist([norm.weight, norm.bias], read):
        return False
    given |= dict(norm_kind=norm.kind, norm_eps=norm.eps, norm_weight=norm.weight, norm_bias=norm.bias)
    read.args, read.kwargs = tuple((given | {"dtype": value_of(result).dtype}).values()), {}
    u.meta = result.meta
    result.replace_all_uses_with(u)
    for node in reversed(norm.nodes):
        read.graph.erase_node(node)
    return True


def _is_idle(node: Any) -> bool:
    """Whether the node hands its input on unchanged."""
    if not (isinstance(node, Node) and node.args and op_name(node.target) in CASTS | RESHAPES | {"dropout"}):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    if op_name(node.target) == "dropout":
        return before is after
    is_tensors = isinstance(before, Tensor) and isinstance(after, Tensor)
    return is_tensors and (before.dtype, before.device, str(before.shape)) == (
        after.dtype,
        after.device,
        str(after.shape),
    )


def fuse_boundary(read: Node) -> bool:
    aliases: list[Any] = [read.args[0]]
    while _is_idle(aliases[-1]):
        aliases.append(aliases[-1].args[0])
    write = aliases.pop()
    if write.target is not WRITE or write.args[3] is None or write.args[5] != read.args[4]:
        return False
    if any(map(_has_effects, _span(write, read))) or not _hoist(read.args[1:], write):
        return False
    graph = read.graph
    with graph.inserting_before(write):
        boundary = graph.call_function(
            BOUNDARY, (*write.args[:5], *[*_arguments(read).values()][1:], _has_private_links(write))
        )
        streams = graph.call_function(operator.getitem, (boundary, 0))
    streams.meta = write.meta
    boundary.meta = read.meta | {
        key: (value_of(write), *read.meta[key]) for key in ("example_value", "val") if key in read.meta
    }
    for user in list(read.users):
        user.args = (boundary, user.args[1] + 1)  # type: ignore[operator]
    graph.erase_node(read)
    for old in (*aliases, write):
        old.replace_all_uses_with(streams)
        graph.erase_node(old)
    return True


def fuse(module: fx.GraphModule) -> Fused:
    """Rewrites the graph, and those inside it, in place."""
    boundaries = norms = 0
    for part in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        for read in part.graph.find_nodes(op="call_function", target=READ):
            norms += fuse_norm(read)
            boundaries += fuse_boundary(read)
        part.recompile()
    return Fused(boundaries, norms)
