"""Sorting tokens by expert, and summing the experts' results back into tokens."""

from collections.abc import Iterable
from typing import Any

import attrs
import torch

from mxarray.core.errors import as_int, check_float_tensor, describe
from mxarray.core.groups import Groups, wrap_ends
from mxarray.core.torch_internals import is_concrete, register_node
from mxarray.core.validation import are_ends, check_same_device
from mxarray.primitives import plans
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.base import Backend, Sort, Sum
from mxarray.primitives.primitive import Context, Primitive, Tensors
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.tracing import traceable

_ID_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@attrs.frozen(init=False, eq=False, repr=False)
class Routing:
    """Where `mx.dispatch` put each choice of each token. A pytree."""

    groups: Groups
    """The rows of each expert. Dropped choices lie past the last group."""
    # The choice, counted through all tokens, that each row holds: [T * k].
    _choices: torch.Tensor
    # Its inverse, the row of each choice: [T, k].
    _places: torch.Tensor

    def __init__(self, groups: Groups, choices: torch.Tensor, places: torch.Tensor) -> None:
        # Dynamo cannot trace the initializer that attrs writes.
        for name, value in (("groups", groups), ("_choices", choices), ("_places", places)):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Routing({self.groups})"


def _flatten(routing: Routing) -> tuple[list[Any], None]:
    return [routing.groups, routing._choices, routing._places], None


def _unflatten(children: Iterable[Any], _: None) -> Routing:
    return Routing(*children)


register_node(Routing, _flatten, _unflatten)


def _kernels(x: torch.Tensor) -> Backend | None:
    return selection.fused("routing", x.device) if x.is_cpu else None


def _check_ids(largest: int, count: int) -> None:
    if largest > count:
        raise ValueError(
            f"dispatch: expert ids must be below the count, {count}, got {largest}. To drop a choice, "
            f"give it -1 or {count}."
        )


def _plan_sort(ids: torch.Tensor, count: int) -> Sort | None:
    return None if (backend := _kernels(ids)) is None else backend.plan_sort(ids, count)


def _sort(context: Context, experts: torch.Tensor, count: int) -> Tensors:
    ids = experts.flatten()
    if (ids.is_cpu or context.check) and len(ids):
        _check_ids(int(ids.max()), count)
    ids, choices = ids.masked_fill(ids < 0, count).sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True)
    places = choices.new_empty(experts.shape)
    places.view(-1).scatter_(0, choices, torch.arange(len(ids), device=ids.device))
    return [ends, choices, places]


def _sort_shapes(_: Context, experts: torch.Tensor, count: int) -> Tensors:
    return [experts.new_empty(count), experts.new_empty(experts.numel()), experts.new_empty(experts.shape)]


_SORT = Primitive("dispatch", _sort, _sort_shapes)


def _dropped(routing: Routing) -> torch.Tensor | None:
    """Which choices were dropped, `[T, k]`. None where it costs nothing to see that none was."""
    ends = routing.groups.ends
    if ends.is_cpu and is_concrete(ends) and ends.tolist()[-1] == len(routing._choices):
        return None
    return routing._places >= ends[-1]


def _chosen(rows: torch.Tensor, routing: Routing, dropped: torch.Tensor | None, slot: int) -> torch.Tensor:
    """Each token's row for one of its choices, in float32."""
    picked = rows.index_select(0, routing._places[:, slot])
    return (picked if dropped is None else picked.masked_fill(dropped[:, slot, None], 0)).float()


def _spread(x: torch.Tensor, routing: Routing, weights: torch.Tensor | None = None) -> torch.Tensor:
    """The transpose of `_summed`."""
    choices, dropped = routing._choices, _dropped(routing)
    rows = x.index_select(0, choices.floor_divide(routing._places.shape[1]))
    if weights is not None:
        rows = (rows * weights.flatten()[choices, None]).to(x.dtype)
    return rows if dropped is None else rows.masked_fill(dropped.flatten()[choices, None], 0)


def _plan_sum(
    rows: torch.Tensor, ends: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None
) -> Sum | None:
    is_valid = are_ends(ends) and ends.ndim == 1 and ends.is_cpu and places.dtype == torch.int64
    if not is_valid or is_wanted(rows) or is_wanted(weights) or (backend := _kernels(rows)) is None:
        return None
    return backend.plan_sum(rows, ends, places, weights)


def _summed(rows: torch.Tensor, routing: Routing, weights: torch.Tensor | None = None) -> torch.Tensor:
    operands = rows, routing.groups.ends, routing._places, weights
    if run := plans.eager(_plan_sum, operands, None, *operands):
        return run(*operands)
    # One gather for each choice: the order of the sum is fixed, and no float32 copy of all rows is made.
    dropped = _dropped(routing)
    if weights is not None:
        weights = (weights if dropped is None else weights.masked_fill(dropped, 0)).float()
    total = _chosen(rows, routing, dropped, 0)
    total = total if weights is None else total * weights[:, :1]
    for slot in range(1, routing._places.shape[1]):
        term = _chosen(rows, routing, dropped, slot)
        total = total + term if weights is None else torch.addcmul(total, term, weights[:, slot, None])
    return total.to(rows.dtype)


def _dispatch(x: torch.Tensor, routing: Routing) -> torch.Tensor:
    return _spread(x, routing)


def _combine(rows: torch.Tensor, routing: Routing, weights: torch.Tensor | None) -> torch.Tensor:
    return _summed(rows, routing, weights)


def _combine_forward(needs: Any, rows: torch.Tensor, routing: Routing, weights: torch.Tensor | None) -> Any:
    return _summed(rows, routing, weights), (rows if needs[1] else None, weights)


def _combine_backward(needs: Any, routing: Routing, saved: Any, dy: torch.Tensor) -> Any:
    (rows, weights), d_weights = saved, None
    if needs[1]:
        dropped, wide = _dropped(routing), dy.float()
        sums = [(_chosen(rows, routing, None, slot) * wide).sum(-1) for slot in range(weights.shape[1])]
        d_weights = torch.stack(sums, -1).to(weights.dtype)
        d_weights = d_weights if dropped is None else d_weights.masked_fill(dropped, 0)
    return _spread(dy, routing, weights) if needs[0] else None, d_weights


_dispatch_rule = custom_vjp(_dispatch, nondiff_argnums=(1,))
_dispatch_rule.defvjp(
    lambda x, routing: (_spread(x, routing), None), lambda routing, _, g: (_summed(g, routing),)
)
_combine_rule = custom_vjp(_combine, nondiff_argnums=(1,))
_combine_rule.defvjp(_combine_forward, _combine_backward, needs_grad=True)


def _route(x: torch.Tensor, experts: torch.Tensor, count: int) -> Routing:
    check_float_tensor("dispatch", "x", x)
    if not isinstance(experts, torch.Tensor) or experts.dtype not in _ID_DTYPES:
        raise TypeError(
            f"dispatch: experts must be a tensor of integers, got {describe(experts)}. "
            "Pass the indices that topk returns."
        )
    count = as_int("dispatch", "count", count)
    if count < 1:
        raise ValueError(f"dispatch: count is the number of experts and must be at least 1, got {count}.")
    if x.ndim != 2 or experts.ndim not in (1, 2) or experts.shape[0] != x.shape[0] or 0 in experts.shape[1:]:
        raise ValueError(
            f"dispatch: needs x [T, K] and experts [T] or [T, k] with k at least 1, got shapes "
            f"{tuple(x.shape)} and {tuple(experts.shape)}. Merge batch dimensions with .flatten(0, -2)."
        )
    check_same_device("dispatch", x=x, experts=experts)
    ids = (experts if experts.ndim == 2 else experts[:, None]).long()
    if run := plans.eager(_plan_sort, (ids,), count, ids, count):
        (ends, choices, places), largest = run(ids)
        _check_ids(largest, count)
    else:
        context = Context("dispatch", selection.load("reference"), selection.choice.value[1])
        ends, choices, places = _SORT.bind(context, ids, count=count)
    return Routing(wrap_ends(ends), choices, places)


@traceable
def dispatch(x: torch.Tensor, experts: torch.Tensor, count: int) -> tuple[torch.Tensor, Routing]:
    """`(rows, routing)`: a copy of each token for each of its experts, sorted stably by expert.

    `x` is `[T, K]`, `experts` is `[T, k]` or `[T]` with ids below `count`, and `rows` is `[T * k, K]`.
    `routing.groups` splits the rows for `mx.project`, and `mx.combine` undoes the sort. A negative id, or
    `count` itself, drops that choice: its row is zero and lies past the last group.
    """
    routing = _route(x, experts, count)
    return (_dispatch_rule if is_wanted(x) else _dispatch)(x, routing), routing


@traceable
def combine(rows: torch.Tensor, routing: Routing, weights: torch.Tensor | None = None) -> torch.Tensor:
    """`[T, N]`: for each token, the sum of its `rows [T * k, N]` times `weights [T, k]`.

    The sum is taken in float32, in the order of the choices, and rounded once to the dtype of `rows`.
    The rows and weights of dropped choices reach neither the result nor any gradient.
    """
    check_float_tensor("combine", "rows", rows)
    if not isinstance(routing, Routing):
        raise TypeError(
            f"combine: routing must be the second result of mx.dispatch, got {describe(routing)}."
        )
    places = routing._places
    if places.ndim != 2 or rows.ndim != 2 or rows.shape[0] != places.numel():
        raise ValueError(
            f"combine: needs rows [T * k, N] for choices [T, k], got shapes {tuple(rows.shape)} and "
            f"{tuple(places.shape)}. Keep every row that mx.dispatch returned."
        )
    if weights is not None:
        check_float_tensor("combine", "weights", weights)
        if (*weights.shape, 1)[: max(weights.ndim, 2)] != tuple(places.shape):
            raise ValueError(
                f"combine: weights must have the shape of the choices, {tuple(places.shape)}, got "
                f"{tuple(weights.shape)}."
            )
        weights = weights if weights.ndim == 2 else weights.reshape(places.shape)
    check_same_device("combine", rows=rows, routing=places, weights=weights)
    return (_combine_rule if is_wanted(rows) or is_wanted(weights) else _combine)(rows, routing, weights)
