"""Consecutive runs of rows, one for each expert."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from mxarray.core.errors import describe
from mxarray.core.torch_internals import is_concrete, register_node

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@attrs.frozen(init=False, eq=False, repr=False)
class Groups:
    """A split of rows into consecutive groups, which may be empty and may leave rows over.

    The sizes are a tensor, so a new routing neither recompiles nor makes the host wait.
    Build one with `from_counts` or `from_ends`.
    """

    ends: torch.Tensor
    """One past the last row of each group, int64."""

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Groups: say what the numbers are, with Groups.from_counts or Groups.from_ends.")

    @staticmethod
    def from_counts(counts: Sequence[int] | torch.Tensor) -> "Groups":
        """Groups with the given numbers of rows."""
        return _checked("Groups.from_counts", _as_sizes("Groups.from_counts", counts).cumsum(0))

    @staticmethod
    def from_ends(ends: Sequence[int] | torch.Tensor) -> "Groups":
        """Groups that end before the given rows, like `offs` of `torch._grouped_mm`."""
        return _checked("Groups.from_ends", _as_sizes("Groups.from_ends", ends).clone())

    @property
    def starts(self) -> torch.Tensor:
        """The first row of each group."""
        return torch.nn.functional.pad(self.ends[..., :-1], (1, 0))

    @property
    def counts(self) -> torch.Tensor:
        """The number of rows in each group."""
        return self.ends - self.starts

    @property
    def device(self) -> torch.device:
        return self.ends.device

    def to(self, device: torch.device | str) -> "Groups":
        return wrap_ends(self.ends.to(device))

    def __len__(self) -> int:
        return self.ends.shape[-1]

    def __repr__(self) -> str:
        ends = self.ends
        if isinstance(ends, torch.Tensor) and ends.ndim > 0 and ends.is_cpu and is_concrete(ends):
            return f"Groups(counts={self.counts.tolist()})"
        return f"Groups(ends={describe(ends)})"


def wrap_ends(ends: torch.Tensor) -> Groups:
    """Groups around `ends`, unchecked."""
    groups = object.__new__(Groups)
    object.__setattr__(groups, "ends", ends)
    return groups


def count_of(groups: Groups | None) -> int | None:
    return None if groups is None else groups.ends.shape[-1]


def placeholder(count: int) -> Groups:
    """Groups without sizes, for a plan to keep."""
    return wrap_ends(torch.empty(count, dtype=torch.int64, device="meta"))


def equal_groups(count: int, rows: int, device: torch.device) -> Groups:
    """`count` groups of `rows` rows each."""
    return wrap_ends(torch.arange(1, count + 1, device=device) * rows)


def check_ends(operation: str, ends: list[int], rows: int | None = None) -> None:
    """Refuse negative counts, and counts that sum to more than `rows`."""
    if ends == sorted(ends) and ends[0] >= 0 and (rows is None or ends[-1] <= rows):
        return
    for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if end - start < -(2**63):
            raise ValueError(f"{operation}: the sum of the counts overflows 64 bits at group {index}.")
        if end < start:
            raise ValueError(
                f"{operation}: counts must not be negative, so ends must not decrease, but group {index} "
                f"has {end - start} rows (from {start} to {end})."
            )
    if rows is not None and ends[-1] > rows:
        raise ValueError(
            f"{operation}: the groups must fit in the {rows} rows of the input, but their counts sum to "
            f"{ends[-1]}. If the numbers are cumulative, use Groups.from_ends."
        )


def _as_sizes(operation: str, values: Sequence[int] | torch.Tensor) -> torch.Tensor:
    sizes = values
    if not isinstance(sizes, torch.Tensor):
        try:
            sizes = torch.as_tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(
                f"{operation}: needs a list or tensor of 64-bit integers, got {describe(values)}."
            ) from error
    if sizes.ndim != 1 or sizes.shape[0] == 0:
        raise ValueError(
            f"{operation}: needs one number for each of at least one group, got shape {tuple(sizes.shape)}."
        )
    if sizes.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{operation}: needs integers, got {describe(sizes)}. Convert it with .long().")
    return sizes.long()


def _checked(operation: str, ends: torch.Tensor) -> Groups:
    # Traced values are checked by the operation that uses them.
    if not torch.compiler.is_dynamo_compiling() and ends.is_cpu and is_concrete(ends):
        check_ends(operation, ends.tolist())
    return wrap_ends(ends)


def _flatten(groups: Groups) -> tuple[list[Any], None]:
    return [groups.ends], None


def _unflatten(leaves: Iterable[Any], _: None) -> Groups:
    (ends,) = leaves
    return wrap_ends(ends)


register_node(Groups, _flatten, _unflatten)
