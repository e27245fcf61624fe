"""Products of a few tokens with a packed weight, which is decoded in registers.

A chunk is 16 words of 16 bits. A phase takes the code at one position in every word, so its lanes hold every
second or fourth element. The tokens or the sums are arranged to match.
"""

import math

import torch

from mxarray.formats import Element, Integer, Minifloat
from mxarray.primitives.backends.cpu.jit.kernel import Variable
from mxarray.primitives.backends.cpu.jit.vector import F16, F32, I8, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels import scales, tables
from mxarray.primitives.backends.cpu.kernels.shares import Share, Strip, Weight
from mxarray.primitives.backends.cpu.kernels.tiles import LANES as SCALE_LANES

LANES = 16
MOST_TOKENS = 4
"""Of one piece. They share one decoding."""
MOST_SCALES = 4096
"""In one row of a strip."""
_ROW_BLOCK, _WIDEST_STRIP = 32, 1024


def phases(element: Element) -> int:
    return 16 // element.bits


def decodes(element: Element) -> bool:
    """Whether a shift and a mask turn a code into an integer, a half-precision float or a short index."""
    if tables.takes(element):
        return element.bits == element.storage_bits and element.bits in (2, 4)
    if type(element) is Minifloat and element.signed:
        fits = element.specials in ("none", "nan") and element.exponent_bits < 5
        return element.bits in (4, 8) and (fits or (element.exponent_bits, element.specials) == (5, "ieee"))
    return type(element) is Integer and element.bits in (2, 4, 8)


def gain(element: Element) -> float:
    """What that leaves to be multiplied into the tokens."""
    if tables.takes(element):
        return 1.0
    return 2.0 ** (15 - element.bias) if isinstance(element, Minifloat) else element.value(1)


class _FewRows(Share):
    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        self.format, self.element, self.phases = weight.format, weight.format.grid, phases(weight.format.grid)
        (self.row_span, self.column_span), self.chunk = weight.spans, LANES * self.phases
        self.scales = self.k.buffer((MOST_SCALES + SCALE_LANES) * 4)
        self.totals = self.k.buffer(MOST_TOKENS * _WIDEST_STRIP * 4)
        self.largest = self.k.variable(self.k.constant(I8, 0, 2 * LANES))

    def emit(self) -> str:
        k, transposed = self.k, self.weight.transposed
        body = self.dot if transposed else self.axpy
        with self.strips(LANES if transposed else max(64, self.chunk), lambda _: _WIDEST_STRIP) as strip:
            k.clear(self.totals, (strip.end - strip.first) * _WIDEST_STRIP * 4)
            k.batches(strip.first, strip.end, MOST_TOKENS, lambda tokens: body(strip, tokens))
            with k.loop(strip.first, strip.end) as token:
                self.write_row(strip, token)
        if self.has_nan_codes:  # they were read as numbers
            self.raise_alarm(self.largest.value.largest().equals(0x7F))
        return k.finish()

    def total(self, strip: Strip, token: Value, column: Value) -> Value:
        address: Value = self.totals + ((token - strip.first) * _WIDEST_STRIP + column - strip.left) * 4
        return address

    def write_row(self, strip: Strip, token: Value) -> None:
        count = 1 if self.weight.transposed else self.phases
        order = [phase * LANES + lane for lane in range(LANES) for phase in range(count)]

        def body(column: Value, some: Value | None) -> None:
            sums = self.k.load(self.total(strip, token, column), F32, len(order))
            self.write(strip.group, token, column, sums.take(order), some)

        self.k.vectors(strip.left, strip.right, len(order), body)

    @property
    def has_nan_codes(self) -> bool:
        return type(self.element) is Minifloat and self.element.specials == "nan"

    def words(self, address: Value, watch: bool = True) -> Value:
        words = self.k.load(address, I16, LANES)
        if self.has_nan_codes and watch:
            self.largest.value = self.largest.value.max(words.view(I8) & 0x7F)
        return words

    def phase(self, words: Value, number: int) -> Value:
        element = self.element
        if tables.takes(element):
            return tables.decode(self.k, words >> element.bits * number, element)
        top = words << 16 - element.bits * (number + 1)
        if not isinstance(element, Minifloat):
            return top.shift_signed(16 - element.bits).to(I32, signed=True).to(F32)
        fields = (1 << element.bits - 1) - 1 << 10 - element.mantissa_bits
        return (top.shift_signed(5 - element.exponent_bits) & fields - 0x8000).view(F16).to(F32)

    def read_scales(self, group: Value, row: Value, first: Value, total: Value) -> None:
        """Decode `total` scales of a stored row onto the stack."""
        k, size = self.k, self.format.scale_dtype.itemsize
        source = self.scale_row(group, row) + first * size

        def body(i: Value, count: Value | None) -> None:
            values = k.load(
                source + i * size,
                scales.stored_type(self.format),
                SCALE_LANES,
                None if count is None else count * size,
            )
            values = scales.value(k, values, self.format)
            k.store(self.scales + i * 4, self.times_global_scale(values, group))

        k.vectors(0, total, SCALE_LANES, body)

    def zeros(self, count: int) -> list[Variable]:
        return [self.k.variable(self.k.constant(F32, 0, LANES)) for _ in range(count)]

    def dot(self, strip: Strip, tokens: list[Value]) -> None:
        """The weight is stored `[N, K]`. Each token comes in the order of the phases."""
        k, a, span = self.k, self.a, self.column_span
        with k.loop(strip.left, strip.right) as row:
            self.read_scales(strip.group, row, row * 0, a.scale_columns)
            source, sums = (
                self.matrix(strip.group) + row * a.depth // self.phases * 2,
                self.zeros(len(tokens)),
            )
            xs = [a.tokens + token * a.depth * 4 for token in tokens]
            with k.loop(0, a.depth // self.chunk) as number:
                words, column = self.words(source + number * 2 * LANES), number * self.chunk
                k.prefetch(source + number * 2 * LANES + 2048)
                if span is None or span >= self.chunk:
                    scale = k.load(self.scales + (0 if span is None else column // span * 4), F32)
                else:
                    scale = k.load(self.scales + column // span * 4, F32, self.chunk // span)
                    scale = scale.take([lane * self.phases // span for lane in range(LANES)])
                inputs = [
                    [k.load(x + (column + i * LANES) * 4, F32, LANES) for i in range(self.phases)] for x in xs
                ]
                self.add_chunk(sums, [self.phase(words, i) for i in range(self.phases)], inputs, scale)
            for token, total in zip(tokens, sums, strict=True):
                k.store(self.total(strip, token, row), total.value.sum())

    def add_chunk(
        self, sums: list[Variable], weights: list[Value], inputs: list[list[Value]], scale: Value
    ) -> None:
        """The scale goes on each token's sum or on each phase, whichever are fewer."""
        scales_sums = len(sums) < self.phases
        weights = weights if scales_sums else [weight * scale for weight in weights]
        for total, xs in zip(sums, inputs, strict=True):
            partial = weights[0] * xs[0] if scales_sums else total.value.plus_product(weights[0], xs[0])
            for weight, x in zip(weights[1:], xs[1:], strict=True):
                partial = partial.plus_product(weight, x)
            total.value = total.value.plus_product(partial, scale) if scales_sums else partial

    def axpy(self, strip: Strip, tokens: list[Value]) -> None:
        """The weight is stored `[K, N]`. The totals come in the order of the phases."""
        k, a, row_bytes = self.k, self.a, self.a.width // self.phases * 2
        block, at_once = (
            math.gcd(self.row_span or _ROW_BLOCK, _ROW_BLOCK),
            min(MOST_TOKENS // len(tokens), self.phases),
        )
        xs = [a.tokens + token * a.depth * 4 for token in tokens]
        with k.loop(0, a.depth, block) as top:
            span = self.column_span
            first, total = (
                (top * 0, top * 0 + 1)
                if span is None
                else (strip.left // span, (strip.right - 1) // span - strip.left // span + 1)
            )
            self.read_scales(strip.group, top, first, total)
            with k.loop(strip.left, strip.right, self.chunk) as column:
                for start in range(0, self.phases, at_once):
                    some = range(start, start + at_once)
                    sums = {phase: self.zeros(len(tokens)) for phase in some}
                    with k.loop(top, (top + block).min(a.depth)) as row:
                        address = self.matrix(strip.group) + row * row_bytes + column // self.phases * 2
                        words, factors = (
                            self.words(address, start == 0),
                            [k.load(x + row * 4, F32) for x in xs],
                        )
                        if start == 0:
                            k.prefetch(address + block * row_bytes)
                        for phase in some:
                            values = self.phase(words, phase)
                            for partial, factor in zip(sums[phase], factors, strict=True):
                                partial.value = partial.value.plus_product(values, factor)
                    for phase in some:
                        scale = self.column_scales(column, first, phase)
                        for token, partial in zip(tokens, sums[phase], strict=True):
                            slot = self.total(strip, token, column + phase * LANES)
                            k.store(slot, k.load(slot, F32, LANES).plus_product(partial.value, scale))

    def column_scales(self, column: Value, first: Value, phase: int) -> Value:
        span = self.column_span
        if span is None or span >= self.chunk:
            return self.k.load(self.scales + (0 if span is None else (column // span - first) * 4), F32)
        values = self.k.load(self.scales + (column // span - first) * 4, F32, self.chunk // span)
        return values.take([(lane * self.phases + phase) // span for lane in range(LANES)])


def source(weight: Weight, dtype: torch.dtype) -> str:
    return _FewRows(weight, dtype).emit()
