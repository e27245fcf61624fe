"""Formats with float32 scales: quantizing against a memory copy, and INT8 against `torch._int_mm`."""

import functools

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.core.torch_internals import int_mm

_FORMATS = [
    *(mx.per_tensor(element) for element in (mx.int8, mx.e4m3, mx.hif8)),
    *(mx.per_axis(element) for element in (mx.int8, mx.int4, mx.e4m3, mx.hif8)),
    *(mx.per_block(element, 128) for element in (mx.int4, mx.e4m3)),
    *(mx.per_block(element, (128, 128)) for element in (mx.e4m3, mx.hif8)),
    mx.Format(mx.e1m2),
]
QUANTIZERS = {str(format): mx.Quantizer(format) for format in _FORMATS} | {
    "per_axis(int8), asymmetric": mx.Quantizer(mx.per_axis(mx.int8), symmetric=False)
}


def quantizing(options: harness.Options) -> harness.Report:
    x = options.square(4096)
    copy, rows = functools.partial(torch.empty_like(x).copy_, x), []
    for name, quantizer in QUANTIZERS.items():
        seconds = options.time(
            rows=functools.partial(quantizer, x, -1), columns=functools.partial(quantizer, x, -2), copy=copy
        )
        rows.append(
            [name, *(harness.at_most(seconds[axis] / seconds["copy"], 4) for axis in ("rows", "columns"))]
        )
    return harness.Report(
        f"Quantize {len(x)}x{len(x)} bfloat16, over copy_", ["format", "axis -1", "axis -2"], rows
    )


def integer_product(options: harness.Options) -> harness.Report:
    x = options.square(2048)
    a, b, wide = mx.quantize(x, mx.per_axis(mx.int8)), mx.quantize(x, mx.per_axis(mx.int8)).mT, x.float()
    codes = a.data.view(torch.int8), b.data.view(torch.int8).mT
    seconds = options.time(
        mxarray=lambda: a @ b, int_mm=lambda: int_mm(*codes), float32=lambda: wide @ wide.mT
    )
    row = [
        *map(harness.milliseconds, seconds.values()),
        harness.at_most(seconds["mxarray"] / seconds["int_mm"], 1.2),
    ]
    header = ["mxarray", "_int_mm", "float32 mm", "mxarray / _int_mm"]
    return harness.Report(f"INT8 per token x per channel, {len(x)} cubed", header, [row])


if __name__ == "__main__":
    harness.main(quantizing, integer_product)
