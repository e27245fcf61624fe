"""A small transformer, and a training step."""

from collections.abc import Callable

import torch

import mxarray as mx
from benchmarks import harness

EXPERTS, _LAYERS, _HEADS = 8, 4, 4


class _Mixture(torch.nn.Module):
    """Each token goes to two experts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = torch.nn.Parameter(torch.randn(width, EXPERTS) * width**-0.5)
        self.up = mx.nn.GroupedLinear(EXPERTS, width, 2 * width)
        self.down = mx.nn.GroupedLinear(EXPERTS, 2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        weights, choices = (tokens @ self.router).softmax(-1).topk(2)
        rows, routing = mx.dispatch(tokens, choices, EXPERTS)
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


def small(
    options: harness.Options, mixture: bool, dtype: torch.dtype
) -> tuple[torch.nn.Module, torch.Tensor]:
    """4 layers of width 256, and an input of 16 x 128 tokens."""
    torch.manual_seed(0)
    width, layers = options.size(256), 1 if options.tiny else _LAYERS
    blocks = torch.nn.Sequential(*(_Block(width, mixture) for _ in range(layers)))
    return blocks.to(dtype), torch.randn(16, options.size(128), width).to(dtype)


def training_step(
    model: torch.nn.Module, loss: Callable[[torch.nn.Module], torch.Tensor]
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
