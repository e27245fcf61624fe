"""A layer's product under DTensor's column and row parallelism."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from mxarray.core.errors import describe
from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Quantizer
from mxarray.nn.weights import Weight
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.variables import PLACES, adaptives
from mxarray.transforms.rules.quantize import dequantize

if TYPE_CHECKING:
    from mxarray.nn.projecting import Rule

_MODULE = "torch.distributed.tensor"
_SHARDED_AXES = {0: {"input": -1, "weight": -2}, 1: {"weight": -1, "gradient": -1}}
"""By the sharded axis of `w [K, N]`, that of each operand that has it."""


def is_sharded(x: object) -> bool:
    """Importing DTensor takes a second, and whoever has one has done so."""
    if type(x) in (torch.Tensor, torch.nn.Parameter):
        return False
    return _MODULE in sys.modules and isinstance(x, sys.modules[_MODULE].DTensor)


def check(weight: Weight, x: Any, w: Any, rule: "Rule | None") -> None:
    if not (is_sharded(x) and is_sharded(w)):
        need = "an input and a weight that are both DTensors, and the weight must not be frozen"
        got = f"{type(x).__name__} and {type(w).__name__}"
    elif w.ndim != 2 or w.device_mesh.ndim != 1 or w.placements[0].is_partial():
        need, got = "a matrix that is sharded over a mesh of one axis", f"{describe(w)} with {w.placements}"
    elif isinstance(rule, Recipe) and adaptives(rule):
        need, got = "a recipe without adaptive quantizers", f"those of {', '.join(adaptives(rule))}"
    else:
        return
    raise ValueError(
        f"nn: tensor parallelism needs {need}, but {weight.label} has {got}. Leave the layer out of the "
        "plan, or out of the conversion."
    )


def _is_local(quantizer: object, is_along: bool, shard: int) -> bool:
    """Whether each scale covers values of one rank only. `is_along` says if blocks run along the cut axis."""
    if not isinstance(quantizer, Quantizer):
        return quantizer is None
    format = quantizer.format
    spans = [format.along if is_along else format.across]
    if format.outer is not None:
        across, along = format.outer_extent
        spans.append(along if is_along else across)
    return all(span is not None and shard % span == 0 for span in spans)


class _Whole(Record):
    """Gathers an operand, quantizes it as one process would, and decodes this rank's part."""

    quantizer: Any
    cut: int
    length: int
    mesh: Any

    def __call__(
        self, x: torch.Tensor, axis: int, groups: Groups | None, key: torch.Tensor | None
    ) -> torch.Tensor:
        from torch.distributed.tensor import Shard

        shard = -(-self.length // self.mesh.size())
        whole = _joined(x.detach(), self.mesh, Shard(self.cut % 2), self.length).full_tensor()
        q = self.quantizer(whole, axis=axis, groups=groups, key=key)
        values = dequantize(q, dtype=torch.float32) if isinstance(q, QuantizedTensor) else q
        start = min(shard * self.mesh.get_local_rank(), self.length)
        return values.narrow(self.cut, start, x.shape[self.cut]).clone()


def _joined(local: torch.Tensor, mesh: Any, placement: Any, length: int) -> Any:
    from torch.distributed.tensor import DTensor

    shape = [length if placement.is_shard(axis) else size for axis, size in enumerate(local.shape)]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, [placement], shape=torch.Size(shape), stride=stride)


def _on_shards(recipe: Recipe, axis: int, length: int, mesh: Any) -> Recipe:
    shard, changes = -(-length // mesh.size()), dict[str, Dot]()
    for place in PLACES.values():
        if (cut := _SHARDED_AXES[axis].get(place.role)) is None:
            continue
        dot = changes.get(place.product, getattr(recipe, place.product))
        if dot.rotation is not None and cut == place.axis and shard % dot.rotation.size:
            raise ValueError(
                f"nn: a rotation of {dot.rotation.size} values needs shards that are a multiple of that, got "
                f"shards of {shard}. Use fewer ranks, or a smaller rotation."
            )
        if not _is_local(quantizer := getattr(dot, place.side), cut == place.axis, shard):
            changes[place.product] = dot.replace(**{place.side: _Whole(quantizer, cut, length, mesh)})
    return recipe.replace(**changes)


def product(local: Callable[..., torch.Tensor], x: Any, w: Any, rule: "Rule | None") -> torch.Tensor:
    """`x @ w` for DTensors, from `local(x, w, rule)` on each rank's shards."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    mesh, (placement,), last = w.device_mesh, w.placements, Shard(x.ndim - 1)
    wanted, x_gradient, result = [placement] * 3
    if not placement.is_replicate():
        by_rows = placement.is_shard(0)
        wanted, x_gradient, result = (last, last, Partial()) if by_rows else (Replicate(), Partial(), last)
        if isinstance(rule, Recipe):
            rule = _on_shards(rule, placement.dim, w.shape[placement.dim], mesh)
    y = local(x.redistribute(mesh, [wanted]).to_local(grad_placements=[x_gradient]), w.to_local(), rule)
    joined: torch.Tensor = _joined(y, mesh, result, w.shape[1])
    return joined
