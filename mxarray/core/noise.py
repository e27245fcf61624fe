"""The random bits of stochastic rounding and keyed signs. Every backend computes this very function.

An element's bits depend on the key, on which run along the blocked axis it lies in, and on its place in that
run. So they do not depend on threads or tiles, nor on whether the matrix is stored transposed.
"""

from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch

T = TypeVar("T", int, torch.Tensor)

BITS = 16
RUN_STEP, PLACE_STEP = 0x61C88647, 0x2545F491
# Chris Wellons's lowbias32 hash. Its second multiplier is written as a signed word, so products fit in int64.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)
_WORD = 0xFFFFFFFF


def _top(word: T, bits: int) -> T:
    """The top `bits` of a 32-bit word, unsigned. An Ascend's vector cores cannot shift, but divide."""
    unit = 1 << 32 - bits
    return (word & -unit) // unit & (1 << bits) - 1


def _mix(word: T) -> T:
    """The top bits of the result are the good ones."""
    word = (word ^ _top(word, 16)) * MULTIPLIERS[0] & _WORD
    return (word ^ _top(word, 17)) * MULTIPLIERS[1] & _WORD


def seeds(first: T, second: T) -> tuple[T, T]:
    """Two well-mixed words from those of a key, which may be a small seed."""
    a = _mix(_mix(first + RUN_STEP & _WORD) ^ second & _WORD)
    return a, _mix(_mix(second + PLACE_STEP & _WORD) + a & _WORD ^ first & _WORD)


def _int32(word: torch.Tensor) -> torch.Tensor:
    return (((word & _WORD) ^ 2**31) - 2**31).int()


def draw(key: torch.Tensor, run: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
    """Uniform int32 numbers of `BITS` bits. Only the last steps, `_mix` in int32, have the full size."""
    a, b = seeds(key[:1], key[1:]) if key.device == run.device else seeds(*key.tolist())
    word = _int32((run & _WORD) * RUN_STEP + a) ^ _int32((place & _WORD) * PLACE_STEP + b)
    word = (word ^ _top(word, 16)) * MULTIPLIERS[0]
    return _top((word ^ _top(word, 17)) * MULTIPLIERS[1], BITS)


def of_run(key: torch.Tensor, run: int, length: int) -> npt.NDArray[Any]:
    """`draw` for the first places of one run, on the host."""
    a, b = seeds(*key.tolist())
    word = np.arange(length, dtype=np.uint32) * PLACE_STEP + b ^ (run * RUN_STEP + a & _WORD)
    word = (word ^ word >> 16) * MULTIPLIERS[0]
    result: npt.NDArray[Any] = (word ^ word >> 15) * (MULTIPLIERS[1] & _WORD) >> 32 - BITS
    return result


def for_tensor(key: torch.Tensor, shape: torch.Size, axis: int, device: torch.device) -> torch.Tensor:
    """One draw for each element of a stack of matrices that is blocked along `axis`."""
    runs = torch.Size(1 if i == len(shape) + axis else length for i, length in enumerate(shape))
    place = torch.arange(shape[axis], device=device)
    return draw(
        key, torch.arange(runs.numel(), device=device).view(runs), place if axis == -1 else place[:, None]
    )
