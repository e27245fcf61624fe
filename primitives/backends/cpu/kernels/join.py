"""The kernel that joins the maxima which several tasks found under one scale. A task is one matrix."""

from typing import Any, NamedTuple

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import I32, I64, Value
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, Partials, ScaleReader, Spans


class Arguments(NamedTuple):
    """They follow the `Partials` and a `ScaleGrid`."""

    bands: Any
    out: Any
    matrix_bytes: Any


def source(spans: Spans) -> str:
    k = Kernel()
    found, reader, a = k.arguments(Partials), ScaleReader(k, spans), k.arguments(Arguments)
    k.clear(a.out + k.task * a.matrix_bytes, a.matrix_bytes)
    with k.loop(0, found.rows) as i:
        # An empty band, and a row past the last group, have found zeros, which may join any scale.
        row = i if spans.rows == 1 else k.load(a.bands + i * 16, I64)
        maxima = found.address + (k.task * found.rows + i) * found.columns * 4
        out = a.out + reader.start(k.task, row) * 4

        def body(column: Value, count: Value | None) -> None:
            size = None if count is None else count * 4
            old, new = (k.load(base + column * 4, I32, LANES, size) for base in (out, maxima))
            k.store(out + column * 4, old.max(new), size)

        if spans.columns is None:
            with k.loop(0, found.columns) as strip:
                k.store(out, k.load(out, I32).max(k.load(maxima + strip * 4, I32)))
        else:
            k.vectors(0, found.columns, LANES, body)
    return k.finish()
