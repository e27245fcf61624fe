"""A format, with the options of quantizing to it."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from mxarray.core.errors import as_number, check_choice, check_flag, describe
from mxarray.core.groups import Groups
from mxarray.core.record import METHODS, Record
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats.deviation import DEVIATION, Deviation
from mxarray.formats.format import Format
from mxarray.formats.request import GIVEN, Encoding

ROUNDINGS = ("nearest", "away", "floor", "stochastic")
ScaleRule = Callable[[torch.Tensor], torch.Tensor]


def check_options(operation: str, encoding: Encoding) -> None:
    if need := encoding.format.scaling._check_options(encoding):
        raise ValueError(
            f"{operation}: {need}, got {encoding.format} with scale_rule={encoding.scale_rule!r}."
        )


class Describable(Record):
    """A quantizer that an `Encoding` can describe to a backend."""

    @property
    def needs_key(self) -> bool:
        raise NotImplementedError

    def _encoding(self, axis: int) -> Encoding:
        raise NotImplementedError


class Quantizer(Describable):
    """How to quantize: a format, a rule for its scales and a rounding for its elements.

    - `scale_rule` for E8M0 scales is `"floor"` (the OCP rule, the default), `"round_up"` (never clips) or
      `"even"`. For others it is `"amax"`: the block's largest magnitude over `target_max`. NVFP4 also has
      `"four_over_six"`, which tries 1.5 times that scale and keeps the smaller squared error, and
      `"four_over_six_abs"`. For every format, `"mse"` tries the stored scales around the default one, and
      keeps that with the least squared error. A function gets float32 blocks `[*scales.shape, block]`,
      zero-padded, and returns the wanted scales; E8M0 rounds them down, and other types to nearest.
    - `rounding` is `"nearest"` (the element's own tie rule), `"away"` (ties away from zero), `"floor"`, or
      `"stochastic"`, which needs a key.
    - `target_max` is what that magnitude is scaled to, by default the element's largest value.
    - `symmetric=False` spreads each block's range, zero included, over all integer codes, with a zero point.
    - `scale_max` is the E4M3 scale of NVFP4's largest block: by default 448, or 256 for four-over-six.
    - `prescale` multiplies MX values once their scale is chosen. The result's `global_scale` undoes it.
    """

    format: Format
    scale_rule: str | ScaleRule
    rounding: str
    target_max: float | None
    symmetric: bool
    scale_max: float | None
    prescale: float

    def __init__(
        self,
        format: Format,
        scale_rule: str | ScaleRule | None = None,
        rounding: str = "nearest",
        *,
        target_max: float | None = None,
        symmetric: bool = True,
        scale_max: float | None = None,
        prescale: float = 1.0,
    ) -> None:
        if not isinstance(format, Format):
            raise TypeError(
                f"Quantizer: format must be one such as mx.mxfp8, got {describe(format)}. "
                "Make a format of an element with mx.per_block(element, 64) for float32 scales, or "
                "with mx.Format."
            )
        rule = format.scale_rules[0] if scale_rule is None else scale_rule
        if not callable(rule):
            check_choice("Quantizer", "scale_rule", rule, format.scale_rules)
        check_choice("Quantizer", "rounding", rounding, ROUNDINGS)
        check_flag("Quantizer", "symmetric", symmetric)
        if target_max is not None:
            largest = format.grid.max
            target_max = as_number(
                "Quantizer", "target_max", target_max, 1 if largest > 1 else largest / 2, 2 * largest
            )
        if scale_max is not None:
            scale_max = as_number("Quantizer", "scale_max", scale_max, 1, 2.0**64)
        prescale = as_number("Quantizer", "prescale", prescale, 2**-8, 1)
        options = (rounding, target_max, symmetric, scale_max, prescale)
        check_options("Quantizer", Encoding(format, -1, GIVEN if callable(rule) else rule, *options))
        if callable(rule) and not symmetric:
            raise ValueError("Quantizer: a zero point needs the built-in scale rule, got a function.")
        self._fill(format, rule, *options)

    @property
    def needs_key(self) -> bool:
        return self.rounding == "stochastic"

    def _encoding(self, axis: int) -> Encoding:
        rounding = "away" if self.rounding == "nearest" and self.format.scaling.ties_away else self.rounding
        options, rule = (self.target_max, self.symmetric, self.scale_max, self.prescale), self.scale_rule
        if type(rule) is Deviation:
            return Encoding(
                self.format, axis, DEVIATION, rounding, *options, rule_terms=(rule.factor, rule.floor)
            )
        return Encoding(self.format, axis, GIVEN if callable(rule) else rule, rounding, *options)

    def __call__(
        self,
        x: torch.Tensor,
        axis: int = -1,
        groups: Groups | None = None,
        key: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        result: QuantizedTensor = METHODS["quantize"](self, x, axis, groups, key)
        return result


QuantizerFunction: TypeAlias = Callable[..., Operand]
QuantizerLike: TypeAlias = Format | Quantizer | QuantizerFunction | None
"""A format, a quantizer, any function that is called like one, or None for unquantized."""


def as_quantizer(operation: str, value: QuantizerLike) -> QuantizerFunction | None:
    if isinstance(value, Format):
        return Quantizer(value)
    if value is not None and not callable(value):
        raise TypeError(
            f"{operation}: needs a Format, a Quantizer, a function (x, axis=, groups=, key=) or None, "
            f"got {describe(value)}."
        )
    return value
