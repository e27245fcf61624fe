"""E4M3 block scales under a float32 global scale, in the operation order of TransformerEngine 2.20."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from mxarray import formats
from mxarray.formats.request import Encoding, float32
from mxarray.primitives.backends.emulated import codes

LARGEST = torch.finfo(torch.float32).max
_E4M3 = formats.e4m3


class Global(NamedTuple):
    """One for each matrix or group. Both scales are NaN if `amax` is not finite."""

    amax: torch.Tensor
    encode: torch.Tensor
    decode: torch.Tensor


Errors = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From each block's multiplier, scale and global maximum to the sum of its errors."""


def divide(a: torch.Tensor, b: float) -> torch.Tensor:
    """Some devices multiply by the reciprocal of a Python number."""
    return a / a.new_full((), b)


def full_range(encoding: Encoding) -> float:
    return float32(encoding.target * encoding.largest_scale)


def global_scales(amax: torch.Tensor, encoding: Encoding) -> Global:
    encode = (amax.new_full((), full_range(encoding)) / amax).clamp(max=LARGEST)
    encode = torch.where(amax.isfinite(), torch.where(amax == 0, 1, encode), math.nan)
    return Global(amax, encode, encode.new_ones(()) / encode)


def _rounded(wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest E4M3 code, and its value. NaN gives zero."""
    code = codes.encode(wanted.nan_to_num(0).abs(), _E4M3, "nearest")
    return code, codes.decode(code, _E4M3)


def block_scales(
    amax: torch.Tensor, wanted: torch.Tensor | None, outer: Global, encoding: Encoding, errors: Errors
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's scale byte, and what its values are multiplied by. `outer` broadcasts to the blocks."""

    def candidate(wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        code, value = _rounded(wanted)
        return code, (value.new_ones(()) / (value * outer.decode)).clamp(max=LARGEST), value

    if wanted is not None:
        return candidate(wanted * outer.encode)[:2]
    if not encoding.compares_errors:
        return candidate(amax * (outer.encode * float32(1 / encoding.target)))[:2]
    wanted = divide(amax, encoding.target) * outer.encode
    six, four = candidate(wanted), candidate(wanted * 1.5)
    better = errors(*four[1:], outer.amax) < errors(*six[1:], outer.amax)
    return torch.where(better, four[0], six[0]), torch.where(better, four[1], six[1])
