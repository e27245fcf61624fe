"""The immutable quantized value."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import attrs
import torch

from mxarray.core import packing, scale_layouts
from mxarray.core.geometry import WHOLE, Geometry
from mxarray.core.groups import Groups
from mxarray.core.layouts import ND, TILE_ROWS, Layout
from mxarray.core.record import METHODS, from_key
from mxarray.core.torch_internals import register_node

if TYPE_CHECKING:
    from mxarray.formats import Format

_PARTS = ("data", "scales", "global_scale", "zero_point")
CHILDREN = (*_PARTS, "groups", "_link")
_STATIC = ("axis", "dtype", "scale_layout", "transposed", "_padding", "_device_tiles", "_vectors")


@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False, slots=False)
class QuantizedTensor:
    """Codes, their scales, and what is needed to read them. A pytree, not a tensor subclass.

    Made by `mx.quantize` or `QuantizedTensor.from_parts`. The shape is derived from `data`,
    so that it stays right when vmap adds or removes a dimension.
    """

    data: torch.Tensor
    """uint8 codes, packed along the stored last dimension. `mT` leaves them as they are."""
    scales: torch.Tensor
    """What each block stores, in the logical shape with the blocked axis replaced by the block count.

    That is the plain layout. `mT` leaves scales in any other as they are."""
    global_scale: torch.Tensor | None
    """A float32 factor of every scale: one for each trailing matrix, or with groups for each group.

    If the format's `outer` is an axis or a length, it is shaped like the scales of such blocks."""
    zero_point: torch.Tensor | None
    """int8, in the shape of plain scales. A value is `(code - zero_point) * scale`."""
    groups: Groups | None
    """The split of the stored rows."""
    format: "Format"
    axis: int
    """The blocked axis, counted from the end."""
    dtype: torch.dtype
    """The dtype of the source, and the default of results."""
    layout: Layout
    scale_layout: str
    transposed: bool
    """Whether the last two axes are swapped relative to `data`."""
    # The rows and columns of zero codes that `data` holds beyond the stored shape.
    _padding: tuple[int, int]
    # Whether the device keeps the tiles of `layout` behind a `data` of row-major shape, as an Ascend does.
    _device_tiles: bool
    # Whether a scale that would cover a matrix covers one vector, also after vmap has stacked several.
    _vectors: bool
    # Four bytes expanded to the logical shape. Consumers send their cotangent here, and
    # `quantize` passes it on to the source. None when no gradient is tracked.
    _link: torch.Tensor | None

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("QuantizedTensor: make one with mx.quantize or QuantizedTensor.from_parts.")

    @staticmethod
    def from_parts(
        data: torch.Tensor,
        scales: torch.Tensor,
        format: "Format",
        *,
        axis: int = -1,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        groups: Groups | None = None,
        scale_layout: str = "plain",
        zero_point: torch.Tensor | None = None,
        global_scale: torch.Tensor | float | None = None,
    ) -> "QuantizedTensor":
        """Wrap existing codes and scales, without copying them.

        `data` is uint8 or the element's own torch dtype, and `scales` is uint8 or the scale type's own.
        Give `shape` when packing has padded the last dimension. `dtype` is the default dtype of results.
        """
        result: QuantizedTensor = METHODS["from_parts"](
            data, scales, format, axis, shape, dtype, groups, scale_layout, zero_point, global_scale
        )
        return result

    @property
    def shape(self) -> torch.Size:
        shape = list(self.data.shape)
        if self.layout.c0 is not None and not self._device_tiles:
            shape[-4:] = shape[-3] * TILE_ROWS - self._padding[0], shape[-4] * shape[-1]
        shape[-1] = shape[-1] * 8 // self.format.element.storage_bits - self._padding[1]
        if self.transposed:
            shape[-2], shape[-1] = shape[-1], shape[-2]
        return torch.Size(shape)

    @property
    def ndim(self) -> int:
        is_tiled = self.layout.c0 is not None and not self._device_tiles
        return self.data.ndim - 2 if is_tiled else self.data.ndim

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def group_axis(self) -> int | None:
        """The axis that `groups` splits."""
        if self.groups is None:
            return None
        return -1 if self.transposed else -2

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """What each block stores, by name and as `[*scales.shape, count]`, with its scale in float32."""
        return self.format.scaling._unpack(self.scales, self.format.run)

    @property
    def nbytes(self) -> int:
        """The bytes of codes and scales."""
        return sum(part.numel() * part.element_size() for part in parts_of(self).values())

    @property
    def mT(self) -> "QuantizedTensor":
        """The value with its last two axes swapped. Copies nothing."""
        if self.ndim < 2:
            raise ValueError(f"mT: needs at least 2 dimensions, got shape {tuple(self.shape)}.")
        parts = gridded_parts(self)
        for name, part in parts.items():
            parts[name] = part.mT
        return evolve(
            self,
            **parts,
            axis=self.axis if self.axis < -2 else -3 - self.axis,
            transposed=not self.transposed,
            _link=None if self._link is None else self._link.mT,
        )

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        """The same value on another device."""
        result: QuantizedTensor = METHODS["to"](self, device)
        return result

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values in `dtype`, as `mx.dequantize` gives them."""
        result: torch.Tensor = METHODS["dequantize"](self, dtype)
        return result

    def reshape(self, *shape: int | Sequence[int]) -> "QuantizedTensor":
        """The same values in another shape, which must keep every block whole. One length may be -1."""
        result: QuantizedTensor = METHODS["reshape"](self, shape)
        return result

    def permute(self, *axes: int | Sequence[int]) -> "QuantizedTensor":
        """The same values with their axes in the given order. The blocks follow their axis."""
        result: QuantizedTensor = METHODS["permute"](self, axes)
        return result

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        result: QuantizedTensor = METHODS["index"](self, index)
        return result

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["QuantizedTensor"]:
        # Python's default would take the IndexError of a blocked axis for the end, and yield nothing.
        return iter([self[position] for position in range(len(self))])

    def __matmul__(self, other: "Operand") -> torch.Tensor:
        result: torch.Tensor = METHODS["matmul"](self, other)
        return result

    def __rmatmul__(self, other: "Operand") -> torch.Tensor:
        result: torch.Tensor = METHODS["matmul"](other, self)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, _flatten(METHODS["portable"](evolve(self, _link=None)))

    def _repr_html_(self) -> str:
        result: str = METHODS["html"](self)
        return result

    def __repr__(self) -> str:
        if not isinstance(self.data, torch.Tensor) or self.data.ndim < least_data_rank(self):
            return f"QuantizedTensor({self.format}, data={self.data!r})"
        fields = [f"{self.format}", f"shape={tuple(self.shape)}", f"axis={self.axis}", f"dtype={self.dtype}"]
        if self.groups is not None:
            fields.append(f"groups={len(self.groups)}")
        if self.layout != ND:
            fields.append(f"layout={self.layout}")
        if self.scale_layout != "plain":
            fields.append(f"scale_layout={self.scale_layout!r}")
        if self.device.type != "cpu":
            fields.append(f"device='{self.device}'")
        return f"QuantizedTensor({', '.join(fields)})"


Operand: TypeAlias = torch.Tensor | QuantizedTensor

_FIELDS = (*CHILDREN, *_STATIC, "format", "layout")
settings = operator.attrgetter(*_STATIC, "format._key", "layout._key")
"""The fields of a value that are not tensors, in plain values."""


def _build(fields: dict[str, Any]) -> QuantizedTensor:
    q = object.__new__(QuantizedTensor)
    for name in _FIELDS:
        object.__setattr__(q, name, fields.get(name))
    return q


class Shaped(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...


def assemble(
    data: torch.Tensor,
    scales: torch.Tensor,
    format: "Format",
    axis: int,
    source: Shaped,
    groups: Groups | None,
    scale_layout: str = "plain",
    zero_point: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
) -> QuantizedTensor:
    """An untransposed, row-major value with the shape and dtype of `source`, unchecked."""
    return _build(
        {
            "data": data,
            "scales": scales,
            "zero_point": zero_point,
            "global_scale": global_scale,
            "groups": groups,
            "format": format,
            "axis": axis,
            "dtype": source.dtype,
            "layout": ND,
            "scale_layout": scale_layout,
            "transposed": False,
            "_padding": (0, packing.padding(source.shape[-1], format.element.storage_bits)),
            "_device_tiles": False,
            "_vectors": len(source.shape) == 1 and reaches_across(format, global_scale is not None),
        }
    )


def refiller(
    source: Shaped, format: "Format", axis: int, scale_layout: str = "plain"
) -> Callable[..., QuantizedTensor]:
    """A quick `assemble` for many matrices like `source`, from their parts and groups. Eager only."""
    nothing: Any = None
    model = vars(assemble(nothing, nothing, format, axis, source, None, scale_layout))

    def build(
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | None,
        zero_point: torch.Tensor | None,
        groups: Groups | None,
    ) -> QuantizedTensor:
        q = object.__new__(QuantizedTensor)
        q.__dict__.update(
            model, data=data, scales=scales, global_scale=global_scale, zero_point=zero_point, groups=groups
        )
        return q

    return build


def evolve(q: QuantizedTensor, **changes: Any) -> QuantizedTensor:
    """A copy with some fields changed, unchecked."""
    if torch.compiler.is_dynamo_compiling():
        return _build({name: changes[name] if name in changes else getattr(q, name) for name in _FIELDS})
    copy = object.__new__(QuantizedTensor)
    copy.__dict__.update(q.__dict__, **changes)
    return copy


def link_of(q: QuantizedTensor) -> torch.Tensor:
    """The link of `q`, or zeros that can serve as one."""
    return q.data.new_zeros((), dtype=q.dtype).expand(q.shape) if q._link is None else q._link


def stored(q: QuantizedTensor) -> QuantizedTensor:
    """`q` in the orientation of its data."""
    return q.mT if q.transposed else q


def geometry(q: QuantizedTensor) -> Geometry:
    """What the scales of an untransposed value cover."""
    return Geometry(q.shape, q.format, q.axis, q.groups, q._vectors)


def reaches_across(format: "Format", has_global_scale: bool) -> bool:
    """Whether some scale covers more than a run along the blocked axis."""
    return format.across != 1 or (has_global_scale and format.outer_extent == WHOLE)


def gridded_parts(q: QuantizedTensor) -> dict[str, torch.Tensor]:
    """The parts that have an axis for each of the tensor's, in its logical order."""
    parts = {"scales": q.scales} if q.scale_layout == "plain" else {}
    if q.zero_point is not None:
        parts["zero_point"] = q.zero_point
    if q.global_scale is not None and q.format.outer_extent != WHOLE:
        parts["global_scale"] = q.global_scale
    return parts


class PartType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def part_types(format: "Format", geometry: Geometry, scale_layout: str) -> dict[str, PartType]:
    """Every part that a row-major, untransposed value can have."""
    width = packing.packed_length(geometry.shape[-1], format.element.storage_bits)
    return {
        "data": PartType(torch.uint8, (*geometry.shape[:-1], width)),
        "scales": PartType(format.scale_dtype, scale_layouts.shape(geometry, scale_layout)),
        "global_scale": PartType(torch.float32, geometry.global_shape),
        "zero_point": PartType(torch.int8, geometry.scale_shape),
    }


def own_axes(q: QuantizedTensor) -> int:
    """How many trailing axes the blocks, groups and layouts involve. Those before them are a plain batch."""
    is_matrix = q.transposed or q.groups is not None or q.layout != ND or q.scale_layout == "swizzled"
    is_wide = reaches_across(q.format, q.global_scale is not None)
    return max(-q.axis, 2 if is_matrix or (is_wide and not q._vectors) else 1)


def least_data_rank(q: QuantizedTensor) -> int:
    return own_axes(q) + (2 if q.layout != ND and not q._device_tiles else 0)


def parts_of(q: QuantizedTensor) -> dict[str, torch.Tensor]:
    return {name: getattr(q, name) for name in _PARTS if getattr(q, name) is not None}


def map_parts(function: Callable[[torch.Tensor], torch.Tensor], q: QuantizedTensor) -> QuantizedTensor:
    """Apply a change of device or of leading dimensions to codes and scales alike. Drops the link."""
    return evolve(q, **{name: function(part) for name, part in parts_of(q).items()}, _link=None)


def _flatten(q: QuantizedTensor) -> tuple[list[Any], Any]:
    # torch treats None as a leaf, and vmap rejects it, so absent children are left out.
    present = tuple([name for name in CHILDREN if getattr(q, name) is not None])
    static = tuple([getattr(q, name) for name in _STATIC])
    return [getattr(q, name) for name in present], (present, static, q.format._key, q.layout._key)


def _unflatten(children: Iterable[Any], context: Any) -> QuantizedTensor:
    present, static, format, layout = context
    fields = dict(zip((*present, *_STATIC), (*children, *static), strict=True))
    return _build({**fields, "format": from_key(format), "layout": from_key(layout)})


register_node(QuantizedTensor, _flatten, _unflatten)
