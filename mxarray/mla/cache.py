"""The latent and rotary keys of past tokens."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core.errors import as_int, as_number, check_dtype, check_flag, describe
from mxarray.core.record import from_key
from mxarray.core.tensor import QuantizedTensor
from mxarray.core.torch_internals import register_node, specialized
from mxarray.formats import Format, int8, per_axis, per_block
from mxarray.mla import storage
from mxarray.mla.modes import CACHE_FORMATS, TILE
from mxarray.primitives import given
from mxarray.primitives.slots import checked_slots
from mxarray.transforms.autograd import is_wanted
from mxarray.transforms.rules.quantize import dequantize, quantize
from mxarray.transforms.tracing import traceable

_NAME = "MLACache"


class Kind(NamedTuple):
    """All of a cache but its tensors."""

    format: Format | None
    dtype: torch.dtype
    widths: tuple[int, int]
    paged: bool
    tiled: bool
    clip: float


class MLACache:
    """An immutable cache, from `MLACache.paged` or `MLACache.dense`. A pytree.

    Its tensors have the vendor's shapes, and hold quantized rows as uint8 codes.
    """

    def __init__(self, kind: Kind, parts: dict[str, torch.Tensor]) -> None:
        self._kind = kind
        self._holder = [parts]  # donation empties it

    @staticmethod
    def paged(
        blocks: int,
        block_size: int,
        *,
        widths: tuple[int, int] = (512, 64),
        dtype: torch.dtype = torch.bfloat16,
        format: Format | None = None,
        scale: torch.Tensor | float | None = None,
        rope_scale: torch.Tensor | float | None = None,
        clip: float | None = None,
        tiled: bool = False,
        device: torch.device | str | None = None,
    ) -> "MLACache":
        """A zeroed cache of `blocks * block_size` slots, for latent and rotary rows of the given `widths`.

        - `format=mx.per_tensor(element)` stores latents as multiples of `scale`.
        - `format=mx.per_axis(mx.int8)` has a `scale` for each latent channel, and a `rope_scale` for each
          rotary one.
        - `format=mx.per_block(element, 128)` stores each token as one record with its own scales. For INT8,
          values are clipped to `clip` times their tile's maximum.
        - `tiled` is the Ascend's NZ order within each block.
        """
        return _new((blocks, block_size), True, widths, dtype, format, scale, rope_scale, clip, tiled, device)

    @staticmethod
    def dense(
        *shape: int,
        widths: tuple[int, int] = (512, 64),
        dtype: torch.dtype = torch.bfloat16,
        format: Format | None = None,
        scale: torch.Tensor | float | None = None,
        rope_scale: torch.Tensor | float | None = None,
        clip: float | None = None,
        device: torch.device | str | None = None,
    ) -> "MLACache":
        """A cache with one row for each of `[T]` or `[B, S]` tokens, which each call overwrites whole."""
        return _new(shape, False, widths, dtype, format, scale, rope_scale, clip, False, device)

    @property
    def _parts(self) -> dict[str, torch.Tensor]:
        if not self._holder:
            raise RuntimeError(
                f"{_NAME}: this cache was donated to mx.mla_prolog, which reused its memory. Use the cache "
                "that the call returned, or leave out donate=True."
            )
        return self._holder[0]

    @property
    def latent(self) -> torch.Tensor:
        """`[*shape, 1, width]`: the vendor's `kv_cache`. Under per-tile scales it holds whole records."""
        return self._parts["latent"]

    @property
    def rope(self) -> torch.Tensor:
        """`[*shape, 1, width]`: the vendor's `kr_cache`. Under per-tile scales its width is 0."""
        return self._parts["rope"]

    @property
    def format(self) -> Format | None:
        return self._kind.format

    @property
    def shape(self) -> torch.Size:
        """The blocks and their size, or the tokens of a dense cache."""
        return self.latent.shape[:-2]

    @property
    def device(self) -> torch.device:
        return self.latent.device

    @property
    def nbytes(self) -> int:
        return self.latent.nbytes + self.rope.nbytes

    def to(self, device: torch.device | str) -> "MLACache":
        parts = {name: part.to(device) for name, part in self._parts.items()}
        return self if parts["latent"] is self.latent else MLACache(self._kind, parts)

    def read(self, slots: torch.Tensor | Sequence[int] | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The latent and rotary rows of `slots`, or of all, in real units. A negative slot gives zeros."""
        return _read(self, slots)

    def __repr__(self) -> str:
        if not self._holder:
            return "MLACache(donated)"
        kind = self._kind
        layout = "tiled" if kind.tiled else "paged" if kind.paged else "dense"
        fields = f"{layout} {tuple(self.shape)}, widths={kind.widths}, {kind.format or kind.dtype}"
        return f"MLACache({fields}, device='{self.device}')"


def _new(
    shape: Any,
    paged: bool,
    widths: Any,
    dtype: torch.dtype,
    format: Any,
    scale: Any,
    rope_scale: Any,
    clip: Any,
    tiled: bool,
    device: Any,
) -> MLACache:
    shape, widths = (tuple(as_int(_NAME, "each size", size) for size in sizes) for sizes in (shape, widths))
    if len(shape) not in (1, 2) or len(widths) != 2 or min(*shape, *widths) < 0 or (paged and min(shape) < 1):
        raise ValueError(
            f"{_NAME}: needs one or two sizes, positive if paged, and two widths, got {shape} and {widths}."
        )
    check_dtype(_NAME, "dtype", dtype)
    if not isinstance(format, Format | None) or format not in CACHE_FORMATS:
        raise ValueError(f"{_NAME}: format must be one of {list(CACHE_FORMATS)}, got {format!r}.")
    mode, (latent, rotary) = CACHE_FORMATS[format], widths
    uses = {"scale": (scale, mode in (1, 2)), "rope_scale": (rope_scale, mode == 2)}
    for name, (value, needed) in uses.items():
        if (value is not None) != needed:
            verb = "needs a" if needed else "has no use for"
            raise ValueError(f"{_NAME}: format {format} {verb} {name}, got {describe(value)}.")
    if clip is not None and not format == per_block(int8, TILE):
        raise ValueError(f"{_NAME}: clip needs format=mx.per_block(mx.int8, {TILE}), got {format}.")
    record = latent + rotary * dtype.itemsize + 4 * math.ceil(latent / TILE)
    rows = {
        "latent": (record if mode == 3 else latent, mode > 0),
        "rope": (0 if mode == 3 else rotary, mode == 2),
    }
    parts = {
        name: torch.zeros(*shape, 1, width, dtype=torch.uint8 if coded else dtype, device=device)
        for name, (width, coded) in rows.items()
    }
    check_flag(_NAME, "tiled", tiled)
    if tiled and (
        mode == 3 or any(part.shape[-1] * part.itemsize % storage.TILE_BYTES for part in parts.values())
    ):
        raise ValueError(
            f"{_NAME}: tiled needs rows of a multiple of 32 bytes and no per-tile scales, got "
            f"widths {widths} in {format or dtype}."
        )
    for name, width in (("scale", 1 if mode == 1 else latent), ("rope_scale", rotary)):
        if uses[name][1]:
            value = given.as_scale(_NAME, name, uses[name][0], positive=True)
            parts[name] = given.fitted(_NAME, name, value, (1, width), parts["latent"].device).clone(
                memory_format=torch.contiguous_format
            )
    clip = 1.0 if clip is None else as_number(_NAME, "clip", clip, 2**-10, 1)
    return MLACache(Kind(format, dtype, (latent, rotary), paged, tiled, clip), parts)


def _pages(part: torch.Tensor) -> torch.Tensor:
    return part if part.ndim == 4 else part[None]


def _as_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.detach().contiguous().view(torch.uint8)


def _encoded(cache: MLACache, latent: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows as they are stored, from float32 latents."""
    kind, parts = cache._kind, cache._parts
    if kind.format is None:
        return latent.to(kind.dtype), rope
    by_token, latent = per_axis(kind.format.element), latent.detach()

    def static(values: torch.Tensor, name: str) -> torch.Tensor:
        return quantize(values.detach() / parts[name], by_token, scale=1.0).data

    if "scale" in parts:
        return static(latent, "scale"), static(rope, "rope_scale") if "rope_scale" in parts else rope
    if kind.clip != 1:
        tiles = [
            tile.clamp(*[tile.abs().amax(-1, keepdim=True) * sign * kind.clip for sign in (-1, 1)])
            for tile in latent.split(TILE, -1)
        ]
        latent = torch.cat(tiles, -1)
    q = quantize(latent, kind.format)
    return torch.cat([q.data, _as_bytes(rope), _as_bytes(q.scales)], -1), rope[:, :0]


def _decoded(cache: MLACache, latent: torch.Tensor, rope: torch.Tensor) -> list[torch.Tensor]:
    kind, parts = cache._kind, cache._parts
    if kind.format is None:
        return [latent, rope]
    by_channel = per_axis(kind.format.element)

    def static(codes: torch.Tensor, name: str) -> torch.Tensor:
        scales = parts[name].expand(1, codes.shape[-1])
        return dequantize(QuantizedTensor.from_parts(codes, scales, by_channel, axis=-2, dtype=kind.dtype))

    if "scale" in parts:
        return [static(latent, "scale"), static(rope, "rope_scale") if "rope_scale" in parts else rope]
    codes, rope, scales = latent.tensor_split(
        [kind.widths[0], kind.widths[0] + kind.widths[1] * kind.dtype.itemsize], -1
    )
    rope, scales = (
        part.clone(memory_format=torch.contiguous_format).view(dtype)
        for part, dtype in ((rope, kind.dtype), (scales, torch.float32))
    )
    return [dequantize(QuantizedTensor.from_parts(codes, scales, kind.format, dtype=kind.dtype)), rope]


def written(
    cache: MLACache,
    slots: torch.Tensor,
    has_padding: bool,
    latent: torch.Tensor,
    rope: torch.Tensor,
    in_place: bool,
) -> MLACache:
    """The cache with `[T, width]` rows in checked slots."""
    kind, parts = cache._kind, dict(cache._parts)
    if len(slots) == 0:
        return MLACache(kind, {name: part if in_place else part.clone() for name, part in parts.items()})
    writer = storage.Writer(slots, _pages(cache.latent).shape[1], has_padding)
    for name, exact, rows in zip(
        ("latent", "rope"), (latent, rope), _encoded(cache, latent, rope), strict=True
    ):
        parts[name] = writer.write(_pages(parts[name]), rows, kind.tiled, in_place).view(parts[name].shape)
        # Codes carry no gradient. Where one is wanted, it flows through a float twin whose values are unused.
        twin = f"{name}_twin"
        if kind.format is not None and (is_wanted(exact) or twin in parts):
            old = (
                parts[twin]
                if twin in parts
                else exact.new_zeros(*_pages(cache.latent).shape[:3], exact.shape[-1], dtype=kind.dtype)
            )
            parts[twin] = writer.write(old, exact.to(kind.dtype), False, in_place)
            parts[name] = parts[name].detach()
    return MLACache(kind, parts)


@traceable
def _read(cache: MLACache, slots: Any) -> tuple[torch.Tensor, torch.Tensor]:
    kind, parts, count = cache._kind, cache._parts, cache.shape.numel()
    slots = torch.arange(count, device=cache.device).view(cache.shape) if slots is None else slots
    slots = checked_slots("MLACache.read", "slots", slots, count, cache.device, unique=False)
    flat, results = slots.flatten(), []
    stored = [storage.read(_pages(parts[name]), flat, kind.tiled) for name in ("latent", "rope")]
    for name, rows in zip(("latent", "rope"), _decoded(cache, *stored), strict=True):
        if f"{name}_twin" in parts:
            twin = storage.read(parts[f"{name}_twin"], flat, False)
            rows = rows + (twin - twin.detach())
        results.append(torch.where(flat[:, None] >= 0, rows, 0).view(*slots.shape, rows.shape[-1]))
    return results[0], results[1]


def _flatten(cache: MLACache) -> tuple[list[Any], Any]:
    kind, parts = cache._kind, cache._parts
    return list(parts.values()), (
        tuple(parts),
        specialized((None if kind.format is None else kind.format._key, *kind[1:])),
    )


def _unflatten(children: Iterable[Any], context: Any) -> MLACache:
    names, (format, *rest) = context
    return MLACache(Kind(from_key(format), *rest), dict(zip(names, children, strict=True)))


register_node(MLACache, _flatten, _unflatten)
