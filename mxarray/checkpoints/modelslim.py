"""Huawei's msModelSlim, whose description gives every tensor a type."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from mxarray.checkpoints.scheme import (
    Config,
    Inputs,
    Parts,
    Scheme,
    Unapplied,
    attempt,
    check_any_succeeded,
    check_known,
    nibbles,
    quantized_cache,
    setting,
    succeeded,
    unknown_keys,
)
from mxarray.core.errors import describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer, e2m1, e4m3, int4, int8, mxfp4, mxfp8, per_axis, per_tensor


class _Type(NamedTuple):
    weights: Format
    inputs: Format | None
    has_offsets: bool = False


_TYPES = {
    "W8A8": _Type(per_axis(int8), per_tensor(int8)),
    "W8A8_DYNAMIC": _Type(per_axis(int8), per_axis(int8)),
    "W8A8_MIX": _Type(per_axis(int8), per_axis(int8)),  # its static scales are for a server that only decodes
    "W8A16": _Type(per_axis(int8), None, has_offsets=True),
    "W4A8_DYNAMIC": _Type(per_axis(int4), per_axis(int8)),
    "W4A4_DYNAMIC": _Type(per_axis(int4), per_axis(int4), has_offsets=True),
    "WFP8AFP8_DYNAMIC": _Type(per_axis(e4m3), per_axis(e4m3)),
    "W8A8_MXFP8": _Type(mxfp8, mxfp8),
    "W4A4_MXFP4": _Type(mxfp4, mxfp4),
    "W4A8_MXFP": _Type(mxfp4, mxfp8),
}
_CACHE_KEYS = ("kv_cache_type", "kv_quant_type")
# What is under optional describes rotations that are already in the weights.
_KEYS = f"version model_quant_type group_size metadata optional fa_quant_type {' '.join(_CACHE_KEYS)}"
_ATTENTION_TENSORS = tuple(f".fa_{x}.{part}" for x in "qkv" for part in ("scale", "offset"))


def _type(name: object) -> _Type:
    check_known("msModelSlim type", name, _TYPES)
    return _TYPES[str(name)]


def _unapplied(description: Config) -> list[Unapplied]:
    settings = {key: value for key, value in description.items() if "." not in key and value != "FLOAT"}
    metadata = setting(description, "metadata", dict, {})
    found = unknown_keys(settings, _KEYS) + unknown_keys(metadata, "quarot")
    if metadata.get("quarot"):
        found.append(Unapplied("quarot", "rotates the inputs of layers as the model runs"))
    if description.get("fa_quant_type") or any(key.endswith(".quant_type") for key in description):
        found.append(Unapplied("fa_quant_type", "quantizes attention", False, _ATTENTION_TENSORS))
    return found + quantized_cache(description, *_CACHE_KEYS)


class ModelSlim(Scheme):
    name = "msModelSlim"
    suffixes = ("_scale", "_offset")
    companions = ("input_scale", "input_offset", "deq_scale", "quant_bias", "scale_bias")

    def __init__(self, description: Config) -> None:
        self._group_size = setting(description, "group_size", int, 0)
        self.unapplied = _unapplied(description)
        self._types = {
            name: attempt(_type, kind)
            for name, kind in description.items()
            if name.endswith(".weight") and kind != "FLOAT"
        }
        check_any_succeeded(self._types.values())

    def weights(self, names: Collection[str]) -> set[str]:
        return {name for name in self._types if name in names or f"{name}_scale" in names}

    def build(self, parts: Parts) -> QuantizedTensor:
        kind = succeeded(self._types[parts.name])
        format = kind.weights
        if parts.has("_scale_second"):
            raise ValueError("cannot read its weight_scale_second.")
        if format.element in (e2m1, e4m3):
            data = parts.read("", torch.uint8 if format.element == e2m1 else torch.float8_e4m3fn)
            return parts.wrap(data, parts.read("_scale"), format, _zero_point(parts, kind))
        codes = parts.read("", torch.int8)
        if codes.ndim < 2:
            raise ValueError(f"needs a matrix, got {describe(codes)}.")
        if kind == _TYPES["W4A8_DYNAMIC"]:
            codes = nibbles(codes, -2)
        is_implied = kind == _TYPES["W8A8"] and not parts.has("_scale")
        scales = _products(parts) / _input_scale(parts) if is_implied else parts.read("_scale")
        # The description has one group size, also when only some layers have groups.
        if self._group_size and scales.ndim == codes.ndim and scales.shape[-1] > 1:
            format = format.replace(block=self._group_size)
        return parts.wrap_integers(codes, scales, format, _zero_point(parts, kind))

    def inputs(self, parts: Parts) -> Inputs | None:
        format = succeeded(self._types[parts.name]).inputs
        if format is None:
            return None
        if format.block != "tensor":
            return Inputs(Quantizer(format))
        scale, offset = _input_scale(parts), parts.sibling("input_offset").read("").float().squeeze()
        if not parts.is_outline:
            _check_whole("input_offset", offset)
            _check_no_hidden_bias(parts, offset)
        return Inputs(Quantizer(format, symmetric=False), {"scale": scale, "zero_point": offset})


def _check_whole(name: str, offsets: torch.Tensor) -> None:
    if (bad := offsets != offsets.round()).any():
        raise ValueError(f"{name} must hold whole numbers, got {offsets[bad].flatten()[0].item()}.")


def _zero_point(parts: Parts, kind: _Type) -> torch.Tensor | None:
    if parts.is_outline or not parts.has("_offset") or not (offsets := parts.read("_offset")).any():
        return None
    if not kind.has_offsets:
        raise ValueError("its type is symmetric, but its weight_offset is not all zero.")
    _check_whole("weight_offset", offsets)
    return offsets.int()


def _input_scale(parts: Parts) -> torch.Tensor:
    if (scale := parts.static("input_scale")).ndim:
        raise ValueError(f"input_scale must be one number, got {describe(scale)}.")
    return scale


def _products(parts: Parts) -> torch.Tensor:
    """The weight's scales times the input's. In an int64, the low half holds the bits of a float32."""
    products = parts.sibling("deq_scale").read("", torch.float32, torch.int64)
    return products.to(torch.int32).view(torch.float32) if products.dtype == torch.int64 else products


def _check_no_hidden_bias(parts: Parts, offset: torch.Tensor) -> None:
    """quant_bias holds the bias and the offset's correction. A model applies those two by themselves."""
    if parts.sibling("bias").has(""):
        return
    correction = parts.read("", torch.int8).sum(-1, dtype=torch.int32) * offset.double()
    rest = parts.sibling("quant_bias").read("").flatten() + correction
    if (rest.abs() > 1 + correction.abs() * 2**-22).any():  # the writer computes it in float32
        raise ValueError("its quant_bias holds a bias, but the checkpoint has no bias tensor for the layer.")
