"""One forward and backward pass of a layer, quantized or not."""

import functools
from collections.abc import Callable

import attrs
import torch

import mxarray as mx
from mxarray.cli.layer import Layer

Results = tuple[torch.Tensor, ...]
"""The output, the input gradient and the weight gradient."""

_ALIGNMENT = 8  # torch._grouped_mm wants rows of a multiple of 16 bytes


@attrs.frozen(eq=False)
class Step:
    """Call it to run `forward(x, w)` and pull `dy` back through it."""

    forward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    x: torch.Tensor
    w: torch.Tensor
    dy: torch.Tensor

    def __call__(self) -> Results:
        x, w = self.x.detach().requires_grad_(), self.w.detach().requires_grad_()
        y = self.forward(x, w)
        return y.detach(), *torch.autograd.grad(y, (x, w), self.dy)


def quantized(layer: Layer, recipe: mx.Recipe) -> Step:
    forward = functools.partial(mx.project, groups=layer.groups, recipe=recipe, key=mx.random.key(0))
    return Step(forward, layer.x, layer.w, layer.dy)


def exact(layer: Layer) -> Step:
    """Plain float32 products, one for each expert."""

    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.cat([a @ b for a, b in zip(x.split(layer.groups.counts.tolist()), w, strict=True)])

    return Step(forward, layer.x.float(), layer.w.float(), layer.dy.float())


def needs_padding(layer: Layer) -> bool:
    """Whether `torch._grouped_mm` refuses the layer's K or N."""
    return any(length % _ALIGNMENT for length in layer.w.shape[1:])


def unquantized(layer: Layer) -> dict[str, Step]:
    """`torch._grouped_mm` steps by dtype. K and N are zero-padded beforehand if it would refuse them."""
    x, w, dy, groups = layer
    if needs_padding(layer):
        pad = torch.nn.functional.pad
        k, n = (-length % _ALIGNMENT for length in w.shape[1:])
        x, dy = pad(x, (0, k)), pad(dy, (0, n))
        w = pad(w, (0, n, 0, k)) if w.is_contiguous() else pad(w.mT, (0, k, 0, n)).mT
    forward = functools.partial(torch._grouped_mm, offs=groups.ends.int())
    dtypes = {"bfloat16": torch.bfloat16, "float32": torch.float32}
    return {name: Step(forward, x.to(dtype), w.to(dtype), dy.to(dtype)) for name, dtype in dtypes.items()}
