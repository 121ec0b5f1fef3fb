"""The forward kernels. A tile of tokens stays in cache from the write, through the projection, to the read."""

from typing import Any

from mhc_compile.kernels import formulas, pending
from mhc_compile.kernels.cpu import coefficients, functions, ir
from mhc_compile.kernels.cpu.frame import Frame, Tile, blocks, evaluate, loaded
from mhc_compile.kernels.cpu.ir import Array, Int, Variable, Vector
from mhc_compile.kernels.cpu.tracing import Tape

TERM = pending.COLUMNS // 2


def _write_token(f: Frame, x: Array, y: Array, h: Array, out: Array, token: Int) -> None:
    weights, old, new, branch = f.named(h, token), f.streams(x, token), f.streams(out, token), y + token * f.width
    for column, mask in ir.columns(f.width):
        values = weights | loaded("x", old, column, mask) | {"y": branch.load(column, mask)}
        for i, stream in enumerate(new):
            stream.store(column, evaluate(formulas.write(f.n, i), values), mask)
    for i in range(TERM) if f.spec.tail else ():  # as `pending.pack` does
        weight = weights.get(f"read{i}", Vector.of(0.0))
        new[0].set_one(f.body + i, weight)
        new[0].set_one(f.body + TERM + i, weight - weight.rounded(out.dtype))


def write(f: Frame, x: Array, y: Array, h: Array, out: Array) -> None:
    for tile in f.all_tiles():
        for t in tile:
            _write_token(f, x, y, h, out, tile.first + t)


def sums_by_token(table: Array, rows: int) -> list[Vector]:
    """`table` has a vector of partial sums for each row and token."""
    lanes, results = ir.lanes(), Array.local(rows)
    for row in ir.loop(0, rows):
        results.store(row * lanes, functions.lane_sums(table + row * lanes * lanes))
    return [results.load(row * lanes) for row in range(rows)]


def _project(f: Frame, tile: Tile, x: Array, phi: Array) -> list[Vector]:
    lanes, logits = ir.lanes(), f.spec.logits
    table, height = Array.local((logits + f.n) * lanes), 4 if f.accumulators > 12 else 2
    for t in tile:
        streams, squares = f.streams(x, tile.first + t), [Variable() for _ in range(f.n)]
        for column, mask in ir.columns(f.width):
            for square, value in zip(squares, loaded("x", streams, column, mask).values(), strict=True):
                square.add(value, value)
        for i, square in enumerate(squares):
            table.store((t + (logits + i) * lanes) * lanes, square.get())
    for start, size in blocks(logits, f.accumulators // height):
        weights = [phi + (start + k) * f.body for k in range(size)]
        for ts in tile.blocks(height):
            rows, sums = [x + (tile.first + t) * f.row for t in ts], [[Variable() for _ in ts] for _ in weights]
            for column, mask in ir.columns(f.body):
                values = [row.load(column, mask) for row in rows]
                for weight, own in zip(weights, sums, strict=True):
                    factor = weight.load(column, mask)
                    for total, value in zip(own, values, strict=True):
                        total.add(factor, value)
            for k, own in enumerate(sums):
                for t, total in zip(ts, own, strict=True):
                    table.store(((start + k) * lanes + t) * lanes, total.get())
    return [tile.live.choose(value, 0.0) for value in sums_by_token(table, logits + f.n)]


def read_weights(f: Frame, x: Array, h: Array, token: Int) -> dict[str, Vector]:
    if not f.spec.tail:
        return {f"read{i}": h.one(f.tokens * i + token) for i in range(f.n)}
    tail = x + (token * f.row + f.body)
    return {f"read{i}": tail.one(i) + tail.one(TERM + i) for i in range(f.n)}


def mixed_row(f: Frame, x: Array, h: Array, token: Int, out: Array) -> Any:
    """Leaves a token's read in `out`. Under a norm that is scratch, and this gives its mean and its 1 / rms."""
    weights, streams, total = read_weights(f, x, h, token), f.streams(x, token), Variable()
    for column, mask in ir.columns(f.width):
        u = evaluate(formulas.read(f.n), weights | loaded("x", streams, column, mask))
        out.store(column, u, None if f.norm else mask)
        total.add(u, u if f.norm == "rms" else None)
    share, mean = 1 / f.width.as_vector(), Vector.of(0.0)
    if f.norm == "layer":
        mean, total = total.get().total() * share, Variable()
        for column, mask in ir.columns(f.width):
            centred = out.load(column) - mean
            total.add(centred if mask is None else mask.choose(centred, 0.0), centred)
    return mean, 1 / total.get().total().times_plus(share, f.norm_eps).sqrt()


def read(
    f: Frame,
    x: Array,
    y_before: Array | None,
    h_before: Array,
    phi: Array | None,
    bias: Array,
    alpha: Array | None,
    norm_weight: Array | None,
    norm_bias: Array | None,
    new: Array,
    u: Array,
    h: Array,
    z: Array | None,
) -> None:
    """With `y_before`, a boundary. `z` gets `[m + n, T]` projections and sums of squares."""
    streams = x if y_before is None else new
    for tile in f.all_tiles():
        if y_before is not None:
            for t in tile:
                _write_token(f, x, y_before, h_before, new, tile.first + t)
        projected = [] if phi is None else _project(f, tile, streams, phi)
        for row, value in enumerate(projected if z is not None else ()):
            tile.store(z, row, value)  # type: ignore[arg-type]
        for row, number in enumerate(coefficients.trace(f, projected, bias, alpha).h):
            tile.store(h, row, number.value)
        for t in tile:
            out = u + (tile.first + t) * f.width
            mean, scale = mixed_row(f, streams, h, tile.first + t, f.scratch if f.norm else out)
            for column, mask in ir.columns(f.width) if f.norm else ():
                value = (f.scratch.load(column) - mean) * scale
                value = value if norm_weight is None else value * norm_weight.load(column, mask)
                out.store(column, value if norm_bias is None else value + norm_bias.load(column, mask), mask)


def sinkhorn(f: Frame, logits: Array, grad: Array | None, out: Array) -> None:
    """On `[n * n, T]` tensors. With `grad`, the gradient of the logits."""
    for tile in f.all_tiles():
        tape, rows = Tape(), range(f.n * f.n)
        inputs = [tape.number(tile.load(logits, row)) for row in rows]
        mix = coefficients.mix_of(f.spec, inputs, tape)
        if grad is not None:
            tape.go_back(mix, [tile.load(grad, row) for row in rows])
        for row in rows:
            tile.store(out, row, mix[row].value if grad is None else inputs[row].gradient())
