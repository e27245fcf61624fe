"""One quantization, spelled out for a backend."""

from typing import NamedTuple

from mxarray.core.formats import Format

SCALE_RULES = ("floor", "round_up", "even")
ROUNDINGS = ("nearest", "away", "floor")


class Encoding(NamedTuple):
    format: Format
    axis: int
    scale_rule: str
    rounding: str
