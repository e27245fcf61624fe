"""Packing of codes along the last dimension, as a little-endian bit stream.

The shifts are written as products and quotients of int32, because an Ascend's vector cores cannot shift.
"""

import functools
import math

import torch


def shortfall(length: int, unit: int) -> int:
    """What `length` lacks to be a multiple of `unit`."""
    # The sign changes after `int`, because torch 2.9 loses its guard on a negative size's remainder.
    return -int(length % unit) % unit


def extended(x: torch.Tensor, axis: int, *counts: int) -> torch.Tensor:
    """`x` with `counts` zeros after the ends of `axis` and of the axes that follow it."""
    extra = [0] * (axis % x.ndim) + list(counts)
    extra += [0] * (x.ndim - len(extra))
    if 0 in x.shape:  # torch 2.9 refuses to pad to an empty result
        return x.new_zeros([length + count for length, count in zip(x.shape, extra, strict=True)])
    if x.is_floating_point():
        return torch.nn.functional.pad(x, [side for count in extra[axis:][::-1] for side in (0, count)])
    for position, count in enumerate(extra):  # an Ascend A2 pads bytes on its slow AICPU
        if count:
            x = torch.cat([x, x.new_zeros(*x.shape[:position], count, *x.shape[position + 1 :])], position)
    return x


def padding(length: int, bits: int) -> int:
    """The zero codes that fill up a row of `length` codes to whole bytes."""
    return 0 if bits == 8 else shortfall(length, 8 // math.gcd(bits, 8))


def packed_length(length: int, bits: int) -> int:
    return (length + padding(length, bits)) * bits // 8


def _recut(fields: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """The same bit stream in fields of `new` bits. A row holds whole units, which are at most 7 bytes."""
    unit = math.lcm(old, new)
    sources = fields.int().unflatten(-1, (fields.shape[-1] * old // unit, unit // old)).unbind(-1)

    def piece(number: int, start: int) -> torch.Tensor:
        """What source field `number` gives to the field that begins at bit `start`."""
        source: torch.Tensor = sources[number]
        offset = number * old - start
        low, high = max(-offset, 0), min(new - offset, old)
        source = source if high - low == old else source & (1 << high) - (1 << low)
        return source if offset == 0 else source * (1 << offset) if offset > 0 else source // (1 << -offset)

    results = [
        functools.reduce(torch.add, [piece(n, start) for n in range(start // old, -(-(start + new) // old))])
        for start in range(0, unit, new)
    ]
    stream: torch.Tensor = results[0] if len(results) == 1 else torch.stack(results, -1).flatten(-2)
    return stream.to(torch.uint8, memory_format=torch.contiguous_format)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack one uint8 code per element."""
    if bits == 8:
        return codes.contiguous()
    codes = extended(codes, -1, padding(codes.shape[-1], bits))
    if bits == 4:
        return torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16).contiguous()
    return _recut(codes, bits, 8)


def unpack(data: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    """The first `length` codes of each row, one uint8 each."""
    if bits == 8:
        return data
    if bits == 4:
        high = data // 16
        return torch.stack([torch.sub(data, high, alpha=16), high], -1).flatten(-2)[..., :length]
    return _recut(data, 8, bits)[..., :length]
