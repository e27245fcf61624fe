"""The result of `mx.analyze`, and how it shows."""

import math
from typing import TYPE_CHECKING

import attrs
import torch

from mxarray.analysis import plots, tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GROUPS_SHOWN = 16


@attrs.frozen
class Summary:
    """The error of some values. A figure with no values to rest on is NaN."""

    count: int
    """The number of values."""
    snr: float
    """The signal-to-noise ratio in decibels, of the values that are finite before and after."""
    clipped: float
    """The share outside the range of their scale. NaN if the quantizer returned a plain tensor."""
    flushed: float
    """The share that was not zero and became zero."""
    nonfinite: float
    """The share that is NaN or infinite, before or after."""


@attrs.frozen(eq=False, repr=False)
class Analysis(Summary):
    """A `Summary` of the whole tensor, and its error by group and by block."""

    by_group: tuple[Summary, ...]
    block_error: torch.Tensor
    """Each block's error norm over its own norm, in the shape of plain scales.

    Infinite for a block with a value that is not finite, and NaN for a scale that covers no value."""
    _title: str
    _details: str
    _usage: plots.Usage | None

    def plot(self) -> "Figure":
        """A heat map of `block_error`, the use of each code, and a histogram of the scales."""
        return plots.figure(f"{self._title}: {_number(self.snr, '.1f')} dB", self.block_error, self._usage)

    def _rows(self) -> tables.Rows:
        groups = list(enumerate(self.by_group))
        hidden = len(groups) - _GROUPS_SHOWN
        if hidden > 0:
            groups = sorted(groups, key=lambda item: _rank(item[1]))[:_GROUPS_SHOWN]
        return [
            ["", "values", "SNR (dB)", "clipped", "flushed", "not finite"],
            _row("all", self),
            *(_row(f"group {number}", group) for number, group in groups),
            *([[f"{hidden} more, none worse", *[""] * 5]] if hidden > 0 else []),
        ]

    def _worst_block(self) -> str:
        errors = self.block_error.nan_to_num(nan=-1.0, posinf=math.inf)
        if not errors.numel() or errors.max() <= 0:
            return ""
        index = [int(i) for i in torch.unravel_index(errors.argmax(), errors.shape)]
        error = float(errors.max())
        return f"Worst block: {index}, " + ("not finite" if math.isinf(error) else f"error {error:.1%}")

    def __repr__(self) -> str:
        lines = f"{self._title} {self._details}", tables.as_text(self._rows()), self._worst_block()
        return "\n".join(lines).rstrip()

    def _repr_html_(self) -> str:
        return f"{tables.card(self._title, self._details, self._rows())}<div>{self._worst_block()}</div>"


def _rank(group: Summary) -> tuple[bool, float]:
    return not group.nonfinite > 0, math.inf if math.isnan(group.snr) else group.snr


def _number(value: float, spec: str) -> str:
    return "-" if math.isnan(value) else format(value, spec)


def _row(name: str, summary: Summary) -> list[str]:
    shares = summary.clipped, summary.flushed, summary.nonfinite
    cells = ["<0.01%" if 0 < share < 1e-4 else _number(share, ".2%") for share in shares]
    return [name, f"{summary.count:,}", _number(summary.snr, ".2f"), *cells]
