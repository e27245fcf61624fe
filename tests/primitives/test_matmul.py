import math

import pytest
import torch

import mxarray as mx
from tests.helpers import DTYPES, PRESETS, assert_equal, assert_product, decoded, dirty_allocator, varied


def operand(x, format, axis):
    return x if format is None else mx.quantize(x, format, max(axis, -x.ndim))


def check(a, b, bias=None, out_dtype=None):
    left, right, shift = decoded(a), decoded(b), torch.zeros(()) if bias is None else bias.double()
    exact = left @ right + shift
    dirty_allocator(exact.numel() * 2, exact.numel() * 4)
    actual = mx.matmul(a, b, bias, out_dtype)
    assert actual.dtype == (out_dtype or a.dtype)
    assert_product(actual, exact, left.abs() @ right.abs() + shift.abs(), a.shape[-1] + 1)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 70), (70, 9)),
        ((1, 1), (1, 1)),
        ((3, 5, 33), (3, 33, 4)),
        ((3, 5, 33), (33, 4)),
        ((5, 33), (2, 33, 4)),
        ((2, 1, 5, 64), (3, 64, 7)),
        ((40,), (40, 3)),
        ((3, 40), (40,)),
        ((40,), (40,)),
        ((40,), (2, 40, 3)),
        ((2, 3, 40), (40,)),
        ((0, 32), (32, 3)),
        ((3, 32), (32, 0)),
        ((3, 0), (0, 2)),
        ((0,), (0,)),
        ((0, 3, 32), (1, 32, 2)),
    ],
    ids=str,
)
def test_shapes_follow_torch(backend, a_shape, b_shape):
    x, w = varied(*a_shape), varied(*b_shape)
    shape = (x @ w).shape
    for left, right in [(mx.mxfp8, mx.mxfp4), (None, mx.mxfp8), (mx.mxfp4, None), (None, None)]:
        for bias in (None, varied(*shape[-1:]), varied(*shape)):
            check(operand(x, left, -1), operand(w, right, -2), bias)


@pytest.mark.parametrize("format", PRESETS, ids=str)
def test_each_format(backend, format):
    check(mx.quantize(varied(9, 100), format), mx.quantize(varied(7, 100), format).mT)


def test_operands_may_have_different_blocks(backend):
    a = mx.quantize(varied(9, 100, dtype=torch.float16), mx.Format(mx.int8, 8))
    check(a, mx.quantize(varied(100, 7, dtype=torch.bfloat16), mx.Format(mx.e3m2, 5), -2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("out_dtype", [None, *DTYPES], ids=str)
def test_the_result_is_rounded_once(backend, dtype, out_dtype):
    x, w = torch.randn(17, 300).to(dtype), torch.randn(300, 19)
    for a, b in [(mx.quantize(x, mx.mxfp8), mx.quantize(w, mx.mxfp8, -2)), (x, w), (x, w.bfloat16())]:
        for bias in (None, 20 * torch.randn(19), torch.randn(17, 1).bfloat16()):
            check(a, b, bias, out_dtype)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_larger_than_one_panel(backend, out_dtype):
    a, b = mx.quantize(varied(70, 2100), mx.mxfp8), mx.quantize(varied(2100, 600), mx.mxfp4, -2)
    check(a, b, out_dtype=out_dtype)


def test_transposed_and_indexed_operands(backend):
    rows, columns = mx.quantize(varied(4, 9, 45), mx.mxfp4), mx.quantize(varied(4, 45, 7), mx.mxfp4, -2)
    for a in (rows, columns.mT, varied(4, 45, 3).mT):
        for b in (columns, rows.mT, varied(45, 1).expand(4, 45, 2)):
            check(a, b)
            check(a[::2, 1::2], b[1::2, :, 1:])


def test_grouped_operands_multiply_as_their_decoded_values(backend):
    x, groups = varied(70, 40), mx.Groups.from_counts([5, 0, 40])
    x[45:] = math.nan
    rows, columns = mx.quantize_many(x, [(mx.mxfp8, -1), (mx.mxfp8, -2)], groups=groups)
    check(rows, rows.mT)
    check(columns.mT, columns)
    check(mx.quantize(varied(3, 70), mx.mxfp8), columns)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("a_exponent", "b_exponent"), [(-130, 120), (120, -130), (124, -124), (-68, -68)])
def test_extreme_scales(backend, a_exponent, b_exponent, out_dtype):
    a = mx.quantize(torch.randn(16, 64) * 2.0**a_exponent, mx.mxfp8)
    b = mx.quantize(torch.randn(64, 16) * 2.0**b_exponent, mx.mxfp8, -2)
    check(a, b, out_dtype=out_dtype)


def test_a_nan_block_reaches_only_its_row_or_column(backend):
    x, w = torch.ones(4, 64), torch.ones(64, 5)
    x[1, 40], w[3, 2] = math.nan, math.inf
    expected = torch.full((4, 5), 64.0)
    expected[1] = expected[:, 2] = math.nan
    assert_equal(mx.quantize(x, mx.mxfp8) @ mx.quantize(w, mx.mxfp8, -2), expected)


def test_integer_sums_are_exact(backend):
    x, w = torch.randint(-127, 128, (5, 512)), torch.randint(-127, 128, (6, 512))
    a, b = mx.quantize(x.float(), mx.mxint8), mx.quantize(w.float(), mx.mxint8)
    assert_equal(a @ b.mT, (x @ w.mT).float())


def test_the_operator_takes_a_plain_tensor_on_either_side(backend):
    q, x = mx.quantize(varied(3, 32), mx.mxfp8), varied(32, 3)
    assert_equal(q @ x, mx.matmul(q, x))
    assert_equal(x.mT @ q.mT, mx.matmul(x.mT, q.mT))


def test_autocast_does_not_lower_the_precision(backend):
    with torch.autocast("cpu", torch.bfloat16):
        check(varied(5, 64), mx.quantize(varied(64, 5), mx.mxfp8, -2))


def ones(*shape, axis=None, **options):
    x = torch.ones(shape, **options)
    return x if axis is None else mx.quantize(x, mx.mxfp8, axis)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.matmul(ones(4, 32, axis=0), ones(32, 4)), ValueError, "a must .* with axis=-1"),
        (lambda: mx.matmul(ones(4, 32), ones(32, 4, axis=1)), ValueError, "b must .* with axis=-2"),
        (lambda: mx.matmul(ones(4, 32), ones(4, 32, axis=0).mT), ValueError, "its source with axis=-1"),
        (lambda: mx.matmul(ones(2, 4, 32, axis=0), ones(32, 4)), ValueError, "blocked along axis -3"),
        (lambda: mx.matmul(ones(4, 32, axis=1), ones(31, 4)), ValueError, r"\(4, 32\) and \(31, 4\)"),
        (lambda: mx.matmul(ones(2, 4, 32), ones(3, 32, 4)), ValueError, "batch dimensions"),
        (lambda: mx.matmul(ones(), ones(1)), ValueError, "scalars"),
        (lambda: mx.matmul(ones(4, 32), ones(32, 4, device="meta")), ValueError, "a on cpu, b on meta"),
        (lambda: mx.matmul(ones(4, 32, dtype=torch.int8), ones(32, 4)), TypeError, "a must be float32"),
        (lambda: mx.matmul(ones(4, 32), ones(32, 4), ones(5)), ValueError, "bias must broadcast"),
        (lambda: mx.matmul(ones(4, 32), ones(32, 4), ones(2, 4, 4)), ValueError, "bias must broadcast"),
        (lambda: mx.matmul(ones(4, 32), ones(32, 4), ones(4, device="meta")), ValueError, "bias on meta"),
        (lambda: mx.matmul(ones(4, 32), ones(32, 4), 1.0), TypeError, "bias must be a torch.Tensor"),
        (lambda: mx.matmul(ones(4, 32), ones(32, 4), out_dtype=torch.int32), TypeError, "out_dtype"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
