"""Calibration data as calls of a model, without padding."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from mxarray.core.errors import describe
from mxarray.core.torch_internals import tree_map

_MASKS = ("attention_mask", "decoder_attention_mask")


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: torch.nn.Module) -> Any:
        device = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
        args, kwargs = tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, tuple(self))
        parameters = inspect.signature(model.forward).parameters
        is_open = hasattr(model, "config") and any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        return model(
            *args, **{"use_cache": False} | kwargs if "use_cache" in parameters or is_open else kwargs
        )


def _unpadded(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each padded sequence by itself, so that no layer sees padding, however it arranges its tokens."""
    masks = {
        name: m.bool() for name in _MASKS if isinstance(m := batch.get(name), torch.Tensor) and m.ndim == 2
    }
    if all(mask.all() for mask in masks.values()):
        yield batch
        return
    count, has_decoder = len(next(iter(masks.values()))), any(name.startswith("decoder_") for name in batch)

    def row(name: str, value: Any, number: int) -> Any:
        if not isinstance(value, torch.Tensor) or value.shape[:1] != (count,):
            return value
        mask = masks.get(_MASKS[name.startswith("decoder_") or (name == "labels" and has_decoder)])
        is_by_token = mask is not None and value.shape[:2] == mask.shape
        return (value[number][mask[number]] if mask is not None and is_by_token else value[number])[None]

    for number in range(count):
        if all(mask[number].any() for mask in masks.values()):
            yield {name: row(name, value, number) for name, value in batch.items()}


def _is_tokens(x: torch.Tensor) -> bool:
    return not x.is_floating_point()


def as_batches(operation: str, batches: Any) -> list[Batch]:
    """An iterator is read once. Of a tuple, as a TensorDataset gives, the first item is the input."""
    if isinstance(batches, torch.Tensor):
        batches = batches.split(1) if _is_tokens(batches) and batches.ndim == 2 else [batches]
    elif isinstance(batches, Mapping):
        batches = [batches]
    result = []
    for batch in batches if hasattr(batches, "__iter__") and not isinstance(batches, str) else [batches]:
        batch = batch[0] if isinstance(batch, (tuple, list)) and batch else batch
        if isinstance(batch, Mapping) and any(isinstance(value, torch.Tensor) for value in batch.values()):
            is_single = getattr(batch.get("input_ids"), "ndim", 2) == 1
            batch = {
                name: x[None] if is_single and isinstance(x, torch.Tensor) else x for name, x in batch.items()
            }
            result += [Batch((), each) for each in _unpadded(batch)]
        elif isinstance(batch, torch.Tensor):
            result += [Batch((batch[None] if _is_tokens(batch) and batch.ndim == 1 else batch,), {})] * bool(
                batch.numel()
            )
        else:
            raise TypeError(
                f"{operation}: each batch must be a tensor, or a dict of tensors, got {describe(batch)}. "
                "Tokenize text with return_tensors='pt'."
            )
    if not result:
        raise ValueError(f"{operation}: needs at least one batch with tokens, got none.")
    return result
