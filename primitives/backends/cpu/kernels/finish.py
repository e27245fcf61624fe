"""The kernel that scales the sums of a product by column and by row, and rounds them."""

from typing import Any, NamedTuple

import torch

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, Value
from mxarray.primitives.backends.cpu.kernels import floats
from mxarray.primitives.backends.cpu.kernels.tiles import LANES


class Arguments(NamedTuple):
    """A task is one row."""

    sums: Any
    sums_stride: Any
    out: Any
    out_stride: Any
    width: Any
    row_scales: Any
    column_scales: Any


def source(sums_dtype: torch.dtype, dtype: torch.dtype) -> str:
    k = Kernel()
    a, size = k.arguments(Arguments), dtype.itemsize
    sums, out = a.sums + k.task * a.sums_stride * sums_dtype.itemsize, a.out + k.task * a.out_stride * size
    row_scale = k.load(a.row_scales + k.task * 4, F32)

    def body(column: Value, count: Value | None) -> None:
        if sums_dtype == torch.int32:
            values = floats.load_bits(k, sums, column, torch.float32, LANES, count).to(F32)
        else:
            values = floats.widen(floats.load_bits(k, sums, column, sums_dtype, LANES, count), sums_dtype)
        scales = floats.load_bits(k, a.column_scales, column, torch.float32, LANES, count).view(F32)
        result = floats.narrow(values * scales * row_scale, dtype, any_nan=True)
        k.store(out + column * size, result, None if count is None else count * size)

    k.vectors(0, a.width, LANES, body)
    return k.finish()
