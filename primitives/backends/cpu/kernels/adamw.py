"""One AdamW step in one pass over memory. A task is a piece of a row, whose new moments wait on the stack."""

from typing import Any, NamedTuple

import torch

from mxarray.formats import Format
from mxarray.formats.request import Encoding
from mxarray.formats.scaling import LARGEST
from mxarray.primitives.adamw import Rates
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats, noise, scales

PIECE, LEAST_BLOCK = 512, 16
_MOST_LANES = 64
"""Several registers at a time, whose long chains of dependent operations then overlap."""


class Arguments(NamedTuple):
    """Then come the `Seeds`, and a `Storage` for each moment."""

    length: Any
    rates: Any
    weight: Any
    grad: Any
    change: Any


class Storage(NamedTuple):
    """A float32 moment has only data. The new addresses may be the old ones."""

    data: Any
    scales: Any
    new_data: Any
    new_scales: Any
    row_bytes: Any


class _Moment:
    def __init__(
        self, k: Kernel, encoding: Encoding | None, row: Value, left: Value, length: Value, lanes: int
    ) -> None:
        self.lanes = lanes
        self.k, self.encoding, self.left, self.values = k, encoding, left, k.buffer(4 * PIECE)
        at = k.arguments(Storage)
        self.data, self.new_data = at.data + row * at.row_bytes, at.new_data + row * at.row_bytes
        if encoding is not None:
            run, size = encoding.format.run, encoding.format.scale_dtype.itemsize
            start = row * ((length + (run - 1)) // run) * size
            self.scales, self.new_scales = at.scales + start, at.new_scales + start

    def _scale_at(self, base: Value, column: Value, format: Format) -> Value:
        return base + column // format.run * format.scale_dtype.itemsize

    def load(self, column: Value, count: Value | None) -> Value:
        k = self.k
        if self.encoding is None:
            return floats.load_bits(k, self.data, column, torch.float32, self.lanes, count).view(F32)
        format = self.encoding.format
        stored = k.load(self._scale_at(self.scales, column, format), scales.stored_type(format))
        held = codes.load_codes(k, self.data, column, format.grid.storage_bits, self.lanes, count)
        values: Value = codes.decode(k, held, format.grid) * scales.value(k, stored.splat(self.lanes), format)
        return values if max(format.grid.max, -format.grid.min) <= 1 else values.min(LARGEST).max(-LARGEST)

    def keep(self, column: Value, count: Value | None, values: Value) -> None:
        k = self.k
        if self.encoding is None:
            k.store(self.new_data + column * 4, values, None if count is None else count * 4)
        else:
            values = values if count is None else (k.iota(self.lanes) < count.to(I32)).where(values, 0)
            k.store(self.values + (column - self.left) * 4, values)

    def store(self, right: Value, upcoming: Value, itemsize: int) -> None:
        """All scales come first, so that no block's codes wait for its maximum and a division.

        Encoding reads no memory, so it fetches a later piece of its own codes and of the row `upcoming`.
        """
        k, encoding = self.k, self.encoding
        if encoding is None:
            return
        format, kept, factors = (
            encoding.format,
            self.values - self.left * 4,
            k.buffer(4 * PIECE // LEAST_BLOCK),
        )
        with k.loop(self.left, right, format.run) as start:
            amax = k.variable(k.constant(I32, 0, self.lanes))
            with k.loop(start, (start + format.run).min(right), self.lanes) as column:
                amax.value = amax.value.max_unsigned(
                    k.load(kept + column * 4, F32, self.lanes).abs().view(I32)
                )
            choice = scales.choose(k, amax.value.largest().view(F32).splat(1), [], encoding)
            k.store(self._scale_at(self.new_scales, start, format), choice.byte)
            k.store(
                factors + (start - self.left) // format.run * 4, choice.usable.where(choice.multiplier, -1)
            )

        def encode(column: Value, count: Value | None) -> None:
            for offset in range(0, self.lanes * itemsize, 64):
                k.prefetch(upcoming + (column + 2 * PIECE) * itemsize + offset)
            k.prefetch(self.data + (column + 2 * PIECE) * format.grid.storage_bits // 8)
            factor = k.load(factors + (column - self.left) // format.run * 4, F32).splat(self.lanes)
            bits = (factor > 0).where(k.load(kept + column * 4, I32, self.lanes), 0)
            size = bits.view(F32).abs()
            scaled = scales.scaled(size, factor.abs(), format)
            result = codes.encode(k, scaled, bits < 0, size > 0, format.grid, encoding.rounding, None)
            codes.store_codes(k, self.new_data, column, result, format.grid.storage_bits, count)

        k.vectors(self.left, right, self.lanes, encode)


def source(
    encodings: tuple[Encoding | None, Encoding | None],
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    in_place: bool,
    stochastic: bool,
) -> str:
    """The float32 operations are those of `mxarray.optim.rule.step`, in its order."""
    k, lanes = Kernel(), min([_MOST_LANES, *(e.format.run for e in encodings if e is not None)])
    a, seeds = k.arguments(Arguments), k.arguments(noise.Seeds)
    pieces = (a.length + (PIECE - 1)) // PIECE
    row, left = k.task // pieces, k.task % pieces * PIECE
    right, start = (left + PIECE).min(a.length), row * a.length
    first, second = (_Moment(k, encoding, row, left, a.length, lanes) for encoding in encodings)
    numbers: list[Any] = [k.load(a.rates + 4 * i, F32).splat(lanes) for i in range(len(Rates._fields))]
    r: Any = Rates(*numbers)

    def body(column: Value, count: Value | None) -> None:
        index = start + column
        w = floats.widen(floats.load_bits(k, a.weight, index, dtype, lanes, count), dtype)
        g = floats.widen(floats.load_bits(k, a.grad, index, grad_dtype, lanes, count), grad_dtype)
        m = first.load(column, count) * r.b1 + g * r.rest1
        v = second.load(column, count) * r.b2 + g * g * r.rest2
        first.keep(column, count, m)
        second.keep(column, count, v)
        change = m / (v.sqrt() * r.root_correction + r.eps) * (0 - r.step_size) - w * r.decay
        if not in_place:
            k.store(a.change + index * 4, change, None if count is None else count * 4)
            return
        if stochastic:
            draws = noise.draws(k, seeds, row, column, lanes, along_rows=True)
            bits = (floats.plain_nan(w + change).view(I32) + draws >> 16).to(I16)
        else:
            bits = floats.narrow(w + change, dtype, any_nan=True)
        k.store(a.weight + index * dtype.itemsize, bits, None if count is None else count * dtype.itemsize)

    k.vectors(left, right, lanes, body)
    first.store(right, a.weight + start * dtype.itemsize, dtype.itemsize)
    second.store(right, a.grad + start * grad_dtype.itemsize, grad_dtype.itemsize)
    return k.finish()
