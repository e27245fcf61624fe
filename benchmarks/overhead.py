"""The cost of a call on a 32x32 tensor, which is nearly all Python."""

import functools
import timeit
from collections.abc import Callable

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.cli.steps import Step


def measure(options: harness.Options) -> harness.Report:
    x, calls = torch.randn(32, 32).bfloat16(), 1 if options.tiny else 200
    work: dict[str, Callable[[], object]] = {
        "quantize mxfp8": lambda: mx.quantize(x, mx.mxfp8),
        "quantize mxfp4, axis -2": lambda: mx.quantize(x, mx.mxfp4, -2),
        "quantize nvfp4": lambda: mx.quantize(x, mx.nvfp4),
        "quantize per_axis(int8)": functools.partial(mx.quantize, x, mx.per_axis(mx.int8)),
        "dequantize mxfp8": functools.partial(mx.dequantize, mx.quantize(x, mx.mxfp8)),
        "project": lambda: mx.project(x, x),
        "project and backward": Step(mx.project, x, x, x),
        "torch.mm and backward": Step(torch.mm, x, x, x),
    }
    seconds = options.time(
        **{name: functools.partial(timeit.timeit, f, number=calls) for name, f in work.items()}
    )
    rows = []
    for name, total in seconds.items():
        time = total / calls * 1e6
        rows.append(
            [name, harness.at_most(time, 25, " us") if name.startswith("quantize") else f"{time:.0f} us"]
        )
    return harness.Report("One call on 32x32 bfloat16", ["call", "time"], rows)


def layers(options: harness.Options) -> harness.Report:
    calls, plain = 1 if options.tiny else 200, torch.nn.Linear(32, 32)
    (frozen,) = mx.nn.convert(torch.nn.Sequential(plain), mx.recipes.w4a8, frozen=True)
    token, x, dy = torch.randn(1, 32), torch.randn(32, 32, requires_grad=True), torch.randn(32, 32)

    def row(
        name: str, ours: torch.nn.Module, call: Callable[[torch.nn.Module], object], target: float
    ) -> list[str]:
        work = {"theirs": functools.partial(call, plain), "ours": functools.partial(call, ours)}
        seconds = options.time(
            **{side: functools.partial(timeit.timeit, f, number=calls) for side, f in work.items()}
        )
        times = [f"{total / calls * 1e6:.0f} us" for total in seconds.values()]
        return [name, *times, harness.at_most(seconds["ours"] / seconds["theirs"], target)]

    with torch.no_grad():
        served = row("frozen w4a8, one token", frozen, lambda layer: layer(token), 8)
    trained = row("mxfp8, forward and backward", mx.nn.Linear(32, 32), lambda layer: layer(x).backward(dy), 4)
    return harness.Report(
        "A Linear of 32 x 32 in float32", ["layer", "torch", "mxarray", "ratio"], [served, trained]
    )


if __name__ == "__main__":
    harness.main(measure, layers)
