"""Where in a projection an adaptive quantizer is called, and arithmetic for each expert there."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from mxarray.core import blocks, row_indices
from mxarray.core.autograd_internals import is_known_false
from mxarray.core.errors import describe
from mxarray.core.geometry import WHOLE, Extent, Geometry
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Format, Quantizer
from mxarray.transforms.rules.quantize import quantize, quantize_with_amax


@attrs.frozen(eq=False)
class Site:
    """What an `mx.Adaptive` knows of its operand. mxarray makes it.

    Its methods work for each expert, never make the host wait, and serve dense layers too. They give and take
    one number per expert in the shape `batch`. With a `format`, they give one for each of its scales instead,
    as `[*batch, rows, columns]`, where all tokens of an expert share one row.
    """

    role: str
    """`"input"`, `"weight"` or `"gradient"`."""
    axis: int
    """The axis that the product sums over, along which blocks must run."""
    key: torch.Tensor | None
    shape: torch.Size
    """That of the operand."""
    _tokens: Groups | None

    @property
    def groups(self) -> Groups | None:
        """The split of the operand's rows. A weight has none, since it is a stack `[G, K, N]`."""
        return None if self.role == "weight" else self._tokens

    @property
    def batch(self) -> tuple[int, ...]:
        """`(G,)` with groups, and otherwise `()`. The shape of every parameter and state begins with it."""
        return () if self._tokens is None else (len(self._tokens),)

    def quantize(self, x: torch.Tensor, format: Format | Quantizer, **options: Any) -> QuantizedTensor:
        """`mx.quantize` with this site's axis, groups and key.

        `scale`, `zero_point` and `global_scale` may have the shapes that this class gives.
        """
        is_flipped, arguments = self._arguments(x, format, options)
        q = quantize(x.mT if is_flipped else x, format, **arguments)
        return q.mT if is_flipped else q

    def quantize_with_amax(
        self, x: torch.Tensor, format: Format | Quantizer, **scales: torch.Tensor
    ) -> tuple[QuantizedTensor, torch.Tensor]:
        """`quantize` with a given `scale` or `global_scale`, and `amax(x)`, from one read of `x`."""
        is_flipped, arguments = self._arguments(x, format, scales)
        quantizer = format if isinstance(format, Quantizer) else Quantizer(format)
        q, amax = quantize_with_amax(x.mT if is_flipped else x, quantizer, **arguments)
        return q.mT if is_flipped else q, amax

    def _arguments(
        self, x: torch.Tensor, format: Format | Quantizer, options: dict[str, Any]
    ) -> tuple[bool, dict[str, Any]]:
        """A weight that is a transposed view is quantized without a copy."""
        is_flipped = self.role == "weight" and x.stride(-2) < x.stride(-1) and "smooth" not in options
        arguments = {"groups": self.groups, "key": self.key, **options}
        geometry = self._geometry(format.format if isinstance(format, Quantizer) else format)
        for name, covers in (("scale", geometry), ("zero_point", geometry), ("global_scale", geometry.outer)):
            part = options.get(name)
            if isinstance(part, torch.Tensor) and not (name == "global_scale" and covers.block == WHOLE):
                part = self._spread(part, covers)
                arguments[name] = part.mT if is_flipped else part
        return is_flipped, arguments | {"axis": -3 - self.axis if is_flipped else self.axis}

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """Each expert's `values`, `[*batch]` or `[*batch, 1, columns]`, to broadcast against the operand."""
        rows = self._spread(values, Geometry(self.shape, Extent(1, 1), -1, self.groups))
        if self.groups is None:
            return rows
        return torch.where(row_indices.rows_past(self.groups, self.shape[0]), rows.detach(), rows)

    def _spread(self, values: torch.Tensor, geometry: Geometry) -> torch.Tensor:
        if values.ndim == 0 or values.shape == self.batch:
            values = values.expand(self.batch)[..., None, None]
        if values.shape[:-2] != self.batch or (self.groups is not None and values.shape[-2] != 1):
            rows = "rows" if self.groups is None else "1"
            raise ValueError(
                f"Site: needs one number per expert, in shape {self.batch}, or that shape followed by "
                f"({rows}, columns), got {describe(values)}."
            )
        if self.groups is None:
            return values
        return values[:, 0].index_select(0, geometry.scale_groups(values.device))

    def _geometry(self, format: Format | None) -> Geometry:
        return Geometry(self.shape, format or WHOLE, self.axis, self.groups)

    def _shared(self, format: Format | None) -> Geometry:
        """What the numbers of `sum` cover in an expert's weight, or in the one row that its tokens become."""
        if self.role == "weight":
            return self._geometry(format)
        columns = self._geometry(format).spans.get(-1, 1)
        return Geometry((*self.batch, 1, self.shape[-1]), Extent(1, columns), -1, None)

    def sum(self, values: torch.Tensor, format: Format | None = None) -> torch.Tensor:
        """The float32 sums of `values`, which have the operand's shape."""
        values = blocks.zero_past_groups(values.float(), self.groups)
        if self.groups is not None:
            rows = row_indices.scale_index(self.shape[0], None, self.groups, values.device)
            values = values.new_zeros(*self.batch, self.shape[-1]).index_add(0, rows, values)[:, None]
        elif self.role != "weight":
            values = values.sum(0, keepdim=True)
        sums = blocks.blocks(values, self._shared(format)).sum(-1)
        return sums if format else sums.reshape(self.batch)

    def count(self, device: torch.device, format: Format | None = None) -> torch.Tensor:
        """How many values each of those sums covers, in float32."""
        shared = self._shared(format)
        counts = torch.ones(*self.batch, 1, 1, device=device)
        for axis, span in shared.spans.items():
            length = shared.shape[axis]
            sizes = (length - torch.arange(0, length, span or length, device=device)).clamp(
                max=span or length
            )
            counts = counts * (sizes if axis == -1 else sizes[:, None])
        if self.role != "weight":
            counts = counts * (self.shape[0] if self.groups is None else self.groups.counts[:, None, None])
        return counts.expand(shared.scale_shape) if format else counts.reshape(self.batch)

    def amax(self, values: torch.Tensor) -> torch.Tensor:
        """The largest magnitude of each expert's `values`, in float32, with no gradient. NaN gives inf."""
        sizes = values.detach().abs().float().nan_to_num(torch.inf, torch.inf)
        sizes = blocks.zero_past_groups(sizes, self.groups)
        return blocks.block_maxima(sizes, self._geometry(None)).reshape(self.batch)

    def where(
        self, condition: torch.Tensor, compute: Callable[[], torch.Tensor], other: torch.Tensor
    ) -> torch.Tensor:
        """`torch.where(condition, compute(), other)` for experts that have tokens, and `other` for the rest.

        Eager code on a CPU skips `compute` when nothing needs it, which makes a first-step branch cheap.
        """
        if self._tokens is not None:
            condition = condition & by_expert(self._tokens.counts > 0, condition)
        if is_known_false(condition):
            return other
        return torch.where(condition, compute(), other)


def by_expert(mask: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`mask`, whose axes are the first of `like`, to broadcast against it."""
    return mask.reshape([*mask.shape, *[1] * (like.ndim - mask.ndim)])
