"""The loops over tiles of cuDNN's MXFP8 attention, each as one step, where a backend has kernels for them.

Operands are shaped as in `mxarray/attention/rule.py`, which composes the same results anywhere else.
"""

import torch

from mxarray.core.tensor import QuantizedTensor
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors

_NAME = "attention"


def context_for(device: torch.device) -> Context | None:
    backend = selection.fused(_NAME, device) if device.type == "cpu" else None
    return None if backend is None else Context(_NAME, backend, False)


def _empty(like: QuantizedTensor, width: int | None = None) -> torch.Tensor:
    return like.data.new_empty(*like.shape[:-1], width or like.shape[-1], dtype=torch.float32)


def _forward_shapes(
    _: Context, q: QuantizedTensor, k: QuantizedTensor, v: QuantizedTensor, **__: object
) -> Tensors:
    return [_empty(q, 1), _empty(q, 1), _empty(q, v.shape[-1])]


def _backward_shapes(
    _: Context, operands: tuple[QuantizedTensor, ...], *__: object, **___: object
) -> Tensors:
    return [_empty(operands[number]) for number in (0, 4, 6)]


FORWARD = Primitive(
    _NAME, lambda context, *args, **options: context.backend.attention(*args, **options), _forward_shapes
)
"""From `q`, `k` and `v` to the running maximum, the softmax's denominator and the sums of `p @ v`."""

BACKWARD = Primitive(
    "attention_gradients",
    lambda context, *args, **options: context.backend.attention_gradients(*args, **options),
    _backward_shapes,
)
"""From `(q_d, do_d, q_t, do_t, k_d, k_t, v_d)`, `lse` and `delta` to the gradients of `q`, `k` and `v`."""
