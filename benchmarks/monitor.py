"""What `mx.nn.monitor` adds to the training of a small transformer."""

import statistics
import time
from collections.abc import Callable

import torch

import mxarray as mx
from benchmarks import harness

_EVERY, _LAYERS, _HEADS, _EXPERTS = 10, 4, 4, 8


class _Mixture(torch.nn.Module):
    """Each token goes to two experts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = torch.nn.Parameter(torch.randn(width, _EXPERTS) * width**-0.5)
        self.up = mx.nn.GroupedLinear(_EXPERTS, width, 2 * width)
        self.down = mx.nn.GroupedLinear(_EXPERTS, 2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        weights, choices = (tokens @ self.router).softmax(-1).topk(2)
        rows, routing = mx.dispatch(tokens, choices, _EXPERTS)
        rows = self.down(torch.nn.functional.gelu(self.up(rows, routing.groups)), routing.groups)
        return mx.combine(rows, routing, weights).view_as(x)


class _Block(torch.nn.Module):
    def __init__(self, width: int, mixture: bool) -> None:
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.before_attention, self.before_mlp = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        dense = torch.nn.Linear(width, 4 * width), torch.nn.GELU(), torch.nn.Linear(4 * width, width)
        self.mlp = _Mixture(width) if mixture else torch.nn.Sequential(*dense)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(self.before_mlp(x))
        return result


def _training(
    options: harness.Options, recipe: mx.Recipe, mixture: bool, dtype: torch.dtype
) -> tuple[torch.nn.Module, Callable[[], None]]:
    """A model that has taken a step, and its step."""
    torch.manual_seed(0)
    width, layers = options.size(256), 1 if options.tiny else _LAYERS
    blocks = torch.nn.Sequential(*(_Block(width, mixture) for _ in range(layers)))
    model, x = mx.nn.convert(blocks.to(dtype), recipe), torch.randn(16, options.size(128), width).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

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
    case = [f"{_EXPERTS} experts" if mixture else "dense", name, str(dtype).removeprefix("torch.")]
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
