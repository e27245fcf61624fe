"""Minifloat block scales under a float32 global scale, in the operation order of TransformerEngine 2.20."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from mxarray.core.blocks import by_block, outer_maxima, without_gaps
from mxarray.core.derived import constant
from mxarray.core.geometry import Geometry
from mxarray.formats.element import look_up, value_table
from mxarray.formats.minifloat import TORCH_DTYPES, Minifloat
from mxarray.formats.request import Encoding, Request, float32
from mxarray.formats.scale_type import Choice, Errors, ScaleType, given_part, refused_options
from mxarray.formats.scaling import LARGEST, divide
from mxarray.formats.source import Quantized, Source

if TYPE_CHECKING:
    from mxarray.formats.format import Format

_LARGEST_COMPARED_BLOCK = 256
SHORTEST_CORRECTED = 32
"""MS-EDEN corrects a multiple of this many values of an axis or group. The rest get `with_headroom`."""


class Global(NamedTuple):
    """Both scales are NaN if `amax` is not finite."""

    amax: torch.Tensor
    encode: torch.Tensor
    decode: torch.Tensor


class MinifloatScale(ScaleType):
    """Block scales of type `element`. The code with all bits set is NaN, whatever the element makes of it."""

    element: Minifloat

    _rules = ("amax", "four_over_six", "four_over_six_abs", "mse")
    _default_outer = "tensor"

    def __init__(self, element: Minifloat) -> None:
        self._fill(element)

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def codes_per_binade(self) -> int:
        return 1 << self.element.mantissa_bits

    @property
    def code_range(self) -> tuple[int, int]:
        return 1, min(self.element.max_code, (1 << self.bits) - 2)

    @property
    def top(self) -> float:
        return self.element.value(self.code_range[1])

    @property
    def torch_dtype(self) -> torch.dtype | None:
        return TORCH_DTYPES.get(self.element) if self.bits == 8 else None

    @property
    def _significant_bits(self) -> int:
        return self.element.mantissa_bits + 1

    def store(self, wanted: torch.Tensor) -> torch.Tensor:
        return self.element.encode(wanted.nan_to_num(0).abs().clamp_max(self.top))

    def load(self, stored: torch.Tensor) -> torch.Tensor:
        return look_up(constant(_values, stored.device, self.element), stored)

    def full_range(self, encoding: Encoding) -> float:
        """Four-over-six leaves room for 1.5 times the scale, from a power of two."""
        top = 2.0 ** (math.frexp(self.top / 1.5)[1] - 1) if encoding.compares_errors else self.top
        return float32(encoding.target * float32(encoding.scale_max or top))

    def global_scales(self, amax: torch.Tensor, encoding: Encoding) -> Global:
        encode = (amax.new_full((), self.full_range(encoding)) / amax).clamp(max=LARGEST)
        encode = torch.where(amax.isfinite(), torch.where(amax == 0, 1, encode), math.nan)
        return Global(amax, encode, encode.new_ones(()) / encode)

    def pick(
        self, extremes: Mapping[str, torch.Tensor], request: Request, geometry: Geometry, errors: Errors
    ) -> Choice:
        amax, encoding, given = extremes["size"], request.encoding, request.global_scale
        is_measured = encoding.has_outer and given is None
        if is_measured:
            grid = self.global_scales(outer_maxima(amax.nan_to_num(math.inf, math.inf), geometry), encoding)
        else:
            shape = geometry.outer.scale_shape
            decode = amax.new_ones(shape) if given is None else given.reshape(shape)
            grid = Global(decode * self.full_range(encoding), decode.new_ones(()) / decode, decode)
        outer = Global(*(by_block(part, geometry) for part in grid))

        def candidate(wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            value = self.load(code := self.store(wanted))
            return code, (value.new_ones(()) / (value * outer.decode)).clamp(max=LARGEST), value

        if (wanted := given_part(request.scale, geometry)) is not None:
            code, factor, _ = candidate(wanted * outer.encode if is_measured else wanted)
        elif not encoding.compares_errors:
            code, factor, _ = candidate(amax * (outer.encode * float32(1 / encoding.target)))
        else:
            wanted = divide(amax, encoding.target) * outer.encode
            six, four = candidate(wanted), candidate(wanted * 1.5)
            better = errors(*four[1:], outer.amax) < errors(*six[1:], outer.amax)
            code, factor = torch.where(better, four[0], six[0]), torch.where(better, four[1], six[1])
        if not is_measured:  # no global scale has turned NaN
            spoiled = ~amax.isfinite() & outer.decode.isfinite()
            code, factor = self.spoil(code, spoiled), factor.masked_fill(spoiled, math.nan)
        stored = without_gaps(grid.decode, geometry.outer).reshape(geometry.global_shape).clone()
        return Choice(code.contiguous(), None, stored if encoding.has_outer else None, factor.contiguous())

    def _quantize(self, source: Source) -> Quantized:
        return self._quantize_blocks(source)

    def _check(self, format: "Format") -> None:
        if isinstance(format.block, str):
            raise ValueError(
                f"Format: {str(self.element).upper()} scales need blocks of a given size, got "
                f"{format.block!r}."
            )

    def _check_options(self, encoding: Encoding) -> str | None:
        format, largest = encoding.format, encoding.scale_max
        if encoding.compares_errors and max(format.across or 1, format.along or 1) > _LARGEST_COMPARED_BLOCK:
            return f"four-over-six needs blocks of at most {_LARGEST_COMPARED_BLOCK}"
        if largest is not None and not 1 <= largest <= self.top:
            return f"scale_max must be from 1 to {self.top:g}"
        if largest is not None and (format.outer is None or encoding.is_outer_given):
            return "scale_max needs a global scale that is measured"
        return refused_options(encoding, "scale_max")


def _values(element: Minifloat) -> torch.Tensor:
    table = value_table(element)[: 1 << element.bits].repeat(256 >> element.bits)
    table[(1 << element.bits) - 1] = math.nan
    return table


def full_range(encoding: Encoding) -> float:
    return encoding.format.scaling._scale_type.full_range(encoding)


def with_headroom(encoding: Encoding) -> Encoding:
    """Unbiased stochastic rounding under E4M3 scales, and under the same global scale."""
    target = max(encoding.format.grid.max * 16 / 17, full_range(encoding) / 448)
    scale_max = min(full_range(encoding) / target, 448)
    return Encoding(encoding.format, encoding.axis, "amax", "stochastic", target, scale_max=scale_max)
