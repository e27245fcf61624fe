"""Which kernels serve a format. What the general ones refuse for its type or options runs in pieces."""

import functools
from collections.abc import Callable, Sequence

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor, stored
from mxarray.formats import Format, e4m3, hif4
from mxarray.formats.request import Encoding, Request
from mxarray.primitives.backends.base import Quantize
from mxarray.primitives.backends.cpu import decode, gradients, hierarchies, pieces, quantize, refusals, search
from mxarray.primitives.backends.cpu.kernels import rules

Planner = Callable[[torch.Tensor, Groups | None, Sequence[Request]], Quantize]


@functools.cache
def _block_refusal(format: Format, axis: int) -> str | None:
    """Why the general kernels would refuse such blocks even with types that they know."""
    known = Format(e4m3, format.block, torch.float32)
    return refusals.refusal("quantize", (), [Encoding(known, axis, "amax", "nearest")])


def _if_awkward(reason: str | None, format: Format, axis: int) -> str | None:
    return reason if reason and reason == _block_refusal(format, axis) else None


@functools.cache
def encoding_refusal(encoding: Encoding) -> str | None:
    if search.takes(encoding):
        return None
    return _if_awkward(refusals.refusal("quantize", (), [encoding]), encoding.format, encoding.axis)


@functools.cache
def rule_refusal(encoding: Encoding) -> str | None:
    """For the encodings of `primitives/fusion.py`."""
    return None if rules.takes(encoding) else "the cpu backend has no kernel for this scale rule"


def operand_refusal(primitive: str, q: QuantizedTensor) -> str | None:
    return _if_awkward(refusals.refusal(primitive, [q], ()), q.format, stored(q).axis)


@functools.cache
def _unplanned(function: Quantize) -> Planner:
    return lambda *_: function


@functools.cache
def planner(encoding: Encoding) -> Planner:
    if search.takes(encoding):
        return _unplanned(search.quantize)
    if hierarchies.takes(encoding):
        return hierarchies.plan
    return _unplanned(pieces.quantize) if refusals.refusal("quantize", (), [encoding]) else quantize.plan


def plan(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> Quantize:
    """The requests of each route share its passes."""
    shares: dict[Planner, list[int]] = {}
    for number, request in enumerate(requests):
        shares.setdefault(planner(request.encoding), []).append(number)
    parts = [(make(x, groups, [requests[n] for n in numbers]), numbers) for make, numbers in shares.items()]
    if len(parts) == 1:
        return parts[0][0]

    def each(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
        results: dict[int, QuantizedTensor] = {}
        for run, numbers in parts:
            results.update(zip(numbers, run(x, groups, [requests[n] for n in numbers]), strict=True))
        return [results[number] for number in range(len(requests))]

    return each


_GENERAL: dict[tuple[object, ...], bool] = {}


def is_general(primitive: str, q: object) -> bool:
    """Whether the general kernels take an operand."""
    if not isinstance(q, QuantizedTensor):
        return True
    kind = (
        primitive,
        q.format,
        q.axis,
        q.transposed,
        q.layout.c0,
        q.global_scale is None,
        q.zero_point is None,
    )
    if (found := _GENERAL.get(kind)) is None:
        found = _GENERAL[kind] = refusals.refusal(primitive, [q], ()) is None
    return found


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if is_general("dequantize", q):
        return decode.dequantize(q, dtype)
    return hierarchies.dequantize(q, dtype) if hierarchies.decodes(q) else pieces.dequantize(q, dtype)


def quantize_gradients(
    x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
) -> list[torch.Tensor]:
    is_fused = (
        is_general("quantize_gradients", q) and cotangent.dtype == x.dtype and gradients.takes(q, wanted)
    )
    return (gradients.gradients if is_fused else pieces.gradients)(x, q, cotangent, wanted)


def for_product(primitive: str, q: Operand) -> Operand:
    """`q` if the general kernels take it, and else its exact values."""
    if not isinstance(q, QuantizedTensor) or is_general(primitive, q):
        return q
    is_narrow = q.format == hif4 and q.global_scale is None
    values = dequantize(stored(q), torch.bfloat16 if is_narrow else torch.float32)
    return values.mT if q.transposed else values
