"""A config key that would change the values is applied or refused, and a bad layer spoils only itself."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformLocation, TransformScheme

import mxarray as mx

DESCRIPTION = "quant_model_description.json"
GROUP = "quantization_config/config_groups/group_0"
OWN = "hf_quant_config.json"
Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("location", TransformLocation)
def test_rotations_are_refused_unless_they_are_folded_into_the_weights(sample, location):
    files = sample("compressed_w4a16")
    uses = [TransformArgs(targets=["Linear"], location=each) for each in (location, "weight_input")]
    config = TransformConfig(config_groups={"v": TransformScheme(type="hadamard", apply=uses)})
    files.configure("config.json", "quantization_config/transform_config", config.model_dump())
    if uses[0].is_online():
        with pytest.raises(
            ValueError, match=r"transform_config, which rotates.*ignore=\['transform_config'\]"
        ):
            mx.open_checkpoint(files.folder)
    assert "proj.weight" in mx.open_checkpoint(
        files.folder, ignore=["transform_config"] * uses[0].is_online()
    )


@pytest.mark.parametrize(
    ("name", "filename", "parent"),
    [
        ("gpt_oss", "config.json", "quantization_config/"),
        ("deepseek_float", "config.json", "quantization_config/"),
        ("compressed_w4a16", "config.json", "quantization_config/"),
        ("compressed_w4a16", "config.json", f"{GROUP}/"),
        ("compressed_w4a16", "config.json", f"{GROUP}/weights/"),
        ("modelopt_fp8", OWN, ""),
        ("modelopt_fp8", OWN, "quantization/"),
        ("modelslim_mixed", DESCRIPTION, ""),
        ("modelslim_mixed", DESCRIPTION, "metadata/"),
    ],
)
def test_an_unknown_key_is_refused_if_it_is_set(sample, name, filename, parent):
    files = sample(name)
    files.configure(filename, f"{parent}shuffle", None)
    names = list(mx.open_checkpoint(files.folder))
    files.configure(filename, f"{parent}shuffle", {"seed": 1})
    with pytest.raises(ValueError, match="shuffle, which mxarray does not know"):
        mx.open_checkpoint(files.folder)
    assert list(mx.open_checkpoint(files.folder, ignore="shuffle")) == names


@pytest.mark.parametrize(
    ("cls", "parent", "refused"),
    [
        (QuantizationConfig, "quantization_config", {"moe_sparsity_config"}),
        (QuantizationScheme, GROUP, set()),
        (QuantizationArgs, f"{GROUP}/weights", {"sub_block_structure"}),
    ],
)
def test_every_field_of_compressed_tensors_is_known_or_refused(sample, cls, parent, refused):
    files = sample("compressed_w4a16")
    for key in cls.model_fields:
        before = (files.folder / "config.json").read_text()
        files.configure("config.json", f"{parent}/{key}", {"set": True})
        try:
            mx.open_checkpoint(files.folder)["proj.weight"]
            message = ""
        except ValueError as error:
            message = str(error)
        assert (f"{key}, which mxarray does not know" in message) == (key in refused), key
        (files.folder / "config.json").write_text(before)


@pytest.mark.parametrize(
    ("name", "filename", "path", "value"),
    [
        ("modelopt_fp8", OWN, "quantization/kv_cache_quant_algo", "FP8"),
        ("deepseek_float", "config.json", "quantization_config/kv_cache_scheme", "static"),
        ("modelslim_mixed", DESCRIPTION, "kv_cache_type", "C8"),
        ("modelslim_mixed", DESCRIPTION, "fa_quant_type", "FAKQuant"),
    ],
)
def test_quantized_attention_stops_only_a_model(sample, name, filename, path, value):
    files = sample(name)
    files.configure(filename, path, value)
    assert dict(mx.open_checkpoint(files.folder))
    with pytest.raises(ValueError, match=f"{path.rpartition('/')[2]}, which quantizes"):
        mx.nn.from_pretrained(files.folder)


def test_modelslims_online_rotation(sample):
    files = sample("modelslim_mixed")
    files.configure(DESCRIPTION, "metadata/quarot", {"max_tp_size": 4})
    with pytest.raises(ValueError, match="quarot, which rotates"):
        mx.open_checkpoint(files.folder)


@pytest.mark.parametrize(
    ("name", "change", "layer", "message"),
    [
        ("modelslim_mixed", (DESCRIPTION, "dynamic.weight", "W4A4_MXFP4_SVD"), "dynamic", "W4A4_MXFP4_SVD"),
        ("modelslim_rarer", {"mix.weight_scale_second": torch.ones(1)}, "mix", "weight_scale_second"),
        ("compressed_widths", ("config.json", f"{GROUP}/format", "lut-b"), "mxfp6a16", "'lut-b'"),
        ("compressed_widths", {"w3a16.weight_g_idx": torch.arange(256)}, "w3a16", "weight_g_idx"),
        ("modelopt_nvfp4", {f"{Q}.pre_quant_scale": torch.ones(32)}, Q, "pre_quant_scale"),
        *(
            ("modelopt_mixed_mixtral", (OWN, f"quantization/quantized_layers/{Q}/{key}", value), Q, message)
            for key, value, message in [
                ("quant_algo", "W4A8_AWQ", "W4A8_AWQ"),
                ("packing", "ggml", "packing"),
            ]
        ),
    ],
)
def test_one_unknown_layer_leaves_the_rest_readable(sample, name, change, layer, message):
    files = sample(name)
    files.store(change) if isinstance(change, dict) else files.configure(*change)
    checkpoint = mx.open_checkpoint(files.folder)
    with pytest.raises(ValueError, match=f"{layer}.weight.*{message}"):
        checkpoint[f"{layer}.weight"]
    others = files.decoded.keys() - {f"{layer}.weight"}
    assert others and all(checkpoint[key].shape == files.decoded[key].shape for key in others)
