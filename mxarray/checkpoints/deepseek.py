"""DeepSeek's FP8 in tiles, which other models use too under `quant_method: fp8`."""

from collections.abc import Collection

import torch

from mxarray.checkpoints.scheme import Config, Parts, Scheme, check_known, setting, stems, tile
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import e4m3, e8m0, mxfp4, per_block


class BlockFp8(Scheme):
    name = "block FP8"
    suffixes = ("_scale_inv",)  # a multiplier, despite its name

    def __init__(self, config: Config) -> None:
        check_known("FP8 fmt", setting(config, "fmt", str, "e4m3"), ["e4m3"])
        check_known("FP8 scale_fmt", setting(config, "scale_fmt", str, "float"), ["float", "ue8m0"])
        check_known("FP8 expert_dtype", setting(config, "expert_dtype", str, "fp8"), ["fp8", "fp4"])
        if config.get("weight_block_size") is None:
            raise ValueError("cannot read the quant_method 'fp8' without a weight_block_size in the config.")
        self._format = per_block(e4m3, tile(config, "weight_block_size"))
        self._expert_dtypes = [torch.int8] if config.get("expert_dtype") == "fp4" else []

    def weights(self, names: Collection[str]) -> set[str]:
        # DeepSeek's inference code calls the same tensor LAYER.scale.
        short = {f"{layer}.weight" for layer in stems(names, ".scale") if f"{layer}.weight" in names}
        return stems(names, *self.suffixes) | short

    def absorbed(self, weight: str) -> list[str]:
        return [*super().absorbed(weight), weight.removesuffix("weight") + "scale"]

    def build(self, parts: Parts) -> QuantizedTensor:
        data = parts.read("", torch.float8_e4m3fn, *self._expert_dtypes)
        scales = parts.read("_scale_inv") if parts.has("_scale_inv") else parts.sibling("scale").read("")
        if data.dtype == torch.int8:
            return parts.wrap(data.view(torch.uint8), scales, mxfp4)
        are_exponents = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
        return parts.wrap(data, scales, self._format.replace(scale=e8m0) if are_exponents else self._format)
