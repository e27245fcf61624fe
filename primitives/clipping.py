"""The two ends of a clip mask, each as one pass, where a backend has kernels for them.

`mxarray/training` composes the same results anywhere else, and under every transform.
"""

from typing import Any

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, parts_of
from mxarray.core.torch_internals import is_concrete
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors

SLACK = 1 + 2.0**-20
"""A scale that maps a block's maximum onto the last code can miss it by a few roundings."""


def _context(name: str, tensors: Tensors, *operands: Any) -> Context | None:
    is_plain = tensors[0].is_cpu and tensors[0].ndim >= 2 and is_concrete(*tensors)
    backend = selection.fused(name, tensors[0].device, *operands) if is_plain else None
    return None if backend is None else Context(name, backend, False)


def clipped(x: torch.Tensor, q: QuantizedTensor) -> torch.Tensor | None:
    """`mx.clipped` for an untransposed `q`, or None if there is no kernel."""
    context = _context("clipped", [x, *parts_of(q).values()], q)
    return None if context is None else _CLIPPED.bind(context, x, q)[0]


def pulled_back(
    g: torch.Tensor, mask: torch.Tensor, groups: Groups | None, signs: torch.Tensor, axis: int
) -> torch.Tensor | None:
    """The inverse rotation of `g` with zeros under `mask`, without a gradient. None if there is no kernel."""
    context = _context("rotate", [g, mask, signs])
    return None if context is None else _PULLED_BACK.bind(context, g, mask, groups, signs, axis=axis)[0]


def _clipped(context: Context, x: torch.Tensor, q: QuantizedTensor) -> Tensors:
    context.check_groups(q.groups, x.shape[-2])
    return [context.backend.clipped(x, q, SLACK)]


def _pulled_back(
    context: Context,
    g: torch.Tensor,
    mask: torch.Tensor,
    groups: Groups | None,
    signs: torch.Tensor,
    axis: int,
) -> Tensors:
    context.check_groups(groups, g.shape[-2])
    return [context.backend.pulled_back(g, mask, groups, signs, axis)]


_CLIPPED = Primitive("clipped", _clipped, lambda _, x, q: [x.new_empty(x.shape, dtype=torch.bool)])
_PULLED_BACK = Primitive("pulled_back", _pulled_back, lambda _, g, *__, **___: [g.new_empty(g.shape)])
