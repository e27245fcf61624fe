"""mx.nn.from_pretrained gives back the model that was saved."""

import peft
import pytest
import torch

import mxarray as mx
from tests.saving.models import converted, logits, save, stored, tiny

R, only = mx.recipes, mx.Recipe.forward_only
CT, SLIM = "compressed-tensors", "modelslim"
SCHEMES = {
    CT: "nvfp4_w4a4_static nvfp4_w4a16 mxfp4 mxfp8 w4a8 fp8_static fp8_blockwise "
    "fp8_channel int8_static w4a16",
    SLIM: "int8 int4_w4a8 mxfp8 w4a8 mxfp4",
}
pytestmark = pytest.mark.filterwarnings("ignore:nn.save_pretrained")


def reloaded(model, folder, format=CT):
    mx.nn.save_pretrained(model, folder, format, max_shard_size="100KB")
    return mx.nn.from_pretrained(folder)


@pytest.mark.parametrize(
    ("format", "name"), [(each, name) for each in SCHEMES for name in SCHEMES[each].split()]
)
def test_the_logits_are_equal_and_saving_again_changes_nothing(format, name, tmp_path):
    """The model has dense layers and experts."""
    low = converted(tiny("Qwen2Moe"), getattr(R, name), frozen=True)
    loaded = reloaded(low, tmp_path / "first", format)
    assert torch.equal(logits(loaded), logits(low))
    assert torch.equal(logits(reloaded(loaded, tmp_path / "second", format)), logits(low))
    first, second = (
        {k: t.view(torch.uint8) for k, t in stored(tmp_path / n).items()} for n in ("first", "second")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["Llama", "Mixtral", "GraniteMoe", "Llama4"])
@pytest.mark.parametrize("format", [CT, SLIM])
def test_a_bfloat16_model_in_training_with_mixed_recipes(family, format, tmp_path):
    four_bits = R.nvfp4_w4a4_static if format == CT else R.mxfp4
    low = converted(tiny(family).bfloat16(), {"*attn*": R.int8, "*": four_bits})
    loaded = reloaded(low, tmp_path, format)
    # A cast also rounds the frequencies of the rotary embedding, which no checkpoint holds.
    assert torch.equal(logits(loaded.bfloat16()), logits(low))
    mx.nn.save_pretrained(loaded, tmp_path / "again", format)
    assert stored(tmp_path / "again").keys() == stored(tmp_path).keys()


def test_static_modelslim_layers_store_only_the_product_of_their_scales(tmp_path):
    low, x = converted(tiny(), R.int8_static), torch.randn(9, 128)
    found, saved = (each.model.layers[0].self_attn.q_proj(x) for each in (reloaded(low, tmp_path, SLIM), low))
    torch.testing.assert_close(found, saved, rtol=1e-6, atol=1e-6)


def test_scales_in_bfloat16_and_zero_points(tmp_path):
    inputs = mx.Static(mx.Format(mx.int8, "tensor", torch.bfloat16))
    low = converted(
        tiny(), only(inputs, mx.Quantizer(mx.Format(mx.int4, 32, torch.bfloat16), symmetric=False))
    )
    x = torch.randn(9, 128)
    found, saved = (each.model.layers[0].self_attn.q_proj(x) for each in (reloaded(low, tmp_path), low))
    torch.testing.assert_close(found, saved)


@pytest.mark.filterwarnings("ignore:nn. a frozen weight")
def test_a_merged_adapter_is_reported_until_its_layer_is_converted_again(tmp_path):
    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    merged = peft.get_peft_model(reloaded(converted(tiny(), R.w4a16), tmp_path), config).merge_and_unload()
    with pytest.warns(UserWarning, match="o_proj.weight are stored unquantized"):
        assert torch.equal(logits(reloaded(merged, tmp_path)), logits(merged))
    save(mx.nn.convert(merged, R.w4a16, "*o_proj"), tmp_path)
    assert "model.layers.0.self_attn.o_proj.weight_packed" in stored(tmp_path)
