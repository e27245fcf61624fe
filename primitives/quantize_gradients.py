"""The backward pass of a quantization that clips its gradient or has learned scales (LSQ, arXiv 1902.08153).

From `x`, its untransposed quantization `q` and the cotangent of `q`, it gives any of these, by name.

- `"x"` is the cotangent, with zeros where `x` clips.
- `"scale"`, `"global_scale"` and `"zero_point"` are the float32 gradients of those parts.
- `"slopes"` and `"clipped"` are the fields of `Slopes` in float32, from which all the others follow.
"""

from collections.abc import Mapping
from typing import Any

import torch

from mxarray.core.blocks import zero_past_groups
from mxarray.core.tensor import QuantizedTensor, evolve, geometry
from mxarray.formats.source import Slopes
from mxarray.primitives.axes import as_matrices, swap_with_rows
from mxarray.primitives.backends.emulated import gradients as definition
from mxarray.primitives.layouts import plain
from mxarray.primitives.primitive import Context, Primitive, Tensors


def gradients(
    x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
) -> dict[str, torch.Tensor]:
    return dict(zip(wanted, _GRADIENTS(x, q, cotangent, wanted=wanted, vectors=x.ndim == 1), strict=True))


def differentiable_gradients(
    x: torch.Tensor,
    q: QuantizedTensor,
    cotangent: torch.Tensor,
    wanted: tuple[str, ...],
    given: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """The same as a function of the cotangent and the `given` parts. A rounding error is a constant."""
    q, cover = plain(evolve(q, _link=None)), geometry(q)._replace(vectors=x.ndim == 1)
    slopes, clipped = gradients(x, q, cotangent, ("slopes", "clipped")).values()
    zeros = {name: part - part.detach() for name, part in given.items()}
    if "zero_point" in zeros:
        slopes = slopes - cover.combine(torch.mul, clipped, zeros.pop("zero_point"))
    by = definition.factors(q.format, q.scales, q.global_scale)
    by = by._replace(**{name: getattr(by, name) + zero for name, zero in zeros.items()})
    return {
        name: definition.from_slopes(name, Slopes(slopes, clipped > 0), cotangent, by, cover)
        for name in wanted
    }


def _run(
    context: Context,
    x: torch.Tensor,
    q: QuantizedTensor,
    cotangent: torch.Tensor,
    wanted: tuple[str, ...],
    vectors: bool,
) -> Tensors:
    if vectors:
        rows = _run(context, x.unsqueeze(-2), as_matrices(plain(q)), cotangent.unsqueeze(-2), wanted, False)
        return [part.squeeze(-2) if part.ndim > x.ndim else part for part in rows]
    context.check_groups(q.groups, x.shape[-2])
    if q.axis >= -2:
        return context.backend.quantize_gradients(x, q, cotangent, wanted)
    x, cotangent = (zero_past_groups(values, q.groups).transpose(q.axis, -2) for values in (x, cotangent))
    moved = context.backend.quantize_gradients(x, swap_with_rows(plain(q), q.axis, -2), cotangent, wanted)
    return [zero_past_groups(part.transpose(q.axis, -2), q.groups).contiguous() for part in moved]


def _shapes(
    _: Context,
    x: torch.Tensor,
    q: QuantizedTensor,
    cotangent: torch.Tensor,
    wanted: tuple[str, ...],
    vectors: bool,
) -> Tensors:
    cover = geometry(q)._replace(vectors=vectors)
    return [
        x.new_empty(
            definition.result_shape(name, cover), dtype=cotangent.dtype if name == "x" else torch.float32
        )
        for name in wanted
    ]


def _fold(operands: tuple[Any, ...], batched: list[bool]) -> tuple[Any, ...] | None:
    return operands if all(batched) else None


_GRADIENTS = Primitive("quantize_gradients", _run, _shapes, _fold)
