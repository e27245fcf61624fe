"""One forward and backward pass of a layer, quantized or not."""

import functools
from collections.abc import Callable

import attrs
import torch

import mxarray as mx
from mxarray.cli.layer import Layer
from mxarray.core.torch_internals import grouped_mm

Results = tuple[torch.Tensor, ...]
"""The output, the input gradient and the weight gradient."""

GROUPED_MM = "torch._grouped_mm"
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


def per_expert(layer: Layer, dtype: torch.dtype) -> Step:
    """Plain products, one for each expert."""
    counts = layer.groups.counts.tolist()

    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.cat([a @ b for a, b in zip(x.split(counts), w, strict=True)])

    return Step(forward, layer.x.to(dtype), layer.w.to(dtype), layer.dy.to(dtype))


def exact(layer: Layer) -> Step:
    return per_expert(layer, torch.float32)


def accelerator_baseline(layer: Layer) -> tuple[str, Step]:
    """The unquantized bfloat16 step for the layer's device, and the name of its product."""
    device = layer.x.device
    if device.type == "npu":
        return "mx.grouped_matmul", Step(
            functools.partial(mx.grouped_matmul, groups=layer.groups), *layer[:3]
        )
    # On other cards, torch._grouped_mm reads the sizes on the host and loops, or is missing.
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10):
        return GROUPED_MM, unquantized(layer)["bfloat16"]
    return "per-expert torch.matmul", per_expert(layer, torch.bfloat16)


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
    forward = functools.partial(grouped_mm, offs=groups.ends.int())
    dtypes = {"bfloat16": torch.bfloat16, "float32": torch.float32}
    return {name: Step(forward, x.to(dtype), w.to(dtype), dy.to(dtype)) for name, dtype in dtypes.items()}
