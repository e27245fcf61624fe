"""Changes of layout. They keep every value, and carry no gradient: the link is dropped or left as it is."""

import torch

from mxarray.core import layouts, packing, scale_layouts
from mxarray.core.blocks import zero_past_groups
from mxarray.core.layouts import ND, Layout
from mxarray.core.tensor import QuantizedTensor, evolve, geometry, gridded_parts, stored
from mxarray.core.torch_internals import is_concrete
from mxarray.primitives.backends import selection
from mxarray.primitives.primitive import Context, Primitive, Tensors


def _run(context: Context, q: QuantizedTensor) -> Tensors:
    return [context.backend.from_device_tiles(q)]


def _shapes(_: Context, q: QuantizedTensor) -> Tensors:
    return [q.data.new_empty(q.data.shape)]


_FROM_DEVICE_TILES = Primitive("from_device_tiles", _run, _shapes)


def row_major(q: QuantizedTensor) -> QuantizedTensor:
    if q.layout == ND:
        return q
    data, (rows, columns), bits = q.data, stored(q).shape[-2:], q.format.element.storage_bits
    if not q._device_tiles:
        data = layouts.untile(data, rows, packing.packed_length(columns, bits))
    else:
        (data,) = _FROM_DEVICE_TILES.bind(Context("to_layout", selection.owner(q.device), False), q)
    return evolve(q, data=data, layout=ND, _device_tiles=False, _padding=(0, packing.padding(columns, bits)))


def tiled(q: QuantizedTensor, layout: Layout) -> QuantizedTensor:
    """`q` in `layout`, with `data` holding the bytes in that very order."""
    if q.layout == layout and not q._device_tiles:
        return q
    q = row_major(q)
    if layout.c0 is None:
        return q
    rows, columns = stored(q).shape[-2:]
    data = layouts.tile(q.data, layout.c0 * q.format.element.storage_bits // 8)
    padding = (packing.shortfall(rows, layouts.TILE_ROWS), packing.shortfall(columns, layout.c0))
    return evolve(q, data=data, layout=layout, _padding=padding)


def with_layout(q: QuantizedTensor, layout: Layout) -> QuantizedTensor:
    """`q` in `layout`, in the device's own tiled storage if it has that."""
    owner = selection.owner(q.device)
    # Such storage cannot be sliced, which vmap would do.
    if layout == ND or not (owner.has_tiles(q, layout) and is_concrete(q.data)):
        return q if q.layout == layout else tiled(q, layout)
    if q.layout == layout and q._device_tiles:
        return q
    q = row_major(q)
    return evolve(q, data=owner.to_device_tiles(q, layout), layout=layout, _device_tiles=True)


def with_scale_layout(q: QuantizedTensor, name: str) -> QuantizedTensor:
    if q.scale_layout == name:
        return q
    if q.transposed:
        return with_scale_layout(q.mT, name).mT
    plain = scale_layouts.to_plain(q.scales, geometry(q), q.scale_layout)
    return evolve(q, scales=scale_layouts.from_plain(plain, geometry(q), name), scale_layout=name)


def plain(q: QuantizedTensor) -> QuantizedTensor:
    """Row-major codes and plain scales."""
    return with_scale_layout(row_major(q), "plain")


def laid_out_like(q: QuantizedTensor, model: QuantizedTensor) -> QuantizedTensor:
    """`q` in the layouts of `model`, as far as its shape and blocked axis can have them."""
    if q.ndim < 2:
        return with_scale_layout(q, "paired") if model.scale_layout == "paired" else q
    if model.scale_layout != "swizzled" or q.axis >= -2:
        q = with_scale_layout(q, model.scale_layout)
    return with_layout(q, model.layout)


def without_tail(q: QuantizedTensor) -> QuantizedTensor:
    """`q` with zeros in the bytes that no group uses."""
    if q.transposed:
        return without_tail(q.mT).mT
    flat = plain(q)
    names = ["data", *(gridded_parts(flat) if geometry(q).split is None else ())]
    parts = {name: zero_past_groups(getattr(flat, name), q.groups) for name in names}
    return laid_out_like(evolve(flat, **parts), q)


def cleaned(q: QuantizedTensor) -> QuantizedTensor:
    """`q` without what its device left in gaps and past the last group."""
    return q if q.groups is None or not selection.owner(q.device).leaves_gaps else without_tail(q)


def portable(q: QuantizedTensor) -> QuantizedTensor:
    """`q` with the bytes that it would have on any other device."""
    return tiled(cleaned(q), q.layout)


def repacked(q: QuantizedTensor, transposed: bool) -> QuantizedTensor:
    """An ungrouped value, with its codes moved so that they are stored in the given orientation."""
    if q.transposed == transposed:
        return q
    q, bits = plain(q), q.format.element.storage_bits
    codes: torch.Tensor = packing.unpack(q.data, bits, stored(q).shape[-1]).mT
    padding = (0, packing.padding(codes.shape[-1], bits))
    return evolve(q, data=packing.pack(codes, bits), transposed=transposed, _padding=padding)
