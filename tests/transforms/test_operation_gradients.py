"""Each public operation against float64 autograd of its decoded operands."""

import pytest
import torch

import mxarray as mx
from tests.transforms.helpers import close, decoded, grouped_product, normal, pull, same, saved_tensors

pytestmark = pytest.mark.usefixtures("backend")

COUNTS = [5, 0, 35]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def fp8(axis, groups=None):
    return lambda x: mx.quantize(x, mx.mxfp8, axis, groups=groups)


def plain(x):
    return x


def check(operation, exact_operation, *operands):
    """Each operand is a source and the function that quantizes it."""
    sources, makers = zip(*operands, strict=True)

    def run(*values):
        return operation(*[make(value) for make, value in zip(makers, values, strict=True)])

    out = run(*sources)
    g = normal(*out.shape, seed=9, dtype=out.dtype)
    expected = pull(exact_operation, g.double(), *[decoded(make(x)) for x, make in operands])
    for found, exact in zip(pull(run, g, *sources), expected, strict=True):
        close(found, exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp6_e2m3, mx.mxfp4, mx.mxint8], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_round_trip_is_straight_through(dtype, format, axis):
    x, g = normal(3, 33, 5, dtype=dtype), normal(3, 33, 5, seed=1, dtype=dtype) * 1e-3
    out, gradient = pull(lambda x: mx.dequantize(mx.quantize(x, format, axis)), g, x)
    same((out, gradient), (mx.dequantize(mx.quantize(x, format, axis)), g))


def test_saturated_elements_keep_their_gradient():
    x = torch.tensor([500.0, -511.0])
    same(pull(lambda x: mx.dequantize(fp8(-1)(x)), x, x), (torch.tensor([448.0, -448.0]), x))


def test_decoding_to_another_dtype():
    x, g = normal(2, 32, dtype=torch.bfloat16), normal(2, 32, seed=1)
    same(pull(lambda x: mx.dequantize(fp8(-1)(x), torch.float32), g, x)[1], g.bfloat16())


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_rows_past_the_last_group_get_no_gradient(axis):
    x, g = normal(2, 44, 8), normal(2, 44, 8, seed=1)
    g[:, 40:] = torch.nan
    gradient = pull(lambda x: mx.dequantize(fp8(axis, mx.Groups.from_counts(COUNTS))(x)), g, x)[1]
    same(gradient, g.nan_to_num(0))


def test_quantize_many_sums_the_cotangents_of_the_copies_in_use():
    def run(x):
        requests = [(mx.mxfp8, -1), (mx.mxint8, -1), (mx.mxfp4, -2), (None, -1), (lambda x, **_: 8 * x, -1)]
        rows, _, columns, itself, custom = mx.quantize_many(x, requests)
        return mx.dequantize(rows) + 2 * mx.dequantize(columns) + 4 * itself + custom

    same(pull(run, torch.ones(4, 32), normal(4, 32))[1], torch.full((4, 32), 15.0))


def test_codes_are_not_differentiable_and_a_round_trip_saves_no_tensor():
    with saved_tensors() as saved:
        q = fp8(-1)(normal(4, 32, grad=True))
        assert mx.dequantize(q).requires_grad
    assert not (q.data.requires_grad or q.scales.requires_grad)
    assert all(tensor.ndim == 0 for tensor in saved)


@pytest.mark.parametrize(
    "view",
    [
        lambda v: v.mT,
        lambda v: v.mT.mT,
        lambda v: v.to("cpu"),
        lambda v: v.mT.to("cpu"),
        lambda v: v[1],
        lambda v: v[1][2],
        lambda v: v[:, 1:3],
        lambda v: v[[2, 0, 2]],
        lambda v: v[torch.tensor([True, False, True]), 1],
        lambda v: v.mT[..., 1::2],
        lambda v: v[:],
    ],
)
def test_views(view):
    check(lambda q: mx.dequantize(view(q)), view, (normal(3, 4, 33), fp8(-1)))


def test_indexing_the_packed_axis():
    operand = normal(33, 7), lambda x: mx.quantize(x, mx.mxfp4, 0)
    check(lambda q: mx.dequantize(q[:, 1:4]), lambda x: x[:, 1:4], operand)


@pytest.mark.parametrize("quantized", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 40), (40, 3)),
        ((2, 5, 40), (40, 3)),
        ((2, 1, 5, 40), (3, 40, 4)),
        ((40,), (2, 40, 3)),
        ((2, 5, 40), (40,)),
        ((40,), (40,)),
    ],
)
def test_matmul(left, right, quantized):
    a = normal(*left), fp8(-1) if quantized[0] else plain
    b = normal(*right, seed=1), fp8(-min(2, len(right))) if quantized[1] else plain
    check(mx.matmul, torch.matmul, a, b)
    check(lambda a, b: a @ b, torch.matmul, a, b)
    bias = normal(*(a[0] @ b[0]).shape[-1:], seed=2), plain
    check(mx.matmul, lambda a, b, bias: a @ b + bias, a, b, bias)


@pytest.mark.parametrize("out_dtype", DTYPES)
def test_matmul_of_mixed_dtypes_and_a_transpose(out_dtype):
    a, b = normal(2, 5, 40, dtype=torch.bfloat16), normal(3, 40, seed=1, dtype=torch.float16)
    check(
        lambda a, b, bias: mx.matmul(a, b.mT, bias, out_dtype),
        lambda a, b, bias: a @ b.mT + bias,
        (a, fp8(-1)),
        (b, fp8(-1)),
        (normal(5, 1, seed=2), plain),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantized", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("form", ["forward", "input gradient", "weight gradient"])
def test_grouped_matmul(form, quantized, dtype):
    groups = mx.Groups.from_counts(COUNTS)
    shape, makers, arrange = {
        "forward": ((3, 36, 7), (fp8(-1, groups), fp8(-2)), lambda a, b: (a, b)),
        "input gradient": ((3, 7, 36), (fp8(-1), fp8(-1)), lambda a, b: (a, b.mT)),
        "weight gradient": ((44, 7), (fp8(-2, groups), fp8(-2, groups)), lambda a, b: (a.mT, b)),
    }[form]
    sources = normal(44, 36, dtype=dtype), normal(*shape, seed=1, dtype=dtype)
    check(
        lambda a, b: mx.grouped_matmul(*arrange(a, b), groups),
        lambda a, b: grouped_product(*arrange(a, b), COUNTS),
        *[(x, make if flag else plain) for x, make, flag in zip(sources, makers, quantized, strict=True)],
    )


def test_a_product_saves_only_the_operand_that_the_gradient_needs():
    a, b = fp8(-1)(normal(5, 32, grad=True)), fp8(-2)(normal(32, 3))
    with saved_tensors() as saved:
        mx.matmul(a, b)
    same([tensor for tensor in saved if tensor.ndim], [b.data, b.scales])
