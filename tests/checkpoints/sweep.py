"""Loads every causal language model that transformers can build from a tiny config, from FP8 files.

The files are transformers' own, with each matrix quantized where it lies. The oracle is transformers' model
of the decoded files. `python -m tests.checkpoints.sweep [MODEL_TYPE ...]` fails if a model differs from it.
"""

import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import mxarray as mx
from tests.nn.sweep import logits, main

WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel"}
GROUP = {"targets": ["Linear"], "weights": WEIGHTS}
SCHEME = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": {"all": GROUP}}


def check(model, folder):
    """The outcome, which is "equal", "warned", "refused" or "DIFFERENT", and its details."""
    try:
        model.save_pretrained(folder)
    except RuntimeError:
        return "not built", "transformers cannot save it"
    file, config = folder / "model.safetensors", folder / "config.json"
    floats, codes = {name: w.clone() for name, w in load_file(file).items()}, {}
    for name, w in floats.items():
        is_matrix = w.ndim == 2 or (w.ndim == 3 and "put_linear" in name)
        if (
            is_matrix
            and re.search(r"\.\d+\..*\.weight$", name)
            and not re.search(r"embed|router|\.gate\.", name)
        ):
            scale = w.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
            codes |= {name: (w / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
            floats[name] = codes[name].float() * scale
    save_file(floats, file)
    wanted = logits(type(model).from_pretrained(folder, disable_mmap=True))
    save_file(floats | codes, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": SCHEME}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = logits(mx.nn.from_pretrained(folder))
        except (ValueError, RuntimeError) as error:
            if not str(error).startswith("nn."):
                raise
            return "refused", str(error)
    if not (error := (found - wanted).norm() / wanted.norm()) < 1e-4:
        return "DIFFERENT", f"by {error:.2g}"
    said = {str(each.message) for each in caught if str(each.message).startswith("nn.")}
    return "warned" if said else "equal", " | ".join(said)


def check_in_new_folder(model):
    with tempfile.TemporaryDirectory() as folder:
        return check(model, Path(folder))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    sys.exit(main(sys.argv[1:], check_in_new_folder, "DIFFERENT"))
