"""compressed-tensors reads our files, by itself and through transformers."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils.match import is_match

import mxarray as mx
from tests.saving.models import converted, logits, save, stored, tiny

R, only = mx.recipes, mx.Recipe.forward_only
AFFINE4 = mx.Quantizer(mx.per_block(mx.int4, 128), symmetric=False)
# By the name of compressed-tensors' own preset.
PRESETS = {
    "NVFP4": R.nvfp4_w4a4_static,
    "NVFP4A16": R.nvfp4_w4a16_fused,
    "MXFP4": R.mxfp4_w4a4,
    "MXFP4A16": R.mxfp4_w4a16,
    "MXFP8": R.mxfp8,
    "FP8": R.fp8_static,
    "FP8_BLOCK": R.fp8_blockwise,
    "FP8_DYNAMIC": R.fp8_channel,
    "W8A8": R.int8,
    "W4A16": R.w4a16,
    "W4A16_ASYM": only(None, AFFINE4),
    "W4A8": only(mx.per_axis(mx.int8), mx.per_block(mx.int4, 128)),
}
RECIPES = PRESETS | {
    "static W8A8": R.int8_static,
    "W8A16": only(None, mx.per_axis(mx.int8)),
    "weight-only FP8": only(None, mx.per_axis(mx.e4m3)),
    "mixed": {"*attn*": R.fp8_channel, "*down_proj": R.w4a16, "*": R.nvfp4_w4a16_fused},
}


def config_of(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return QuantizationConfig.model_validate(config)


def through_transformers(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)  # FP4 and MX weights decode to bfloat16


def error(a, b):
    return ((a - b).norm() / b.norm()).item()


@pytest.mark.parametrize("name", RECIPES)
def test_transformers_runs_a_dense_model_as_we_do(name, tmp_path):
    """With its fake quantization of the inputs."""
    model = tiny()
    low = converted(model, RECIPES[name])
    theirs = through_transformers(save(low, tmp_path, max_shard_size="40KB"))
    if name in ("W8A8", "W4A8"):  # its dynamic INT8 scale is amax / 127.5
        inputs = mx.Quantizer(mx.per_axis(mx.int8), target_max=127.5)
        low = converted(model, only(inputs, RECIPES[name].forward.rhs))
    x = torch.randn(64, 128) / 2
    for layer in (each for each, _ in model.named_modules() if each.endswith("_proj")):
        found, ours, exact = (each.get_submodule(layer)(x) for each in (theirs, low, model))
        assert error(found, ours) < error(exact, ours) / 10, layer
    # Where an input rounds the other way, later layers magnify that.
    assert error(logits(theirs), logits(low)) < error(logits(model), logits(low)) / 2
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1


@pytest.mark.parametrize("name", PRESETS)
def test_experts_have_the_scheme_of_the_preset_and_decode_to_our_values(name, tmp_path):
    low = converted(tiny("Mixtral"), PRESETS[name], frozen=True)
    tensors, (scheme,) = stored(save(low, tmp_path)), config_of(tmp_path).config_groups.values()
    preset, unstored = preset_name_to_scheme(name, ["Linear"]), {"observer": None, "zp_dtype": None}
    for side in ("weights", "input_activations"):
        ours, theirs = (getattr(each, side) and getattr(each, side).model_dump() for each in (scheme, preset))
        assert (ours and ours | unstored) == (theirs and theirs | unstored)

    def decoded(layer):
        prefix = f"model.layers.0.block_sparse_moe.experts.{layer}."
        parts = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]

    experts = low.model.layers[0].mlp.experts
    for weight, names in ((experts.gate_up_proj, ["w1", "w3"]), (experts.down_proj, ["w2"])):
        found = torch.stack(
            [torch.cat([decoded(f"{expert}.{name}") for name in names]) for expert in range(3)]
        )
        tolerance = 2**-7 if name.startswith("NVFP4") else 0
        torch.testing.assert_close(found.float(), mx.dequantize(weight.value).mT, rtol=tolerance, atol=0)


@pytest.mark.parametrize(("family", "name"), [("Mixtral", "W4A16"), ("Qwen2Moe", "weight-only FP8")])
def test_transformers_runs_a_mixture_of_experts(family, name, tmp_path):
    low = converted(tiny(family), RECIPES[name])
    torch.testing.assert_close(logits(through_transformers(save(low, tmp_path))), logits(low))


@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe", "GraniteMoe"])
@pytest.mark.parametrize("experts", [None, R.w4a16, R.int8])
def test_each_stored_matrix_is_in_its_own_group_or_ignored(family, experts, tmp_path):
    save(converted(tiny(family), {"*experts": experts, "*": R.int8}), tmp_path)
    config, tensors, linear = config_of(tmp_path), stored(tmp_path), torch.nn.Linear(1, 1)
    names = [name.rpartition(".")[0] for name, value in tensors.items() if value.ndim == 2]
    # vLLM asks for these, whatever the names in the files.
    for layer in {*names, *(name.replace(".w1", ".gate_proj") for name in names), "lm_head"}:
        groups = config.config_groups.values()
        found = [each.format for each in groups if is_match(layer, linear, each.targets, config.ignore)]
        own = layer.replace(".gate_proj", ".w1") if family == "Mixtral" else layer
        expected = "pack-quantized" if f"{own}.weight_packed" in tensors else "int-quantized"
        assert found == [expected] * (f"{own}.weight_scale" in tensors), layer


def test_a_quantized_head_is_no_longer_tied(tmp_path):
    low = mx.nn.convert(tiny(), R.w4a16)
    theirs = through_transformers(save(low, tmp_path))
    torch.testing.assert_close(logits(theirs), logits(low))
    assert low.config.tie_word_embeddings and not theirs.config.tie_word_embeddings
