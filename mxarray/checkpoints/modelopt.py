"""NVIDIA's Model Optimizer: NVFP4 and FP8."""

from collections.abc import Collection

import torch

from mxarray.checkpoints.scheme import Config, Parts, Scheme, check_known, setting, stems
from mxarray.core import scale_layouts
from mxarray.core.geometry import Geometry
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import e4m3, nvfp4, per_axis, per_tensor

_FORMATS = {
    "NVFP4": nvfp4,
    "W4A16_NVFP4": nvfp4,
    "FP8": per_tensor(e4m3),
    "FP8_PER_CHANNEL_PER_TOKEN": per_axis(e4m3),
}


class ModelOpt(Scheme):
    name = "ModelOpt"
    suffixes = ("_scale", "_scale_2")

    def __init__(self, config: Config) -> None:
        config = setting(config, "quantization", dict, dict(config))
        check_known("ModelOpt quant_algo", config.get("quant_algo"), _FORMATS)
        self._format = _FORMATS[config["quant_algo"]]
        if self._format.outer:
            self._format = self._format.replace(block=setting(config, "group_size", int, 16))

    def weights(self, names: Collection[str]) -> set[str]:
        return stems(names, *self.suffixes, of=".weight")

    def build(self, parts: Parts) -> QuantizedTensor:
        format, scales = self._format, parts.read("_scale")
        if not format.outer:
            return parts.wrap(parts.read("", torch.float8_e4m3fn), scales, format)
        data, layout = parts.read("", torch.uint8), "plain"
        if scales.ndim == 1 and scales.dtype == torch.uint8 and data.ndim == 2:
            geometry = Geometry((data.shape[0], 2 * data.shape[1]), format, -1, None)
            shape, layout = torch.Size(scale_layouts.shape(geometry, "swizzled")), "swizzled"
            if len(scales) != shape.numel():
                raise ValueError(f"swizzled scales must have {shape.numel()} bytes, got {len(scales)}.")
            scales = scales.view(shape)
        return parts.wrap(data, scales, format, scale_layout=layout, global_scale=parts.read("_scale_2"))
