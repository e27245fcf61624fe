"""Huawei's msModelSlim files, which vLLM-Ascend reads."""

from collections.abc import Collection, Sequence
from types import MappingProxyType
from typing import Any

import torch

from mxarray.checkpoints.scheme import nibbles
from mxarray.checkpoints.writing.writer import (
    Contents,
    Inexpressible,
    Kind,
    Layer,
    Tensors,
    Writer,
    check_whole_blocks,
)
from mxarray.core import packing
from mxarray.formats import int4, int8, mxfp4, mxfp8, per_axis, per_tensor

# By the weights, the inputs, and whether those are static. The last type of a file is its model_quant_type.
_TYPES = {
    (per_axis(int4), per_axis(int8), False): "W4A8_DYNAMIC",
    (per_axis(int8), per_axis(int8), False): "W8A8_DYNAMIC",
    (per_axis(int8), per_tensor(int8), True): "W8A8",
    (mxfp8, mxfp8, False): "W8A8_MXFP8",
    (mxfp4, mxfp8, False): "W4A8_MXFP",
    (mxfp4, mxfp4, False): "W4A4_MXFP4",
}
# How many slices of K have a sum of their own in scale_bias. Tensor parallelism splits K in the last three.
_SLICES = dict.fromkeys(
    ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "w1", "w3"], 1
) | dict.fromkeys(["o_proj", "down_proj", "w2"], 16)


def _type(kind: Kind) -> str:
    found = None if kind.inputs is None else _TYPES.get((kind.weights, kind.inputs.format, kind.is_static))
    if (
        found is None
        or kind.inputs is None
        or not (kind.symmetric and (kind.inputs.symmetric or kind.is_static))
    ):
        raise Inexpressible("has no such type of layer")
    return found


def _static(layer: Layer, bias: torch.Tensor | None, dtype: torch.dtype) -> Tensors:
    codes, scales = layer.weight.data.view(torch.int8), layer.weight.scales[:, 0]
    input_scale = layer.input_state["scale"].reshape(1)
    offset = layer.input_state.get("zero_point", torch.zeros(())).reshape(1)
    product = input_scale * scales.masked_fill(scales == 0, 1)  # a row of zeros still needs its bias
    shift = ((0 if bias is None else bias) / product - codes.float().sum(1) * offset).round()
    if not (shift.abs() < 2**31).all():
        raise Inexpressible(
            f"needs a bias that fits int32 in units of the scales, unlike that of {layer.name}"
        )
    return {
        "weight": codes,
        "quant_bias": shift.int(),
        "input_scale": input_scale,
        "input_offset": offset,
        "deq_scale": product if dtype == torch.bfloat16 else product.view(torch.int32).long(),
    }


def _int4(layer: Layer) -> Tensors:
    """Neighbouring rows share a byte."""
    q, ending = layer.weight, layer.name.rpartition(".")[2]
    slices = next((count for part, count in _SLICES.items() if part in ending), None)
    if slices is None:
        raise Inexpressible(f"has W4A8 only for layers named {', '.join(_SLICES)}, so exclude {layer.module}")
    check_whole_blocks(f"the number of input features of {layer.name}", q.shape[-1], slices)
    codes = nibbles(q.data, -1)[:, : q.shape[-1]]
    return {
        "weight": packing.pack(codes.view(torch.uint8).mT & 15, 4).mT.view(torch.int8),
        "scale_bias": 8 * (codes * q.scales).unflatten(1, (slices, -1)).sum(-1),
    }


def _tensors(layer: Layer, bias: torch.Tensor | None, dtype: torch.dtype) -> Tensors:
    q = layer.weight
    if layer.kind.is_static:
        return _static(layer, bias, dtype)
    if q.format.is_mx:
        codes = q.data.view(torch.float8_e4m3fn) if q.format == mxfp8 else q.data
        return {"weight": codes, "weight_scale": q.scales}
    parts = _int4(layer) if q.format.element == int4 else {"weight": q.data.view(torch.int8)}
    return parts | {"weight_scale": q.scales, "weight_offset": torch.zeros_like(q.scales)}


class ModelSlimWriter(Writer):
    name = "modelslim"
    stem = "quant_model_weights"
    repeats_tied_weights = True
    mx_rules = MappingProxyType({mxfp4: "floor", mxfp8: "floor"})

    def check(self, kind: Kind, shape: Sequence[int]) -> None:
        if _type(kind) == "W4A8_DYNAMIC":
            check_whole_blocks("the number of output features", shape[-2], 2)
        check_whole_blocks("the number of input features", shape[-1], kind.weights.run)

    def contents(
        self, layers: Sequence[Layer], plain: Tensors, skipped: Collection[str], dtype: torch.dtype
    ) -> Contents:
        used = {_type(layer.kind) for layer in layers}
        group_size = max(layer.kind.weights.run for layer in layers)
        if group_size and "W4A8_DYNAMIC" in used:
            raise Inexpressible(
                "has one group size for the whole file, so per-channel INT4 cannot go with MX layers. Give "
                "those layers mx.recipes.int8, or the INT4 layers mx.recipes.w4a8"
            )
        tensors = dict(plain)
        description: dict[str, Any] = dict.fromkeys(plain, "FLOAT")
        for layer in layers:
            if (bias := plain.get(f"{layer.name}.bias")) is not None:
                bias = tensors[f"{layer.name}.bias"] = bias.float().cpu()
            for suffix, part in _tensors(layer, bias, dtype).items():
                tensors[f"{layer.name}.{suffix}"] = part
                description[f"{layer.name}.{suffix}"] = _type(layer.kind)
        # msModelSlim does not rank W4A8_DYNAMIC.
        ranked = ["FLOAT", *(name for name in _TYPES.values() if name in used - {"W4A8_DYNAMIC"})]
        description |= {
            "version": "1.0.0",
            "model_quant_type": ranked[-1],
            "metadata": {},
            "group_size": group_size,
            "optional": {},
        }
        return Contents(tensors, {}, {"quant_model_description.json": description})

    def cautions(self, layers: Sequence[Layer]) -> list[str]:
        found = {(_type(layer.kind), layer.is_expert): layer.module for layer in reversed(layers)}
        limits = {("W4A8_DYNAMIC", False): "experts", ("W8A8", True): "linear layers"}
        return [
            f"vLLM-Ascend runs {case[0]} only in {where}, but {found[case]} has it. "
            "mx.recipes.int8 runs in both."
            for case, where in limits.items()
            if case in found
        ]
