"""A few tokens per expert, with weights far larger than the cache, against torch's unquantized products."""

import functools
import itertools
from collections.abc import Callable

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.core.torch_internals import grouped_mm

_TARGETS = {mx.mxfp4: 2, mx.nvfp4: 2, mx.mxfp8: 1.4}


def _quantized(x: torch.Tensor, w: mx.QuantizedTensor, groups: mx.Groups) -> torch.Tensor:
    return mx.grouped_matmul(mx.quantize(x, mx.mxfp8), w, groups)


def _one_by_one(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch.cat([a @ b for a, b in zip(x, w, strict=True)])


def _unquantized(x: torch.Tensor, w: torch.Tensor, groups: mx.Groups) -> dict[str, Callable[[], object]]:
    x, dtype = x.to(w.dtype), str(w.dtype).removeprefix("torch.")
    stacked = x.view(len(w), -1, x.shape[-1])
    return {
        f"_grouped_mm in {dtype}": functools.partial(grouped_mm, x, w, offs=groups.ends.int()),
        f"bmm in {dtype}": functools.partial(torch.bmm, stacked, w),
        f"mm in {dtype}": functools.partial(_one_by_one, stacked, w),
    }


def measure(options: harness.Options) -> harness.Report:
    experts, size, rows = 8 if options.tiny else 192, options.size(1024), []
    narrow = options.square(1024).repeat(experts, 1, 1)
    wide = narrow.float()
    for stored, tokens in itertools.product(("[G,N,K]", "[G,K,N]"), (1, 2, 4)):
        x, groups = torch.randn(experts * tokens, size).bfloat16(), mx.Groups.from_counts([tokens] * experts)
        flip = stored == "[G,N,K]"
        work: dict[str, Callable[[], object]] = {}
        for w in (narrow, wide):
            work |= _unquantized(x, w.mT if flip else w, groups)
        for format in _TARGETS:
            packed = mx.quantize(narrow, format, -1).mT if flip else mx.quantize(narrow, format, -2)
            work[str(format)] = functools.partial(_quantized, x, packed, groups)
        seconds = options.time(**work)
        ours = [seconds.pop(str(format)) for format in _TARGETS]
        best = min(seconds, key=seconds.__getitem__)
        ratios = map(harness.at_least, [seconds[best] / time for time in ours], _TARGETS.values())
        rows.append([str(tokens), stored, f"{harness.milliseconds(seconds[best])}, {best}", *ratios])
    title = f"{experts} experts of {size}x{size}: speed-up over the fastest unquantized product"
    return harness.Report(title, ["tokens per expert", "stored", "unquantized", *map(str, _TARGETS)], rows)


if __name__ == "__main__":
    harness.main(measure)
