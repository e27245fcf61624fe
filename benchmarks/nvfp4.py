"""NVFP4 against torchao's under `torch.compile`, and the cost of a rotation with stochastic rounding."""

import torch
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import mxarray as mx
from benchmarks import harness


def _torchao(x: torch.Tensor) -> object:
    return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))


def measure(options: harness.Options) -> harness.Report:
    x, key, compiled, rows = options.square(4096), mx.random.key(0), torch.compile(_torchao), []
    noisy, rotation = mx.Quantizer(mx.nvfp4, rounding="stochastic"), mx.recipes.nvfp4.wgrad.rotation
    for axis in (-1, -2):
        seconds = options.time(
            plain=lambda axis=axis: mx.quantize(x, mx.nvfp4, axis),  # type: ignore[misc]
            rotated=lambda axis=axis: mx.quantize_many(x, [(noisy, axis, key, rotation)]),  # type: ignore[misc]
            torchao=lambda: compiled(x),
        )
        ratios = (
            harness.at_least(seconds["torchao"] / seconds["plain"], 8),
            harness.at_most(seconds["rotated"] / seconds["plain"], 3),
        )
        rows.append([f"axis {axis}", *map(harness.milliseconds, seconds.values()), *ratios])
    header = [
        "work",
        "plain",
        "rotated, stochastic",
        "torchao, last axis",
        "torchao / plain",
        "rotated / plain",
    ]
    return harness.Report(f"Quantize {len(x)}x{len(x)} bfloat16 to NVFP4", header, rows)


if __name__ == "__main__":
    harness.main(measure)
