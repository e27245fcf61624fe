"""The gradients of a quantization, by ordinary operators on whole tensors."""

from typing import NamedTuple

import torch

from mxarray.core.blocks import block_sums, zero_past_groups
from mxarray.core.geometry import Geometry
from mxarray.core.tensor import QuantizedTensor, geometry
from mxarray.formats import Format
from mxarray.formats.source import Quantized, Slopes
from mxarray.primitives.backends.emulated.quantize import unpacked
from mxarray.primitives.layouts import plain

PARTS = ("scale", "global_scale", "zero_point")


class Factors(NamedTuple):
    """The stored scales and global scales, in float32."""

    scale: torch.Tensor
    global_scale: torch.Tensor | None


def factors(format: Format, scales: torch.Tensor, global_scale: torch.Tensor | None) -> Factors:
    return Factors(format.scaling._scale_type.load(format.scaling._primary(scales)), global_scale)


def result_shape(name: str, cover: Geometry) -> tuple[int, ...]:
    if name not in PARTS:
        return tuple(cover.shape)
    return cover.global_shape if name == "global_scale" else cover.scale_shape


def from_slopes(
    name: str, slopes: Slopes, cotangent: torch.Tensor, by: Factors, cover: Geometry
) -> torch.Tensor:
    """One result of the primitive, differentiably."""

    def times_scale(terms: torch.Tensor) -> torch.Tensor:
        return cover.combine(torch.mul, terms, by.scale)

    def times_global_scale(terms: torch.Tensor) -> torch.Tensor:
        if by.global_scale is None:
            return terms
        return cover.outer.combine(torch.mul, terms, by.global_scale.reshape(cover.outer.scale_shape))

    if name == "x":
        return zero_past_groups(torch.where(slopes.clipped, 0, cotangent), cover.groups)
    if name == "scale":
        return block_sums(times_global_scale(cotangent.float() * slopes.slopes), cover)
    if name == "global_scale":
        sums = block_sums(times_scale(cotangent.float() * slopes.slopes), cover.outer)
        return sums.reshape(cover.global_shape)
    if name == "zero_point":
        terms = torch.where(slopes.clipped, cotangent.float(), 0)
        return -block_sums(times_global_scale(times_scale(terms)), cover)
    result: torch.Tensor = zero_past_groups(getattr(slopes, name).float(), cover.groups)
    return result


def of_parts(
    x: torch.Tensor,
    parts: Quantized,
    format: Format,
    cover: Geometry,
    cotangent: torch.Tensor,
    wanted: tuple[str, ...],
) -> list[torch.Tensor]:
    slopes = format.scaling._slopes(x.float(), parts, format.grid, cover)
    by = factors(format, parts.scales, parts.global_scale)
    return [from_slopes(name, slopes, cotangent, by, cover).contiguous() for name in wanted]


def gradients(
    x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
) -> list[torch.Tensor]:
    q = plain(q)
    parts = Quantized(unpacked(q), q.scales, q.zero_point, q.global_scale)
    return of_parts(x, parts, q.format, geometry(q), cotangent, wanted)
