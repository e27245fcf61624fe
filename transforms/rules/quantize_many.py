"""Several quantizations of one tensor, by built-in quantizers and by users' functions."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch

from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Quantizer, Request
from mxarray.formats.quantizer import Describable
from mxarray.primitives import plans
from mxarray.primitives.fusion import fuses
from mxarray.primitives.groups import groups_of_rows
from mxarray.primitives.matmul import blocked_axes
from mxarray.transforms.autograd import is_wanted, straight_through
from mxarray.transforms.replay import is_replaying
from mxarray.transforms.rules.quantize import (
    as_request,
    calls_rule,
    dequantize,
    for_backend,
    quickly,
    run_requests,
)
from mxarray.transforms.rules.quantize_plans import planned
from mxarray.transforms.tracing import traceable

Many = Callable[[torch.Tensor, Groups | None, Sequence[Request]], Sequence[Operand]]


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
    is_usual = groups is None and key is None and not torch.compiler.is_dynamo_compiling()
    if is_usual and (q := quickly(x, quantizer, axis, None, "nearest")) is not None:
        return q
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
    results = (planned_many(x, groups, wanted) or _arranged(x, groups, wanted, _unplanned))(x, groups, wanted)
    for request, result in zip(wanted, results, strict=True):
        if request.observer is not None and not is_replaying():
            request.observer(x, request, result, groups)
    if len(results) == len(requests):
        return tuple(results)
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


def planned_many(x: torch.Tensor, groups: Groups | None, requests: list[Request]) -> Many | None:
    """The plan for checked arguments, if the call is plain eager. It calls no observer."""
    operands, options = [x, groups], []
    for request in requests:
        options.append(request.signature)
        if not (request.key is request.rotation_key is None):
            operands += request.key, request.rotation_key
            options.append(True)
    return plans.eager(_arranged, tuple(operands), tuple(options), x, groups, requests, _planned)


def _is_built_in(x: torch.Tensor, request: Request) -> bool:
    """Whether the primitive does all of it."""
    if request.rotation is not None and (is_wanted(x) or calls_rule(x, request)):
        return False
    return isinstance(request.quantizer, Quantizer) or fuses(x, request)


def _for_backend(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[Request]:
    return [for_backend(x, groups, cast(Describable, request.quantizer), request) for request in requests]


def _checked_each_time(
    x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]
) -> Sequence[Operand]:
    return run_requests(x, groups, _for_backend(x, groups, requests))


def _unplanned(*_: object) -> Many:
    return _checked_each_time


def _planned(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> Many:
    if is_wanted(x) or any(calls_rule(x, request) for request in requests):
        return _checked_each_time
    return planned(x, groups, _for_backend(x, groups, requests)) or _checked_each_time


def _call_functions(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> Sequence[Operand]:
    return [_call_function(x, request, groups) for request in requests]


def _flipped(run: Many) -> Many:
    """Quantizes a transposed view in the order of its memory."""
    return lambda x, _, requests: [q.mT for q in run(x.mT, None, [request.mT for request in requests])]


def _arranged(
    x: torch.Tensor, groups: Groups | None, requests: list[Request], plan: Callable[..., Many]
) -> Many:
    """Splits the requests by who quantizes, and in which orientation. `plan` gets the built-in ones."""
    shares: dict[tuple[bool, bool], list[int]] = {}
    for number, request in enumerate(requests):
        shares.setdefault((groups is None and request.transposed, _is_built_in(x, request)), []).append(
            number
        )
    parts: list[tuple[Many, list[int]]] = []
    for (flips, is_built_in), numbers in sorted(shares.items(), reverse=True):
        own = [requests[n].mT if flips else requests[n] for n in numbers]
        run = plan(x.mT if flips else x, groups, own) if is_built_in else _call_functions
        parts.append((_flipped(run) if flips else run, numbers))
    if len(parts) == 1:
        return parts[0][0]

    def each(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> Sequence[Operand]:
        results: dict[int, Operand] = {}
        for run, numbers in parts:
            results.update(zip(numbers, run(x, groups, [requests[n] for n in numbers]), strict=True))
        return [results[number] for number in range(len(requests))]

    return each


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
