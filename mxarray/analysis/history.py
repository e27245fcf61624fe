"""The heat map of layers over steps."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from mxarray.analysis import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

MEASURES = {"snr": "SNR (dB)", "amax": "amax", "clipped": "Clipped share", "flushed": "Flushed share"}

Panel = tuple[str, dict[str, str]]
"""A title, and the label of each layer."""

_MOST_LISTED, _MOST_LABELS, _ACROSS = 40, 64, 4
_WIDE_CELLS, _NARROW_CELLS = 200, 100
_LINE, _LETTER = 0.16, 0.07  # inches
_INDEX = re.compile(r"(?<![^.])\d+(?![^.#])")
_BLANK, _BROKEN = "lightgray", "red"


def figure(rows: Sequence[Mapping[str, Any]], measure: str, subject: str) -> "Figure":
    """A cell shows the worst of the rows that it covers. Layers keep the order of their first rows."""
    names = list(dict.fromkeys(row["layer"] for row in rows))
    stacks, rest = _panels(names)
    across = math.ceil(len(stacks) / math.ceil(len(stacks) / _ACROSS)) if stacks else 1
    lines = [stacks[first : first + across] for first in range(0, len(stacks), across)]
    lines += [[("", {name: name for name in rest})]] if rest else []
    heights = [_LINE * max(min(len(labels), _MOST_LABELS) for _, labels in line) for line in lines]
    heights = heights if stacks else [max(heights[0] * 1.3, 1.3)]
    margin = _LETTER * max(map(len, rest), default=0)
    result = plots.blank(max(3 * across + 1.5, 7 + margin), sum(heights) + 0.65 * len(lines) + 0.7)

    from matplotlib import cm, colormaps, patches

    steps = sorted({row["step"] for row in rows})
    values, broken = _grids(rows, measure, names, steps)
    if bool(values.isnan().all()) and not bool(broken.any()):
        raise ValueError(
            f"nn.monitor: plot: no row has {measure!r} for {subject}. An unquantized operand has only an "
            "amax, and a quantizer that returns a plain tensor has no share clipped. Choose another."
        )
    norm = _norm(values, measure)
    colors = colormaps["viridis_r" if measure == "snr" else "viridis"].with_extremes(bad=_BLANK)
    span = math.ceil(len(steps) / (_NARROW_CELLS if across > 1 else _WIDE_CELLS))
    cells = _worst(-values, span).neg() if measure == "snr" else _worst(values, span)
    pixels = colors(norm(cells.clamp(norm.vmin, norm.vmax).numpy()))
    pixels[(_worst(broken.double(), span) > 0).numpy()] = 1, 0, 0, 1

    # Subfigures, so that the long names of the last line do not push the panels above it aside.
    body, side = result.subfigures(1, 2, width_ratios=[result.get_figwidth() - 1.1, 1.1], squeeze=False)[0]
    parts = body.subfigures(len(lines), 1, height_ratios=[h + 0.65 for h in heights], squeeze=False)[:, 0]
    for part, line in zip(parts, lines, strict=True):
        places = part.subplots(1, across if line[0][0] else 1, squeeze=False)[0]
        for axes, (title, labels) in zip(places, line, strict=False):
            _draw(axes, pixels[[names.index(name) for name in labels]], list(labels.values()), steps, span)
            axes.set_title(_wrapped(title), fontsize="small", parse_math=False)
        places[0].set_ylabel("layer" if line[0][0] else "", fontsize="small")
        for axes in places[len(line) :]:
            axes.set_axis_off()
    bar = side.add_subplot()
    bar.set_box_aspect(4 * result.get_figheight())
    shares = measure in ("clipped", "flushed")
    side.colorbar(cm.ScalarMappable(norm, colors), bar, format=plots.percent if shares else None)
    keys = [(_BLANK, "unquantized or not measured", cells.isnan()), (_BROKEN, "not finite", broken)]
    if handles := [patches.Patch(color=color, label=label) for color, label, used in keys if used.any()]:
        result.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    result.suptitle(
        f"{MEASURES[measure]} of {subject}" + (" (brighter is worse)" if measure == "snr" else "")
    )
    return result


def _panels(names: list[str]) -> tuple[list[Panel], list[str]]:
    """In a deep model, a panel for each set of layers whose names differ only in numbers. Then the rest."""
    if len(names) <= _MOST_LISTED:
        return [], names
    stacks: dict[str, dict[str, str]] = {}
    for name in names:
        stacks.setdefault(_INDEX.sub("*", name), {})[name] = ".".join(_INDEX.findall(name))
    panels = [(title, labels) for title, labels in stacks.items() if len(labels) > 1]
    return panels, [name for labels in stacks.values() if len(labels) == 1 for name in labels]


def _wrapped(title: str) -> str:
    """Lines break after a dot."""
    return textwrap.fill(title.replace(".", ". "), 42).replace(". ", ".")


def _grids(
    rows: Sequence[Mapping[str, Any]], measure: str, names: list[str], steps: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """By layer and step, the worst value or NaN, and whether an operand was not finite."""
    line, column = ({key: place for place, key in enumerate(keys)} for keys in (names, steps))
    values, broken = [[math.nan] * len(steps) for _ in names], [[False] * len(steps) for _ in names]
    worse = min if measure == "snr" else max
    for row in rows:
        i, j, value = line[row["layer"]], column[row["step"]], row[measure]
        broken[i][j] |= row["nonfinite"] > 0
        if not math.isnan(value):
            values[i][j] = worse(value, values[i][j])  # both keep their first argument against NaN
    return torch.tensor(values, dtype=torch.float64, device="cpu"), torch.tensor(broken, device="cpu")


def _worst(grid: torch.Tensor, span: int) -> torch.Tensor:
    """Resampling would drop a lone bad step, so each cell takes the largest of `span` steps."""
    padded = torch.nn.functional.pad(grid, (0, -grid.shape[1] % span), value=math.nan)
    runs = torch.unflatten(padded, 1, (-1, span))
    return runs.masked_fill(runs.isnan(), -math.inf).amax(-1).masked_fill(runs.isnan().all(-1), math.nan)


def _norm(values: torch.Tensor, measure: str) -> "Normalize":
    from matplotlib import colors

    known = values[values.isfinite() & ((values > 0) | (measure == "snr"))]
    low, high = (float(known.min()), float(known.max())) if len(known) else (0.01, 0.01)
    if measure == "amax":
        return colors.LogNorm(low, high) if high > 10 * low else colors.Normalize(0, high)
    if measure == "snr":  # a tenth of a decibel should not look like a difference
        spare = max(0, 1 - (high - low)) / 2
        return colors.Normalize(low - spare, high + spare)
    return colors.Normalize(0, high)


def _draw(axes: "Axes", pixels: Any, labels: list[str], steps: list[int], span: int) -> None:
    from matplotlib import ticker

    extent = (-0.5, pixels.shape[1] * span - 0.5, len(labels) - 0.5, -0.5)
    axes.imshow(pixels, aspect="auto", interpolation="nearest", extent=extent)
    shown = range(0, len(labels), math.ceil(len(labels) / _MOST_LABELS))
    axes.set_yticks(shown, [labels[place] for place in shown], parse_math=False)
    places = ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]).tick_values(0, max(len(steps) - 1, 1))
    columns = [int(place) for place in places if 0 <= place < len(steps)]
    axes.set_xticks(columns, [str(steps[column]) for column in columns])
    axes.set_xlim(-0.5, len(steps) - 0.5)
    axes.set_xlabel("step", fontsize="small")
    axes.tick_params(labelsize="small", length=2)
