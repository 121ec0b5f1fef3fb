"""Fuses each read with its norm, and each write with the next read. What it cannot prove, it leaves as it is."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from mhc_compile.kernels import site
from mhc_compile.kernels.engine import engine_for
from mhc_compile.kernels.spec import decode
from mhc_compile.passes.capture.facts import CASTS, POINTWISE, RESHAPES, op_name
from mhc_compile.passes.fusion.norms import FoundNorm, find_norms, value_of
from mhc_compile.runtime.fusion_notes import Fusion, by_bias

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


def _affine(u: Node, norm: FoundNorm) -> Node:
    """What is left of a norm that shares its normalised value with others."""
    result, value = norm.nodes[-1], u
    with u.graph.inserting_before(result):
        for operation, operand in (operator.mul, norm.weight), (operator.add, norm.bias):
            value = value if operand is None else u.graph.call_function(operation, (value, operand))
        value = u.graph.call_method("to", (value, value_of(result).dtype), {"copy": True})
    value.meta = result.meta
    return value


def fuse_norm(read: Node) -> str:
    """Returns why not, or an empty string."""
    given, u = _arguments(read), _output(read, 0)
    x, spec = value_of(given["x"]), decode(given["text"])
    if not engine_for(spec.text, x).fuses_norm(spec, spec.width(x)):
        return "the streams are too wide for one kernel"
    norms = [] if u is None or given["norm_kind"] else find_norms(u)
    if u is None or not norms or any(value_of(norm.nodes[-1]).shape != value_of(u).shape for norm in norms):
        return "the branch's input goes to something other than an RMSNorm or LayerNorm"
    if len({(norm.kind, norm.eps) for norm in norms}) > 1:
        return "the branch's norms differ"
    is_shared, result = len(norms) > 1, norms[-1].nodes[-1]
    weight, bias = (None, None) if is_shared else (norms[0].weight, norms[0].bias)
    between = _span(read, result.next)
    if any(_has_effects(node) and (not is_shared or u in node.all_input_nodes) for node in between):
        return "an op before the norm works in place or changes a mode"
    if not _hoist([weight, bias], read):
        return "the norm's weights are computed after the read"
    dtype = value_of(u if is_shared else result).dtype
    given |= dict(norm_kind=norms[0].kind, norm_eps=norms[0].eps, norm_weight=weight, norm_bias=bias, dtype=dtype)
    read.args, read.kwargs = tuple(given.values()), {}
    u.meta = u.meta if is_shared else result.meta
    for norm in norms:
        norm.nodes[-1].replace_all_uses_with(_affine(u, norm) if is_shared else u)
        for node in reversed(norm.nodes):
            read.graph.erase_node(node)
    return ""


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


def _factor(node: Any) -> float | None:
    """The number by which the node multiplies the tensor among its arguments."""
    if not isinstance(node, Node) or len(node.args) != 2 or node.kwargs or _has_effects(node):
        return None
    name, numbers = op_name(node.target), [arg for arg in node.args if isinstance(arg, int | float)]
    if len(numbers) == 1 and name == "mul":
        return numbers[0]
    return 1 / numbers[0] if numbers == [node.args[1]] and numbers[0] and name in ("div", "truediv") else None


def fuse_boundary(read: Node) -> str:
    """Returns why not, or an empty string. A constant factor on the trunk moves into the write's coefficients."""
    aliases: list[Any] = [read.args[0]]
    scale: float = 1
    while _is_idle(aliases[-1]) or (_factor(aliases[-1]) is not None and not decode(str(read.args[4])).tail):
        scale *= 1 if (factor := _factor(aliases[-1])) is None else factor
        aliases.append(next(arg for arg in aliases[-1].args if isinstance(arg, Node)))
    write = aliases.pop()
    if write.target is not WRITE:
        is_first = write.op == "placeholder" or not any(
            node.target in (WRITE, BOUNDARY) for node in read.graph.nodes if node < read
        )
        return (
            "it is the first site of its graph"
            if is_first
            else f"`{op_name(write.target)}` makes the streams that it reads"
        )
    if write.args[3] is None or write.args[5] != read.args[4]:
        return "the site before it has other options, or changes its skip"
    if scale != 1 and any(len(node.users) > 1 for node in (*aliases[1:], write)):
        return "the trunk is used both before and after it is scaled"
    if any(map(_has_effects, _span(write, read))):
        return "an op between the two sites works in place or changes a mode"
    if not _hoist(read.args[1:], write):
        return "its parameters are computed after the write"
    graph, (x, y, h, g_link, y_link) = read.graph, write.args[:5]
    with graph.inserting_before(write):
        if scale != 1:  # the link has no values: its product only scales the gradient on the way back
            h, g_link = (graph.call_function(operator.mul, (node, scale)) for node in (h, g_link))
        own = [*_arguments(read).values()][1:]
        boundary = graph.call_function(
            BOUNDARY, (x, y, h, g_link, y_link, *own, scale == 1 and _has_private_links(write))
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
    return ""


def fuse(module: fx.GraphModule, inputs: Sequence[Any] = ()) -> Fused:
    """Rewrites the graph, and those inside it, in place. Given the graph's `inputs`, it leaves notes for the report."""
    given = dict(zip((id(value_of(node)) for node in module.graph.find_nodes(op="placeholder")), inputs, strict=False))
    outcomes = []
    for part in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        for read in part.graph.find_nodes(op="call_function", target=READ):
            bias, norm = read.args[2], fuse_norm(read)
            outcomes.append(Fusion(fuse_boundary(read), norm))
            while id(value_of(bias)) not in given and bias.all_input_nodes:  # such as a DTensor's local part
                bias = bias.all_input_nodes[0]
            if isinstance(parameter := given.get(id(value_of(bias))), Tensor):
                by_bias[parameter] = outcomes[-1]
        part.recompile()
    return Fused(sum(not each.boundary for each in outcomes), sum(not each.norm for each in outcomes))
