"""The edits between and after a stack's sites: ops on each stream, side consumers, and the collapse."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from torch.fx import Node

from mhc_compile.kernels.spec import Spec
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.frames import Call, Step
from mhc_compile.passes.capture.recorder import Capture, step_of
from mhc_compile.passes.source import each
from mhc_compile.passes.source.context import Context, Method, common_call, refusal, step_in
from mhc_compile.passes.source.sites import Placement
from mhc_compile.passes.source.syntax import Edit, Order, names


class TrunkEditor:
    def __init__(self, context: Context, capture: Capture, placements: list[Placement]) -> None:
        self.context, self.capture, self.placements = context, capture, placements
        self.sites = [placement.site for placement in placements]
        self.wide = {node for site in self.sites for node in (site.out, *site.trunk)}
        self.opened = {placement.site.x: placement for placement in placements}
        ends = [step_of(site.out) for site in self.sites] + [placement.uses[0] for placement in placements]
        self.aware = {call for step in ends for call in step.call.ancestry()}
        """The calls that see the streams."""
        self.loop = self._loop_call([*ends, step_of(self.sites[-1].end)])
        self.name, self.width = "", self.sites[0].width
        self.users: set[nn.Module] = set()
        """The modules whose edited code refers to the stack's `Streams`."""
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
        self.users.add(method.module)
        return f"{method.self_name}.{self.name}"

    def _through_streams(self, method: Method, node: ast.AST, member: str = "") -> Edit:
        """Where stacks share the code, the narrowest goes inside, so that none collapses another's result."""
        return method.file.wrap(node, f"{self.streams(method)}{member}(", ")", Order.SIDE_CONSUMER, self.width)

    def editable(self, step: Step) -> tuple[Step, Method] | None:
        """The innermost step around this one whose code sees the streams, if that can be edited."""
        seeing = next((outer for outer in step.ancestry() if outer.call in self.aware), None)
        method = seeing and self.context.method(seeing.call)
        return (seeing, method) if seeing and method else None

    def edit(self, name: str, spec: Spec, widths: set[int]) -> None:
        """`widths` are those of all the stacks that the same method runs."""
        self.name, passes_by = name, spec.row(self.width) > spec.definition.trunk_streams(spec) * self.width
        for site in self.sites:
            for step, ops in self._expressions(site.trunk):
                if how := each.mode(ops, self.wide, site.width, edit_everything=passes_by):
                    method = self.context.method(step.call)
                    if method is None:
                        raise refusal(step, "This op on the residual trunk is not in a method that can be edited.")
                    self.context.add(
                        method, each.edit(self.context, method, step, ops, self.wide, self.streams(method), how)
                    )
        collapsed_at = self._collapse_at_end()
        for value in (*self.wide, self.sites[0].x):
            self._side_consumers(value, collapsed_at if value is self.sites[-1].end else None)
        self._stashes(ambiguous=spec.streams > 1 and spec.row(self.sites[0].width) in widths)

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
        uses = [(step_of(u), value in facts(u).inputs) for u in value.users if u not in self.wide and u not in on_trunk]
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
                    if not after_read and not _asks_leading_size(method, holder):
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
                    edit = method.file.insert_after(
                        statement, f"{name} = {self.streams(method)}({name})", Order.COLLAPSE_AFTER, -self.width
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
        return facts(made_by.made[-1]).index + 1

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


def _asks_leading_size(method: Method, holder: ast.expr) -> bool:
    """Whether the expression goes on as `.shape[0]`, `.size()[:2]` or the like."""
    node = method.file.parents[holder]
    if not (isinstance(node, ast.Attribute) and node.attr in ("shape", "size")):
        return False
    node = method.file.parents[node]
    node = method.file.parents[node] if isinstance(node, ast.Call) else node
    return isinstance(node, ast.Subscript) and ast.unparse(node.slice) in ("0", ":-1", "-2", ":1")
