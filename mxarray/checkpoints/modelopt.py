"""NVIDIA's Model Optimizer: NVFP4, MX, FP8 and INT8, alone or mixed."""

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
    quantized_cache,
    setting,
    sibling,
    stems,
    succeeded,
    unknown_keys,
)
from mxarray.core import scale_layouts
from mxarray.core.errors import describe
from mxarray.core.geometry import Geometry
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import (
    Format,
    Quantizer,
    e2m1,
    e4m3,
    int8,
    mxfp4,
    mxfp8,
    nvfp4,
    per_axis,
    per_block,
    per_tensor,
)


class _Algorithm(NamedTuple):
    weights: Format
    inputs: Format | None


_ALGORITHMS = {
    "NVFP4": _Algorithm(nvfp4, nvfp4),
    "W4A16_NVFP4": _Algorithm(nvfp4, None),
    "MXFP8": _Algorithm(mxfp8, mxfp8),
    "MXFP4": _Algorithm(mxfp4, mxfp4),
    "W4A16_MXFP4": _Algorithm(mxfp4, None),
    "W4A8_MXFP4_FP8": _Algorithm(mxfp4, per_tensor(e4m3)),
    "FP8": _Algorithm(per_tensor(e4m3), per_tensor(e4m3)),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(per_axis(e4m3), per_axis(e4m3)),
    "FP8_PB_WO": _Algorithm(per_block(e4m3, (128, 128)), None),
    "W8A16": _Algorithm(per_axis(int8), None),
}
_CODES = {e2m1: torch.uint8, e4m3: torch.float8_e4m3fn, int8: torch.int8}
_CACHE_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quantized_layers")
_LAYER_KEYS = "quant_algo group_size"
# In config.json, config_groups only restates quant_algo for readers of compressed-tensors.
_KEYS = f"""{_LAYER_KEYS} quant_method producer quantized_layers exclude_modules ignore config_groups
    {" ".join(_CACHE_KEYS)} kv_cache_schema_version kv_cache_deployment_supported"""


def _algorithm(config: Config) -> _Algorithm:
    check_known("ModelOpt quant_algo", config.get("quant_algo"), _ALGORITHMS)
    weights, inputs = _ALGORITHMS[config["quant_algo"]]
    if isinstance(weights.block, str) or not (size := setting(config, "group_size", int, 0)):
        return _Algorithm(weights, inputs)
    resized = weights.replace(block=size if weights.run else (size, size))
    return _Algorithm(resized, resized if inputs == weights else inputs)


def _layer_algorithm(config: Config) -> _Algorithm:
    algorithm = _algorithm(config)
    if unknown := unknown_keys(config, _LAYER_KEYS):
        raise ValueError(f"cannot apply the {unknown[0].key} of its entry in quantized_layers.")
    return algorithm


class ModelOpt(Scheme):
    name = "ModelOpt"
    suffixes = ("weight_scale", "weight_scale_2")
    companions = ("input_scale",)

    def __init__(self, config: Config) -> None:
        self.unapplied: list[Unapplied] = []
        if "quantization" in config:  # hf_quant_config.json
            self.unapplied = unknown_keys(config, "quantization producer quant_method")
            config = setting(config, "quantization", dict)
        self.unapplied += unknown_keys(config, _KEYS) + quantized_cache(config, *_CACHE_KEYS)
        self._layers: dict[str, _Algorithm | ValueError]
        if config.get("quant_algo") == "MIXED_PRECISION":
            layers = setting(config, "quantized_layers", dict)
            self._layers = {name: attempt(_layer_algorithm, setting(layers, name, dict)) for name in layers}
            check_any_succeeded(self._layers.values())
        else:
            self._layers = {"": _algorithm(config)}

    def weights(self, names: Collection[str]) -> set[str]:
        stacks = stems(names, *(f"_{suffix}" for suffix in self.suffixes))
        return stems(names, "_scale", "_scale_2", of=".weight") | stacks

    def absorbed(self, weight: str) -> list[str]:
        return [sibling(weight, suffix) for suffix in self.suffixes]

    def _algorithm_of(self, weight: str) -> _Algorithm:
        """That of the nearest module above it, since experts are listed as one."""
        name = weight
        while name and name not in self._layers:
            name = name.rpartition(".")[0]
        if name not in self._layers:
            raise ValueError("it has scales, but the config's quantized_layers do not list its layer.")
        return succeeded(self._layers[name])

    def build(self, parts: Parts) -> QuantizedTensor:
        format = self._algorithm_of(parts.name).weights
        if parts.sibling("pre_quant_scale").has(""):
            raise ValueError("cannot apply its pre_quant_scale, which multiplies the layer's input.")
        data, scales = parts.read("", _CODES[format.element]), parts.sibling("weight_scale").read("")
        if isinstance(format.block, tuple) and scales.ndim == data.ndim + 2:  # [rows, 1, columns, 1]
            scales = scales.squeeze(-1).squeeze(-2)
        if not parts.name.endswith(".weight"):
            data, scales, format = _by_output(data, scales, format)
        if not format.outer:
            return parts.wrap(data, scales, format)
        layout = "plain"
        if scales.ndim == 1 and scales.dtype == torch.uint8 and data.ndim == 2:
            geometry = Geometry((data.shape[0], 2 * data.shape[1]), format, -1, None)
            shape, layout = torch.Size(scale_layouts.shape(geometry, "swizzled")), "swizzled"
            if len(scales) != shape.numel():
                raise ValueError(f"swizzled scales must have {shape.numel()} bytes, got {len(scales)}.")
            scales = scales.view(shape)
        factor = parts.sibling("weight_scale_2").read("")
        return parts.wrap(data, scales, format, scale_layout=layout, global_scale=factor)

    def inputs(self, parts: Parts) -> Inputs | None:
        format = self._algorithm_of(parts.name).inputs
        if format is None:
            return None
        if "tensor" in (format.block, format.outer):
            return Inputs(Quantizer(format), {"scale": parts.static("input_scale")})
        return Inputs(Quantizer(format, "round_up" if format.is_mx else None))


def _by_output(
    data: torch.Tensor, scales: torch.Tensor, format: Format
) -> tuple[torch.Tensor, torch.Tensor, Format]:
    """The experts of Llama 4 and gpt-oss are stored `[E, K, N]`, and under NVFP4 also packed along K."""
    if data.ndim != 3:
        raise ValueError(f"a stack of experts must be [E, K, N], got {describe(data)}.")
    if format.is_mx:
        raise ValueError(f"ModelOpt blocks {format} experts along their outputs, which no product can use.")
    if not isinstance(format.block, str):
        scales = scales.mT.contiguous()
    elif scales.numel() in (1, len(data)):  # ModelOpt takes a stack's first axis for its channels
        scales, format = scales.flatten().expand(len(data)).contiguous(), format.replace(block="tensor")
    return data.mT.contiguous(), scales, format
