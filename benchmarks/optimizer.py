"""AdamW with quantized moments, beside torch's, torchao's and bitsandbytes'."""

import functools
from collections.abc import Callable

import numpy as np
import torch

import mxarray as mx
from benchmarks import harness
from benchmarks.harness import Options, Report

Maker = Callable[..., torch.optim.Optimizer]


def _others() -> dict[str, Maker]:
    import bitsandbytes.optim.adamw
    import torchao.optim

    return {"torchao": torchao.optim.AdamW8bit, "bitsandbytes": bitsandbytes.optim.adamw.AdamW8bit}


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    parts = [part for v in values for part in ((v.codes, v.scale) if hasattr(v, "codes") else (v,))]
    return sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))


def error(options: Options) -> Report:
    grads = torch.from_numpy(np.random.default_rng(0).standard_normal((50, 64, 1024), dtype=np.float32))

    def run(make: Maker) -> tuple[torch.Tensor, int]:
        weight = torch.nn.Parameter(torch.zeros(64, 1024))
        optimizer = make([weight], lr=1e-3, weight_decay=0)
        with torch.compiler.set_stance("force_eager"):  # torchao's results need no compiler, only its speed
            for grad in grads[: 2 if options.tiny else None]:
                weight.grad = grad.clone()
                optimizer.step()
        return weight.detach(), _state_bytes(optimizer)

    ours: dict[str, Maker] = {
        f"mxarray {m}": functools.partial(mx.optim.AdamW, moments=m) for m in ("8bit", "4bit", mx.nvfp4)
    }
    (exact, full), rows = run(torch.optim.AdamW), []
    for name, make in {**ours, **_others()}.items():
        weight, size = run(make)
        found = float((weight - exact).square().sum() / exact.square().sum()) * 1e4
        if name == "mxarray 8bit":
            rows.append([name, harness.at_most(found, 4.05, ""), harness.at_most(size / full, 0.27)])
        else:
            rows.append([name, f"{found:.2f}", f"{size / full:.3f}x"])
    header = ["Moments", "relative MSE x 1e-4", "bytes / float32's"]
    return Report("The parameter's error after 50 AdamW steps on Gaussian gradients", header, rows)


def speed(options: Options) -> Report:
    """All optimizers step the same parameters, each with a state of its own."""
    count, shape = (2, (64, 128)) if options.tiny else (24, (4096, 1024))
    params = [torch.nn.Parameter(torch.randn(shape)) for _ in range(count)]
    for param in params:
        param.grad = torch.randn(shape)
    steps: dict[str, Callable[[], object]] = {
        "fused": torch.optim.AdamW(params, fused=True).step,
        "8bit": mx.optim.AdamW(params).step,
        "4bit": mx.optim.AdamW(params, moments="4bit").step,
    }
    # These take seconds for a step, so they get fewer turns.
    slow = {name: make(params).step for name, make in _others().items()}
    with torch.compiler.set_stance("force_eager" if options.tiny else "default"):
        beside = options._replace(repeats=min(options.repeats, 2)).time(ours=steps["8bit"], **slow)
    seconds = options.time(**steps)
    ratios = {name: time / seconds["fused"] for name, time in seconds.items()}
    rows = [
        ["torch, fused, float32", harness.milliseconds(seconds["fused"]), "", ""],
        ["mxarray 8bit", harness.milliseconds(seconds["8bit"]), harness.at_most(ratios["8bit"], 3), ""],
        ["mxarray 4bit", harness.milliseconds(seconds["4bit"]), f"{ratios['4bit']:.2f}x", ""],
    ]
    for name in slow:
        ratio = harness.at_least(beside[name] / beside["ours"], 1)
        rows.append([f"{name} AdamW8bit", harness.milliseconds(beside[name]), "", ratio])
    title = f"One AdamW step on {count} float32 matrices of {shape[0]} x {shape[1]}"
    return Report(title, ["Optimizer", "time", "/ fused", "/ mxarray 8bit"], rows)


if __name__ == "__main__":
    harness.main(error, speed)
