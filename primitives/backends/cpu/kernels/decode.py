"""The decoding kernel. It fills a window of each matrix, so it serves `dequantize` and GEMM panels alike."""

import math
from typing import Any, NamedTuple

import torch

from mxarray.formats import Element, Format
from mxarray.formats.scaling import LARGEST
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I1, I8, I32, Value
from mxarray.primitives.backends.cpu.kernels import codes, floats, lanes16, scales
from mxarray.primitives.backends.cpu.kernels.tiles import MATRIX, ScaleReader, Spans

# A bfloat16 GEMM flushes subnormal operands and products. Between these bounds there are none.
SMALLEST_SAFE, _LARGEST_SAFE = 2.0**-63, 2.0**127


class Arguments(NamedTuple):
    data: Any
    scales: Any
    out: Any
    matrix_bytes: Any
    tile_column_bytes: Any
    """The distance between neighbouring tiles of a row. Only NZ data has them."""
    row_bytes: Any
    zero_points: Any
    global_scales: Any
    first_matrix: Any
    live_rows: Any
    """Rows from here on decode to zero."""
    top: Any
    bottom: Any
    left: Any
    """A multiple of 32."""
    right: Any
    out_stride: Any
    band: Any
    """Rows a task."""
    band_count: Any
    alarm: Any
    """A watching kernel sets this byte if a value is unsafe in a bfloat16 GEMM."""


def two_scales(scale: Value, outer: Value) -> Value:
    result: Value = (scale * outer).min(LARGEST).max(-LARGEST)
    return result


def saturated(elements: Value, scaled: Value, element: Element, limit: float) -> Value:
    """Only an infinite element gives an infinite value."""
    values = scaled.min(limit).max(-limit)
    if any(math.isinf(element.value(code)) for code in range(1 << element.bits)):
        return elements.abs().equals(math.inf).where(scaled, values)
    return values


def source(
    format: Format,
    spans: Spans,
    c0: int | None,
    has_zero_point: bool,
    has_global_scale: bool,
    dtype: torch.dtype,
    watch: bool,
    outer_spans: Spans = MATRIX,
) -> str:
    k = Kernel()
    reader, global_reader, a = (
        ScaleReader(k, spans),
        ScaleReader(k, outer_spans),
        k.arguments(Arguments),
    )
    element, lanes, size = format.grid, spans.lanes, dtype.itemsize
    limit = torch.finfo(dtype).max if dtype.is_floating_point else 128
    matrix, top = k.task // a.band_count, a.top + k.task % a.band_count * a.band
    is_wide = dtype in (torch.bfloat16, torch.float32) and not has_global_scale
    narrow, smallest = lanes16.element_of(format) if is_wide else None, SMALLEST_SAFE if watch else 2.0**-126
    unsafe = k.variable(k.constant(I1, 0, lanes))

    with k.loop(top, (top + a.band).min(a.bottom)) as row:
        out = a.out + (matrix * (a.bottom - a.top) + row - a.top) * a.out_stride * size
        with k.when(row >= a.live_rows):
            k.clear(out, (a.right - a.left) * size)
        with k.when(row < a.live_rows):
            start = reader.start(a.first_matrix + matrix, row)
            if has_global_scale:
                outer_start = global_reader.start(a.first_matrix + matrix, row)
                of_row = k.load(a.global_scales + outer_start * 4, F32)
            data = a.data + (a.first_matrix + matrix) * a.matrix_bytes + row * a.row_bytes

            def body(column: Value, count: Value | None) -> None:
                run, offset = (
                    (data, column) if c0 is None else (data + column // c0 * a.tile_column_bytes, column % c0)
                )
                found = codes.load_codes(k, run, offset, element.storage_bits, lanes, count)
                target, length = out + (column - a.left) * size, None if count is None else count * size
                if narrow is None:
                    k.store(target, in_float32(found, column, count), length)
                    return
                byte = reader.load(a.scales, I8, start, column, count)
                ordinary = lanes16.is_ordinary(byte, narrow, smallest, _LARGEST_SAFE).all()
                ordinary &= lanes16.is_number(found, narrow).all()
                with k.when(ordinary):
                    bits = lanes16.decode(found, byte, narrow)
                    k.store(target, bits if size == 2 else bits.to(I32) << 16, length)
                with k.when(~ordinary):
                    k.store(target, in_float32(found, column, count), length)

            def in_float32(found: Value, column: Value, count: Value | None) -> Value:
                elements = codes.decode(k, found, element)
                if has_zero_point:
                    elements -= reader.load(a.zero_points, I8, start, column, count).to(F32)
                scale = reader.load(a.scales, scales.stored_type(format), start, column, count)
                scale = scales.value(k, scale, format)
                if has_global_scale:
                    outer = of_row
                    if outer_spans.columns is not None:
                        outer = global_reader.load(a.global_scales, F32, outer_start, column, count)
                    scale = two_scales(scale, outer)
                if format.scale_dtype.is_floating_point or has_global_scale:
                    scale = floats.plain_nan(scale)
                exact = elements * scale
                values = saturated(elements, exact, element, limit)
                if watch:
                    tiny = (exact.abs() < SMALLEST_SAFE) & exact.differs(0)
                    unsafe.value |= tiny | (exact.abs() > _LARGEST_SAFE)
                    return (values.view(I32) >> 16).to(floats.bits_type(dtype))  # exact, unless unsafe
                return floats.narrow(values, dtype)

            k.vectors(a.left, a.right, lanes, body)
    if watch:
        with k.when(unsafe.value.largest()):
            k.store(a.alarm, k.constant(I8, 1))
    return k.finish()
