"""Checks of a `Quantizer`'s options, alone and together."""

from collections.abc import Callable
from typing import Any

import torch

from mxarray.core.errors import as_number, check_choice, describe
from mxarray.formats.element import Integer
from mxarray.formats.format import Format
from mxarray.formats.request import ROUNDINGS

ScaleRule = Callable[[torch.Tensor], torch.Tensor]

_NAME = "Quantizer"
_LARGEST_COMPARED_BLOCK = 256


def _require(condition: bool, need: str, got: object) -> None:
    if not condition:
        raise ValueError(f"{_NAME}: {need}, got {got}.")


def checked(
    format: Format, rule: Any, rounding: str, target_max: Any, symmetric: bool, scale_max: Any, prescale: Any
) -> tuple[Any, ...]:
    """The options in their normal form."""
    if not isinstance(format, Format):
        raise TypeError(
            f"{_NAME}: format must be one such as mx.mxfp8, got {describe(format)}. "
            "Make a format of an element with mx.Format(element, 32) or mx.per_tensor(element)."
        )
    rule = format.scale_rules[0] if rule is None else rule
    if not callable(rule):
        check_choice(_NAME, "scale_rule", rule, format.scale_rules)
        if (
            rule.startswith("four_over_six")
            and max(format.across or 1, format.along or 1) > _LARGEST_COMPARED_BLOCK
        ):
            _require(False, f"four-over-six needs blocks of at most {_LARGEST_COMPARED_BLOCK}", format)
    check_choice(_NAME, "rounding", rounding, ROUNDINGS)
    if not isinstance(symmetric, bool):
        raise TypeError(f"{_NAME}: symmetric must be True or False, got {describe(symmetric)}.")
    if not symmetric:
        integers = format.scale is torch.float32 and isinstance(format.element, Integer)
        _require(integers, "a zero point needs integers under float32 scales", format)
        _require(not callable(rule), "a zero point needs the built-in scale rule", "a function")
    if target_max is not None:
        target_max = as_number(_NAME, "target_max", target_max, 1, 2 * format.grid.max)
        aims = format.is_two_level or (symmetric and rule in ("amax", "round_up"))
        _require(
            aims,
            "target_max needs symmetric=True and a rule that aims at it, such as 'round_up'",
            describe(rule),
        )
    if scale_max is not None:
        scale_max = as_number(_NAME, "scale_max", scale_max, 1, 448)
        _require(format.is_two_level, "scale_max needs E4M3 scales, as in mx.nvfp4", format)
    prescale = as_number(_NAME, "prescale", prescale, 2**-8, 1)
    _require(prescale == 1 or format.is_mx, "prescale needs E8M0 scales; others take target_max", format)
    return format, rule, rounding, target_max, symmetric, scale_max, prescale
