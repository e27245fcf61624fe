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


if __name__ == "__main__":
    harness.main(measure)
