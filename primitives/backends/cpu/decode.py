"""Runs the decoding kernel, on a whole tensor or on a window of one matrix."""

import ctypes
import functools
import math

import torch

from mxarray.core import blocking
from mxarray.core.formats import Format
from mxarray.core.tensor import QuantizedTensor
from mxarray.core.torch_internals import materialized
from mxarray.primitives import layouts
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import decode as kernel

_TASK_ELEMENTS = 1 << 15


@functools.cache
def _kernel(format: Format, axis: int, c0: int | None, dtype: torch.dtype, watch: bool) -> int:
    return compiler.load(kernel.source(format, axis, c0, dtype, watch))


class Decoder:
    """An untransposed quantized tensor, as a flat stack of matrices."""

    def __init__(self, q: QuantizedTensor) -> None:
        q = layouts.with_scale_layout(layouts.tiled(q, q.layout), "plain")
        self._format, self._axis, self._c0 = q.format, q.axis, q.layout.c0
        self._matrix_bytes = math.prod(q.data.shape[q.ndim - 2 :])
        self._tile_column_bytes = math.prod(q.data.shape[q.ndim - 1 :])
        self._data, self._scales = materialized(q.data), materialized(q.scales)
        self._live = self._rows = q.shape[-2]
        self._index = None
        if q.groups is not None:
            self._live = int(q.groups.ends[-1])
            if q.axis == -2:
                self._index = blocking.scale_index(self._rows, q.format.block, q.groups, q.device)

    def decode(self, out: torch.Tensor, matrix: int, top: int, left: int, watch: bool = False) -> bool:
        """Fill `out` from matrix number `matrix` on, starting at row `top` and at `left`, a multiple of 32.

        With `watch`, returns False if some value is unsafe in a bfloat16 GEMM.
        """
        if out.numel() == 0:
            return True
        height, width = out.shape[-2:]
        row_bytes, (scale_rows, scale_columns) = self._data.shape[-1], self._scales.shape[-2:]
        band = max(1, _TASK_ELEMENTS // width)
        bands, alarm = -(-height // band), ctypes.c_bool()
        arguments = kernel.Arguments(
            data=self._data.data_ptr() + matrix * self._matrix_bytes,
            scales=self._scales.data_ptr() + matrix * scale_rows * scale_columns,
            out=out.data_ptr(),
            matrix_bytes=self._matrix_bytes,
            tile_column_bytes=self._tile_column_bytes,
            row_bytes=row_bytes,
            scale_rows=scale_rows,
            scale_columns=scale_columns,
            scale_index=0 if self._index is None else self._index.data_ptr(),
            live_rows=self._live,
            top=top,
            bottom=top + height,
            left=left,
            right=left + width,
            out_stride=out.stride(-2),
            band=band,
            band_count=bands,
            alarm=ctypes.addressof(alarm),
        )
        code = _kernel(self._format, self._axis, self._c0, out.dtype, watch)
        launch([(code, arguments)], math.prod(out.shape[:-2]) * bands, out.numel())
        return not alarm.value


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out = memory.empty(q.shape, dtype)
    Decoder(q).decode(out, 0, 0, 0)
    return out
