"""The stand-in that a running model gets for a converted weight. Products with it follow the layer's recipe.

It serves code that multiplies by the weight itself: a parent, a fused path, or a forward that is not ours.
"""

import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core import contraction, torch_internals
from mxarray.core.dynamo_internals import constant_under_compile, uncompiled
from mxarray.core.groups import Groups, equal_groups, wrap_ends
from mxarray.core.torch_internals import (
    multi_head_attention_body,
    tree_leaves,
    tree_map,
    without_torch_function,
    writes_in_place,
)
from mxarray.nn import projecting
from mxarray.nn.packed import Packed
from mxarray.nn.projecting import Use
from mxarray.nn.weights import Slot, Weight


class View(NamedTuple):
    """How a tensor relates to the weight that it came from."""

    expert: int | None = None
    swapped: bool = False
    """Whether the last two axes have changed places."""


class Tracked(torch.Tensor):
    """A weight, or something computed from weights alone."""

    sources: tuple[Weight, ...]
    view_of: View | None
    """None once it is neither the weight nor one of its experts."""
    held: torch.Tensor | None
    """None for a frozen weight that nothing has decoded."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if name in _METADATA or name.startswith(("is_", "new_")) or name.endswith("_like"):
            with without_torch_function():
                return func(*tree_map(_likeness, args), **kwargs)
        if name == "multi_head_attention_forward":
            return uncompiled(multi_head_attention_body, *args, **kwargs)
        if (caller := _caller()).startswith(("torch._dynamo", "torch._subclasses")):
            with without_torch_function():
                return func(*args, **kwargs)
        # Whoever hands a weight to `mx.quantize` or `mx.project` has chosen its precision.
        if caller.startswith("mxarray.") and caller != __name__:
            return func(*tree_map(plain, args), **tree_map(plain, kwargs))
        if name in _PRODUCTS and (y := _PRODUCTS[name](*args, **kwargs)) is not None:
            return y
        return _other_operation(func, name, args, kwargs)


function_name = constant_under_compile(torch_internals.function_name)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _names(
    "shape size dim ndim numel nelement dtype device layout element_size itemsize requires_grad grad grad_fn "
    "stride get_device register_hook _version __len__ __hash__"
)
_CASTS = _names("to type type_as float half bfloat16 contiguous cpu cuda npu")
_RESHAPES = _names("view reshape view_as reshape_as unflatten expand")
_STRUCTURAL = _names(
    "T mT t transpose swapaxes permute movedim flatten squeeze unsqueeze expand_as repeat repeat_interleave "
    "__getitem__ select narrow index_select split split_with_sizes chunk tensor_split unbind cat concat "
    "stack pad"
)
_ELEMENTWISE = _names(
    "add sub mul div __rsub__ __truediv__ neg abs pow __pow__ square sign round clamp clip tanh where "
    "masked_fill tril triu dropout normalize clone detach data"
)
_ESCAPES = _names("data_ptr numpy tolist untyped_storage __array__ __dlpack__")


def _tracked(
    values: torch.Tensor | None, like: torch.Tensor, sources: tuple[Weight, ...], view: View | None
) -> Tracked:
    result = (like[...] if torch.compiler.is_compiling() else like).as_subclass(Tracked)
    result.sources, result.view_of, result.held = sources, view, values
    return result


def _placeholder(packed: Packed, shape: Sequence[int]) -> torch.Tensor:
    """NaN, so that a use that escapes us cannot pass for a result."""
    return torch.full((), torch.nan, dtype=packed.dtype, device=packed.device).expand(shape)


def stand_in(module: torch.nn.Module, slot: Slot, w: torch.Tensor | Packed) -> torch.Tensor:
    source = Weight(getattr(module, "_mxarray_name", ""), module, slot)
    if isinstance(w, Packed):
        return _tracked(None, _placeholder(w, w.shape), (source,), View())
    if type(w) not in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_dynamo_compiling():
        _warn(source, f"is read while it is a {type(w).__name__}, which cannot be followed. A product there")
        return w
    return _tracked(w, w, (source,), View())


def _warn(source: Weight, cause: str) -> None:
    warnings.warn(
        f"nn.convert: {source.label} {cause} is not in low precision. Exclude the layer, or multiply by "
        "its weight with linear, matmul, bmm or einsum.",
        stacklevel=2,
    )


def _likeness(x: Any) -> Any:
    return x.held if isinstance(x, Tracked) and x.held is not None else x


def plain(x: Any) -> Any:
    """The values of a stand-in. Anything else passes through."""
    if not isinstance(x, Tracked):
        return x
    if x.held is not None:
        return x.held
    (source,), view = x.sources, x.view_of or View()
    w = source.held.decoded(view.expert)
    return (w if view.swapped == source.slot.stored_nk else w.mT).reshape(x.shape)


def _caller() -> str:
    """The module whose code made the call."""
    if torch.compiler.is_dynamo_compiling():
        return ""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in (
        "torch._ops",
        "torch._tensor",
        "torch.functional",
        "torch.overrides",
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _moved(w: Tracked, name: str, args: Sequence[Any]) -> View | None:
    """The view that an operation gives, if that is still the weight or one expert's."""
    view, ndim, stacked = w.view_of, w.ndim, w.sources[0].slot.stacked
    args = (
        args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) and name != "__getitem__" else args
    )
    if view is None:
        return None
    is_stacked = stacked is not None and view.expert is None and ndim == 2
    if name in _RESHAPES and name[-3:] != "_as" and name != "unflatten":
        whole = (stacked, w.shape[0] // stacked, w.shape[1]) if is_stacked and stacked else tuple(w.shape)
        return (
            view
            if len(args) == len(whole) and all([a in (b, -1) for a, b in zip(args, whole, strict=True)])
            else None
        )
    if is_stacked:
        return None
    if name == "__getitem__" and ndim == 3 and _is_integer(args[0]) and -len(w) <= int(args[0]) < len(w):
        return View(int(args[0]) % len(w), view.swapped)
    axes = [axis % ndim for axis in args] if name in ("transpose", "swapaxes", "permute") else []
    if name == "permute" and axes == list(range(ndim)):
        return view
    is_swap = (
        axes == [*range(ndim - 2), ndim - 1, ndim - 2]
        if name == "permute"
        else sorted(axes) == [ndim - 2, ndim - 1]
    )
    return (
        View(view.expert, not view.swapped)
        if is_swap or name == "mT" or (name in ("T", "t") and ndim == 2)
        else None
    )


def _is_integer(index: object) -> bool:
    return type(index) is int or (
        isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype == torch.int64
    )


def _other_operation(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    weights = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tracked)]
    w = weights[0]
    is_first = len(args) > 0 and args[0] is w
    if name == "unbind" and args[1:] in ((), (0,)) and not kwargs:  # each expert stays known
        return tuple([_other_operation(operator.getitem, "__getitem__", (w, i), {}) for i in range(len(w))])
    view = _moved(w, name, args[1:]) if is_first and not kwargs else None
    if w.held is None and is_first:
        with without_torch_function():
            like = func(*args, **kwargs) if view is not None else None
            probe = func(w.new_empty(0), *args[1:], **kwargs) if name in _CASTS else None
        if like is not None:
            return _tracked(None, like, w.sources, view)
        if isinstance(probe, torch.Tensor) and (probe.dtype, probe.device) == (w.dtype, w.device):
            return w
    if writes_in_place(name) and (is_first or not args):
        if isinstance(w.sources[0].held, Packed) and (w.held is None or w.view_of is not None):
            raise RuntimeError(
                f"nn.convert: the model writes to the frozen weight of {w.sources[0].label} with {name}. "
                "Exclude the layer, or leave out frozen."
            )
        func(*tree_map(plain, args), **tree_map(plain, kwargs))
        return w
    result = func(*tree_map(plain, args), **tree_map(plain, kwargs))
    keeps_shape = name in _CASTS | _ELEMENTWISE and getattr(result, "shape", None) == w.shape
    sources = tuple([source for each in weights for source in each.sources])
    if (keeps_shape or name in _STRUCTURAL | _RESHAPES) and _agree(sources):
        view = w.view_of if keeps_shape and len(sources) == 1 else view
        return tree_map(lambda part: _tracked(part, part, sources, view), result)
    # A norm or a penalty reduces the weight to a number, and a Gram matrix involves no input.
    is_gram = name in _PRODUCTS and len(weights) == 2 and sources[0].module is sources[1].module
    is_wide = any([isinstance(leaf, torch.Tensor) and leaf.numel() > 1 for leaf in tree_leaves(result)])
    if name in _ESCAPES or (is_wide and not is_gram):
        for source in sources:
            _warn(source, f"goes into {name}, which")
    return result


def _agree(sources: Sequence[Weight]) -> bool:
    """Whether one product can serve them all."""
    kinds = [(source.rule, source.slot.attribute in source.module._modules) for source in sources]
    return all([kind == kinds[0] for kind in kinds[1:]])


def _project(
    x: torch.Tensor,
    w: Tracked,
    view: View | None,
    arranged: Callable[..., torch.Tensor],
    groups: Groups | None,
) -> torch.Tensor:
    """`x @ arranged(w)`, where that is `[K, N]` or `[G, K, N]` and relates to the weight as `view` says."""
    _, module, slot = w.sources[0]
    if slot.stacked is not None and w.ndim == 2 and view is not None and view.expert is None:
        view = None
    if view is not None and slot.stored_nk is None and not torch.compiler.is_compiling():
        known = slot._replace(stored_nk=view.swapped)
        module._mxarray_slots = tuple([known if each == slot else each for each in module._mxarray_slots])
    if view is not None and slot.stored_nk in (None, view.swapped):
        use = Use(None if w.held is None else arranged(w.held), view.expert)
    else:
        use = Use(arranged(plain(w)), is_whole=False)
    return projecting.apply(module, slot, x, groups, use, w.sources[1:])


def _einsum(spec: object, *operands: Any) -> torch.Tensor | None:
    """None unless it multiplies one weight by one input."""
    operands = (
        tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands
    )
    if not isinstance(spec, str) or sorted([isinstance(x, Tracked) for x in operands]) != [False, True]:
        return None
    x, w = operands
    lhs, rhs, out = contraction.terms("einsum", spec, (x.ndim, w.ndim))
    x, w, labels = (w, x, (rhs, lhs, out)) if isinstance(x, Tracked) else (x, w, (lhs, rhs, out))
    plan, view = contraction.contraction("einsum", labels, x.shape, w.shape), w.view_of
    if not plan.summed:
        return None
    is_matrix = (len(plan.summed), len(plan.columns)) == (1, 1) and plan.rhs[:-2] == plan.batch
    view = View(view.expert, view.swapped != (plan.rhs[-1] in plan.summed)) if view and is_matrix else None
    x = plan.left(x)
    groups = equal_groups(len(x), x.shape[1], x.device) if plan.batch else None
    return plan.result(_project(x.flatten(0, -2), w, view, plan.right, groups))


def _matmul(
    input: Any = None, other: Any = None, *rest: Any, mat2: Any = None, **options: Any
) -> torch.Tensor | None:
    other = mat2 if other is None else other
    if rest or any([option is not None for option in options.values()]):
        return None
    return _einsum(contraction.matmul_spec(input.ndim, other.ndim), input, other)


def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor | None:
    y = _einsum("...k,nk->...n" if weight.ndim == 2 else "...k,k->...", input, weight)
    return y if y is None or bias is None else y + plain(bias).to(y.dtype)


def _addmm(
    input: Any, *factors: Any, beta: float = 1, alpha: float = 1, **options: Any
) -> torch.Tensor | None:
    y = _matmul(*factors, **options) if len(factors) == 2 else None
    if y is None:
        return None
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else torch.add(y, plain(input).to(y.dtype), alpha=beta)


def _grouped_mm(
    x: Any, w: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> torch.Tensor | None:
    if (
        isinstance(x, Tracked)
        or (x.ndim, w.ndim) != (2, 3)
        or bias is not None
        or out_dtype not in (None, x.dtype)
    ):
        return None
    return _project(x, w, w.view_of, lambda w: w, wrap_ends(offs.long()))


_PRODUCTS: dict[str, Callable[..., torch.Tensor | None]] = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "mv"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
    "__rmatmul__": lambda w, x: _matmul(x, w),
    "linear": _linear,
    "einsum": _einsum,
    "_grouped_mm": _grouped_mm,
}
