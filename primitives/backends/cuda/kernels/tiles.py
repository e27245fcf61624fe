"""Which part of which matrix a program works on."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Matrices(NamedTuple):
    """A stack of matrices in memory."""

    start: Any
    matrix_stride: int
    row_stride: int
    column_stride: int


class Tiling(NamedTuple):
    """A slot is a band of rows, as tall as a tile and within one group.

    Like scales, the slots of group `g` begin at `start // height + g`, so their number does not depend on the
    routing, and some are empty. The rows past the last group count as one more group.
    """

    table: Any
    """Each slot's group, with that group's first row and its end. None without groups."""
    rows: int
    columns: int
    slots: int
    groups: int


class Place(NamedTuple):
    matrix: Any
    group: Any
    start: Any
    """The group's first row."""
    end: Any
    """The end of the rows to write."""
    live_end: Any
    """The end of the rows to read. Past the last group there are none."""
    top: Any
    left: Any


@triton.jit(do_not_specialize=("groups", "rows", "height", "slots"))
def assign_slots(
    ends: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    slots: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    """Fill the table. Only this kernel reads the ends, and it forces them into order and into bounds."""
    slot = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    lane = tl.arange(0, 32)
    its_group = tl.zeros((COUNT,), tl.int32)
    its_start = tl.zeros((COUNT,), tl.int32)
    its_end = tl.zeros((COUNT,), tl.int32)
    reached = 0
    for first in range(0, groups + 1, 32):
        group = first + lane
        claimed = tl.where(group < groups, tl.load(ends + group, group < groups, 0), rows)
        claimed = tl.minimum(tl.maximum(claimed, reached), rows).to(tl.int32)
        start = tl.max(tl.where(lane[None, :] < lane[:, None], claimed[None, :], reached), 1)
        end = tl.maximum(start, claimed)
        begun = (start // height + group)[None, :] <= slot[:, None]
        # All three grow with the group, so the maximum is that of the last group to have begun.
        its_group = tl.maximum(its_group, tl.max(tl.where(begun, group[None, :], 0), 1))
        its_start = tl.maximum(its_start, tl.max(tl.where(begun, start[None, :], 0), 1))
        its_end = tl.maximum(its_end, tl.max(tl.where(begun, end[None, :], 0), 1))
        reached = tl.max(end, 0)
    entry = table + slot.to(tl.int64) * 3
    tl.store(entry, its_group, slot < slots)
    tl.store(entry + 1, its_start, slot < slots)
    tl.store(entry + 2, its_end, slot < slots)


@triton.jit
def locate(tiling: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    across = (tiling.columns + (WIDTH - 1)) // WIDTH
    band = tl.program_id(0) // across
    slot = band % tiling.slots
    if tiling.table is None:
        group = 0
        start = 0
        end = tiling.rows
        live_end = end
        top = slot * HEIGHT
    else:
        entry = tiling.table + slot.to(tl.int64) * 3
        group = tl.load(entry)
        start = tl.load(entry + 1)
        end = tl.load(entry + 2)
        live_end = tl.where(group < tiling.groups, end, start)
        top = start + (slot - group - start // HEIGHT) * HEIGHT
    matrix = (band // tiling.slots).to(tl.int64)
    return Place(matrix, group, start, end, live_end, top, tl.program_id(0) % across * WIDTH)


@triton.jit
def addresses(x: tl.tuple, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    starts = x.start + matrix * x.matrix_stride + rows.to(tl.int64) * x.row_stride
    return starts[:, None] + (columns.to(tl.int64) * x.column_stride)[None, :]


@triton.jit
def _rows(x: tl.tuple, at: tl.tuple, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = at.left + tl.arange(0, WIDTH)
    inside = (row < at.live_end)[:, None] & (column < columns)[None, :]
    return tl.load(addresses(x, at.matrix, row, column), inside, 0.0)


@triton.jit
def load(
    x: tl.tuple, at: tl.tuple, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A tile, with zeros outside the group and the matrix."""
    return _rows(x, at, at.top + tl.arange(0, HEIGHT), columns, WIDTH)


@triton.jit
def load_in_runs(
    x: tl.tuple,
    at: tl.tuple,
    columns: tl.tensor,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`load`, with `RUN` consecutive rows in each thread, so that work down a column needs few shuffles.

    Triton deals the rows of a load out to threads in turn. Putting them back in order moves no data.
    """
    RUNS: tl.constexpr = HEIGHT // RUN
    index = tl.arange(0, HEIGHT)
    dealt = _rows(x, at, at.top + index % RUNS * RUN + index // RUNS, columns, WIDTH)
    return tl.reshape(tl.permute(tl.reshape(dealt, (RUN, RUNS, WIDTH)), (1, 0, 2)), (HEIGHT, WIDTH))


@triton.jit
def store(x: tl.tuple, at: tl.tuple, columns: tl.tensor, values: tl.tensor) -> None:
    row = at.top + tl.arange(0, values.shape[0])
    column = at.left + tl.arange(0, values.shape[1])
    inside = (row < at.end)[:, None] & (column < columns)[None, :]
    tl.store(addresses(x, at.matrix, row, column), values, inside)
