"""Each preset over the whole score matrix, in float64. Elements are rounded by ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import torch

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
TILE = 128


def cast(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return torch.from_numpy(
        x.detach().clamp(-largest, largest).float().numpy().astype(dtype).astype(np.float64)
    )


def by_blocks(function, x, size, axis):
    x = x.detach().movedim(axis, -1)
    blocks = [function(block, block.abs().amax(-1, keepdim=True)) for block in x.split(size, -1)]
    return torch.cat(blocks, -1).nan_to_num(0).movedim(-1, axis)


def mxfp8(x, axis):
    def block(values, amax):
        scale = 2 ** (amax / 448).log2().ceil()
        return cast(values / scale, E4M3) * scale

    return by_blocks(block, x, 32, axis)


def nvfp4(x, axis, unrounded=False):
    def block(values, amax):
        scale = cast(amax / 6, E4M3)
        return cast(values / (amax / 6 if unrounded else scale), E2M1) * scale

    return by_blocks(block, x, 16, axis)


def running_maximum(s, slack):
    """For each score, the maximum that its tile is taken relative to."""
    top, columns = torch.full_like(s[..., :1], -math.inf), []
    for tile in s.detach().split(TILE, -1):
        highest = tile.amax(-1, keepdim=True)
        top = torch.where(highest > top + slack * math.log(2), highest, top)
        columns.append(top.expand_as(tile))
    return torch.cat(columns, -1)


def masked(s, is_causal):
    return s.masked_fill(torch.ones_like(s).triu(1).bool(), -math.inf) if is_causal else s


def rounded_softmax(s, quantize, slack=0):
    top = running_maximum(s, slack)
    return quantize((s - top).exp()) * (top - s.logsumexp(-1, keepdim=True)).exp()


def cudnn(q, k, v, do, is_causal):
    scale = q.shape[-1] ** -0.5
    s = masked(mxfp8(q, -1) @ mxfp8(k, -1).mT * scale, is_causal)
    out, p = rounded_softmax(s, lambda p: cast(16 * p, E4M3) / 16, 4) @ mxfp8(v, -2), s.softmax(-1)
    ds = p * (mxfp8(do, -1) @ mxfp8(v, -1).mT - (do * out).sum(-1, keepdim=True)) * scale
    dv = (cast(256 * p, E4M3) / 256).mT @ mxfp8(do, -2)
    return out, mxfp8(ds, -1) @ mxfp8(k, -2), mxfp8(ds, -2).mT @ mxfp8(q, -2), dv


def through(x, value):
    return x + (value - x).detach()


def by_autograd(forward):
    def both(q, k, v, do, is_causal):
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        out = forward(*inputs, is_causal)
        return out.detach(), *torch.autograd.grad(out, inputs, do)

    return both


@by_autograd
def attn_qat(q, k, v, is_causal):
    q, k, v = (through(x, nvfp4(x, -1)) for x in (q, k, v))
    s = masked(q @ k.mT * q.shape[-1] ** -0.5, is_causal)
    return through(s.softmax(-1), rounded_softmax(s, lambda p: nvfp4(p, -1))) @ v


@by_autograd
def sage3(q, k, v, is_causal):
    k = k - k.mean(-2, keepdim=True)
    centres = torch.cat([part.mean(-2, keepdim=True).expand_as(part) for part in q.split(128, -2)], -2)
    q = q - centres
    s = through(q, nvfp4(q, -1)) @ through(k, nvfp4(k, -1)).mT + centres @ k.mT
    s = masked(s * q.shape[-1] ** -0.5, is_causal)
    p = rounded_softmax(s, lambda p: nvfp4(2688 * p, -1, unrounded=True) / 2688)
    return through(s.softmax(-1), p) @ through(v, nvfp4(v, -2))


PRESETS = {"mxfp8": cudnn, "nvfp4_qat": attn_qat, "sage3": sage3}
