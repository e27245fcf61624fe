"""Kernels that arrange the tokens of a small product as its kernel reads them. A task is a token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxarray.formats import Format
from mxarray.formats.scaling import LARGEST
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, I64, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats, scales
from mxarray.primitives.backends.cpu.kernels.decode import SMALLEST_SAFE
from mxarray.primitives.backends.cpu.kernels.tiles import Spans

LANES = 16
"""A block along the summed axis must be a multiple of this."""


class Coded(NamedTuple):
    """Quantized tokens. A scale covers one row or all the rows of a group, and a global scale whole rows."""

    format: Format
    spans: Spans
    outer_spans: Spans | None
    has_groups: bool


Tokens = Coded | torch.dtype


class Arguments(NamedTuple):
    data: Any
    row_bytes: Any
    scales: Any
    scale_columns: Any
    global_scales: Any
    ends: Any
    group_count: Any
    depth: Any
    token_count: Any
    arranged: Any
    alarm: Any
    """A byte that is set if the product's kernel cannot take some value."""


class Reader:
    """The start of a kernel that reads one token."""

    def __init__(self, tokens: Tokens) -> None:
        self.k = k = Kernel()
        self.a = a = k.arguments(Arguments)
        self._tokens, self._row = tokens, a.data + k.task * a.row_bytes

    def emit(self, body: Callable[[], None]) -> str:
        """Emit `body` for the tokens that are in a group."""
        k, a = self.k, self.a
        with k.when(k.task < k.load(a.ends + (a.group_count - 1) * 8, I64)):
            if isinstance(self._tokens, Coded):
                self._find_scales(self._tokens)
            body()
        return k.finish()

    def _find_scales(self, tokens: Coded) -> None:
        k, a, group = self.k, self.a, self.k.variable(self.k.constant(I64, 0))
        spans = [spans for spans in (tokens.spans, tokens.outer_spans) if spans is not None]
        if tokens.has_groups and any(rows is None for rows, _ in spans):
            with k.repeat(lambda: k.load(a.ends + group.value * 8, I64) <= k.task):
                group.value += 1
        row, *outer_row = (group.value if rows is None else k.task for rows, _ in spans)
        self._scales = a.scales + row * a.scale_columns * tokens.format.scale_dtype.itemsize
        self.global_scale = k.load(a.global_scales + outer_row[0] * 4, F32) if outer_row else None

    def elements(self, column: Value, lanes: int, count: Value | None = None) -> Value:
        """The float32 values before any scale."""
        k, tokens = self.k, self._tokens
        if not isinstance(tokens, Coded):
            return floats.widen(floats.load_bits(k, self._row, column, tokens, lanes, count), tokens)
        element = tokens.format.grid
        return codes.decode(
            k, codes.load_codes(k, self._row, column, element.storage_bits, lanes, count), element
        )

    def block_scale(self, column: Value) -> Value:
        assert isinstance(self._tokens, Coded)
        format, span = self._tokens.format, self._tokens.spans.columns
        address = self._scales + (0 if span is None else column // span * format.scale_dtype.itemsize)
        return scales.value(self.k, self.k.load(address, scales.stored_type(format)), format)

    def scale(self, column: Value) -> Value:
        scale = self.block_scale(column)
        return scale if self.global_scale is None else scale * self.global_scale

    def values(self, column: Value, count: Value | None = None) -> Value:
        """One that would saturate is not finite, and so neither is its product."""
        elements = self.elements(column, LANES, count)
        return elements * self.scale(column) if isinstance(self._tokens, Coded) else elements


def float32_source(tokens: Tokens, gain: float, phases: int) -> str:
    """Rows of float32, times `gain`. Each of `phases` neighbouring vectors gets every `phases`-th value."""
    reader = Reader(tokens)
    k, a = reader.k, reader.a

    def run(column: Value, count: Value | None) -> None:
        values = [reader.values(column + i * LANES, count) * gain for i in range(phases)]
        while len(values) > 1:
            values = [low.joined(high) for low, high in zip(values[::2], values[1::2], strict=True)]
        ordered = values[0].take([lane * phases + phase for phase in range(phases) for lane in range(LANES)])
        k.store(a.arranged + (k.task * a.depth + column) * 4, ordered, None if count is None else count * 4)

    def whole_runs() -> None:
        with k.loop(0, a.depth, phases * LANES) as column:
            run(column, None)

    return reader.emit(whole_runs if phases > 1 else lambda: k.vectors(0, a.depth, LANES, run))


def keeps_scale_apart(tokens: Coded) -> bool:
    """Whether `bfloat16_source` leaves the scale to the token's factor, as it does a global scale."""
    return tokens.spans.columns is None and tokens.outer_spans is None and not tokens.format.is_mx


def bfloat16_source(tokens: Tokens) -> str:
    """A float32 factor for each token, and then rows of bfloat16, in which the values must be exact."""
    reader = Reader(tokens)
    k, a = reader.k, reader.a

    def body() -> None:
        factor, is_scaled = k.constant(F32, 1), isinstance(tokens, Coded) and not keeps_scale_apart(tokens)
        if isinstance(tokens, Coded) and not is_scaled:
            factor = reader.block_scale(k.constant(I64, 0))
        elif is_scaled and reader.global_scale is not None:
            factor = reader.global_scale
        k.store(a.arranged + k.task * 4, factor)
        with k.loop(0, a.depth, LANES) as column:
            values = reader.elements(column, LANES)
            values = values * reader.block_scale(column) if is_scaled else values
            size = values.abs()
            # The dot product flushes subnormal terms, and knows nothing of values that saturate.
            is_safe = (size.equals(0) | (size >= SMALLEST_SAFE)) & (size * factor.abs() <= LARGEST)
            with k.when(~is_safe.all()):
                k.store(a.alarm, k.constant(I8, 1))
            address = a.arranged + a.token_count * 4 + (k.task * a.depth + column) * 2
            k.store(address, (values.view(I32) >> 16).to(floats.bits_type(torch.bfloat16)))

    return reader.emit(body)
