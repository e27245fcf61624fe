"""The kernels of `dispatch` and `combine`. Ids and indices are int64."""

from typing import Any, NamedTuple

import torch

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I64, Value
from mxarray.primitives.backends.cpu.kernels import floats
from mxarray.primitives.backends.cpu.kernels.tiles import LANES


class SortArguments(NamedTuple):
    ids: Any
    length: Any
    experts: Any
    ends: Any
    choices: Any
    places: Any
    cursors: Any
    """One for each expert, one for the dropped choices, and last the largest id."""


def sort_source() -> str:
    """A stable counting sort, in one task. An id that names no expert counts as dropped."""
    k = Kernel()
    a = k.arguments(SortArguments)

    def cursor(choice: Value) -> Value:
        expert = k.load(a.ids + choice * 8, I64)
        result: Value = a.cursors + expert.at_most_unsigned(a.experts).where(expert, a.experts) * 8
        return result

    k.clear(a.cursors, (a.experts + 1) * 8)
    largest, total = (k.variable(k.constant(I64, 0)) for _ in range(2))
    with k.loop(0, a.length) as choice:
        k.store(counter := cursor(choice), k.load(counter, I64) + 1)
        largest.value = largest.value.max(k.load(a.ids + choice * 8, I64))
    k.store(a.cursors + (a.experts + 1) * 8, largest.value)
    with k.loop(0, a.experts) as expert:
        count = k.load(a.cursors + expert * 8, I64)
        k.store(a.cursors + expert * 8, total.value)
        total.value += count
        k.store(a.ends + expert * 8, total.value)
    k.store(a.cursors + a.experts * 8, total.value)
    with k.loop(0, a.length) as choice:
        place = k.load(counter := cursor(choice), I64)
        k.store(counter, place + 1)
        k.store(a.choices + place * 8, choice)
        k.store(a.places + choice * 8, place)
    return k.finish()


class SumArguments(NamedTuple):
    """A task is one token."""

    rows: Any
    row_count: Any
    width: Any
    last_end: Any
    """The address of the end of the last group."""
    places: Any
    slots: Any
    weights: Any
    out: Any


def sum_source(dtype: torch.dtype, weight_dtype: torch.dtype | None) -> str:
    k = Kernel()
    a, size = k.arguments(SumArguments), dtype.itemsize
    live, first = k.load(a.last_end, I64).min(a.row_count), k.task * a.slots

    def body(column: Value, count: Value | None) -> None:
        total = k.variable(k.constant(F32, -0.0, LANES))  # which changes no first term
        with k.loop(first, first + a.slots) as choice:
            place = k.load(a.places + choice * 8, I64)
            is_kept = (place >= 0) & (place < live)
            with k.when(~is_kept):
                total.value += 0.0
            with k.when(is_kept):
                term = floats.widen(
                    floats.load_bits(k, a.rows + place * a.width * size, column, dtype, LANES, count), dtype
                )
                if weight_dtype is None:
                    total.value += term
                else:
                    bits = k.load(a.weights + choice * weight_dtype.itemsize, floats.bits_type(weight_dtype))
                    total.value = total.value.plus_product(term, floats.widen(bits, weight_dtype))
        result = floats.narrow(total.value, dtype, any_nan=True)
        k.store(a.out + (k.task * a.width + column) * size, result, None if count is None else count * size)

    k.vectors(0, a.width, LANES, body)
    return k.finish()
