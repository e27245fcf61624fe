"""The scale rule of Quartet, which follows each block's standard deviation."""

import torch

from mxarray.core.record import Record

DEVIATION = "deviation"
"""Its name in an `Encoding`."""


class Deviation(Record):
    """A scale rule like any function of the blocks, except that a backend may have a kernel for it."""

    factor: float
    floor: float

    def __call__(self, blocks: torch.Tensor) -> torch.Tensor:
        return blocks.std(-1, correction=0) * self.factor + self.floor
