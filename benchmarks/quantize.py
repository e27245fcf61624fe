"""`mx.quantize` and `mx.dequantize` against a memory copy, and against torchao's `to_mx`."""

import functools
import itertools

import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

import mxarray as mx
from benchmarks import harness

PRESETS = [mx.mxfp8, mx.mxfp8_e5m2, mx.mxfp6_e2m3, mx.mxfp6_e3m2, mx.mxfp4, mx.mxint8]
TORCHAO_ELEMENTS = {mx.mxfp8: torch.float8_e4m3fn, mx.mxfp4: torch.float4_e2m1fn_x2}


def against_copy(options: harness.Options) -> harness.Report:
    x = options.square(4096)
    destination, rows = torch.empty_like(x), []
    for format, axis in itertools.product(PRESETS, (-1, -2)):
        seconds = options.time(
            copy=functools.partial(destination.copy_, x),
            quantize=functools.partial(mx.quantize, x, format, axis),
            dequantize=functools.partial(mx.dequantize, mx.quantize(x, format, axis)),
        )
        copy = seconds.pop("copy")
        ratios = [harness.at_most(ours / copy, 2) for ours in seconds.values()]
        rows.append([f"{format}, axis {axis}", harness.milliseconds(copy), *ratios])
    header = ["work", "copy_", "quantize / copy_", "dequantize / copy_"]
    return harness.Report(f"MX formats, {len(x)}x{len(x)} bfloat16", header, rows)


def with_torchao(x: torch.Tensor, element: torch.dtype, axis: int) -> object:
    # to_mx blocks only the last axis of a contiguous tensor, so the transpose is part of its cost.
    return to_mx(x if axis == -1 else x.mT.contiguous(), element, 32)


def against_torchao(options: harness.Options) -> harness.Report:
    x, rows = options.square(4096), []
    for (format, element), axis in itertools.product(TORCHAO_ELEMENTS.items(), (-1, -2)):
        seconds = options.time(
            mxarray=functools.partial(mx.quantize, x, format, axis),
            torchao=functools.partial(with_torchao, x, element, axis),
        )
        ratio = harness.at_least(seconds["torchao"] / seconds["mxarray"], 25)
        rows.append([f"{format}, axis {axis}", *map(harness.milliseconds, seconds.values()), ratio])
    header = ["work", "mxarray", "to_mx", "to_mx / mxarray"]
    return harness.Report(f"Quantize {len(x)}x{len(x)} bfloat16", header, rows)


if __name__ == "__main__":
    harness.main(against_copy, against_torchao)
