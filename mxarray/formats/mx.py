"""E8M0 scales, which are powers of two: the OCP MX formats."""

import math
from collections.abc import Mapping

import torch

from mxarray.core.blocks import without_gaps
from mxarray.core.derived import constant
from mxarray.core.geometry import Geometry
from mxarray.core.record import named
from mxarray.formats.element import BINADE, EXPONENT, look_up
from mxarray.formats.request import Encoding, Request
from mxarray.formats.scale_type import Choice, Errors, ScaleType, given_part, refused_options

NAN_SCALE = 255


class PowerOfTwo(ScaleType):
    """The E8M0 scale type: byte `c` means `2**(c - 127)`, and 255 means NaN."""

    _rules = ("floor", "round_up", "even", "mse")
    _reads_integers_as_fractions = True

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float8_e8m0fnu

    @property
    def _significant_bits(self) -> int:
        return 0

    @property
    def codes_per_binade(self) -> int:
        return 1

    def store(self, wanted: torch.Tensor) -> torch.Tensor:
        return ((wanted.view(torch.int32) & EXPONENT) // BINADE).clamp_max(NAN_SCALE - 1).to(torch.uint8)

    def load(self, stored: torch.Tensor) -> torch.Tensor:
        return look_up(constant(_powers, stored.device), stored)

    def pick(
        self, extremes: Mapping[str, torch.Tensor], request: Request, geometry: Geometry, errors: Errors
    ) -> Choice:
        amax, encoding, wanted = extremes["size"], request.encoding, given_part(request.scale, geometry)
        byte = _bytes(amax, encoding).clamp(0, NAN_SCALE - 1) if wanted is None else self.store(wanted).int()
        byte = byte.masked_fill_(amax.view(torch.int32) >= EXPONENT, NAN_SCALE)
        if encoding.target < 0.5:  # only then does a block of zeros get a byte above 0
            byte = without_gaps(byte, geometry)
        return Choice(
            byte.to(torch.uint8, memory_format=torch.contiguous_format),
            None,
            prescale_correction(encoding, geometry, amax.device),
            look_up(constant(_factors, amax.device, encoding.prescale), byte),
        )

    def _check_options(self, encoding: Encoding) -> str | None:
        if encoding.target_max is not None and encoding.scale_rule != "round_up":
            return "target_max needs symmetric=True and a rule that aims at it, such as 'round_up'"
        if encoding.prescale != 1 and encoding.has_outer:
            return "prescale uses the global scale, so it needs a format without outer= and no global_scale"
        return refused_options(encoding, "prescale")


def carry(encoding: Encoding) -> int:
    """What a rule adds to the bits of amax, so that they reach the next exponent exactly when it steps up."""
    if encoding.scale_rule == "round_up":
        return 2 * BINADE - 1 - int(2 * math.frexp(encoding.target)[0] * BINADE)
    return BINADE >> encoding.format.grid.precision + 1 if encoding.scale_rule == "even" else 0


def _bytes(amax: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    bits, top = amax.view(torch.int32), math.frexp(encoding.target)[1] - 1
    if top <= 0:  # Only then does a subnormal amax matter. Its fraction lies one place lower.
        bits = torch.where(bits < BINADE, bits * 2 - BINADE, bits)
    if top < 0:  # the sum must not overflow
        return (bits + carry(encoding) & -BINADE) // BINADE - top
    return (bits + (carry(encoding) - top * BINADE) & -BINADE) // BINADE


def _powers() -> torch.Tensor:
    return torch.tensor([*(2.0 ** (byte - 127) for byte in range(NAN_SCALE)), math.nan], dtype=torch.float32)


def _factors(prescale: float) -> torch.Tensor:
    return 1 / _powers() * prescale


def prescale_correction(encoding: Encoding, geometry: Geometry, device: torch.device) -> torch.Tensor | None:
    if encoding.prescale == 1:
        return None
    return torch.full(geometry.global_shape, 1 / encoding.prescale, dtype=torch.float32, device=device)


e8m0 = named("e8m0", PowerOfTwo())
