"""Our msModelSlim files against those of its own writer. `generate.py` made those."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import mxarray as mx
from tests.saving.models import converted, save, stored, tiny

FILES, R, only = Path(__file__).parent / "files", mx.recipes, mx.Recipe.forward_only
# How msmodelslim rounds MX weights.
FP8, FP4 = mx.Quantizer(mx.mxfp8, "floor", "away"), mx.Quantizer(mx.mxfp4, "even", "away")
CASES = {
    "int8": (R.int8_static, R.int8),
    "int8_bfloat16": (R.int8, R.int8_static),
    "int4": (R.int4_w4a8, R.int4_w4a8),
    "mxfp8": (only(mx.mxfp8, FP8), only(mx.mxfp8, FP4)),
    "mxfp4": (only(mx.mxfp4, FP4), only(mx.mxfp8, FP8)),
}


def description(folder):
    return json.loads((folder / "quant_model_description.json").read_text())


@pytest.mark.filterwarnings("ignore:.*only in experts")
@pytest.mark.parametrize("name", CASES)
def test_the_names_dtypes_and_bytes_are_those_of_msmodelslim(name, tmp_path):
    """Both sides quantize the same float model. Only the input scales, which came from data, are copied."""
    dtype, theirs = torch.bfloat16 if name.endswith("bfloat16") else torch.float32, stored(FILES / name)
    model = transformers.AutoModelForCausalLM.from_pretrained(FILES / "float", dtype=dtype)
    low = mx.nn.convert(model, dict(zip(["*attn*", "*mlp*"], CASES[name], strict=True)))
    for layer, module in low.named_modules():
        if f"{layer}.input_scale" in theirs:
            module.variables.forward_lhs.scale.copy_(theirs[f"{layer}.input_scale"][0])
            module.variables.forward_lhs.zero_point.copy_(theirs[f"{layer}.input_offset"][0])
    mx.nn.save_pretrained(low, tmp_path, "modelslim")
    ours = stored(tmp_path)
    assert description(tmp_path) == description(FILES / name)
    assert {key: (t.dtype, t.shape) for key, t in ours.items()} == {
        key: (t.dtype, t.shape) for key, t in theirs.items()
    }
    differing = [
        key for key, t in ours.items() if not torch.equal(*(x.view(torch.uint8) for x in (t, theirs[key])))
    ]
    assert not differing
    assert (tmp_path / "quant_model_weights.safetensors").exists()
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_experts_are_single_layers_and_every_tensor_has_a_type(tmp_path):
    low = converted(tiny("Qwen2Moe"), {"*.experts": R.int4_w4a8, "*": R.int8})
    save(low, tmp_path, "modelslim", max_shard_size=50_000)
    types, tensors = description(tmp_path), stored(tmp_path)
    index = json.loads((tmp_path / "quant_model_weights.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys() <= types.keys()
    expert = "model.layers.0.mlp.experts.2"
    assert [tensors[f"{expert}.{name}_proj.scale_bias"].shape[1] for name in ("gate", "up", "down")] == [
        1,
        1,
        16,
    ]
    assert types[f"{expert}.up_proj.weight"] == "W4A8_DYNAMIC"
    assert types["model.layers.0.mlp.gate.weight"] == types["lm_head.weight"] == "FLOAT"


def test_a_row_of_zeros_keeps_its_bias_in_a_static_layer(tmp_path):
    model = tiny()
    model.model.layers[0].self_attn.o_proj.weight.data[0] = 0
    tensors = stored(save(converted(model, R.int8_static), tmp_path, "modelslim"))
    shift, scale, bias = (
        tensors[f"model.layers.0.self_attn.o_proj.{name}"][0] for name in ("quant_bias", "deq_scale", "bias")
    )
    scale = scale.int().view(torch.float32)
    assert abs(shift * scale - bias) <= scale / 2


def test_what_vllm_ascend_does_not_run_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="W4A8_DYNAMIC only in experts, but model.layers.0.self_attn.q_proj"):
        mx.nn.save_pretrained(converted(tiny(), R.int4_w4a8), tmp_path, "modelslim")
    with pytest.warns(UserWarning, match="W8A8 only in linear layers"):
        mx.nn.save_pretrained(converted(tiny("Mixtral"), R.int8_static), tmp_path, "modelslim")
    with pytest.raises(ValueError, match="one group size"):
        save(converted(tiny("Mixtral"), {"*experts": R.int4_w4a8, "*": R.mxfp4}), tmp_path, "modelslim")
