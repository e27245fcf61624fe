"""Huawei's HiFloat8."""

import math

import torch

from mxarray.core.derived import constant
from mxarray.core.record import named
from mxarray.formats.element import BINADE, EXPONENT, Element, look_up, value_table, whole_steps


class HiFloat8(Element):
    """Huawei's tapered float: 3 mantissa bits near 1, fewer further out. One zero; 0x80 is NaN."""

    @property
    def bits(self) -> int:
        return 8

    @property
    def max(self) -> float:
        return 32768.0

    @property
    def precision(self) -> int:
        return 1

    @property
    def ties_away(self) -> bool:
        return True

    def value(self, code: int) -> float:
        negative, rest = divmod(code % 256, 128)
        if rest == 0:
            return math.nan if negative else 0.0
        if rest < 0x08:
            size = 2.0 ** (rest - 23)
        elif rest == 0x6F:
            size = math.inf
        else:
            # A prefix gives the width of the exponent: a sign, and a magnitude without its top bit.
            width = sum(rest >= first for first in (0x10, 0x20, 0x40, 0x60))
            mantissa_bits = min(3, 5 - width)
            field, mantissa = divmod(rest % (1 << width + mantissa_bits), 1 << mantissa_bits)
            top = 1 << width >> 1
            exponent = -field if field >= top else top + field
            size = math.ldexp(1 + mantissa / (1 << mantissa_bits), exponent)
        return -size if negative else size

    def encode(
        self, values: torch.Tensor, rounding: str = "nearest", draws: torch.Tensor | None = None
    ) -> torch.Tensor:
        size = values.abs().clamp_max(self.max)
        step = look_up(constant(_steps, size.device), (size.view(torch.int32) & EXPONENT) // BINADE)
        top = (whole_steps(size / step, values, rounding, draws) * step).view(torch.int32) // 2**20
        return look_up(constant(_codes, size.device), torch.add(top, values < 0, alpha=2048))


def _steps() -> torch.Tensor:
    """By float32 exponent field. Below the smallest value, that is the step."""
    exponents = [max(field - 127, -22) for field in range(256)]
    mantissas = [sum(abs(exponent) <= limit for limit in (3, 7, 15)) for exponent in exponents]
    return torch.tensor(
        [2.0 ** (e - m) for e, m in zip(exponents, mantissas, strict=True)], dtype=torch.float32
    )


def _codes() -> torch.Tensor:
    """By the top 12 bits of a float32."""
    table, sizes = torch.zeros(2, 2048, dtype=torch.uint8), value_table(hif8)[1:128]
    codes = torch.arange(1, 128, dtype=torch.uint8)
    table[:, sizes.view(torch.int32) >> 20] = torch.stack([codes, codes + 128])
    return table.flatten()


hif8 = named("hif8", HiFloat8())
