"""The sums behind the figures of an error, taken on the tensor's own device without waiting for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxarray.core.blocks import holds_every_row, zero_past_groups
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Request
from mxarray.primitives.dequantize import dequantize
from mxarray.training.clipping import limits

# With an amax in this range, float32 holds every square that matters.
_SMALLEST, _LARGEST = 2.0**-36, 2.0**40


class Totals(NamedTuple):
    """NaN stands for a sum that cannot be known."""

    values: float
    signal: float
    noise: float
    nonfinite: float
    flushed: float
    clipped: float
    amax: float

    @staticmethod
    def read(sums: Sequence[float]) -> "Totals":
        """From a result of `device_sums`."""
        values, signal, noise, nonfinite, flushed, clipped, amax, unit = sums
        return Totals(values, signal * unit**2, noise * unit**2, nonfinite, flushed, clipped, amax)

    def pooled(self, other: "Totals") -> "Totals":
        """The totals of both sets of values together."""
        amax = other.amax if math.isnan(other.amax) else max(self.amax, other.amax)
        return Totals._make([*(a + b for a, b in zip(self[:-1], other[:-1], strict=True)), amax])

    def figures(self) -> tuple[int, float, float, float, float]:
        """The fields of a `Summary`."""
        if self.noise == 0:
            snr = math.inf if self.values > self.nonfinite else math.nan
        else:
            snr = -math.inf if (ratio := self.signal / self.noise) == 0 else 10 * math.log10(ratio)
        values = self.values or math.nan
        return int(self.values), snr, self.clipped / values, self.flushed / values, self.nonfinite / values


def device_sums(x: torch.Tensor, request: Request, result: Operand, groups: Groups | None) -> torch.Tensor:
    """A few float32 numbers for `Totals.read`, on the error of `result` against the rotated `x`."""
    axis = request.axis
    is_transposed = result.transposed if isinstance(result, QuantizedTensor) else x.stride(-2) < x.stride(-1)
    if is_transposed and groups is None:  # follow the order of memory
        x, result, axis = x.mT, result.mT, -3 - axis
    if request.rotation is not None:
        x = request.rotation(x, axis, groups, request.rotation_key)
    if x.numel() == 0:
        return x.new_zeros(8, dtype=torch.float32)
    if groups is None:
        values = x.new_full((), x.numel(), dtype=torch.float32)
    else:
        rows = groups.ends[-1].clamp(0, x.shape[-2])
        values = rows.float() * (x.numel() // x.shape[-2])
        if holds_every_row(groups, x):
            groups = None
    x = zero_past_groups(x, groups).float().contiguous()
    if request.quantizer is None:
        unknown, nonfinite = values * math.nan, (~x.isfinite()).sum(dtype=torch.float32)
        return torch.stack([values, unknown, unknown, nonfinite, unknown, unknown, x.abs().amax(), unknown])
    if x.is_cpu:
        sums = _sums(x, result, groups, careful=False)
        signal, noise, *_, amax, _ = sums.tolist()
        if math.isfinite(signal + noise) and (amax == 0 or _SMALLEST < amax < _LARGEST):
            return torch.cat([values[None], sums])
    return torch.cat([values[None], _sums(x, result, groups, careful=True)])


def _sums(x: torch.Tensor, result: Operand, groups: Groups | None, careful: bool) -> torch.Tensor:
    """`careful` leaves out values that are not finite, and scales the rest so that their squares fit.

    Masks are floats that overwrite a spent buffer, which a CPU makes and sums faster than bools.
    """
    if isinstance(result, QuantizedTensor):
        decoded = dequantize(result, torch.float32)
    else:
        decoded = result.to(torch.float32, copy=True)
    decoded, sizes = zero_past_groups(decoded, groups).contiguous(), x.abs()
    amax = sizes.amax()
    nonfinite, unit, finite = amax.new_zeros(()), amax.new_ones(()), None
    if careful:
        finite = x.isfinite() & decoded.isfinite()
        x, decoded, sizes = (torch.where(finite, part, 0) for part in (x, decoded, sizes))
        nonfinite, unit = (~finite).sum(dtype=torch.float32), sizes.amax().clamp_min(2.0**-126)
    if isinstance(result, QuantizedTensor):
        live = finite if groups is None else zero_past_groups(torch.ones_like(x, dtype=torch.bool), groups)
        clipped = _count_clipped(x, sizes, result, live if finite is None or live is None else live & finite)
    else:
        clipped = unit * math.nan
    flushed = sizes.sign_()
    flushed = flushed.sum() - flushed.mul_(decoded).ne_(0).sum()
    error = decoded.sub_(x)
    signal, noise = (_squares(part / unit if careful else part) for part in (x, error))
    return torch.stack([signal, noise, nonfinite, flushed, clipped, amax, unit])


def _count_clipped(
    x: torch.Tensor, sizes: torch.Tensor, q: QuantizedTensor, counted: torch.Tensor | None
) -> torch.Tensor:
    low, high = (None if end is None else end.mT for end in limits(q.mT)) if q.transposed else limits(q)
    assert high is not None
    outside = high.lt_(sizes) if low is None else high.lt_(x).add_(low.gt_(x))
    return (outside if counted is None else outside.mul_(counted)).sum()


def _squares(x: torch.Tensor) -> torch.Tensor:
    return torch.dot(x.view(-1), x.view(-1)) if x.is_cpu else x.square().sum()
