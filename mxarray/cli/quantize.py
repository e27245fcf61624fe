"""Quantize a language model's weights, and write a checkpoint that servers load."""

import argparse
import glob
import re
import sys
import time
import warnings
from pathlib import Path

import mxarray as mx
from mxarray.checkpoints.writing import WRITERS
from mxarray.cli import language_model
from mxarray.cli.arguments import CommandError, Once
from mxarray.nn.weights import weights_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a causal language model: a folder, or a name on the hub"
    )
    parser.add_argument(
        "--recipe",
        required=True,
        action=Once,
        choices=mx.recipes.__all__,
        metavar="R",
        help="one of mx.recipes, such as nvfp4_w4a16, fp8_channel, int8, w4a16 or mxfp8",
    )
    parser.add_argument(
        "--out", required=True, action=Once, type=Path, metavar="DIR", help="the folder to write"
    )
    parser.add_argument("--format", action=Once, choices=list(WRITERS), help="default: compressed-tensors")
    for flag, default in (
        ("--include", "all linear layers and experts but the head and routers"),
        ("--exclude", "none"),
    ):
        parser.add_argument(
            flag,
            nargs="+",
            action="extend",
            metavar="PATTERN",
            help=f"glob patterns of layers (default: {default})",
        )
    parser.add_argument(
        "--max-shard-size",
        action=Once,
        metavar="SIZE",
        help="the size of a file, such as 500MB (default: 5GB)",
    )


def _check_out(source: str, out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise CommandError(f"--out needs a folder, but {out} is a file.")
    if out.exists() and Path(source).exists() and out.samefile(source):
        raise CommandError(f"--out {out} would replace the model's own weights. Choose another folder.")


def _fused(recipe: mx.Recipe) -> mx.Recipe:
    """No training has fitted the weights to separate scales, so they can be as a server needs them."""
    weights = recipe.forward.rhs
    if not isinstance(weights, mx.Quantizer) or weights != mx.Quantizer(format := weights.format):
        return recipe
    has_whole_scale = "tensor" in (format.block, format.outer)
    return recipe.replace(forward=recipe.forward.replace(rhs=mx.Fused(format))) if has_whole_scale else recipe


def _for_the_shell(message: object) -> str:
    def preset(match: re.Match[str]) -> str:
        return f"--recipe {match[1]}" if match[1] in mx.recipes.__all__ else f"{match[0]}, from Python"

    return re.sub(r"mx\.recipes\.(\w+)", preset, str(message).removeprefix("nn.save_pretrained: "))


def run(options: argparse.Namespace) -> None:
    out, format, start = options.out.expanduser(), options.format or "compressed-tensors", time.perf_counter()
    _check_out(options.model, out)
    tokenizer, model = language_model.load("MODEL", options.model, "auto")
    names = language_model.layers(model, options.include, options.exclude or [], experts_first=False)
    recipe = _fused(getattr(mx.recipes, options.recipe))
    size = sum(parameter.nbytes for parameter in model.parameters())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            converted = mx.nn.convert(model, recipe, [glob.escape(name) for name in names])
            shard_size = options.max_shard_size or "5GB"
            mx.nn.save_pretrained(
                converted, out, format, tokenizer=tokenizer, max_shard_size=shard_size, progress=True
            )
        except ValueError as error:
            raise CommandError(_for_the_shell(error)) from error
        except OSError as error:
            raise CommandError(f"cannot write --out {out}: {error.strerror or error}.") from error
    for warning in caught:
        print("mxarray: warning:", _for_the_shell(warning.message), file=sys.stderr)
    covered = sum(weight.held.numel() for weight in weights_of(converted) if weight.rule is not None)
    share = covered / model.num_parameters()
    written = sum(file.stat().st_size for file in out.glob(f"{WRITERS[format].stem}*.safetensors"))
    print(f"Quantized {len(names)} layers with {options.recipe}, {share:.0%} of the weights.")
    if isinstance(recipe.forward.rhs, mx.Fused):
        print("q, k and v share the scale of the whole tensor, and so do gate and up, as vLLM needs.")
    print(
        f"Wrote {out} as {format}: {written / 1e6:.1f} MB from {size / 1e6:.1f} MB, in "
        f"{time.perf_counter() - start:.0f} s."
    )
