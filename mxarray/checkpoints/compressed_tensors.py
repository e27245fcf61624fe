"""The compressed-tensors formats, which llm-compressor writes for vLLM."""

import re
from collections.abc import Collection

import attrs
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
    stems,
    succeeded,
    tile,
    unknown_keys,
)
from mxarray.core import packing
from mxarray.core.errors import FLOAT_DTYPES, describe
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Block, Element, Format, Integer, PowerOfTwo, Quantizer, e2m1, e2m3, e4m3, e8m0

_INTEGERS = {f"int{bits}": Integer(bits) for bits in range(2, 9)}
_ELEMENTS: dict[str, Element] = {"float4": e2m1, "float6": e2m3, "float8": e4m3, **_INTEGERS}
_Scale = PowerOfTwo | Element | torch.dtype
# The elements that each format can hold, and its scale type.
_FORMATS: dict[str, tuple[list[str], _Scale]] = {
    "nvfp4-pack-quantized": (["float4"], e4m3),
    "mxfp4-pack-quantized": (["float4"], e8m0),
    "mxfp6-pack-quantized": (["float6"], e8m0),
    "mxfp8-quantized": (["float8"], e8m0),
    "float-quantized": (["float8"], torch.float32),
    "int-quantized": ([*_INTEGERS], torch.float32),
    "naive-quantized": (["float8", *_INTEGERS], torch.float32),
    "pack-quantized": ([*_INTEGERS], torch.float32),
}
_INPUT_SCALES: dict[str | None, _Scale] = {
    None: torch.float32,
    "torch.uint8": e8m0,
    "torch.float8_e4m3fn": e4m3,
    **{str(dtype): dtype for dtype in FLOAT_DTYPES},
}
_KEYS = """quant_method version format config_groups ignore quantization_status global_compression_ratio
    kv_cache_scheme sparsity_config transform_config run_compressed dequantize"""
_GROUP_KEYS = "targets format weights input_activations output_activations"
_ARGUMENT_KEYS = """num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype
    zp_dtype observer observer_kwargs"""
_OUTPUT_TENSORS = (".output_scale", ".output_zero_point", ".output_global_scale")


@attrs.frozen
class _Group:
    """How one of the config's groups of layers is stored."""

    format: Format
    in_words: bool
    symmetric: bool
    inputs: Quantizer | ValueError | None
    are_inputs_static: bool


def _block(arguments: Config, by_row: str) -> Block:
    strategy = arguments.get("strategy")
    known = ["tensor", by_row, "group", "tensor_group", *["block"] * (by_row == "channel")]
    check_known(f"{'weight' if by_row == 'channel' else 'input'} strategy", strategy, known)
    if strategy in ("tensor", by_row):
        return "tensor" if strategy == "tensor" else "axis"
    return (
        tile(arguments, "block_structure") if strategy == "block" else setting(arguments, "group_size", int)
    )


def _element(what: str, arguments: Config, known: Collection[str]) -> Element:
    name = f"{arguments.get('type')}{arguments.get('num_bits')}"
    check_known(f"{what} element", name, known)
    return _ELEMENTS[name]


def _input_quantizer(inputs: Config) -> Quantizer:
    element, block = _element("input", inputs, _ELEMENTS), _block(inputs, "token")
    check_known("input scale_dtype", inputs.get("scale_dtype"), _INPUT_SCALES)
    has_outer, scale = inputs["strategy"] == "tensor_group", _INPUT_SCALES[inputs.get("scale_dtype")]
    if element == e2m1 and scale == torch.float32:  # older releases name no scale_dtype
        scale = e4m3 if has_outer else e8m0
    format = Format(element, block, scale, "tensor" if has_outer else None)
    if not inputs.get("dynamic") and block != "tensor":
        raise ValueError(f"cannot apply static input_activations by {inputs['strategy']}, only by tensor.")
    # compressed-tensors rounds amax to the element before it takes the exponent. FP8 kernels never clip.
    rule = ("round_up" if element == e4m3 else "even") if format.is_mx else None
    return Quantizer(format, rule, symmetric=setting(inputs, "symmetric", bool, True))


def _group(name: str, weights: Config, inputs: Config) -> _Group:
    check_known("compressed-tensors format", name, _FORMATS)
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise ValueError(f"cannot read the actorder {weights['actorder']!r}, which reorders the groups.")
    if weights.get("dynamic"):
        raise ValueError("cannot read weights whose scales are dynamic.")
    elements, scale = _FORMATS[name]
    return _Group(
        Format(_element(name, weights, elements), _block(weights, "channel"), scale),
        name == "pack-quantized",
        setting(weights, "symmetric", bool, True),
        attempt(_input_quantizer, inputs) if inputs else None,
        inputs.get("dynamic") is not True,
    )


def _transforms(config: Config) -> list[Unapplied]:
    """Those that are folded into the weights on both sides cancel, and need nothing from a reader."""
    transforms = setting(config, "transform_config", dict, {})
    groups = setting(transforms, "config_groups", dict, {})
    uses = [use for key in groups for use in setting(setting(groups, key, dict), "apply", list, [])]
    is_folded = all(
        isinstance(use, dict) and use.get("location") in ("weight_input", "weight_output") for use in uses
    )
    if is_folded and not unknown_keys(transforms, "config_groups"):
        return []
    return [Unapplied("transform_config", "rotates activations as the model runs, to match rotated weights")]


class CompressedTensors(Scheme):
    name = "compressed-tensors"
    suffixes = ("_packed", "_scale", "_global_scale", "_zero_point", "_shape")
    companions = ("input_scale", "input_zero_point", "input_global_scale")

    def __init__(self, config: Config) -> None:
        sparsity = setting(config, "sparsity_config", dict, {})
        check_known("sparsity_config format", setting(sparsity, "format", str, "dense"), ["dense"])
        overall = setting(config, "format", str, "mixed-precision")
        check_known("compressed-tensors format", overall, [*_FORMATS, "dense", "mixed-precision"])
        self.unapplied = unknown_keys(config, _KEYS) + _transforms(config)
        self.unapplied += quantized_cache(config, "kv_cache_scheme")
        self._targets: dict[str, _Group | ValueError | None] = {}
        groups = setting(config, "config_groups", dict, {})
        for key in groups:
            self._add(key, setting(groups, key, dict), config.get("format"))
        check_any_succeeded(self._targets.values())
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

    def _add(self, key: str, group: Config, overall: str | None) -> None:
        name = setting(group, "format", str, overall)
        weights, inputs = (setting(group, role, dict, {}) for role in ("weights", "input_activations"))
        stored = attempt(_group, name, weights, inputs) if weights and name != "dense" else None
        self._targets.update(dict.fromkeys(map(str, setting(group, "targets", list)), stored))
        if isinstance(stored, ValueError):
            return
        self.unapplied += unknown_keys(group, _GROUP_KEYS) + unknown_keys(weights, _ARGUMENT_KEYS)
        self.unapplied += [
            each._replace(changes_weights=False) for each in unknown_keys(inputs, _ARGUMENT_KEYS)
        ]
        if group.get("output_activations"):
            effect = "quantizes the outputs of layers"
            self.unapplied.append(Unapplied("output_activations", effect, False, _OUTPUT_TENSORS))
        if stored is None and (weights or inputs):
            self.unapplied.append(Unapplied(key, "quantizes layers whose weights are not packed", False))

    def weights(self, names: Collection[str]) -> set[str]:
        if not any(self._targets.values()):
            return set()
        return stems(names, "_packed", "_scale", of=".weight")

    def _group_of(self, weight: str) -> _Group:
        layer = weight.removesuffix(".weight")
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
        return succeeded(group)

    def build(self, parts: Parts) -> QuantizedTensor:
        group = self._group_of(parts.name)
        if parts.has("_g_idx"):
            raise ValueError("cannot read activation-ordered groups, and it has a weight_g_idx.")
        format, scales = group.format, parts.read("_scale")
        if format.element in (e2m1, e2m3):
            factor = 1 / parts.read("_global_scale", *FLOAT_DTYPES).float() if format.outer else None
            return parts.wrap(parts.read("_packed", torch.uint8), scales, format, global_scale=factor)
        zero_point = None if group.symmetric else parts.read("_zero_point")
        if format.element == e4m3:
            return parts.wrap(parts.read("", torch.float8_e4m3fn), scales, format, zero_point)
        if not group.in_words:
            return parts.wrap_integers(parts.read("", torch.int8), scales, format, zero_point)
        return _from_words(parts, scales, format, zero_point)

    def inputs(self, parts: Parts) -> Inputs | None:
        group = self._group_of(parts.name)
        if group.inputs is None:
            return None
        quantizer = succeeded(group.inputs)
        if quantizer.format.outer and parts.sibling("input_global_scale").has(""):
            return Inputs(quantizer, {"scale": 1 / parts.static("input_global_scale")})
        if not group.are_inputs_static:
            return Inputs(quantizer)
        static = {"scale": parts.static("input_global_scale" if quantizer.format.outer else "input_scale")}
        if not quantizer.symmetric:
            static["zero_point"] = parts.sibling("input_zero_point").read("").float().squeeze()
        return Inputs(quantizer, static)


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _twos_complement(words: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    """`length` packed codes a row, from int32 words that are one stream of codes plus half their range."""
    signs, used = (
        packing.pack(torch.full((length,), code, dtype=torch.uint8, device=words.device), bits)
        for code in (1 << bits - 1, (1 << bits) - 1)
    )
    stream = words.contiguous().view(torch.uint8)[..., : len(signs)]
    stream = packing.extended(stream, -1, len(signs) - stream.shape[-1])
    return stream.bitwise_xor_(signs).bitwise_and_(used).contiguous()


def _from_words(
    parts: Parts, scales: torch.Tensor, format: Format, zero_point: torch.Tensor | None
) -> QuantizedTensor:
    bits, words = format.element.bits, parts.read("_packed", torch.int32)
    stored = parts.read("_shape", torch.int64, torch.int32).flatten()
    # A header does not say how much of a row's last word is padding.
    shape = [*words.shape[:-1], words.shape[-1] * 32 // bits] if parts.is_outline else stored.tolist()
    if parts.is_outline and format.along and scales.ndim:
        shape[-1] = min(shape[-1], scales.shape[-1] * format.along)
    if len(shape) < 2 or words.shape != (*shape[:-1], -(-shape[-1] * bits // 32)):
        raise ValueError(f"weight_packed, {describe(words)}, cannot hold {bits}-bit codes of shape {shape}.")
    if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.ndim > 1:
        codes = packing.unpack(_twos_complement(zero_point.mT, bits, shape[-2]), bits, shape[-2])
        zero_point = (codes.view(torch.int8) << 8 - bits >> 8 - bits).mT.contiguous()
    return parts.wrap(_twos_complement(words, bits, shape[-1]), scales, format, zero_point, shape=shape)
