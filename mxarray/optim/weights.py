"""Rounding an updated float32 weight back to the form in which it is stored."""

import torch

from mxarray.core import noise
from mxarray.core.keys import required_key
from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, stored
from mxarray.formats import Quantizer
from mxarray.formats.element import BINADE, EXPONENT, whole_steps
from mxarray.optim.moments import in_rows
from mxarray.training.clipping import clipped
from mxarray.transforms.rules.layouts import to_layout, to_scale_layout
from mxarray.transforms.rules.quantize import dequantize, quantize


def is_rounded(weight: Operand) -> bool:
    return isinstance(weight, QuantizedTensor) or weight.dtype != torch.float32


def as_float32(weight: Operand) -> torch.Tensor:
    return weight.float() if isinstance(weight, torch.Tensor) else dequantize(weight, torch.float32)


def round_like(values: torch.Tensor, weight: Operand, key: torch.Tensor | None) -> Operand:
    """`values` in the dtype or format of `weight`: stochastically with a key, and otherwise to nearest."""
    if isinstance(weight, QuantizedTensor):
        return _requantize(values, weight, key)
    if key is None or weight.dtype == torch.float32:
        return values.to(weight.dtype)
    draws, bits = _draws(key, values), values.view(torch.int32)
    if weight.dtype == torch.bfloat16:  # the draw carries into the upper half as often as the lower half says
        rounded = (bits + draws & -(1 << 16)).view(torch.float32)
    else:
        step = ((bits & EXPONENT).clamp_min(113 * BINADE) - 10 * BINADE).view(torch.float32)
        rounded = whole_steps(values.abs() / step, values, "stochastic", draws) * step * values.sign()
    return torch.where(values.isfinite(), rounded, values).to(weight.dtype)


def _draws(key: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    placed = required_key("adamw", key, "stochastic rounding", values.device)
    assert placed is not None
    return noise.for_tensor(placed, torch.Size(in_rows(values.shape)), -1, values.device).view(values.shape)


def _past_the_top(values: torch.Tensor, q: QuantizedTensor, key: torch.Tensor) -> torch.Tensor:
    """Round the values that clip in `q` stochastically, as if its grid went on by one step.

    A coarse scale does not follow a small update, so a block's largest weight could shrink but never grow.
    The step is large enough to raise the scale.
    """
    element, scales = q.format.grid, q.format.scaling._scale_type.codes_per_binade
    growth = max(2.0 ** (element.emax - element.precision) / element.max, 1 / scales if scales > 1 else 0)
    top = dequantize(q, torch.float32)
    steps = (values / top - 1) / growth
    rounded = top * (1 + growth * whole_steps(steps, values, "stochastic", _draws(key ^ 0x5BD1E995, values)))
    return torch.where(clipped(values, q) & (steps < 1), rounded, values)


def _requantize(values: torch.Tensor, weight: QuantizedTensor, key: torch.Tensor | None) -> QuantizedTensor:
    """The default rule of E8M0 scales clips, which would keep a block's largest weight from ever growing."""
    if weight.transposed:
        return _requantize(values.mT, stored(weight), key).mT
    quantizer = Quantizer(
        weight.format,
        "round_up" if weight.format.is_mx else None,
        "nearest" if key is None else "stochastic",
        symmetric=weight.zero_point is None,
    )
    is_exact = weight.format.scale is torch.float32 and quantizer.symmetric
    if key is not None and not (weight.format.is_mx or is_exact):
        nearest = quantize(values, quantizer.replace(rounding="nearest"), weight.axis, groups=weight.groups)
        values = _past_the_top(values, nearest, key)
    q = evolve(quantize(values, quantizer, weight.axis, groups=weight.groups, key=key), dtype=weight.dtype)
    if q.scale_layout != weight.scale_layout:
        q = to_scale_layout(q, weight.scale_layout)
    return q if weight.layout == ND else to_layout(q, weight.layout)
