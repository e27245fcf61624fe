"""Narrow integers, codebooks, other scale types and global scales: quantizing against a memory copy."""

import functools

import torch

import mxarray as mx
from benchmarks import harness

_SHUFFLED = mx.Codebook(torch.randn(16, generator=torch.Generator().manual_seed(0)))
_TARGETS = {
    "int3, E8M0 per 32": (mx.Format(mx.int3, 32), 4),
    "int6, E4M3 per 16": (mx.Format(mx.int6, 16, mx.e4m3), 4),
    "int2, float32 per 32": (mx.per_block(mx.int2, 32), 4),
    "int4, bfloat16 per 32": (mx.Format(mx.int4, 32, torch.bfloat16), 4),
    "e2m1, UE5M3 per 16, no global scale": (mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None), 4),
    "nvfp4": (mx.nvfp4, 4),
    "nvfp4, global scale per axis": (mx.nvfp4.replace(outer="axis"), 4),
    "nf4, float32 per 64": (mx.per_block(mx.nf4, 64), 6),
    "16 unordered values, float32 per 64": (mx.per_block(_SHUFFLED, 64), 6),
}


def quantizing(options: harness.Options) -> harness.Report:
    x = options.square(4096)
    copy, rows = functools.partial(torch.empty_like(x).copy_, x), []
    for name, (format, target) in _TARGETS.items():
        quantizer = mx.Quantizer(format)
        seconds = options.time(
            rows=functools.partial(quantizer, x, -1),
            columns=functools.partial(quantizer, x, -2),
            back=functools.partial(mx.dequantize, quantizer(x)),
            copy=copy,
        )
        ratios = [harness.at_most(seconds[axis] / seconds["copy"], target) for axis in ("rows", "columns")]
        rows.append([name, *ratios, f"{seconds['back'] / seconds['copy']:.2f}x"])
    header = ["format", "axis -1", "axis -2", "dequantize"]
    return harness.Report(f"Other elements and scales, {len(x)}x{len(x)} bfloat16, over copy_", header, rows)


if __name__ == "__main__":
    harness.main(quantizing)
