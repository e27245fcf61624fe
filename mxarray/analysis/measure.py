"""Where a quantizer loses accuracy."""

import itertools
import math

import torch

from mxarray.analysis.plots import Usage
from mxarray.analysis.report import Analysis, Summary
from mxarray.analysis.totals import Totals
from mxarray.core import packing
from mxarray.core.blocks import zero_past_groups
from mxarray.core.errors import check_float_tensor, describe, negative_axis
from mxarray.core.geometry import Extent, Geometry
from mxarray.core.groups import Groups, check_ends
from mxarray.core.record import Record
from mxarray.core.tensor import QuantizedTensor, geometry, stored
from mxarray.core.torch_internals import is_concrete
from mxarray.formats import Format, Quantizer, QuantizerLike
from mxarray.primitives.groups import groups_of_rows
from mxarray.primitives.layouts import plain
from mxarray.training.clipping import clipped
from mxarray.transforms.rules.quantize import dequantize
from mxarray.transforms.rules.quantize_many import quantize_many


def analyze(
    x: torch.Tensor,
    quantizer: QuantizerLike,
    axis: int = -1,
    groups: Groups | None = None,
    key: torch.Tensor | None = None,
) -> Analysis:
    """Quantize `x` and measure the error: in all, by group and by block.

    `quantizer` is a `Format`, a `Quantizer` or a function that is called like one. The result prints as a
    table, and its `plot()` makes a figure. Rows past the last group are left out.
    """
    check_float_tensor("analyze", "x", x)
    if not (isinstance(quantizer, Format) or callable(quantizer)):
        raise TypeError(
            "analyze: quantizer must be a Format, a Quantizer or a function (x, axis=, groups=, key=), got "
            f"{describe(quantizer)}. From a recipe, take one operand, such as recipe.forward.lhs."
        )
    x, axis = x.detach(), negative_axis("analyze", axis, x.ndim)
    if not is_concrete(x):
        raise ValueError("analyze: needs real values. Call it outside transforms, and off the meta device.")
    groups = groups_of_rows("analyze", x, groups)
    if groups is not None:
        check_ends("analyze", groups.ends.tolist(), x.shape[-2])
    with torch.no_grad():
        (result,) = quantize_many(x, [(quantizer, axis, key)], groups=groups)
    details = f"on {tuple(x.shape)} along axis {axis}"
    if isinstance(result, QuantizedTensor) and x.numel():
        details += f", {8 * result.nbytes / x.numel():.2f} bits per value"
    # Sums are taken on the host, because not every device has float64.
    host = None if groups is None else groups.to("cpu")
    return _measure(x.cpu(), result.to("cpu"), axis, host, quantizer_name(quantizer), details)


def quantizer_name(quantizer: object) -> str:
    if isinstance(quantizer, Quantizer):
        default = Quantizer(quantizer.format)
        options = [
            f"{name}={getattr(value, '__name__', value)}"
            for name in quantizer.__match_args__
            if (value := getattr(quantizer, name)) != getattr(default, name)
        ]
        return ", ".join([str(quantizer.format), *options])
    if isinstance(quantizer, Record) and not callable(quantizer):
        return str(quantizer)
    return getattr(quantizer, "__name__", type(quantizer).__name__)


def _measure(
    x: torch.Tensor,
    result: torch.Tensor | QuantizedTensor,
    axis: int,
    groups: Groups | None,
    title: str,
    details: str,
) -> Analysis:
    q = result if isinstance(result, QuantizedTensor) else None
    decoded = dequantize(result, torch.float32) if isinstance(result, QuantizedTensor) else result.detach()
    live = zero_past_groups(torch.ones_like(x, dtype=torch.bool), groups).bool()
    finite = live & x.isfinite() & decoded.isfinite()
    rows, blocks = [], []

    def add(term: torch.Tensor, by_block: bool = False) -> None:
        rows.append(_row_sums(term))
        if by_block:
            blocks.append(_block_sums(term, q, axis, groups))

    add(live, by_block=True)
    add(x.double().masked_fill_(~finite, 0).square_(), by_block=True)
    add(x.double().sub_(decoded).masked_fill_(~finite, 0).square_(), by_block=True)
    add(live & ~finite, by_block=True)
    add(finite & (x != 0) & (decoded == 0))
    add(torch.zeros_like(live) if q is None else finite & clipped(x, q))
    sums = torch.stack(rows)
    if q is None:
        sums[-1] = math.nan

    count, signal, noise, nonfinite = blocks
    error = torch.where(noise == 0, 0, (noise / signal).sqrt())
    error = error.masked_fill(nonfinite > 0, math.inf).masked_fill(count == 0, math.nan).float()
    spans = itertools.pairwise([] if groups is None else [0, *groups.ends.tolist()])
    by_group = tuple(Summary(*_figures(sums[:, start:end])) for start, end in spans)
    usage = None if q is None else _usage(q, finite, signal > 0)
    return Analysis(*_figures(sums), by_group, error, title, details, usage)


def _row_sums(term: torch.Tensor) -> torch.Tensor:
    term = torch.atleast_2d(term)
    return term.sum([*range(term.ndim - 2), -1], dtype=torch.float64)


def _block_sums(
    term: torch.Tensor, q: QuantizedTensor | None, axis: int, groups: Groups | None
) -> torch.Tensor:
    """Without scales to go by, each run along `axis` counts as a block."""
    if q is not None and q.transposed:
        return _block_sums(term.mT, q.mT, axis, groups).mT
    cover = Geometry(term.shape, Extent(1, None), axis, groups) if q is None else geometry(q)
    # `axes.blocks` would pad each group to the longest block, which can be the whole tensor.
    term = term.double()
    for along in cover.spans:
        shape = list(term.shape)
        shape[along] = cover.scale_shape[along]
        term = term.new_zeros(shape).index_add_(along, cover.index_along(along, term.device), term)
    return term


def _figures(row_sums: torch.Tensor) -> tuple[int, float, float, float, float]:
    return Totals._make([*row_sums.sum(-1).tolist(), math.nan]).figures()


def _usage(q: QuantizedTensor, values: torch.Tensor, blocks: torch.Tensor) -> Usage:
    """The codes and scales that two masks select."""
    if q.transposed:
        values, blocks = values.mT, blocks.mT
    q, element = plain(stored(q)), q.format.grid
    codes = packing.unpack(q.data, element.storage_bits, q.shape[-1])
    counts: dict[float, int] = {}
    for code, count in enumerate(codes[values].bincount(minlength=256).tolist()[: 1 << element.bits]):
        if math.isfinite(value := element.value(code) + 0.0):
            counts[value] = counts.get(value, 0) + count
    used = q.format.scaling._block_scales(q.scales, q.global_scale, geometry(q))[blocks]
    return Usage(dict(sorted(counts.items())), used[(used > 0) & used.isfinite()])
