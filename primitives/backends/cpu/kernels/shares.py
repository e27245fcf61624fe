"""How the threads share a product of small groups, whose routing only the kernels read.

One kernel cuts the groups into pieces of a few tokens. Each task of the product then takes an equal share of
all the pieces' columns, so empty groups cost nothing. No sum is split, so threads do not change the result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from mxarray.formats import Format
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, I64, Number, Value
from mxarray.primitives.backends.cpu.kernels import floats
from mxarray.primitives.backends.cpu.kernels.tiles import Spans

PIECE_BYTES = 24


class Weight(NamedTuple):
    """What a kernel is generated for."""

    format: Format
    spans: Spans
    transposed: bool
    """Whether it is stored `[N, K]`."""
    has_global_scale: bool
    """One for each group."""
    has_channel_scales: bool
    """A global scale for each column of the result."""


class Cutting(NamedTuple):
    """A task is one token."""

    ends: Any
    group_count: Any
    pieces: Any
    """Gets their number as an int64, and then the group, the first token and the end token of each."""
    most_tokens: Any
    out: Any
    out_row_bytes: Any


def cutting_source() -> str:
    """Lists the pieces, and clears the rows of the result that are in no group."""
    k = Kernel()
    a = k.arguments(Cutting)
    with k.when(k.task.equals(0)):
        count, start = (k.variable(k.constant(I64, 0)) for _ in range(2))
        with k.loop(0, a.group_count) as group:
            first = start.value
            start.value = k.load(a.ends + group * 8, I64)
            length = start.value - first
            with k.when(length > 0):
                parts = (length - 1) // a.most_tokens + 1
                with k.loop(0, parts) as part:
                    words = group, first + length * part // parts, first + length * (part + 1) // parts
                    for place, word in enumerate(words, 1):
                        k.store(a.pieces + count.value * PIECE_BYTES + place * 8, word)
                    count.value += 1
        k.store(a.pieces, count.value)
    with k.when(k.task >= k.load(a.ends + (a.group_count - 1) * 8, I64)):
        k.clear(a.out + k.task * a.out_row_bytes, a.out_row_bytes)
    return k.finish()


class Arguments(NamedTuple):
    tokens: Any
    """As the kernel's partner in `tokens.py` arranged them."""
    token_count: Any
    out: Any
    data: Any
    scales: Any
    global_scales: Any
    pieces: Any
    group_count: Any
    depth: Any
    width: Any
    scale_rows: Any
    scale_columns: Any
    task_count: Any
    alarm: Any
    """A byte that is set if a result is not finite."""


class Strip(NamedTuple):
    """Some tokens of one group, by some columns of the result."""

    group: Value
    first: Value
    end: Value
    left: Value
    right: Value


class Share:
    """The start and the end of a product's kernel."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self.k = Kernel()
        self.a, self.weight, self.dtype = self.k.arguments(Arguments), weight, dtype

    @contextmanager
    def strips(self, unit: int, widest: Callable[[Value], Number] | None = None) -> Iterator[Strip]:
        """Loop over this task's strips, in whole units. `widest` limits them, given their tokens' count."""
        k, a = self.k, self.a
        across = (a.width + (unit - 1)) // unit
        total = k.load(a.pieces, I64) * across
        place, stop = k.variable(total * k.task // a.task_count), total * (k.task + 1) // a.task_count
        with k.repeat(lambda: place.value < stop):
            piece, start = a.pieces + place.value // across * PIECE_BYTES, place.value % across
            count = (stop - place.value).min(across - start)
            group, first, end = (k.load(piece + offset, I64) for offset in (8, 16, 24))
            count = count if widest is None else count.min(widest(end - first) // unit)
            yield Strip(group, first, end, start * unit, ((start + count) * unit).min(a.width))
            place.value += count

    def matrix(self, group: Value) -> Value:
        """The address of a group's codes."""
        address: Value = self.a.data + group * self.a.depth * self.a.width * self.weight.format.grid.bits // 8
        return address

    def scale_row(self, group: Value, row: Value) -> Value:
        """The address of the scales of a stored row."""
        a, span = self.a, self.weight.spans.rows
        number = group * a.scale_rows + (0 if span is None else row // span)
        address: Value = a.scales + number * a.scale_columns * self.weight.format.scale_dtype.itemsize
        return address

    def times_global_scale(self, values: Value, group: Value) -> Value:
        if not self.weight.has_global_scale:
            return values
        result: Value = values * self.k.load(self.a.global_scales + group * 4, F32)
        return result

    def raise_alarm(self, condition: Value) -> None:
        with self.k.when(condition):
            self.k.store(self.a.alarm, self.k.constant(I8, 1))

    def write(
        self, group: Value, token: Value, column: Value, sums: Value, count: Value | None = None
    ) -> None:
        """Round and store a vector of results, or its first `count`. The other lanes must be zero."""
        k, a, size = self.k, self.a, self.dtype.itemsize
        if self.weight.has_channel_scales:
            channels = a.global_scales + group * a.width * 4
            sums *= floats.load_bits(k, channels, column, torch.float32, sums.lanes or 0, count).view(F32)
        self.raise_alarm(~(sums.abs().view(I32) < floats.INFINITY_BITS).all())
        address = a.out + (token * a.width + column) * size
        k.store(address, floats.narrow(sums, self.dtype), None if count is None else count * size)
