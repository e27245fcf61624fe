"""What a backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.encoding import Encoding
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor


class Backend(ABC):
    """Kernels for the primitives.

    They get real tensors whose shapes are checked, of at least two dimensions and blocked along
    one of the last two. Group sizes on the CPU are checked too. Results are new, contiguous tensors.
    """

    name: str
    device_type: str | None
    """The device that it serves, or None for any."""

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        """Why there is no kernel for this call, or None. Reads shapes and types, never values."""
        return None

    @abstractmethod
    def quantize(
        self, x: torch.Tensor, groups: Groups | None, encodings: Sequence[Encoding]
    ) -> list[QuantizedTensor]: ...

    @abstractmethod
    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        """Decode an untransposed value."""

    @abstractmethod
    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """`[..., M, K] x [..., K, N]`, with broadcasting."""

    @abstractmethod
    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        """`[T, K] x [G, K, N] -> [T, N]`, or `[K, T] x [T, N] -> [G, K, N]`."""
