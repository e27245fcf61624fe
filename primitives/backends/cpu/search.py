"""Quantizing with `scale_rule="mse"`."""

from collections.abc import Sequence

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats.request import Encoding, Request


def takes(encoding: Encoding) -> bool:
    return False


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    raise NotImplementedError
