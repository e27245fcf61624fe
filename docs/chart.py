"""Draws performance.svg from the first table of performance.md: `python docs/chart.py`."""

import itertools
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_PAGE = Path(__file__).with_name("performance.md")
_TICKS = [0.25, 0.5, 1, 2, 4, 8]
_COLUMNS = [(3, -0.3, "tab:blue"), (4, -0.1, "tab:orange"), (5, 0.1, "tab:green"), (6, 0.3, "tab:purple")]


def _table() -> list[list[str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), _PAGE.read_text("utf-8").splitlines())
    rows = itertools.takewhile(lambda line: line.startswith("|"), lines)
    return [[cell.strip() for cell in row.replace("`", "").strip("|").split("|")] for row in rows]


def _numbers(cell: str) -> list[float]:
    return [float(number) for number in re.findall(r"[\d.]+", cell)]


def chart() -> Figure:
    header, _, *rows = _table()
    figure = Figure(figsize=(9, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        for column, shift, colour in _COLUMNS:
            ends, label = _numbers(row[column]), None if y else header[column]
            axes.plot(
                ends, [y + shift] * len(ends), "o-", color=colour, linewidth=4, markersize=4, label=label
            )
        axes.vlines(_numbers(row[2]), y - 0.4, y + 0.4, color="black", label="" if y else "target")
    axes.set_yticks(range(len(rows)), [f"{row[0]} / {row[1]}" for row in rows])
    axes.set(xscale="log", xlabel="time over the baseline's; less is faster", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.minorticks_off()
    axes.grid(color="0.9")
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxarray"}):
        chart().savefig(_PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
