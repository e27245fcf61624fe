"""Several quantizations of one tensor, by built-in quantizers and by users' functions."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Quantizer, Request
from mxarray.primitives.groups import groups_of_rows
from mxarray.primitives.matmul import blocked_axes
from mxarray.transforms.autograd import is_wanted, straight_through
from mxarray.transforms.replay import is_replaying
from mxarray.transforms.rules.quantize import as_request, dequantize, for_backend, run_requests
from mxarray.transforms.tracing import traceable


class Skipped(Record):
    """Stands for a request whose result nobody wants, and then for that result."""

    @property
    def mT(self) -> "Skipped":
        return self


class Prequantized(abc.ABC):
    """What `quantize_many` takes in place of a tensor that was quantized beforehand."""

    @abc.abstractmethod
    def copy_for(self, request: Request) -> Operand: ...


def call_quantizer(
    quantizer: Quantizer, x: torch.Tensor, axis: int, groups: Groups | None, key: torch.Tensor | None
) -> QuantizedTensor:
    result: QuantizedTensor = quantize_many(x, [(quantizer, axis, key)], groups=groups)[0]
    return result


@traceable
def quantize_many(
    x: Operand | Prequantized,
    requests: Iterable[Request | Skipped | tuple[Any, ...]],
    *,
    groups: Groups | None = None,
) -> tuple[Any, ...]:
    """Several quantizations of `x`, which a backend may fuse into one pass.

    Each request is an operand of an `mx.Plan`, or `(quantizer, axis, key=None, rotation=None,
    rotation_key=None)` as a tuple of two to five. The quantizer is a `Format`, a `Quantizer`, a function that
    is called like one, or None for no quantization. A `Hadamard` rotation along the axis comes first. For a
    plan's requests, a `PreparedWeight` answers with the copies that it holds. A `QuantizedTensor` answers
    with itself where it has the format and blocks that are asked for, and otherwise is decoded first.
    """
    requests = list(requests)
    if not isinstance(x, torch.Tensor) and all(isinstance(r, (Request, Skipped)) for r in requests):
        if isinstance(x, Prequantized):
            return tuple([x.copy_for(r) if isinstance(r, Request) else r for r in requests])
        if isinstance(x, QuantizedTensor):
            return _from_quantized(x, requests, groups)
    check_float_tensor("quantize", "x", x)
    assert isinstance(x, torch.Tensor)
    wanted = [as_request(request, x.ndim) for request in requests if not isinstance(request, Skipped)]
    groups = groups_of_rows("quantize", x, groups)
    flips = [groups is None and request.transposed for request in wanted]
    flipped = [request.mT for request, flip in zip(wanted, flips, strict=True) if flip]
    others = [request for request, flip in zip(wanted, flips, strict=True) if not flip]
    by_flip = {
        True: iter([q.mT for q in _quantize_each(x.mT, None, flipped)] if flipped else ()),
        False: iter(_quantize_each(x, groups, others)),
    }
    results = [next(by_flip[flip]) for flip in flips]
    for request, result in zip(wanted, results, strict=True):
        if request.observer is not None and not is_replaying():
            request.observer(x, request, result, groups)
    rest = iter(results)
    return tuple([request if isinstance(request, Skipped) else next(rest) for request in requests])


def answers(q: QuantizedTensor, request: Request) -> bool:
    """Whether `q` is already what `request` asks for, so that its codes are used as they are."""
    if request.rotation is not None or request.axis not in blocked_axes(q):
        return False
    if not isinstance(request.quantizer, Quantizer):
        return request.quantizer is None
    return request.quantizer.format == q.format and (
        request.axis == q.axis or q.format.across == q.format.along
    )


def _from_quantized(q: QuantizedTensor, requests: list[Any], groups: Groups | None) -> tuple[Any, ...]:
    # Blocks along the rows must restart at each group.
    kept = [isinstance(r, Request) and answers(q, r) and (groups is None or r.axis == -1) for r in requests]
    rest: Sequence[Any] = [Skipped() if keep else r for r, keep in zip(requests, kept, strict=True)]
    if any([isinstance(request, Request) for request in rest]):
        rest = quantize_many(dequantize(q), rest, groups=groups)
    return tuple([q if keep else result for result, keep in zip(rest, kept, strict=True)])


def _quantize_each(x: torch.Tensor, groups: Groups | None, requests: list[Request]) -> list[Operand]:
    built_in = {
        number: for_backend(x, groups, quantizer, request)
        for number, request in enumerate(requests)
        if isinstance(quantizer := request.quantizer, Quantizer)
        and (request.rotation is None or not (is_wanted(x) or callable(quantizer.scale_rule)))
    }
    fused = iter(run_requests(x, groups, list(built_in.values())))
    return [
        next(fused) if n in built_in else _call_function(x, request, groups)
        for n, request in enumerate(requests)
    ]


def _call_function(x: torch.Tensor, request: Request, groups: Groups | None) -> Operand:
    if request.rotation is not None:
        x = request.rotation(x, request.axis, groups, request.rotation_key)
    if request.quantizer is None:
        return x
    result = request.quantizer(x, axis=request.axis, groups=groups, key=request.key)
    if not isinstance(result, (torch.Tensor, QuantizedTensor)) or result.shape != x.shape:
        raise TypeError(
            f"quantize: a quantizer function must return a tensor or a QuantizedTensor of its input's shape, "
            f"{tuple(x.shape)}, got {result if isinstance(result, QuantizedTensor) else describe(result)}."
        )
    # A rule passes the first derivative straight through a function, so the higher ones do too.
    return straight_through(result, x) if is_replaying() else result
