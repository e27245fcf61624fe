"""The values that each weight can take once its scales are frozen.

They are found by decoding, so any format has them. Arrays are `[matrices, K, N]`, with a row for each column.
"""

import abc
from collections.abc import Sequence

import torch

from mxarray.core import packing
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.formats.element import code_of
from mxarray.transforms.rules.quantize import dequantize


class Columns:
    """Brings matrices `[..., N, K]` that share their inputs side by side, with their columns in an order."""

    def __init__(self, order: torch.Tensor) -> None:
        self._rows = (
            order + torch.arange(len(order), device=order.device)[:, None] * order.shape[1]
        ).flatten()
        self._shape = order.shape

    def arranged(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        joined = torch.cat([x.reshape(self._shape[0], *x.shape[-2:]).mT for x in matrices], -1)
        return joined.flatten(0, 1).index_select(0, self._rows).view(joined.shape)

    def restored(self, x: torch.Tensor, likes: Sequence[QuantizedTensor]) -> list[torch.Tensor]:
        x = x.flatten(0, 1).index_select(0, self._rows.argsort()).view(x.shape)
        parts = x.split([q.shape[-2] for q in likes], -1)
        return [part.mT.reshape(q.shape) for part, q in zip(parts, likes, strict=True)]


def codes_of(q: QuantizedTensor) -> torch.Tensor:
    return packing.unpack(q.data, q.format.element.storage_bits, q.shape[-1])


def with_codes(q: QuantizedTensor, codes: torch.Tensor) -> QuantizedTensor:
    return evolve(q, data=packing.pack(codes, q.format.element.storage_bits))


def _values(q: QuantizedTensor, code: int) -> torch.Tensor:
    """What every weight would be with this code."""
    row = with_codes(q, q.data.new_full((q.shape[-1],), code)).data
    return dequantize(evolve(q, data=row.expand(q.data.shape).contiguous()), torch.float32)


class Grid(abc.ABC):
    codes: torch.Tensor
    """The code of each rank."""

    @abc.abstractmethod
    def nearest(self, column: int, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The ranks that are nearest to `values [matrices, 1, N]`, and what they decode to."""


class _Scaled(Grid):
    """Each weight has the element's values, times a step of its own and plus an offset."""

    def __init__(
        self, codes: list[int], levels: list[float], steps: torch.Tensor, offsets: torch.Tensor | None
    ) -> None:
        self.codes, self._levels = steps.new_tensor(codes, dtype=torch.uint8), steps.new_tensor(levels)
        self._middles = (self._levels[:-1] + self._levels[1:]) / 2
        self._steps = steps.split(1, 1)
        self._offsets = None if offsets is None else offsets.split(1, 1)

    def nearest(self, column: int, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        step, offset = self._steps[column], None if self._offsets is None else self._offsets[column]
        ranks = torch.bucketize((values if offset is None else values - offset) / step, self._middles)
        chosen = self._levels.take(ranks).mul_(step)
        return ranks, chosen if offset is None else chosen.add_(offset)


class _Listed(Grid):
    """Each weight has a table of its own, as when a block chooses between elements."""

    def __init__(self, starts: Sequence[QuantizedTensor], columns: Columns) -> None:
        codes = range(1 << starts[0].format.element.bits)
        tables = torch.stack([columns.arranged([_values(q, code) for q in starts]) for code in codes], -1)
        self.codes, self._tables = (
            tables.new_tensor(codes, dtype=torch.uint8),
            tables.nan_to_num_(torch.inf).split(1, 1),
        )

    def nearest(self, column: int, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        table = self._tables[column]
        ranks = (table - values[..., None]).abs_().argmin(-1, keepdim=True)
        return ranks[..., 0], table.gather(-1, ranks)[..., 0]


def grid_of(starts: Sequence[QuantizedTensor], columns: Columns) -> Grid:
    """For values of one format, which are row-major and blocked along their last axis."""
    element = starts[0].format.grid
    every = {element.value(code) for code in range(1 << element.bits)}
    levels = sorted(value for value in every if element.min <= value <= element.max)
    codes = [code_of(element, level) for level in levels]
    steps, offsets = [], []
    for q in starts:
        high = _values(q, codes[-1])
        if q.zero_point is None:
            step, offset = high / levels[-1], None
        else:
            step = (high - _values(q, codes[0])) / (levels[-1] - levels[0])
            offsets.append(offset := high - step * levels[-1])
        error = element.decode(codes_of(q)).mul_(step).sub_(dequantize(q, torch.float32))
        if not bool(
            (
                (error if offset is None else error + offset).abs_()
                <= step * (1e-5 * (levels[-1] - levels[0]))
            ).all()
        ):
            return _Listed(starts, columns)
        steps.append(step)
    return _Scaled(codes, levels, columns.arranged(steps), columns.arranged(offsets) if offsets else None)
