"""Quantize a language model's weights, and write a checkpoint that servers load."""

import argparse
import re
import sys
import time
import warnings
from pathlib import Path

import mxarray as mx
from mxarray.checkpoints.writing import WRITERS
from mxarray.cli import language_model, model_report, tuning
from mxarray.cli.arguments import CommandError, Once, output_file, positive_int
from mxarray.nn import saving
from mxarray.nn.projecting import needs_variables
from mxarray.nn.weights import weights_of

_RECIPES = {name: each for name, each in vars(mx.recipes).items() if isinstance(each, mx.Recipe)}
_EIGHT_BITS = {"compressed-tensors": "fp8_channel", "modelslim": "int8"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a causal language model: a folder, or a name on the hub"
    )
    parser.add_argument(
        "--recipe",
        required=True,
        action=Once,
        nargs="+",
        choices=list(_RECIPES),
        metavar="R",
        help="one of mx.recipes, such as nvfp4_w4a16, fp8_channel, int8 or w4a16, or with --bits several",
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
    data = parser.add_argument_group("with data")
    data.add_argument(
        "--calibrate",
        action=Once,
        nargs="?",
        const=True,
        type=Path,
        metavar="TEXT",
        help="round by GPTQ and set static scales, on this UTF-8 file (default: Python's pydoc topics)",
    )
    data.add_argument(
        "--bits", action=Once, type=_bits, metavar="B", help="mix recipes, within B bits per weight"
    )
    data.add_argument(
        "--tokens",
        action=Once,
        type=positive_int,
        metavar="T",
        help=f"how many to use (default: {tuning.TOKENS})",
    )
    data.add_argument(
        "--plot", action=Once, type=output_file, metavar="FILE", help="KL against bits: .png, .svg or .pdf"
    )


def _bits(text: str) -> float:
    try:
        if 0 < float(text) <= 64:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number above 0 and up to 64, got {text!r}")


def _recipes(options: argparse.Namespace, format: str) -> dict[str, mx.Recipe]:
    names = list(dict.fromkeys(options.recipe))
    if options.bits is None and len(names) > 1:
        raise CommandError("several recipes need --bits, which chooses among them.")
    if options.bits is None and options.calibrate is None and (options.tokens or options.plot):
        raise CommandError("--tokens and --plot need --calibrate or --bits.")
    if options.calibrate is None and (static := [name for name in names if needs_variables(_RECIPES[name])]):
        raise CommandError(f"--recipe {static[0]} has static scales, so it needs --calibrate.")
    names += [_EIGHT_BITS[format]] * (options.bits is not None and len(names) == 1)
    return {name: _fused(_RECIPES[name]) for name in names}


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
    text = re.sub(r"^nn\.\w+: ", "", str(message)).replace("got bits=", "got --bits ")
    return re.sub(r"mx\.recipes\.(\w+)", r"--recipe \1", text)


def run(options: argparse.Namespace) -> None:
    out, format, start = options.out.expanduser(), options.format or "compressed-tensors", time.perf_counter()
    _check_out(options.model, out)
    recipes, shard_size = _recipes(options, format), options.max_shard_size or "5GB"
    figure = None if options.plot is None else model_report.new_figure(options.plot, (6, 4))
    tokenizer, model = language_model.load("MODEL", options.model, "auto")
    names = language_model.layers(model, options.include, options.exclude or [], experts_first=False)
    size, tuned = sum(parameter.nbytes for parameter in model.parameters()), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            for recipe in reversed(recipes.values()):  # before any long work
                converted = mx.nn.convert(model, recipe, language_model.patterns(names))
                saving.check_beforehand(converted, format, shard_size)
            if options.bits is not None or options.calibrate is not None:
                converted = (tuned := tuning.tuned(options, tokenizer, model, recipes, names)).model
            mx.nn.save_pretrained(
                converted, out, format, tokenizer=tokenizer, max_shard_size=shard_size, progress=True
            )
        except (ValueError, ImportError) as error:
            raise CommandError(_for_the_shell(error)) from error
        except OSError as error:
            raise CommandError(f"cannot write --out {out}: {error.strerror or error}.") from error
    for message in dict.fromkeys(_for_the_shell(warning.message) for warning in caught):
        print("mxarray: warning:", message, file=sys.stderr)
    quantized = [weight for weight in weights_of(converted) if weight.rule is not None]
    share = sum(weight.held.shape.numel() for weight in quantized) / model.num_parameters()
    written = sum(file.stat().st_size for file in out.glob(f"{WRITERS[format].stem}*.safetensors"))
    count = len({weight.layer for weight in quantized})
    print(f"Quantized {count} layers with {' and '.join(recipes)}, {share:.0%} of the weights.")
    if any(isinstance(recipe.forward.rhs, mx.Fused) for recipe in recipes.values()):
        print("q, k and v share the scale of the whole tensor, and so do gate and up, as vLLM needs.")
    print(
        *([] if tuned is None else tuned.lines),
        f"Wrote {out} as {format}: {written / 1e6:.1f} MB from {size / 1e6:.1f} MB, in "
        f"{time.perf_counter() - start:.0f} s.",
        sep="\n",
    )
    if tuned is not None and figure is not None:
        tuned.plot(figure, options)
