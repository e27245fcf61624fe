"""Any format, by its own torch code on pieces that stay in cache.

A piece is a window of some matrices. It lies within one group, and holds whole blocks and rotations.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from mxarray.core import noise, packing
from mxarray.core.geometry import Geometry
from mxarray.core.groups import Groups
from mxarray.core.row_indices import Span
from mxarray.core.tensor import QuantizedTensor, assemble, geometry, part_types, parts_of
from mxarray.formats.request import Encoding, Request
from mxarray.formats.source import Quantized, Source, Values
from mxarray.primitives import layouts
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends.cpu import elements, memory, rotate
from mxarray.primitives.backends.emulated import gradients as formulas
from mxarray.primitives.backends.emulated import quantize as definition

ELEMENTS = 1 << 18
"""The values of a piece. It does not grow with the threads, since peak memory would too."""
_BYTE_RUN = 8
"""This many codes of any width fill whole bytes."""
_NARROWEST = 64


class _Piece(NamedTuple):
    matrices: range
    rows: range
    columns: range
    group: int
    group_start: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.matrices), len(self.rows), len(self.columns)

    def of(self, stack: torch.Tensor) -> torch.Tensor:
        return stack[_slice(self.matrices), _slice(self.rows), _slice(self.columns)]

    def of_data(self, data: torch.Tensor, bits: int) -> torch.Tensor:
        columns = range(self.columns.start * bits // 8, packing.packed_length(self.columns.stop, bits))
        return self._replace(columns=columns).of(data)

    def of_scales(self, stack: torch.Tensor, cover: Geometry) -> torch.Tensor:
        down, across = cover.spans.get(-2, 1), cover.spans.get(-1, 1)
        if cover.split is None:
            rows = _covering(self.rows, down)
        else:
            first = self.group + (0 if down is None else self.group_start // down)
            rows = _shifted(_covering(_shifted(self.rows, -self.group_start), down), first)
        return self._replace(rows=rows, columns=_covering(self.columns, across)).of(stack)


def _slice(run: range) -> slice:
    return slice(run.start, run.stop)


def _shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


def _covering(run: range, span: Span) -> range:
    """The scales of some positions."""
    return range(1) if span is None else range(run.start // span, -(-run.stop // span))


def _runs(whole: range, length: int) -> list[range]:
    return [whole[start : start + length] for start in range(0, len(whole), length)] or [whole]


def _stack(part: torch.Tensor) -> torch.Tensor:
    return part.reshape(math.prod(part.shape[:-2]), *part.shape[-2:])


def _unit(whole: Geometry, axis: int, rotation: int = 0) -> int:
    """What the edges of pieces are multiples of."""
    spans = [cover.spans.get(axis) or 1 for cover in (whole, whole.outer)]
    return math.lcm(
        *spans, _BYTE_RUN if axis == -1 else 1, rotation if rotation and axis == whole.axis else 1
    )


def _cut(whole: Geometry, rotation: int = 0, uncut: int | None = None) -> Iterator[list[_Piece]]:
    """The pieces of each group of a few matrices, which have the whole length of the `uncut` axis."""
    *batch, rows, columns = whole.shape
    unit = _unit(whole, -1, rotation)
    ends = [rows] if whole.groups is None else whole.groups.ends.tolist()
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        length = max(end - start, 1)
        lowest = length if uncut == -2 else _unit(whole, -2, rotation)
        widest = columns if uncut == -1 else max(ELEMENTS // min(lowest, length), _NARROWEST)
        width = min(-(-widest // unit) * unit, columns)
        height = max(ELEMENTS // (width * lowest), 1) * lowest
        windows = list(itertools.product(_runs(range(start, end), height), _runs(range(columns), width)))
        for matrices in _runs(range(math.prod(batch)), max(ELEMENTS // (length * columns), 1)):
            yield [_Piece(matrices, *window, group, start) for window in windows]


class _Margin(NamedTuple):
    """Blocks that are put before a piece along `axis`."""

    axis: int
    length: int

    def of_scales(self, cover: Geometry) -> "_Margin":
        span = cover.spans.get(self.axis, 1)
        return _Margin(self.axis, 0 if span is None else self.length // span)

    def added(self, part: torch.Tensor) -> torch.Tensor:
        sides = (self.length, 0) if self.axis == -1 else (0, 0, self.length, 0)
        return torch.nn.functional.pad(part, sides) if self.length else part

    def removed(self, part: torch.Tensor) -> torch.Tensor:
        return part.narrow(self.axis, self.length, part.shape[self.axis] - self.length)


class _Quantizer:
    """One request.

    Where a scale is measured over all pieces of a group, each piece gets a margin that holds the group's
    extremes. So the format's own code finds the same scale in every piece.
    """

    def __init__(self, x: torch.Tensor, groups: Groups | None, request: Request) -> None:
        encoding, self._source, self._x, self._request = request.encoding, x, _stack(x), request
        self._format, self._signs = encoding.format, request.signs(x.device)
        self._whole = whole = Geometry(x.shape, self._format, request.axis, groups)
        self._covers = {"scales": whole}
        self._covers |= {} if encoding.symmetric else {"zero_point": whole}
        self._covers |= {"global_scale": whole.outer} if encoding.has_global_scale else {}
        types = part_types(self._format, whole, "plain")
        self._parts = {
            name: memory.empty(types[name].shape, types[name].dtype).zero_()
            for name in ("data", *self._covers)
        }
        given = {"scale": whole, "zero_point": whole, "global_scale": whole.outer}
        self._given = {
            name: (_stack(part.reshape(cover.scale_shape)), cover)
            for name, cover in given.items()
            if (part := getattr(request, name)) is not None
        }

    def run(self) -> QuantizedTensor:
        format, whole, encoding = self._format, self._whole, self._request.encoding
        is_shared = format.block == "tensor" or (format.outer == "tensor" and not encoding.is_outer_given)
        uncut = whole.axis if "axis" in (format.block, format.outer) else None
        has_group_scales = any(cover.spans.get(-2, 1) is None for cover in self._covers.values())
        for pieces in _cut(whole, encoding.rotation, uncut):
            extremes = self._extremes(pieces) if is_shared and len(pieces) > 1 and pieces[0].rows else None
            for piece in pieces if pieces[0].rows or has_group_scales else ():
                self._quantize(piece, extremes)
        return assemble(
            format=format,
            axis=whole.axis,
            source=self._source,
            groups=whole.groups,
            scale_layout="plain",
            **self._parts,
        )

    def _prepared(self, piece: _Piece) -> torch.Tensor:
        x, smooth = piece.of(self._x), self._request.smooth
        if smooth is not None:
            x = smoothed(x, None, smooth[piece.group % len(smooth), _slice(piece.columns)][None])
        return x if self._signs is None else rotate.rotate(x, None, self._signs, self._whole.axis, False)

    def _extremes(self, pieces: list[_Piece]) -> torch.Tensor:
        """Of one matrix: its least and greatest finite value, and infinity if it has any other."""
        low = high = other = 0.0
        for x in map(self._prepared, pieces):
            least, greatest = map(float, x.aminmax())
            if not math.isfinite(greatest - least):
                (least, greatest), other = map(float, x.nan_to_num(0, 0, 0).aminmax()), math.inf
            low, high = min(low, least), max(high, greatest)
        return torch.tensor([low, high, other], dtype=torch.float32, device="cpu")

    def _draws(self, piece: _Piece, key: torch.Tensor) -> torch.Tensor:
        matrix, row, column = (torch.arange(run.start, run.stop, device="cpu") for run in piece[:3])
        matrix, row, (rows, columns) = matrix[:, None, None], row[:, None], self._x.shape[-2:]
        if self._whole.axis == -1:
            return noise.draw(key, matrix * rows + row, column)
        return noise.draw(key, matrix * columns + column, row)

    def _quantize(self, piece: _Piece, extremes: torch.Tensor | None) -> None:
        x, element, key = self._prepared(piece), self._format.element, self._request.key
        is_block_a_row = self._whole.spans == {-1: None}
        length = 0 if extremes is None else len(extremes) if is_block_a_row else _unit(self._whole, -1)
        margin = _Margin(-2 if is_block_a_row else -1, length)
        values = Values(margin.added(x), None, x.dtype)
        if extremes is not None:
            values.signed.movedim(margin.axis, -1)[0, 0, : len(extremes)] = extremes
        given = {
            name: margin.of_scales(cover).added(piece.of_scales(part, cover))
            for name, (part, cover) in self._given.items()
        }
        request = self._request.replace(**given) if given else self._request
        draws = None if key is None else margin.added(self._draws(piece, key))
        result = definition.quantized(Source(values, request, elements.encode, draws))
        data = piece.of_data(_stack(self._parts["data"]), element.storage_bits)
        data.copy_(elements.pack(margin.removed(result.codes), element))
        for name, cover in self._covers.items():
            found = getattr(result, name).reshape(
                cover._replace(shape=values.signed.shape, groups=None).scale_shape
            )
            target = piece.of_scales(_stack(self._parts[name].view(cover.scale_shape)), cover)
            target.copy_(margin.of_scales(cover).removed(found))


def _is_indivisible(x: torch.Tensor, groups: Groups | None, encoding: Encoding) -> bool:
    """A search sums the errors of a whole matrix, or of the rows of all groups, in one fixed order."""
    spans = Geometry(x.shape, encoding.format, encoding.axis, groups).spans
    is_wide = spans.get(-2, 1) is None and (groups is not None or -1 in spans)
    return x.numel() <= ELEMENTS or (encoding.scale_rule == "mse" and is_wide)


def quantize(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
    return [
        definition.quantize(x, groups, [request], elements.encode)[0]
        if _is_indivisible(x, groups, request.encoding)
        else _Quantizer(x, groups, request).run()
        for request in requests
    ]


def _covers(whole: Geometry, names: Iterable[str]) -> dict[str, Geometry]:
    return {name: whole.outer if name == "global_scale" else whole for name in names}


def _unpacked(q: QuantizedTensor) -> Iterator[tuple[_Piece, Quantized, Geometry]]:
    """Each piece of a plain value that has rows in a group, with its own parts and geometry."""
    if q.data.numel() == 0:
        return
    whole, element, data = geometry(q), q.format.element, _stack(q.data)
    covers = _covers(whole, parts_of(q).keys() - {"data"})
    stacks = {name: _stack(getattr(q, name).reshape(cover.scale_shape)) for name, cover in covers.items()}
    for piece in itertools.chain.from_iterable(_cut(whole)):
        if piece.rows:
            codes = elements.unpack(piece.of_data(data, element.storage_bits), element, len(piece.columns))
            parts = {name: piece.of_scales(stacks[name], cover) for name, cover in covers.items()}
            yield piece, Quantized(codes, **parts), Geometry(piece.shape, q.format, q.axis, None)


def _rows_of_groups(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """A buffer in the shape of `q`, with zeros past the last group."""
    out = memory.empty(q.shape, dtype)
    if q.groups is not None:
        out[..., int(q.groups.ends[-1]) :, :] = 0
    return out


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    out = _rows_of_groups(q, dtype)
    for piece, parts, window in _unpacked(layouts.plain(q)):
        piece.of(_stack(out)).copy_(definition.saturated(parts, q.format, window, dtype))
    return out


def gradients(
    x: torch.Tensor, q: QuantizedTensor, cotangent: torch.Tensor, wanted: tuple[str, ...]
) -> list[torch.Tensor]:
    whole, values, weights = geometry(q), _stack(x), _stack(cotangent)
    covers = _covers(whole, [name for name in wanted if name in formulas.PARTS])
    results = {name: x.new_zeros(cover.scale_shape, dtype=torch.float32) for name, cover in covers.items()}
    for name in set(wanted) - covers.keys():
        results[name] = _rows_of_groups(q, cotangent.dtype if name == "x" else torch.float32)
    for piece, parts, window in _unpacked(layouts.plain(q)):
        found = formulas.of_parts(piece.of(values), parts, q.format, window, piece.of(weights), wanted)
        for name, part in zip(wanted, found, strict=True):
            if name in covers:
                target = piece.of_scales(_stack(results[name]), covers[name])
                target += part.reshape(target.shape)
            else:
                piece.of(_stack(results[name])).copy_(part)
    return [results[name].reshape(formulas.result_shape(name, whole)) for name in wanted]
