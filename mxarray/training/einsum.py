"""Einstein sums of two operands, as one `matmul` or one `project`."""

from collections.abc import Callable
from typing import Any

import torch

from mxarray.core import contraction
from mxarray.core.contraction import Contraction, Labels
from mxarray.core.errors import describe
from mxarray.core.groups import equal_groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.validation import check_operand, check_same_device
from mxarray.formats import Request
from mxarray.primitives.matmul import blocked_axes
from mxarray.training.prepared import check_recipe
from mxarray.training.project import project_rows
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.variables import adaptives
from mxarray.transforms.rules.products import matmul
from mxarray.transforms.rules.quantize import dequantize
from mxarray.transforms.rules.quantize_many import answers
from mxarray.transforms.rules.shapes import InexactError
from mxarray.transforms.tracing import traceable


def _blocked(x: Operand, own: Labels) -> list[str]:
    return [own[axis] for axis in blocked_axes(x)] if isinstance(x, QuantizedTensor) else []


def _planned(spec: str, a: Operand, b: Operand) -> Contraction:
    """A blocked axis comes last among the summed ones, so that joining them leaves its blocks whole."""
    labels = contraction.terms("einsum", spec, (a.ndim, b.ndim))
    plan = contraction.contraction("einsum", labels, a.shape, b.shape)
    left, right = _blocked(a, plan.lhs), _blocked(b, plan.rhs)
    return plan._replace(summed=tuple(sorted(plan.summed, key=lambda label: (label in right, label in left))))


def _check_blocks(plan: Contraction, name: str, x: Operand, own: Labels) -> None:
    blocked = _blocked(x, own)
    if blocked and plan.summed and all([label in plan.out for label in blocked]):
        raise ValueError(
            f"einsum: {name} must be blocked along an axis that is summed, but got {x}. Quantize it with "
            f"axis={own.index(plan.summed[-1]) - len(own)}, or pass a recipe, which quantizes it again."
        )


def _arranged(
    plan: Contraction, x: Operand, own: Labels, arrange: Callable[[Any], Operand], axis: int
) -> Operand:
    """`x` as matrices that are summed along `axis`. It is decoded if its scales cannot be arranged so."""
    if not isinstance(x, QuantizedTensor):
        return arrange(x)
    try:
        result = None if plan.sums_alone(own) else arrange(x)
    except InexactError:
        result = None
    if isinstance(result, QuantizedTensor) and axis in blocked_axes(result):
        return result
    return arrange(dequantize(x, torch.float32))


def _quantizer(plan: Contraction, x: Operand, own: Labels, dot: Dot, quantizer: Any) -> Any:
    """That of a forward operand. None if `x` already is what it would make, also where `x` gets decoded."""
    if not isinstance(x, QuantizedTensor) or plan.sums_alone(own):
        return quantizer
    requests = [
        Request(quantizer, own.index(label) - len(own), rotation=dot.rotation) for label in plan.summed
    ]
    return None if any([answers(x, request) for request in requests]) else quantizer


def _projected(
    plan: Contraction, a: Operand, b: Operand, recipe: Recipe, key: torch.Tensor | None
) -> torch.Tensor:
    check_recipe("einsum", recipe, key)
    if learning := [name for name, quantizer in adaptives(recipe).items() if quantizer.has_variables]:
        raise ValueError(
            f"einsum: takes no variables, but the recipe needs them for {learning}. Arrange the operands as "
            "matrices and call mx.project, which takes a batch of weights too."
        )
    if isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor):
        dot = recipe.forward
        lhs, rhs = _quantizer(plan, a, plan.lhs, dot, dot.lhs), _quantizer(plan, b, plan.rhs, dot, dot.rhs)
        recipe = recipe.replace(forward=dot.replace(lhs=lhs, rhs=rhs))
    count, rows = plan.size(plan.batch), plan.size(plan.rows)
    x = _arranged(plan, a, plan.lhs, lambda a: plan.left(a).reshape(count * rows, plan.size(plan.summed)), -1)
    w = _arranged(plan, b, plan.rhs, plan.right, -2)
    groups = equal_groups(count, rows, a.device) if plan.batch else None
    return project_rows("einsum", x, w, groups, recipe, key).to(a.dtype)


@traceable
def einsum(
    spec: str, a: Operand, b: Operand, recipe: Recipe | None = None, key: torch.Tensor | None = None
) -> torch.Tensor:
    """`torch.einsum(spec, a, b)` in the dtype of `a`, for plain or quantized operands.

    Without a recipe it multiplies the operands as they are, as `mx.matmul` does, so a quantized one must be
    blocked along an axis that is summed. With a recipe it is `mx.project` with `a` as the input and `b` as
    the weight: the product and its two gradients are quantized, each along the axes that it sums.
    """
    if not isinstance(spec, str):
        raise TypeError(f"einsum: spec must be a string such as 'tk,kn->tn', got {describe(spec)}.")
    check_operand("einsum", "a", a)
    check_operand("einsum", "b", b)
    check_same_device("einsum", a=a, b=b)
    plan = _planned(spec, a, b)
    if recipe is not None:
        return plan.result(_projected(plan, a, b, recipe, key))
    if key is not None:
        raise ValueError("einsum: a key needs a recipe, without which nothing is quantized. Pass recipe=.")
    _check_blocks(plan, "a", a, plan.lhs)
    _check_blocks(plan, "b", b, plan.rhs)
    left, right = _arranged(plan, a, plan.lhs, plan.left, -1), _arranged(plan, b, plan.rhs, plan.right, -2)
    return plan.result(matmul(left, right, out_dtype=a.dtype))
