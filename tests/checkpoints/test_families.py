"""Each family decodes to what its own package decodes, and what cannot be read is refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mxarray as mx

FILES = Path(__file__).parent / "files"
SAMPLES = sorted(path.name for path in FILES.iterdir() if path.is_dir())
EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"
UP = "model.layers.0.mlp.up_proj.weight"
DESCRIPTION = "quant_model_description.json"
GROUP = "quantization_config/config_groups/group_0"


def values(q):
    return mx.dequantize(q, torch.float32)


@pytest.mark.parametrize("name", SAMPLES)
def test_decodes_as_its_own_package_does(sample, name):
    files = sample(name)
    checkpoint = mx.open_checkpoint(files.folder)
    quantized = {key for key, value in checkpoint.items() if isinstance(value, mx.QuantizedTensor)}
    assert quantized == set(files.decoded) and quantized
    for key, expected in files.decoded.items():
        # Global and static scales round differently in float32, and some packages decode to bfloat16.
        inexact = checkpoint[key].global_scale is not None or key == "static.weight"
        rtol = 2**-7 if expected.dtype == torch.bfloat16 and inexact else 3e-7 * inexact
        torch.testing.assert_close(values(checkpoint[key]), expected.float(), rtol=rtol, atol=0, msg=key)
    for key in checkpoint.keys() - quantized:
        assert ".weight_" not in key and torch.equal(checkpoint[key], files.stored[key])


@pytest.mark.parametrize(
    ("name", "key", "format", "codes"),
    [
        ("gpt_oss", EXPERTS, mx.mxfp4, "_blocks"),
        ("deepseek_float", "o.weight", mx.per_block(mx.e4m3, (8, 32)), ""),
        ("deepseek_ue8m0", "o.weight", mx.Format(mx.e4m3, (8, 32)), ""),
        ("modelopt_nvfp4", UP, mx.nvfp4, ""),
        ("compressed_mixed", "nvfp4.weight", mx.nvfp4, "_packed"),
        ("compressed_mixed", "w8a8.weight", mx.per_axis(mx.int8), ""),
        ("modelslim_mixed", "mxfp8.weight", mx.mxfp8, ""),
    ],
)
def test_stored_codes_are_kept_and_can_be_multiplied(sample, name, key, format, codes):
    files = sample(name)
    q = mx.open_checkpoint(files.folder)[key]
    assert q.format == format and q.axis == -1
    assert torch.equal(q.data.flatten(), files.stored[key + codes].view(torch.uint8).flatten())
    q = q[0] if q.ndim == 3 else q
    x = torch.randn(3, q.shape[-1])
    torch.testing.assert_close(mx.matmul(x, q.mT), x @ values(q).mT, rtol=1e-4, atol=1e-3)


def test_results_default_to_the_models_dtype(sample):
    assert mx.open_checkpoint(sample("deepseek_float").folder)["o.weight"].dtype == torch.bfloat16
    assert mx.open_checkpoint(sample("gpt_oss").folder)[EXPERTS].dtype == torch.float32


def test_original_gpt_oss_names(sample):
    files, name = sample("gpt_oss"), "block.0.mlp.mlp1_weight"
    renamed = {f"{name}.{part}": files.stored[f"{EXPERTS}_{part}"] for part in ("blocks", "scales")}
    files.store({**dict.fromkeys(files.stored), **renamed})
    (files.folder / "config.json").write_text(json.dumps({"num_experts": 2, "experts_per_token": 1}))
    checkpoint = mx.open_checkpoint(files.folder)
    assert list(checkpoint) == [name] and torch.equal(values(checkpoint[name]), files.decoded[EXPERTS])


@pytest.mark.parametrize("exponents", [False, True])
def test_partial_tiles_take_their_size_from_the_config(sample, exponents):
    files = sample("deepseek_ue8m0" if exponents else "deepseek_float")
    scales = files.stored["o.weight_scale_inv"]
    files.store({"o.weight": files.stored["o.weight"][:10, :40].contiguous()})
    files.store({"o.weight_scale_inv": scales.view(torch.uint8) if exponents else scales})
    q = mx.open_checkpoint(files.folder)["o.weight"]
    assert torch.equal(values(q), files.decoded["o.weight"][:10, :40])
    if exponents:
        fine = mx.reblock(q, 32)
        assert fine.format == mx.mxfp8 and torch.equal(values(fine), values(q))


def test_short_scale_names_and_expert_dtype_at_the_top(sample):
    files = sample("deepseek_ue8m0")
    files.store({"o.scale": files.stored["o.weight_scale_inv"], "o.weight_scale_inv": None})
    files.configure("config.json", "quantization_config/expert_dtype", None)
    files.configure("config.json", "expert_dtype", "fp4")
    checkpoint = mx.open_checkpoint(files.folder)
    assert set(checkpoint) == set(files.decoded)
    assert all(torch.equal(values(q), files.decoded[name]) for name, q in checkpoint.items())


def test_swizzled_modelopt_scales(sample):
    from torchao.prototype.mx_formats.utils import to_blocked

    files = sample("modelopt_nvfp4")
    plain = values(mx.open_checkpoint(files.folder)[UP])
    files.store({f"{UP}_scale": to_blocked(files.stored[f"{UP}_scale"].view(torch.uint8)).flatten()})
    assert torch.equal(values(mx.open_checkpoint(files.folder)[UP]), plain)


@pytest.mark.parametrize("filename", ["config.json", "hf_quant_config.json"])
def test_either_modelopt_config_is_enough(sample, filename):
    files = sample("modelopt_nvfp4")
    (files.folder / filename).unlink()
    assert mx.open_checkpoint(files.folder)[UP].format == mx.nvfp4


def test_modelslim_groups_beside_channels(sample):
    files, scales = sample("modelslim_mixed"), torch.rand(10, 2)
    files.store({"dynamic.weight_scale": scales, "dynamic.weight_offset": scales * 0})
    checkpoint = mx.open_checkpoint(files.folder)
    expected = files.stored["dynamic.weight"] * scales.repeat_interleave(32, 1)
    assert torch.equal(values(checkpoint["dynamic.weight"]), expected)
    assert checkpoint["w4a8_up_proj.weight"].format == mx.per_axis(mx.int4)


def test_padding_of_packed_words_is_zeroed(sample):
    q = mx.open_checkpoint(sample("compressed_mixed").folder)["int4_odd_asym.weight"]
    assert q.shape == (10, 21) and (q.data[:, -1] < 16).all()


@pytest.mark.parametrize(
    ("name", "filename", "path", "value", "message"),
    [
        ("gpt_oss", "config.json", "quantization_config/quant_method", "awq", "quant_method 'awq'"),
        ("gpt_oss", "config.json", "quantization_config/quant_method", [], r"quant_method \[\]"),
        ("gpt_oss", "config.json", "quantization_config", "mxfp4", "must be of type dict"),
        ("deepseek_float", "config.json", "quantization_config/fmt", "e5m2", "'e5m2'"),
        ("deepseek_float", "config.json", "quantization_config/activation_scheme", "lazy", "'lazy'"),
        ("deepseek_float", "config.json", "quantization_config/weight_block_size", [8], "two sizes"),
        ("modelopt_fp8", "hf_quant_config.json", "quantization/quant_algo", "W4A8_AWQ", "'W4A8_AWQ'"),
        ("compressed_w4a16", "config.json", "quantization_config/format", "lut-b", "'lut-b'"),
        ("compressed_w4a16", "config.json", f"{GROUP}/format", "marlin-24", "'marlin-24'"),
        ("compressed_w4a16", "config.json", f"{GROUP}/weights/num_bits", 9, "'int9'"),
        ("compressed_w4a16", "config.json", f"{GROUP}/weights/actorder", "group", "actorder 'group'"),
        ("compressed_w4a16", "config.json", f"{GROUP}/weights/dynamic", True, "dynamic"),
        ("compressed_w4a16", "config.json", f"{GROUP}/targets", ["re:("], "no pattern"),
        ("compressed_w4a16", "config.json", "quantization_config/sparsity_config/format", "2:4", "'2:4'"),
        ("modelslim_bfloat16", DESCRIPTION, "static.weight", "W16A16S", "'W16A16S'"),
    ],
)
def test_unknown_scheme_is_refused_on_opening(sample, name, filename, path, value, message):
    files = sample(name)
    files.configure(filename, path, value)
    with pytest.raises(ValueError, match=f"open_checkpoint: .*{message}"):
        mx.open_checkpoint(files.folder)


@pytest.mark.parametrize(
    ("name", "key", "changes", "message"),
    [
        ("gpt_oss", EXPERTS, {"_scales": None}, "_scales' is missing"),
        ("gpt_oss", EXPERTS, {"_blocks": torch.ones(2, 6, 32).byte()}, "K/32, 16"),
        ("deepseek_float", "o.weight", {"_scale_inv": None}, "no block FP8 scales"),
        ("deepseek_float", "o.weight", {"_scale_inv": torch.ones(1, 1)}, r"scales of shape \(2, 2\)"),
        ("deepseek_float", "o.weight", {"": torch.ones(16, 64)}, "must be torch.float8_e4m3fn"),
        ("modelopt_nvfp4", UP, {"_scale_2": None}, "_scale_2' is missing"),
        ("modelopt_nvfp4", UP, {"_scale": torch.ones(5).byte()}, "512 bytes"),
        ("compressed_mixed", "nvfp4.weight", {"_global_scale": None}, "_global_scale' is missing"),
        ("compressed_mixed", "int4_group_asym.weight", {"_zero_point": None}, "_zero_point' is missing"),
        ("compressed_mixed", "int4_unpacked.weight", {"": torch.full((10, 32), 9).char()}, "-8 to 7"),
        ("compressed_w4a16", "proj.weight", {"_shape": torch.tensor([4, 2**40])}, "cannot hold"),
        ("compressed_w4a16", "proj.weight", {"_g_idx": torch.arange(256)}, "weight_g_idx"),
        ("modelslim_bfloat16", "static.weight", {"_scale_second": torch.ones(1)}, "weight_scale_second"),
        ("modelslim_mixed", "dynamic.weight", {"_offset": torch.ones(10, 1)}, "not all zero"),
    ],
)
def test_missing_or_wrong_part(sample, name, key, changes, message):
    files = sample(name)
    files.store({key + suffix: value for suffix, value in changes.items()})
    with pytest.raises(ValueError, match=message) as caught:
        mx.open_checkpoint(files.folder)[key]
    assert key in str(caught.value)


def test_layer_whose_group_is_unclear(sample):
    files, groups = sample("compressed_mixed"), "quantization_config/config_groups"
    files.configure("config.json", f"{groups}/group_0/targets", ["Embedding"])
    with pytest.raises(ValueError, match="different schemes for the classes"):
        mx.open_checkpoint(files.folder)["w8a8.weight"]
    files = sample("compressed_w4a16")
    files.configure("config.json", f"{GROUP}/targets", ["other"])
    with pytest.raises(ValueError, match="'proj' among its targets"):
        mx.open_checkpoint(files.folder)["proj.weight"]


@pytest.mark.parametrize("name", SAMPLES)
def test_scheme_is_not_guessed_without_a_config(sample, name):
    files = sample(name)
    for config in files.folder.glob("*.json"):
        config.unlink()
    with pytest.raises(ValueError, match=r"no config\.json"):
        dict(mx.open_checkpoint(files.folder))


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale"])
@pytest.mark.parametrize("input_name", ["activation_scale", "input_scale"])
def test_fp8_with_one_scale(sample, name, input_name):
    """transformers uses the first names, and vLLM the second."""
    files, codes = sample("deepseek_float"), torch.randn(4, 8).to(torch.float8_e4m3fn)
    stored = {"o.weight": codes, f"o.{name}": torch.tensor(0.3), f"o.{input_name}": torch.tensor(2.0)}
    files.store(dict.fromkeys(files.stored) | stored)
    files.configure(
        "config.json", "quantization_config", {"quant_method": "fp8", "activation_scheme": "static"}
    )
    checkpoint = mx.open_checkpoint(files.folder)
    assert torch.equal(values(checkpoint["o.weight"]), codes.float() * 0.3)
    assert checkpoint.inputs("o.weight") == (mx.Quantizer(mx.per_tensor(mx.e4m3)), {"scale": 2})
    files.store({f"o.{name}": torch.ones(2, 2)})
    with pytest.raises(ValueError, match="without a weight_block_size"):
        mx.open_checkpoint(files.folder)["o.weight"]


@pytest.mark.parametrize(
    ("name", "layer"),
    [("mixed", "static"), ("mixed", "mxfp8"), ("mixed", "w4a8_mx"), ("rarer", "w4a4"), ("rarer", "w8a16")],
)
def test_inputs_are_quantized_as_modelslim_simulates_them(name, layer):
    """Its simulation of the other types is not what a card does: it scales each channel, not each token."""
    seen = load_file(FILES / f"modelslim_{name}.inputs.safetensors")
    inputs, x = mx.open_checkpoint(FILES / f"modelslim_{name}").inputs(f"{layer}.weight"), seen["input"]
    if inputs is not None:
        x = values(mx.quantize(x, inputs.quantizer, **inputs.static))
    assert torch.equal(x, seen[f"{layer}.weight"])


def test_a_bias_that_only_quant_bias_holds_is_not_lost(sample):
    files = sample("modelslim_bfloat16")
    files.store({"static.quant_bias": files.stored["static.quant_bias"] + 50})
    with pytest.raises(ValueError, match="quant_bias holds a bias"):
        mx.open_checkpoint(files.folder).inputs("static.weight")


@pytest.mark.parametrize("name", SAMPLES)
def test_headers_give_the_formats_and_shapes(name):
    checkpoint = mx.open_checkpoint(FILES / name)
    for key, value in checkpoint.items():
        outline = checkpoint.outline(key)
        assert outline.device.type == "meta" and outline.shape[:-1] == value.shape[:-1]
        if isinstance(value, mx.QuantizedTensor):
            assert outline.format == value.format
            assert 0 <= (outline.shape[-1] - value.shape[-1]) * value.format.element.bits < 32
