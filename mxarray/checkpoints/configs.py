"""Finding a checkpoint's scheme in its config files."""

from collections.abc import Callable

import torch

from mxarray.checkpoints.compressed_tensors import CompressedTensors
from mxarray.checkpoints.deepseek import Fp8
from mxarray.checkpoints.gpt_oss import GptOss
from mxarray.checkpoints.modelopt import ModelOpt
from mxarray.checkpoints.modelslim import ModelSlim
from mxarray.checkpoints.scheme import Config, Scheme, check_known, setting
from mxarray.checkpoints.sources import Source, read_json
from mxarray.core.errors import FLOAT_DTYPES

_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": GptOss,
}
_OWN_FILES: dict[str, Callable[[Config], Scheme]] = {
    "quant_model_description.json": ModelSlim,
    "hf_quant_config.json": ModelOpt,
}
NO_SCHEME = f"has no config.json with a quantization_config, and no {' or '.join(_OWN_FILES)}"


def _read(source: Source, filename: str) -> Config | None:
    file = source.find(filename)
    if file is None:
        return None
    content = read_json(file)
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object.")
    return content


def model_config(source: Source) -> Config:
    """config.json, with the settings of a multimodal model's text part as defaults."""
    config = _read(source, "config.json") or {}
    given = {key: value for key, value in config.items() if value is not None}
    return {**setting(config, "text_config", dict, {}), **given}


def model_dtype(config: Config) -> torch.dtype:
    name = config.get("dtype") or config.get("torch_dtype")
    return next((dtype for dtype in FLOAT_DTYPES if str(dtype) == f"torch.{name}"), torch.float32)


def _quantization(config: Config) -> Config:
    return setting(config, "quantization_config", dict, setting(config, "compression_config", dict, {}))


def is_quantized(source: Source) -> bool:
    """Whether its config files say so, also for a scheme that cannot be read."""
    return bool(_quantization(model_config(source))) or any(map(source.find, _OWN_FILES))


def find_scheme(source: Source, config: Config) -> Scheme | None:
    # These come first, because their writers may copy the config.json of the model that they started from.
    for filename, family in _OWN_FILES.items():
        if (own := _read(source, filename)) is not None:
            return family(own)
    if quantization := _quantization(config):
        check_known("quant_method", quantization.get("quant_method"), _METHODS)
        if quantization["quant_method"] == "fp8" and not quantization.get("expert_dtype"):
            quantization = {**quantization, "expert_dtype": config.get("expert_dtype")}
        return _METHODS[quantization["quant_method"]](quantization)
    if "experts_per_token" in config and "model_type" not in config:  # gpt-oss's own config names no scheme
        return GptOss({}, ".")
    return None
