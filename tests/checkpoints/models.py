"""Tiny transformers models, quantized and saved by compressed-tensors itself."""

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

IDS = torch.arange(24).view(2, 12)
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
ROUTED = {"num_experts": 11, "num_experts_per_tok": 11, "moe_intermediate_size": 128}


def tiny(kind="Llama", **options):
    cls = getattr(transformers, f"{kind}ForCausalLM")
    settings = SIZES | {"vocab_size": 32, "num_hidden_layers": 1, "initializer_range": 0.1} | options
    torch.manual_seed(0)
    return cls(cls.config_class(**settings, architectures=[cls.__name__], dtype="float32")).eval()


class SingleExperts(torch.nn.ModuleList):
    """A linear layer for each matrix of each expert, as checkpoints have them."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj.data, stacked.down_proj.data, strict=True):
            self.append(torch.nn.ModuleDict())
            for name, w in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True):
                self[-1][name] = torch.nn.Linear(*w.shape[::-1], bias=False)
                self[-1][name].weight.data = w.clone()

    def forward(self, x, index, weights):
        shares = x.new_zeros(len(x), len(self)).scatter(1, index, weights)
        ys = [e.down_proj(torch.nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self]
        return (torch.stack(ys, 1) * shares[..., None]).sum(1)


def _calibrate(layer, role, values):
    args = getattr(layer.quantization_scheme, "weights" if role == "weight" else "input_activations")
    found = {"global_scale": generate_gparam(values.min(), values.max())}
    if args is not None and not args.dynamic:
        rows, columns = args.block_structure or (1, args.group_size or values.shape[1])
        rows = len(values) if args.strategy == "tensor" else rows
        tiles = values.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        outer = found["global_scale"] if hasattr(layer, f"{role}_global_scale") else None
        found["scale"], found["zero_point"] = calculate_qparams(
            tiles.amin((1, 3)), tiles.amax((1, 3)), args, outer
        )
    for name, value in found.items():
        if (parameter := getattr(layer, f"{role}_{name}", None)) is not None:
            parameter.data = value.reshape(parameter.shape).to(parameter.dtype)


@torch.no_grad()
def compress(model, scheme, folder):
    """Save it, and return the logits that compressed-tensors computes with weights and inputs quantized."""
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = SingleExperts(layer.mlp.experts)
    seen = {}
    layers = [layer for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(seen.__setitem__) for layer in layers]
    model(IDS)
    for hook in hooks:
        hook.remove()
    scheme = preset_name_to_scheme(scheme, ["Linear"]) if isinstance(scheme, str) else scheme
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for layer in layers:
        _calibrate(layer, "weight", layer.weight.data)
        _calibrate(layer, "input", 0.8 * seen[layer][0].flatten(0, -2))  # so that static scales clip
    logits = model(IDS).logits
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    tensors = {name: value.clone().contiguous() for name, value in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(folder)
    return logits
