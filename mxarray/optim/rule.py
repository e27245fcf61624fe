"""One AdamW step of one parameter, composed from `quantize` and `dequantize`. Both forms run this."""

import math
from typing import NamedTuple, TypeAlias

import torch

from mxarray.core import noise
from mxarray.core.errors import as_int, as_number, check_choice, check_flag
from mxarray.core.tensor import Operand
from mxarray.optim import moments, weights
from mxarray.optim.moments import Moments, Quantizers
from mxarray.optim.weights import is_rounded
from mxarray.primitives.adamw import Plan, Rates, native, native_in_place

Scalar: TypeAlias = float | torch.Tensor
Keys: TypeAlias = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""For rounding the first moment, the second moment and the weight."""


class Settings(NamedTuple):
    b1: float
    b2: float
    eps: float
    weight_decay: float
    quantizers: Quantizers
    min_size: int
    rounding: str
    eco: bool

    def rates(self, learning_rate: Scalar, count: Scalar) -> Rates:
        """For step number `count`, from 1."""
        return Rates(
            self.b1,
            1 - self.b1,
            self.b2,
            1 - self.b2,
            (1 - self.b2**count) ** -0.5,
            self.eps,
            learning_rate / (1 - self.b1**count),
            learning_rate * self.weight_decay,
        )

    def keys(self, key: torch.Tensor, count: Scalar, index: int, weight: Operand) -> Keys:
        """Those that parameter number `index` needs in a step. Rounding hashes them, so offsets suffice."""
        wanted = [q is not None and q.needs_key for q in self.quantizers]
        wanted.append(self.rounding == "stochastic" and is_rounded(weight))
        first, second, third = (
            torch.stack([key[0] + count, key[1] + (3 * index + use)]) if is_wanted else None
            for use, is_wanted in enumerate(wanted)
        )
        return first, second, third


def spread(key: torch.Tensor) -> torch.Tensor:
    """Moves the keys of neighbouring seeds apart, so that their offsets do not meet."""
    return torch.stack(noise.seeds(key[0], key[1]))


def checked_settings(
    operation: str,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    formats: Moments,
    min_size: int,
    rounding: str,
    eco: bool,
) -> Settings:
    b1, b2 = (as_number(operation, "each beta", beta, 0, 1) for beta in betas)
    if 1 in (b1, b2):
        raise ValueError(f"{operation}: each beta must be below 1, got {b1} and {b2}.")
    if as_int(operation, "min_size", min_size) < 0:
        raise ValueError(f"{operation}: min_size must not be negative, got {min_size}.")
    check_choice(operation, "rounding", rounding, ("stochastic", "nearest"))
    check_flag(operation, "eco", eco)
    if eco and b1 == 0:
        raise ValueError(
            f"{operation}: eco=True keeps errors in the momentum, so needs a first beta above 0."
        )
    return Settings(
        b1,
        b2,
        as_number(operation, "eps", eps, 0, math.inf),
        as_number(operation, "weight_decay", weight_decay, 0, math.inf),
        moments.as_quantizers(operation, formats),
        max(min_size, 1),
        rounding,
        eco,
    )


class Stepped(NamedTuple):
    change: torch.Tensor
    """In float32, before any rounding."""
    rounded: Operand | None
    """The new weight. None for a float32 one, to which the change is simply added."""
    first: Operand
    second: Operand


def step(
    weight: Operand,
    grad: torch.Tensor,
    old: tuple[Operand, Operand],
    rates: Rates,
    settings: Settings,
    keys: Keys,
) -> Stepped:
    """The new weight and moments. A kernel stands in for `_composed` where there is one."""
    if not (settings.eco and is_rounded(weight)):
        w = weight if isinstance(weight, torch.Tensor) else weights.as_float32(weight)
        if result := native(w, grad, old, rates, _plan(w, old, settings)):
            change, first, second = result
            rounded = weights.round_like(w + change, weight, keys[2]) if is_rounded(weight) else None
            return Stepped(change, rounded, first, second)
    return _composed(weight, grad, old, rates, settings, keys)


def step_in_place(
    weight: torch.Tensor,
    grad: torch.Tensor,
    old: tuple[Operand, Operand],
    rates: Rates,
    settings: Settings,
    keys: Keys,
) -> tuple[Operand, Operand] | None:
    """Overwrites the weight. Returns the new moments, or None if a kernel has overwritten the old ones."""
    is_plain = not (settings.eco and is_rounded(weight))
    if is_plain and native_in_place(weight, grad, old, rates, _plan(weight, old, settings), keys[2]):
        return None
    change, rounded, first, second = step(weight, grad, old, rates, settings, keys)
    if isinstance(rounded, torch.Tensor):
        weight.copy_(rounded)
    else:
        weight.add_(change)
    return first, second


def _plan(weight: torch.Tensor, old: tuple[Operand, Operand], settings: Settings) -> Plan:
    pairs = zip(old, settings.quantizers, strict=True)
    return Plan(
        moments.in_rows(weight.shape), tuple(None if isinstance(m, torch.Tensor) else q for m, q in pairs)
    )


def _composed(
    weight: Operand,
    grad: torch.Tensor,
    old: tuple[Operand, Operand],
    rates: Rates,
    settings: Settings,
    keys: Keys,
) -> Stepped:
    """The weight moves by the unrounded moments, which are then stored as the `old` ones were."""
    w, g = weights.as_float32(weight), grad.float()
    m = moments.decode(old[0], g.shape) * rates.b1 + g * rates.rest1
    v = moments.decode(old[1], g.shape) * rates.b2 + g * g * rates.rest2
    denominator = v.sqrt() * rates.root_correction + rates.eps
    change = m / denominator * -rates.step_size - w * rates.decay

    rounded = None
    if is_rounded(weight):
        target = w + change
        rounded = weights.round_like(target, weight, keys[2])
        if settings.eco:
            error = target - weights.as_float32(rounded)
            m = m + error * denominator * ((1 - 1 / settings.b1) * _inverse(rates.step_size))

    first, second = (
        values if isinstance(like, torch.Tensor) else moments.encode(values, quantizer, like.shape, key)
        for values, like, quantizer, key in zip((m, v), old, settings.quantizers, keys, strict=False)
    )
    return Stepped(change, rounded, first, second)


def _inverse(step_size: Scalar) -> Scalar:
    """Zero at a rate of zero, where no momentum could make up for an error."""
    if isinstance(step_size, torch.Tensor):
        return step_size.reciprocal().masked_fill(step_size == 0, 0)
    return 1 / step_size if step_size else 0.0
