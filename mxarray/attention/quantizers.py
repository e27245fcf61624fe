"""How published attention kernels quantize the probabilities."""

import torch

from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.formats import Element, Format, per_block, per_tensor
from mxarray.transforms.rules.quantize import quantize


class Cast(Record):
    """Rounds to an element without a scale."""

    element: Element
    needs_key = False

    def __call__(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> QuantizedTensor:
        return quantize(x, per_tensor(self.element), axis, groups=groups, scale=x.new_ones(()))


class UnroundedScale(Record):
    """Divides each block by its exact scale, and only then rounds that scale to the format's type."""

    format: Format
    needs_key = False

    def __call__(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> QuantizedTensor:
        exact = quantize(x, per_block(self.format.element, self.format.run), axis, groups=groups)
        return evolve(quantize(x, self.format, axis, groups=groups), data=exact.data)
