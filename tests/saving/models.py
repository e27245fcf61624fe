"""Tiny transformers models, and what the tests of saving share."""

import warnings

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import mxarray as mx

SIZES = {
    "vocab_size": 32,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
OWN = {
    "Llama": {"attention_bias": True, "tie_word_embeddings": True},
    "Mixtral": EXPERTS,
    "GraniteMoe": EXPERTS,
    "GptOss": EXPERTS,
    "Llama4": EXPERTS | {"intermediate_size_mlp": 128, "head_dim": 64},
    "Qwen2Moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}
IDS = torch.arange(24).view(2, 12)
LAYERS = ["*_proj", "*experts"]


def tiny(family="Llama", **sizes):
    """Its matrices differ in size, as their scales then do."""
    torch.manual_seed(0)
    cls = getattr(transformers, "GPT2LMHeadModel" if family == "GPT2" else f"{family}ForCausalLM")
    model = cls(cls.config_class(**SIZES | OWN.get(family, {}) | sizes)).eval()
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.04 + 0.04 * torch.rand(()).item())
    return model


def publish(folder, model):
    """With a tokenizer of single letters, as a model on the hub."""
    letters = tokenizers.models.BPE(
        {letter: i for i, letter in enumerate("? abcdefghijklmnopqrstuvwxyz")}, []
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder


def converted(model, recipe, frozen=False, ids=IDS):
    """Every layer but the head and routers, after one step in which static scales see data."""
    include = [each for each in LAYERS if any(name.endswith(each[1:]) for name, _ in model.named_modules())]
    low = mx.nn.convert(model, recipe, include)
    low.train()(ids, labels=ids).loss.backward()
    return (mx.nn.convert(low, recipe, include, frozen=True) if frozen else low).eval()


def save(model, folder, *arguments, **options):
    """Any warning is an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "nn.save_pretrained")
        mx.nn.save_pretrained(model, folder, *arguments, **options)
    return folder


def stored(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@torch.no_grad()
def logits(model):
    return model(IDS).logits
