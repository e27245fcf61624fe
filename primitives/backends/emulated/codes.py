"""Rounding to an element type by arithmetic on whole tensors.

Every operator here runs on an Ascend's vector cores. They have no shifts, so a field is masked and divided.
"""

import functools

import torch

from mxarray.core import noise
from mxarray.core.derived import constant
from mxarray.formats import Element, HiFloat8, Integer, Minifloat

EXPONENT = 0x7F800000
BINADE = 1 << 23
"""What the bits of a float32 grow by when it doubles."""


def _steps(
    steps: torch.Tensor, scaled: torch.Tensor, rounding: str, draws: torch.Tensor | None
) -> torch.Tensor:
    """Magnitudes, in units of their distance to the next code, as whole numbers. Nearest means ties away."""
    lower = steps.floor()
    fraction = steps - lower
    if draws is not None:
        return lower + (fraction >= 1 - draws * 2.0**-noise.BITS)
    return lower + ((fraction > 0) & (scaled < 0) if rounding == "floor" else fraction >= 0.5)


@functools.singledispatch
def _encode(
    element: Element, scaled: torch.Tensor, rounding: str, draws: torch.Tensor | None
) -> torch.Tensor:
    raise NotImplementedError


@_encode.register
def _(element: Minifloat, scaled: torch.Tensor, rounding: str, draws: torch.Tensor | None) -> torch.Tensor:
    size, mantissa, lowest = scaled.abs().clamp_max(element.max), element.mantissa_bits, 128 - element.bias
    binade = (size.view(torch.int32) & EXPONENT).clamp_min(lowest * BINADE)
    if rounding != "nearest":
        step = (binade - mantissa * BINADE).view(torch.float32)
        size = _steps(size / step, scaled, rounding, draws) * step
    # The last place of this float is one step, and its low bits hold the first code of the binade. Adding
    # the size to it rounds to the even code.
    first = (binade // (BINADE >> mantissa)) + ((23 - mantissa) * BINADE - (lowest << mantissa))
    codes = (size + (binade + first).view(torch.float32)).view(torch.int32) & 255
    negative = scaled.view(torch.int32) < 0
    if element.specials == "fnuz":
        negative &= codes != 0
    return torch.add(codes, negative, alpha=1 << element.bits - 1).to(torch.uint8)


@_encode.register
def _(element: Integer, scaled: torch.Tensor, rounding: str, draws: torch.Tensor | None) -> torch.Tensor:
    steps = scaled.clamp(element.min, element.max)
    steps = steps * 2**element.fraction_bits if element.fraction_bits else steps
    steps = (
        steps.round()
        if rounding == "nearest"
        else _steps(steps.abs(), scaled, rounding, draws) * steps.sign()
    )
    return (steps.int() & (1 << element.bits) - 1).to(torch.uint8)


def _hifloat8_steps() -> torch.Tensor:
    """By float32 exponent field. Below the smallest value, that is the step."""
    exponents = [max(field - 127, -22) for field in range(256)]
    mantissas = [sum(abs(exponent) <= limit for limit in (3, 7, 15)) for exponent in exponents]
    return torch.tensor(
        [2.0 ** (e - m) for e, m in zip(exponents, mantissas, strict=True)], dtype=torch.float32
    )


def _hifloat8_codes() -> torch.Tensor:
    """By the top 12 bits of a float32."""
    table, sizes = torch.zeros(2, 2048, dtype=torch.uint8), _values(HiFloat8())[1:128]
    codes = torch.arange(1, 128, dtype=torch.uint8)
    table[:, sizes.view(torch.int32) >> 20] = torch.stack([codes, codes + 128])
    return table.flatten()


@_encode.register
def _(element: HiFloat8, scaled: torch.Tensor, rounding: str, draws: torch.Tensor | None) -> torch.Tensor:
    size = scaled.abs().clamp_max(element.max)
    step = look_up(constant(_hifloat8_steps, size.device), (size.view(torch.int32) & EXPONENT) // BINADE)
    top = (_steps(size / step, scaled, rounding, draws) * step).view(torch.int32) // 2**20
    return look_up(constant(_hifloat8_codes, size.device), torch.add(top, scaled < 0, alpha=2048))


def encode(
    scaled: torch.Tensor, element: Element, rounding: str, draws: torch.Tensor | None = None
) -> torch.Tensor:
    """The uint8 codes of float32 values that are not NaN. Overflow saturates."""
    return _encode(element, scaled, rounding, draws)


def look_up(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, index.int().flatten()).view(*index.shape, *table.shape[1:])


def _values(element: Element) -> torch.Tensor:
    return torch.tensor(
        [element.value(code) for code in range(1 << element.storage_bits)], dtype=torch.float32
    )


def decode(codes: torch.Tensor, element: Element) -> torch.Tensor:
    return look_up(constant(_values, codes.device, element), codes)
