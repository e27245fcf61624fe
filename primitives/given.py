"""Checks of the tensors that a caller hands to `mx.quantize`."""

from collections.abc import Callable

import torch

from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.torch_internals import is_concrete
from mxarray.formats import Format, Integer
from mxarray.primitives.axes import blocks


def _is_readable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and is_concrete(tensor)


def fitted(
    operation: str, name: str, value: torch.Tensor, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """`value` in `shape`, from that shape without its axes of length 1, or by broadcasting."""
    if not (value.is_cpu or value.device == device):
        raise ValueError(f"{operation}: {name} must be on the CPU or on {device}, got {value.device}.")
    if value.shape == tuple(length for length in shape if length != 1):
        value = value.reshape(shape)
    if value.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(value.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{operation}: {name} must broadcast to {shape}, got shape {tuple(value.shape)}.")
    return value.detach().to(device).expand(shape)


def as_scale(operation: str, name: str, value: torch.Tensor | float, positive: bool = False) -> torch.Tensor:
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        value = torch.tensor(value, dtype=torch.float32, device="cpu")
    check_float_tensor(operation, name, value)
    assert isinstance(value, torch.Tensor)
    if _is_readable(value) and not (good := value.isfinite() & (value > 0 if positive else value >= 0)).all():
        sign = "positive" if positive else "not negative"
        raise ValueError(f"{operation}: {name} must be finite and {sign}, got {value[~good][0].item()}.")
    return value.float()


def as_zero_point(operation: str, name: str, value: torch.Tensor | int, element: Integer) -> torch.Tensor:
    if isinstance(value, int) and not isinstance(value, bool):
        value = torch.tensor(value, device="cpu")
    if (
        not isinstance(value, torch.Tensor)
        or value.is_floating_point()
        or value.is_complex()
        or value.dtype == torch.bool
    ):
        raise TypeError(f"{operation}: {name} must hold integers, got {describe(value)}. Use .round().int().")
    low, high, value = int(element.min), int(element.max), value.long()
    if _is_readable(value) and (bad := (value < low) | (value > high)).any():
        raise ValueError(f"{operation}: {name} must be from {low} to {high}, got {value[bad][0].item()}.")
    return value.clamp(low, high).to(torch.int8)


def static(
    x: torch.Tensor,
    format: Format,
    geometry: Geometry,
    scale: torch.Tensor | float,
    zero_point: torch.Tensor | int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    shape = geometry.scale_shape
    if format.scale is not torch.float32:
        raise ValueError(f"quantize: scale needs float32 scales, as in mx.per_tensor(mx.int8), got {format}.")
    scales = fitted("quantize", "scale", as_scale("quantize", "scale", scale), shape, x.device)
    if zero_point is None:
        return scales, None
    assert isinstance(format.element, Integer)  # the Quantizer has checked that
    return scales, fitted(
        "quantize",
        "zero_point",
        as_zero_point("quantize", "zero_point", zero_point, format.element),
        shape,
        x.device,
    )


def from_rule(
    rule: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, geometry: Geometry
) -> torch.Tensor:
    """The scales that a user's function wants. What is NaN or negative counts as zero."""
    if geometry.split is not None and geometry.spans[-2] is None:
        raise ValueError(
            f"quantize: with groups, a scale_rule function needs blocks of one size, got {geometry.block}."
        )
    wanted, shape = rule(blocks(x.detach().float(), geometry)), geometry.scale_shape
    if not isinstance(wanted, torch.Tensor) or wanted.shape not in (shape, (*shape, 1)):
        raise TypeError(
            f"quantize: scale_rule must return one scale for each block, {shape}, got {describe(wanted)}."
        )
    return wanted.detach().float().reshape(shape).nan_to_num(0).clamp(min=0).abs()


def smoothing(x: torch.Tensor, groups: Groups | None, smooth: torch.Tensor) -> torch.Tensor:
    check_float_tensor("quantize", "smooth", smooth)
    shapes = [(x.shape[-1],), *([] if groups is None else [(groups.ends.shape[0], x.shape[-1])])]
    if smooth.shape not in shapes or smooth.device != x.device:
        raise ValueError(
            f"quantize: smooth must have shape {' or '.join(map(str, shapes))} on {x.device}, got "
            f"{tuple(smooth.shape)} on {smooth.device}."
        )
    return smooth if smooth.ndim == 2 else smooth[None]
