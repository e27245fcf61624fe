"""What a monitor has measured, as rows and as a heat map."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch

from mxarray.analysis import history
from mxarray.analysis.totals import Totals
from mxarray.core.errors import check_choice, check_flag, describe
from mxarray.training.plan import PRODUCTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OPERANDS = tuple(f"{product} {side}" for product in PRODUCTS for side in ("lhs", "rhs"))
_MOST_LOOSE = 2048
_PLOT = "nn.monitor: plot"


@attrs.define
class Call:
    """One call of a layer, with its recomputation and its backward pass."""

    step: int
    layer: str
    training: bool
    """It can turn True later, when a backward pass reaches the call."""


class Label(NamedTuple):
    call: Call
    projection: int
    operand: str
    format: str | None


class Samples:
    """Labelled sums, which stay on their device until they are read."""

    def __init__(self) -> None:
        self._loose: dict[tuple[int, torch.device], list[tuple[Label, torch.Tensor]]] = defaultdict(list)
        self._packed: dict[int, list[tuple[Sequence[Label], torch.Tensor]]] = defaultdict(list)

    def add(self, label: Label, sums: torch.Tensor) -> None:
        loose = self._loose[label.call.step, sums.device]
        loose.append((label, sums))
        if len(loose) >= _MOST_LOOSE:
            self.pack()

    def pack(self) -> None:
        """Make one tensor of many, since each takes far more memory than its few numbers."""
        loose, self._loose = self._loose, defaultdict(list)
        for (step, _), pairs in loose.items():
            self._packed[step].append(([label for label, _ in pairs], torch.stack([s for _, s in pairs])))

    def steps(self) -> list[int]:
        self.pack()
        return sorted(self._packed)

    def read(self, step: int) -> Iterable[tuple[Label, Totals]]:
        self._packed[step] = [(labels, sums.cpu()) for labels, sums in self._packed[step]]
        for labels, sums in self._packed[step]:
            yield from zip(labels, map(Totals.read, sums.tolist()), strict=True)


class Log:
    """What `mx.nn.monitor` has measured. It can be read during the run and after it."""

    def __init__(self, layers: Sequence[str], end_step: Callable[[], None]) -> None:
        self._order = {layer: number for number, layer in enumerate(layers)}
        self._samples, self._handed_out = Samples(), 0
        # The monitor keeps these three up to date.
        self._end_step: Callable[[], None] | None = end_step
        self._finished = 0
        self._why_empty: str | None = None

    def step(self) -> None:
        """End the current step, if no optimizer does. It does nothing if no layer has run in the step."""
        if self._end_step is None:
            raise RuntimeError("nn.monitor: step() needs a running monitor. Call it inside the with block.")
        self._end_step()

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each step, layer and operand so far."""
        return self._rows(self._steps())

    def new_rows(self) -> list[dict[str, Any]]:
        """The rows of the steps that have ended since the last call of this method."""
        start, self._handed_out = self._handed_out, self._finished
        return self._rows(step for step in self._steps() if start <= step < self._finished)

    def _steps(self) -> list[int]:
        steps = self._samples.steps()
        if not steps and self._why_empty is not None:
            raise RuntimeError(self._why_empty)
        return steps

    def _rows(self, steps: Iterable[int]) -> list[dict[str, Any]]:
        return [row for step in steps for row in self._rows_of(step)]

    def _rows_of(self, step: int) -> Iterable[dict[str, Any]]:
        pools: dict[tuple[bool, str, int, str, str | None], Totals] = {}
        for (call, projection, operand, format), totals in self._samples.read(step):
            key = call.training, call.layer, projection, operand, format
            pools[key] = pools[key].pooled(totals) if key in pools else totals
        for key in sorted(pools, key=lambda k: (k[0], self._order[k[1]], k[2], OPERANDS.index(k[3]))):
            training, layer, projection, operand, format = key
            count, snr, clipped, flushed, nonfinite = pools[key].figures()
            yield {
                "step": step,
                "training": training,
                "layer": layer if projection == 1 else f"{layer}#{projection}",
                "operand": operand,
                "format": format,
                "count": count,
                "snr": snr,
                "amax": pools[key].amax,
                "clipped": clipped,
                "flushed": flushed,
                "nonfinite": nonfinite,
            }

    def plot(
        self,
        measure: str = "snr",
        operand: str | None = None,
        *,
        layers: str = "*",
        training: bool | None = None,
    ) -> "Figure":
        """A heat map of "snr", "amax", "clipped" or "flushed", for the layers that match a glob pattern.

        Without `operand`, a cell shows the worst one. Without `training`, it shows training passes if any.
        """
        check_choice(_PLOT, "measure", measure, tuple(history.MEASURES))
        if operand is not None:
            check_choice(_PLOT, "operand", operand, OPERANDS)
        if not isinstance(layers, str):
            raise TypeError(f"{_PLOT}: layers must be a glob pattern, got {describe(layers)}.")
        rows = self.rows()
        training = any(row["training"] for row in rows) if training is None else training
        check_flag(_PLOT, "training", training)
        chosen = [
            row
            for row in rows
            if row["training"] == training
            and operand in (None, row["operand"])
            and fnmatchcase(row["layer"], layers)
        ]
        if not chosen:
            found = {key: list(dict.fromkeys(row[key] for row in rows))[:6] for key in ("operand", "layer")}
            raise ValueError(
                f"{_PLOT}: no row has operand={operand!r}, layers={layers!r} and training={training}. "
                f"The log has the operands {found['operand']}, and first the layers {found['layer']}."
            )
        chosen.sort(
            key=lambda row: self._order.get(row["layer"], self._order.get(row["layer"].rpartition("#")[0], 0))
        )
        subject = (operand or "the worst operand") + ("" if training else ", in evaluation")
        return history.figure(chosen, measure, subject)

    def __repr__(self) -> str:
        return f"Log(layers={len(self._order)}, measured_steps={len(self._samples.steps())})"
