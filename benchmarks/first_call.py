"""The first call of a format in a new process, with an empty kernel cache and then with a warm one."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks import harness

CALLS = {
    "quantize mxfp8": "mx.quantize(x, mx.mxfp8)",
    "quantize mxfp4": "mx.quantize(x, mx.mxfp4)",
    "project mxfp8, forward and backward": "mx.project(x.requires_grad_(), w, groups).sum().backward()",
}

_PROGRAM = """
import time
import torch
import mxarray as mx

x = torch.randn(128, 128).bfloat16()
w = torch.randn(3, 128, 128).bfloat16().requires_grad_()
groups = mx.Groups.from_counts([37, 0, 91])
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""


def _seconds(call: str, cache: str) -> float:
    command = [sys.executable, "-c", _PROGRAM.format(call=call)]
    return float(subprocess.check_output(command, env={**os.environ, "MXARRAY_CACHE_DIR": cache}))


def _empty_then_warm(call: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        return _seconds(call, cache), _seconds(call, cache)


def measure(options: harness.Options) -> harness.Report:
    rows = []
    for name, call in CALLS.items():
        pairs = [_empty_then_warm(call) for _ in range(options.repeats)]
        empty, warm = map(statistics.median, zip(*pairs, strict=True))
        rows.append([name, harness.at_most(empty, 5, " s"), harness.at_most(warm, 0.5, " s")])
    return harness.Report("First call, after the imports", ["work", "empty cache", "warm cache"], rows)


if __name__ == "__main__":
    harness.main(measure)
