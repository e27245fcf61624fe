"""Vector code that brings stored values into the order of a strip, whichever axis is summed."""

from collections.abc import Callable, Sequence

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import I8, I16, I32, Value, width_of
from mxarray.primitives.backends.cpu.kernels import codes
from mxarray.primitives.backends.cpu.kernels.strips import LANES, LINE, RUN


def joined(pieces: Sequence[Value]) -> Value:
    half = len(pieces) // 2
    return joined(pieces[:half]).joined(joined(pieces[half:])) if half else pieces[0]


def zipped(a: Value, b: Value, run: int = 1) -> list[Value]:
    """The low halves of each 16 bytes of two vectors, `run` lanes of each in turn, and the high halves."""
    lanes, part = a.lanes or 0, 128 // width_of(a.scalar)
    halves = []
    for half in (0, part // 2):
        starts = [first + half + i for first in range(0, lanes, part) for i in range(0, part // 2, run)]
        halves.append(a.take([s + side + i for s in starts for side in (0, lanes) for i in range(run)], b))
    return halves


def interleaved(a: Value, b: Value) -> Value:
    lanes = a.lanes or 0
    return a.take([i + side for i in range(lanes) for side in (0, lanes)], b)


def row_pieces(load: Callable[[int], Value]) -> list[Value]:
    """16 bytes from each of 16 rows, as `transposed` takes them."""
    return [joined([load(first + row) for row in range(0, LANES, 4)]) for first in range(4)]


def transposed(pieces: Sequence[Value]) -> list[Value]:
    """Four lines, of which the first has the first four bytes of each row."""
    a, b, c, d = (piece.view(I32) for piece in pieces)
    return [line for pair in zip(zipped(a, b), zipped(c, d), strict=True) for line in zipped(*pair, 2)]


def _nibbles(packed: Value) -> tuple[Value, Value]:
    return packed & 15, (packed.view(I16) >> 4).view(I8) & 15


def _from_rows(k: Kernel, start: Value, stride: Value | int, bits: int) -> list[Value]:
    """Where each lane is a stored row."""
    parts = [
        row_pieces(lambda row, first=first: k.load(start + row * stride + first, I8, 16))  # type: ignore[misc]
        for first in range(0, RUN * bits // 8, 16)
    ]
    if bits == 4:
        parts = [list(part) for part in zip(*(zipped(*_nibbles(piece)) for piece in parts[0]), strict=True)]
    return [line for part in parts for line in transposed(part)]


def _from_columns(k: Kernel, start: Value, stride: Value | int, bits: int) -> list[Value]:
    """Where each lane is a stored column."""
    lines = []
    for first in range(0, RUN, 16):
        rows = [k.load(start + (first + row) * stride, I8, LANES * bits // 8) for row in range(16)]
        if bits == 4:
            for a, b, c, d in (rows[row : row + 4] for row in range(0, 16, 4)):
                packed = interleaved(interleaved(a, b).view(I16), interleaved(c, d).view(I16)).view(I8)
                lines.append(interleaved(*(half.view(I32) for half in _nibbles(packed))))
            continue
        a, b, c, d = row_pieces(rows.__getitem__)
        pairs = zip(zipped(a, b), zipped(c, d), strict=True)
        quarters = [quarter for low, high in pairs for quarter in zipped(low.view(I16), high.view(I16))]
        lines += [joined([q.take(range(8 * line, 8 * line + 8)) for q in quarters]) for line in range(4)]
    return lines


def load(
    k: Kernel,
    target: Value,
    start: Value,
    stride: Value,
    bits: int,
    sums_rows: bool,
    lanes: Value,
    depth: Value,
) -> None:
    """Write one run of a strip as 8 lines of 4 codes per lane. Codes past `lanes` or `depth` are zero."""
    (height, width), (rows, columns) = (
        ((RUN, LANES), (depth, lanes)) if sums_rows else ((LANES, RUN), (lanes, depth))
    )

    def reorder(start: Value, stride: Value | int, bits: int) -> None:
        for number, line in enumerate((_from_columns if sums_rows else _from_rows)(k, start, stride, bits)):
            k.store(target + number * LINE, line)

    is_direct = (lanes >= LANES) & (depth >= RUN) & (bits in (4, 8))
    if bits in (4, 8):
        with k.when(is_direct):
            reorder(start, stride, bits)
    with k.when(~is_direct):
        unpacked = k.buffer(RUN * LANES)
        k.store(unpacked, k.constant(I8, 0, RUN * LANES))
        with k.loop(0, rows.min(height)) as row:

            def unpack(column: Value, count: Value | None) -> None:
                found = (
                    codes.load_codes(k, start + row * stride, column, bits, width, count) & (1 << bits) - 1
                )
                if count is not None:
                    found = (k.iota(width) < count.to(I32)).where(found, 0)
                k.store(unpacked + row * width, found.to(I8))

            k.vectors(0, columns.min(width), width, unpack)
        reorder(unpacked, width, 8)
