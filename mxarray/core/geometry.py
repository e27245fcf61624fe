"""Which scale covers which element."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from mxarray.core.groups import Groups
from mxarray.core.row_indices import Span, scale_count, scale_index, slot_groups


class Blocked(Protocol):
    """A `Format` or an `Extent`."""

    @property
    def across(self) -> Span: ...

    @property
    def along(self) -> Span: ...

    @property
    def outer_extent(self) -> "Extent": ...


class Extent(NamedTuple):
    """How many values share a scale, across the blocked axis and along it."""

    across: Span
    along: Span

    @property
    def outer_extent(self) -> "Extent":
        return WHOLE


WHOLE = Extent(None, None)


class Geometry(NamedTuple):
    """What the scales of a tensor in its stored orientation cover."""

    shape: Sequence[int]
    block: Blocked
    axis: int
    groups: Groups | None
    vectors: bool = False
    """Whether the last axis was quantized alone, so that no scale reaches along the one before."""

    @property
    def spans(self) -> dict[int, Span]:
        """For each axis along which elements share a scale, how many do."""
        if self.block.across == 1 or self.vectors:
            return {self.axis: self.block.along}
        return {self.axis: self.block.along, -3 - self.axis: self.block.across}

    @property
    def split(self) -> Groups | None:
        """The groups, if blocks restart at them."""
        return self.groups if -2 in self.spans else None

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """That of plain scales."""
        result = list(self.shape)
        for axis, span in self.spans.items():
            result[axis] = scale_count(result[axis], span, self.groups if axis == -2 else None)
        return tuple(result)

    @property
    def outer(self) -> "Geometry":
        """That of the global scales. One for each matrix or group is a grid `[..., G or 1, 1]` here."""
        if self.block.outer_extent != WHOLE:
            return self._replace(block=self.block.outer_extent)
        return Geometry(self.shape, WHOLE, -1, self.groups, self.vectors or len(self.shape) == 1)

    @property
    def global_shape(self) -> tuple[int, ...]:
        """A global scale of a whole matrix or group is stored without the grid's axes of length 1."""
        shape = self.outer.scale_shape
        if self.block.outer_extent != WHOLE:
            return shape
        return shape[: -1 if self.vectors or self.groups is not None else -2]

    def scale_groups(self, device: torch.device) -> torch.Tensor:
        """The group of each row of scales."""
        if self.groups is None or self.split is None:
            return scale_index(self.scale_shape[-2], None, self.groups, device)
        return slot_groups(self.groups, self.shape[-2], self.spans[-2])

    def index_along(self, axis: int, device: torch.device) -> torch.Tensor:
        return scale_index(self.shape[axis], self.spans[axis], self.groups if axis == -2 else None, device)

    def expand(self, scales: torch.Tensor) -> torch.Tensor:
        """Plain scales, repeated so that they broadcast against the tensor."""
        for axis in self.spans:
            if scales.shape[axis] != 1:
                scales = scales.index_select(axis, self.index_along(axis, scales.device))
        return scales

    def combine(
        self,
        function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        x: torch.Tensor,
        scales: torch.Tensor,
    ) -> torch.Tensor:
        """`function(x, self.expand(scales))`, by broadcasting where the blocks are whole."""
        for axis, span in self.spans.items():
            is_split = axis == -2 and self.groups is not None
            if scales.shape[axis] != 1 and (is_split or not span or self.shape[axis] % span):
                scales = scales.index_select(axis, self.index_along(axis, scales.device))
        shape = x.shape
        for axis in sorted(self.spans):
            count, position = scales.shape[axis], x.ndim + axis
            if count not in (1, shape[axis]):
                x, scales = (
                    x.unflatten(position, (count, shape[axis] // count)),
                    scales.unsqueeze(position + 1),
                )
        return function(x, scales).reshape(shape)
