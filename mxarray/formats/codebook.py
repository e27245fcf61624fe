"""Elements that are a table of values, and NF4."""

import math
from collections.abc import Iterable

import torch

from mxarray.core.errors import describe
from mxarray.core.record import named
from mxarray.formats.element import Element


class Codebook(Element):
    """A table of 2 to 256 values, in any order, symmetric or not. Code `i` stands for `values[i]`.

    The values are rounded to float32, and the codes are densely packed. A value halfway between two entries
    goes to the lower one. A block's largest magnitude is scaled to the table's largest value.
    """

    values: tuple[float, ...]

    def __init__(self, values: Iterable[float] | torch.Tensor) -> None:
        try:
            table = torch.as_tensor(values, dtype=torch.float32, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"Codebook: values must be a list of numbers, got {describe(values)}.") from None
        if table.ndim != 1 or not 2 <= len(table) <= 256:
            raise ValueError(
                f"Codebook: needs a flat list of 2 to 256 values, got shape {tuple(table.shape)}."
            )
        if table.requires_grad:
            raise ValueError("Codebook: values are constants and get no gradient. Pass values.detach().")
        numbers = tuple(table.tolist())
        if not all(map(math.isfinite, numbers)) or len(set(numbers)) < len(numbers) or max(numbers) <= 0:
            raise ValueError(
                "Codebook: values must be finite and distinct in float32, and one must be positive, "
                f"got {numbers}."
            )
        self._fill(numbers)

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    def value(self, code: int) -> float:
        return self.values[code] if code < len(self.values) else math.nan


# The normal quantiles of QLoRA (arXiv 2305.14314), as bitsandbytes stores them.
# fmt: off
nf4 = named("nf4", Codebook([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]))
# fmt: on
