"""The AdamW step of one parameter as one kernel, for the backends and formats that have one."""

from typing import Any, NamedTuple

import torch

from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, evolve
from mxarray.core.torch_internals import is_concrete
from mxarray.formats import Quantizer
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors

_NAME = "adamw"


class Rates(NamedTuple):
    """The numbers of one step. A tensor here has no dimensions."""

    b1: float | torch.Tensor
    rest1: float | torch.Tensor
    """`1 - b1`, taken before rounding to float32."""
    b2: float | torch.Tensor
    rest2: float | torch.Tensor
    root_correction: float | torch.Tensor
    """The bias correction of the second moment's square root, as a factor."""
    eps: float | torch.Tensor
    step_size: float | torch.Tensor
    """The learning rate times the first moment's bias correction."""
    decay: float | torch.Tensor
    """The learning rate times the weight decay."""


class Plan(NamedTuple):
    rows: tuple[int, ...]
    """The shape of a quantized moment, and of the noise that rounds the weight."""
    quantizers: tuple[Quantizer | None, ...]
    """None for a float32 moment."""


def tensors_of(moment: Operand) -> Tensors:
    return [moment] if isinstance(moment, torch.Tensor) else [moment.data, moment.scales]


def _run(context: Context, weight: torch.Tensor, grad: torch.Tensor, *rest: Any, plan: Plan) -> Tensors:
    first, second, rates = rest
    return context.backend.adamw(weight, grad, (first, second), Rates(*rates.tolist()), plan, False, None)


def _shapes(_: Context, weight: torch.Tensor, __: torch.Tensor, *rest: Any, plan: Plan) -> Tensors:
    parts = [part.new_empty(part.shape) for moment in rest[:2] for part in tensors_of(moment)]
    return [weight.new_empty(weight.shape, dtype=torch.float32), *parts]


_STEP = Primitive(_NAME, _run, _shapes)


def _context(weight: torch.Tensor, moments: tuple[Operand, Operand], plan: Plan) -> Context | None:
    """Only the CPU has a kernel. Elsewhere the composed step runs on a forced backend too."""
    is_on_cpu = weight.is_cpu and all(m.device.type == "cpu" for m in moments)
    backend = selection.fused(_NAME, weight.device, plan) if is_on_cpu else None
    is_as_planned = all(isinstance(m, torch.Tensor) or _is_in_rows(m, plan) for m in moments)
    return Context(_NAME, backend, False) if backend and is_as_planned and weight.numel() else None


def _is_in_rows(q: QuantizedTensor, plan: Plan) -> bool:
    is_plain = not q.transposed and q.layout == ND and q.scale_layout == "plain" and q.groups is None
    has_two_parts = q.global_scale is None and q.zero_point is None
    return is_plain and has_two_parts and q.axis == -1 and q.shape == plan.rows


def native(
    weight: torch.Tensor, grad: torch.Tensor, moments: tuple[Operand, Operand], rates: Rates, plan: Plan
) -> tuple[torch.Tensor, Operand, Operand] | None:
    """The float32 change of the weight, and the new moments. None if the step must be composed."""
    if (context := _context(weight, moments, plan)) is None:
        return None
    numbers = torch.stack([torch.as_tensor(rate, dtype=torch.float32, device="cpu") for rate in rates])
    results = iter(_STEP.bind(context, weight, grad, *moments, numbers, plan=plan))
    change = next(results)
    first, second = (
        next(results) if isinstance(m, torch.Tensor) else evolve(m, data=next(results), scales=next(results))
        for m in moments
    )
    return change, first, second


def native_in_place(
    weight: torch.Tensor,
    grad: torch.Tensor,
    moments: tuple[Operand, Operand],
    rates: Rates,
    plan: Plan,
    key: torch.Tensor | None,
) -> bool:
    """Overwrite the weight and the moments, if there is a kernel for that. A key is for a bfloat16 weight."""
    written = [weight, *tensors_of(moments[0]), *tensors_of(moments[1])]
    if not (is_concrete(grad, *written) and all(t.is_contiguous() and not t.is_neg() for t in written)):
        return False
    if (key is not None and weight.dtype != torch.bfloat16) or not (
        context := _context(weight, moments, plan)
    ):
        return False
    context.backend.adamw(weight, grad, moments, rates, plan, True, key)
    torch.autograd.graph.increment_version(written)
    return True
