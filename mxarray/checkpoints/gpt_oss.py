"""gpt-oss: MXFP4 experts, under Hugging Face's names or the original ones."""

from collections.abc import Collection

import torch

from mxarray.checkpoints.scheme import Config, Parts, Scheme, stems, unknown_keys
from mxarray.core.errors import describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import mxfp4


class GptOss(Scheme):
    name = "gpt-oss"

    def __init__(self, config: Config, separator: str = "_") -> None:
        self.unapplied = unknown_keys(config, "quant_method modules_to_not_convert dequantize")
        self.suffixes = (f"{separator}blocks", f"{separator}scales")

    def weights(self, names: Collection[str]) -> set[str]:
        return stems(names, *self.suffixes)

    def build(self, parts: Parts) -> QuantizedTensor:
        blocks, scales = (parts.read(suffix, torch.uint8) for suffix in self.suffixes)
        if blocks.ndim < 3 or blocks.shape[-1] != 16:
            raise ValueError(f"blocks must have the shape [..., N, K/32, 16], got {describe(blocks)}.")
        return parts.wrap(blocks.flatten(-2), scales, mxfp4)

    def inputs(self, parts: Parts) -> None:
        return None
