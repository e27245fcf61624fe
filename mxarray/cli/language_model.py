"""Loading a language model and choosing its layers, for `mxarray quantize` and `mxarray compare --model`."""

import glob
from pathlib import Path
from typing import Any

import torch

import mxarray as mx
from mxarray.cli import checkpoint
from mxarray.cli.arguments import CommandError
from mxarray.nn import selection
from mxarray.nn.weights import is_experts

WINDOW = 512


def load(option: str, name: str, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """The tokenizer and the floating-point model.

    A quantized checkpoint is decoded to `dtype`. With `"auto"` it is refused, as it has no such dtype.
    """
    try:
        import transformers
    except ImportError as error:
        raise CommandError(f"{option} needs transformers. Install mxarray's models extra.") from error
    try:
        source = checkpoint.quantized_source(name)
        if source is not None and isinstance(dtype, str):
            raise ValueError("it is already quantized. Give the model that it was made from.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if source is not None and not isinstance(dtype, str):
            return tokenizer, checkpoint.decoded_model(source, dtype)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False
        )
        return tokenizer, model.eval()
    except Exception as error:  # transformers, the hub client and safetensors each have their own
        raise CommandError(f"cannot load {option} {name} as a causal language model: {error}") from error


def layers(model: Any, include: list[str] | None, exclude: list[str], experts_first: bool) -> list[str]:
    """By default all but the head and routers, or with `experts_first` only the experts, if there are any."""
    try:
        names = selection.selected(model, include or "*", exclude)
    except ValueError as error:
        message = str(error).removeprefix("nn.convert: ")
        raise CommandError(
            message.replace("include=", "--include ").replace("exclude=", "--exclude ")
        ) from error
    if include:
        return names
    routed = [name for name in names if experts_first and is_experts(model.get_submodule(name))]
    names = routed or [
        name
        for name in names
        if model.get_submodule(name) is not model.get_output_embeddings()
        and not selection.is_router(model, name)
    ]
    if not names:
        raise CommandError("this model has no layer to quantize but its head and routers.")
    return names


def patterns(names: list[str]) -> list[str]:
    return [glob.escape(name) for name in names]


def text(option: str, path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {option} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CommandError(
            f"{option} {path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from error


def token_ids(tokenizer: Any, text: str, count: int) -> torch.Tensor:
    # Far more characters than any tokenizer needs for them, so that a long file costs no more time.
    return torch.tensor(tokenizer(text[: 64 * count], verbose=False)["input_ids"][:count], dtype=torch.int64)


def windows(model: Any, ids: torch.Tensor) -> list[torch.Tensor]:
    longest = min(WINDOW, getattr(model.config, "max_position_embeddings", None) or WINDOW)
    return [window[None] for window in ids.split(longest) if len(window) > 1]


def without_tiles(recipe: mx.Recipe) -> mx.Recipe:
    """NVFP4's tiles let both products of training share a weight's codes. A server has 1 x 16 blocks."""
    weights = recipe.forward.rhs
    if not (isinstance(weights, mx.Quantizer) and weights.format == mx.nvfp4_2d):
        return recipe
    return recipe.replace(forward=recipe.forward.replace(rhs=weights.replace(format=mx.nvfp4)))
