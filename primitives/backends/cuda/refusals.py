"""Which calls have no kernel, and why."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Format, Integer, Minifloat, e4m3, e8m0
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.base import PRODUCTS, Repertoire, is_ordinary

# A block must fit in one program's registers.
_LONGEST_RUN, _LONGEST_SIDE = 256, 128
# Positions along an axis are 32-bit, with room for the last tile. Offsets in memory are 64-bit.
_LONGEST_AXIS = 2**31 - 2**16
_REPERTOIRE = Repertoire(
    ("quantize", "dequantize", "rotate", *PRODUCTS), is_ordinary, ((e8m0, None), (e4m3, "tensor"))
)


@functools.cache
def of_device(device: torch.device) -> str | None:
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    if torch.version.hip is not None:
        return "the cuda kernels need an NVIDIA card, but this torch is built for ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the cuda kernels need compute capability 8.0 or later for bfloat16, got {major}.{minor}"
    return None


def _of_format(format: Format) -> Iterator[str]:
    if format.scale is torch.float32:
        yield "the cuda kernels need E8M0 or E4M3 scales, got float32 ones"
    if not isinstance(format.element, (Minifloat, Integer)):
        yield f"the cuda kernels need a minifloat or an integer as element, got {format.element}"
    longest = _LONGEST_RUN if format.run else _LONGEST_SIDE
    if any(span is None or span > longest or span & span - 1 for span in (format.across, format.along)):
        yield (
            f"the cuda kernels need blocks that are powers of two, up to {_LONGEST_RUN} or "
            f"{_LONGEST_SIDE} x {_LONGEST_SIDE}, got {format.block}"
        )


def _of_product(primitive: str, a: Operand, b: Operand) -> Iterator[str]:
    if primitive != "grouped_matmul":
        if any(isinstance(q, QuantizedTensor) and q.groups is not None for q in (a, b)):
            yield "the cuda kernels take operands with groups only in grouped_matmul"
        return
    # A group may start at any token, also in the middle of a byte or a block of the stored last axis.
    for q, transposed in ((a, False),) if b.ndim == 3 else ((a, True), (b, False)):
        if isinstance(q, QuantizedTensor) and q.transposed != transposed:
            yield "the cuda kernels need quantized tokens stored as rows, got them as columns"


def _reasons(primitive: str, operands: Sequence[Any], encodings: Sequence[Encoding]) -> Iterator[str]:
    for encoding in encodings:
        yield from _of_format(encoding.format)
        if encoding.compares_errors:
            yield f"the cuda kernels have no scale rule {encoding.scale_rule!r}"
    for operand in operands:
        if isinstance(operand, QuantizedTensor):
            yield from _of_format(operand.format)
        if isinstance(operand, (QuantizedTensor, torch.Tensor)) and any(
            length > _LONGEST_AXIS for length in operand.shape
        ):
            yield f"the cuda kernels need axes of at most {_LONGEST_AXIS}, got shape {tuple(operand.shape)}"
    if primitive.endswith("matmul"):
        yield from _of_product(primitive, *operands[:2])


def of_call(primitive: str, *operands: Any, **params: Any) -> str | None:
    encodings = params.get("encodings", ())
    return next(_reasons(primitive, operands, encodings), None) or _REPERTOIRE.refusal(
        "cuda", primitive, operands, encodings
    )
