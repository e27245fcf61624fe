"""Operands for the tests of the double's dense products, encoded on the CPU."""

import contextlib

import en_dtypes
import ml_dtypes
import pytest
import torch
import torch_npu

from tests import cann

ND, NZ = 2, 29
E4M3, E5M2, INT4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.quint4x2
E2M1, E8M0, HIF8 = torch_npu.float4_e2m1fn_x2, torch_npu.float8_e8m0fnu, torch_npu.hifloat8

on_950 = pytest.mark.chip("950")
before_950 = pytest.mark.chip("A2", "A3")
on_9_0 = pytest.mark.cann((9, 0))
on_9_2 = pytest.mark.cann((9, 2))


def refused(message):
    return pytest.raises(RuntimeError, match=message)


def refused_on_9_0(message="needs CANN 9", when=True):
    return refused(message) if when and cann.release() == (9, 0) else contextlib.nullcontext()


def ints(*shape):
    """Values that every integer and 8-bit type holds exactly."""
    return torch.randint(-7, 8, shape).float()


def powers(*shape):
    return 2.0 ** torch.randint(-3, 0, shape)


def spread(scales, rows, columns, like):
    full = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return full[..., : like.shape[-2], : like.shape[-1]]


def codes(values, dtype):
    values = values.clone(memory_format=torch.contiguous_format)
    if dtype == HIF8:
        return torch.from_numpy(values.numpy().astype(en_dtypes.hifloat8).view("u1"))
    if dtype == E2M1:
        nibbles = torch.from_numpy(values.numpy().astype(ml_dtypes.float4_e2m1fn).view("u1"))
        return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    if dtype == INT4:
        nibbles = values.char().view(torch.uint8) & 15
        return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).view(torch.int32)
    return values.to(dtype)


def stored(values, dtype=torch.int8, transposed=False, cast=lambda tensor: tensor):
    """Codes on the device, contiguous or as a transposed view. `cast` is applied to what is stored."""
    if transposed:
        return stored(values.mT, dtype, cast=cast).mT
    return cast(codes(values, dtype).npu())


def mx(values, dtype, axis, transposed=False, **options):
    """Codes, random E8M0 scales along `axis`, and the values they stand for. Takes values from -2 to 2."""
    along = values.movedim(axis, -1)
    exponents = torch.randint(-2, 3, (*along.shape[:-1], -(-along.shape[-1] // 64), 2))
    factors = 2.0 ** exponents.flatten(-2).repeat_interleave(32, -1)[..., : along.shape[-1]]
    swapped = (axis == -2) != transposed
    scale = (exponents.transpose(-3, -2) if swapped else exponents) + 127
    scale = codes(scale, torch.uint8).npu()
    scale = scale.transpose(-3, -2) if transposed else scale
    return stored(values, dtype, transposed, **options), scale, (along * factors).movedim(-1, axis)


def small(*shape):
    return torch.randint(-2, 3, shape).float()


def packed(scales):
    return torch_npu.npu_trans_quant_param(scales.flatten().npu()).view(scales.shape)


def on_device(options):
    return {k: v.npu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}


def matmul(x1, x2, scale, **options):
    tags = {"x1_dtype": HIF8, "x2_dtype": HIF8} if x1.dtype == torch.uint8 else {}
    return torch_npu.npu_quant_matmul(x1, x2, scale.npu(), **tags | on_device(options)).cpu()


def mx_matmul(left, right, **options):
    """The product of two results of `mx`, in which uint8 codes are FP4."""
    (x1, x1_scale, _), (x2, x2_scale, _) = left, right
    defaults = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
    defaults |= {name: E2M1 for name, x in (("x1_dtype", x1), ("x2_dtype", x2)) if x.dtype == torch.uint8}
    defaults |= {"output_dtype": torch.float32, "pertoken_scale": x1_scale}
    return matmul(x1, x2, x2_scale, **defaults | options)


def weight_only(x, weight, scale, offset=None, **options):
    options = on_device({"antiquant_offset": offset, **options})
    return torch_npu.npu_weight_quant_batchmatmul(x.npu(), weight, scale.npu(), **options).cpu()
