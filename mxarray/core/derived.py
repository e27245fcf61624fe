"""Tensors that are made once and kept: constants on a device, and what is derived from another tensor."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from mxarray.core.torch_internals import version_of

T = TypeVar("T")

# By the id of a storage, then by purpose and view: the version of the tensor, and what was made from it.
_KEPT: dict[int, dict[Hashable, tuple[int, Any]]] = {}


def _view(source: torch.Tensor, purpose: Hashable) -> Hashable:
    return purpose, source.storage_offset(), source.shape, source.stride()


def is_kept(source: torch.Tensor, purpose: Hashable) -> bool:
    entry = _KEPT.get(id(source.untyped_storage()), {}).get(_view(source, purpose))
    return entry is not None and entry[0] == version_of(source)


def kept(source: torch.Tensor, purpose: Hashable, make: Callable[[], T]) -> T:
    """`make()`, kept until `source` is written to or freed. The result must not be a view of `source`."""
    memory = source.untyped_storage()
    if id(memory) not in _KEPT:
        _KEPT[id(memory)] = {}
        weakref.finalize(memory, _KEPT.pop, id(memory))
    if not is_kept(source, purpose):
        _KEPT[id(memory)][_view(source, purpose)] = version_of(source), make()
    result: T = _KEPT[id(memory)][_view(source, purpose)][1]
    return result


@functools.cache
def constant(make: Callable[..., torch.Tensor], device: torch.device, *arguments: Hashable) -> torch.Tensor:
    """`make(*arguments)`, a small table, computed on the host and sent to `device` once."""
    with torch.inference_mode(False), torch.device("cpu"):
        return make(*arguments).to(device)
