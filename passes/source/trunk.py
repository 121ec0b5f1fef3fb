"""The edits between and after a stack's sites: ops on each stream, side consumers, and the collapse."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.fx import Node

from mhc_compile.kernels.spec import Spec
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.frames import Call, Step
from mhc_compile.passes.capture.recorder import Capture, step_of
from mhc_compile.passes.source import each
from mhc_compile.passes.source.context import Context, Method, common_call, refusal, step_in
from mhc_compile.passes.source.seen import Variables, add_holders, split_key, steps_of
from mhc_compile.passes.source.sites import Placement
from mhc_compile.passes.source.syntax import Edit, Order, asks_leading_size, names, parameters_of


class TrunkEditor:
    def __init__(self, context: Context, capture: Capture, placements: list[Placement]) -> None:
        self.context, self.capture, self.placements = context, capture, placements
        self.sites = [placement.site for placement in placements]
        self.wide = {node for site in self.sites for node in (site.out, *site.trunk)}
        self.opened = {placement.site.x: placement for placement in placements}
        ends = [step_of(site.out) for site in self.sites] + [placement.uses[0] for placement in placements]
        self.aware = {call for step in ends for call in step.call.ancestry()}
        """The calls that see the streams."""
        self.codes = {call.code for call in self.aware}
        self.loop = self._loop_call([*ends, step_of(self.sites[-1].end)])
        self.width = self.sites[0].width
        self.exit_items: list[int] = []
        self.blocks: set[Any] = set()
        """The modules that take or give the streams."""
        self.exit: nn.Module | None = None
        """A block whose output is to be collapsed by a hook, where the loop around it goes on."""

    def _loop_call(self, steps: list[Step]) -> Call:
        """The method call that runs the stack's blocks."""
        calls = [call for call in common_call(steps).ancestry() if call.module is not None]
        methods = [call for call in calls if self.context.method(call)]
        if not methods:
            raise refusal(steps[0], "The loop over these blocks is not in a method whose source is available.")
        consumers = [step_of(user) for user in self.sites[-1].end.users if step_of(user)]
        for call in methods:
            if call.code is not nn.Sequential.forward.__code__ or any(step.within(call) for step in consumers):
                return call
        return methods[-1]

    def streams(self, method: Method) -> str:
        return f"{method.self_name}.{self.reference(method.module)}"

    def _through_streams(self, method: Method, node: ast.AST, member: str = "") -> Edit:
        """Where stacks share the code, the narrowest goes inside, so that none collapses another's result."""
        return method.file.wrap(node, f"{self.streams(method)}{member}(", ")", Order.SIDE_CONSUMER, self.width)

    def is_aware(self, call: Call) -> bool:
        """Also a later call from a line that has called a block, as long as the stack has not been collapsed."""
        if call in self.aware or call.caller is None:
            return call in self.aware
        lines = {(other.code, other.caller.position) for other in self.aware if other.caller}
        is_later = call.caller.time > facts(self.sites[-1].end).index and self.exit is None
        return is_later and (call.code, call.caller.position) in lines and self.is_aware(call.caller.call)

    def editable(self, step: Step) -> tuple[Step, Method] | None:
        """The innermost step around this one whose code sees the streams, if that can be edited."""
        # A last block may run the same code as the others and only read the trunk.
        seeing = next(
            (outer for outer in step.ancestry() if outer.call.code in self.codes and self.is_aware(outer.call)), None
        )
        method = seeing and self.context.method(seeing.call)
        return (seeing, method) if seeing and method else None

    def edit(self, reference: Callable[[nn.Module], str], spec: Spec, widths: set[int]) -> None:
        """`reference` names the stack's `Streams` in a module. `widths` are those of all that the same method runs."""
        self.reference, passes_by = reference, spec.row(self.width) > spec.definition.trunk_streams(spec) * self.width
        for site in self.sites:
            for step, ops in self._expressions(site.trunk):
                if how := each.mode(self.context, step, ops, self.wide, site.width, edit_everything=passes_by):
                    method = self.context.method(step.call)
                    if method is None:
                        raise refusal(step, "This op on the residual trunk is not in a method that can be edited.")
                    self.context.add(
                        method, each.edit(self.context, method, step, ops, self.wide, self.streams(method), how)
                    )
        collapsed_at = self._collapse_at_end()
        for value in (*self.wide, self.sites[0].x):
            self._side_consumers(value, collapsed_at if value is self.sites[-1].end else None)
        self._note_what_ran(spec.row(self.width) if spec.streams > 1 else self.width)
        self._stashes(ambiguous=spec.streams > 1 and spec.row(self.sites[0].width) in widths)

    def _note_what_ran(self, row: int) -> None:
        """Tells the guards which uses of the streams the edits above have dealt with."""
        trunk, taken = self.wide | {self.sites[0].x}, defaultdict(set)
        for value in self.wide:
            users = [step_of(user) for user in value.users if step_of(user)]
            for step in (outer for inner in (*users, *self.capture.peeks.get(value, ())) for outer in inner.ancestry()):
                taken[step].add(value)
        for step in (outer for user in self.sites[0].path for outer in step_of(user).ancestry()):
            taken[step].add(self.sites[0].x)
        calls = {call for call in self.aware if self.loop in call.ancestry()}
        readers = (call for step in taken for call in step.call.ancestry() if call.code in self.codes)
        calls |= {call for call in readers if call not in self.aware and self.is_aware(call)}
        callers = {call.caller for call in calls if call is not self.loop}
        self.passers = {(call.module, call.code.co_name) for call in calls - {self.loop} if call.module is not None}
        self.blocks = {call.module for call in calls if call.module not in (None, self.loop.module)}
        for call in calls:
            if (method := self.context.method(call)) is None:
                if call.steps:
                    self.context.check_current(call.steps[0])
                continue
            seen, steps = self.context.seen[method], steps_of(call)
            seen.streams[self.streams(method)] = self.width, row
            seen.hands_on |= call is not self.loop and call.code is method.code
            function = self.context.tree(call.code)
            if call is not self.loop and function and steps:
                entry: Variables = {}
                add_holders(entry, steps[0], trunk)
                parameters = parameters_of(function[1])
                seen.entry[function[1]] |= {name: paths for name, paths in entry.items() if name in parameters}
            for step, following in zip(steps, [*steps[1:], None], strict=True):
                node = method.file.node_at(method.tree, step.position)
                statement = method.file.statements(node, method.tree)[-1:]
                others = {key: x for key, x in step.held.items() if isinstance(x, Node) and x not in self.wide}
                for key in (key for key, x in others.items() if (facts(x).shape or ())[-1:] == (row,) and statement):
                    seen.lookalikes[statement[0]].add(key)
                if step is call.last:
                    break
                seen.ran.add(node)
                if step in callers:
                    seen.descends.add(node)
                if step in taken:
                    seen.takes[node] |= {
                        key for key, x in step.held.items() if isinstance(x, Node) and x in taken[step]
                    }
                is_last = bool(step.made) and step.made[-1] in self.wide
                if is_last or (step in callers and not self.wide.isdisjoint(step.made)):
                    seen.gives.add(node)
                if (
                    following
                    and statement
                    and isinstance(statement[0], ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)
                ):
                    held: Variables = {}
                    add_holders(held, following, self.wide)
                    for name in (
                        held.keys() & (names(statement[0], ast.Store) or names(statement[0]))
                        if node in seen.gives
                        else ()
                    ):
                        seen.after[statement[0]].setdefault(name, set()).update(held[name])

    def _expressions(self, ops: list[Node]) -> Iterator[tuple[Step, list[Node]]]:
        """Groups trunk ops by the outermost expression that they are part of."""
        by_step: dict[Step, list[Node]] = defaultdict(list)
        for node in ops:
            by_step[next(s for s in step_of(node).ancestry() if s.call in self.aware)].append(node)
        for step in reversed(list(by_step)):
            if step in by_step:
                inner = self.context.inner_steps(step).values() if self.context.tree(step.call.code) else ()
                yield step, [node for part in (*inner, step) for node in by_step.pop(part, ())]

    def _side_consumers(self, value: Node, collapsed_at: float | None) -> None:
        placement = self.opened.get(value)
        on_trunk = {*placement.site.inputs, placement.site.path[0]} if placement else set()
        others = [u for u in value.users if u not in self.wide and u not in on_trunk and facts(u).name != "after"]
        uses = [(step_of(u), value in facts(u).inputs) for u in others]
        uses += [(step, False) for step in self.capture.peeks.get(value, ())]
        reading = {found[0] for step, reads in uses if step and reads and (found := self.editable(step))}
        for found in dict.fromkeys(self.editable(step) for step, _ in uses if step):
            if not found or not found[0].within(self.loop) or (collapsed_at and found[0].time >= collapsed_at):
                continue
            step, method = found
            if step not in reading and self._leads_on(step, value):
                continue
            after_read = placement is not None and self._after_read(placement, step)
            for holder in self.context.holders(step, value):
                if value not in self.wide and not (after_read and ast.unparse(holder) in self._rebound(value, step)):
                    continue  # the stack's input has the plain width
                if step not in reading:
                    if not after_read and not asks_leading_size(method.file, holder):
                        self.context.add(method, self._through_streams(method, holder, ".narrow"))
                elif after_read and placement and ast.unparse(holder) in self._rebound(value, step):
                    text = f"{self.streams(method)}({placement.skip_name}.source)"
                    self.context.add(method, Edit(method.file.span(holder), (text,), Order.SIDE_CONSUMER, self.width))
                else:
                    self.context.add(method, self._through_streams(method, holder))

    def _rebound(self, value: Node, step: Step) -> list[str]:
        """The variables in which the read has replaced `value` by the branch's input."""
        placement = self.opened[value]
        return placement.rebound if step.call is placement.call else []

    def _leads_on(self, step: Step, value: Node) -> bool:
        """Whether the step also takes the value along the trunk, so that it must get the streams themselves."""
        return any(user in self.wide and step_of(user).within(step.call) is step for user in value.users)

    def _after_read(self, placement: Placement, step: Step) -> bool:
        local = step.within(placement.call)
        if local is None:
            return False
        file, first = placement.method.file, min(placement.uses[0].time, placement.skip_step.time)
        start = file.span(self.context.syntax(local))[0]
        return local.time > first or (
            start >= file.span(placement.statement)[0] and local.time >= facts(placement.site.x).index
        )

    def _collapse_at_end(self) -> float | None:
        """Returns the time from which the code holds the collapsed value."""
        end, call = self.sites[-1].end, self.loop
        method, made_by = self.context.method(call), step_in(call, step_of(end))
        assert method is not None
        chain = self.context.statements(made_by)
        taps = {
            step.position
            for value in self.wide - {end}
            for user in value.users
            if step_of(user) and (step := step_of(user).within(call)) and step.position != made_by.position
        }
        own = {step.position for p in self.placements if p.call is call for step in (*p.uses, p.skip_step)}
        later = [step for user in end.users if step_of(user) and (step := step_of(user).within(call))]
        blocking = [step for step in later if step is not made_by and step.position not in taps | own]
        blocking += [call.last] if call.last else []
        following = [step for step in (*call.steps, call.last) if step and step.time > facts(end).index]
        for statement in chain:
            if any(statement in self.context.statements(step) for step in blocking):
                continue
            after = next(step for step in following if statement not in self.context.statements(step))
            held = following[0].held if any(step.position in own for step in later) else after.held
            roots = {key.split("[")[0].split(".")[0] for key, value in held.items() if value is end}
            if holding := sorted(roots & names(statement, ast.Store)):
                for name in [name for name in holding if name in after.held] or holding:
                    self.context.seen[method].collapsed[statement].add(name)
                    keys = {
                        split_key(key)[1] for key, value in held.items() if value is end and split_key(key)[0] == name
                    }
                    at = (
                        "" if () in keys else f", at=[{max(keys, key=lambda key: (isinstance(key[0], str), key))[0]!r}]"
                    )
                    edit = method.file.insert_after(
                        statement, f"{name} = {self.streams(method)}({name}{at})", Order.COLLAPSE_AFTER, -self.width
                    )
                    self.context.add(method, edit)
                if statement is chain[-1] and any(isinstance(outer, ast.For | ast.While) for outer in chain):
                    raise refusal(made_by, "The stack ends in the middle of this loop.")
                return after.time
        top = self.context.syntax(made_by)
        if not any(isinstance(outer, ast.For | ast.While) for outer in chain) and isinstance(top, ast.expr):
            self.context.add(method, method.file.wrap(top, f"{self.streams(method)}(", order=Order.END_OF_STACK))
            return made_by.time + len(made_by.made)
        callees = [step.call.module for step in step_of(end).ancestry() if step.call.module not in (None, call.module)]
        if not callees:
            raise refusal(made_by, "The stack ends in the middle of this loop, and not at the end of a module.")
        depth = len(call.scope)
        self.exit = next(s.call.module for s in reversed(list(step_of(end).ancestry())) if len(s.call.scope) > depth)
        self.exit_items = self._returned_at(
            next(s.call for s in step_of(end).ancestry() if s.call.caller is made_by), end
        )
        return facts(made_by.made[-1]).index + 1

    def _returned_at(self, call: Call, value: Node) -> list[int]:
        """Where `value` lies in a tuple that the call returned, which may also hold another stack's streams."""
        returned = call.last and self.context.tree(call.code) and self.context.statements(call.last)[-1:]
        match returned:
            case [ast.Return(value=ast.Tuple(elts=parts))] if call.last:
                return [i for i, part in enumerate(parts) if self.context.holders(call.last, value, part)]
        return []

    def _stashes(self, ambiguous: bool) -> None:
        """Collapses the trunk where the loop puts it aside, as hidden states, also under flags that were off.

        `ambiguous` says that the streams are as wide as another stack's plain trunk.
        """
        method = self.context.method(self.loop)
        assert method is not None
        steps = [*self.loop.steps, *([self.loop.last] if self.loop.last else [])]
        variables = {
            key for step in steps for key, value in step.held.items() if isinstance(value, Node) and value in self.wide
        }
        last = step_in(self.loop, step_of(self.sites[-1].end))
        outermost, *_, block_call = self.context.statements(last) * 2
        for node in ast.walk(method.tree):
            match node:
                case ast.Call(func=ast.Attribute(attr="append"), args=[kept]):
                    pass
                case ast.BinOp(op=ast.Add(), right=ast.Tuple(elts=[kept]) | ast.List(elts=[kept])):
                    pass
                case ast.AugAssign(op=ast.Add(), value=ast.Tuple(elts=[kept]) | ast.List(elts=[kept])):
                    pass
                case ast.Assign(targets=[ast.Subscript() | ast.Attribute() as target], value=kept) if (
                    ast.unparse(target) not in variables
                ):
                    pass
                case ast.Return(value=ast.Name() as kept) if self.exit is None and _is_early(method, node):
                    pass
                case _:
                    continue
            while ast.unparse(kept) not in variables and (inner := _viewed(kept)):
                kept = inner
            if ast.unparse(kept) in variables and (self.exit or kept.lineno <= (outermost.end_lineno or 0)):
                if ambiguous and outermost.lineno <= kept.lineno < block_call.lineno:
                    cause = "This loop keeps the trunk of stages whose plain width is that of another stage's streams."
                    raise refusal(last, cause, "Choose another number of streams.")
                self.context.add(method, self._through_streams(method, kept))


def _viewed(node: ast.AST) -> ast.expr | None:
    """The `x` of `x[...]` or of `x.method(...)`, if the result can hold its values."""
    match node:
        case ast.Subscript(value=inner):
            return inner
        case ast.Call(func=ast.Attribute(value=inner, attr=name)) if name not in ("size", "dim", "numel"):
            return inner
    return None


def _is_early(method: Method, statement: ast.AST) -> bool:
    """Whether a `return` leaves a loop of the method itself."""
    around = list(method.file.ancestry(statement))
    function = next(node for node in around if isinstance(node, ast.FunctionDef))
    return function is method.tree and any(isinstance(node, ast.For) for node in around[: around.index(function)])
