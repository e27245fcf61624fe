"""Write the checkpoints in `files/` with each family's own package, and what that package decodes them to.

The tests need none of these packages. To write a family again, install the one named in its function and
run `python tests/checkpoints/generate.py FAMILY`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

FILES = Path(__file__).parent / "files"


def fresh(name):
    shutil.rmtree(FILES / name, ignore_errors=True)
    (FILES / name).mkdir(parents=True)
    return FILES / name


def save(tensors, file):
    save_file({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}, file)


def expect(folder, decoded):
    save(decoded, FILES / f"{folder.name}.decoded.safetensors")


def write(name, config, tensors, decoded):
    folder = fresh(name)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save(tensors, folder / "model.safetensors")
    expect(folder, decoded)


def uneven(*shape):
    """Values whose scales differ along both axes."""
    return torch.randn(shape) * torch.rand(shape[-2], 1).add(0.1) * torch.linspace(0.2, 4, shape[-1])


def linear(n, k):
    layer = torch.nn.Linear(k, n, bias=False)
    layer.weight.data = uneven(n, k)
    return layer


def gpt_oss():
    """transformers 5.27.1. Its quantizer needs Triton kernels, so it only decodes random bytes."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    name = "model.layers.0.mlp.experts.gate_up_proj"
    blocks = torch.randint(256, (2, 6, 2, 16), dtype=torch.uint8)
    scales = torch.randint(118, 130, (2, 6, 2), dtype=torch.uint8)
    tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": torch.randn(2, 6)}
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    write("gpt_oss", {"quantization_config": Mxfp4Config().to_dict()}, tensors, {name: decoded})


def deepseek():
    """transformers 5.27.1. It writes no partial tiles, and no FP4."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for scale_fmt in ("float", "ue8m0"):
        config = FineGrainedFP8Config(weight_block_size=(8, 32), scale_fmt=scale_fmt)
        owner = SimpleNamespace(quantization_config=config)
        tensors = Fp8Quantize(owner).convert(
            {"o.weight": uneven(16, 64), "experts.up_proj": uneven(2, 8, 64)}
        )
        settings = {"dtype": "bfloat16", "quantization_config": config.to_dict()}
        if scale_fmt == "ue8m0":
            settings["quantization_config"]["expert_dtype"] = "fp4"
            tensors["experts.0.w2.weight"] = torch.randint(-128, 128, (4, 32), dtype=torch.int8)
            exponents = torch.randint(118, 130, (4, 2), dtype=torch.uint8)
            tensors["experts.0.w2.weight_scale_inv"] = exponents.view(torch.float8_e8m0fnu)
        decoded = {
            name: Fp8Dequantize(owner)._dequantize_one(codes, tensors[f"{name}_scale_inv"], torch.float32)
            for name, codes in tensors.items()
            if not name.endswith("_scale_inv")
        }
        write(f"deepseek_{scale_fmt}", settings, tensors, decoded)


def _modelopt_model(kind):
    import transformers as t

    sizes = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 16, "vocab_size": 4}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    routed = {
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 48,
    }
    cls, more = {
        "llama": (t.LlamaForCausalLM, {}),
        "wide": (t.LlamaForCausalLM, {"intermediate_size": 64, "head_dim": 32}),
        "llama4": (t.Llama4ForCausalLM, routed | {"intermediate_size": 32}),
        "gpt_oss": (t.GptOssForCausalLM, routed),
        "mixtral": (t.MixtralForCausalLM, routed),
    }[kind]
    model = cls(cls.config_class(**sizes | more, architectures=[cls.__name__]))
    return model.bfloat16()


def _modelopt_decoded(codes, scale, scale_2, algorithm):
    """One matrix `[N, K]`."""
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

    shape = torch.Size((len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)))
    if scale_2 is not None:
        q = qtensor.NVFP4QTensor(shape, torch.float32, codes)
        return q.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        cls = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
        return cls(shape, torch.float32, codes).dequantize(scale=scale, block_sizes={-1: 32})
    if algorithm == "fp8_pb_wo":
        q = qtensor.FP8QTensor(shape, torch.float32, codes)
        return q.dequantize(scale=scale.squeeze(), block_sizes={-1: 16, -2: 16})
    if codes.dtype == torch.int8:
        return from_quantized_weight(codes, scale, "int8_wo", torch.float32)
    return from_quantized_weight(codes, scale.reshape(-1, 1), "fp8", torch.float32)


def modelopt():
    """nvidia-modelopt 0.49.0: one-layer models through `quantize` and `export_hf_checkpoint`."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    def amended(recipe, **quantizers):
        entries = [{"quantizer_name": name, "cfg": value} for name, value in quantizers.items()]
        return recipe | {"quant_cfg": [*recipe["quant_cfg"], *entries]}

    fp8 = {"num_bits": (4, 3), "axis": None}
    tiles = {"num_bits": (4, 3), "block_sizes": {-1: 16, -2: 16}}
    attention = {"*_attn.?_proj.weight_quantizer": fp8, "*_attn.?_proj.input_quantizer": fp8}
    for name, (kind, recipe) in {
        "nvfp4": ("llama", mtq.NVFP4_DEFAULT_CFG),
        "fp8": ("llama", mtq.FP8_DEFAULT_CFG),
        "fp8_pc_pt": ("llama", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
        "fp8_pb_wo": (
            "wide",
            amended(mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, **{"*proj.weight_quantizer": tiles}),
        ),
        "mxfp8": ("wide", mtq.MXFP8_DEFAULT_CFG),
        "mxfp4": ("wide", mtq.MXFP4_DEFAULT_CFG),
        "w4a8_mxfp4_fp8": ("wide", mtq.W4A8_MXFP4_FP8_CFG),
        "w8a16": ("llama", mtq.INT8_WEIGHT_ONLY_CFG),
        "mixed_mixtral": ("mixtral", amended(mtq.NVFP4_DEFAULT_CFG, **attention)),
        "nvfp4_llama4": ("llama4", mtq.NVFP4_DEFAULT_CFG),
        "fp8_llama4": ("llama4", mtq.FP8_DEFAULT_CFG),
        "nvfp4_gpt_oss": ("gpt_oss", mtq.NVFP4_DEFAULT_CFG),
        "fp8_pc_pt_gpt_oss": ("gpt_oss", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    }.items():
        model = _modelopt_model(kind)
        floats = {key: value.float() for key, value in model.state_dict().items()}
        model = mtq.quantize(model, recipe, lambda m: m(torch.arange(4)[None]))
        folder = fresh(f"modelopt_{name}")
        export_hf_checkpoint(model, export_dir=folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        tensors, decoded = load_file(folder / "model.safetensors"), {}
        for key, codes in tensors.items():
            stem = key if key.endswith(".weight") else f"{key}_weight"
            scale, scale_2 = (tensors.get(f"{stem}_{part}") for part in ("scale", "scale_2"))
            if scale is None:
                continue
            if codes.ndim == 2:
                decoded[key] = _modelopt_decoded(codes, scale, scale_2, name)
                continue
            scales = scale.expand(len(codes)) if scale.ndim == 0 else scale
            parts = [(w.T.contiguous(), s.t().contiguous()) for w, s in zip(codes, scales, strict=True)]
            decoded[key] = torch.stack([_modelopt_decoded(*part, scale_2, name) for part in parts])
            # ModelOpt has no decoder for stacks, so the float weight confirms the order of their axes.
            assert (decoded[key] - floats[key].mT).norm() < 0.15 * floats[key].norm()
        expect(folder, decoded)


def compressed_tensors():
    """compressed-tensors 0.21.0, with min-max scales from its `calculate_qparams`."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        QuantizationScheme,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def calibrate(layer):
        args, w = layer.quantization_scheme.weights, layer.weight.data
        rows, columns = args.block_structure or (1, args.group_size or w.shape[1])
        if args.strategy == "tensor":
            rows = len(w)
        padded = torch.nn.functional.pad(w, (0, -w.shape[1] % columns, 0, -len(w) % rows))
        tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        outer = generate_gparam(w.min(), w.max()) if hasattr(layer, "weight_global_scale") else None
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, outer)
        for key, parameter in layer.named_parameters():
            value = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": outer}.get(key)
            if key != "weight":
                parameter.data = (
                    torch.ones(parameter.shape) if value is None else value.reshape(parameter.shape)
                ).to(parameter.dtype)

    def run(name, layers, groups):
        model = torch.nn.ModuleDict({**layers, "lm_head": linear(2, 8)})
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
        for layer in layers.values():
            calibrate(layer)
        compressor, folder = ModelCompressor.from_pretrained_model(model), fresh(name)
        compressor.compress_model(model)
        save(model.state_dict(), folder / "model.safetensors")
        compressor.update_config(folder)
        compressor.decompress_model(model)
        expect(folder, {f"{key}.weight": layer.weight for key, layer in layers.items()})

    tokens = {"num_bits": 8, "strategy": "token", "dynamic": True}
    custom = {
        "int4_group": (64, {"num_bits": 4, "group_size": 16}, None),
        "int4_group_asym": (64, {"num_bits": 4, "group_size": 16, "symmetric": False}, None),
        "int4_odd_asym": (21, {"num_bits": 4, "strategy": "channel", "symmetric": False}, None),
        "int8_packed_asym": (22, {"num_bits": 8, "strategy": "channel", "symmetric": False}, None),
        "int8_tensor_asym": (24, {"num_bits": 8, "strategy": "tensor", "symmetric": False}, tokens),
        "int4_unpacked": (32, {"num_bits": 4, "group_size": 16}, tokens),
        "fp8_tiles": (
            64,
            {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [4, 32]},
            None,
        ),
    }
    groups = {
        name: QuantizationScheme(targets=[f"re:{name}$"], weights=weights, input_activations=inputs)
        for name, (_, weights, inputs) in custom.items()
    }
    groups["int4_unpacked"].format = "int-quantized"
    layers = {name: linear(10, k) for name, (k, _, _) in custom.items()}
    for preset in ("NVFP4", "MXFP4", "MXFP8", "FP8", "FP8_DYNAMIC", "W8A8"):
        name = preset.lower()
        groups[name] = preset_name_to_scheme(preset, ["Linear" if preset == "W8A8" else name])
        layers[name] = linear(10, 64)
    run("compressed_mixed", layers, groups)
    run("compressed_w4a16", {"proj": linear(4, 256)}, {"all": preset_name_to_scheme("W4A16", ["Linear"])})
    groups = {name: preset_name_to_scheme(name, [name]) for name in ("mxfp6a16", "w3a16")}
    layers = {"mxfp6a16": linear(4, 64), "w3a16": linear(4, 256)}
    for bits in (2, 3, 5, 6, 7):
        weights = {"num_bits": bits, "strategy": "channel", "symmetric": False}
        groups[f"int{bits}"] = QuantizationScheme(targets=[f"int{bits}"], weights=weights)
        layers[f"int{bits}"] = linear(11, 9 + 8 * bits)
    run("compressed_widths", layers, groups)


def modelslim():
    """msmodelslim 26.1.0: its `LinearQuantizer`, saved by `AscendV1Saver`."""
    from unittest import mock

    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.core.quantizer.linear import LinearQConfig, LinearQuantizer
    from msmodelslim.ir import int4_per_token_sym
    from msmodelslim.ir.qal import QParam
    from msmodelslim.model import IModel

    def spec(dtype, scope, symmetric=True, method="minmax", **ext):
        return {"dtype": dtype, "scope": scope, "symmetric": symmetric, "method": method, "ext": ext}

    tokens, channels = spec("int8", "per_token"), spec("int8", "per_channel")
    fp8, fp4 = spec("mxfp8", "per_block"), spec("mxfp4", "per_block")
    kinds = {
        "static": (spec("int8", "per_tensor", False), channels),
        "dynamic": (tokens, channels),
        "w4a8_up_proj": (tokens, spec("int4", "per_channel")),
        "mxfp8": (fp8, fp8),
        "mxfp4": (fp4, fp4),
        "w4a8_mx": (fp8, fp4),
    }
    nothing = spec("float", "per_tensor", method="none")
    rarer = {
        "w8a16": (nothing, channels),
        "w8a16_asym": (nothing, spec("int8", "per_channel", False, "gptq")),
        "w8a16_groups": (nothing, spec("int8", "per_group", False, "gptq", group_size=32)),
        "mix": (spec("int8", "pd_mix", False), channels),
        "fp8": (spec("fp8_e4m3", "per_token"), spec("fp8_e4m3", "per_channel")),
        "w4a4": (tokens, spec("int4", "per_channel")),
        "w4a4_asym": (tokens, spec("int4", "per_channel", False, "gptq")),
    }
    files = [("mixed", kinds, False, 4), ("bfloat16", {"static": kinds["static"]}, True, 0)]
    for name, chosen, bfloat16, gigabytes in [*files, ("rarer", rarer, True, 0)]:
        model, decoded, x = torch.nn.ModuleDict({"lm_head": linear(2, 8)}), {}, torch.randn(4, 64)
        calls = {"input": x}
        for key, (inputs, weights) in chosen.items():
            quantizer = LinearQuantizer(LinearQConfig(act=inputs, weight=weights))
            quantizer.setup(linear(10, 64))
            quantizer(x)
            if key.startswith("w4a4"):  # only its trained quantizers offer INT4 inputs
                quantizer.input_quantizer.get_q_param = lambda: QParam(scheme=int4_per_token_sym, ext={})
            model[key] = quantizer.deploy()
            if key == "fp8":  # it rounds FP8 codes only as it saves them
                model[key].weight.data = model[key].weight.to(torch.float8_e4m3fn).float()
            with mock.patch("torch.nn.functional.linear") as product:  # gets the decoded operands
                model[key](x)
            calls[f"{key}.weight"], decoded[f"{key}.weight"] = product.call_args.args[:2]
        save(calls, FILES / f"modelslim_{name}.inputs.safetensors")
        folder = fresh(f"modelslim_{name}")
        with tempfile.TemporaryDirectory() as empty:
            config = AscendV1Config(save_directory=str(folder), part_file_size=gigabytes)
            saver = AscendV1Saver(model, config, mock.Mock(spec=IModel, model_path=empty))
            saver._global_torch_dtype_is_bf16 = bfloat16
            saver.post_run()
        expect(folder, decoded)


if __name__ == "__main__":
    families = {f.__name__: f for f in (gpt_oss, deepseek, modelopt, compressed_tensors, modelslim)}
    for family in sys.argv[1:] or families:
        torch.manual_seed(0)
        families[family]()
