"""MS-EDEN, the unbiased quantizer of Quartet II (Panferov et al., arXiv 2601.22813)."""

from typing import Any

import torch

from mxarray import formats
from mxarray.core import packing, row_indices
from mxarray.core.blocks import blocks
from mxarray.core.errors import as_int, check_float_tensor, describe
from mxarray.core.geometry import Extent
from mxarray.core.groups import Groups
from mxarray.core.keys import required_key
from mxarray.core.tensor import QuantizedTensor, evolve, geometry
from mxarray.formats import Format, Quantizer, per_tensor
from mxarray.formats.quantizer import Describable, as_quantizer
from mxarray.formats.request import Encoding
from mxarray.formats.two_level import SHORTEST_CORRECTED, with_headroom
from mxarray.primitives.backends import selection
from mxarray.primitives.fusion import fuses
from mxarray.primitives.groups import groups_of_rows
from mxarray.primitives.primitive import Context, Primitive
from mxarray.primitives.reblock import refined
from mxarray.transforms.autograd import unlinked
from mxarray.transforms.rules.quantize import as_request, dequantize, quantize, run_requests
from mxarray.transforms.tracing import traceable

_SCALES = per_tensor(formats.e4m3)


class Eden(Describable):
    """Keeps the codes of `quantizer`, and corrects its E4M3 block scales instead.

    The scales of each run of `size` values are multiplied by `<x, x> / <x, q>` and rounded stochastically.
    After a keyed Hadamard transform of that size, the result is close to unbiased. That fails for a
    few values, so the last `length % 32` of an axis or group are rounded stochastically instead.
    Call it like a Quantizer.
    """

    quantizer: Quantizer
    size: int

    def __init__(self, quantizer: Quantizer | Format, size: int = 128) -> None:
        inner, size = as_quantizer("Eden", quantizer), as_int("Eden", "size", size)
        if not (
            isinstance(inner, Quantizer)
            and inner.format.scale == formats.e4m3
            and inner.format.outer
            and inner.format.run in (8, 16, 32)
        ):
            raise TypeError(
                f"Eden: needs E4M3 scales on 8, 16 or 32 values, like mx.nvfp4, got {describe(quantizer)}."
            )
        if size % inner.format.run or not 0 < size <= 1024:
            raise ValueError(f"Eden: size must be a multiple of {inner.format.run} up to 1024, got {size}.")
        self._fill(inner, size)

    @property
    def needs_key(self) -> bool:
        return True

    def _encoding(self, axis: int) -> Encoding:
        return self.quantizer._encoding(axis)._replace(corrected=self.size)

    def __call__(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> QuantizedTensor:
        return _corrected(self, x, axis, groups, key)


def _by_halves(terms: torch.Tensor) -> torch.Tensor:
    """Sums over the last axis: the first half plus the second, until one term is left."""
    if spare := (1 << (terms.shape[-1] - 1).bit_length()) - terms.shape[-1]:
        terms = packing.extended(terms, -1, spare)
    while terms.shape[-1] > 1:
        terms = torch.add(*terms.chunk(2, -1))
    return terms[..., 0]


def _corrected_scales(x: torch.Tensor, q: QuantizedTensor, size: int, key: Any) -> torch.Tensor:
    runs = geometry(q)._replace(block=Extent(1, size))
    exact, rounded = blocks(x, runs), blocks(dequantize(unlinked(q), torch.float32), runs)
    unit = exact / exact.abs().amax(-1, keepdim=True)  # so that no square overflows
    # The order of torch's own sums depends on the device and the axis. This one goes block by block.
    terms = torch.stack([exact, rounded]).mul_(unit).unflatten(-1, (-1, q.format.run))
    correction = torch.div(*_by_halves(_by_halves(terms))).nan_to_num(1, 1, 1)
    one = x.new_ones(q.scales.shape[:-2] + (1,) * min(q.ndim, 2))
    wanted = dequantize(QuantizedTensor.from_parts(q.scales, one, _SCALES)) * refined(
        correction, runs, q.format.run
    )
    return quantize(wanted, _SCALES, q.axis, scale=1.0, rounding="stochastic", key=key).data


def _with_headroom(quantizer: Quantizer) -> Quantizer:
    e = with_headroom(quantizer._encoding(-1))
    return Quantizer(e.format, rounding=e.rounding, target_max=e.target_max, scale_max=e.scale_max)


@traceable
def _corrected(eden: Eden, x: torch.Tensor, axis: int, groups: Groups | None, key: Any) -> QuantizedTensor:
    check_float_tensor("quantize", "x", x)
    if key is not None and fuses(x, request := as_request((eden, axis, key), x.ndim)):
        return run_requests(x, groups_of_rows("quantize", x, groups), [request])[0]
    q = eden.quantizer(x, axis, groups, key)
    key, x = required_key("Eden", key, "rounding the scales", x.device), x.detach()
    if not isinstance(x.shape[q.axis], torch.SymInt):
        return _correct(eden, x, q, key)
    # The steps depend on the length, so a graph for any length holds them as one operator.
    context = Context("Eden", selection.owner(x.device), check=False)
    data, scales = _any_length.bind(context, x, q, key, eden=eden)
    return evolve(q, data=data, scales=scales)


def _run(
    _: Context, x: torch.Tensor, q: QuantizedTensor, key: torch.Tensor, eden: Eden
) -> list[torch.Tensor]:
    q = _correct(eden, x, q, key)
    return [part.clone(memory_format=torch.contiguous_format) for part in (q.data, q.scales)]


def _shapes(
    _: Context, x: torch.Tensor, q: QuantizedTensor, key: torch.Tensor, eden: Eden
) -> list[torch.Tensor]:
    return [part.new_empty(part.shape) for part in (q.data, q.scales)]


_any_length = Primitive("eden", _run, _shapes)


def _correct(eden: Eden, x: torch.Tensor, q: QuantizedTensor, key: torch.Tensor) -> QuantizedTensor:
    split, length = geometry(q).split, x.shape[q.axis]
    if split is None and length % SHORTEST_CORRECTED == 0:
        return evolve(q, scales=_corrected_scales(x.float(), q, eden.size, key.flip(0)))
    place, extent = row_indices.places(length, split, x.device)
    short = (place >= extent // SHORTEST_CORRECTED * SHORTEST_CORRECTED).view(-1, *[1] * (-1 - q.axis))
    scales = _corrected_scales(x.float().masked_fill(short, 0), q, eden.size, key.flip(0))
    rest = _with_headroom(eden.quantizer)(x, q.axis, q.groups, key)
    by_scale = blocks(short.expand(x.shape), geometry(q))[..., 0].bool()
    by_byte = (
        short
        if q.axis == -2
        else torch.arange(q.data.shape[-1], device=x.device)
        >= (length // SHORTEST_CORRECTED * SHORTEST_CORRECTED * q.format.element.storage_bits // 8)
    )
    return evolve(
        q, data=torch.where(by_byte, rest.data, q.data), scales=torch.where(by_scale, rest.scales, scales)
    )
