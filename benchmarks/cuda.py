"""The cuda kernels against a copy, against torchao under `torch.compile`, and against a bfloat16 step."""

import functools
import statistics
import sys
from collections.abc import Callable

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.cli import machine, steps
from mxarray.cli.layer import Layer, layer_around, synthetic_weights

DEVICE = torch.device("cuda")
FORMATS = [mx.mxfp8, mx.mxfp6_e2m3, mx.mxfp4, mx.nvfp4]
AXES = {"rows": [-1], "columns": [-2], "both": [-1, -2]}
RECIPES = ["mxfp8", "w4a8", "mxfp4", "nvfp4"]

_CALLS = 10


def _captured(function: Callable[[], object]) -> Callable[[], object]:
    function()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def seconds(options: harness.Options, **work: Callable[[], object]) -> dict[str, float]:
    """The card's median time for each function. A CUDA graph replays it, so Python's time is left out."""
    replays = {name: _captured(function) for name, function in work.items()}
    samples: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(options.repeats):
        for name, replay in replays.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            replay()  # keeps the card busy while the timed ones are queued
            start.record()
            for _ in range(_CALLS):
                replay()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1e3 / _CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def _microseconds(time: float) -> str:
    return f"{time * 1e6:.0f} us"


def _matrix(options: harness.Options) -> torch.Tensor:
    """Several times as large as a card's cache."""
    return torch.randn(options.size(16384), options.size(8192), dtype=torch.bfloat16, device=DEVICE)


def quantizing(options: harness.Options) -> harness.Report:
    x, rows = _matrix(options), []
    copy = functools.partial(torch.empty_like(x).copy_, x)
    for format in FORMATS:
        for name, axes in AXES.items():
            work = functools.partial(mx.quantize_many, x, [(format, axis) for axis in axes])
            with mx.backend("cuda"):
                moved = x.nbytes * (1 + format.is_two_level) + sum(q.nbytes for q in work())
                times = seconds(options, copy=copy, quantize=work)
            ours, copied = moved / times["quantize"], 2 * x.nbytes / times["copy"]
            rates = (f"{rate / 1e9:.0f} GB/s" for rate in (ours, copied))
            share = harness.at_least(100 * ours / copied, 75, "%")
            rows.append([f"{format}, {name}", _microseconds(times["quantize"]), *rates, share])
    title = f"Quantize {x.shape[0]}x{x.shape[1]} bfloat16. Bytes read and written; NVFP4 reads twice"
    return harness.Report(title, ["work", "time", "quantize", "copy_", "quantize / copy_"], rows)


def against_torchao(options: harness.Options) -> harness.Report:
    from benchmarks.quantize import TORCHAO_ELEMENTS, with_torchao  # only this table needs torchao

    x, compiled, rows = _matrix(options), torch.compile(with_torchao, fullgraph=True, dynamic=False), []
    for format, element in TORCHAO_ELEMENTS.items():
        for axis in (-1, -2):
            with mx.backend("cuda"):
                times = seconds(
                    options,
                    mxarray=functools.partial(mx.quantize, x, format, axis),
                    torchao=functools.partial(compiled, x, element, axis),
                )
            ratio = f"{times['torchao'] / times['mxarray']:.2f}x"
            rows.append([f"{format}, axis {axis}", *map(_microseconds, times.values()), ratio])
    header = ["work", "mxarray", "compiled to_mx", "to_mx / mxarray"]
    return harness.Report(f"Quantize {x.shape[0]}x{x.shape[1]} bfloat16", header, rows)


def _bfloat16_step(layer: Layer) -> Callable[[], object]:
    """Before sm_90, `torch._grouped_mm` reads the sizes on the host, so there each expert is one product."""
    if DEVICE.type != "cuda" or torch.cuda.get_device_capability()[0] in (9, 10):
        return steps.unquantized(layer)["bfloat16"]
    counts = layer.groups.counts.tolist()

    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.cat([a @ b for a, b in zip(x.split(counts), w.unbind(), strict=True)])

    return steps.Step(forward, layer.x, layer.w, layer.dy)


def training(options: harness.Options) -> harness.Report:
    experts, (tokens, k, n) = 8, map(options.size, (16384, 2048, 1408))
    x, w, dy, groups = layer_around(synthetic_weights(experts, k, n), tokens)
    layer, rows = Layer(x.to(DEVICE), w.to(DEVICE), dy.to(DEVICE), groups.to(DEVICE)), []
    for name in RECIPES:
        recipe = getattr(mx.recipes, name)
        needs_key = any(dot.needs_key for dot in (recipe.forward, recipe.dgrad, recipe.wgrad))
        key = mx.random.key(0).to(DEVICE) if needs_key else None
        forward = functools.partial(mx.project, groups=layer.groups, recipe=recipe, key=key)
        with mx.backend("cuda"):
            times = seconds(options, mxarray=steps.Step(forward, *layer[:3]), bfloat16=_bfloat16_step(layer))
        ratio = harness.at_most(times["mxarray"] / times["bfloat16"], 1.3)
        rows.append([name, *map(harness.milliseconds, times.values()), ratio])
    title = f"Forward and backward, skewed routing, G={experts} T={tokens} K={k} N={n}"
    return harness.Report(title, ["recipe", "mxarray", "bfloat16", "mxarray / bfloat16"], rows)


def main() -> None:
    if problem := machine.cuda_problem(DEVICE):
        sys.exit(f"benchmarks.cuda needs an NVIDIA card, and measured nothing: {problem}")
    print(f"{machine.device_name(DEVICE)}, triton {machine.versions()['triton']}")
    harness.main(quantizing, training, against_torchao)


if __name__ == "__main__":
    main()
