"""Converts every causal language model that transformers can build from a tiny config.

`python -m tests.nn.sweep [MODEL_TYPE ...]` prints a line for each, and fails if any is silently unquantized.
"""

import collections
import contextlib
import copy
import re
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import mxarray as mx

EXACT = mx.Recipe(*[mx.Dot(None, None)] * 3)
IDS = torch.arange(3, 27).view(2, 12)
MOST_PARAMETERS = 200_000_000

SIZES = {
    r"(hidden_size|d_model|n_embd|emb_dim|(word_)?embed_(proj_)?dim|embedding_(size|dim)|dim)": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_inner|n_inner|d_ff|dff|dim_ff|feed_forward_size).*": 64,
    r"((n|num)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads)": 2,
    r"(head_dim|d_head|dim_head|v_head_dim|kv_channels|.*lora_rank)": 32,
    r"(qk_rope_head_dim|qk_nope_head_dim)": 32,
    r"rotary_dim": 16,
    r"(num_local_experts|num_experts|n_routed_experts|moe_num_experts)": 4,
    r"(num_experts_per_tok(en)?|moe_topk|moe_top_k|top_k_experts|moe_k)": 2,
    r"(n_group|num_(expert_)?group|n_shared_experts|topk_group|first_k_dense_replace|num_dense_layers)": 1,
    r"(vocab_size|vocab_size_per_layer_input)": 128,
    r"(max_position_embeddings|n_positions|max_seq_len)": 64,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
}
LAYERS = r"(num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth)"
OWN_SETTINGS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 8},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "qwen4_exp_text": {"index_n_heads": 2, "index_kv_heads": 1, "index_head_dim": 64},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
}


def shrunk(config, layers, sizes):
    """The keywords of a small config like this one."""
    changes = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = type(value)(**shrunk(value, layers, sizes))
        elif type(value) is int and re.fullmatch(LAYERS, name):
            changes[name] = min(value, layers)
        elif size := next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None):
            if type(value) is int:
                changes[name] = min(value, size)
            elif value is None and re.search("experts|^head_dim|key_value_heads", name):
                changes[name] = size
    return changes


def attempts(kind):
    default = transformers.AutoConfig.for_model(kind)
    if kind in OWN_SETTINGS:
        yield lambda: type(default)(**shrunk(default, 4, SIZES) | OWN_SETTINGS[kind])
    no_heads = {pattern: size for pattern, size in SIZES.items() if "head" not in pattern}
    only_counts = {pattern: size for pattern, size in no_heads.items() if "hidden_size|" not in pattern[:14]}
    for layers, sizes in [(4, SIZES), (4, no_heads), (8, SIZES), (100, SIZES), (2, only_counts)]:
        yield lambda layers=layers, sizes=sizes: type(default)(**shrunk(default, layers, sizes))


def logits(model):
    torch.manual_seed(0)
    with torch.no_grad():
        return model(IDS, use_cache=False).logits


def build(kind):
    """A model that runs, or None."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for config in attempts(kind):
            with contextlib.suppress(Exception):
                with torch.device("meta"):
                    size = transformers.AutoModelForCausalLM.from_config(config()).num_parameters()
                if size < MOST_PARAMETERS:
                    torch.manual_seed(0)
                    model = transformers.AutoModelForCausalLM.from_config(config()).float().eval()
                    for parameter in model.parameters():
                        if parameter.ndim > 1 and not 1e-4 < parameter.std() < 10:  # zeros, or never set
                            torch.nn.init.normal_(parameter, std=0.02)
                    if logits(model).isfinite().all() and logits(model).any():
                        return model
    return None


class FloatProducts(torch.overrides.TorchFunctionMode):
    """Notes each weight that reaches one of torch's products, which no quantized layer lets it do."""

    def __init__(self, model):
        super().__init__()
        self.names = {
            p.untyped_storage().data_ptr(): n
            for n, p in model.named_parameters()
            if p.ndim > 1 and "bias" not in n
        }
        self.found = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if re.search(r"mm$|matmul|linear|einsum|conv\d|attention", getattr(func, "__name__", "")):
            plain = [
                x
                for x in torch.utils._pytree.tree_leaves(args)
                if type(x) in (torch.Tensor, torch.nn.Parameter)
            ]
            self.found |= {self.names.get(x.untyped_storage().data_ptr()) for x in plain} - {None}
        return func(*args, **(kwargs or {}))


def is_named(name, messages):
    name = name.removesuffix(".weight")
    return any(spelling in messages for spelling in (name, re.sub(r"(?<=\.)\d+(?![^.])", "*", name)))


def check(model):
    """The outcome, which starts with "converted", "named", "refused" or "SILENT", and its details."""
    expected, said = logits(model), set()
    for frozen in (False, True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                exact, low = (
                    mx.nn.convert(copy.deepcopy(model), r, frozen=frozen) for r in (EXACT, mx.recipes.mxfp4)
                )
                found, changed = logits(exact), logits(low)
                with FloatProducts(low) as products:
                    logits(low)
                in_float = [
                    row.layer
                    for row in mx.nn.summary(low, IDS, use_cache=False).rows
                    if row.ran in ("float", "both")
                ]
            except (ValueError, RuntimeError) as error:
                if not str(error).startswith("nn.convert"):
                    raise
                return "refused", str(error)
        said |= {str(warning.message) for warning in caught if str(warning.message).startswith("nn.convert")}
        if silent := [name for name in (*products.found, *in_float) if not is_named(name, " ".join(said))]:
            return "SILENT", f"{silent} ran in floating point"
        if not (found - expected).norm() <= 1e-4 * expected.norm() < (changed - expected).norm():
            return (
                "SILENT",
                f"errors of {[float((y - expected).norm() / expected.norm()) for y in (found, changed)]}",
            )
    return "named" if said else "converted", " | ".join(
        sorted(message.split(". ")[0][12:] for message in said)
    )


def main(kinds, check=check, fault="SILENT"):
    """Prints each model's outcome. True if a check raised, or its outcome was `fault`."""
    transformers.logging.set_verbosity_error()
    counts = collections.Counter()
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            outcome, details = ("not built", "") if (model := build(kind)) is None else check(model)
        except Exception as error:
            outcome, details = "FAILED", repr(error)
        counts[outcome] += 1
        print(f"{kind}: {outcome} {details}", flush=True)
    print(dict(counts))
    return counts[fault] + counts["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
