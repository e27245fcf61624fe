"""Quantizers that are defined by several operations, for which a backend may have one kernel."""

import torch

from mxarray.core.record import is_built_in
from mxarray.formats.deviation import DEVIATION
from mxarray.formats.quantizer import Describable
from mxarray.formats.request import Request
from mxarray.primitives.backends import selection


def fuses(x: torch.Tensor, request: Request) -> bool:
    """Whether an `Eden`, or a quantizer with a `Deviation` as its rule, can go to the backend as it is."""
    quantizer = request.quantizer
    if not (isinstance(quantizer, Describable) and is_built_in(type(quantizer))):
        return False
    encoding = request.encoding
    if not (encoding.corrected or encoding.scale_rule == DEVIATION) or x.ndim < 2 or request.axis < -2:
        return False
    return x.is_cpu and selection.fused("scale_rule", x.device, encoding) is not None
