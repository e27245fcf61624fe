"""The inputs of one training step of a mixture-of-experts layer."""

from typing import NamedTuple

import torch

import mxarray as mx
from mxarray.cli.arguments import CommandError
from mxarray.core.errors import FLOAT_DTYPES, describe


class Layer(NamedTuple):
    """bfloat16 tokens `x [T, K]`, weights `w [G, K, N]` and output gradient `dy [T, N]`."""

    x: torch.Tensor
    w: torch.Tensor
    dy: torch.Tensor
    groups: mx.Groups

    def to(self, device: torch.device) -> "Layer":
        """The weights keep their memory order, which an upload of a transposed view need not."""
        w = self.w.to(device) if self.w.is_contiguous() else self.w.mT.to(device).mT
        return Layer(self.x.to(device), w, self.dy.to(device), self.groups.to(device))


def skewed_routing(experts: int, tokens: int) -> mx.Groups:
    """The expert of rank `r` draws tokens in proportion to `1 / r`, and the last quarter draws none."""
    generator = torch.Generator().manual_seed(0)
    popularity = 1 / torch.arange(1, experts - experts // 4 + 1)
    choices = torch.multinomial(popularity, tokens, replacement=True, generator=generator)
    counts = choices.bincount(minlength=experts)
    return mx.Groups.from_counts(counts[torch.randperm(experts, generator=generator)])


def synthetic_weights(experts: int, k: int, n: int) -> torch.Tensor:
    """Gaussian weights `[G, K, N]`, stored `[G, N, K]` like those of most checkpoints."""
    generator = torch.Generator().manual_seed(1)
    return torch.randn(experts, n, k, generator=generator).mul_(k**-0.5).bfloat16().mT


def checkpoint_weights(name: str, tensor: torch.Tensor, stored: str) -> torch.Tensor:
    """A stored tensor as bfloat16 `[G, K, N]`, in its own memory order. A matrix is one expert."""
    if tensor.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise CommandError(
            f"{name} must hold unquantized floats of 16 bits or more, but is {describe(tensor)}."
        )
    if tensor.ndim not in (2, 3) or tensor.numel() == 0:
        raise CommandError(f"{name} must be a non-empty 2-D or 3-D weight, but is {describe(tensor)}.")
    w = tensor.to(torch.bfloat16, copy=True).reshape(-1, *tensor.shape[-2:])
    if not w.isfinite().all():
        raise CommandError(f"{name} has values that are not finite in bfloat16, so it has no SNR.")
    if not w.any():
        raise CommandError(f"{name} is all zeros in bfloat16, so it has no SNR.")
    return w.mT if stored == "NK" else w


def layer_around(w: torch.Tensor, tokens: int) -> Layer:
    """Gaussian activations and gradients, and a skewed routing, for the weights `w`."""
    experts, k, n = w.shape
    generator = torch.Generator().manual_seed(2)
    x, dy = (torch.randn(tokens, width, generator=generator).bfloat16() for width in (k, n))
    return Layer(x, w, dy, skewed_routing(experts, tokens))
