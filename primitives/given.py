"""Checks of the tensors that a caller hands to `mx.quantize`."""

import math
from collections.abc import Callable

import torch

from mxarray.core.blocks import blocks, by_block, outer_maxima, without_gaps
from mxarray.core.errors import check_float_tensor, describe
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.torch_internals import is_concrete
from mxarray.formats import Element, Format
from mxarray.formats.element import EXPONENT
from mxarray.formats.scaling import TINY, as_wanted_scales


def _is_readable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and is_concrete(tensor)


def _broadcast(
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
    value = value.to(device)
    return value if value.shape == shape else value.expand(shape)


def fitted(
    operation: str, name: str, value: torch.Tensor, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """`value` in `shape`, without a gradient."""
    return _broadcast(operation, name, value.detach(), shape, device)


def _is_in_range(value: torch.Tensor, positive: bool) -> bool:
    if value.numel() == 0:
        return True
    least, greatest = [value.item()] * 2 if value.numel() == 1 else map(float, value.detach().aminmax())
    return (least > 0 if positive else least >= 0) and greatest < math.inf


def as_scale(operation: str, name: str, value: torch.Tensor | float, positive: bool = False) -> torch.Tensor:
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        value = torch.tensor(value, dtype=torch.float32, device="cpu")
    check_float_tensor(operation, name, value)
    assert isinstance(value, torch.Tensor)
    if _is_readable(value) and not _is_in_range(value, positive):
        good = value.isfinite() & (value > 0 if positive else value >= 0)
        sign = "positive" if positive else "not negative"
        raise ValueError(f"{operation}: {name} must be finite and {sign}, got {value[~good][0].item()}.")
    return value.float()


def as_zero_point(operation: str, name: str, value: torch.Tensor | int, element: Element) -> torch.Tensor:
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


def rounded_zero_point(value: torch.Tensor, element: Element) -> torch.Tensor:
    """The int8 codes of a zero point that `static` has returned."""
    if not value.is_floating_point():
        return value
    value, low, high = value.detach().round(), int(element.min), int(element.max)
    if _is_readable(value) and not (good := (value >= low) & (value <= high)).all():
        raise ValueError(
            f"quantize: zero_point must round to {low} to {high}, got {value[~good][0].item()}. Clamp it."
        )
    return value.nan_to_num(0).clamp(low, high).to(torch.int8)


def _global_scale(
    operation: str, value: torch.Tensor, geometry: Geometry, device: torch.device
) -> torch.Tensor:
    value = value.squeeze() if value.numel() == 1 else value
    return _broadcast(operation, "global_scale", value, geometry.global_shape, device)


def global_scale(
    operation: str, value: torch.Tensor | float, geometry: Geometry, device: torch.device
) -> torch.Tensor:
    return _global_scale(operation, torch.as_tensor(value, dtype=torch.float32).detach(), geometry, device)


def static(
    x: torch.Tensor,
    format: Format,
    geometry: Geometry,
    scale: torch.Tensor | float | None,
    zero_point: torch.Tensor | float | None,
    outer: torch.Tensor | float | None,
) -> dict[str, torch.Tensor]:
    """The parts that a caller gave, as fields of a request and with their gradients.

    A floating-point zero point is not yet rounded.
    """
    parts, shape = {}, geometry.scale_shape
    if scale is not None:
        parts["scale"] = _broadcast(
            "quantize", "scale", as_scale("quantize", "scale", scale), shape, x.device
        )
    if zero_point is not None:
        if isinstance(zero_point, float):
            zero_point = torch.tensor(zero_point, dtype=torch.float32, device="cpu")
        if isinstance(zero_point, torch.Tensor) and zero_point.is_floating_point():
            codes = zero_point.float()
        else:
            codes = as_zero_point("quantize", "zero_point", zero_point, format.element)
        parts["zero_point"] = _broadcast("quantize", "zero_point", codes, shape, x.device)
    if outer is not None:
        parts["global_scale"] = _global_scale(
            "quantize", as_scale("quantize", "global_scale", outer, positive=True), geometry, x.device
        )
    elif scale is not None and format.outer is not None:
        parts |= _under_a_global_scale(parts["scale"], format, geometry)
    return parts


def _under_a_global_scale(scale: torch.Tensor, format: Format, geometry: Geometry) -> dict[str, torch.Tensor]:
    """A power of two brings the largest given scale into the range of its type, and rounds nothing."""
    if geometry.vectors:
        row = geometry._replace(shape=(1, *geometry.shape), vectors=False)
        return {
            name: part[0] if part.ndim else part
            for name, part in _under_a_global_scale(scale[None], format, row).items()
        }
    least = outer_maxima(without_gaps(scale.detach(), geometry), geometry) * (
        2 / format.scaling._scale_type.top
    )
    grid = (least.view(torch.int32) & EXPONENT).view(torch.float32).clamp(TINY, 1 / TINY)
    return {"scale": scale / by_block(grid, geometry), "global_scale": grid.reshape(geometry.global_shape)}


def from_rule(
    rule: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, geometry: Geometry
) -> torch.Tensor:
    if geometry.split is not None and geometry.spans[-2] is None:
        raise ValueError(
            f"quantize: with groups, a scale_rule function needs blocks of one size, got {geometry.block}."
        )
    return as_wanted_scales("scale_rule", rule(blocks(x.detach().float(), geometry)), geometry.scale_shape)


def smoothing(x: torch.Tensor, groups: Groups | None, smooth: torch.Tensor) -> torch.Tensor:
    check_float_tensor("quantize", "smooth", smooth)
    shapes = [(x.shape[-1],), *([] if groups is None else [(groups.ends.shape[0], x.shape[-1])])]
    if smooth.shape not in shapes or smooth.device != x.device:
        raise ValueError(
            f"quantize: smooth must have shape {' or '.join(map(str, shapes))} on {x.device}, got "
            f"{tuple(smooth.shape)} on {smooth.device}."
        )
    return smooth if smooth.ndim == 2 else smooth[None]
