"""The parts of `KVCache` that derive from transformers' classes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils

from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer
from mxarray.nn.kv_cache import KVCache
from mxarray.transforms.rules.join import concatenate
from mxarray.transforms.rules.quantize import dequantize

_PAGE = 256
"""An append copies the codes of at most so many earlier tokens."""


class History:
    """Keys or values `[batch, heads, tokens, dim]`, in pages, with no room to spare."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer, self.length = quantizer, 0
        self.pages: list[QuantizedTensor] = []

    def append(self, states: torch.Tensor) -> None:
        page = self.quantizer(states)
        if self.pages and self.pages[-1].shape[-2] < _PAGE:
            self.pages[-1] = concatenate([self.pages[-1], page], -2)
        else:
            self.pages.append(page)
        self.length += states.shape[-2]

    def packed(self) -> QuantizedTensor:
        return self.pages[0] if len(self.pages) == 1 else concatenate(self.pages, -2)

    def change(self, function: Callable[[QuantizedTensor], QuantizedTensor]) -> None:
        if self.pages:
            self.pages = [function(self.packed())]
            self.length = self.pages[0].shape[-2]


class Layer(cache_utils.CacheLayerMixin):  # type: ignore[no-untyped-call]
    """It keeps every token. A sliding window is left to the model's mask."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, quantizer: Quantizer) -> None:
        self.histories = History(quantizer), History(quantizer)

    def _decoded(self, number: int) -> torch.Tensor | None:
        return dequantize(self.histories[number].packed()) if self.is_initialized else None

    keys: Any = property(lambda self: self._decoded(0))
    values: Any = property(lambda self: self._decoded(1))
    is_initialized: Any = property(lambda self: bool(self.histories[0].pages))

    @property
    def nbytes(self) -> int:
        return sum(page.nbytes for history in self.histories for page in history.pages)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """There is nothing to allocate beforehand."""

    def append(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        for history, states in zip(self.histories, (key_states, value_states), strict=True):
            history.append(states)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.append(key_states, value_states)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.histories[0].length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def _change(self, function: Callable[[QuantizedTensor], QuantizedTensor]) -> None:
        for history in self.histories:
            history.change(function)

    def reset(self) -> None:
        self.histories = History(self.histories[0].quantizer), History(self.histories[0].quantizer)

    def crop(self, tokens: int) -> None:
        """A negative number removes so many tokens, and a positive one keeps so many."""
        if tokens:
            self._change(lambda q: q[..., :tokens, :])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._change(lambda q: q[torch.as_tensor(indices, device=q.device)])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda q: q[torch.arange(len(q) * repeats, device=q.device) // repeats])


class Cache(KVCache, cache_utils.Cache):
    def __init__(self, format: Format | Quantizer, config: Any = None) -> None:
        super().__init__(format)
        new: Any = functools.partial(Layer, self.quantizer)
        if config is None:
            cache_utils.Cache.__init__(self, layer_class_to_replicate=new)
            return
        layers = cache_utils.DynamicCache(config=config).layers
        plain = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
        others = {type(x).__name__ for x in layers if isinstance(x, plain[0]) and type(x) not in plain}
        if others or not any(type(layer) in plain for layer in layers):
            raise ValueError(
                "nn.KVCache: needs layers that hold plain keys and values, but this model has "
                f"{', '.join(sorted(others)) or 'none'}. Use the model's own cache."
            )
        cache_utils.Cache.__init__(self, layers=[new() if type(x) in plain else x for x in layers])
