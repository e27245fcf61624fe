"""MS-EDEN, the unbiased quantizer of Quartet II (Panferov et al., arXiv 2601.22813)."""

from typing import Any

import attrs
import torch

from mxarray.core import elements
from mxarray.core.blocking import Geometry
from mxarray.core.errors import as_int, describe
from mxarray.core.formats import Format, per_tensor
from mxarray.core.groups import Groups
from mxarray.core.keys import required_key
from mxarray.core.record import Record, record
from mxarray.core.tensor import QuantizedTensor, evolve, geometry
from mxarray.primitives.axes import blocks
from mxarray.primitives.reblock import refined
from mxarray.transforms.autograd import unlinked
from mxarray.transforms.quantization import Quantizer, as_quantizer, dequantize, quantize
from mxarray.transforms.tracing import traceable


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Eden(Record):
    """Keeps the codes of `quantizer`, and corrects its E4M3 block scales instead.

    The scales of each run of `size` values are multiplied by `<x, x> / <x, q>` and rounded stochastically.
    After a keyed Hadamard transform of that size, the result is close to unbiased. Call it like a Quantizer.
    """

    quantizer: Quantizer
    size: int

    def __init__(self, quantizer: Quantizer | Format, size: int = 128) -> None:
        inner, size = as_quantizer("Eden", quantizer), as_int("Eden", "size", size)
        if not (isinstance(inner, Quantizer) and inner.format.is_two_level and inner.format.run):
            raise TypeError(
                f"Eden: needs 1-D blocks with E4M3 scales, as in mx.nvfp4, got {describe(quantizer)}."
            )
        if size % inner.format.run or not 0 < size <= 1024:
            raise ValueError(f"Eden: size must be a multiple of {inner.format.run} up to 1024, got {size}.")
        self._fill(inner, size)

    @property
    def needs_key(self) -> bool:
        return True

    def __call__(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> QuantizedTensor:
        return _corrected(self, x, axis, groups, key)


@traceable
def _corrected(eden: Eden, x: torch.Tensor, axis: int, groups: Groups | None, key: Any) -> QuantizedTensor:
    q = eden.quantizer(x, axis, groups, key)
    key = required_key("Eden", key, "rounding the scales", x.device)
    runs: Geometry = geometry(q)._replace(format=q.format.replace(block=eden.size))
    exact, rounded = (
        blocks(values, runs) for values in (x.detach().float(), dequantize(unlinked(q), torch.float32))
    )
    unit = exact / exact.abs().amax(-1, keepdim=True)  # so that no square overflows
    correction = ((unit * exact).sum(-1) / (unit * rounded).sum(-1)).nan_to_num(1, 1, 1)
    as_values = QuantizedTensor.from_parts(
        q.scales, x.new_ones(q.scales.shape[:-2] + (1,) * min(q.ndim, 2)), _SCALES
    )
    wanted = dequantize(as_values) * refined(correction, runs, q.format.run)
    scales = quantize(wanted, _SCALES, axis, scale=1.0, rounding="stochastic", key=key.flip(0))
    return evolve(q, scales=scales.data)


_SCALES = per_tensor(elements.e4m3)
