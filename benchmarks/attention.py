"""MXFP8 attention against torch's fused attention, its peak memory, and the packed KV cache. Needs Linux."""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

import mxarray as mx
from benchmarks import harness

# The warm-up is short, so that it loads the kernels and leaves no large buffers behind.
_PROGRAM = """
import re, sys
import torch
import mxarray as mx

def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def step(tokens):
    q, k, v = (torch.randn(1, 8, tokens, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    mx.attention(q, k, v, is_causal=True).backward(q.detach())

step(64)
before = resident("VmRSS")
step(int(sys.argv[1]))
print(resident("VmHWM") - before)
"""


def _step(
    attend: Callable[..., torch.Tensor], tokens: int, dtype: torch.dtype, **options: Any
) -> Callable[[], object]:
    q, k, v = (torch.randn(1, 8, tokens, 64, dtype=dtype, requires_grad=True) for _ in range(3))
    return lambda: torch.autograd.grad(attend(q, k, v, **options), (q, k, v), q.detach())


def speed(options: harness.Options) -> harness.Report:
    tokens, fused, rows = options.size(2048), torch.nn.functional.scaled_dot_product_attention, []
    for is_causal in (False, True):
        step = functools.partial(_step, tokens=tokens, is_causal=is_causal)
        ours = {
            name: step(mx.attention, dtype=torch.bfloat16, recipe=getattr(mx.attention_recipes, name))
            for name in mx.attention_recipes.__all__
        }
        times = options.time(
            float32=step(fused, dtype=torch.float32), bfloat16=step(fused, dtype=torch.bfloat16), **ours
        )
        best = min(times["float32"], times["bfloat16"])
        baselines = [harness.milliseconds(times[dtype]) for dtype in ("float32", "bfloat16")]
        others = [f"{times[name] / best:.2f}x" for name in ("nvfp4_qat", "sage3")]
        rows.append(
            [
                "causal" if is_causal else "none",
                *baselines,
                harness.at_most(times["mxfp8"] / best, 2.5),
                *others,
            ]
        )
    title = f"Attention, forward and backward, 8 heads of 64, {tokens} tokens, against torch's faster dtype"
    return harness.Report(title, ["mask", "float32", "bfloat16", "mxfp8", "nvfp4_qat", "sage3"], rows)


def memory(options: harness.Options) -> harness.Report:
    counts = [options.size(2048), 10 * options.size(2048)]
    peaks = [float(subprocess.check_output([sys.executable, "-c", _PROGRAM, str(count)])) for count in counts]
    row = [*(f"{peak / 1e6:.0f} MB" for peak in peaks), harness.at_most(peaks[1] / max(peaks[0], 1), 11)]
    return harness.Report(
        "Peak memory of that step in MXFP8", [*(f"{n} tokens" for n in counts), "ratio"], [row]
    )


def cache(options: harness.Options) -> harness.Report:
    layers: dict[str, Any] = {}
    token, sizes = torch.randn(1, 8, 1, 64, dtype=torch.bfloat16), list[float]()
    for length in (options.size(1024), options.size(8192), options.size(65536)):
        packed: Any = mx.nn.KVCache(mx.mxfp8)
        prompt = torch.randn(1, 8, length, 64, dtype=torch.bfloat16)
        packed.update(prompt, prompt, 0)
        layers[str(length)], sizes = packed.layers[0], [*sizes, packed.nbytes / (2 * prompt.nbytes)]

    def appends(layer: Any) -> None:
        for _ in range(options.size(256)):
            layer.append(token, token)

    times = options.time(**{length: functools.partial(appends, layer) for length, layer in layers.items()})
    reads = options.time(
        **{length: lambda layer=layer: (layer.keys, layer.values) for length, layer in layers.items()}
    )
    rows = [
        [
            length,
            harness.at_most(size, 0.53),
            f"{times[length] / options.size(256) * 1e6:.0f} us",
            harness.milliseconds(reads[length]),
        ]
        for length, size in zip(layers, sizes, strict=False)
    ]
    return harness.Report(
        "An MXFP8 KV cache, 8 heads of 64", ["tokens", "bytes over bfloat16", "append", "decode all"], rows
    )


if __name__ == "__main__":
    harness.main(speed, memory, cache)
