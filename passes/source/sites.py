"""The two edits of a site: the read before its branch, and the skip in place of x at its add."""

import ast
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.frames import Call, Step
from mhc_compile.passes.capture.recorder import step_of
from mhc_compile.passes.detect.candidates import Site
from mhc_compile.passes.source.context import Context, Method, common_call, refusal, step_in
from mhc_compile.passes.source.seen import Window
from mhc_compile.passes.source.syntax import SYMBOLS, Edit, Order, names


@dataclass
class Placement:
    """Where a site's read goes."""

    site: Site
    call: Call
    method: Method
    uses: list[Step]
    """The steps that hand x to the branch."""
    skip_step: Step
    """The step that hands x to the skip path, or returns it to be added later."""
    statement: ast.stmt
    """The read goes before this."""
    variables: list[str]
    """The names that hold x there. The first one gets the read."""
    source: str
    """The expression that gives x there."""
    skip_name: str = "skip"
    reused: bool = False
    """Whether the method uses x again after the site, when later sites may have run."""
    lane: str = ""
    """If another site of the method is open at the same time, the variable that tells this one's trunk from theirs."""
    rebound: list[str] = field(default_factory=list)

    @property
    def times(self) -> tuple[float, float]:
        return min(self.uses[0].time, self.skip_step.time), facts(self.site.out).index

    def uses_x_later(self) -> bool:
        later = [user for user in self.site.x.users if self.site.out < user and step_of(user)]
        return any(step_of(user).within(self.call) and user not in self.site.inputs for user in later)

    def loop_keys(self) -> dict[str, Any]:
        """Expressions that can be evaluated at the read and may tell one layer from another, with their values."""
        step, keys = self.uses[0], {}
        block = self.method.file.block(self.statement)
        later = block[block.index(self.statement) :]
        unbound = set().union(*(names(statement, ast.Store) for statement in later))
        variables = {name: value for name, value in step.held.items() if isinstance(value, nn.Module | int)}
        for name, value in variables.items():
            if name not in unbound and any(name in names(statement) for statement in later):
                keys[name] = value
        return dict(sorted(keys.items(), key=lambda item: isinstance(item[1], int)))


def place(context: Context, site: Site) -> Placement:
    feeds = [step_of(node) for node in site.inputs if node in site.branch]
    skip = step_of(site.path[0])
    meeting = common_call([*feeds, skip])
    if site.x not in step_in(meeting, feeds[0]).held.values() and site.x in step_in(meeting, feeds[0]).made:
        # The add is deferred: x is made inside the callee that runs the branch, and returned to be added later.
        meeting = common_call([*feeds, step_of(site.x)])
    elif _is_returned(site, meeting, feeds[0], skip):
        meeting = next(s.call for s in feeds[0].ancestry() if s.call.caller and s.call.caller.call is meeting)
    context.check_current(step_in(meeting, feeds[0]))
    call, method = next(((c, m) for c in meeting.ancestry() if (m := context.method(c))), (meeting, None))
    if method is None or not context.tree(meeting.code):
        raise refusal(step_in(meeting, feeds[0]), "This residual site is not in a method whose source is available.")
    uses = list(dict.fromkeys(step_in(call, step) for step in feeds))
    skip_step = skip.within(call) or call.last
    assert skip_step is not None
    first = min(uses[0], skip_step, key=lambda step: step.time)
    statement = _read_position(context, method, site, first, [*uses, skip_step])
    variables = _variables(context, method, site, first, statement, uses)
    items = [
        ast.unparse(node)
        for node in context.holders(uses[0], site.x)
        if isinstance(node, ast.Subscript | ast.Attribute)
    ]
    if not (variables or items):
        raise refusal(first, "The input of this residual site is not held in a variable.", "Assign it to one first.")
    return Placement(
        site, call, method, uses, skip_step, statement, variables or ["branch_input"], (variables or items)[0]
    )


def _is_returned(site: Site, meeting: Call, feed: Step, skip: Step) -> bool:
    """Whether the caller hands x over once and gets it back under another name, for a later add."""
    before, after = step_in(meeting, feed), step_in(meeting, skip)
    holding = [{name for name, value in step.held.items() if value is site.x} for step in (before, after)]
    return feed.call is not meeting and before is not after and before.position == after.position and all(holding)


def _read_position(context: Context, method: Method, site: Site, first: Step, steps: list[Step]) -> ast.stmt:
    file, chain = method.file, context.statements(first)
    others = [context.statements(step) for step in steps]
    depth = 0
    while depth + 1 < len(chain) and all(
        len(other) > depth + 1 and file.block(other[depth + 1]) is file.block(chain[depth + 1]) for other in others
    ):
        depth += 1
    maker = step_of(site.x) and step_of(site.x).within(first.call)
    while maker and depth + 1 < len(chain) and chain[depth] in context.statements(maker):
        depth += 1
    return chain[depth]


def _is_alias(statement: ast.stmt, variables: list[str]) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name(id=new)], value=ast.Name(id=old)):
            return new in variables and old in variables
    return False


def _variables(
    context: Context, method: Method, site: Site, first: Step, statement: ast.stmt, uses: list[Step]
) -> list[str]:
    """The names that hold x just before `statement`, those that the branch uses first."""
    holding = [name for name, value in first.held.items() if value is site.x and name.isidentifier()]
    start, end = method.file.span(statement)[0], method.file.span(context.statements(first)[-1])[0]
    stores = [n for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    chain = context.statements(first)
    passed = [n for n in stores if start <= method.file.span(n)[0] < end]
    # A store in another arm of an `if` did not run.
    ran = {n.id for n in passed if any(method.file.block(s) is method.file.block(_statement(method, n)) for s in chain)}
    used = {node.id for step in uses for node in context.holders(step, site.x) if isinstance(node, ast.Name)}
    return sorted((name for name in holding if name not in ran), key=lambda name: name not in used)


def _statement(method: Method, node: ast.AST) -> ast.stmt:
    return next(item for item in method.file.ancestry(node) if isinstance(item, ast.stmt))


def _surely_holds_input(placement: Placement, name: str, before: ast.stmt) -> bool:
    """Whether the syntax alone shows that `name` holds the site's input there, whichever way the method came."""
    file, read = placement.method.file, placement.statement
    around = [
        node
        for node in file.ancestry(before)
        if isinstance(node, ast.stmt) and file.contains(placement.method.tree, node)
    ]
    earlier = [s for node in around[:-1] for s in reversed(file.block(node)[: file.block(node).index(node)])]
    wanted, other = name, placement.source  # going back: what must be equal to what
    is_before_read = before is read
    for statement in earlier:
        is_before_read = is_before_read or file.span(statement)[0] < file.span(read)[0]
        if is_before_read and wanted == other:
            return True
        stored = names(statement, ast.Store) & ({wanted, other} if is_before_read else {wanted})
        match statement:
            case ast.Assign(targets=[ast.Name(id=new)], value=ast.Name(id=old)) if stored:
                wanted, other = (old, other) if new == wanted else (wanted, old)
            case ast.Assign(targets=targets) if len(stored) == 2 and all(isinstance(t, ast.Name) for t in targets):
                return True
            case _ if stored:
                return False
    return wanted == other


def _skip_expression(context: Context, site: Site, step: Step) -> ast.expr | None:
    """The part of the step's expression that reaches the skip path and not the branch."""
    top = context.syntax(step)
    found = context.holders(step, site.x, top if step is step.call.last else None)
    callees = list(step_of(site.path[0]).ancestry())
    if step not in callees[1:]:
        direct = [node for node in found if node in ast.iter_child_nodes(top)]
        return (direct or found)[-1] if found else None
    shared = any(step_of(user).within(step.call) is step for user in site.inputs if user in site.branch)
    if len(found) < 2 or not isinstance(top, ast.Call):
        return found[0] if found and not shared else None
    # x is passed twice. The callee's own code tells which parameter is the skip.
    for callee in reversed(callees[: callees.index(step)]):
        inner = _skip_expression(context, site, callee) if context.tree(callee.call.code) else None
        parameters = callee.call.code.co_varnames[callee.call.module is not None : callee.call.code.co_argcount]
        if isinstance(inner, ast.Name):
            passed = dict(zip(parameters, top.args, strict=False)) | {k.arg: k.value for k in top.keywords if k.arg}
            return passed.get(inner.id)
    return None


def edit(context: Context, placement: Placement, connection: str) -> None:
    """`connection` is the expression that gives the site's connection."""
    site, method, statement = placement.site, placement.method, placement.statement
    file, (primary, *aliases) = method.file, placement.variables
    operand = _skip_expression(context, site, placement.skip_step)
    closing = context.statements(placement.skip_step)
    block = file.block(statement)
    after_read = block[block.index(statement) :]
    closer = next((item for item in closing if item in after_read), None)

    conditional = (
        isinstance(closer, ast.If | ast.Try) and step_of(site.out).within(placement.call) is placement.skip_step
    )
    outlives = conditional or placement.reused or placement.lane
    skip = connection.split(".")[1].removesuffix("mhc") + "skip" if outlives else "skip"
    while skip in names(method.tree) | names(method.tree, ast.Store) | set(method.code.co_varnames):
        skip = f"mhc_{skip}"
    branch_names = {n.id for step in placement.uses for n in context.holders(step, site.x) if isinstance(n, ast.Name)}
    own_name = operand.id if isinstance(operand, ast.Name) and operand.id not in branch_names | {primary} else None
    is_sure = not isinstance(operand, ast.Name) or _surely_holds_input(placement, operand.id, closing[-1])
    if own_name in aliases and not outlives and is_sure:  # the model has a name for its skip already
        skip = own_name or skip
    elif own_name:
        context.add(method, file.insert_before(closing[-1], f"{own_name} = {skip}", Order.SKIP_NAME))
    if not is_sure and isinstance(operand, ast.Name):
        context.add(method, file.insert_before(closing[-1], f"{skip}.check_holds({operand.id})", Order.SKIP_CHECK))
    context.add(method, *_close(context, placement, operand, own_name or skip))
    placement.skip_name = skip

    terms = f", terms={site.terms}" if site.terms > 1 else ""
    for holder in (node for step in placement.uses for node in context.holders(step, site.x)):
        if isinstance(holder, ast.Subscript | ast.Attribute) and holder is not operand:
            context.add(method, Edit(file.span(holder), (primary,)))
    previous = block[block.index(statement) - 1] if block.index(statement) else statement
    if _is_alias(previous, [primary, skip]) and skip in names(previous, ast.Store):
        context.add(method, Edit(file.span(previous), (f"{primary}, {skip} = {connection}({primary}{terms})",)))
    else:
        context.add(
            method, file.insert_before(statement, f"{primary}, {skip} = {connection}({placement.source}{terms})")
        )
    window = after_read[: after_read.index(closer) + 1] if closer else after_read
    placement.rebound = [primary]
    for alias in aliases:
        if alias != skip and any(alias in names(item) for item in window):
            placement.rebound.append(alias)
            is_copy = _surely_holds_input(placement, alias, statement)
            value = primary if is_copy else f"{primary} if {alias} is {skip}.source else {alias}"
            context.add(method, file.insert_before(statement, f"{alias} = {value}", Order.ALIAS))
    seen = context.seen[method].windows[statement]
    seen += {Window(tuple(placement.rebound), skip, closer)} - set(seen)
    if closer and conditional:
        context.add(method, file.insert_after(closer, f"{skip}.check_written()"))


def _close(context: Context, placement: Placement, operand: ast.expr | None, skip: str) -> list[Edit]:
    site, file, step = placement.site, placement.method.file, placement.skip_step
    top = context.syntax(step)
    if operand is None:
        if step.made[-1:] != [site.out] or len(site.path) > 1 or not isinstance(top, ast.expr):
            raise refusal(
                step, "This helper holds a whole residual site and more.", "Write the site out in the method."
            )
        # A shared helper does the add, and cannot be edited. Take the branch's output back out of its result.
        return [file.wrap(top, f"{skip}.write(", f" - {skip}.u)")]
    plain = [facts(node).name for node in site.path] == ["add"] and step is step_of(site.out)
    match top:
        case ast.BinOp(left=left, right=right) if plain and operand in (left, right):
            return [Edit(file.span(top), (f"{skip}.write(", file.span(right if operand is left else left), ")"))]
        case ast.AugAssign(target=target, value=value, op=op) if operand is target and (
            plain or file.text(target) != skip
        ):
            start = f"{skip}.write(" if plain else f"{skip} {SYMBOLS[type(op)]} ("
            return [Edit(file.span(top), (f"{file.text(target)} = {start}", file.span(value), ")"))]
    edits = [Edit(file.span(operand), (skip,))]
    match top, file.parents[top]:
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=attr)), ast.Expr() if attr.endswith("_"):
            edits.append(file.wrap(top, f"{name} = ", ""))  # the streams do not fit in place
    return edits
