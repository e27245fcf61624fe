"""Kernels that turn group ends into what other kernels need to know about rows. Each is one task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mxarray.core.row_indices import Span
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import I64, Value


class Split(NamedTuple):
    """The arguments of each kernel begin with these, and the address of its output."""

    ends: Any
    groups: Any
    rows: Any


@contextmanager
def _each_group(k: Kernel, split: Split) -> Iterator[tuple[Value, Value, Value]]:
    """Its number, its first row and its end."""
    start = k.variable(k.constant(I64, 0))
    with k.loop(0, split.groups) as group:
        end = k.load(split.ends + group * 8, I64)
        yield group, start.value, end
        start.value = end


def bands_source() -> str:
    """Writes the `bands` of a `Tiling`. The last argument is their height."""
    k = Kernel()
    split, out, height = k.arguments(Split), k.argument(), k.argument()
    k.clear(out, (split.rows // height + split.groups) * 16)
    with _each_group(k, split) as (group, start, end), k.loop(start, end, height) as top:
        band = out + (start // height + group + (top - start) // height) * 16
        k.store(band, top)
        k.store(band + 8, (top + height).min(end))
    return k.finish()


def index_source(span: Span) -> str:
    """Writes the `row_index` of a `ScaleGrid`."""
    k = Kernel()
    split, out = k.arguments(Split), k.argument()
    k.clear(out, split.rows * 8)
    with _each_group(k, split) as (group, start, end), k.loop(start, end) as row:
        k.store(out + row * 8, group if span is None else start // span + group + (row - start) // span)
    return k.finish()


def clear_source() -> str:
    """Zeroes the rows past the last group. The last arguments count the matrices, and the bytes of a row."""
    k = Kernel()
    split, out, matrices, row_bytes = k.arguments(Split), k.argument(), k.argument(), k.argument()
    end = k.load(split.ends + split.groups * 8 - 8, I64)
    with k.loop(0, matrices) as matrix:
        k.clear(out + (matrix * split.rows + end) * row_bytes, (split.rows - end) * row_bytes)
    return k.finish()
