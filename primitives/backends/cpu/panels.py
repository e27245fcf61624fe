"""Pieces of a product's operand, decoded into scratch space for torch's GEMM."""

import math

import torch

from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.decode import Decoder


def _is_plain_int8(q: QuantizedTensor) -> bool:
    return q.format.element.bits == 8 and q.layout == ND and q.groups is None and q.data.is_contiguous()


class Panels:
    """An operand as a flat stack of matrices. A panel is valid until the next of its dtype is taken."""

    def __init__(self, name: str, operand: Operand, dtype: torch.dtype) -> None:
        if dtype == torch.int8 and isinstance(operand, QuantizedTensor) and _is_plain_int8(operand):
            codes = operand.data.view(torch.int8)
            operand = codes.mT if operand.transposed else codes
        self._name, self._operand = name, operand
        if isinstance(operand, QuantizedTensor):
            self._decoder = Decoder(stored(operand))
        else:
            self._matrices = operand.reshape(math.prod(operand.shape[:-2]), *operand.shape[-2:])

    def take(self, matrix: int, rows: range, columns: range, dtype: torch.dtype) -> torch.Tensor:
        """A window in `dtype`, or in float32 if its values are unsafe in a bfloat16 GEMM."""
        if not isinstance(self._operand, QuantizedTensor):
            window = self._matrices[matrix, rows.start : rows.stop, columns.start : columns.stop]
            return self.converted(window, dtype)
        transposed = self._operand.transposed
        down, across = (columns, rows) if transposed else (rows, columns)
        skip = across.start % 32
        panel = memory.scratch(self._name, len(down), skip + len(across), dtype)
        if not self._decoder.decode(panel, matrix, down.start, across.start - skip, dtype == torch.bfloat16):
            return self.take(matrix, rows, columns, torch.float32)
        panel = panel[:, skip:] if skip else panel
        return panel.mT if transposed else panel

    def converted(self, panel: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if panel.dtype == dtype:
            return panel
        if panel.stride(0) < panel.stride(1):
            return memory.scratch(self._name, panel.shape[1], panel.shape[0], dtype).copy_(panel.mT).mT
        return memory.scratch(self._name, panel.shape[0], panel.shape[1], dtype).copy_(panel)
