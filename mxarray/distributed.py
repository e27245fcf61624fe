"""Expert parallelism on `torch.distributed`, with codes and scales on the wire.

Every function is a collective: all ranks call it, in the same order, and all take its gradient or none does.
"""

import functools
import itertools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import attrs
import torch
import torch.distributed as dist

from mxarray import routing as local
from mxarray.core.errors import as_int, check_float_tensor, describe
from mxarray.core.groups import Groups, check_ends, wrap_ends
from mxarray.core.keys import required_key
from mxarray.core.tensor import Operand, QuantizedTensor, evolve, geometry, gridded_parts, parts_of
from mxarray.core.validation import check_quantized
from mxarray.formats import Quantizer, QuantizerLike
from mxarray.formats.quantizer import as_quantizer
from mxarray.primitives import layouts
from mxarray.primitives.groups import groups_for
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.custom_vjp import custom_vjp
from mxarray.transforms.rules.quantize import dequantize
from mxarray.transforms.rules.quantize_many import quantize_many

if TYPE_CHECKING:  # a build of torch without torch.distributed lacks it
    from torch.distributed import ProcessGroup

__all__ = ["all_to_all", "combine", "dispatch"]

P = ParamSpec("P")
T = TypeVar("T", bound=Any)


def _eager(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `function` out of compiled graphs, since the data decides how many rows it returns."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        run = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        result: T = run(*args, **kwargs)
        return result

    return wrapper


@attrs.frozen
class _Side:
    """The rows before or after an exchange."""

    counts: list[int]
    """By group. The groups of one rank are consecutive."""
    rows: int
    """Those past the last group included."""

    def groups(self, device: torch.device) -> Groups:
        return wrap_ends(torch.tensor(self.counts, device=device).cumsum(0))

    def by_rank(self, ranks: int) -> list[int]:
        each = len(self.counts) // ranks
        return [sum(self.counts[rank * each : (rank + 1) * each]) for rank in range(ranks)]


@attrs.frozen
class _Plan:
    source: _Side
    target: _Side
    process_group: "ProcessGroup | None"

    def reversed(self) -> "_Plan":
        return _Plan(self.target, self.source, self.process_group)

    def send_rows(self, x: torch.Tensor) -> torch.Tensor:
        ranks = dist.get_world_size(self.process_group)
        sent, received = self.source.by_rank(ranks), self.target.by_rank(ranks)
        out = x.new_empty(self.target.rows, *x.shape[1:])
        out[sum(received) :] = 0
        dist.all_to_all_single(
            out[: sum(received)], x[: sum(sent)].contiguous(), received, sent, group=self.process_group
        )
        return out


def _send_equal_shares(x: torch.Tensor, process_group: "ProcessGroup | None") -> torch.Tensor:
    out = x.new_empty(x.shape)
    dist.all_to_all_single(out, x.contiguous(), group=process_group)
    return out


def _ranks(operation: str, process_group: "ProcessGroup | None", count: int, things: str) -> int:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"{operation}: needs a process group, but there is none. Start the script with torchrun, and "
            "call torch.distributed.init_process_group first."
        )
    ranks = dist.get_world_size(process_group)
    if ranks < 1:
        raise ValueError(f"{operation}: this process is not in process_group. Call it on members only.")
    if count % ranks:
        raise ValueError(f"{operation}: needs equally many {things} for each of {ranks} ranks, got {count}.")
    return ranks


def _numbers(x: torch.Tensor) -> list[int]:
    # Unlike tolist, this works inside mx.grad.
    return [int(value) for value in x.cpu().flatten().unbind()]


def _check_sendable(operation: str, x: object) -> None:
    if not isinstance(x, QuantizedTensor):
        if not isinstance(x, torch.Tensor) or x.ndim == 0:
            raise TypeError(f"{operation}: needs a tensor or QuantizedTensor with rows, got {describe(x)}.")
        return
    check_quantized(operation, x)
    if x.ndim != 2 or x.transposed or x.axis != -1 or x.format.across not in (1, None):
        raise ValueError(
            f"{operation}: rows part ways, so it needs an untransposed matrix with blocks along axis -1 and "
            f"no tiles, got {x}. Quantize the rows themselves, in a format such as mx.mxfp8."
        )


def _plan(operation: str, x: Operand, groups: Groups, process_group: "ProcessGroup | None") -> _Plan:
    """Swap the counts. A checksum goes along, because ranks that disagree would hang or misread bytes."""
    _check_sendable(operation, x)
    groups = groups_for(operation, groups, x.shape[0], x.device)
    ranks = _ranks(operation, process_group, len(groups), "groups")
    kind = f"{x.dtype} rows of shape {tuple(x.shape[1:])}"
    if isinstance(x, QuantizedTensor):
        kind += f" in {x.format} ({', '.join(parts_of(x))})"
    kind += " with a gradient" if is_wanted(x) else " without a gradient"
    checksum = zlib.crc32(kind.encode())
    header = torch.nn.functional.pad(groups.counts.view(ranks, -1), (0, 1), value=checksum)
    header = _send_equal_shares(header, process_group)
    count = len(groups)
    numbers = _numbers(torch.cat([groups.counts, header[:, :-1].flatten(), header[:, -1]]))
    sent, received, checksums = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
    if others := [rank for rank in range(ranks) if checksums[rank] != checksum]:
        raise ValueError(
            f"{operation}: all ranks must send the same kind of rows, even those that send none. This one "
            f"has {kind}, and rank {others[0]} has another kind."
        )
    check_ends(operation, list(itertools.accumulate(sent)), x.shape[0])
    return _Plan(_Side(sent, x.shape[0]), _Side(received, sum(received)), process_group)


def _exchange(x: Operand, plan: _Plan, *_: Any) -> Operand:
    if not isinstance(x, QuantizedTensor):
        return plan.send_rows(x)
    q, count = layouts.plain(x), len(plan.source.counts)
    parts, shared = {}, False
    for name, part in parts_of(q).items():
        if name != "data" and (name not in gridded_parts(q) or geometry(q).spans.keys() == {-1, -2}):
            # A scale of many rows travels once for each group.
            parts[name], shared = (
                _send_equal_shares(part.expand(count, *part.shape[1:]), plan.process_group),
                True,
            )
        else:
            parts[name] = plan.send_rows(part)
    return evolve(q, **parts, groups=plan.target.groups(q.device) if shared else None, _link=None)


def _quantized(
    x: torch.Tensor, groups: Groups, quantizer: QuantizerLike, key: torch.Tensor | None
) -> Operand:
    return x if quantizer is None else quantize_many(x, [(quantizer, -1, key)], groups=groups)[0]


def _decoded(x: Operand) -> torch.Tensor:
    return dequantize(x) if isinstance(x, QuantizedTensor) else x


def _exchange_backward(plan: _Plan, quantizer: QuantizerLike, key: Any, _: None, g: torch.Tensor) -> Any:
    sent = g if quantizer is None else _quantized(g, plan.target.groups(g.device), quantizer, key)
    _check_sendable("distributed.combine", sent)
    return (_decoded(_rule(sent, plan.reversed(), None, None)),)


_rule = custom_vjp(_exchange, nondiff_argnums=(1, 2, 3))
_rule.defvjp(lambda *args: (_exchange(*args), None), _exchange_backward)


@_eager
def all_to_all(x: T, groups: Groups, *, process_group: "ProcessGroup | None" = None) -> tuple[T, Groups]:
    """`(received, groups)`: swap runs of rows among the ranks. A `QuantizedTensor` travels as it is stored.

    With `n` groups for each rank, groups `r * n` to `r * n + n - 1` go to rank `r`, and the same groups of
    the result came from it. So a second call, with the returned groups, sends everything back. Rows past
    the last group stay behind. The gradient travels unquantized.
    """
    name = "distributed.all_to_all"
    if isinstance(x, QuantizedTensor) and x.groups is not None:
        groups = groups_for(name, groups, x.shape[0], x.device)
        if not torch.equal(x.groups.ends, groups.ends):
            raise ValueError(f"{name}: x was quantized with {x.groups}, got {groups}. Use the same for both.")
    plan = _plan(name, x, groups, process_group)
    received: Any = _rule(x, plan, None, None)
    return received, plan.target.groups(x.device)


@attrs.frozen(eq=False, repr=False)
class Routing:
    """The way that `mx.distributed.dispatch` took, for `mx.distributed.combine` to go back."""

    _at_source: local.Routing
    _plan: _Plan
    _at_experts: local.Routing

    @property
    def groups(self) -> Groups:
        """The rows of each of this rank's experts."""
        return self._at_experts.groups

    def __repr__(self) -> str:
        return f"distributed.Routing({self.groups})"


@_eager
def dispatch(
    x: torch.Tensor,
    experts: torch.Tensor,
    count: int,
    *,
    quantizer: QuantizerLike = None,
    key: torch.Tensor | None = None,
    process_group: "ProcessGroup | None" = None,
) -> tuple[torch.Tensor, Routing]:
    """`mx.dispatch` among ranks that each own an equal, consecutive share of the `count` experts.

    Returns all ranks' rows for this rank's experts, sorted by expert and then by rank, in the dtype of `x`.
    They travel quantized by `quantizer` and are decoded on arrival. Their gradient returns unquantized.
    """
    name = "distributed.dispatch"
    ranks = _ranks(name, process_group, as_int(name, "count", count), "experts")
    rows, at_source = local.dispatch(x, experts, count)
    sent = _quantized(rows, at_source.groups, as_quantizer(name, quantizer), key)
    plan = _plan(name, sent, at_source.groups, process_group)
    rows, owned = _decoded(_rule(sent, plan, None, None)), count // ranks
    ids = torch.arange(count, device=x.device) % owned
    ids = ids.repeat_interleave(plan.target.groups(x.device).counts, output_size=len(rows))
    rows, at_experts = local.dispatch(rows, ids, owned)
    return rows, Routing(at_source, plan, at_experts)


@_eager
def combine(
    rows: torch.Tensor,
    routing: Routing,
    weights: torch.Tensor | None = None,
    *,
    grad_quantizer: QuantizerLike = None,
    key: torch.Tensor | None = None,
) -> torch.Tensor:
    """`mx.combine` among ranks: return the experts' results to their tokens, and sum them there.

    The results travel unquantized. Their gradient travels to the experts quantized by `grad_quantizer`.
    """
    name = "distributed.combine"
    if not isinstance(routing, Routing):
        raise TypeError(
            f"{name}: routing must be the second result of mx.distributed.dispatch, got {describe(routing)}."
        )
    check_float_tensor(name, "rows", rows)
    quantizer = as_quantizer(name, grad_quantizer)
    if isinstance(quantizer, Quantizer) and is_wanted(rows):  # Better now than in the backward pass.
        if quantizer.format.across not in (1, None):
            raise ValueError(
                f"{name}: rows part ways, so grad_quantizer needs a format without tiles, such as mx.mxfp8, "
                f"got {quantizer.format}."
            )
        required_key(name, key, "grad_quantizer" if quantizer.needs_key else None, rows.device)
    by_rank = local.combine(rows, routing._at_experts)
    returned = _decoded(_rule(by_rank, routing._plan.reversed(), quantizer, key))
    return local.combine(returned, routing._at_source, weights)
