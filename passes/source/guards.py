"""Makes safe every use of the streams that the recorded runs did not show: other branches, modes and methods.

Each such use is left alone if it cannot care about the width, is given the collapsed streams if it only looks at the
trunk, is applied to each stream if it carries the trunk on, and raises when it is reached if none of that is exact.
"""

import ast
from typing import Any

from torch import Tensor, nn

from mhc_compile.passes.source.context import Method
from mhc_compile.passes.source.effects import SAME_ON_STREAMS, VIEWS, edited_by, has_layers, root_of
from mhc_compile.passes.source.flow import COPY, READ, STREAMS, wide
from mhc_compile.passes.source.seen import Path, Seen
from mhc_compile.passes.source.syntax import Edit, Order, Span, names
from mhc_compile.passes.source.uses import CONDITIONAL, Returns, Uses
from mhc_compile.runtime.vetting import IN_PLACE

_MEMBERS = dict.fromkeys(["shape", "size", "numel"], ".narrow") | {"register_hook": ".hooked"}
"""What stands for the streams before each such attribute. Before any other it is a collapsed copy."""


class Guard(Uses):
    """After `run`, `edits` has the guards of one method."""

    def __init__(self, method: Method, seen: Seen, existing: set[Edit], returns: Returns) -> None:
        super().__init__(method, seen, existing, returns)
        self.by_node: dict[tuple[ast.AST, Order], Edit] = {}
        self.unconverted: set[int] = set()
        """The lines of adds that look residual and did not run."""
        widths = {plain for plain, _ in seen.streams.values()}
        self.is_ambiguous = any(row in widths and row != plain for plain, row in seen.streams.values())
        self.owners = list({sizes: name for name, sizes in sorted(seen.streams.items(), key=lambda p: p[1])}.values())

    @property
    def edits(self) -> set[Edit]:
        return set(self.by_node.values())

    def _wrap(self, node: ast.expr) -> None:
        paths, parent = wide(self._held(node)), self.file.parents[node]
        if self.is_ambiguous:
            return self._refuse(node)
        keys = sorted({path[0] for path in paths if len(path) == 1}, key=repr)
        at = f", at={keys!r}" if keys and all(len(path) < 2 for path in paths) else ""
        member = _MEMBERS.get(getattr(parent, "attr", ""), "" if keys or self._is_kept(node) else ".aside")
        before = "".join(f"{owner}{member}(" for owner in reversed(self.owners))
        edit = self.file.wrap(node, before, f"{'' if member else at})" * len(self.owners), Order.UNSEEN_ASIDE)
        self.by_node[node, Order.UNSEEN_ASIDE] = edit
        is_procedure = isinstance(self.statement, ast.Expr) and self.statement.value is parent
        if member == ".aside" and is_procedure and isinstance(node, ast.Name) and "print" not in names(parent):
            code = f"{self.owners[0]}.settle({node.id})"  # later could be inside a checkpoint
            self.by_node[node, Order.UNSEEN] = self.file.insert_after(self.statement, code, Order.UNSEEN)
        return None

    def _is_kept(self, node: ast.expr) -> bool:
        """Whether it is only returned or put in a list, where nothing can edit it before the trunk goes on."""
        parent = self.file.parents[node]
        return isinstance(self.statement, ast.Return) or getattr(getattr(parent, "func", None), "attr", "") == "append"

    def _refuse(self, node: ast.AST | None = None) -> None:
        """Before the present statement: always, or if `node` is the streams."""
        statement, value = self.statement, self.file.text(node) if isinstance(node, ast.Name) else ""
        if self.file.text(statement).startswith("elif"):
            test = statement.test  # type: ignore[attr-defined]
            self.by_node[statement, Order.REFUSAL] = self.file.wrap(
                test, f"{self.owners[0]}.refuse({value}) or (", ")", Order.REFUSAL
            )
        else:
            code = "; ".join(f"{owner}.refuse({value})" for owner in self.owners)
            self.by_node[statement, Order.REFUSAL] = self.file.insert_before(statement, code, Order.REFUSAL)

    def _edits_a_copy(self, target: ast.AST | None) -> bool:
        root = target and root_of(target, VIEWS)
        return isinstance(root, ast.Name) and bool(self.state.get(root.id, set()) & {COPY, READ})

    def aside(self, node: ast.AST) -> None:
        self._aside(node, list(self._operands(ast.Expr(node) if isinstance(node, ast.expr) else node)))

    def _aside(self, node: ast.AST, operands: list[ast.expr]) -> None:
        for operand in operands:
            self._wrap(operand)
        for call in ast.walk(node):
            if isinstance(call, ast.Call) and self._gives_blocks_away(call):
                guard = f"{self.owners[0]}.without_blocks(lambda: "
                self.by_node[call, Order.REFUSAL] = self.file.wrap(call, guard, ")", Order.REFUSAL)
            if isinstance(call, ast.Call) and call not in self.seen.ran and (target := edited_by(call)):
                root = root_of(target, VIEWS)
                if self._edits_a_copy(target):
                    self._refuse()
                elif wide(self._held(root)) == {STREAMS}:
                    self._refuse(root)

    def _gives_blocks_away(self, call: ast.Call) -> bool:
        """Whether it hands blocks to code that is not followed, and that must then not call them."""
        if call in self.seen.ran or self._block_returns(call) is not None or "super" in names(call):
            return False
        if any(isinstance(part, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for part in ast.walk(call)):
            return False
        return any(
            self.returns_of(value) is not None for value in self.callees.given(call) if value is not self.method.module
        )

    def carry(self, node: ast.expr, onward: bool) -> set[Path]:
        if self.file.span(node) in self.collapses:
            self.aside(node)
            return set()
        match node:
            case ast.Name() | ast.Constant():
                return self._held(node)
            case ast.IfExp(test=test, body=one, orelse=other) if not self._is_settled(node):
                self.aside(test)
                return self.carry(one, onward) | self.carry(other, onward)
            case ast.Tuple(elts=parts) | ast.List(elts=parts) if self._may_pack(parts):
                return {(i, *p) for i, part in enumerate(parts) for p in self._packed(part, onward and i == 0)}
            case ast.Dict(keys=keys, values=parts) if all(isinstance(key, ast.Constant) for key in keys):
                pairs: list[Any] = list(zip(keys, parts, strict=True))
                return {(key.value, *p) for key, part in pairs for p in self._packed(part, onward and len(parts) == 1)}
            case ast.BinOp(op=ast.Add(), left=left, right=right) if self.seen.hands_on and (
                isinstance(left, ast.Tuple | ast.List) or self._is_container(left)
            ):
                if not self._is_container(right):
                    self.aside(right)
                return self.carry(left, onward)
            case ast.Call() if self._block_returns(node) is not None:
                self._into_block(node)
                return self._held(node)
            case ast.Call(func=function, args=parts, keywords=keywords) if self.seen.hands_on and self._builds(
                function
            ):
                fields = [*enumerate(parts), *((keyword.arg, keyword.value) for keyword in keywords)]
                found = {(key, *p) for key, part in fields for p in self._packed(part, False)}
                return found | {(0, *path[1:]) for path in found if path[0] == fields[0][0]}
            case ast.Subscript(value=inner) | ast.Attribute(value=inner) if self._is_container(inner):
                self.carry(inner, onward)
                return self._held(node)
            case ast.Attribute(value=inner, attr=name) | ast.Call(func=ast.Attribute(value=inner, attr=name)) if (
                name in SAME_ON_STREAMS and not self._has_run_with_streams(node) and node not in self.seen.ran
            ):
                for argument in (*getattr(node, "args", ()), *getattr(node, "keywords", ())):
                    self.aside(argument)
                return self.carry(inner, onward)
        return self._computed(node, onward)

    def _may_pack(self, parts: list[ast.expr]) -> bool:
        """A loop's growing tuple of hidden states is not followed. They are collapsed as they go in."""
        return self.seen.hands_on or not any(isinstance(part, ast.Starred) for part in parts)

    def _packed(self, part: ast.expr, onward: bool) -> set[Path]:
        if isinstance(part, ast.Starred):
            return set() if self._is_container(part.value) else self._computed(part.value, False) & set()
        return {path for path in wide(self.carry(part, onward)) if len(path) < 2}

    def _builds(self, function: ast.expr) -> bool:
        classes = [value for value in self.callees.values(function) if isinstance(value, type)]
        return any(not issubclass(cls, nn.Module) for cls in classes)

    def _has_blocks_ahead(self) -> bool:
        """After the last block of the method that loops over them, the stack has ended."""
        loops = [node for node in self.file.ancestry(self.statement) if isinstance(node, ast.For | ast.While)]
        start = self.file.span(loops[-1] if loops else self.statement)[0]
        calls = [node for node in ast.walk(self.method.tree) if isinstance(node, ast.Call)]
        later = [*self.seen.windows, *(call for call in calls if self._block_returns(call) is not None)]
        return any(self.file.span(node)[0] >= start for node in later)

    def _computed(self, node: ast.expr, onward: bool) -> set[Path]:
        operands = list(self._operands(node))
        onward = onward and (not operands or self.seen.hands_on or self._has_blocks_ahead())
        if (
            onward
            and operands
            and not self._has_run_with_streams(node, operands)
            and self._for_each_stream(node, operands, "each")
        ):
            return {STREAMS}
        self._aside(node, operands)
        if onward and not operands and self._loses_streams(node):
            self._refuse()
        root = root_of(node, VIEWS)
        is_view = root is not node and node not in self.seen.ran and STREAMS in self._held(root)
        return self._held(node) | (
            {COPY} if is_view or (node not in self.seen.ran and self._edits_a_copy(node)) else set()
        )

    def _loses_streams(self, node: ast.expr) -> bool:
        """Whether it makes the trunk from a branch's input, in place of the write that was to follow."""
        closes = isinstance(self.statement, ast.Return) or any(w.closer is self.statement for w in self.windows)
        is_unseen = not any(part in self.seen.ran for part in ast.walk(node)) and not isinstance(node, ast.Name)
        is_arm = isinstance(self.file.parents[node], ast.IfExp)
        if closes and is_unseen and any(READ in self.state.get(name, ()) for name in names(node)):
            if is_arm:
                self.by_node[node, Order.REFUSAL] = self.file.wrap(
                    node, f"({self.owners[0]}.refuse() or ", ")", Order.REFUSAL
                )
            return not is_arm and isinstance(self.statement, ast.Return) and self.file.parents[node] is self.statement
        return False

    def _how(self, node: ast.AST, operands: list[ast.expr], how: str) -> str:
        """Code that runs a learned layer on the trunk is a site that was not seen, and must not run n times."""
        for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
            if any(self.file.contains(call, operand) and operand is not call for operand in operands):
                reached, root = self.callees.reached(call), root_of(call.func)
                is_unknown = (
                    isinstance(call.func, ast.Name | ast.Subscript) and not reached and isinstance(root, ast.Name)
                )
                if is_unknown or any(map(has_layers, reached)):
                    return "idle"
        return "idle" if how == "each" and self._is_in_unseen_site() else how

    def _is_in_unseen_site(self) -> bool:
        block = self.file.block(self.statement)
        parts = [part for statement in block for part in ast.walk(statement)]
        if any(part in self.seen.ran for part in parts) or self.file.parents[self.statement] is self.function:
            return False
        calls = [part for part in parts if isinstance(part, ast.Call) and self._block_returns(part) is None]
        return any(isinstance(part, ast.Add) for part in parts) and any(
            has_layers(callee)
            for call in calls
            if names(call) & self.trunk_names
            for callee in self.callees.reached(call)
        )

    def _is_impure(self, call: ast.Call) -> bool:
        """Whether it might give another value, or change something, when it is repeated for each stream."""
        if (
            isinstance(call.func, ast.Attribute)
            and hasattr(Tensor, call.func.attr)
            and not self.callees.values(call.func)
        ):
            return call.func.attr.endswith("_")
        called = self.callees.values(call.func)
        packages = {(getattr(value, "__module__", None) or "").partition(".")[0] for value in called}
        is_layer = called and all(isinstance(value, nn.Module) and not list(value.buffers()) for value in called)
        return not is_layer and (
            not called or next in called or not packages <= {"torch", "math", "builtins", "random"}
        )

    def _for_each_stream(self, node: ast.AST, operands: list[ast.expr], how: str, body: Any = None) -> bool:
        """Puts `node`, or the pieces `body`, in a lambda for `Streams.unseen`. Returns False if it cannot go in one."""
        inside = list(ast.walk(node))
        if any(self._is_container(operand) and STREAMS not in self._held(operand) for operand in operands):
            if self.seen.hands_on:  # collapsing would be exact at the start, and lose the streams ever after
                self._refuse()
            return self.seen.hands_on
        hoisted = [
            part
            for part in inside
            if isinstance(part, ast.Call)
            and not any(self.file.contains(part, x) or self.file.contains(x, part) for x in operands)
            and self._is_impure(part)
        ]
        hoisted = [part for part in hoisted if not any(self.file.contains(o, part) for o in hoisted if o is not part)]
        early = [part for part in (*operands, *hoisted) if any(isinstance(x, ast.Call) for x in ast.walk(part))]
        around = [outer for part in early for outer in self.file.ancestry(part) if outer in inside]
        if (
            len(self.owners) > 1
            or "super" in names(node)
            or any(isinstance(part, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for part in inside)
            or any(isinstance(outer, CONDITIONAL) for outer in around)
        ):
            self._refuse(operands[0])
            return True
        how = self._how(node, operands, how)
        if how == "idle" and any(
            isinstance(part, ast.Add) for s in self.file.block(self.statement) for part in ast.walk(s)
        ):
            self.unconverted.add(self.statement.lineno)
        labels = {x: x.id if isinstance(x, ast.Name) else f"stream{i or ''}" for i, x in enumerate(operands)}
        given = {label: x for x, label in labels.items()}
        labels |= {part: f"operand{i or ''}" for i, part in enumerate(hoisted)}
        renamed = [Edit(self.file.span(part), (label,)) for part, label in labels.items()]
        text = (
            body(lambda part: self.file.render(self.file.span(part), renamed))
            if body
            else self.file.render(self.file.span(node), renamed)
        )
        parameters = ", ".join([*given, *(labels[part] for part in hoisted)])
        pieces: list[str | Span] = [f"{self.owners[0]}.unseen(lambda {parameters}: ({text})"]
        for x in given.values():
            pieces += [", ", x.id if isinstance(x, ast.Name) else self.file.span(x)]
        for i, part in enumerate(hoisted):
            pieces += [", " if i else ", shared=[", self.file.span(part), "]" if part is hoisted[-1] else ""]
        pieces.append(")" if how == "each" else f', how="{how}")')
        self.by_node.pop((node, Order.UNSEEN_ASIDE), None)
        self.by_node[node, Order.UNSEEN] = Edit(self.file.span(node), tuple(pieces), Order.UNSEEN)
        return True

    def change(self, statement: ast.stmt) -> None:
        target: Any = None
        match statement:
            case ast.Expr(value=ast.Call() as call) if self._block_returns(call) is not None:
                return self._into_block(call)
            case ast.Expr(value=ast.Call() as call):
                target = edited_by(call)
            case ast.AugAssign(target=target) | ast.Assign(targets=[target]):
                pass
        root: Any = target and root_of(target)
        paths = self.state.get(root.id, set()) if isinstance(root, ast.Name) else set()
        has_run = any(part in self.seen.takes or part in self.seen.gives for part in ast.walk(statement))
        if has_run or self._has_run_with_streams(statement) or STREAMS not in paths:
            if paths & {COPY, READ} and not any(part in self.seen.ran for part in ast.walk(statement)):
                self._refuse()
            return self._looks_only(statement)
        others = [x for x in self._operands(statement) if x is not root]
        others = [
            root,
            *(x for x in others if not isinstance(x, ast.Name) or x.id != root.id),
        ]
        match statement:
            case ast.Expr(value=edit):
                self._for_each_stream(edit, others, "in place")
            case ast.AugAssign(target=ast.Name(id=name), op=op, value=value) if type(op) in IN_PLACE:
                self._for_each_stream(
                    statement, others, "in place", lambda text: f"{name}.__{IN_PLACE[type(op)]}__({text(value)})"
                )
            case _ if len(others) == 1 and self._can_repeat(statement, root):
                indent, name = self.file.indent(statement) or "", f"{root.id}_stream"
                mentions = [part for part in ast.walk(statement) if isinstance(part, ast.Name) and part.id == root.id]
                body = self.file.render(self.file.span(statement), [Edit(self.file.span(x), (name,)) for x in mentions])
                deeper = indent + ("\t" if "\t" in indent else "    ")
                loop = f"for {name} in {self.owners[0]}.unseen_streams({root.id}):\n{deeper}{body}"
                self.by_node[statement, Order.UNSEEN] = Edit(self.file.span(statement), (loop,), Order.UNSEEN)
            case _:
                self._refuse(root)
        return None

    def _can_repeat(self, statement: ast.stmt, root: ast.Name) -> bool:
        calls = [part for part in ast.walk(statement) if isinstance(part, ast.Call)]
        is_pure = not any(self._is_impure(call) or any(map(has_layers, self.callees.reached(call))) for call in calls)
        return is_pure and len(self.owners) == 1 and self.file.has_own_line(statement)

    def _looks_only(self, statement: ast.stmt) -> None:
        match statement:
            case ast.AugAssign(target=ast.Name() as target, value=value) if any(wide(self.state.get(target.id, ()))):
                self.aside(value)
            case _:
                self._aside(
                    statement, list(self._operands(statement.value if isinstance(statement, ast.Expr) else statement))
                )

    def leave_window(self, statement: ast.stmt) -> None:
        if any(part in self.seen.ran for part in ast.walk(statement)):
            return
        for window in self.windows:
            held = [name for name in window.variables if self.state.get(name) == {READ}]
            loop = next((x for x in self.file.ancestry(statement) if isinstance(x, ast.For | ast.While)), None)
            stays = (
                not isinstance(statement, ast.Return)
                and loop
                and not (window.closer and self.file.contains(loop, window.closer))
            )
            is_early = (
                window.closer is not None
                and window.closer is not statement
                and not self.file.contains(window.closer, statement)
            )
            if held and is_early and not stays:
                code = "; ".join(f"{name} = {window.skip}.source" for name in held)
                self.by_node[statement, Order.ALIAS] = self.file.insert_before(statement, code, Order.ALIAS)
                self.state |= {name: {STREAMS} for name in held}
