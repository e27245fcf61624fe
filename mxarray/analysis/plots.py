"""The figure of an analysis."""

import math
import textwrap
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CELLS = 128
_BAR = "#3b6ea5"


class Usage(NamedTuple):
    codes: dict[float, int]
    """How often each of the element's values occurs, in ascending order. Both zeros count as one."""
    scales: torch.Tensor
    """Those of the blocks that hold more than zeros, with the global scale multiplied in."""


def blank(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot: needs matplotlib. Install it with: pip install 'mxarray[plot]'") from error

    # pyplot teaches a notebook to show figures. Closing keeps it from showing this one twice, or holding it.
    result = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(result)
    return result


def figure(title: str, block_error: torch.Tensor, usage: Usage | None) -> "Figure":
    result = blank(5 if usage is None else 11, 3.3)
    result.suptitle(textwrap.fill(title, 45 if usage is None else 110), parse_math=False)
    _heat_map(result, result.add_subplot(1, 1 if usage is None else 3, 1), block_error)
    if usage is not None:
        _codes(result.add_subplot(1, 3, 2), usage.codes)
        _scales(result.add_subplot(1, 3, 3), usage.scales)
    return result


def _is_empty(axes: "Axes", title: str, empty: bool) -> bool:
    axes.set_title(title, fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    if empty:
        axes.text(0.5, 0.5, "none", ha="center", color="gray", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
    return empty


def _heat_map(result: "Figure", axes: "Axes", errors: torch.Tensor) -> None:
    from matplotlib import colormaps, ticker

    if _is_empty(axes, "Relative error by block", bool(errors.isnan().all())):
        return
    grid = torch.atleast_2d(errors).flatten(0, -2).nan_to_num(nan=-1.0, posinf=math.inf)
    rows, columns = grid.shape
    # Resampling would drop or blur a lone bad block, so each cell shows the worst that it covers.
    step = -(-rows // _CELLS), -(-columns // _CELLS)
    cells = torch.nn.functional.max_pool2d(grid[None], step, ceil_mode=True)[0]
    top = float(cells.nan_to_num(posinf=0).max().clamp(min=0)) or 1.0
    image = axes.imshow(
        cells.masked_fill(cells < 0, math.nan).clamp(max=2 * top).numpy(),
        cmap=colormaps["viridis"].with_extremes(bad="lightgray", over="red"),
        vmin=0,
        vmax=top,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, cells.shape[1] * step[1] - 0.5, cells.shape[0] * step[0] - 0.5, -0.5),
    )
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xlabel="block column")
    axes.set_ylabel("block row" if errors.ndim <= 2 else "block row, matrices stacked")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    result.colorbar(image, format=percent)
    row, column = cells.isinf().nonzero().T + 0.5
    if len(row):
        x, y = (column * step[1]).clamp(max=columns), (row * step[0]).clamp(max=rows)
        axes.plot(x.numpy() - 0.5, y.numpy() - 0.5, "rs", markersize=4, clip_on=False)
        axes.set_title("Relative error by block (red: not finite)", fontsize="medium")


def percent(share: float, _: object) -> str:
    return f"{100 * share:.4g}%"


def _codes(axes: "Axes", counts: dict[float, int]) -> None:
    values, total = list(counts), sum(counts.values())
    if _is_empty(axes, "Code usage", not total):
        return
    shares, few = [count / total for count in counts.values()], len(values) <= 16
    if few:
        axes.bar(range(len(values)), shares, color=_BAR)
    else:
        axes.stairs(shares, [edge - 0.5 for edge in range(len(values) + 1)], fill=True, color=_BAR)
    zero, last = values.index(0), len(values) - 1
    side = (last - zero + 1) // 2
    ticks = range(len(values)) if few else [0, zero - side, zero, zero + side, last]
    axes.set_xticks(ticks, [f"{values[tick]:.5g}" for tick in ticks], rotation=90 if few else 0)
    axes.set(xlabel="element value", ylabel="share of values")
    axes.yaxis.set_major_formatter(percent)


def _scales(axes: "Axes", scales: torch.Tensor) -> None:
    from matplotlib import ticker

    if _is_empty(axes, "Scales of nonzero blocks", not scales.numel()):
        return
    powers = scales.double().log2()
    low, high = math.floor(powers.min()), math.ceil(powers.max())
    split = 1 if torch.equal(powers, powers.round()) else max(1, min(4, 48 // (high - low)))
    edges = (torch.arange(low * split, high * split + 2) - 0.5) / split
    axes.hist(powers.numpy(), edges.tolist(), color=_BAR, rwidth=0.85)
    axes.set(xlabel="log2 of the scale", ylabel="blocks", xlim=(low - 1, high + 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(6, integer=True))
