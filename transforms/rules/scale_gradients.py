"""The rule of a quantization whose given parts want gradients, or whose input gets none where it clips."""

from typing import NamedTuple

import torch

from mxarray.core.blocks import within_groups
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Request
from mxarray.primitives import quantize as quantize_primitive
from mxarray.primitives.quantize_gradients import differentiable_gradients, gradients
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp

Parts = dict[str, torch.Tensor]
Result = tuple[QuantizedTensor, list[torch.Tensor]]


class _Saved(NamedTuple):
    x: torch.Tensor
    q: QuantizedTensor
    parts: Parts


def quantize(
    x: torch.Tensor,
    parts: Parts,
    groups: Groups | None,
    request: Request,
    clips: bool = False,
    with_amax: bool = False,
) -> Result:
    """`parts` are the tracked tensors behind fields of `request`. The list holds amax or nothing."""
    return _quantize(x, parts, groups, request, clips, with_amax)


def _quantize_with_parts(
    x: torch.Tensor, parts: Parts, groups: Groups | None, request: Request, clips: bool, with_amax: bool
) -> Result:
    if not with_amax:
        return quantize_primitive.quantize(x, groups, [request])[0], []
    q, amax = quantize_primitive.quantize_with_amax(x, groups, request)
    return q, [amax]


def _forward(
    needs: tuple[bool, bool],
    x: torch.Tensor,
    parts: Parts,
    groups: Groups | None,
    request: Request,
    clips: bool,
    with_amax: bool,
) -> tuple[Result, _Saved | None]:
    result = _quantize_with_parts(x, parts, groups, request, clips, with_amax)
    return result, _Saved(x, result[0], parts) if parts or clips else None


def _backward(
    needs: tuple[bool, bool],
    groups: Groups | None,
    request: Request,
    clips: bool,
    with_amax: bool,
    saved: _Saved | None,
    cotangents: tuple[torch.Tensor, object],
) -> tuple[torch.Tensor | None, Parts]:
    cotangent, found = cotangents[0], {}
    if saved is not None:
        x, q, parts = saved
        wanted = (*["x"] * (clips and needs[0]), *parts)
        # The gradient of one part depends on the other parts, but not on itself.
        if is_wanted(cotangent) or (len(parts) > 1 and any(map(is_wanted, parts.values()))):
            found = differentiable_gradients(x, q, cotangent, wanted, parts)
        else:
            found = gradients(x, q, cotangent, wanted)
    if needs[0] and not clips:
        return within_groups(cotangent, groups), found
    return found.pop("x", None), found


_quantize = custom_vjp(_quantize_with_parts, nondiff_argnums=(2, 3, 4, 5))
_quantize.defvjp(_forward, _backward, needs_grad=True)
