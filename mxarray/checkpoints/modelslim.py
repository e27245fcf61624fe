"""Huawei's msModelSlim, whose description gives every tensor a type."""

from collections.abc import Collection

import torch

from mxarray.checkpoints.scheme import Config, Parts, Scheme, check_known, nibbles, setting, stems
from mxarray.core.errors import FLOAT_DTYPES, describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import int4, int8, mxfp4, mxfp8, per_axis, per_block

_TYPES = ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC", "W8A8_MXFP8", "W4A4_MXFP4", "W4A8_MXFP")


class ModelSlim(Scheme):
    name = "msModelSlim"
    suffixes = ("_scale", "_offset")

    def __init__(self, description: Config) -> None:
        self._group_size = setting(description, "group_size", int, 0)
        self._types = {
            name: kind for name, kind in description.items() if name.endswith(".weight") and kind != "FLOAT"
        }
        for kind in self._types.values():
            check_known("msModelSlim type", kind, _TYPES)

    def weights(self, names: Collection[str]) -> set[str]:
        if two_level := stems(names, "_scale_second", of=".weight"):
            raise ValueError(f"cannot read the weight_scale_second of {min(two_level)!r}.")
        return {name for name in self._types if name in names or f"{name}_scale" in names}

    def build(self, parts: Parts) -> QuantizedTensor:
        kind = self._types[parts.name]
        if kind == "W8A8_MXFP8":
            return parts.wrap(parts.read("", torch.float8_e4m3fn), parts.read("_scale"), mxfp8)
        if kind in ("W4A4_MXFP4", "W4A8_MXFP"):
            return parts.wrap(parts.read("", torch.uint8), parts.read("_scale"), mxfp4)
        if parts.has("_offset") and parts.read("_offset").any():
            raise ValueError(f"{kind} is symmetric, but its weight_offset is not all zero.")
        codes, element = parts.read("", torch.int8), int8
        if codes.ndim < 2:
            raise ValueError(f"{kind} needs a matrix, got {describe(codes)}.")
        if kind == "W4A8_DYNAMIC":
            codes, element = nibbles(codes, -2), int4
        scales = _static_scales(parts) if kind == "W8A8" and not parts.has("_scale") else parts.read("_scale")
        # The description has one group size, also when only some layers have groups.
        grouped = self._group_size and scales.ndim == codes.ndim and scales.shape[-1] > 1
        return parts.wrap_integers(
            codes, scales, per_block(element, self._group_size) if grouped else per_axis(element)
        )


def _static_scales(parts: Parts) -> torch.Tensor:
    """The weight's scales, from their product with the input's."""
    product = parts.sibling("deq_scale").read("", torch.float32, torch.int64)
    if product.dtype == torch.int64:  # its low half holds the bits of a float32
        product = product.to(torch.int32).view(torch.float32)
    input_scale = parts.sibling("input_scale").read("", *FLOAT_DTYPES)
    if input_scale.numel() != 1 or not input_scale > 0:
        raise ValueError(f"input_scale must be one positive number, got {input_scale}.")
    return product / input_scale.float().squeeze()
