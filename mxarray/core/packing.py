"""Packing of 4- and 6-bit codes along the last dimension, as a little-endian bit stream."""

import torch

_CODES_PER_UNIT = {4: 2, 6: 4, 8: 1}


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
    return torch.nn.functional.pad(x, [side for count in extra[axis:][::-1] for side in (0, count)])


def padding(length: int, bits: int) -> int:
    """The zero codes that fill up a row of `length` codes to whole bytes."""
    return 0 if bits == 8 else shortfall(length, _CODES_PER_UNIT[bits])


def packed_length(length: int, bits: int) -> int:
    return (length + padding(length, bits)) * bits // 8


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack one uint8 code per element."""
    if bits == 8:
        return codes.contiguous()
    codes = extended(codes, -1, padding(codes.shape[-1], bits))
    if bits == 4:
        return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()
    a, b, c, d = (codes[..., i::4] for i in range(4))
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], dim=-1).flatten(-2)


def unpack(data: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    """The first `length` codes of each row, one uint8 each."""
    if bits == 8:
        return data
    if bits == 4:
        codes = [data & 15, data >> 4]
    else:
        a, b, c = (data[..., i::3] for i in range(3))
        codes = [a & 63, a >> 6 | (b & 15) << 2, b >> 4 | (c & 3) << 4, c >> 2]
    return torch.stack(codes, dim=-1).flatten(-2)[..., :length]
