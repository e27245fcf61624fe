"""One value of every kind, made without random numbers. `version1.safetensors` holds `everything()`."""

import collections
import math

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree

import mxarray as mx


def ramp(*shape):
    return ((torch.arange(math.prod(shape)) * 37 % 101 - 50) / 16).view(shape)


def library_values():
    x, groups = ramp(20, 35), mx.Groups.from_counts([3, 0, 15])
    weights = mx.MLAWeights(
        dq=ramp(8, 4),
        uq_qr=ramp(4, 8),
        uk=ramp(2, 2, 4),
        dkv_kr=ramp(8, 6),
        gamma_cq=ramp(4),
        gamma_ckv=ramp(4),
        eps_cq=1e-6,
    )
    cache = mx.MLACache.paged(
        1, 2, widths=(32, 32), format=mx.per_axis(mx.int8), scale=0.5, rope_scale=0.25, tiled=True
    )
    cache.latent.copy_(torch.arange(64).view(cache.latent.shape))
    return {
        "groups": groups,
        "tiled": mx.to_scale_layout(mx.to_layout(mx.quantize(x, mx.mxfp4), mx.NZ), "paired").mT,
        "grouped": mx.quantize(x.bfloat16(), mx.nvfp4, -2, groups=groups),
        "asymmetric": mx.Quantizer(mx.per_axis(mx.int4), symmetric=False)(x),
        "vectors": mx.vmap(lambda row: mx.quantize(row, mx.per_tensor(mx.hif8)))(x[:2]),
        "prepared": mx.prepare(ramp(32, 32), mx.recipes.quartet, mx.random.key(1)),
        "records": [mx.recipes.quartet2.dgrad, mx.Hadamard(16, [1, -1] * 8), mx.nvfp4_2d, mx.Minifloat(3, 3)],
        "weights": weights.quantize("int8", smooth=torch.full((4,), 2.0)),
        "cache": cache,
    }


def everything():
    state = collections.OrderedDict(weight=ramp(2, 3).bfloat16())
    state._metadata = {"": {"version": 2}}
    return {
        "plain": [None, True, 2**70, -0.0, 0.1, -math.inf, math.nan, 1 - 2j, "naïve 量化", (), torch.int8],
        "containers": {0: torch.Size([2, 3]), "0": collections.Counter([4, 4]), (1, None): state},
        "tensors": [state["weight"], torch.tensor(1 + 2j), torch.ones(2).to(torch.float8_e8m0fnu)],
        "numpy": [np.arange(3, dtype="int16"), np.array([-6, 0.5], ml_dtypes.float4_e2m1fn), np.float32(3)],
        **library_values(),
    }


def raw(tensor):
    if tensor.dtype == torch.float4_e2m1fn_x2:  # torch 2.9 cannot copy it
        tensor = tensor.view(torch.uint8)
    copy = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return torch.empty(0, dtype=torch.uint8).set_(copy.untyped_storage()).numpy().tobytes()


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, raw(a)) == (b.dtype, b.shape, raw(b))
    elif isinstance(a, (np.ndarray, np.generic)):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    elif isinstance(a, dict):
        assert getattr(a, "_metadata", None) == getattr(b, "_metadata", None)
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, (list, tuple)):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif type(a) in pytree.SUPPORTED_NODES:
        (left, first), (right, second) = pytree.tree_flatten(a), pytree.tree_flatten(b)
        assert first == second
        assert_same(left, right)
    else:
        assert repr(a) == repr(b)
