"""Calls that the vendor's source refuses or runs on the host, although its pages suggest otherwise."""

import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends.npu import calls as operators
from tests.helpers import assert_same_bytes, varied
from tests.transforms.helpers import pull

pytestmark = pytest.mark.filterwarnings("ignore::mxarray.FallbackWarning")
on_950, on_a2 = pytest.mark.chip("950"), pytest.mark.chip("A2")
GROUPS = mx.Groups.from_counts([20, 0, 17])
INT8, FP8 = mx.per_axis(mx.int8), mx.per_axis(mx.e4m3)


def assert_same_quantization(x, format, axis=-1, **options):
    found = mx.to_scale_layout(mx.quantize(x.npu(), format, axis, **options).to("cpu"), "plain")
    assert_same_bytes(found, mx.quantize(x, format, axis, **options))


def assert_same_product(a, b, *groups, layout=mx.ND):
    product = mx.grouped_matmul if groups else mx.matmul
    found = product(a.to("npu"), mx.to_layout(b.to("npu"), layout), *groups, out_dtype=torch.bfloat16)
    torch.testing.assert_close(found.cpu(), product(a, b, *groups, out_dtype=torch.bfloat16))


def test_ties_go_to_even_without_a_remainder_of_bytes():
    assert_same_quantization(varied(8, 32), mx.per_axis(mx.e2m1), scale=1.0)


def test_grouped_int8_to_bfloat16_keeps_float32_scales():
    assert_same_product(mx.quantize(varied(40, 64), INT8), mx.quantize(varied(3, 64, 32), INT8, -2), GROUPS)


@pytest.mark.parametrize("format", [mx.per_tensor(mx.int8), INT8], ids=str)
def test_the_maxima_of_groups_need_no_scatter(format):
    assert_same_quantization(varied(40, 16), format, -2, groups=GROUPS)


def test_powers_of_two_need_no_frexp():
    assert_same_quantization(varied(8, 64), mx.mxint8, scale_rule="round_up")


def test_a_view_of_other_storage_is_cast_to_nz_in_its_own_shape():
    w = mx.quantize(varied(3, 64, 32), INT8, -2)
    rows = w.data.flatten(0, 1).npu().view(w.shape)
    view = mx.QuantizedTensor.from_parts(rows, w.scales.npu(), INT8, axis=-2)
    a = mx.quantize(varied(40, 64), INT8)
    found = mx.grouped_matmul(a.to("npu"), mx.to_layout(view, mx.NZ), GROUPS, torch.float16)
    torch.testing.assert_close(found.cpu(), mx.grouped_matmul(a, w, GROUPS, torch.float16))


@on_950
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mxfp8_runs_on_every_release_of_cann(dtype):
    tensors = [varied(*shape, dtype=dtype) for shape in ((40, 64), (40, 64), (3, 64, 64))]
    found, wanted = (
        pull(lambda x, w: mx.project(x, w, GROUPS), *(tensor.to(device) for tensor in tensors))
        for device in ("npu", "cpu")
    )
    torch.testing.assert_close([tensor.cpu() for tensor in found], list(wanted), rtol=0.01, atol=0.01)


@on_950
@pytest.mark.parametrize("format", [FP8, mx.per_axis(mx.hif8)], ids=str)
def test_a_grouped_8_bit_float_product_gets_no_nz_weight(format):
    a, w = mx.quantize(varied(40, 64), format), mx.quantize(varied(3, 64, 32), format, -2)
    assert_same_product(a, w, GROUPS, layout=mx.NZ)


@on_a2
def test_the_block_quantizer_gets_no_float32():
    assert_same_quantization(varied(8, 256), mx.per_block(mx.int8, 128))


@on_a2
def test_a_grouped_int8_product_gets_only_whole_nz_tiles():
    a, w = mx.quantize(varied(40, 24), INT8), mx.quantize(varied(3, 24, 40), INT8, -2)
    found = mx.grouped_matmul(a.to("npu"), mx.to_layout(w.to("npu"), mx.NZ), GROUPS, torch.float16)
    torch.testing.assert_close(found.cpu(), mx.grouped_matmul(a, w, GROUPS, torch.float16))


@on_950
def test_a_transposed_fp8_operand_meets_no_nz_weight():
    assert_same_product(
        mx.quantize(varied(64, 40), FP8, -2).mT, mx.quantize(varied(64, 32), FP8, -2), layout=mx.NZ
    )


def test_negative_zero_keeps_its_code():
    assert_same_quantization(
        torch.tensor([[-0.0, 0.0, 1.0, -1.0]]), mx.per_axis(mx.e2m1), scale=1.0, rounding="away"
    )


def test_a_weight_of_another_rank_is_not_taken_for_a_weight_gradient():
    x, w = torch.ones(4, 4).npu(), torch.ones(1, 1, 4, 4).npu()
    with pytest.raises(ValueError, match=r"needs \[T, K\] x \[G, K, N\]"):
        operators.grouped_matmul(x, w, torch.tensor([4]).npu())
