"""The peak memory and the time of `mx.nn.from_pretrained`, each in a new process. Needs Linux."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import mxarray as mx
from benchmarks import harness

CASES = [
    ("Llama", "nvfp4_w4a16_fused", "compressed-tensors"),
    ("Llama", "w4a16", "compressed-tensors"),
    ("Qwen3Moe", "nvfp4_w4a16_fused", "compressed-tensors"),
    ("Qwen3Moe", "fp8_blockwise", "compressed-tensors"),
    ("Qwen3Moe", "int4_w4a8", "modelslim"),
]

# The peak counts mapped pages of files too. The imports include the module of the model's class.
_PROGRAM = """
import re, sys, time
import transformers
import mxarray as mx

def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

getattr(transformers, sys.argv[2])
transformers.logging.disable_progress_bar()
before, start = resident("VmRSS"), time.perf_counter()
model = mx.nn.from_pretrained(sys.argv[1])
print(resident("VmHWM") - before, time.perf_counter() - start)
"""


def peak_and_seconds(folder: str | Path, architecture: str) -> tuple[float, float]:
    peak, seconds = subprocess.check_output([sys.executable, "-c", _PROGRAM, folder, architecture]).split()
    return float(peak), float(seconds)


def _model(kind: str, options: harness.Options) -> torch.nn.Module:
    """Its embedding is small, so that packed weights are nearly all of the checkpoint."""
    cls, width = getattr(transformers, f"{kind}ForCausalLM"), 128 if options.tiny else 1024
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 24}
    if kind != "Llama":
        sizes |= {"num_experts": 32, "moe_intermediate_size": max(width // 2, 128), "num_hidden_layers": 8}
    sizes |= {"num_hidden_layers": 1} if options.tiny else {}
    config = cls.config_class(vocab_size=1024, num_attention_heads=8, num_key_value_heads=8, **sizes)
    model: torch.nn.Module = cls._from_config(config, dtype=torch.bfloat16)
    return model


def measure(options: harness.Options) -> harness.Report:
    rows = []
    for kind, recipe, format in CASES[2:3] if options.tiny else CASES:
        with tempfile.TemporaryDirectory() as folder:
            layers = "*_proj" if kind == "Llama" else "*experts"
            model = mx.nn.convert(_model(kind, options), getattr(mx.recipes, recipe), layers)
            mx.nn.save_pretrained(model, folder, format)
            del model
            size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
            peak, seconds = peak_and_seconds(folder, f"{kind}ForCausalLM")
        cells = [f"{size / 1e6:.0f} MB", f"{peak / 1e6:.0f} MB", harness.at_most(peak / size, 1.3)]
        rows.append([f"{kind}, {recipe}, {format}", *cells, f"{seconds:.1f} s"])
    header = ["checkpoint", "size", "peak beyond the imports", "of the size", "time"]
    return harness.Report("Loading a quantized model, one run each", header, rows)


if __name__ == "__main__":
    harness.main(measure)
