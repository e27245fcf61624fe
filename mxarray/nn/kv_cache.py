"""A cache of packed keys and values for transformers. That library is imported when one is made."""

import importlib
from typing import Any

from mxarray.core.errors import describe
from mxarray.formats import Format, Quantizer


def _per_token(format: Format | Quantizer) -> Quantizer:
    """No scale may cover two tokens, or a new token would change old ones."""
    if not isinstance(format, (Format, Quantizer)):
        raise TypeError(
            f"nn.KVCache: needs a format such as mx.mxfp8, or a Quantizer, got {describe(format)}."
        )
    quantizer = format if isinstance(format, Quantizer) else Quantizer(format)
    own = quantizer.format
    own = own.replace(**{name: "axis" for name in ("block", "outer") if getattr(own, name) == "tensor"})
    if own.covers_matrix or quantizer.needs_key or quantizer.prescale != 1:
        raise ValueError(
            "nn.KVCache: needs blocks that lie within one token, without stochastic rounding or prescale, "
            f"got {format}. Use a format such as mx.mxfp8, mx.nvfp4 or mx.per_axis(mx.int8)."
        )
    return quantizer.replace(format=own)


class KVCache:
    """Pass it to a transformers model, or to `generate`, as `cache`, which was called `past_key_values`.

    Each token's key and value are quantized once, in blocks along the head dimension, and attention always
    sees the quantized values. A scale that `format` has for a whole tensor covers one token of one head here.
    A model that also has recurrent layers needs its `config`.
    """

    layers: list[Any]

    def __new__(cls, *_: object, **__: object) -> "KVCache":
        return super().__new__(
            importlib.import_module("mxarray.nn.kv_layers").Cache if cls is KVCache else cls
        )

    def __init__(self, format: Format | Quantizer, config: Any = None) -> None:
        self.quantizer = _per_token(format)

    @property
    def nbytes(self) -> int:
        """The bytes of all codes and scales."""
        return sum(getattr(layer, "nbytes", 0) for layer in self.layers)
