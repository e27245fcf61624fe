"""The Ascend's cut of a float32 scale to 10 mantissa bits."""

from typing import Any

import torch

from mxarray.core.errors import describe
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.core.validation import check_quantized, check_same_device
from mxarray.primitives.factors import truncated
from mxarray.transforms.tracing import traceable

_NAME = "truncate_scales"


@traceable
def truncate_scales(a: QuantizedTensor, b: QuantizedTensor | None = None) -> Any:
    """Cut float32 scales to 10 mantissa bits, toward zero, as some Ascend products do.

    With one operand, returns it with its scales cut. With two, `a` must have a single scale: that is
    multiplied into the scales of `b` before the cut, and the pair is returned, `a` with a scale of 1.
    """
    for q in (a,) if b is None else (a, b):
        check_quantized(_NAME, q)
        if not q.format.scaling._is_plain_factor:
            raise TypeError(f"{_NAME}: needs float32 scales, got {q.format}. No other kind is cut.")
    if b is None:
        return evolve(a, scales=truncated(a.scales))
    check_same_device(_NAME, a=a, b=b)
    if a.scales.numel() != 1:
        raise ValueError(
            f"{_NAME}: a must have one scale, got {describe(a.scales)}. Cut one matrix at a time."
        )
    return evolve(a, scales=torch.ones_like(a.scales)), evolve(
        b, scales=truncated(b.scales * a.scales.reshape(()))
    )
