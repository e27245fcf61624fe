"""Vector code for `mxarray.core.noise`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mxarray.core import noise
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import I32, Value
from mxarray.primitives.backends.cpu.kernels.tiles import Tile


class Seeds(NamedTuple):
    run: Any
    place: Any


class Noise:
    """Takes `Seeds` from the arguments, which a deterministic rounding leaves unused."""

    def __init__(self, tile: Tile, encoding: Encoding) -> None:
        self._tile, self._encoding, self._seeds = tile, encoding, tile.k.arguments(Seeds)

    def at(self, row: Value, column: Value, order: Sequence[int] | None = None) -> Value | None:
        """The draws for a vector that starts at `column`, with its lanes in this order."""
        if self._encoding.rounding != "stochastic":
            return None
        tile, along_rows = self._tile, self._encoding.axis == -1
        run = (
            tile.matrix * tile.tiling.rows + row if along_rows else tile.matrix * tile.tiling.columns + column
        )
        return draws(tile.k, self._seeds, run, column if along_rows else row, order or tile.lanes, along_rows)


def _folded(word: Value) -> Value:
    """The hash's first step. It is linear, so runs and places can each take it before they meet."""
    result: Value = word ^ word >> 16
    return result


def of_runs(seeds: Seeds, runs: Value) -> Value:
    return _folded(runs * noise.RUN_STEP + seeds.run.to(I32))


def of_places(seeds: Seeds, places: Value) -> Value:
    return _folded(places * noise.PLACE_STEP + seeds.place.to(I32))


def draws(
    k: Kernel, seeds: Seeds, run: Value, place: Value, lanes: int | Sequence[int], along_rows: bool
) -> Value:
    """For a vector of neighbouring places in one run, or else of neighbouring runs."""
    runs = (run * noise.RUN_STEP + seeds.run).to(I32)
    places = (place * noise.PLACE_STEP + seeds.place).to(I32)
    offsets = k.vector(I32, range(lanes) if isinstance(lanes, int) else lanes)
    if along_rows:
        places += offsets * noise.PLACE_STEP
    else:
        runs += offsets * noise.RUN_STEP
    return mixed(_folded(runs), _folded(places))


def mixed(runs: Value, places: Value) -> Value:
    """The draws, from the results of `of_runs` and `of_places`."""
    word = (runs ^ places) * noise.MULTIPLIERS[0]
    result: Value = (word ^ word >> 15) * noise.MULTIPLIERS[1] >> 32 - noise.BITS
    return result
