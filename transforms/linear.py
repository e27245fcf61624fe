"""Pulling cotangents through a function of tensors, and transposing a linear one."""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import torch

from mxarray.core.torch_internals import Taint, is_tracked, top_graph_node

Tensors: TypeAlias = Sequence[torch.Tensor]
Sparse: TypeAlias = Sequence[torch.Tensor | None]
"""Tangents or cotangents, with None for zero."""

# Their derivative is zero at every point, so it shows no dependence on the point.
_STEPS = ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn")


def pulled(function: Callable[[Tensors], Sparse], point: Tensors, cotangents: Sparse) -> Tensors:
    """The cotangents of `point`, from those of `function(point)`.

    Not by `torch.func.vjp`, whose pullback runs after its level has ended. Those cannot be nested.
    """

    def along(*point: torch.Tensor) -> torch.Tensor:
        pairs = zip(function(point), cotangents, strict=True)
        terms = [(r * g.to(r.dtype)).sum() for r, g in pairs if not (r is None or g is None)]
        return sum(terms, point[0].new_zeros(()))

    if not point:
        return []
    gradients: Tensors = torch.func.grad(along, tuple(range(len(point))))(*point)
    return gradients


def _has_step(results: Tensors) -> bool:
    pending, seen = [top_graph_node(result) for result in results], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name().partition("Backward")[0] in _STEPS:
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False


def transposed(function: Callable[[Tensors], Sparse], zeros: Tensors, vectors: Sparse, error: str) -> Tensors:
    """The transpose of a linear `function` of tensors like `zeros`, applied to `vectors`.

    That is its pullback at any point. If the pullback reads the point, `function` is not linear.
    """

    def refuse() -> NoReturn:
        raise TypeError(error)

    def checked(point: Tensors) -> Sparse:
        results = function(point)
        used = [r for r, vector in zip(results, vectors, strict=True) if not (r is None or vector is None)]
        if _has_step(used) or any(taint.has(r) and not is_tracked(r) for r in used):
            refuse()
        return results

    with Taint(zeros, refuse) as taint:
        results = pulled(checked, zeros, vectors)
    if any(map(taint.has, results)):
        refuse()
    return results
