"""The HTML view of a quantized tensor. It reads only a corner, so its cost does not grow with the tensor."""

from collections.abc import Sequence
from html import escape

import torch

from mxarray.analysis import tables
from mxarray.core import packing, scale_layouts
from mxarray.core.groups import wrap_ends
from mxarray.core.layouts import ND, TILE_ROWS, untile
from mxarray.core.tensor import QuantizedTensor, evolve, geometry, least_data_rank, parts_of, stored
from mxarray.core.torch_internals import is_concrete
from mxarray.primitives.backends.selection import backend
from mxarray.primitives.dequantize import dequantize

_ROWS, _COLUMNS, _GROUPS = 4, 8, 8


def html(q: QuantizedTensor) -> str:
    """The format, the parts and the first values of `q`."""
    if not isinstance(q.data, torch.Tensor) or q.data.ndim < least_data_rank(q):
        return f"<pre>{escape(repr(q))}</pre>"
    facts = [str(tuple(q.shape)), f"from {_dtype(q.dtype)}", f"blocked along axis {q.axis}"]
    if q.shape.numel():
        facts.append(f"{8 * q.nbytes / q.shape.numel():.2f} bits per value")
    if q.transposed:
        facts.append("transposed")
    if q.device.type != "cpu":
        facts.append(f"on {q.device}")
    one_split = q.groups is None or q.groups.ends.ndim == 1
    readable = one_split and is_concrete(*parts_of(q).values())
    if q.groups is not None and readable:
        more = f", … ({len(q.groups)} in all)" if len(q.groups) > _GROUPS else ""
        facts.append(f"groups of {', '.join(map(str, q.groups.counts[:_GROUPS].tolist()))}{more}")
    elif q.groups is not None:
        facts.append(f"{len(q.groups)} groups")
    # A device's own tiles cannot be sliced.
    values = [_values(q)] if readable and q.shape.numel() and not q._device_tiles else []
    return tables.card(f"QuantizedTensor {q.format}", " · ".join(facts), _parts(q), *values)


def _dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _parts(q: QuantizedTensor) -> tables.Rows:
    kinds = {
        "data": (str(q.format.element), str(q.layout)),
        "scales": (_dtype(q.format.scale), q.scale_layout),
    }
    return [
        ["part", "type", "layout", "shape", "bytes"],
        *(
            [name, *kinds.get(name, (_dtype(part.dtype), "")), str(tuple(part.shape)), f"{part.nbytes:,}"]
            for name, part in parts_of(q).items()
        ),
    ]


def _values(q: QuantizedTensor) -> tables.Rows:
    size = (_COLUMNS, _ROWS) if q.transposed else (_ROWS, _COLUMNS)
    with backend("reference"):
        values = torch.atleast_2d(dequantize(_corner(stored(q), size), torch.float32)).flatten(0, -2)
    values = values.mT if q.transposed else values
    wider = ["…"] * (q.shape[-1] > _COLUMNS)
    rows = [["values", *map(str, range(values.shape[1])), *wider]]
    for number, row in enumerate(values.tolist()):
        index = [*[0] * (q.ndim - 2), number] if q.ndim > 1 else []
        rows.append([str(index) if index else "", *(f"{value + 0.0:.4g}" for value in row), *wider])
    return rows


def _first(part: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return part[tuple(slice(length) for length in shape)].cpu()


def _corner(q: QuantizedTensor, size: tuple[int, int]) -> QuantizedTensor:
    """The first rows and columns of an untransposed value's first matrix, on the CPU."""
    shape = list(map(min, q.shape, (*[1] * q.ndim, *size)[-q.ndim :]))
    bits, batch = q.format.element.storage_bits, shape[:-2]
    width = packing.packed_length(shape[-1], bits)
    if q.layout == ND:
        data = _first(q.data, (*shape[:-1], width))
    else:
        tiles = -(-width // q.data.shape[-1]), -(-shape[-2] // TILE_ROWS)
        data = untile(_first(q.data, (*batch, *tiles)), shape[-2], width)
    groups = None if q.groups is None else wrap_ends(q.groups.ends.cpu().clamp(0, shape[-2]))
    cover = geometry(q)._replace(shape=shape, groups=groups)
    wanted = scale_layouts.shape(cover, q.scale_layout)
    if q.scale_layout == "swizzled":  # the first tiles are the first bytes
        scales = _first(q.scales.flatten(-2), (*batch, wanted[-2] * wanted[-1])).reshape(wanted)
    else:
        scales = _first(q.scales, wanted)
    return evolve(
        q,
        data=data,
        scales=scales,
        zero_point=None if q.zero_point is None else _first(q.zero_point, cover.scale_shape),
        global_scale=None if q.global_scale is None else _first(q.global_scale, cover.global_shape),
        groups=groups,
        layout=ND,
        _padding=(0, packing.padding(shape[-1], bits)),
        _link=None,
    )
