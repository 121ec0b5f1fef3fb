"""Writes a conversion into the text of the user's own file."""

import ast
import re
import sys
from collections import defaultdict
from itertools import pairwise
from typing import Any

from torch import nn
from torch.fx import Node

from mhc_compile.passes.capture.facts import CASTS, PERMUTES, facts, readers
from mhc_compile.passes.detect.candidates import Site, in_order, reach
from mhc_compile.passes.source.rewrite import SourcePlan
from mhc_compile.passes.source.syntax import Edit, File, Order, names
from mhc_compile.runtime.classes import own_class
from mhc_compile.runtime.errors import UnsupportedModel
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import STREAMS
from mhc_compile.runtime.starting import enclosing


class NotInThisFile(Exception):
    """The edits cannot be written out for every way to construct the classes."""


class Emitter:
    def __init__(self, file: File, module_name: str, options: Options) -> None:
        self.file, self.module_name, self.options = file, module_name, options
        taken = {
            getattr(node, "id", None) or getattr(node, "name", None) or getattr(node, "arg", None)
            for node in ast.walk(file.tree)
        }
        self.package = "mhc_compile" if "mhc" in taken else "mhc"
        self.imports_torch = False
        self.settings = "MHC_OPTIONS_" if "MHC_OPTIONS" in taken else "MHC_OPTIONS"

    def class_tree(self, cls: type) -> ast.ClassDef | None:
        found = [
            node for node in ast.walk(self.file.tree) if isinstance(node, ast.ClassDef) and node.name == cls.__name__
        ]
        return found[-1] if found and cls.__module__ == self.module_name else None

    def at_end_of_init(self, cls: type, lines: list[str]) -> Edit:
        """`lines` call the module `self`."""
        tree = self.class_tree(cls)
        if tree is None or (indent := self.file.indent(tree.body[-1])) is None:
            raise NotInThisFile(f"{cls.__name__} is defined in another file")
        init = next((node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"), None)
        if init is None:
            inner = "\n" + indent + indent.removeprefix(self.file.indent(tree) or "")
            body = inner.join(["def __init__(self, *args, **kwargs):", "super().__init__(*args, **kwargs)", *lines])
            edit = self.file.insert_after(tree.body[-1], body)
            return edit._replace(parts=("\n", *edit.parts))
        returns = [node for node in ast.walk(init) if isinstance(node, ast.Return)]
        lines = [re.sub(r"\bself\b", init.args.args[0].arg, line) for line in lines]
        if any(self._function_of(node) is init for node in returns):
            raise NotInThisFile(f"{cls.__name__}.__init__ returns early")
        indent = self.file.indent(init.body[-1])
        return self.file.insert_after(init.body[-1], ("; " if indent is None else "\n" + indent).join(lines))

    def _function_of(self, node: ast.AST) -> ast.AST:
        return next(outer for outer in self.file.ancestry(node) if isinstance(outer, ast.FunctionDef))

    def in_the_classes(self, model: nn.Module, source: SourcePlan, trunk_ops: bool) -> str:
        """The file with its methods edited, and the connections added in each `__init__`."""
        if self.options.layers is not None:
            raise NotInThisFile("only some layers are converted")
        if outside := [
            method for method in [*source.edits, *source.guards.edits] if method.file.name != self.file.name
        ]:
            raise NotInThisFile(f"{outside[0].owner.__name__} is defined in another file")
        paths = {module: path for path, module in model.named_modules()}
        by_attribute: dict[tuple[type, str], list[Site]] = defaultdict(list)
        for site, slot in source.slots.items():
            by_attribute[own_class(slot.module), slot.name].append(site)
        lines: dict[type, dict[str, None]] = defaultdict(dict)
        for (cls, name), sites in by_attribute.items():
            width = _width(sites, [paths[source.slots[site].module] for site in sites])
            value = f"Connection({width}, **{self.settings})"
            if source.slots[sites[0]].layer is not None:
                value = f'Connections.over({_loop_layers(source, sites[0])}, {width}, "{name}", **{self.settings})'
            if condition := _condition(source, sites, [m for m in paths if own_class(m) is cls]):
                value += f" if {condition} else None"
            lines[cls][f"self.{name} = {self.package}.{value}"] = None
        for home in source.homes:
            in_a_block = any(
                site.block == paths[home.module] or paths[home.module].startswith(site.block + ".")
                for site in source.slots
            )
            if home.exit or home.name != STREAMS or in_a_block or isinstance(home.module, nn.Sequential):
                raise NotInThisFile("the stack does not end in a method of its own")
            lines[own_class(home.module)][f"{self.package}.start_stack(self{', trunk_ops=True' * trunk_ops})"] = None
        for path in {path for home in source.homes for path in enclosing(paths[home.module])}:
            cls = own_class(model.get_submodule(path))
            if (
                self.class_tree(cls)
                and "__init__" in vars(cls)
                and not any("start_stack" in line for line in lines[cls])
            ):
                lines[cls][f"{self.package}.start_routing(self)"] = None
        edits = [*(edit for found in source.edits.values() for edit in found), *_common_guards(source)]
        return self._render([*edits, *(self.at_end_of_init(cls, list(found)) for cls, found in lines.items() if found)])

    def at_construction(self, model: nn.Module, name: str | None, inputs: str | None) -> str:
        """The file with a call to `transform` where the model is built. `name` is its variable or factory."""
        imported = {
            a.asname or a.name.split(".")[0] for n in self.file.tree.body if isinstance(n, ast.Import) for a in n.names
        }
        self.imports_torch = "torch" in names(ast.parse(inputs or "")) - imported
        example = f", {self.package}.InputsLike(({inputs}))" if inputs else ""
        start, end = f"{self.package}.transform(", f"{example}, **{self.settings})"
        if self.class_tree(own_class(model)):
            try:
                return self._render([self.at_end_of_init(own_class(model), [f"{start}self{end}"])])
            except NotInThisFile:
                pass
        values: list[Any] = []
        for node in self.file.tree.body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                values = [
                    r.value
                    for r in ast.walk(node)
                    if isinstance(r, ast.Return) and r.value and self._function_of(r) is node
                ]
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value and name in names(node, ast.Store):
                values = [node.value]
        if not values:
            raise UnsupportedModel(
                f"{type(model).__name__} is not defined in this file, so there is nothing here to rewrite.",
                "Add a function that builds and returns the model, or call mhc_compile.transform on it.",
                self.file.name,
                1,
            )
        return self._render([self.file.wrap(value, start, end) for value in values])

    def _render(self, edits: list[Edit]) -> str:
        return self.file.render((0, len(self.file.data)), [*edits, *self._preamble()])

    def _preamble(self) -> list[Edit]:
        """The import, where an import sorter wants it, and the options after the imports."""
        body = self.file.tree.body
        first_use = next(
            (i for i, node in enumerate(body) if isinstance(node, ast.ClassDef | ast.FunctionDef)), len(body)
        )
        imports = [node for node in body[:first_use] if isinstance(node, ast.Import | ast.ImportFrom)]
        statement = (
            "import mhc_compile" + (" as mhc" if self.package == "mhc" else "") + "\nimport torch" * self.imports_torch
        )
        values = {"streams": self.options.streams} | self.options.changed()
        settings = f"{self.settings} = {values!r}".replace("'", '"')
        if not imports:
            start = 0 if ast.get_docstring(self.file.tree) is None else self.file.line_starts[body[0].end_lineno or 0]
            return [Edit((start, start), (f"{statement}\n\n{settings}\n",))]

        def comes_later(node: ast.Import | ast.ImportFrom) -> bool:
            top = (node.names[0].name if isinstance(node, ast.Import) else node.module or "").split(".")[0]
            return top not in sys.stdlib_module_names and (
                isinstance(node, ast.ImportFrom) or top.lower() > "mhc_compile"
            )

        later = next(filter(comes_later, imports), None)
        place = (
            self.file.insert_before(later, statement)
            if later
            else self.file.insert_after(imports[-1], statement, Order.IMPORT)
        )
        after = self.file.insert_after(imports[-1], "\n" + settings)
        return [
            place,
            after._replace(parts=("\n\n" + settings,))
            if str(after.parts[0]).startswith("\n")
            else self.file.insert_after(imports[-1], settings),
        ]


def _common_guards(source: SourcePlan) -> set[Edit]:
    """A class has one text, in which a line that some instance ran with the streams has its own edit and no guard."""
    by_code = defaultdict(list)
    for method in {*source.context.seen, *source.guards.edits}:
        by_code[method.code].append(source.guards.edits.get(method, set()))
    return {edit for found in by_code.values() for edit in set.intersection(*found)}


def _condition(source: SourcePlan, sites: list[Site], instances: list[nn.Module]) -> str:
    """For a site that only some instances have: the tests around it that ask about the module alone."""
    placement = source.placements[sites[0]]
    file, tests = placement.method.file, []
    for inner, outer in pairwise(file.ancestry(placement.statement)):
        if isinstance(outer, ast.If) and inner is not outer.test:
            is_all = inner in outer.body and isinstance(outer.test, ast.BoolOp) and isinstance(outer.test.op, ast.And)
            for test in outer.test.values if is_all else [outer.test]:  # type: ignore[attr-defined]
                if names(test) <= {"self", "hasattr", "getattr", "isinstance"} and "training" not in file.text(test):
                    text = f"({file.text(test)})" if isinstance(test, ast.BoolOp | ast.IfExp) else file.text(test)
                    tests.append(text if inner in outer.body else f"not ({text})")
    is_optional = len({source.slots[site].module for site in sites}) < len(instances)
    return " and ".join(test for test in reversed(tests) if is_optional or "None" in test or "hasattr" in test)


def _before_casts(node: Node) -> Node:
    return _before_casts(facts(node).inputs[0]) if facts(node).name in CASTS and facts(node).weight else node


def _width_sources(site: Site) -> list[tuple[str, int]]:
    """The parameters at the start of the branch whose size along some axis is the width of the trunk."""

    def onward(node: Any) -> list[Any]:
        keeps_axis = facts(node).name not in PERMUTES and (facts(node).shape or ())[-1:] == (site.width,)
        return readers(node) if keeps_axis and not facts(node).matmul else []

    found = []
    for node in in_order(reach(site.inputs, onward, site.branch.__contains__)):
        for source in map(_before_casts, facts(node).inputs):
            shape, weight = facts(source).shape or (), facts(source).weight
            axis = -1 if facts(node).name == "linear" or not facts(node).matmul else 0
            is_bias = facts(node).matmul and len(shape) == 1
            if weight and source.op == "placeholder" and shape and shape[axis] == site.width and not is_bias:
                found.append((weight, axis))
        if facts(node).name == "multi_head_attention_forward":
            found += [
                (facts(s).weight or "", -1)
                for s in facts(node).inputs
                if len(facts(s).shape or ()) == 2 and facts(s).weight
            ][-1:]
    return found


def _width(sites: list[Site], owners: list[str]) -> str:
    """An expression for the width that holds at any size, because it asks one of the module's own parameters."""
    choices: dict[str, list[tuple[str, int]]] = {}
    for site, owner in zip(sites, owners, strict=True):
        prefix = f"{owner}." if owner else ""
        choices.setdefault(
            owner, [(path.removeprefix(prefix), axis) for path, axis in _width_sources(site) if path.startswith(prefix)]
        )
    for path, axis in choices[owners[0]]:
        if all((path, axis) in options for options in choices.values()):
            steps = (
                f"[{part}]" if part.isdigit() else f".{part}" if part.isidentifier() else f"[{part!r}]"
                for part in path.split(".")
            )
            return f"self{''.join(steps)}.shape[{axis}]"
    raise NotInThisFile("no parameter of the block gives its width")


def _loop_layers(source: SourcePlan, site: Site) -> str:
    """The values that tell an inline site's layers apart, as the loop around it would list them."""
    placement, layer = source.placements[site], source.slots[site].layer
    key = next(name for name, value in placement.loop_keys().items() if value is layer)
    known_in_init = {"self", "enumerate", "zip", "range", "len"}
    for loop in placement.method.file.ancestry(placement.statement):
        if isinstance(loop, ast.For) and key in names(loop.target, ast.Store) and names(loop.iter) <= known_in_init:
            target, iterable = map(placement.method.file.text, (loop.target, loop.iter))
            return iterable if target == key else f"[{key} for {target} in {iterable}]"
    raise NotInThisFile("the loop over the layers depends on the arguments of forward")
