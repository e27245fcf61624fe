"""A two-operand einsum as one batched matrix product."""

import math
import string
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch

from mxarray.core.tensor import QuantizedTensor

Labels = tuple[str, ...]
T = TypeVar("T", torch.Tensor, QuantizedTensor)


class Contraction(NamedTuple):
    """The labels of `[*batch, *rows, *summed] @ [*batch, *summed, *columns]`, and of the caller's axes.

    An axis that is broadcast has a label of its own, which no other operand and no result has.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    batch: Labels
    rows: Labels
    summed: Labels
    columns: Labels
    lengths: dict[str, int]

    def size(self, labels: Labels) -> int:
        return math.prod([self.lengths[label] for label in labels])

    def _alone(self, own: Labels) -> list[int]:
        shared = (*self.batch, *self.rows, *self.summed, *self.columns)
        return [axis for axis, label in enumerate(own) if label not in shared]

    def sums_alone(self, own: Labels) -> bool:
        """Whether an operand is summed along an axis of its own before the product. It must then be plain."""
        return any([self.lengths[own[axis]] != 1 for axis in self._alone(own)])

    def _arranged(self, x: T, own: Labels, first: Labels, second: Labels) -> T:
        alone: list[int] = self._alone(own)
        if isinstance(x, torch.Tensor) and self.sums_alone(own):
            x = x.sum(alone, keepdim=True)
        x = x.permute([*alone, *[own.index(label) for label in (*self.batch, *first, *second)]])
        return x.reshape(*[self.size(self.batch)] * bool(self.batch), self.size(first), self.size(second))

    def left(self, a: T) -> T:
        """`[B, M, K]`, or `[M, K]` without batch labels."""
        return self._arranged(a, self.lhs, self.rows, self.summed)

    def right(self, b: T) -> T:
        """`[B, K, N]`, or `[K, N]` without batch labels."""
        return self._arranged(b, self.rhs, self.summed, self.columns)

    def result(self, y: torch.Tensor) -> torch.Tensor:
        order = (*self.batch, *self.rows, *self.columns)
        y = y.reshape([self.lengths[label] for label in order])
        return y.permute([order.index(label) for label in self.out])


def _dots(count: int) -> Labels:
    return tuple([f".{number}" for number in range(count, 0, -1)])


def _labels(term: str, dots: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return (*before, *_dots(dots if ellipsis else 0), *after)


def terms(operation: str, spec: str, ranks: Sequence[int]) -> tuple[Labels, Labels, Labels]:
    """A label for each axis of the two operands and of the result, as `torch.einsum` reads `spec`."""
    inputs, arrow, output = spec.replace(" ", "").partition("->")
    given = inputs.split(",")
    letters = [term.replace("...", "", 1) for term in (*given, output)]
    if len(given) != 2 or not all([letter in string.ascii_letters for letter in "".join(letters)]):
        raise ValueError(f"{operation}: needs two operands in letters, such as 'tk,kn->tn', got {spec!r}.")
    lhs, rhs = [_labels(given[i], ranks[i] - len(letters[i])) for i in range(2)]
    if [len(lhs), len(rhs)] != list(ranks):
        raise ValueError(f"{operation}: {spec!r} does not fit operands of {ranks[0]} and {ranks[1]} axes.")
    dots, used = max(len(lhs) - len(letters[0]), len(rhs) - len(letters[1])), letters[0] + letters[1]
    if not arrow:
        output = "..." + "".join(sorted([letter for letter in used if used.count(letter) == 1]))
    out = _labels(output, dots)
    if any([len(set(labels)) < len(labels) for labels in (lhs, rhs, out)]) or not set(out) <= {*lhs, *rhs}:
        raise ValueError(
            f"{operation}: a label may appear once in each term, and the result's must come from an operand, "
            f"got {spec!r}. Take a diagonal beforehand, with torch.diagonal."
        )
    return lhs, rhs, out


def contraction(operation: str, labels: tuple[Labels, Labels, Labels], *shapes: Sequence[int]) -> Contraction:
    lhs, rhs, out = labels
    left, right = dict(zip(lhs, shapes[0], strict=True)), dict(zip(rhs, shapes[1], strict=True))
    clashes = [label for label in lhs if label in right and left[label] != right[label]]
    if any([left[label] != 1 and right[label] != 1 for label in clashes]):
        raise ValueError(
            f"{operation}: axes with one label need one length, or length 1, got shapes {tuple(shapes[0])} "
            f"for {''.join(lhs)!r} and {tuple(shapes[1])} for {''.join(rhs)!r}."
        )
    lhs = tuple([f"{label}'" if label in clashes and left[label] == 1 else label for label in lhs])
    rhs = tuple([f"{label}'" if label in clashes and right[label] == 1 else label for label in rhs])
    lengths = dict(zip(lhs, shapes[0], strict=True)) | dict(zip(rhs, shapes[1], strict=True))
    return Contraction(
        lhs,
        rhs,
        out,
        batch=tuple([label for label in rhs if label in lhs and label in out]),
        rows=tuple([label for label in lhs if label not in rhs and label in out]),
        summed=tuple([label for label in rhs if label in lhs and label not in out]),
        columns=tuple([label for label in rhs if label not in lhs and label in out]),
        lengths=lengths,
    )


def matmul_spec(lhs_rank: int, rhs_rank: int) -> str:
    """What `torch.matmul` computes."""
    rows, columns = "m" * (lhs_rank > 1), "n" * (rhs_rank > 1)
    return f"...{rows}k,...k{columns}->...{rows}{columns}"
