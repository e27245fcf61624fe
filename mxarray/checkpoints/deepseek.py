"""`quant_method: fp8`: DeepSeek's tiles, which other models use too, or one scale per tensor."""

from collections.abc import Collection

import torch

from mxarray.checkpoints.scheme import (
    Config,
    Inputs,
    Parts,
    Scheme,
    check_known,
    quantized_cache,
    setting,
    sibling,
    stems,
    tile,
    unknown_keys,
)
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer, e4m3, e8m0, mxfp4, per_axis, per_block, per_tensor

_KEYS = """quant_method fmt scale_fmt expert_dtype weight_block_size activation_scheme kv_cache_scheme
    modules_to_not_convert modules_to_convert ignored_layers dequantize"""


class Fp8(Scheme):
    suffixes = ("_scale_inv", "_scale")  # both are multipliers
    companions = ("input_scale", "activation_scale")

    def __init__(self, config: Config) -> None:
        scale_fmt = setting(config, "scale_fmt", str, "float")
        activations = setting(config, "activation_scheme", str, "dynamic")
        check_known("FP8 fmt", setting(config, "fmt", str, "e4m3"), ["e4m3"])
        check_known("FP8 scale_fmt", scale_fmt, ["float", "ue8m0"])
        check_known("FP8 expert_dtype", setting(config, "expert_dtype", str, "fp8"), ["fp8", "fp4"])
        check_known("FP8 activation_scheme", activations, ["dynamic", "static"])
        self.unapplied = unknown_keys(config, _KEYS) + quantized_cache(config, "kv_cache_scheme")
        self._expert_dtypes = [torch.int8] if config.get("expert_dtype") == "fp4" else []
        self._is_static = activations == "static"
        if config.get("weight_block_size") is None:
            self.name, self._format, self._dynamic = "FP8", per_tensor(e4m3), Quantizer(per_axis(e4m3))
            return
        size = tile(config, "weight_block_size")
        self.name, self._format = "block FP8", per_block(e4m3, size)
        powers, floats = Quantizer(Format(e4m3, size[1]), "round_up"), Quantizer(per_block(e4m3, size[1]))
        self._dynamic = powers if scale_fmt == "ue8m0" else floats

    def weights(self, names: Collection[str]) -> set[str]:
        # DeepSeek's inference code calls the scales LAYER.scale.
        short = {f"{layer}.weight" for layer in stems(names, ".scale") if f"{layer}.weight" in names}
        return stems(names, "_scale_inv") | stems(names, "_scale", of=".weight") | short

    def absorbed(self, weight: str) -> list[str]:
        return list({*super().absorbed(weight), sibling(weight, "scale")})

    def build(self, parts: Parts) -> QuantizedTensor:
        data = parts.read("", torch.float8_e4m3fn, *self._expert_dtypes)
        suffix = next(filter(parts.has, self.suffixes), None)
        scales = parts.sibling("scale").read("") if suffix is None else parts.read(suffix)
        if data.dtype == torch.int8:
            return parts.wrap(data.view(torch.uint8), scales, mxfp4)
        if self._format.block == "tensor" and scales.numel() > data.shape[:-2].numel():
            raise ValueError(
                "without a weight_block_size in the config, a matrix has one scale, but the scales have the "
                f"shape {tuple(scales.shape)}."
            )
        are_exponents = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
        return parts.wrap(data, scales, self._format.replace(scale=e8m0) if are_exponents else self._format)

    def inputs(self, parts: Parts) -> Inputs:
        if self._is_static:
            return Inputs(Quantizer(per_tensor(e4m3)), {"scale": parts.static(*self.companions)})
        return Inputs(self._dynamic)
