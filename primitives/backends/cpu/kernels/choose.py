"""Kernels that turn block maxima into scales: those of a matrix or a tile, and global ones."""

import math
from typing import Any, NamedTuple

import torch

from mxarray.core.geometry import WHOLE
from mxarray.formats.request import GIVEN, Encoding
from mxarray.formats.scaling import LARGEST
from mxarray.formats.two_level import full_range
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I32, Value
from mxarray.primitives.backends.cpu.kernels import scales
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS
from mxarray.primitives.backends.cpu.kernels.tiles import Partials, ScaleReader, Spans, Tile

_LANES = 8


class Arguments(NamedTuple):
    """A task is one matrix."""

    maxima: Any
    """float32. The encoding kernel's factors replace them."""
    scales: Any
    global_scales: Any
    per_matrix: Any


def takes(encoding: Encoding) -> bool:
    format = encoding.format
    is_measured = format.is_two_level and format.outer_extent == WHOLE and not encoding.is_outer_given
    by_maximum = encoding.symmetric and encoding.scale_rule != GIVEN and not encoding.compares_errors
    return by_maximum and (is_measured or not encoding.has_outer)


def _choose(
    k: Kernel,
    maxima: Value,
    stored: Value,
    i: Value,
    count: Value | None,
    outer: list[Value],
    encoding: Encoding,
) -> None:
    size, width = None if count is None else count * 4, encoding.format.scale_dtype.itemsize
    choice = scales.choose(k, k.load(maxima + i * 4, F32, _LANES, size), outer, encoding)
    k.store(stored + i * width, choice.byte, None if count is None else count * width)
    k.store(maxima + i * 4, choice.usable.where(choice.multiplier, math.nan), size)


def _global_scales(largest: Value, encoding: Encoding) -> list[Value]:
    """From the bits of the largest magnitude, the global scale as it encodes and as it is stored."""
    top = largest.view(F32)
    encode = top.equals(0).where(1, (full_range(encoding) / top).min(LARGEST))
    encode = (largest < INFINITY_BITS).where(encode, math.nan)
    return [encode, 1 / encode]


def global_source(encoding: Encoding) -> str:
    """A task replaces one maximum by the scale that encodes. The second argument takes the stored one."""
    k = Kernel()
    places = [k.argument() + k.task * 4 for _ in range(2)]
    for place, scale in zip(places, _global_scales(k.load(places[0], I32), encoding), strict=True):
        k.store(place, scale)
    return k.finish()


def source(encoding: Encoding) -> str:
    k = Kernel()
    a = k.arguments(Arguments)
    first, outer = k.task * a.per_matrix, []

    if encoding.has_outer:
        largest = k.variable(k.constant(I32, 0))
        with k.loop(first, first + a.per_matrix) as i:
            largest.value = largest.value.max(k.load(a.maxima + i * 4, I32))
        outer = _global_scales(largest.value, encoding)
        k.store(a.global_scales + k.task * 4, outer[1])

    def body(i: Value, count: Value | None) -> None:
        _choose(k, a.maxima, a.scales, i, count, outer, encoding)

    k.vectors(first, first + a.per_matrix, _LANES, body)
    return k.finish()


def takes_tiles(encoding: Encoding) -> bool:
    """Two-dimensional blocks under given global scales are what `tile_source` was written for."""
    format, by_maximum = encoding.format, encoding.scale_rule != GIVEN and not encoding.compares_errors
    is_tiled = isinstance(format.block, tuple) and min(format.block) > 1 and format.outer_extent == WHOLE
    return by_maximum and is_tiled and format.is_two_level and encoding.is_outer_given


def tile_source(encoding: Encoding, span: int) -> str:
    """A step between measuring a tile and encoding it. `span` columns share a scale.

    Its arguments go on with a `ScaleGrid`, the `Partials`, and the addresses of the scales and of the global
    scales as they encode and as they are stored.
    """
    tile = Tile(torch.float32, _LANES)
    k = tile.k
    reader, maxima = ScaleReader(k, Spans(None, None)), k.arguments(Partials)
    stored, *bases = (k.argument() for _ in range(3))
    first = (tile.matrix * maxima.rows + tile.band) * maxima.columns

    def body(i: Value, count: Value | None) -> None:
        outer = [k.load(base + reader.start(tile.matrix, tile.top) * 4, F32) for base in bases]
        _choose(k, maxima.address, stored, i, count, outer, encoding)

    with k.when(tile.top < tile.bottom):
        k.vectors(first + tile.left // span, first + (tile.right + span - 1) // span, _LANES, body)
    return k.finish()
