"""The backward kernels. A tile is read from memory once, for its inner products, and is in cache for the rest."""

from typing import Any, NamedTuple

from mhc_compile.kernels import formulas, pending
from mhc_compile.kernels.cpu import coefficients, ir
from mhc_compile.kernels.cpu.forward import mixed_row, read_weights, sums_by_token
from mhc_compile.kernels.cpu.frame import Frame, Tile, blocks, chunks, evaluate, loaded
from mhc_compile.kernels.cpu.ir import Array, Int, Variable, Vector
from mhc_compile.kernels.variants.base import GROUPS


def branch_gradient(f: Frame, g: Array, h: Array, dy: Array) -> None:
    formula = formulas.pullback(f.n, "y", through_read=False, through_write=True)
    for tile in f.all_tiles():
        for t in tile:
            weights, grads, out = (
                f.named(h, tile.first + t),
                f.streams(g, tile.first + t),
                dy + (tile.first + t) * f.width,
            )
            for column, mask in ir.columns(f.width):
                out.store(column, evaluate(formula, weights | loaded("g", grads, column, mask)), mask)


def _coefficient_gradients(f: Frame, tile: Tile, x: Array, du: Any, g: Array | None, y: Array | None) -> list[Vector]:
    """What the read and the write give each coefficient. `du` makes a token's row of that gradient."""
    n, lanes, names = f.n, ir.lanes(), formulas.coefficient_names(f.n)
    wanted = [k for k in range(len(names)) if (du is not None if k < n else y is not None)]
    table = Array.local(len(names) * lanes)
    for t in tile:
        token = tile.first + t
        streams, grads = f.streams(x, token), [] if g is None else f.streams(g, token)
        rows = {"du": du and du(t), "y": y and y + token * f.width}
        for part in chunks(len(wanted), f.accumulators):
            sums = {wanted[i]: Variable() for i in part}
            for column, mask in ir.columns(f.width):
                values = loaded("x", streams, column, mask) | loaded("g", grads, column, mask)
                values |= {name: row.load(column, mask) for name, row in rows.items() if row}
                for k, total in sums.items():
                    formula = formulas.pullback(n, names[k], through_read=True, through_write=True)
                    total.set(evaluate(formula, values, total.get()))
            for k, total in sums.items():
                table.store((t + k * lanes) * lanes, total.get())
    totals = sums_by_token(table, wanted[-1] + 1)
    return [tile.live.choose(totals[k], 0.0) if k in wanted else Vector.of(0.0) for k in range(len(names))]


def _spilled(vectors: list[Vector]) -> Array:
    """So that a token's lane can be picked out."""
    table = Array.local(max(1, len(vectors)))
    for row, vector in enumerate(vectors):
        table.store(row * ir.lanes(), vector)
    return table


def _pending_gradients(f: Frame, tile: Tile, g: Array) -> list[Vector]:
    table = _spilled([Vector.of(0.0)] * f.n)
    for t in tile:
        for i in range(f.n):
            table.set_one(t + i * ir.lanes(), g.one((tile.first + t) * f.row + f.body + i))
    return [table.load(i * ir.lanes()) for i in range(f.n)]


def _set_tails(f: Frame, tile: Tile, dx: Array, reads: list[Vector]) -> None:
    table = _spilled(reads)
    for t in tile:
        for i in range(pending.COLUMNS):
            dx.set_one((tile.first + t) * f.row + f.body + i, table.one(t + i * ir.lanes()) if i < len(reads) else 0.0)


def skip_gradients(f: Frame, g: Array, x: Array, y: Array, h: Array, dx: Array, dh: Array) -> None:
    for tile in f.all_tiles():
        grads = _coefficient_gradients(f, tile, x, None, g, y)
        if f.spec.tail:
            grads[: f.n] = _pending_gradients(f, tile, g)
            _set_tails(f, tile, dx, [])
        for row, grad in enumerate(grads):
            tile.store(dh, row, grad)
        for t in tile:
            weights, given, out = (
                f.named(h, tile.first + t),
                f.streams(g, tile.first + t),
                f.streams(dx, tile.first + t),
            )
            for column, mask in ir.columns(f.width):
                values = weights | loaded("g", given, column, mask)
                for j, stream in enumerate(out):
                    formula = formulas.pullback(f.n, f"x{j}", through_read=False, through_write=True)
                    stream.store(column, evaluate(formula, values), mask)


class _Sums(NamedTuple):
    """A group's share of the parameters' gradients."""

    norm_weight: Array
    norm_bias: Array
    small: Array
    """A vector for each bias and each alpha."""
    phi: Array

    @classmethod
    def of(cls, f: Frame, group: Any) -> "_Sums":
        start = f.sums(group)
        small = start + f.padded * 2
        return cls(start, start + f.padded, small, small + (f.spec.logits + len(GROUPS)) * ir.lanes())


def _through_norm(
    f: Frame, x: Array, h: Array, token: Int, given: Array, weight: Array | None, out: Array, sums: _Sums
) -> None:
    """Leaves in `out` the gradient of the read before its norm."""
    u = f.scratch + f.padded * ir.lanes()
    mean, scale = mixed_row(f, x, h, token, u)
    along, total = Variable(), Variable()
    for column, mask in ir.columns(f.width):
        normed, grad = (u.load(column) - mean) * scale, given.load(column, mask)
        sums.norm_weight.store(column, grad.times_plus(normed, sums.norm_weight.load(column)))
        sums.norm_bias.store(column, grad + sums.norm_bias.load(column))
        grad = grad if weight is None else grad * weight.load(column, mask)
        along.add(grad, normed)
        total.add(grad)
        u.store(column, normed)
        out.store(column, grad)
    share = -1 / f.width.as_vector()
    slope, shift = along.get().total() * share, total.get().total() * share if f.norm == "layer" else 0.0
    for column in ir.loop(0, f.width, ir.lanes()):
        out.store(column, u.load(column).times_plus(slope, out.load(column) + shift) * scale)


def _stream_gradients(f: Frame, tile: Tile, given: dict[str, Any], du: Any, dz: Array) -> None:
    """`dz` has the gradients of the projections, and then twice those of the sums of squares."""
    n, lanes, logits = f.n, ir.lanes(), f.spec.logits
    x, g, phi, h, dy = (given[name] for name in ("x", "g", "phi", "h", "dy"))
    height = min(4, 1 << max(0, (f.accumulators // n).bit_length() - 1))
    # Each token's factors lie side by side, so that one pointer reaches them all.
    names = [*formulas.coefficient_names(n), *(f"before{j}" for j in range(n)), *(f"twice{j}" for j in range(n))]
    factors, size = Array.local(len(names) + logits), len(names) + logits
    for t in tile:
        token = tile.first + t
        own = f.named(h, token) | read_weights(f, x, h, token)
        own |= {f"before{j}": given["h_before"].one(f.tokens * (n + j) + token) for j in range(n) if dy}
        own |= {f"twice{j}": dz.one(t + (logits + j) * lanes) for j in range(n) if phi}
        for k, value in [(names.index(name), value) for name, value in own.items()]:
            factors.set_one(t * size + k, value)
        for k in range(logits) if phi else ():
            factors.set_one(t * size + len(names) + k, dz.one(t + k * lanes))
    for ts in tile.blocks(height):
        rows = [factors + t * size for t in ts]
        for column, mask in ir.columns(f.width):
            sums = [[Variable() for _ in range(n)] for _ in ts]
            for logit in ir.loop(0, logits) if phi else ():
                weights = [phi.load(logit * f.body + f.width * j + column, mask) for j in range(n)]
                for row, own_sums in zip(rows, sums, strict=True):
                    factor = row.one(logit + len(names))
                    for total, weight in zip(own_sums, weights, strict=True):
                        total.add(factor, weight)
            for t, row, own_sums in zip(ts, rows, sums, strict=True):
                token = tile.first + t
                values = {name: row.one(k) for k, name in enumerate(names)} | {"du": du(t).load(column, mask)}
                values |= loaded("x", f.streams(x, token), column, mask)
                values |= loaded("g", f.streams(g, token), column, mask) if g else {}
                branch = Vector.of(0.0)
                for j, (out, total) in enumerate(zip(f.streams(given["dx"], token), own_sums, strict=True)):
                    start = values[f"twice{j}"].times_plus(values[f"x{j}"], total.get()) if phi else None
                    grad = evaluate(
                        formulas.pullback(n, f"x{j}", through_read=True, through_write=bool(g)), values, start
                    )
                    out.store(column, grad, mask)
                    branch = values[f"before{j}"].times_plus(grad, branch)
                if dy:
                    dy.store(token * f.width + column, branch, mask)


def _phi_gradient(f: Frame, tile: Tile, x: Array, dz: Array, sums: Array) -> None:
    """Two vectors of columns at a time. The sums lie in the order in which this reaches them."""
    lanes = ir.lanes()
    rows = x + tile.first * f.row
    for column in ir.loop(0, f.body, 2 * lanes):
        masks = [ir.Mask.first((f.body - column - i * lanes).at_most(lanes)) for i in range(2)]
        for start, size in blocks(f.spec.logits, f.accumulators // 2):
            own = sums + (column * f.spec.logits + start * 2 * lanes)
            totals = [Variable(own.load(i * lanes)) for i in range(2 * size)]
            for t in tile:
                values = [rows.load(t * f.row + column + i * lanes, mask) for i, mask in enumerate(masks)]
                factors = dz + (start * lanes + t)
                for k in range(size):
                    factor = factors.one(k * lanes)
                    for i, value in enumerate(values):
                        totals[2 * k + i].add(factor, value)
            for i, total in enumerate(totals):
                own.store(i * lanes, total.get())


def _add_up(f: Frame, d_phi: Array | None, d_bias: Array, d_alpha: Array | None, *d_norm: Array | None) -> None:
    """Over the groups, in their order."""
    lanes, logits, first, whole = ir.lanes(), f.spec.logits, _Sums.of(f, 0), f.sums(0)
    for group in ir.loop(1, f.group_count):
        other = f.sums(group)
        for at in ir.loop(0, f.sums_size, lanes):
            whole.store(at, whole.load(at) + other.load(at))
    for out, start, count in (d_bias, 0, logits), (d_alpha, logits, len(GROUPS)):
        for k in ir.loop(0, count) if out else ():
            out.set_one(k, first.small.load((k + start) * lanes).total())  # type: ignore[union-attr]
    for out, sums in zip(d_norm, first, strict=False):
        for column, mask in ir.columns(f.width) if out else ():
            out.store(column, sums.load(column), mask)  # type: ignore[union-attr]
    for k in ir.loop(0, logits) if d_phi else ():
        for column, mask in ir.columns(f.body):
            at = (column & -(2 * lanes)) * logits + k * 2 * lanes + (column & lanes)
            d_phi.store(k * f.body + column, first.phi.load(at), mask)  # type: ignore[union-attr]


def read_backward(
    f: Frame,
    x: Array,
    h_before: Array | None,
    phi: Array | None,
    bias: Array,
    alpha: Array | None,
    norm_weight: Array | None,
    h: Array,
    z: Array,
    du: Array,
    dh: Array | None,
    g: Array | None,
    y: Array | None,
    dx: Array,
    dy: Array | None,
    *parameter_grads: Any,
) -> None:
    n, lanes, spec = f.n, ir.lanes(), f.spec
    for group in f.groups():
        sums = _Sums.of(f, group)
        for at in ir.loop(0, f.sums_size, lanes):
            sums.norm_weight.store(at, 0.0)
        for tile in f.tiles(group):

            def du_row(t: Int, tile: Tile = tile) -> Array:
                return f.scratch + t * f.padded if f.norm else du + (tile.first + t) * f.width

            def made_du_row(t: Int, tile: Tile = tile, sums: _Sums = sums) -> Array:
                if f.norm:
                    _through_norm(
                        f, x, h, tile.first + t, du + (tile.first + t) * f.width, norm_weight, du_row(t), sums
                    )
                return du_row(t)

            grads = _coefficient_gradients(f, tile, x, made_du_row, g, y if g else None)
            if spec.tail:  # the site read with the weights in its streams' tail, and left its own in the next one
                _set_tails(f, tile, dx, grads[:n])
                grads[:n] = _pending_gradients(f, tile, g) if g else [Vector.of(0.0)] * n
            grads = [grad + tile.load(dh, row) if dh else grad for row, grad in enumerate(grads)]
            traced = coefficients.trace(f, [tile.load(z, row) for row in range(spec.logits + n) if phi], bias, alpha)
            traced.tape.go_back(traced.h, grads)
            for k, number in enumerate([*traced.bias, *traced.alpha]):
                sums.small.store(k * lanes, sums.small.load(k * lanes) + tile.live.choose(number.gradient(), 0.0))
            dz = _spilled([number.gradient() * (1 + (k >= spec.logits)) for k, number in enumerate(traced.projections)])
            _stream_gradients(f, tile, dict(x=x, g=g, phi=phi, h=h, h_before=h_before, dx=dx, dy=dy), du_row, dz)
            if phi:
                _phi_gradient(f, tile, x, dz, sums.phi)
        with f.if_last_to_finish():
            _add_up(f, *parameter_grads)
