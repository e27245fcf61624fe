"""`mx.quantize` against torchao's `to_mx` and against a memory copy."""

import functools
import itertools

import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

import mxarray as mx
from benchmarks import harness

FORMATS = {mx.mxfp8: torch.float8_e4m3fn, mx.mxfp4: torch.float4_e2m1fn_x2}
"""Each format, and torchao's name for its element."""


def _torchao(x: torch.Tensor, element: torch.dtype, axis: int) -> object:
    # to_mx blocks only the last axis of a contiguous tensor, so the transpose is part of its cost.
    return to_mx(x if axis == -1 else x.mT.contiguous(), element, 32)


def measure(options: harness.Options) -> harness.Report:
    x = options.square(4096)
    destination = torch.empty_like(x)
    rows = []
    for (format, element), axis in itertools.product(FORMATS.items(), (-1, -2)):
        seconds = options.time(
            mxarray=functools.partial(mx.quantize, x, format, axis),
            torchao=functools.partial(_torchao, x, element, axis),
            copy=functools.partial(destination.copy_, x),
        )
        rows.append(
            [
                f"{format}, axis {axis}",
                *map(harness.milliseconds, seconds.values()),
                harness.at_least(seconds["torchao"] / seconds["mxarray"], 25),
                harness.at_most(seconds["mxarray"] / seconds["copy"], 3),
            ]
        )
    header = ["work", "mxarray", "to_mx", "copy_", "to_mx / mxarray", "mxarray / copy_"]
    return harness.Report(f"Quantize {len(x)}x{len(x)} bfloat16", header, rows)


if __name__ == "__main__":
    harness.main(measure)
