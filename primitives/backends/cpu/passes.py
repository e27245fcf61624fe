"""Runs kernels over the tiles of a float tensor, several on each tile while it is in cache."""

import array
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from mxarray.core.geometry import Geometry
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import launch
from mxarray.primitives.backends.cpu.kernels.tiles import LANES, PIECE, ScaleGrid, Spans, Tiling

_TASK_BYTES = 128 << 10


class Step(NamedTuple):
    height: int | None
    """The rows that a band must have, if the kernel cares."""
    unit: int
    """What a strip must be a multiple of."""
    bind: Callable[[Tiling, int], launch.Step]
    """Takes the tiling and the height of its bands."""


def spans_of(geometry: Geometry) -> Spans:
    return Spans(geometry.spans.get(-2, 1), geometry.spans.get(-1, 1))


class Grid:
    """The `ScaleGrid` of a geometry, with the index that it points to."""

    def __init__(self, geometry: Geometry) -> None:
        self._index = None if geometry.split is None else geometry.index_along(-2, torch.device("cpu"))
        rows, columns = geometry.scale_shape[-2:]
        self.arguments = ScaleGrid(rows, columns, memory.address(self._index))


def _bands(rows: int, height: int, ends: list[int] | None) -> "array.array[int]":
    """The first and end row of each block of `height` rows. A scale row that no group uses has none."""
    count = -(-rows // height) if ends is None else rows // height + len(ends)
    bands = array.array("q", bytes(16 * count))
    for group, (start, end) in enumerate(itertools.pairwise([0, *(ends or [rows])])):
        first, edges = 2 * (start // height + group), array.array("q", [*range(start, end, height), end])
        last = first + 2 * (len(edges) - 1)
        bands[first:last:2], bands[first + 1 : last : 2] = edges[:-1], edges[1:]
    return bands


class Tiles:
    """The tasks of one pass over `x`, with the table of bands that `tiling` points to."""

    def __init__(self, x: torch.Tensor, ends: list[int] | None, height: int | None, unit: int) -> None:
        rows, columns = x.shape[-2:]
        self.height = height = height or max(1, _TASK_BYTES // (columns * x.itemsize))
        narrowest = 1024 if height <= 64 else PIECE  # a tall tile leaves the cache anyway, so read long rows
        strip, unit = (
            max(_TASK_BYTES // (min(height, rows or 1) * x.itemsize), narrowest),
            math.lcm(LANES, unit),
        )
        strip = min(-(-strip // unit) * unit, columns)
        self._bands = bands = _bands(rows, height, ends)
        self.tiling = Tiling(
            rows, columns, bands.buffer_info()[0], len(bands) // 2, strip, -(-columns // strip)
        )
        self.count = math.prod(x.shape[:-2]) * self.tiling.band_count * self.tiling.strip_count


def _one_pass(x: torch.Tensor, ends: list[int] | None, steps: Sequence[Step], height: int | None) -> None:
    tiles = Tiles(x, ends, height, math.lcm(*[step.unit for step in steps]))
    launch.launch([step.bind(tiles.tiling, tiles.height) for step in steps], tiles.count, x.numel())


def run(x: torch.Tensor, ends: list[int] | None, steps: Sequence[Step]) -> None:
    """Run the steps in order. Neighbours that agree on the bands share one pass over memory."""
    together: list[Step] = []
    height = None
    for step in steps:
        if height and step.height not in (None, height):
            _one_pass(x, ends, together, height)
            together = []
        together.append(step)
        height = step.height or height
    if together:
        _one_pass(x, ends, together, height)
