"""Runs the decoding kernel, on a whole tensor or on a window of one matrix."""

import ctypes
import math

import torch

from mxarray.core.tensor import QuantizedTensor, geometry
from mxarray.core.torch_internals import materialized
from mxarray.primitives import layouts
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import decode as kernel
from mxarray.primitives.backends.cpu.kernels.tiles import MATRIX
from mxarray.primitives.backends.cpu.passes import Grid, spans_of

_TASK_ELEMENTS = 1 << 15


class Decoder:
    """An untransposed quantized tensor, as a flat stack of matrices."""

    def __init__(self, q: QuantizedTensor) -> None:
        q = layouts.with_scale_layout(layouts.tiled(q, q.layout), "plain")
        self._kind = (
            q.format,
            spans_of(geometry(q)),
            q.layout.c0,
            q.zero_point is not None,
            q.global_scale is not None,
        )
        self._matrix_bytes = math.prod(q.data.shape[q.ndim - 2 :])
        self._tile_column_bytes = math.prod(q.data.shape[q.ndim - 1 :])
        self._data, self._scales = materialized(q.data), materialized(q.scales)
        self._zero_points = None if q.zero_point is None else materialized(q.zero_point)
        self._live = q.shape[-2] if q.groups is None else int(q.groups.ends[-1])
        self._global_scales = None if q.global_scale is None else materialized(q.global_scale)
        self._grid = Grid(geometry(q))
        self._global_grid = self._grid if q.global_scale is None else Grid(geometry(q).outer)
        self._outer_spans = MATRIX if q.global_scale is None else spans_of(geometry(q).outer)

    def decode(self, out: torch.Tensor, matrix: int, top: int, left: int, watch: bool = False) -> bool:
        """Fill `out` from matrix number `matrix` on, starting at row `top` and at `left`, a multiple of 32.

        With `watch`, returns False if some value is unsafe in a bfloat16 GEMM.
        """
        if out.numel() == 0:
            return True
        height, width = out.shape[-2:]
        band = max(1, _TASK_ELEMENTS // width)
        bands, alarm = -(-height // band), ctypes.c_bool()
        arguments = kernel.Arguments(
            data=self._data.data_ptr(),
            scales=self._scales.data_ptr(),
            out=out.data_ptr(),
            matrix_bytes=self._matrix_bytes,
            tile_column_bytes=self._tile_column_bytes,
            row_bytes=self._data.shape[-1],
            zero_points=memory.address(self._zero_points),
            global_scales=memory.address(self._global_scales),
            first_matrix=matrix,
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
        code = compiler.kernel(kernel.source, *self._kind, out.dtype, watch, self._outer_spans)
        launch(
            [(code, (*self._grid.arguments, *self._global_grid.arguments, *arguments))],
            math.prod(out.shape[:-2]) * bands,
            out.numel(),
        )
        return not alarm.value


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out = memory.empty(q.shape, dtype)
    Decoder(q).decode(out, 0, 0, 0)
    return out
