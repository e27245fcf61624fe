"""What calibration learns about the inputs of each weight."""

import itertools
from collections.abc import Iterator

import torch

from mxarray.core.groups import Groups
from mxarray.core.torch_internals import version_of
from mxarray.formats import Hadamard
from mxarray.nn.projecting import Probe, Use
from mxarray.nn.weights import Slot

Place = tuple[torch.nn.Module, str]
"""A module and the attribute of a weight."""

_STRIP = 256


def by_expert(x: torch.Tensor, groups: Groups | None, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
    rows = x.reshape(-1, x.shape[-1])
    if groups is None:
        yield use.expert or 0, rows
    else:
        for expert, (start, end) in enumerate(itertools.pairwise([0, *groups.ends.tolist()])):
            yield expert, rows[start:end]


class Statistics:
    """Of the rotated input. Weights that are always given the same tensor share one."""

    def __init__(
        self,
        experts: int,
        width: int,
        device: torch.device,
        turn: tuple[Hadamard | None, torch.Tensor | None],
    ) -> None:
        self.tokens, self.turn = [0] * experts, turn
        self.extremes = torch.zeros(experts, 2, device=device)
        self._upper = torch.zeros(experts, width, width, device=device)

    def add(self, x: torch.Tensor, groups: Groups | None, use: Use) -> None:
        rotation, key = self.turn
        for expert, rows in by_expert(x, groups, use):
            if not len(rows):
                continue
            rows = rows.to(self._upper.device, torch.float32)
            rows = rows if rotation is None else rotation(rows, -1, None, key)
            low, high = rows.amin(-1), rows.amax(-1)
            # Some models send every token to every expert, with zeros for those that it did not get.
            self.tokens[expert] += int(((low != 0) | (high != 0)).sum())
            seen = torch.stack([-low.nan_to_num(0, 0, 0).min(), high.nan_to_num(0, 0, 0).max()])
            self.extremes[expert] = torch.maximum(self.extremes[expert], seen)
            with torch.autocast(rows.device.type, enabled=False):
                for start in range(0, rows.shape[1], _STRIP):  # the upper half, which is half the work
                    strip = slice(start, start + _STRIP)
                    self._upper[expert, strip, start:].addmm_(rows[:, strip].mT, rows[:, start:])

    def hessian(self, experts: slice) -> torch.Tensor:
        upper = self._upper[experts].triu()
        return upper + upper.triu(1).mT


class Collector(Probe):
    """The rule of every chosen layer while the float model runs."""

    def __init__(self) -> None:
        self.wanted: dict[Place, Statistics] = {}
        self.marks: dict[Place, list[float]] = {}
        """A summary of each input of this pass, by which two passes can be compared."""
        self.is_marking = False
        self.follows: dict[Place, set[Place | None]] = {}
        """The weight that had the very same input just before, in each call."""
        self.partial: set[Place] = set()
        self._last: tuple[torch.Tensor, int, Place] | None = None

    def _leader(self, place: Place, x: torch.Tensor) -> Place | None:
        if self._last is not None:
            tensor, version, first = self._last
            if tensor is x and version == version_of(x) and first != place:
                return first
        self._last = x, version_of(x), place
        return None

    def __call__(
        self,
        module: torch.nn.Module,
        slot: Slot,
        x: torch.Tensor,
        w: torch.Tensor,
        groups: Groups | None,
        use: Use,
    ) -> torch.Tensor:
        place = module, slot.attribute
        leader = self._leader(place, x) if w.ndim == 2 and use.expert is None and use.is_whole else None
        if self.is_marking:
            self.marks.setdefault(place, []).append(float(x.float().nan_to_num(0, 0, 0).abs().sum()))
            self.follows.setdefault(place, set()).add(leader)
        if not use.is_whole:
            self.partial.add(place)
        elif (own := self.wanted.get(place)) is not None and (
            leader is None or self.wanted.get(leader) is not own
        ):
            own.add(x, groups, use)
        return self.product(x, w, groups)
