"""What a check is, and the inputs and comparisons that checks share."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

import mxarray as mx

Choice = AbstractContextManager[None]


class Check(NamedTuple):
    name: str
    run: Callable[[torch.device, Choice], None]
    """Takes the device, and the choice of backend for the calls under test."""


class Mismatch(Exception):
    """The device broke the contract."""


class Departure(Exception):
    """The device differs from the reference in a way that the manual lists. The message is its name there."""


def check(name: str, function: Callable[..., None], *arguments: Any) -> Check:
    return Check(name.replace("torch.", ""), functools.partial(function, *arguments))


def varied(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Normal values whose size changes along both axes, so that a misplaced scale shows."""
    rows, columns = (
        2.0 ** torch.randint(-3, 3, (n // 16 + 1,)).repeat_interleave(16)[:n] for n in shape[-2:]
    )
    return (torch.randn(shape) * rows[:, None] * columns).to(dtype)


def expect_close(
    what: str, found: torch.Tensor, wanted: torch.Tensor, bound: torch.Tensor | float = 0
) -> None:
    if found.shape != wanted.shape:
        raise Mismatch(f"{what} has shape {tuple(found.shape)}, not {tuple(wanted.shape)}")
    found, wanted = found.cpu().double(), wanted.double()
    wrong = ~(((found - wanted).abs() <= bound) | (found == wanted) | (found.isnan() & wanted.isnan()))
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{what} differs in {int(wrong.sum())} of {wrong.numel()} places, first at {first}: "
            f"{found[first]:.9g}, not {wanted[first]:.9g}"
        )


def expect_same_bytes(found: mx.QuantizedTensor, wanted: mx.QuantizedTensor) -> None:
    found = mx.to_scale_layout(found.to("cpu"), wanted.scale_layout)
    expect_close("scales", found.scales, wanted.scales)
    if found.zero_point is not None and wanted.zero_point is not None:
        expect_close("zero_point", found.zero_point, wanted.zero_point)
    if found.global_scale is not None and wanted.global_scale is not None:
        expect_close("global_scale", found.global_scale, wanted.global_scale)
    expect_close("data", found.data, wanted.data)
