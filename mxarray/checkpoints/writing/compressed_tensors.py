"""The compressed-tensors formats, which vLLM and transformers read."""

import re
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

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
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Element, Format, e4m3, int4, int8, mxfp4, mxfp8, nvfp4

# The name of each block format, and the formats of the inputs that go with it.
_BLOCK_FORMATS = {
    nvfp4: ("nvfp4-pack-quantized", [nvfp4]),
    mxfp4: ("mxfp4-pack-quantized", [mxfp4, mxfp8]),
    mxfp8: ("mxfp8-quantized", [mxfp8]),
}
# For floating-point scales, the elements of the inputs that go with each element of a weight.
_SCALED_ELEMENTS: dict[Element, list[Element]] = {e4m3: [e4m3], int8: [int8], int4: [int8, e4m3]}
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.\w+")


def _is_scaled(format: Format) -> bool:
    return isinstance(format.scale, torch.dtype) and format.outer is None


def _format_name(kind: Kind) -> str:
    if kind.weights in _BLOCK_FORMATS:
        return _BLOCK_FORMATS[kind.weights][0]
    if kind.weights.element == e4m3:
        return "naive-quantized" if kind.inputs is None else "float-quantized"
    return "int-quantized" if kind.weights.element == int8 and kind.inputs is not None else "pack-quantized"


def _arguments(format: Format, symmetric: bool, dynamic: bool | str, per_axis: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "num_bits": format.element.bits,
        "type": "int" if format.element in (int4, int8) else "float",
        "symmetric": symmetric,
        "dynamic": dynamic,
    }
    if isinstance(format.block, str):
        arguments["strategy"] = "tensor" if format.block == "tensor" else per_axis
    elif isinstance(format.block, tuple):
        arguments |= {"strategy": "block", "block_structure": list(format.block)}
    else:
        arguments |= {"strategy": "tensor_group" if format.outer else "group", "group_size": format.block}
    if format in _BLOCK_FORMATS:
        arguments["scale_dtype"] = str(torch.uint8 if format.is_mx else torch.float8_e4m3fn)
    return arguments if symmetric else arguments | {"zp_dtype": str(torch.int8)}


def _group(kind: Kind, targets: list[str]) -> dict[str, Any]:
    inputs = None
    if kind.inputs is not None:
        dynamic: bool | str = "local" if kind.inputs.format.outer else not kind.is_static
        inputs = _arguments(kind.inputs.format, kind.inputs.symmetric, dynamic, "token")
    return {
        "targets": targets,
        "format": _format_name(kind),
        "weights": _arguments(kind.weights, kind.symmetric, False, "channel"),
        "input_activations": inputs,
    }


def _words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """int32 words whose fields hold a code plus half its range, from one two's complement byte per code."""
    fields = (codes.view(torch.uint8) & (1 << bits) - 1) ^ 1 << bits - 1
    fields = packing.extended(fields, -1, packing.shortfall(fields.shape[-1], 32 // bits))
    return packing.pack(fields, bits).flatten().view(torch.int32).view(len(codes), -1)


def _weight_tensors(q: QuantizedTensor, name: str) -> Tensors:
    bits, is_whole = q.format.element.bits, q.format.block == "tensor"
    scales = q.scales.view(torch.float8_e4m3fn) if q.format == nvfp4 else q.scales
    tensors = {"weight_scale": scales.reshape(1) if is_whole else scales}
    if q.global_scale is not None:
        tensors["weight_global_scale"] = q.global_scale.reciprocal().reshape(1)
    if q.zero_point is not None:
        is_packed = name == "pack-quantized" and not is_whole
        zero_point = _words(q.zero_point.mT, bits).mT if is_packed else q.zero_point
        tensors["weight_zero_point"] = zero_point.reshape(1) if is_whole else zero_point
    if name == "pack-quantized":
        words = _words(packing.unpack(q.data, bits, q.shape[-1]), bits)
        return tensors | {"weight_packed": words, "weight_shape": torch.tensor(q.shape)}
    if bits == 4:
        return tensors | {"weight_packed": q.data}
    return tensors | {"weight": q.data.view(torch.int8 if q.format.element == int8 else torch.float8_e4m3fn)}


def _input_tensors(layer: Layer) -> Tensors:
    state = {name: value.reshape(1) for name, value in layer.input_state.items()}
    if not state:
        return {}
    if layer.kind.weights == nvfp4:
        return {"input_global_scale": state["scale"].reciprocal()}
    zero_point = {"input_zero_point": state["zero_point"].to(torch.int8)} if "zero_point" in state else {}
    return {"input_scale": state["scale"], **zero_point}


def _targets(owners: Mapping[str, Kind | None]) -> dict[Kind | None, list[str]]:
    """The names for each kind. Experts that are all of one kind get one pattern, whatever their names."""
    kinds: dict[str, set[Kind | None]] = {}
    for name, kind in owners.items():
        if match := _EXPERT.fullmatch(name):
            kinds.setdefault(match[1], set()).add(kind)
    targets: dict[Kind | None, dict[str, None]] = {}
    for name, kind in owners.items():
        stem = match[1] if (match := _EXPERT.fullmatch(name)) else name
        is_uniform = len(kinds[stem]) == 1 if stem in kinds else stem.endswith(".experts")
        targets.setdefault(kind, {})[rf"re:{re.escape(stem)}\.\d+\." if is_uniform else name] = None
    return {kind: list(names) for kind, names in targets.items()}


class CompressedTensorsWriter(Writer):
    name = "compressed-tensors"
    stem = "model"
    repeats_tied_weights = False
    mx_rules = MappingProxyType({mxfp4: "even", mxfp8: "round_up"})

    def check(self, kind: Kind, shape: Sequence[int]) -> None:
        weights, inputs = kind.weights, kind.input_format
        if weights in _BLOCK_FORMATS:
            fits = inputs is None or inputs in _BLOCK_FORMATS[weights][1]
        elif _is_scaled(weights) and weights.element in _SCALED_ELEMENTS:
            fits = inputs is None or (
                _is_scaled(inputs)
                and inputs.element in _SCALED_ELEMENTS[weights.element]
                and not isinstance(inputs.block, tuple)
            )
        else:
            raise Inexpressible("has no such weights")
        if not fits:
            raise Inexpressible("has no such inputs for these weights")
        if inputs == nvfp4 and not kind.is_static:
            raise Inexpressible("needs a static global scale for NVFP4 inputs")
        if isinstance(weights.block, tuple) and weights.element != e4m3:
            raise Inexpressible("has tiles only for FP8")
        for format in (weights, inputs or weights):
            check_whole_blocks("the number of input features", shape[-1], format.run)

    def contents(
        self, layers: Sequence[Layer], plain: Tensors, skipped: Collection[str], dtype: torch.dtype
    ) -> Contents:
        tensors, owners = dict(plain), dict[str, Kind | None]()
        for layer in layers:
            parts = _weight_tensors(layer.weight, _format_name(layer.kind)) | _input_tensors(layer)
            tensors |= {f"{layer.name}.{suffix}": part for suffix, part in parts.items()}
            owners |= dict.fromkeys([layer.name, layer.module], _as_stored(layer.kind))
        # vLLM matches the names in the files, and transformers those of its modules.
        matrices = [name for name, value in plain.items() if name.endswith(".weight") and value.ndim == 2]
        unquantized = [*skipped, *(name.removesuffix(".weight") for name in matrices)]
        targets = _targets(owners | dict.fromkeys(unquantized))
        groups = [
            _group(kind, names if len(targets.keys() - {None}) > 1 else ["Linear"])
            for kind, names in targets.items()
            if kind is not None
        ]
        formats = {group["format"] for group in groups}
        config = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": targets.get(None, []),
        }
        return Contents(tensors, {"quantization_config": config}, {})


def _as_stored(kind: Kind) -> Kind:
    """Without the rule for the input's scales, which the config does not have."""
    return kind._replace(inputs=kind.inputs and kind.inputs.replace(scale_rule=None))
