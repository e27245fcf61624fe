"""Several quantizations of one tensor."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from mxarray.core.blocks import matrix_maxima, zero_past_groups
from mxarray.core.geometry import WHOLE, Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, assemble, evolve, part_types, parts_of
from mxarray.formats.request import Encoding, Request
from mxarray.primitives.axes import smoothed, swap_with_rows
from mxarray.primitives.backends.base import Quantize
from mxarray.primitives.primitive import Context, Primitive, Tensors


def _identity(number: int, request: Request) -> Hashable:
    """Equal for requests with equal bytes: square tiles and whole matrices do not depend on the axis."""
    encoding, format = request.encoding, request.encoding.format
    is_square = format.across == format.along != 1 and format.outer in (None, "tensor")
    return encoding._replace(axis=-1) if is_square and not (encoding.rotation or request.tensors) else number


def _part_names(encoding: Encoding) -> list[str]:
    return [
        "data",
        "scales",
        *["global_scale"] * encoding.has_global_scale,
        *["zero_point"] * (not encoding.symmetric),
    ]


def _assembled(
    context: Context,
    x: torch.Tensor,
    groups: Groups | None,
    encoding: Encoding,
    tensors: Iterator[torch.Tensor],
) -> QuantizedTensor:
    parts, format = {name: next(tensors) for name in _part_names(encoding)}, encoding.format
    layout = context.backend.scale_layout(format)
    return assemble(**parts, format=format, axis=encoding.axis, source=x, groups=groups, scale_layout=layout)


def _originals(requests: Sequence[Request]) -> list[int]:
    """For each request, the first that has its bytes."""
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(_identity(number, r), number) for number, r in enumerate(requests)]


def _repeated(
    results: dict[int, QuantizedTensor], originals: list[int], requests: Sequence[Request]
) -> list[QuantizedTensor]:
    return [
        results[n] if first == n else evolve(results[first], axis=requests[n].axis)
        for n, first in enumerate(originals)
    ]


def plan(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> Quantize | None:
    """`quantize` for plain memory of this signature, if one backend takes all requests and has a plan."""
    if x.ndim < 2 or any(request.axis < -2 for request in requests):
        return None
    context, *others = {_QUANTIZE.context(x, groups, encodings=(request.encoding,)) for request in requests}
    originals, rows = _originals(requests), x.shape[-2]
    firsts = sorted(set(originals))
    run = None if others else context.backend.plan_quantize(x, groups, [requests[n] for n in firsts])
    if run is None or (groups is None and firsts == originals):
        return run

    def planned(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
        context.check_groups(groups, rows)
        if firsts == originals:
            return run(x, groups, requests)
        results = run(x, groups, [requests[n] for n in firsts])
        return _repeated(dict(zip(firsts, results, strict=True)), originals, requests)

    return planned


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    """Each backend does its share of the requests in one call, so one without a kernel slows no other."""
    shares: dict[Context, list[int]] = {}
    originals = _originals(requests)
    for number in sorted(set(originals)):
        shares.setdefault(_QUANTIZE.context(x, groups, encodings=(requests[number].encoding,)), []).append(
            number
        )
    results = {}
    for context, numbers in shares.items():
        tensors = iter(
            _QUANTIZE.bind(context, x, groups, tuple([requests[n] for n in numbers]), vectors=x.ndim == 1)
        )
        for number in numbers:
            results[number] = _assembled(context, x, groups, requests[number].encoding, tensors)
    return _repeated(results, originals, requests)


def quantize_with_amax(
    x: torch.Tensor, groups: Groups | None, request: Request
) -> tuple[QuantizedTensor, torch.Tensor]:
    """Also the largest magnitude of each trailing matrix or group. `request` neither smooths nor rotates."""
    context = _QUANTIZE.context(x, groups, encodings=(request.encoding,))
    *tensors, amax = _QUANTIZE.bind(context, x, groups, (request,), vectors=x.ndim == 1, with_amax=True)
    return _assembled(context, x, groups, request.encoding, iter(tensors)), amax


def _with_given(request: Request, function: Callable[[torch.Tensor], torch.Tensor]) -> Request:
    """`request` with its given parts changed as the axes of the input are."""
    names = ["scale", "zero_point", *["global_scale"] * (request.encoding.format.outer_extent != WHOLE)]
    return request.replace(**{n: function(part) for n in names if (part := getattr(request, n)) is not None})


def _along_leading_axis(
    context: Context, x: torch.Tensor, groups: Groups | None, request: Request
) -> QuantizedTensor:
    axis = request.axis
    moved = zero_past_groups(smoothed(x, groups, request.smooth), groups).transpose(axis, -2)
    request = _with_given(request, lambda part: part.transpose(axis, -2)).replace(axis=-2, smooth=None)
    return swap_with_rows(context.backend.quantize(moved, None, [request])[0], axis, axis)


def _run(
    context: Context,
    x: torch.Tensor,
    groups: Groups | None,
    requests: Sequence[Request],
    vectors: bool,
    with_amax: bool = False,
) -> Tensors:
    if vectors:  # each becomes a matrix of one row, since a scale may cover a whole matrix
        rows = [_with_given(request, lambda part: part[None]) for request in requests]
        parts = _run(context, x.unsqueeze(-2), None, rows, False, with_amax)
        return [part.squeeze(x.ndim - 1) if part.ndim > x.ndim else part for part in parts]
    context.check_groups(groups, x.shape[-2])
    if with_amax and requests[0].axis >= -2:
        q, amax = context.backend.quantize_with_amax(x, groups, requests[0])
        return [*parts_of(q).values(), amax]
    trailing = [request for request in requests if request.axis >= -2]
    fused = iter(context.backend.quantize(x, groups, trailing) if trailing else ())
    results = [next(fused) if r.axis >= -2 else _along_leading_axis(context, x, groups, r) for r in requests]
    parts = [part for q in results for part in parts_of(q).values()]
    return [*parts, matrix_maxima(x, groups)] if with_amax else parts


def _shapes(
    context: Context,
    x: torch.Tensor,
    groups: Groups | None,
    requests: Sequence[Request],
    vectors: bool,
    with_amax: bool = False,
) -> Tensors:
    results = []
    for request in requests:
        format = request.encoding.format
        geometry = Geometry(x.shape, format, request.axis, groups, vectors)
        types = part_types(format, geometry, context.backend.scale_layout(format))
        results += [
            x.new_empty(types[name].shape, dtype=types[name].dtype) for name in _part_names(request.encoding)
        ]
    if with_amax:
        results.append(
            x.new_empty(Geometry(x.shape, WHOLE, -1, groups, vectors).global_shape, dtype=torch.float32)
        )
    return results


def _fold(operands: tuple[Any, ...], _: list[bool]) -> tuple[Any, ...] | None:
    return None if any(request.tensors for request in operands[2]) else operands


_QUANTIZE = Primitive("quantize", _run, _shapes, _fold)
