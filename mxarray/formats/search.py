"""`scale_rule="mse"`: of the stored scales around the default one, each block keeps the best."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from mxarray.core import packing, row_indices
from mxarray.core.blocks import blocks, zero_past_groups
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.formats.element import EXPONENT
from mxarray.formats.format import Format
from mxarray.formats.request import Request
from mxarray.formats.scaling import TINY
from mxarray.formats.source import Quantized, Source

_SHORT_BLOCK = 64


def rounds(format: Format) -> list[list[int]]:
    """The steps, in codes of the scale, that each round tries from the best scale of the round before.

    In eighths of a binade, the first goes six up, since a larger scale often fits the largest values better,
    and two down. It goes further down where clipping pays: for few bits, and for long blocks. The default
    scale comes first, and so wins a tie.
    """
    codes, bits = format.scaling._scale_type.codes_per_binade, format.element.bits
    is_long = (format.along or math.inf) * (format.across or math.inf) > max(4 ** (bits - 1), _SHORT_BLOCK)
    down = {1: 16, 2: 14, 3: 8}.get(bits, 2) + 6 * is_long
    stride = max(codes // (4 if bits <= 2 else 8), 1)
    first = range(-math.ceil(down * codes / 8), math.ceil(6 * codes / 8) + 1, stride)
    finer = [step for step in (codes // 8, codes // 16, codes // 32) if 0 < step < stride]
    return [[0, *filter(None, first)], *([-step, step] for step in finer)]


def quantize(source: Source) -> Quantized:
    """The errors are those of rounding to nearest if the rounding is stochastic, which so stays unbiased."""
    format, geometry, trial = source.request.encoding.format, source.geometry, source.without_noise()
    scaling, scale_type = format.scaling, format.scaling._scale_type
    first = scaling._quantize(trial)
    default = scale_type.to_bits(scaling._primary(first.scales)).int()
    # Squares stay in range in the binade of the largest value that the default scale reaches.
    largest = scaling._block_scales(
        scale_type.from_bits(default.clamp(*scale_type.code_range)), first.global_scale, geometry
    )
    binade = ((largest * format.grid.max).view(torch.int32) & EXPONENT).view(torch.float32)
    unit = 1 / binade.clamp(TINY, 1 / TINY)

    def with_scale(source: Source, bits: torch.Tensor) -> Quantized:
        return scaling._quantize(
            source.given(**given_parts(source.request, bits, first.zero_point, first.global_scale))
        )

    def errors(candidates: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        for bits in candidates:
            values = scaling._dequantize(with_scale(trial, bits), format.grid, geometry)
            yield _sums(geometry.combine(torch.mul, values - source.values.signed, unit).square(), geometry)

    return with_scale(source, best(format, default, errors))


def best(
    format: Format, default: torch.Tensor, errors: Callable[[list[torch.Tensor]], Iterable[torch.Tensor]]
) -> torch.Tensor:
    """Scales are the int32 of their bits. `errors` gives the blocks' errors for each scale of a round."""
    lowest, highest = format.scaling._scale_type.code_range
    chosen, least = default, torch.full_like(default, math.inf, dtype=torch.float32)
    for steps in rounds(format):
        centre = chosen.clamp_max(highest)
        candidates = [(centre + step).clamp(lowest, highest) if step else chosen for step in steps]
        for bits, error in zip(candidates, errors(candidates), strict=True):
            is_better = error < least
            chosen, least = torch.where(is_better, bits, chosen), torch.where(is_better, error, least)
    return chosen


def given_parts(
    request: Request, bits: torch.Tensor, zero_point: torch.Tensor | None, global_scale: torch.Tensor | None
) -> dict[str, torch.Tensor | None]:
    """What turns the request into one for these scales, with the default rule's other parts."""
    scale_type = request.encoding.format.scaling._scale_type
    return {
        "scale": scale_type.load(scale_type.from_bits(bits)).nan_to_num(0),
        "zero_point": zero_point,
        "global_scale": global_scale if request.encoding.has_outer else None,
    }


def _sums(terms: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Over each block in row-major order, or over each row first if the block is a whole matrix."""
    if geometry.spans.get(-2, 1) is not None:
        return _pairwise(blocks(terms, geometry))
    return column_sums(_pairwise(terms)[..., None] if -1 in geometry.spans else terms, geometry.groups)


def _pairwise(terms: torch.Tensor) -> torch.Tensor:
    """Along the last axis, in an order that every device keeps: neighbours, then neighbouring pairs, ..."""
    length = terms.shape[-1]
    terms = packing.extended(terms, -1, (1 << max(length - 1, 0).bit_length()) - length)
    while terms.shape[-1] > 1:
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms[..., 0]


def column_sums(terms: torch.Tensor, groups: Groups | None) -> torch.Tensor:
    """Pairwise, in each group: each row takes in twice as many of the following rows, step by step."""
    if groups is None:
        return _pairwise(terms.mT)[..., None, :]
    rows = terms.shape[-2]
    terms = packing.extended(zero_past_groups(terms, groups), -2, 1)
    row = torch.arange(rows + 1, device=terms.device)
    ends = groups.ends.index_select(0, row_indices.scale_index(rows + 1, None, groups, terms.device))
    for stage in range(rows.bit_length()):
        terms = terms + terms.index_select(-2, torch.where(row + 2**stage < ends, row + 2**stage, rows))
    starts = groups.starts
    return terms.index_select(-2, torch.where(starts < groups.ends, starts, rows))
