"""`scale_rule="mse"`: of the stored scales around the default one, each block keeps the best."""

import math

import torch

from mxarray.core import packing, row_indices
from mxarray.core.blocks import blocks, zero_past_groups
from mxarray.core.geometry import Extent, Geometry
from mxarray.formats.element import EXPONENT
from mxarray.formats.format import Format
from mxarray.formats.scaling import TINY
from mxarray.formats.source import Quantized, Source

_SHORT_BLOCK = 64


def rounds(format: Format) -> list[list[int]]:
    """The steps, in codes of the scale, that each round tries from the best scale of the round before.

    In eighths of a binade, the first goes six up, since a larger scale often fits the largest values better,
    and two down. It goes further down where clipping pays: for few bits, and for long blocks.
    """
    codes = format.scaling._scale_type.codes_per_binade
    is_long = (format.along or math.inf) * (format.across or math.inf) > _SHORT_BLOCK
    down = {1: 16, 2: 14, 3: 8}.get(format.element.bits, 2) + 6 * is_long
    stride = max(codes // 8, 1)
    first = range(-math.ceil(down * codes / 8), math.ceil(6 * codes / 8) + 1, stride)
    return [[step for step in first if step], *([-s, s] for s in (stride // 2, stride // 4) if s)]


def quantize(source: Source) -> Quantized:
    """The errors are those of rounding to nearest if the rounding is stochastic, which so stays unbiased."""
    encoding, geometry = source.request.encoding, source.geometry
    format, scaling = encoding.format, encoding.format.scaling
    scale_type, trial = scaling._scale_type, source.without_noise()
    first = scaling._quantize(trial)
    # Errors are measured in the binade of the block's maximum, where their squares stay in range.
    unit = 1 / (source.maxima().view(torch.int32) & EXPONENT).view(torch.float32).clamp(TINY, 1 / TINY)

    def errors(q: Quantized) -> torch.Tensor:
        difference = scaling._dequantize(q, format.grid, geometry) - source.values.signed
        return _sums(geometry.combine(torch.mul, difference, unit).square(), geometry)

    def with_scale(source: Source, bits: torch.Tensor) -> Quantized:
        return scaling._quantize(
            source.given(
                scale=scale_type.load(scale_type.from_bits(bits)).nan_to_num(0),
                zero_point=first.zero_point,
                global_scale=first.global_scale if encoding.has_outer else None,
            )
        )

    best, least = scale_type.to_bits(scaling._primary(first.scales)).int(), errors(first)
    for steps in rounds(format):
        centre = best
        for step in steps:
            bits = (centre.clamp_max(scale_type.code_range[1]) + step).clamp(*scale_type.code_range)
            error = errors(with_scale(trial, bits))
            best, least = torch.where(error < least, bits, best), torch.where(error < least, error, least)
    return with_scale(source, best)


def _sums(terms: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Over each block, in an order that every device keeps: the second half is added to the first."""
    if geometry.split is not None and geometry.spans[-2] is None:
        return _group_sums(terms, geometry)
    terms = blocks(terms, geometry)
    length = terms.shape[-1]
    terms = packing.extended(terms, -1, (1 << max(length - 1, 0).bit_length()) - length)
    while terms.shape[-1] > 1:
        terms = torch.add(*terms.chunk(2, -1))
    return terms[..., 0]


def _group_sums(terms: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Each row takes in twice as many of the following rows of its group, step by step."""
    assert geometry.groups is not None
    groups, rows = geometry.groups, terms.shape[-2]
    terms = _sums(
        zero_past_groups(terms, groups), Geometry(terms.shape, Extent(1, geometry.spans.get(-1, 1)), -1, None)
    )
    terms, row = packing.extended(terms, -2, 1), torch.arange(rows + 1, device=terms.device)
    ends = groups.ends.index_select(0, row_indices.scale_index(rows + 1, None, groups, terms.device))
    for stage in range(rows.bit_length()):
        terms = terms + terms.index_select(-2, torch.where(row + 2**stage < ends, row + 2**stage, rows))
    return terms.index_select(-2, groups.starts)
