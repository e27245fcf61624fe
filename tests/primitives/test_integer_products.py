"""Integer products are exact, and products under float32 scales are right in both GEMM dtypes."""

import itertools

import pytest
import torch

import mxarray as mx
from mxarray.primitives import plans
from mxarray.primitives.backends.cpu import gemm, packed, products
from tests.helpers import assert_equal, bfloat16_gemm_is_sound, decoded, spans, varied

AXIS, TENSOR = mx.per_axis(mx.int8), mx.per_tensor(mx.int8)
COUNTS = [40, 0, 27]


@pytest.fixture(params=["reference", "packed GEMM", "float32 GEMM", "narrow GEMM"], autouse=True)
def kernels(request, monkeypatch):
    is_narrow = request.param == "narrow GEMM"
    monkeypatch.setattr(gemm, "has_bfloat16_gemm", lambda: is_narrow and bfloat16_gemm_is_sound())
    monkeypatch.setattr(gemm, "has_int8_gemm", lambda: is_narrow and gemm.int8_gemm_is_exact())
    monkeypatch.setattr(products, "_PANEL_ELEMENTS", 1024)
    monkeypatch.setattr(products, "_NARROWEST_PANEL", 32)
    monkeypatch.setattr(products, "_SMALL_MATRIX", 64)
    if request.param != "packed GEMM":
        monkeypatch.setattr(packed, "plan", lambda *_: [])
    plans.clear()
    with mx.backend("reference" if request.param == "reference" else "cpu"):
        yield
    plans.clear()


def integers(q):
    """The codes less their zero points."""
    flat = q.mT if q.transposed else q
    unit = mx.QuantizedTensor.from_parts(
        flat.data,
        torch.ones_like(flat.scales),
        q.format,
        axis=flat.axis,
        shape=flat.shape,
        groups=q.groups,
        zero_point=flat.zero_point,
    )
    return decoded(unit.mT if q.transposed else unit).long()


def by_group(a, b):
    if b.ndim == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans(COUNTS)])
    parts = [a[span] @ w for span, w in zip(spans(COUNTS), b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - sum(COUNTS), b.shape[-1])])


def test_extreme_codes_over_a_long_axis():
    a, b = torch.full((3, 32768), -128.0), torch.full((32768, 3), -128.0)
    a[1], b[:, 1], a[2, 1:], b[1:, 2] = 127, 127, 127, 127
    qa, qb = mx.quantize(a, TENSOR, scale=1.0), mx.quantize(b, TENSOR, scale=1.0)
    exact = a.long() @ b.long()
    assert_equal(mx.matmul(qa, qb, out_dtype=torch.int32), exact.int())
    assert_equal(qa @ qb, exact.float())


def test_sums_beyond_int32_are_exact_or_refused():
    q = mx.quantize(torch.full((1, 140_000), 127.0), AXIS)
    assert (q @ q.mT).item() == torch.tensor(127 * 127 * 140_000).float().item()
    with pytest.raises(ValueError, match="at most 131071 terms"):
        mx.matmul(q, q.mT, out_dtype=torch.int32)


QUANTIZERS = [mx.Quantizer(AXIS), mx.Quantizer(mx.per_tensor(mx.int4)), mx.Quantizer(AXIS, symmetric=False)]


@pytest.mark.parametrize(("left", "right"), list(itertools.product(QUANTIZERS, repeat=2)))
def test_raw_sums_in_every_form(left, right):
    groups, x, w, bias = (
        mx.Groups.from_counts(COUNTS),
        varied(70, 301),
        varied(3, 301, 45),
        torch.arange(45).int(),
    )
    for a, b in (
        (left(x), right(w[0], -2)),
        (left(x.T, -2).mT, right(w.mT).mT),
        (left(x[:2, :3]), right(w[:, :3], -2)),
    ):
        assert_equal(mx.matmul(a, b, bias, torch.int32), (integers(a) @ integers(b) + bias).int())
    for a, b in ((left(x, -1, groups), right(w, -2)), (left(x, -2, groups).mT, right(x[:, :45], -2, groups))):
        assert_equal(mx.grouped_matmul(a, b, groups, torch.int32), by_group(integers(a), integers(b)).int())


FORMATS = [
    AXIS,
    mx.per_tensor(mx.int4),
    mx.per_tensor(mx.hif8),
    mx.per_axis(mx.e5m2),
    mx.per_block(mx.e4m3, (16, 16)),
    None,
]


@pytest.mark.parametrize(("left", "right"), list(itertools.product(FORMATS, repeat=2)), ids=str)
def test_scaled_results_match_float64(left, right):
    def q(format, x, axis, groups=None):
        return mx.quantize_many(x.bfloat16(), [(format, axis)], groups=groups)[0]

    def check(found, product, a, b):
        exact, size = product(decoded(a), decoded(b)), product(decoded(a).abs(), decoded(b).abs())
        assert ((found - exact).abs() <= exact.abs() * 2**-7 + size * 2**-20).all()

    groups, x, w = mx.Groups.from_counts(COUNTS), varied(70, 50), varied(3, 50, 45)
    x[-1] = torch.nan
    for a, b in (
        (q(left, x, -1, groups), q(right, w, -2)),
        (q(left, x, -2, groups).mT, q(right, x[:, :45], -2, groups)),
    ):
        check(mx.grouped_matmul(a, b, groups), by_group, a, b)
    groups = mx.Groups.from_counts([30, 19])
    for a, b in (
        (q(left, x[:50], -1, groups), q(right, w, -2, groups)),
        (q(left, w, -2).mT, q(right, x[:50], -1, groups).mT),
    ):
        check(a @ b, torch.matmul, a, b)


def test_an_int32_bias_is_scaled_and_a_float_one_is_not():
    a, b = mx.quantize(torch.ones(2, 4), TENSOR, scale=0.5), mx.quantize(torch.ones(4, 1), TENSOR, scale=0.25)
    assert mx.matmul(a, b, torch.tensor([8], dtype=torch.int32)).tolist() == [[5], [5]]
    assert mx.matmul(a, b, torch.tensor([8.0])).tolist() == [[12], [12]]


@pytest.mark.parametrize("scale", [4.0, 2.0 ** torch.arange(45).remainder(4)], ids=["one scale", "by column"])
@pytest.mark.parametrize("format", [AXIS, TENSOR], ids=str)
def test_requantized_results(scale, format):
    groups, x, w = mx.Groups.from_counts(COUNTS), varied(70, 50), varied(3, 50, 45)
    a, b = mx.quantize(x, format, scale=0.25), mx.quantize(w, format, -2, scale=0.5)
    options = {"out_dtype": torch.int8, "out_scale": scale, "out_zero_point": -5}
    for found, exact in (
        (mx.matmul(a, b, **options), decoded(a) @ decoded(b)),
        (mx.grouped_matmul(a, b, groups, **options), by_group(decoded(a), decoded(b))),
    ):
        assert_equal(found, ((exact / scale).round() - 5).clamp(-128, 127).to(torch.int8))
        assert {-128, 127} < set(found.flatten().tolist())


@pytest.mark.parametrize(
    ("options", "format", "message"),
    [
        ({"out_dtype": torch.int32}, mx.mxint8, "two integer operands"),
        ({"out_dtype": torch.int8}, mx.per_block(mx.int8, 8), "two integer operands"),
        ({"bias": torch.ones(4, dtype=torch.int32)}, mx.mxfp8, "an int32 bias needs"),
        ({"out_dtype": torch.int32, "bias": torch.ones(4)}, AXIS, "needs an int32 bias"),
        ({"out_scale": 2.0}, AXIS, "need out_dtype=torch.int8"),
        ({"out_dtype": torch.int8, "out_scale": torch.ones(3)}, AXIS, r"broadcast to \(4,\)"),
    ],
)
def test_bad_arguments(options, format, message):
    q = mx.quantize(torch.ones(4, 32), format)
    with pytest.raises((TypeError, ValueError), match=message):
        mx.matmul(q, q.mT, **options)


def test_an_int32_bias_does_not_wrap_a_sum_near_the_limit(backend):
    a, b = (mx.quantize(torch.ones(1, 131071), mx.per_axis(mx.int8)) for _ in range(2))
    y = mx.matmul(a, b.mT, torch.tensor([2**26], dtype=torch.int32))
    assert y.item() == pytest.approx(131071 + 2**26 / 127**2, rel=1e-6)
