"""The compressed-tensors formats, which llm-compressor writes for vLLM."""

import re
from collections.abc import Collection

import attrs
import torch

from mxarray.checkpoints.scheme import Config, Parts, Scheme, check_known, nibbles, setting, stems, tile
from mxarray.core import packing
from mxarray.core.errors import FLOAT_DTYPES, describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Block, Element, Format, PowerOfTwo, e2m1, e4m3, e8m0, int4, int8

_ELEMENTS: dict[str, Element] = {"float4": e2m1, "float8": e4m3, "int4": int4, "int8": int8}
# The elements that each format can hold, and its scale type.
_FORMATS: dict[str, tuple[list[str], PowerOfTwo | Element | torch.dtype]] = {
    "nvfp4-pack-quantized": (["float4"], e4m3),
    "mxfp4-pack-quantized": (["float4"], e8m0),
    "mxfp8-quantized": (["float8"], e8m0),
    "float-quantized": (["float8"], torch.float32),
    "int-quantized": (["int4", "int8"], torch.float32),
    "naive-quantized": (["float8", "int4", "int8"], torch.float32),
    "pack-quantized": (["int4", "int8"], torch.float32),
}


@attrs.frozen
class _Group:
    """How one of the config's groups of layers is stored."""

    format: Format
    in_words: bool
    symmetric: bool


def _block(weights: Config) -> Block:
    strategy = weights.get("strategy")
    check_known("weight strategy", strategy, ["tensor", "channel", "group", "tensor_group", "block"])
    if strategy in ("tensor", "channel"):
        return "tensor" if strategy == "tensor" else "axis"
    return tile(weights, "block_structure") if strategy == "block" else setting(weights, "group_size", int)


def _group(name: str, weights: Config) -> _Group:
    check_known("compressed-tensors format", name, _FORMATS)
    elements, scale = _FORMATS[name]
    element = f"{weights.get('type')}{weights.get('num_bits')}"
    check_known(f"{name} element", element, elements)
    format = Format(_ELEMENTS[element], _block(weights), scale)
    return _Group(format, name == "pack-quantized", setting(weights, "symmetric", bool, True))


class CompressedTensors(Scheme):
    name = "compressed-tensors"
    suffixes = ("_packed", "_scale", "_global_scale", "_zero_point", "_shape")

    def __init__(self, config: Config) -> None:
        sparsity = setting(config, "sparsity_config", dict, {})
        check_known("sparsity format", setting(sparsity, "format", str, "dense"), ["dense"])
        overall = setting(config, "format", str, "mixed-precision")
        check_known("compressed-tensors format", overall, [*_FORMATS, "dense", "mixed-precision"])
        self._targets: dict[str, _Group | None] = {}
        groups = setting(config, "config_groups", dict, {})
        for key in groups:
            group = setting(groups, key, dict)
            name = setting(group, "format", str, config.get("format"))
            weights = setting(group, "weights", dict, {})
            stored = _group(name, weights) if weights and name != "dense" else None
            self._targets.update(dict.fromkeys(map(str, setting(group, "targets", list)), stored))
        try:
            self._patterns = [
                (re.compile(target[3:]), self._targets[target])
                for target in sorted(self._targets)  # the order in which the writer tries them
                if target.startswith("re:")
            ]
        except re.error as error:
            raise ValueError(f"the config's target {error.pattern!r} is no pattern: {error}.") from error
        self._classes = {
            target: group for target, group in self._targets.items() if group and _is_class(target)
        }

    def weights(self, names: Collection[str]) -> set[str]:
        if reordered := stems(names, "_g_idx", of=".weight"):
            raise ValueError(
                f"cannot read activation-ordered groups, and {min(reordered)!r} has a weight_g_idx."
            )
        if not any(self._targets.values()):
            return set()
        return stems(names, "_packed", "_scale", of=".weight")

    def _group_of(self, layer: str) -> _Group:
        if layer in self._targets:
            found = {self._targets[layer]}
        else:
            matches = [group for pattern, group in self._patterns if pattern.match(layer)]
            found = set(matches[:1] or self._classes.values())
        if len(found) > 1:
            raise ValueError(
                f"the config has different schemes for the classes {', '.join(self._classes)}, and the "
                f"files do not give a layer's class. Add {layer!r} to the targets of its group."
            )
        if not found or (group := found.pop()) is None:
            raise ValueError(f"no config group that quantizes weights has {layer!r} among its targets.")
        return group

    def build(self, parts: Parts) -> QuantizedTensor:
        group = self._group_of(parts.name.removesuffix(".weight"))
        format, scales = group.format, parts.read("_scale")
        if format.element == e2m1:
            factor = 1 / parts.read("_global_scale", *FLOAT_DTYPES).float() if format.outer else None
            return parts.wrap(parts.read("_packed", torch.uint8), scales, format, global_scale=factor)
        zero_point = None if group.symmetric else parts.read("_zero_point")
        if format.element == e4m3:
            return parts.wrap(parts.read("", torch.float8_e4m3fn), scales, format, zero_point)
        if not group.in_words:
            return parts.wrap_integers(parts.read("", torch.int8), scales, format, zero_point)
        return _from_words(parts, scales, format, zero_point)


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _twos_complement(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The bytes of int32 words whose fields hold a code plus half its range."""
    return words.contiguous().view(torch.uint8) ^ (0x88 if bits == 4 else 0x80)


def _from_words(
    parts: Parts, scales: torch.Tensor, format: Format, zero_point: torch.Tensor | None
) -> QuantizedTensor:
    bits, words = format.element.storage_bits, parts.read("_packed", torch.int32)
    shape = parts.read("_shape", torch.int64, torch.int32).flatten().tolist()
    if len(shape) < 2 or words.shape != (*shape[:-1], -(-shape[-1] * bits // 32)):
        raise ValueError(f"weight_packed, {describe(words)}, cannot hold {bits}-bit codes of shape {shape}.")
    data = _twos_complement(words, bits)[..., : packing.packed_length(shape[-1], bits)].contiguous()
    if packing.padding(shape[-1], bits):
        data[..., -1] &= 15
    if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.ndim > 1:
        along_n = _twos_complement(zero_point.mT, bits)
        unpacked = nibbles(along_n, -1) if bits == 4 else along_n.view(torch.int8)
        zero_point = unpacked[..., : shape[-2]].mT.contiguous()
    return parts.wrap(data, scales, format, zero_point, shape=shape)
