"""What a backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core.blocks import matrix_maxima
from mxarray.core.groups import Groups
from mxarray.core.layouts import Layout
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Element, Format, Minifloat, hif8, int4, int8
from mxarray.formats.format import Scale
from mxarray.formats.request import Encoding, Request
from mxarray.primitives import factors

PRODUCTS = ("matmul", "requantized_matmul", "grouped_matmul")

Quantize = Callable[[torch.Tensor, Groups | None, Sequence[Request]], list[QuantizedTensor]]
"""A planned quantization."""

Multiply = Callable[[Operand, Operand, Groups | None], torch.Tensor]
"""A planned product."""


Decode = Callable[[QuantizedTensor], torch.Tensor]
Sort = Callable[[torch.Tensor], tuple[list[torch.Tensor], int]]
Sum = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class Repertoire(NamedTuple):
    """What a backend's kernels were written for. A subclass of a listed type is not that type."""

    primitives: Collection[str]
    has_element: Callable[[Element], bool]
    scales: Collection[tuple[Scale, str | int | None]] | Callable[[Format], bool]
    """Pairs of a format's `scale` and `outer`, or a test of them."""
    takes_given_outer: bool = False

    def _has_scales(self, format: Format) -> bool:
        return self.scales(format) if callable(self.scales) else (format.scale, format.outer) in self.scales

    def refusal(
        self, name: str, primitive: str, operands: Sequence[object], encodings: Sequence[Encoding]
    ) -> str | None:
        if primitive not in self.primitives:
            return f"the {name} backend has no kernel for it"
        formats = [q.format for q in operands if isinstance(q, QuantizedTensor)]
        for format in (*formats, *(encoding.format for encoding in encodings)):
            if not self._has_scales(format) or not self.has_element(format.element):
                return f"the {name} backend has no kernel for {format}"
        if any((e.is_outer_given and not self.takes_given_outer) or e.scale_rule == "mse" for e in encodings):
            return f"the {name} backend has no kernel for a given global scale or a scale search"
        return None


def is_ordinary(element: Element) -> bool:
    """A signed minifloat, INT4, INT8 or HiFloat8."""
    return element.signed if type(element) is Minifloat else element in (int4, int8, hif8)


class Backend(ABC):
    """Kernels for the primitives.

    They get real tensors whose shapes are checked, of at least two dimensions and blocked along
    one of the last two, in any layout. Group sizes on the CPU are checked too.
    Results are new, contiguous tensors.
    """

    name: str
    device_type: str | None
    """The device that it serves, or None for any."""
    leaves_gaps = False
    """Whether its quantizers leave arbitrary bytes between groups and past the last one."""

    def refusal(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        """Why there is no kernel for this call, or None. Reads shapes and types, never values."""
        return None

    def emulation(self, primitive: str, *operands: Any, **params: Any) -> str | None:
        """Why this call would be emulated, here or after a refusal, or None if it has a kernel of its own."""
        return self.refusal(primitive, *operands, **params)

    def scale_layout(self, format: Format) -> str:
        """The layout of the scales that `quantize` returns."""
        return "plain"

    def as_weight(self, w: QuantizedTensor, partner: Format | None) -> QuantizedTensor:
        """`w`, laid out so that products with a left operand in `partner` take it as it is."""
        return w

    def has_tiles(self, q: QuantizedTensor, layout: Layout) -> bool:
        """Whether the device can keep the codes of `q` in `layout` behind a tensor of row-major shape."""
        return False

    def to_device_tiles(self, q: QuantizedTensor, layout: Layout) -> torch.Tensor:
        """The row-major codes of `q` in such storage."""
        raise NotImplementedError

    def from_device_tiles(self, q: QuantizedTensor) -> torch.Tensor:
        """The reverse. A device without such storage got the codes through a copy, which undid the tiles."""
        return q.data.clone()

    @abstractmethod
    def quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> list[QuantizedTensor]: ...

    def quantize_with_amax(
        self, x: torch.Tensor, groups: Groups | None, request: Request
    ) -> tuple[QuantizedTensor, torch.Tensor]:
        """Also the `matrix_maxima` of `x`, which may be NaN in place of infinite."""
        return self.quantize(x, groups, [request])[0], matrix_maxima(x, groups)

    def quantize_gradients(
        self, x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
    ) -> list[torch.Tensor]:
        """See `primitives/quantize_gradients.py`. A backend that refuses it need not have this."""
        raise NotImplementedError

    def plan_quantize(
        self, x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
    ) -> Quantize | None:
        """`quantize` with all planning done, or None if every call must be checked and chosen anew.

        It serves all calls of the same signatures, whatever their values, routing and number of threads.
        It holds none of these arguments' memory.
        """
        return None

    def plan_product(
        self, a: Operand, b: Operand, groups: Groups | None, dtype: torch.dtype
    ) -> Multiply | None:
        """The same for the `matmul` of two matrices without a bias, or with groups for `grouped_matmul`."""
        return None

    def plan_dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> Decode | None:
        """The same for `dequantize`."""
        return None

    def plan_sort(self, ids: torch.Tensor, count: int) -> Sort:
        """See `routing.py`. Only a device with kernels for it has this and the next.

        The plan gives the three tensors of a `Routing`, and the largest id.
        """
        raise NotImplementedError

    def plan_sum(
        self, rows: torch.Tensor, ends: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None
    ) -> Sum:
        raise NotImplementedError

    def rotate(
        self, x: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int, inverse: bool
    ) -> torch.Tensor:
        """The Hadamard transform of the size of `signs`. A backend that refuses it need not have this."""
        raise NotImplementedError

    def clipped(self, x: torch.Tensor, q: QuantizedTensor, slack: float) -> torch.Tensor:
        """See `primitives/clipping.py`. Only a device with kernels for it has this and the next."""
        raise NotImplementedError

    def pulled_back(
        self, g: torch.Tensor, mask: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int
    ) -> torch.Tensor:
        raise NotImplementedError

    def mla_prolog(self, operands: Any, settings: Any, in_place: bool) -> list[torch.Tensor]:
        """See `primitives/mla.py`. Only a device with a kernel for the whole prolog has this."""
        raise NotImplementedError

    def attention(
        self, q: QuantizedTensor, k: QuantizedTensor, v: QuantizedTensor, scale: float, is_causal: bool
    ) -> list[torch.Tensor]:
        """See `primitives/attention.py`. Only a device with kernels for it has this and the next."""
        raise NotImplementedError

    def attention_gradients(
        self,
        operands: Sequence[QuantizedTensor],
        lse: torch.Tensor,
        delta: torch.Tensor,
        scale: float,
        is_causal: bool,
    ) -> list[torch.Tensor]:
        raise NotImplementedError

    def adamw(
        self,
        weight: torch.Tensor,
        grad: torch.Tensor,
        moments: tuple[Operand, Operand],
        rates: Any,
        plan: Any,
        in_place: bool,
        key: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        """See `primitives/adamw.py`. Only a device with a kernel for the whole step has this."""
        raise NotImplementedError

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        """Decode an untransposed value. A backend that refuses every such call need not have this."""
        raise NotImplementedError

    @abstractmethod
    def matmul(self, a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """`[..., M, K] x [..., K, N]`, with broadcasting. Integers allow an int32 `dtype` and `bias`."""

    def requantized_matmul(
        self, a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, zero_point: torch.Tensor
    ) -> torch.Tensor:
        """The product of integer operands, rounded to int8 around `zero_point`, which is `[N]`."""
        return factors.requantize(
            self.matmul(a, b, None, torch.int32), factors.factored(a, b), zero_point, bias
        )

    @abstractmethod
    def grouped_matmul(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype) -> torch.Tensor:
        """`[T, K] x [G, K, N] -> [T, N]`, or `[K, T] x [T, N] -> [G, K, N]`."""

    def grouped_gemm(self, a: torch.Tensor, b: torch.Tensor, groups: Groups) -> torch.Tensor:
        """`grouped_matmul` of plain operands, in their one dtype. The owner of a device has this."""
        raise NotImplementedError
