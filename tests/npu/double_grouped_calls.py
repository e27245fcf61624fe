"""Raw `npu_grouped_matmul` calls on the double. Operands and expected values come from the CPU."""

import itertools

import en_dtypes
import ml_dtypes
import pytest
import torch
import torch_npu

from tests import cann

NZ = 29
BF16, FP16, FP32, INT8, INT4 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.quint4x2
E4M3, E5M2, HIF8 = torch.float8_e4m3fn, torch.float8_e5m2, torch_npu.hifloat8
E2M1, E1M2, E8M0 = torch_npu.float4_e2m1fn_x2, torch_npu.float4_e1m2fn_x2, torch_npu.float8_e8m0fnu
MX = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0, "output_dtype": FP32}
ENDS, COUNTS, SPARSE = [100, 100, 256], [100, 0, 156], [[0, 100], [2, 156], [1, 0]]
SPANS = list(itertools.pairwise([0, *ENDS]))
GROUP_OF_ROW = torch.tensor([0] * 100 + [2] * 156)
TENTH_IN_19_BITS = 0.0999755859375

on_950, before_950 = pytest.mark.chip("950"), pytest.mark.chip("A2", "A3")
in_9_0, in_9_2 = pytest.mark.cann((9, 0)), pytest.mark.cann((9, 2))


def to_nz(tensor, **options):
    if cann.chip() == "950":
        return torch_npu.npu_format_cast(tensor, NZ, **options)
    torch.npu.config.allow_internal_format = True
    try:
        return torch_npu.npu_format_cast(tensor, NZ, **options)
    finally:
        torch.npu.config.allow_internal_format = False


def refused(message):
    return pytest.raises(RuntimeError, match=message)


def ints(*shape, top=7):
    return torch.randint(-top, top + 1, shape).float()


def powers(*shape):
    return 2.0 ** torch.randint(-3, 0, shape)


def spread(scales, rows, columns, like):
    full = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return full[..., : like.shape[-2], : like.shape[-1]]


def stored(values, dtype=INT8, transposed=False, nz=False, **cast):
    """Codes on the device: contiguous, or a transposed view."""
    values = (values.mT if transposed else values).clone(memory_format=torch.contiguous_format)
    if dtype in (HIF8, E2M1, E1M2):
        kind = {HIF8: en_dtypes.hifloat8, E2M1: ml_dtypes.float4_e2m1fn, E1M2: en_dtypes.float4_e1m2}[dtype]
        codes = torch.from_numpy(values.numpy().astype(kind).view("u1"))
    else:
        codes = values.to(INT8).view(torch.uint8) & 15 if dtype == INT4 else values.to(dtype)
    if dtype in (INT4, E2M1, E1M2):
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    codes = (codes.view(torch.int32) if dtype == INT4 else codes).npu()
    codes = to_nz(codes, **cast) if nz else codes
    return codes.mT if transposed else codes


def packed(scales):
    return scales.view(torch.int32).long() | 1 << 46


def grouped(x, weight, groups=ENDS, group_type=0, **options):
    options = {k: [v.npu()] if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    if x.dtype == torch.uint8:
        options = {"x_dtype": HIF8, "weight_dtype": HIF8} | options
    options |= {"group_list": torch.as_tensor(groups).npu(), "group_type": group_type, "split_item": 2}
    return torch_npu.npu_grouped_matmul([x], [weight], **options)[0].cpu()


def by_rows(x, weight):
    return torch.cat([x[start:end] @ weight[g] for g, (start, end) in enumerate(SPANS)])


def by_contraction(x, dy):
    return torch.stack([x[start:end].T @ dy[start:end] for start, end in SPANS])


def ones(dtype, k=32, n=32, **layout):
    """Operands for 256 rows in three groups."""
    left, right = dtype if isinstance(dtype, tuple) else (dtype, dtype)
    return stored(torch.ones(256, k), left), stored(torch.ones(3, k, n), right, **layout)
