"""Layout and scale transforms. They keep every value, so a cotangent passes through them unchanged."""

from collections.abc import Callable

from mxarray.core import scale_layouts
from mxarray.core.blocks import zero_past_groups
from mxarray.core.errors import as_int, check_choice, describe
from mxarray.core.groups import Groups
from mxarray.core.layouts import ND, Layout
from mxarray.core.tensor import QuantizedTensor, evolve, stored
from mxarray.core.validation import check_quantized, check_scale_layout
from mxarray.primitives import layouts
from mxarray.primitives import reblock as reblock_primitive
from mxarray.primitives.groups import groups_for
from mxarray.transforms.autograd import unlinked
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable


def _keeping_link(
    change: Callable[[QuantizedTensor], QuantizedTensor], q: QuantizedTensor
) -> QuantizedTensor:
    return evolve(change(layouts.cleaned(unlinked(q))), _link=q._link)


@traceable
def to_layout(q: QuantizedTensor, layout: Layout) -> QuantizedTensor:
    """The same value with its codes in `layout`: `mx.ND`, `mx.NZ` or `mx.NZ.replace(c0=64)`."""
    check_quantized("to_layout", q)
    if not isinstance(layout, Layout):
        raise TypeError(f"to_layout: layout must be mx.ND or mx.NZ, got {describe(layout)}.")
    if layout != ND and q.ndim < 2:
        raise ValueError(f"to_layout: NZ tiles a matrix, got shape {tuple(q.shape)}. Quantize x[None].")
    return _keeping_link(lambda q: layouts.with_layout(q, layout), q)


@traceable
def to_scale_layout(q: QuantizedTensor, scale_layout: str) -> QuantizedTensor:
    """The same value with its scales `"plain"`, `"paired"` (Ascend) or `"swizzled"` (NVIDIA)."""
    check_quantized("to_scale_layout", q)
    check_choice("to_scale_layout", "scale_layout", scale_layout, scale_layouts.NAMES)
    check_scale_layout("to_scale_layout", q, scale_layout)
    return _keeping_link(lambda q: layouts.with_scale_layout(q, scale_layout), q)


@traceable
def reblock(q: QuantizedTensor, block: int, groups: Groups | None = None) -> QuantizedTensor:
    """The same value in finer blocks, by repeating scales.

    With `groups`, which splits the stored rows, blocks restart at each group and rows past the last become
    zero. That reads the group sizes, to refuse a split in which a new block would need two old scales.
    """
    check_quantized("reblock", q)
    block = as_int("reblock", "block", block)
    if block < 1 or q.format.along is None or q.format.along % block:
        raise ValueError(
            f"reblock: block must divide the present one, {q.format.block!r}, got {block}. For any other, "
            "quantize the source again."
        )
    is_nested = q.format.outer in (None, "tensor") or (
        q.format.run and (groups is None or stored(q).axis == -1)
    )
    if not (is_nested and q.format.scaling == q.format.scaling._scale_type):
        raise ValueError(
            f"reblock: needs one scale for each block, and a global scale that the new blocks fit, got "
            f"{q.format}. Quantize the source again."
        )
    if groups is None:
        return _keeping_link(lambda q: reblock_primitive.refine(q, block), q)
    if q.ndim < 2:
        raise ValueError(f"reblock: groups split the rows of a matrix, got shape {tuple(q.shape)}.")
    split = groups_for("reblock", groups, stored(q).shape[-2], q.device)
    result: QuantizedTensor = _masked(
        _keeping_link(lambda q: reblock_primitive.reblock(q, block, split), stored(q))
    )
    return result.mT if q.transposed else result


_masked = custom_vjp(lambda q: q)
_masked.defvjp(lambda q: (q, q.groups), lambda groups, g: (zero_past_groups(g, groups),))
