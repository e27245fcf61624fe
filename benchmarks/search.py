"""The search for scales, against the default rule of the same format."""

import functools

import mxarray as mx
from benchmarks import harness

FORMATS = [
    mx.nvfp4,
    mx.nvfp4_2d,
    mx.mxfp4,
    mx.mxfp8,
    mx.per_block(mx.int4, 32),
    mx.per_block(mx.nf4, 64),
    mx.per_block(mx.e4m3, 128),
    mx.per_axis(mx.int8),
    mx.per_tensor(mx.int8),
]


def measure(options: harness.Options) -> harness.Report:
    x, rows = options.square(4096), []
    for format in FORMATS:
        row = [str(format)]
        for axis in (-1, -2):
            default = functools.partial(mx.quantize, x, format, axis)
            seconds = options.time(default=default, search=functools.partial(default, scale_rule="mse"))
            row.append(harness.at_most(seconds["search"] / seconds["default"], 12))
        rows.append(row)
    title = f'Quantize {len(x)}x{len(x)} bfloat16 with scale_rule="mse", over the default rule'
    return harness.Report(title, ["format", "axis -1", "axis -2"], rows)


if __name__ == "__main__":
    harness.main(measure)
