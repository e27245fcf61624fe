"""Which kernel each integer and 8-bit float product reaches, and the traps on the way."""

import pytest
import torch

import mxarray as mx
from tests import cann
from tests.helpers import assert_equal, assert_same_bytes, decoded, varied
from tests.transforms.helpers import close

on_950, on_a2 = pytest.mark.chip("950"), pytest.mark.chip("A2")
AXIS, TENSOR = mx.per_axis(mx.int8), mx.per_tensor(mx.int8)


def on_device(a, b, *arguments, product=mx.matmul, **options):
    arguments = [value.npu() if isinstance(value, torch.Tensor) else value for value in arguments]
    with mx.backend("npu"):
        return product(a.to("npu"), b.to("npu"), *arguments, **options).cpu()


def test_int4_is_packed_as_the_vendors_host_code_packs_it():
    values = torch.randint(-8, 8, (16, 64), dtype=torch.int32)
    theirs = torch.ops.npu.npu_convert_weight_to_int4pack(values.npu()).cpu()
    assert_equal(
        mx.quantize(values.float(), mx.per_tensor(mx.int4), scale=1.0).data.view(torch.int32), theirs
    )


def test_extreme_codes_over_a_long_axis():
    q = mx.quantize(torch.tensor([[-128.0], [127.0]]).expand(2, 32768), TENSOR, scale=1.0)
    assert_equal(on_device(q, q.mT, None, torch.int32), mx.matmul(q, q.mT, None, torch.int32))


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (mx.int8, torch.float16),
        (mx.int8, torch.int8),
        (mx.int4, torch.float16),
        pytest.param(mx.hif8, torch.float32, marks=on_950),
    ],
)
def test_truncate_scales_reproduces_the_static_kernels(element, dtype, calls):
    a, b = (
        mx.quantize(torch.randn(64, 96), mx.per_tensor(element)),
        mx.quantize(torch.randn(96, 64) * 3, mx.per_axis(element), -2),
    )
    found = on_device(a, b, None, dtype)
    assert "TransQuantParam" in calls.kernels.names and not torch.equal(found, mx.matmul(a, b, None, dtype))
    (assert_equal if element != mx.hif8 else close)(found, mx.matmul(*mx.truncate_scales(a, b), None, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.int8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_batches_an_int32_bias_and_zero_points(dtype, symmetric):
    a, b = (
        mx.quantize(varied(2, 5, 40), AXIS, symmetric=symmetric),
        mx.quantize(varied(2, 40, 6), AXIS, -2, symmetric=symmetric),
    )
    for bias in (torch.arange(6).int(), torch.arange(30).int().view(5, 6)):
        assert_equal(on_device(a, b, bias, dtype), mx.matmul(a, b, bias, dtype))


@on_a2
@pytest.mark.parametrize("grouped", [False, True])
def test_a8w4_gets_its_correction_term(grouped, calls):
    a = mx.quantize(varied(9, 512), AXIS)
    b = mx.truncate_scales(mx.quantize(torch.rand(*[2] * grouped, 512, 16), mx.per_block(mx.int4, 256), -2))
    arguments, product = (
        ([mx.Groups.from_counts([4, 3])], mx.grouped_matmul) if grouped else ([None], mx.matmul)
    )
    found, exact = (
        on_device(a, b, *arguments, torch.float16, product=product),
        product(a, b, *arguments, torch.float32),
    )
    if grouped:  # this kernel sums in float16
        assert (found - exact).norm() < 2**-8 * exact.norm()
    else:
        close(found, exact)
    assert calls.kernels[-1].name == ("GroupedMatmul" if grouped else "QuantMatmul")


def test_a4w4_in_groups_runs_on_its_own_kernel():
    a, w = (
        mx.quantize(varied(3, 1024), mx.per_axis(mx.int4)),
        mx.quantize(torch.rand(256, 1024), mx.per_block(mx.int4, 256), symmetric=False),
    )
    close(on_device(a, w.mT, None, torch.bfloat16), decoded(a) @ decoded(w).mT)


def test_an_nz_int8_weight_is_cast_once(calls):
    a, w = mx.quantize(varied(5, 64), AXIS), mx.quantize(varied(64, 96), AXIS, -2)
    tiled = mx.to_layout(w.to("npu"), mx.NZ)
    calls.clear()
    assert_equal(on_device(a, tiled, None, torch.bfloat16), mx.matmul(a, w, None, torch.bfloat16))
    assert calls.kernels.names == ["QuantMatmulWeightNz"]


@on_950
@pytest.mark.parametrize(
    ("t", "n"), [(3, 8), (7, 1), (1100, 2)], ids=["as many groups as rows", "one column", "over 1024 groups"]
)
def test_scale_shapes_that_the_device_would_misread(t, n):
    count, format = (3 if t < 9 else 1030), mx.per_tensor(mx.e4m3)
    groups = mx.Groups.from_counts([2, 0, *[1] * (count - 2)])
    x, w = mx.quantize(varied(t, 16), format, groups=groups), mx.quantize(varied(count, 16, n), format)
    for a, b in ((x, w), (x.mT, mx.quantize(varied(t, n), format, groups=groups))):
        close(on_device(a, b, groups, product=mx.grouped_matmul), mx.grouped_matmul(a, b, groups))


def test_smoothing_is_fused_into_the_dynamic_quantizer(calls):
    x, smooth = torch.randn(4, 64).half(), torch.rand(64).half()
    q = mx.quantize(x.npu(), AXIS, smooth=smooth.npu())
    assert calls.kernels.names == ["DynamicQuant"]
    assert (
        mx.dequantize(q.to("cpu"), torch.float32) - x.float() * smooth
    ).abs().max() <= q.scales.max().item() * 0.501


@on_950
@pytest.mark.parametrize("name", ["fp8", "fp8_blockwise", "hif8"])
def test_a_grouped_step_is_native_and_never_waits(name, calls):
    x, w = (varied(*shape).bfloat16().npu().requires_grad_() for shape in ((200, 256), (3, 128, 256)))
    groups = mx.Groups.from_counts([150, 0, 40]).to("npu")
    with mx.backend("npu"):
        mx.project(x, w.mT, groups, getattr(mx.recipes, name)).sum().backward()
    assert calls.kernels.names.count("GroupedMatmul") == 3 and not calls.reads


def test_nvfp4_is_decoded_to_bfloat16_for_the_grouped_matmul(calls):
    groups = mx.Groups.from_counts([20, 0, 19])
    a, b = (
        mx.quantize(varied(40, 48).bfloat16(), mx.nvfp4, groups=groups),
        mx.quantize(varied(3, 48, 32), mx.nvfp4_2d),
    )
    found, exact = (
        on_device(a, b, groups, product=mx.grouped_matmul),
        mx.grouped_matmul(a, b, groups, torch.float32),
    )
    torch.testing.assert_close(found.float(), exact, rtol=2**-7, atol=exact.abs().max().item() * 1e-6)
    (call,) = calls.kernels
    assert (call.name, call.args["x"][0].dtype, call.args["weight"][0].dtype) == (
        "GroupedMatmul",
        "BF16",
        "BF16",
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "quantizer",
    [
        mx.Quantizer(AXIS),
        mx.Quantizer(TENSOR, symmetric=False),
        mx.Quantizer(mx.per_block(mx.int4, 32), symmetric=False),
    ],
    ids=["per channel", "per tensor", "blocks"],
)
def test_integer_weights_are_multiplied_without_decoding(quantizer, grouped, dtype, chip, calls):
    x, w = torch.randn(40, 128).to(dtype), quantizer(torch.randn(*[2] * grouped, 128, 256) * 1e-3, -2)
    arguments, product = (
        ([mx.Groups.from_counts([30, 7])], mx.grouped_matmul) if grouped else ([None], mx.matmul)
    )
    found, exact = on_device(x, w, *arguments, product=product), product(x, w, *arguments, torch.float32)
    assert (found - exact).norm() < torch.finfo(dtype).eps * exact.norm()
    decodes = "index_select" in [call.name for call in calls.aten if call.numel >= 128 * 256]
    assert decodes == (grouped and quantizer.format.run > 0 and (chip, cann.release()) == ("950", (9, 0)))


@on_950
@pytest.mark.cann((9, 2))
@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp4, mx.Format(mx.e1m2, 64)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_mx_decoder_keeps_nan_and_saturates(format, dtype, calls):
    x = varied(3, 5, 70)
    x[0, 0, 0], x[1, 1, 1], x[2] = torch.nan, 3.4e38, x[2] * 2.0**-130
    q = mx.quantize(x, format, scale_rule="round_up")
    assert_equal(mx.dequantize(q.to("npu"), dtype).cpu(), mx.dequantize(q, dtype))
    assert calls.kernels.names == ["AntiMxQuant"]


@on_950
@pytest.mark.cann((9, 2))
def test_tiles_that_restart_at_each_group_have_a_kernel(calls):
    x, groups = varied(400, 200).bfloat16(), mx.Groups.from_counts([130, 0, 200])
    found, wanted = (
        mx.quantize(t, mx.per_block(mx.e4m3, (128, 128)), -2, groups=groups) for t in (x.npu(), x)
    )
    assert calls.kernels.names == ["GroupedDynamicBlockQuant"]
    assert_same_bytes(found.to("cpu"), wanted)
