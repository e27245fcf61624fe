"""Measure each recipe's accuracy, memory and time on one expert layer, or its loss in a whole model."""

import argparse
from pathlib import Path

import torch

import mxarray as mx
from mxarray.cli import devices, measures, model, model_report, steps
from mxarray.cli.arguments import CommandError, Once, output_file, positive_int, write_json
from mxarray.cli.checkpoint import read_tensor
from mxarray.cli.layer import Layer, checkpoint_weights, layer_around, synthetic_weights
from mxarray.cli.table import table

_BUILT_IN_SHAPE = (8, 512, 512)
_BUILT_IN_TOKENS = 1024
_CHECKPOINT_TOKENS = 4096
_REPEATS = 5
_LAYER_OPTIONS = ("weights", "tensor", "stored", "repeats")
_MODEL_OPTIONS = ("attention", "kv_cache", "text", "include", "dtype", "json", "plot")
_HEADER = ("recipe", "y SNR", "dx SNR", "dw SNR", "saved bytes", "of bf16", "step", "vs unquantized")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices.add_argument(parser)
    parser.add_argument(
        "--weights",
        action=Once,
        metavar="FILE_OR_HUB_ID",
        help="a safetensors file, a folder of them or a hub id (default: a built-in synthetic layer)",
    )
    parser.add_argument("--tensor", action=Once, metavar="NAME", help="the 2-D or 3-D tensor of --weights")
    parser.add_argument(
        "--stored",
        action=Once,
        choices=("NK", "KN"),
        help="the tensor is [G,N,K] or [G,K,N], for K inputs and N outputs (default: NK, as in nn.Linear)",
    )
    parser.add_argument(
        "--recipe",
        action="extend",
        nargs="+",
        choices=mx.recipes.__all__,
        metavar="NAME",
        help="one or more of %(choices)s (default: all, or none with --attention or --kv-cache)",
    )
    parser.add_argument(
        "--tokens",
        action=Once,
        type=positive_int,
        metavar="T",
        help=f"rows of the input (default: {_BUILT_IN_TOKENS}, {_CHECKPOINT_TOKENS} with --weights, "
        "512 with --model)",
    )
    parser.add_argument(
        "--repeats",
        action=Once,
        type=positive_int,
        metavar="R",
        help=f"timed runs of each step (default: {_REPEATS})",
    )
    whole = parser.add_argument_group("a whole language model")
    whole.add_argument("--model", action=Once, metavar="ID", help="a hub id or a folder")
    whole.add_argument(
        "--text", action=Once, type=Path, metavar="FILE", help="UTF-8 (default: Python's pydoc topics)"
    )
    whole.add_argument(
        "--include",
        action="extend",
        nargs="+",
        metavar="GLOB",
        help="the layers to convert (default: the experts)",
    )
    whole.add_argument(
        "--attention",
        action="extend",
        nargs="+",
        choices=mx.attention_recipes.__all__,
        metavar="NAME",
        help="a row for each of these attention recipes: %(choices)s",
    )
    whole.add_argument(
        "--kv-cache",
        action="extend",
        nargs="+",
        choices=model.CACHE_FORMATS,
        metavar="FORMAT",
        help="a row for each of these formats of the keys and values: %(choices)s",
    )
    whole.add_argument("--dtype", action=Once, choices=("bfloat16", "float32"), help="(default: bfloat16)")
    whole.add_argument(
        "--json", action=Once, type=output_file, metavar="FILE", help="write every figure here"
    )
    whole.add_argument("--plot", action=Once, type=output_file, metavar="FILE", help="a .png, .svg or .pdf")


def run(options: argparse.Namespace) -> None:
    unused = _MODEL_OPTIONS if options.model is None else _LAYER_OPTIONS
    for option in unused:
        if getattr(options, option) is not None:
            raise CommandError(
                f"--{option.replace('_', '-')} {'needs' if options.model is None else 'cannot go with'} "
                "--model."
            )
    names = list(dict.fromkeys(options.recipe or mx.recipes.__all__))
    if options.recipe is None and (options.attention or options.kv_cache):
        if options.include is not None:
            raise CommandError("--include chooses the layers of a recipe, so here it needs --recipe.")
        names = []
    device = devices.opened(options.device)
    try:
        (_run_layer if options.model is None else _run_model)(options, names, device)
    except torch.OutOfMemoryError as error:
        raise CommandError(
            f"compare ran out of memory on {device}. Use fewer --tokens or smaller weights. {error}"
        ) from error


def _name_device(options: argparse.Namespace, device: torch.device, width: int) -> None:
    if options.device is not None:
        print(f"{'Device:':{width}} {device} ({devices.name_of(device)})")


def _run_model(options: argparse.Namespace, names: list[str], device: torch.device) -> None:
    figure = None if options.plot is None else model_report.new_figure(options.plot)
    report = model.measure(options, names, device)
    _name_device(options, device, 0)
    print(model_report.text(report))
    if options.json is not None:
        write_json(options.json, model_report.as_json(report))
    if figure is not None:
        model_report.plot(report, figure, options.plot)


def _run_layer(options: argparse.Namespace, names: list[str], device: torch.device) -> None:
    origin, layer = _layer(options)
    _name_device(options, device, 12)
    print(_description(origin, layer), end="\n\n", flush=True)
    there = layer.to(device)
    quantized = {name: steps.quantized(there, getattr(mx.recipes, name)) for name in names}
    cells = _accuracy_and_memory(layer, quantized)

    if device.type == "cpu":
        product, by_dtype = steps.GROUPED_MM, measures.baselines(layer)
        place, against = f"{torch.get_num_threads()} CPU threads", f"the faster {product}"
    else:
        product, step = steps.accelerator_baseline(there)
        by_dtype, place, against = {"bfloat16": step}, str(device), f"the {product}"
    plain = {f"unquantized {dtype}": step for dtype, step in by_dtype.items()}
    repeats = options.repeats or _REPEATS
    seconds = measures.median_seconds(plain | quantized, repeats, device)
    baseline = min(seconds[name] for name in plain)
    rows = [
        [name, *cells[name], _milliseconds(seconds[name]), f"{seconds[name] / baseline:.2f}x"]
        for name in quantized
    ]
    print(table(_HEADER, rows), end="\n\n")
    elsewhere = "" if device.type == "cpu" else " on the CPU"
    print(f"SNR: output, input gradient and weight gradient against unquantized float32{elsewhere}.")
    print(f"Saved: held for backward, and as a share of x and w in bfloat16 ({_input_bytes(layer):,} bytes).")
    print(f"Step: forward and backward, median of {repeats} on {place},")
    print(f"  against {against} step:", end=" ")
    print(", ".join(f"{name} {_milliseconds(seconds[name])}" for name in plain), end=".\n")
    if product == steps.GROUPED_MM and steps.needs_padding(layer):
        print("  torch._grouped_mm refuses this K or N, so its operands were zero-padded to multiples of 8.")


def _layer(options: argparse.Namespace) -> tuple[str, Layer]:
    """Where the weights come from, and the layer."""
    if options.weights is None:
        for option in ("tensor", "stored"):
            if getattr(options, option) is not None:
                raise CommandError(f"--{option} describes a checkpoint, so it needs --weights.")
        w = synthetic_weights(*_BUILT_IN_SHAPE)
        return "synthetic (built-in, Gaussian)", layer_around(w, options.tokens or _BUILT_IN_TOKENS)
    stored = options.stored or "NK"
    tensor = read_tensor(options.weights, options.tensor)
    decoded = ""
    if isinstance(tensor, mx.QuantizedTensor):
        decoded, tensor = f", decoded from {tensor.format}", mx.dequantize(tensor, torch.bfloat16)
    w = checkpoint_weights(options.tensor, tensor, stored)
    axes = ",".join(f"G{stored}"[-tensor.ndim :])
    origin = f"{options.tensor} of {options.weights}, {list(tensor.shape)} read as [{axes}]{decoded}"
    if tensor.dtype != w.dtype:
        origin += f", rounded from {str(tensor.dtype).removeprefix('torch.')} to bfloat16"
    return origin, layer_around(w, options.tokens or _CHECKPOINT_TOKENS)


def _description(origin: str, layer: Layer) -> str:
    experts, k, n = layer.w.shape
    counts = layer.groups.counts.tolist()
    routing = (
        f"synthetic and skewed; {counts.count(0)} experts are empty, the busiest has {max(counts)} tokens"
    )
    return (
        f"Weights:     {origin}\n"
        "Activations: synthetic (Gaussian inputs and output gradients)\n"
        f"Layer:       G={experts}, K={k}, N={n}, T={len(layer.x)}, bfloat16\n"
        f"Routing:     {routing if experts > 1 else 'none; one expert takes every token'}"
    )


def _accuracy_and_memory(layer: Layer, quantized: dict[str, steps.Step]) -> dict[str, list[str]]:
    exact = steps.exact(layer)()
    cells = {}
    for name, step in quantized.items():
        results, saved = measures.run_counting_saved_bytes(step)
        ratios = [f"{measures.snr(*pair):.1f} dB" for pair in zip(exact, results, strict=True)]
        cells[name] = [*ratios, f"{saved:,}", f"{saved / _input_bytes(layer):.3f}"]
    return cells


def _input_bytes(layer: Layer) -> int:
    return layer.x.nbytes + layer.w.nbytes


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"
