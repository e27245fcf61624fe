"""Runs the decoding kernel, on a whole tensor or on a window of one matrix."""

import ctypes
import math
import operator
from collections.abc import Sequence

import torch

from mxarray.core.layouts import ND
from mxarray.core.tensor import QuantizedTensor, geometry
from mxarray.core.torch_internals import materialized
from mxarray.primitives import layouts
from mxarray.primitives.backends.base import Decode
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.jit.program import Job, Program, later
from mxarray.primitives.backends.cpu.kernels import decode as kernel
from mxarray.primitives.backends.cpu.kernels.tiles import MATRIX
from mxarray.primitives.backends.cpu.passes import Grid, spans_of

_TASK_ELEMENTS = 1 << 15
_parts = operator.attrgetter("data", "scales", "zero_point", "global_scale")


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
        self._row_bytes = q.data.shape[-1]
        self._parts = [None if part is None else materialized(part) for part in _parts(q)]
        self._live = q.shape[-2] if q.groups is None else int(q.groups.ends[-1])
        self._grid = Grid(geometry(q))
        self._global_grid = self._grid if q.global_scale is None else Grid(geometry(q).outer)
        self._outer_spans = MATRIX if q.global_scale is None else spans_of(geometry(q).outer)

    def decode(self, out: torch.Tensor, matrix: int, top: int, left: int, watch: bool = False) -> bool:
        """Fill `out` from matrix number `matrix` on, starting at row `top` and at `left`, a multiple of 32.

        With `watch`, returns False if some value is unsafe in a bfloat16 GEMM.
        """
        if out.numel() == 0:
            return True
        alarm = ctypes.c_bool()
        addresses = [*map(memory.address, self._parts), out.data_ptr()]
        launch(*self.job(out, addresses, (matrix, top, left), ctypes.addressof(alarm) if watch else 0))
        return not alarm.value

    def job(
        self, out: torch.Tensor, addresses: Sequence[int], start: tuple[int, int, int], alarm: int
    ) -> Job:
        """`addresses` are those of the four parts and of the output. `out` gives its layout and dtype."""
        (height, width), (matrix, top, left) = out.shape[-2:], start
        band = max(1, _TASK_ELEMENTS // width)
        bands = -(-height // band)
        arguments = kernel.Arguments(
            data=addresses[0],
            scales=addresses[1],
            zero_points=addresses[2],
            global_scales=addresses[3],
            out=addresses[4],
            matrix_bytes=self._matrix_bytes,
            tile_column_bytes=self._tile_column_bytes,
            row_bytes=self._row_bytes,
            first_matrix=matrix,
            live_rows=self._live,
            top=top,
            bottom=top + height,
            left=left,
            right=left + width,
            out_stride=out.stride(-2),
            band=band,
            band_count=bands,
            alarm=alarm,
        )
        code = compiler.kernel(kernel.source, *self._kind, out.dtype, alarm != 0, self._outer_spans)
        step = code, (*self._grid.arguments, *self._global_grid.arguments, *arguments)
        return Job([step], math.prod(out.shape[:-2]) * bands, out.numel())


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out = memory.empty(q.shape, dtype)
    Decoder(q).decode(out, 0, 0, 0)
    return out


def plan(q: QuantizedTensor, dtype: torch.dtype) -> Decode | None:
    """For a value without groups whose parts the kernel reads as they are."""
    is_plain = q.groups is None and q.layout == ND and q.scale_layout == "plain" and q.data.numel() > 0
    if not (is_plain and all(part is None or part.is_contiguous() for part in _parts(q))):
        return None
    like = torch.empty(q.shape, dtype=dtype, device="meta")
    program = Program([Decoder(q).job(like, [later(number) for number in range(5)], (0, 0, 0), 0)])
    allocate = memory.allocator(q.shape, dtype)

    def run(q: QuantizedTensor) -> torch.Tensor:
        out = allocate()
        program(*map(memory.address, _parts(q)), out.data_ptr())
        return out

    return run
