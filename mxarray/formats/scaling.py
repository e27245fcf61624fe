"""Scalings: what a block stores beside its codes, how that is chosen, and what it means."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import attrs
import torch

from mxarray.core import blocks as block_views
from mxarray.core.derived import constant
from mxarray.core.errors import describe
from mxarray.core.geometry import Geometry
from mxarray.core.record import Record
from mxarray.formats.element import Element, clips
from mxarray.formats.request import Encoding
from mxarray.formats.source import Quantized, Slopes, Source, Values

if TYPE_CHECKING:
    from mxarray.formats.format import Format
    from mxarray.formats.scale_type import ScaleType

LARGEST, TINY = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny
Parts = Mapping[str, torch.Tensor]

_WORDS = {8: torch.uint8, 16: torch.int16, 32: torch.int32, 63: torch.int64}


class Part(NamedTuple):
    """Something that each block stores. `type` is a scale type, or the bits of an unsigned integer.

    With a `span`, there is one such integer for every `span` values of the block.
    """

    type: "ScaleType | Element | torch.dtype | int"
    span: int | None = None


class Rounder(Protocol):
    def __call__(self, values: torch.Tensor, element: Element | None = None) -> torch.Tensor: ...


class Scaling(Record):
    """How the blocks of a format are scaled. A subclass sets `parts` and defines `choose`.

    `parts` maps names to `mx.Part`s. The first is the block's scale, and any others are integers that
    `refine` chooses under it. They are packed, from the lowest bit up, into one word of
    `QuantizedTensor.scales`. Annotated attributes are fields, as in a frozen dataclass.

    The methods get float32 `blocks` of shape `[..., block]`, zero-padded and finite, and each part as
    `[..., count]`. They must treat each block by itself, since they may get any share of a tensor. mxarray
    rounds and stores the scale, and takes care of axes, groups, NaN, given scales, search and the global
    scale.
    """

    parts: ClassVar[Mapping[str, Part]]
    ties_away: ClassVar[bool] = False
    """Whether rounding to nearest sends a tie away from zero, whatever the element's own rule."""

    def choose(self, blocks: torch.Tensor, element: Element) -> torch.Tensor:
        """The wanted scale of each block. E8M0 rounds it down, and other scale types to nearest."""
        raise NotImplementedError(
            f"{type(self).__name__}: a Scaling must define choose(self, blocks, element)."
        )

    def refine(self, blocks: torch.Tensor, scale: torch.Tensor, element: Element) -> Parts:
        """The other parts by name, as integers or bools, given the stored `scale`."""
        return {}

    def scales(self, parts: Parts) -> torch.Tensor:
        """What the elements are multiplied by: `[..., n]`, for `n` equal runs of the block."""
        return next(iter(parts.values()))

    def encode(self, blocks: torch.Tensor, parts: Parts, round: Rounder) -> torch.Tensor:
        """The codes.

        `round(values, element=None)` encodes with the caller's rounding, and takes NaN as zero.
        """
        return round(blocks / repeated(self.scales(parts), blocks))

    def decode(self, codes: torch.Tensor, parts: Parts, element: Element) -> torch.Tensor:
        """The float32 values of the codes of blocks."""
        return element.decode(codes) * repeated(self.scales(parts), codes)

    def largest(self, element: Element) -> float:
        """With `outer=`, the global scale brings the largest magnitude under it to this value."""
        return element.max * self._scale_type.top

    # The rest is what the library asks of a scaling.

    _rules: ClassVar[tuple[str, ...]] = ("own", "mse")
    """The names of its scale rules, the default first."""
    _reads_integers_as_fractions: ClassVar[bool] = False

    @property
    def _scale_type(self) -> "ScaleType":
        from mxarray.formats.format import as_scale_type  # which needs this module

        return as_scale_type(type(self).__name__, next(iter(self.parts.values())).type)

    @property
    def _default_outer(self) -> str | int | None:
        return self._scale_type._default_outer

    @property
    def _significant_bits(self) -> int:
        """What a scale adds to those of an element, at most."""
        return 24

    @property
    def _is_plain_factor(self) -> bool:
        """Whether the stored scales are float32 numbers, which a product can apply afterwards."""
        return False

    def _check(self, format: "Format") -> None:
        name, parts = type(self).__name__, getattr(self, "parts", None)
        if not (isinstance(parts, Mapping) and parts and all(isinstance(p, Part) for p in parts.values())):
            raise TypeError(f"Format: {name}.parts must map names to mx.Part, got {describe(parts)}.")
        first, *others = parts.values()
        if not format.run:
            raise ValueError(
                f"Format: {name} needs blocks of a fixed length along one axis, got {format.block!r}."
            )
        if first.span is not None or not all(type(p.type) is int and p.type > 0 for p in others):
            raise ValueError(
                f"Format: the parts of {name} must be one scale for the whole block, and then numbers "
                "of bits, "
                f"got {dict(parts)}."
            )
        if any(format.run % (p.span or 1) for p in others):
            raise ValueError(
                f"Format: {name} needs parts whose spans divide the block of {format.run}, got {dict(parts)}."
            )
        if (bits := sum(bits * count for bits, count in self._fields(format.run))) > 63:
            raise ValueError(
                f"Format: the parts of a block must fit in 63 bits, but those of {name} take {bits}."
            )

    def _check_options(self, encoding: Encoding) -> str | None:
        """What the options of a quantizer lack, if anything."""
        is_plain = encoding.symmetric and encoding.prescale == 1
        if is_plain and encoding.target_max is None and encoding.scale_max is None:
            return None
        return (
            "this scaling chooses its own scales, so it takes no target_max, scale_max, prescale or zero "
            "point"
        )

    def _fields(self, block: int) -> list[tuple[int, int]]:
        """The bits and the count of each part."""
        others = [
            (p.type, block // (p.span or block)) for p in self.parts.values() if isinstance(p.type, int)
        ]
        return [(self._scale_type.bits, 1), *others]

    def _dtype(self, block: int) -> torch.dtype:
        total = sum(bits * count for bits, count in self._fields(block))
        return next(dtype for bits, dtype in _WORDS.items() if total <= bits)

    def _pack(self, scale: torch.Tensor, others: Parts, block: int) -> torch.Tensor:
        names, fields = list(self.parts)[1:], self._fields(block)
        columns = [self._scale_type.to_bits(scale)[..., None]]
        for name, (bits, count) in zip(names, fields[1:], strict=True):
            part, shape = others.get(name), (*scale.shape, count)
            fits = (
                isinstance(part, torch.Tensor)
                and not part.is_floating_point()
                and part.numel() == math.prod(shape)
            )
            if part is None or not fits or len(others) != len(names):
                got = {key: describe(value) for key, value in others.items()}
                raise TypeError(
                    f"quantize: {type(self).__name__}.refine must return exactly {names}, with {name!r} as "
                    f"integers or bools of shape {shape}, got {got}."
                )
            columns.append(part.reshape(shape).long().clamp(0, (1 << bits) - 1))
        word, dtype = (
            (torch.cat(columns, -1) * constant(_units, scale.device, *fields)[:-1]).sum(-1),
            self._dtype(block),
        )
        if dtype in (torch.int16, torch.int32):
            word = (word ^ -torch.iinfo(dtype).min) + torch.iinfo(dtype).min
        return word.to(dtype)

    def _unpack(self, words: torch.Tensor, block: int) -> dict[str, torch.Tensor]:
        """The parts by name, with the scale as float32."""
        fields = self._fields(block)
        units = constant(_units, words.device, *fields)
        columns = (words.long()[..., None] & units[1:] - units[:-1]) // units[:-1]
        first, *others = columns.split([count for _, count in fields], -1)
        scale = self._scale_type.load(self._scale_type.from_bits(first))
        return dict(zip(self.parts, [scale, *(part.int() for part in others)], strict=True))

    def _primary(self, words: torch.Tensor) -> torch.Tensor:
        """The first part, as its scale type stores it."""
        return self._scale_type.from_bits(words.long() & (1 << self._scale_type.bits) - 1)

    def _outer_scales(self, amax: torch.Tensor, encoding: Encoding) -> torch.Tensor:
        """A subnormal one would be too coarse."""
        scales = divide(amax, self.largest(encoding.format.grid))
        return scales.clamp(TINY, LARGEST).masked_fill(amax == 0, 0)

    def _under_outer(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The quotients of values of `dtype` and their global scales, as the blocks are to see them."""
        return values

    def _quantize(self, source: Source) -> Quantized:
        """A global scale divides the values first.

        It leaves out what is not finite, which spoils one block.
        """
        request, geometry, values = source.request, source.geometry, source.values
        if not request.encoding.has_outer:
            return self._quantize_blocks(source)
        if request.global_scale is None:
            amax = block_views.block_maxima(values.sizes.nan_to_num(0, 0), geometry.outer)
            grid = self._outer_scales(amax, request.encoding)
        else:
            grid = request.global_scale.reshape(geometry.outer.scale_shape)
        divisor, scale = grid.masked_fill(grid == 0, 1), request.scale
        if scale is not None and request.global_scale is None:
            scale = scale / block_views.by_block(divisor, geometry)
        quotients = geometry.outer.combine(torch.div, values.signed, divisor)
        quotients = torch.where(values.sizes < LARGEST, quotients.clamp(-LARGEST, LARGEST), quotients)
        inner = Values(self._under_outer(quotients, values.dtype), values.groups, values.dtype)
        result = self._quantize_blocks(attrs.evolve(source.given(scale=scale), values=inner))
        return result._replace(
            global_scale=block_views.without_gaps(grid, geometry.outer).reshape(geometry.global_shape)
        )

    def _quantize_blocks(self, source: Source) -> Quantized:
        geometry, encoding, scale_type = source.geometry, source.request.encoding, self._scale_type
        element, block, spoiled = encoding.format.grid, encoding.format.run, ~(source.maxima() <= LARGEST)
        blocks = block_views.blocks(source.values.signed, geometry).masked_fill(spoiled[..., None], 0)
        draws = None if source.draws is None else block_views.blocks(source.draws, geometry)

        def round(values: torch.Tensor, element: Element | None = None) -> torch.Tensor:
            return source.encoder(
                element or encoding.format.grid, values.float().nan_to_num(0), encoding.rounding, draws
            )

        wanted = source.request.scale
        if wanted is None:
            wanted = as_wanted_scales(
                f"{type(self).__name__}.choose", self.choose(blocks, element), spoiled.shape
            )
        scale = scale_type.store(wanted)
        others = self.refine(blocks, scale_type.load(scale)[..., None], element)
        words = self._pack(scale_type.spoil(scale, spoiled), others, block)
        codes = self.encode(blocks, self._unpack(words, block), round)
        if not isinstance(codes, torch.Tensor) or codes.is_floating_point() or codes.shape != blocks.shape:
            raise TypeError(
                f"quantize: {type(self).__name__}.encode must return integer codes of shape "
                f"{tuple(blocks.shape)}, got {describe(codes)}."
            )
        codes = (codes.int() & (1 << element.bits) - 1).to(torch.uint8)
        codes = block_views.zero_past_groups(block_views.from_runs(codes, geometry), geometry.groups)
        wide = words.int() if words.dtype == torch.int16 else words  # an Ascend masks int16 on its AICPU
        return Quantized(codes, block_views.without_gaps(wide, geometry).to(words.dtype))

    def _block_scales(
        self, scales: torch.Tensor, global_scale: torch.Tensor | None, geometry: Geometry
    ) -> torch.Tensor:
        """Each block's first part in float32, times its global scale."""
        values = self._scale_type.load(self._primary(scales))
        if global_scale is None:
            return values
        return (values * _by_block(global_scale, geometry)).clamp(-LARGEST, LARGEST)

    def _dequantize(self, q: Quantized, element: Element, geometry: Geometry) -> torch.Tensor:
        """The float32 values, not yet saturated. Rows past the last group are arbitrary."""
        codes = block_views.blocks(q.codes, geometry)
        parts = self._unpack(q.scales, codes.shape[-1])
        values = self.decode(codes, parts, element).float()
        values = values.masked_fill(next(iter(parts.values())).isnan(), math.nan)
        if q.global_scale is not None:
            values = values * _by_block(q.global_scale, geometry)[..., None]
        return block_views.from_runs(values, geometry)

    def _slopes(self, x: torch.Tensor, q: Quantized, element: Element, geometry: Geometry) -> Slopes:
        """For the float32 source of `q`. A value is taken to be proportional to the first part.

        Only `encode` knows what it rounds, and to which element. So a value clips if marking those that clip
        in `round` changes its code.
        """
        codes, blocks = block_views.blocks(q.codes, geometry), block_views.blocks(x, geometry)
        if q.global_scale is not None:
            blocks = blocks / nonzero(_by_block(q.global_scale, geometry))[..., None]
        blocks, parts = blocks.nan_to_num(0), self._unpack(q.scales, codes.shape[-1])
        (name, scale), own = next(iter(parts.items())), element

        def marked(values: torch.Tensor, element: Element | None = None) -> torch.Tensor:
            return clips(element or own, values.float()).to(torch.uint8)

        def blank(values: torch.Tensor, element: Element | None = None) -> torch.Tensor:
            return torch.zeros_like(values, dtype=torch.uint8)

        clipped = self.encode(blocks, parts, marked) != self.encode(blocks, parts, blank)
        steps = self.decode(codes, parts | {name: torch.ones_like(scale)}, element).float()
        slopes = torch.where(clipped, steps, steps - blocks / nonzero(scale))
        return Slopes(block_views.from_runs(slopes, geometry), block_views.from_runs(clipped, geometry))


def _units(*fields: tuple[int, int]) -> torch.Tensor:
    """The lowest bit of each field of a word, and the bit above the last."""
    widths = [bits for bits, count in fields for _ in range(count)]
    return torch.tensor([(1 << sum(widths[:n]) ^ 1 << 63) - (1 << 63) for n in range(len(widths) + 1)])


def _by_block(global_scale: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    return block_views.by_block(global_scale.reshape(geometry.outer.scale_shape), geometry)


def repeated(scales: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """`[..., n]`, for `n` equal runs of a block, so that it broadcasts against the blocks."""
    count, block = scales.shape[-1], blocks.shape[-1]
    if scales.shape[:-1] != blocks.shape[:-1] or block % count:
        raise TypeError(
            f"Scaling.scales: must return [..., n] for blocks of shape {tuple(blocks.shape)}, where n "
            "divides "
            f"{block}, got {describe(scales)}."
        )
    return (
        scales if count in (1, block) else scales[..., None].expand(*scales.shape, block // count).flatten(-2)
    )


def as_wanted_scales(name: str, wanted: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """What a user's function returned. What is NaN or negative counts as zero."""
    if not isinstance(wanted, torch.Tensor) or wanted.shape not in (shape, (*shape, 1)):
        raise TypeError(
            f"quantize: {name} must return one scale for each block, {tuple(shape)}, got {describe(wanted)}."
        )
    return wanted.detach().float().reshape(shape).nan_to_num(0).clamp(min=0).abs()


def nonzero(scales: torch.Tensor) -> torch.Tensor:
    """Divisors under which zero stays zero, and other values clip where the scale is zero."""
    return scales.masked_fill(scales == 0, TINY)


def divide(a: torch.Tensor, b: float) -> torch.Tensor:
    """Some devices multiply by the reciprocal of a Python number."""
    return a / a.new_full((), b)
