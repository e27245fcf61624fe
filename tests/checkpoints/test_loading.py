"""`mx.nn.from_pretrained`, against the packages that wrote or read the same files."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import mxarray as mx
from benchmarks.loading import peak_and_seconds
from mxarray.nn.packed import Packed
from mxarray.nn.weights import weights_of
from tests.checkpoints import sweep
from tests.checkpoints.models import IDS, ROUTED, compress, tiny

pytestmark = pytest.mark.filterwarnings("error:nn.from_pretrained")

MODELOPT = sorted(path.name for path in (Path(__file__).parent / "files").glob("modelopt_*") if path.is_dir())
STATIC_INT8 = QuantizationScheme(
    targets=["Linear"],
    weights={"num_bits": 8, "strategy": "channel"},
    input_activations={"num_bits": 8, "strategy": "tensor", "symmetric": False},
)
EXPERTS = "model.layers.0.mlp.experts"


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def packed(model):
    return {weight.name: weight for weight in weights_of(model) if isinstance(weight.held, Packed)}


def assert_same_weights(model, floats, count, rtol=0.0):
    assert len(packed(model)) == count
    for name, weight in packed(model).items():
        values = weight.slot.as_stored(weight.held.decoded())
        torch.testing.assert_close(values, floats.get_parameter(name), rtol=rtol, atol=0, msg=name)
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, floats.get_parameter(name)), name


def save(folder, config, tensors, quantization):
    config.quantization_config = quantization
    config.save_pretrained(folder)
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")


def edit(folder, tensors=None, **quantization):
    stored = load_file(folder / "model.safetensors") | (tensors or {})
    save_file(
        {name: value for name, value in stored.items() if value is not None}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= quantization
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def static_moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    compress(tiny("Qwen3Moe", **ROUTED | {"num_experts": 2, "num_experts_per_tok": 2}), "FP8", folder)
    return folder


@pytest.fixture
def folder(static_moe, tmp_path):
    return shutil.copytree(static_moe, tmp_path / "moe")


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        *(("Llama", name) for name in ("NVFP4", "MXFP4", "MXFP6A16", "FP8", "FP8_DYNAMIC", "W3A16")),
        *(("Qwen3Moe", name) for name in ("NVFP4", "FP8", "FP8_BLOCK", "W4A16_ASYM")),
        pytest.param("Qwen3Moe", STATIC_INT8, id="static_int8"),
    ],
)
def test_logits_are_those_of_compressed_tensors(tmp_path, kind, scheme):
    """Its experts have a scale for each matrix, and there are more than ten, which sort wrongly as text."""
    model = tiny(kind, **(ROUTED if kind != "Llama" else {"attention_bias": True}))
    plain = model(IDS).logits
    wanted = compress(model, scheme, tmp_path)
    loaded = mx.nn.from_pretrained(tmp_path)
    assert type(loaded) is type(model) and not loaded.training
    assert len(packed(loaded)) == (7 if kind == "Llama" else 6)
    # One input that rounds the other way changes a token, so the median token is compared.
    errors = (loaded(IDS).logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 1e-5 and error(plain, wanted) > 1e-2


@pytest.mark.parametrize("name", MODELOPT)
def test_modelopt(sample, name):
    files = sample(name)
    model = mx.nn.from_pretrained(files.folder, dtype=torch.float32)
    state = {key: value for key, value in files.stored.items() if "scale" not in key}
    state |= {key: w.mT if w.ndim == 3 else w for key, w in files.decoded.items()}
    floats = type(model).from_pretrained(None, config=model.config, state_dict=state, dtype=torch.float32)
    count = len({key.replace(".1.", ".0.").replace("w3", "w1") for key in files.decoded})
    assert_same_weights(model, floats, count, rtol=3e-7)
    scales = [value for key, value in model.state_dict().items() if key.endswith("forward_lhs.scale")]
    stored = {float(value) for key, value in files.stored.items() if key.endswith("input_scale")}
    assert {float(each) for scale in scales for each in scale.flatten()} == stored
    difference = error(model(IDS % 4).logits, floats(IDS % 4).logits)
    assert (difference < 1e-5) == name.endswith(("pb_wo", "w8a16")) and difference < 0.2


def test_gpt_oss_as_transformers_decodes_it(tmp_path):
    model = tiny("GptOss", num_local_experts=3, num_experts_per_tok=2)
    tensors = model.state_dict()
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        rows = tensors.pop(name).shape[-1]
        tensors[f"{name}_blocks"] = torch.randint(256, (3, rows, 4, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 123, (3, rows, 4), dtype=torch.uint8)
        tensors[f"{name}_bias"].normal_()
    save(tmp_path, model.config, tensors, {"quant_method": "mxfp4"})
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.float32}
    floats, loaded = type(model).from_pretrained(tmp_path, **options).float(), mx.nn.from_pretrained(tmp_path)
    assert_same_weights(loaded, floats, 2)
    assert error(loaded(IDS).logits, floats(IDS).logits) < 1e-5


@pytest.mark.parametrize(("width", "block"), [(64, (32, 32)), (16, 32)])
def test_fp8_tiles_of_experts_as_transformers_decodes_them(tmp_path, width, block):
    """Where gate and up share a tile, each row keeps the scale that it had."""
    model = tiny("Mixtral", num_local_experts=2, intermediate_size=width)
    model.save_pretrained(tmp_path)
    tensors, floats = load_file(tmp_path / "model.safetensors"), {}
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    quantize = Fp8Quantize(type("Owner", (), {"quantization_config": config}))
    for name in [name for name in tensors if ".w1." in name or ".w3." in name]:
        padded = torch.nn.functional.pad(tensors[name], (0, 0, 0, -width % 32))
        tensors |= quantize.convert({name: padded})
        tensors[name] = tensors[name][:width]
        scales = torch.kron(tensors[f"{name}_scale_inv"], torch.ones(32, 32))
        floats[name] = tensors[name].float() * scales[:width]
    state = load_file(tmp_path / "model.safetensors") | floats
    wanted = type(model).from_pretrained(None, config=model.config, state_dict=state)
    save(tmp_path, model.config, tensors, config.to_dict())
    loaded = mx.nn.from_pretrained(tmp_path)
    assert_same_weights(loaded, wanted, 2)
    up, down = (weight.rule.forward for weight in packed(loaded).values())
    assert up == mx.Dot(mx.per_block(mx.e4m3, 32), mx.per_block(mx.e4m3, block)) and down == mx.Dot(
        None, None
    )
    assert 0 < error(loaded(IDS).logits, wanted(IDS).logits) < 0.1


def test_tied_head_generation_config_and_dtype(tmp_path):
    compress(tiny(tie_word_embeddings=True), "W4A16", tmp_path)
    edit(tmp_path, {"lm_head.weight": None})
    transformers.GenerationConfig(max_new_tokens=3, min_new_tokens=3).save_pretrained(tmp_path)
    model = mx.nn.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.name_or_path == str(tmp_path)
    assert model(IDS).logits.dtype == torch.bfloat16 and model.generate(IDS).shape == (2, 15)


def test_lora_trains_and_merges(folder):
    model = mx.nn.from_pretrained(folder)
    before = {name: value.clone() for name, value in model.state_dict().items() if "forward_lhs" in name}
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"]))
    optimizer, losses = torch.optim.Adam(tuned.train().parameters(), 3e-2), []
    for _ in range(12):
        losses.append(tuned(IDS, labels=IDS).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    trained = tuned.eval()(IDS, labels=IDS).loss
    merged = tuned.merge_and_unload()
    assert trained < 0.6 * losses[0] and merged(IDS, labels=IDS).loss < 0.8 * losses[0]
    assert before and all(torch.equal(merged.state_dict()[name], value) for name, value in before.items())


def test_quantized_cache_is_refused_unless_ignored(folder):
    wanted = mx.nn.from_pretrained(folder)(IDS).logits
    scales = {f"model.layers.0.self_attn.{x}_scale": torch.ones(1) for x in "kv"}
    edit(folder, scales, kv_cache_scheme={"num_bits": 8, "type": "float"})
    assert mx.open_checkpoint(folder).keys() >= scales.keys()
    with pytest.raises(ValueError, match=r"kv_cache_scheme, which quantizes the KV cache.*ignore="):
        mx.nn.from_pretrained(folder)
    assert torch.equal(mx.nn.from_pretrained(folder, ignore="kv_cache_scheme")(IDS).logits, wanted)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("output_activations", {"num_bits": 8}, "output_activations, which quantizes the outputs"),
        ("input_activations/strategy", "token", "static input_activations by token"),
        ("input_activations/clip", 0.9, "clip, which mxarray does not know"),
        ("weights", None, "group_0, which quantizes layers whose weights are not packed"),
    ],
)
def test_activations_that_cannot_be_applied(folder, path, value, message):
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    outer, _, key = path.rpartition("/")
    groups["group_0"].get(outer, groups["group_0"])[key] = value
    edit(folder, config_groups=groups)
    mx.open_checkpoint(folder)
    with pytest.raises(ValueError, match=message):
        mx.nn.from_pretrained(folder)


def _without(layer):
    return {f"{layer}.{part}": None for part in ("weight", "weight_scale", "input_scale")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.bias": torch.ones(128)}, r"holds model\.norm\.bias, for which .* has no place"),
        ({"model.norm.weight": None}, r"needs model\.norm\.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model\.norm\.weight is \[128\]"),
        (_without("model.layers.0.self_attn.q_proj"), r"needs model\.layers\.0\.self_attn\.q_proj\.weight"),
        (_without(f"{EXPERTS}.1.down_proj"), r"down_proj is \[2, 128, 128\]"),
        (_without(f"{EXPERTS}.1.up_proj"), r"cannot make .*gate_up_proj"),
        (
            _without(f"{EXPERTS}.1.down_proj") | {f"{EXPERTS}.1.down_proj.weight": torch.ones(128, 128)},
            "or none",
        ),
        ({f"{EXPERTS}.1.up_proj.input_scale": None}, "input_scale' is missing"),
        ({f"{EXPERTS}.1.up_proj.input_scale": torch.zeros(1)}, "input_scale must be positive"),
    ],
)
def test_tensors_that_do_not_fit_the_model(folder, changes, message):
    edit(folder, changes)
    with pytest.raises(ValueError, match=rf"^nn\.from_pretrained: .*{message}"):
        mx.nn.from_pretrained(folder)


def test_ignored_tensors(folder):
    edit(folder, {"mtp.0.weight": torch.ones(2, 2)})
    assert mx.nn.from_pretrained(folder, ignore=["mtp.*"])(IDS).logits.isfinite().all()


def test_gate_and_up_take_the_larger_input_scale(folder):
    edit(folder, {f"{EXPERTS}.1.up_proj.input_scale": torch.tensor([7.0])})
    with pytest.warns(UserWarning, match="different static input scales"):
        state = mx.nn.from_pretrained(folder).state_dict()
    first = mx.open_checkpoint(folder)[f"{EXPERTS}.0.up_proj.input_scale"].item()
    assert state[f"{EXPERTS}.up_variables.forward_lhs.scale"].tolist() == [first, 7]


def test_a_quantized_embedding_is_decoded_with_a_warning(folder):
    codes = torch.randn(32, 128).to(torch.float8_e4m3fn)
    edit(folder, {"model.embed_tokens.weight": codes, "model.embed_tokens.weight_scale": torch.tensor([0.5])})
    with pytest.warns(UserWarning, match=r"embed_tokens\.weight cannot be held packed"):
        assert torch.equal(mx.nn.from_pretrained(folder).model.embed_tokens.weight, codes.float() / 2)


def test_what_is_no_quantized_model(sample, tmp_path):
    with pytest.raises(ValueError, match=r"needs a model_type .* got None"):
        mx.nn.from_pretrained(sample("deepseek_float").folder)
    tiny().save_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match="holds no quantized weight"):
        mx.nn.from_pretrained(tmp_path / "float")
    for options in ({"dtype": "auto"}, {"ignore": None}):
        with pytest.raises(TypeError, match=f"nn.from_pretrained: {next(iter(options))}"):
            mx.nn.from_pretrained(tmp_path / "float", **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Zamba2", {"num_hidden_layers": 2, "layers_block_type": ["hybrid"] * 2, "chunk_size": 4}),
        ("GraniteMoe", {}),
        ("Jamba", {"num_experts": 2, "use_mamba_kernels": False}),
    ],
)
def test_architectures(tmp_path, kind, options):
    """Zamba 2 ties whole blocks, Granite stores stacks, and Jamba reads its layers' weights itself."""
    assert sweep.check(tiny(kind, **options), tmp_path) == ("equal", "")


def test_an_embedding_that_is_tied_to_a_quantized_head(tmp_path):
    compress(tiny(tie_word_embeddings=True), "FP8_DYNAMIC", tmp_path)
    codes = torch.randn(32, 128).to(torch.float8_e4m3fn)
    edit(tmp_path, {"lm_head.weight": codes, "lm_head.weight_scale": torch.ones(32, 1)})
    stored = mx.open_checkpoint(tmp_path)["model.embed_tokens.weight"]
    model = mx.nn.from_pretrained(tmp_path)
    assert torch.equal(model.model.embed_tokens.weight, stored) and "lm_head.weight" in packed(model)
    edit(tmp_path, {"model.embed_tokens.weight": None})
    with pytest.warns(UserWarning, match="embed_tokens"):
        assert torch.equal(mx.nn.from_pretrained(tmp_path).model.embed_tokens.weight, codes.float())


@pytest.mark.slow
def test_stacking_experts_needs_no_second_copy(tmp_path):
    """Two thirds of this checkpoint are one weight of the model."""
    with torch.device("meta"):
        model = tiny("Qwen3Moe", **ROUTED | {"num_experts": 32, "moe_intermediate_size": 8192})
    tensors = {name: torch.ones(w.shape) for name, w in model.state_dict().items() if "experts" not in name}
    for expert in range(32):
        for name, shape in [("gate", (8192, 128)), ("up", (8192, 128)), ("down", (128, 8192))]:
            tensors[f"{EXPERTS}.{expert}.{name}_proj.weight"] = torch.ones(shape, dtype=torch.float8_e4m3fn)
            tensors[f"{EXPERTS}.{expert}.{name}_proj.weight_scale"] = torch.ones(())
    save(tmp_path, model.config, tensors, {"quant_method": "fp8"})
    peak, _ = peak_and_seconds(tmp_path, "Qwen3MoeForCausalLM")
    assert 1 < peak / (tmp_path / "model.safetensors").stat().st_size < 1.3
