"""Applies a plan to a graph. It serves traced models, and checks the source rewrite."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from mhc_compile.passes.capture.facts import CASTS, DROPOUTS, facts
from mhc_compile.passes.detect.candidates import Site, Stack


class _StackRewriter:
    def __init__(self, graph: fx.Graph, streams: str, count: int) -> None:
        self.graph, self.streams, self.count = graph, streams, count
        self.retired: list[Node] = []

    def method(self, name: str, *args: Any, **kwargs: Any) -> Node:
        return self.graph.call_method(name, args, kwargs)

    def copy(self, node: Node, inputs: Mapping[Node, Node]) -> Node:
        return self.graph.node_copy(node, lambda arg: inputs.get(arg, arg))

    def helper(self, name: str, *args: Any) -> Node:
        return self.method(name, self.graph.get_attr(self.streams), *args)

    def open_and_close(self, site: Site, x: Node, connection: str) -> Node:
        """Replaces the site's add. Returns the streams after it."""
        with self.graph.inserting_before(min(site.inputs[0], site.path[0])):
            opened = self.graph.call_module(connection, (x, site.terms))
            u, skip = (self.graph.call_function(operator.getitem, (opened, i)) for i in range(2))
        for user in site.inputs:
            user.replace_input_with(site.x, u)
        for before, node in zip([site.x, *site.path], site.path, strict=False):
            with self.graph.inserting_before(node):
                skip = self.on_skip(node, before, skip)
                for user in list(node.users) if node is not site.out else ():
                    if user not in site.path:  # it wants only the shape or the dtype
                        user.replace_input_with(node, self.method("to", u, facts(node).dtype))
        self.retired += site.path
        return skip

    def on_skip(self, node: Node, before: Node, skip: Node) -> Node:
        name, others = facts(node).name, [arg for arg in node.args if arg is not before]
        if name in CASTS:
            return skip if facts(node).dtype == facts(before).dtype else self.method("to", skip, facts(node).dtype)
        if name == "add" and node.args[0] is not before:
            return self.method("add", self.method("mul", skip, node.kwargs.get("alpha", 1)), *others)
        return self.method("div" if name == "truediv" else name, skip, *others, **node.kwargs)

    def each_stream(self, site: Site, x: Node) -> dict[Node, Node]:
        """Repeats the trunk ops for each stream. Returns the streams of every value that has other users."""
        wide = {site.out: x}
        if not site.trunk:
            return wide
        with self.graph.inserting_before(site.trunk[0]):
            parts = self.helper("split", self.helper("for_model", x))
            views = [self.graph.call_function(operator.getitem, (parts, i)) for i in range(self.count)]
            copies = [{site.out: self.method("clone", view, memory_format=torch.contiguous_format)} for view in views]
        inner = set(site.trunk)
        for node in site.trunk:
            with self.graph.inserting_before(node):
                if facts(node).name in DROPOUTS and facts(node).name != "native_dropout":
                    ones = self.graph.call_function(torch.ones_like, (copies[0][facts(node).inputs[0]],))
                    mask = self.copy(node, {facts(node).inputs[0]: ones})
                    for copy in copies:
                        copy[node] = self.graph.call_function(operator.mul, (copy[facts(node).inputs[0]], mask))
                else:
                    for copy in copies:
                        copy[node] = self.copy(node, copy)
                if set(node.users) - inner:
                    is_tuple = any("mhc" in user.meta and facts(user).name == "item_of" for user in node.users)
                    is_streams = (facts(node).shape or ())[-1:] == (site.width,) and not is_tuple
                    wide[node] = (
                        self.helper("join", [copy[node] for copy in copies], x) if is_streams else copies[0][node]
                    )
        self.retired += site.trunk
        return wide

    def collapse_for_others(self, wide: Mapping[Node, Node]) -> None:
        retired = set(self.retired)
        for old, streams in wide.items():
            users = sorted(set(old.users) - retired)
            reading = [user for user in users if "mhc" not in user.meta or old in facts(user).inputs]
            for group, name in (reading, "__call__"), ([user for user in users if user not in reading], "narrow"):
                if group:
                    with self.graph.inserting_before(group[0]):
                        new = (
                            self.graph.call_module(self.streams, (streams,))
                            if name == "__call__"
                            else self.helper(name, streams)
                        )
                    for user in group:
                        user.replace_input_with(old, new)


def rewrite_stack(
    graph: fx.Graph, stack: Stack, connections: Mapping[Site, str], streams: str, count: int
) -> list[Node]:
    """`connections` and `streams` are the paths of modules that the graph's owner has.

    Returns the nodes that were replaced, to be erased once every stack is done.
    """
    rewriter, wide, x = _StackRewriter(graph, streams, count), dict[Node, Node](), stack[0].x
    for site in stack:
        wide |= rewriter.each_stream(site, rewriter.open_and_close(site, x, connections[site]))
        x = wide[site.end]
    rewriter.collapse_for_others(wide)
    return rewriter.retired


def rewrite_graph(
    graph: fx.Graph, stacks: list[Stack], connections: Mapping[Site, str], streams: list[str], count: int
) -> None:
    # Later stacks go first: one may start from a value that an earlier stack is about to replace.
    pairs = reversed(list(zip(stacks, streams, strict=True)))
    retired = [node for stack, path in pairs for node in rewrite_stack(graph, stack, connections, path, count)]
    for node in sorted(retired, reverse=True):
        graph.erase_node(node)
