"""Makes the ranks of a data-parallel run agree on the state that a step has left."""

import abc
import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from mxarray.core.torch_internals import PyTree, tree_flatten, tree_leaves, tree_map, tree_unflatten
from mxarray.training.adaptive import Adaptive, Tensors
from mxarray.training.site import by_expert
from mxarray.training.variables import PLACES, USES, merged


class Shared(abc.ABC):
    """One layer's states."""

    quantizers: dict[str, Adaptive]
    pending: dict[str, Tensors]
    """The cotangent of each state that this backward pass has used."""

    @abc.abstractmethod
    def states(self) -> dict[str, Tensors]: ...


def _flat(tree: PyTree) -> torch.Tensor:
    return torch.cat([leaf.flatten() for leaf in tree_leaves(tree)])


def shaped_like(tree: PyTree, flat: torch.Tensor) -> PyTree:
    leaves, spec = tree_flatten(tree)
    parts = flat.split([leaf.numel() for leaf in leaves])
    return tree_unflatten([part.view(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)], spec)


def agree(layers: Sequence[Shared], group: "dist.ProcessGroup | str | None") -> None:
    """Two collectives serve all layers. Every rank takes part, also for a layer that it did not run."""
    if group is None or not (dist.is_available() and dist.is_initialized()):
        return
    group = None if isinstance(group, str) else group
    mine = {
        (number, name): layer.pending.get(name) or tree_map(torch.zeros_like, state)
        for number, layer in enumerate(layers)
        for name, state in layer.states().items()
    }
    if not mine or (size := dist.get_world_size(group)) == 1:
        return
    # A weight's state can be as large as the weight. It comes from the first rank that used it.
    weights = [place for place in mine if PLACES[place[1]].role == "weight"]
    small = mine | {place: {USES: mine[place][USES]} for place in weights}
    flat = _flat(small)
    gathered = [torch.empty_like(flat) for _ in range(size)]
    dist.all_gather(gathered, flat, group)
    by_rank, rank = [shaped_like(small, each) for each in gathered], dist.get_rank(group)
    own = {}
    for place, seen in mine.items():
        layer, name = layers[place[0]], place[1]
        if len(small[place]) < len(seen):
            is_late = sum([each[place][USES] for each in by_rank[:rank]], torch.zeros_like(seen[USES])) != 0
            own[place] = {entry: torch.where(by_expert(is_late, v), 0, v) for entry, v in seen.items()}
        else:
            join = functools.partial(merged, name, layer.quantizers[name])
            layer.pending[name] = functools.reduce(join, [each[place] for each in by_rank])
    if own:
        dist.all_reduce(flat := _flat(own), group=group)
        for (number, name), seen in shaped_like(own, flat).items():
            layers[number].pending[name] = seen
