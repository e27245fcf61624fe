"""How torch_npu names each element."""

import functools
from typing import NamedTuple

import torch

from mxarray import formats
from mxarray.core import packing
from mxarray.core.derived import constant
from mxarray.core.layouts import ND
from mxarray.core.tensor import QuantizedTensor, evolve, stored
from mxarray.formats import Element
from mxarray.formats.element import look_up
from mxarray.primitives import layouts

E8M0 = 293


class Dtype(NamedTuple):
    code: int
    """256 plus the ACL code."""
    storage: torch.dtype

    @property
    def tag(self) -> int | None:
        """What a `*_dtype` argument takes. The vendor's meta functions refuse one for a native dtype."""
        return self.code if self.storage == torch.uint8 else None


DTYPES: dict[Element, Dtype] = {
    formats.e5m2: Dtype(291, torch.float8_e5m2),
    formats.e4m3: Dtype(292, torch.float8_e4m3fn),
    formats.e2m1: Dtype(296, torch.uint8),
    formats.e1m2: Dtype(297, torch.uint8),
    formats.hif8: Dtype(290, torch.uint8),
    formats.int8: Dtype(258, torch.int8),
    formats.int4: Dtype(285, torch.int32),  # eight to a word, in the order that they already have
}
FP8 = (formats.e4m3, formats.e5m2)
FLOAT8 = (*FP8, formats.hif8)


def tag(q: QuantizedTensor) -> int | None:
    return DTYPES[q.format.element].tag


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x` with row-major strides also on axes of length 1, since CANN reads a transposition from them."""
    return x.contiguous().view(-1).view(x.shape)


def codes(q: QuantizedTensor) -> torch.Tensor:
    """Row-major or device-tiled codes as an operator takes them: typed, and transposed by their strides."""
    data = q.data if q._device_tiles else dense(q.data)
    if q.format.element.storage_bits == 4 and data.storage_offset():
        data = data.clone()  # torch_npu would count the strides in codes, but the offset in bytes
    data = data.view(DTYPES[q.format.element].storage)
    return data.mT if q.transposed else data


@functools.cache
def e4m3_codes(element: Element) -> tuple[int, ...] | None:
    """The E4M3 code of each code, if E4M3 holds every value."""
    code_of = {repr(formats.e4m3.value(code)): code for code in range(256)}
    names = [repr(element.value(code)) for code in range(1 << element.storage_bits)]
    return tuple(code_of[name] for name in names) if code_of.keys() >= set(names) else None


def _table(element: Element) -> torch.Tensor:
    return torch.tensor(e4m3_codes(element), dtype=torch.uint8)


def as_int8(q: QuantizedTensor) -> QuantizedTensor:
    if q.format.element == formats.int8:
        return q
    narrow = packing.unpack(layouts.row_major(q).data, 4, stored(q).shape[-1])
    format = q.format.replace(element=formats.int8)
    return evolve(
        q, data=torch.add(narrow, narrow >= 8, alpha=240), format=format, layout=ND, _padding=(0, 0)
    )


def widened(q: QuantizedTensor) -> QuantizedTensor:
    """The same values with FP8 codes."""
    element = q.format.grid
    if element in FP8:
        return q
    q = layouts.row_major(q)
    narrow = packing.unpack(q.data, element.storage_bits, stored(q).shape[-1])
    data = look_up(constant(_table, q.device, element), narrow)
    return evolve(q, data=data, format=q.format.replace(element=formats.e4m3), _padding=(0, 0))
