"""What `mx.nn.monitor` adds to the training of a small transformer."""

import statistics
import time
from collections.abc import Callable

import torch

import mxarray as mx
from benchmarks import harness, transformer

_EVERY = 10


def _training(
    options: harness.Options, recipe: mx.Recipe, mixture: bool, dtype: torch.dtype
) -> tuple[torch.nn.Module, Callable[[], None]]:
    """A model that has taken a step, and its step."""
    blocks, x = transformer.small(options, mixture, dtype)
    model = mx.nn.convert(blocks, recipe)
    step = transformer.training_step(model, lambda model: model(x).square().mean())
    with mx.nn.monitor(model):
        step()
    return model, step


def _row(options: harness.Options, name: str, mixture: bool, dtype: torch.dtype) -> list[str]:
    """Two equal models take turns, for whole rounds of ten steps."""
    (_, step), (model, twin) = (_training(options, getattr(mx.recipes, name), mixture, dtype) for _ in "ab")
    plain, watched = [], []
    with mx.nn.monitor(model, every=_EVERY) as log:
        for _ in range(_EVERY * max(options.repeats // 3, 1)):
            start = time.perf_counter()
            step()
            middle = time.perf_counter()
            twin()
            log.new_rows()
            plain.append(middle - start)
            watched.append(time.perf_counter() - middle)
    skipped = [seconds for number, seconds in enumerate(watched) if number % _EVERY]
    times = [harness.milliseconds(statistics.median(part)) for part in (plain, watched[::_EVERY], skipped)]
    case = [f"{transformer.EXPERTS} experts" if mixture else "dense", name, str(dtype).removeprefix("torch.")]
    return [*case, *times, harness.at_most(sum(watched) / sum(plain), 1.1)]


def measure(options: harness.Options) -> harness.Report:
    return harness.Report(
        "A step of 4 layers of width 256 on 16 x 128 tokens, with the monitor's rows read",
        ["model", "recipe", "dtype", "no monitor", "measured", "skipped", f"every={_EVERY}"],
        [
            _row(options, name, mixture, dtype)
            for mixture in (False, True)
            for name in ("mxfp8", "nvfp4")
            for dtype in (torch.bfloat16, torch.float32)
        ],
    )


if __name__ == "__main__":
    harness.main(measure)
