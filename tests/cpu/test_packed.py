"""The packed GEMM, in each of its kinds of arithmetic, against float64 products of the reference's values."""

import math

import pytest
import torch

import mxarray as mx
from mxarray.core.groups import count_of
from mxarray.core.tensor import evolve
from mxarray.primitives.backends.cpu import packed, packed_arithmetic, packed_operands
from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.kernels import multiply, pack
from mxarray.primitives.backends.cpu.kernels.strips import BYTES, FLOATS, WORDS
from mxarray.primitives.backends.cpu.packed_arithmetic import InVectors, Tiling
from tests.helpers import assert_equal, decoded, dirty_allocator, spans, varied

COUNTS = [37, 0, 5, 151]
GROUPS = mx.Groups.from_counts(COUNTS)
PAIRS = [
    (mx.mxfp4, mx.mxfp4),
    (mx.mxfp8, mx.mxfp4),
    (mx.mxfp8, mx.mxfp8),
    (mx.nvfp4, mx.nvfp4_2d),
    (mx.mxint8, mx.mxfp4),
    (mx.per_tensor(mx.e5m2), mx.per_block(mx.e4m3, (128, 128))),
    (mx.Quantizer(mx.per_block(mx.int4, 48), symmetric=False), mx.mxfp6_e3m2),
    (torch.bfloat16, mx.per_block(mx.nf4, 24)),
]


def product(a, b, groups=None, dtype=torch.float32, kind=InVectors):
    dirty_allocator(4 * a.shape[-2] * b.shape[-1])
    (planned,) = (each for each in packed.plan(a, b, count_of(groups), dtype) if type(each.method) is kind)
    return planned(a, b, groups)


def operand(x, kind, axis, groups=None):
    return (
        x.contiguous().to(kind)
        if isinstance(kind, torch.dtype)
        else mx.quantize(x, kind, axis, groups=groups)
    )


def both_orders(x, kind, axis):
    return operand(x, kind, axis), operand(x.mT, kind, -3 - axis).mT


def exact_product(a, b, groups):
    if groups is None:
        return a @ b
    if b.ndim == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans(COUNTS)])
    parts = [a[span] @ w for span, w in zip(spans(COUNTS), b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - sum(COUNTS), b.shape[-1])])


def assert_right(a, b, groups=None, dtype=torch.float32, product=product):
    """Within the rounding of float32 sums, with NaN and infinities in the same places."""
    found, left, right = product(a, b, groups, dtype).double(), decoded(a), decoded(b)
    exact, size = exact_product(left, right, groups), exact_product(left.abs(), right.abs(), groups)
    finite = exact.isfinite()
    assert_equal(found[~finite], exact[~finite])
    bound = size * 2.0**-20 + exact.abs() * torch.finfo(dtype).eps + 2.0**-140
    assert ((found - exact).abs() <= bound)[finite].all()


def assert_every_form(left, right, product):
    x, w, dy = varied(200, 589), varied(4, 589, 37), varied(200, 37)
    for b in both_orders(w, right, -2):
        assert_right(operand(x, left, -1, GROUPS), b, GROUPS, product=product)
    assert_right(operand(x, left, -2, GROUPS).mT, operand(dy, right, -2, GROUPS), GROUPS, product=product)
    assert_right(operand(x.T, left, -2).mT, operand(w[0], right, -2), product=product)


def assert_same_in_other_tiles(product, kind, tiling, monkeypatch):
    a, b = mx.quantize(varied(200, 600), mx.mxfp8), mx.quantize(varied(4, 90, 600), mx.mxfp8).mT
    expected = product(a, b, GROUPS)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(kind, "tiling", tiling)
    assert_equal(product(a, b, GROUPS), expected)


@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_every_form_with_ragged_edges(left, right):
    assert_every_form(left, right, product)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_plain_views_and_narrow_results(dtype):
    x, w = varied(200, 300, dtype=dtype)[:, 3:-2], varied(295, 60, dtype=dtype)[:, 1:-4]
    assert_right(x, w, dtype=dtype)
    assert_right(w.T, x.T, dtype=dtype)
    assert_right(x.T, x[:, :40], GROUPS, dtype)
    assert_right(x, w.expand(4, -1, -1), GROUPS, dtype)


@pytest.mark.parametrize("format", [mx.mxfp8, mx.nvfp4], ids=str)
def test_broadcast_stacks_and_scattered_parts(format):
    x, w = varied(2, 6, 37, 96), varied(3, 20, 96)
    a, b = mx.quantize(x, format), mx.quantize(w, format).mT
    assert_right(a[:, :3], b)
    assert_right(a[:, ::2], b)
    assert_right(a[:, :1], b)
    assert_right(x[:, :3, :, :, None].expand(-1, -1, -1, -1, 2)[..., 0], b[0])


@pytest.mark.parametrize("binades", [3, 12], ids=["a few small values", "many"])
def test_small_values_that_meet_each_other(binades):
    x, w = varied(40, 300, binades=binades), varied(37, 300, binades=binades)
    x[:, 1::16], w[:, ::16] = 0, 0
    x[3], w[20] = 0, 0
    x[3, ::16], w[20, 1::16], x[3, 7::64], w[20, 7::64] = 1, 1, 2.0**-16, 2.0**-15
    a, b = mx.quantize(x, mx.mxfp8), mx.quantize(w, mx.mxfp8).mT
    assert product(a, b)[3, 20] == 5 * 2.0**-31
    assert_right(a, b)


@pytest.mark.parametrize("binades", [3, 12], ids=["a few small values", "many"])
@pytest.mark.parametrize("swap", [False, True])
def test_no_value_is_rounded_to_fit_16_bits(swap, binades):
    values = mx.quantize(varied(40, 300, binades=binades), mx.mxfp8)
    for format in (mx.mxfp8, mx.mxfp4):
        identity = mx.quantize(torch.eye(300), format)
        found = product(identity, values.mT).T if swap else product(values, identity.mT)
        assert_equal(found.double(), decoded(values))


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp4, mx.mxint8, mx.per_tensor(mx.e4m3)], ids=str)
def test_blocks_of_the_largest_codes_do_not_overflow(format):
    x = torch.full((18, 64), 1.99)
    x[::2] *= -1
    x[4:9, 3:] = 0
    for other in (format, mx.mxfp4):
        assert_right(mx.quantize(x, format), mx.quantize(x, other).mT)


@pytest.mark.parametrize(("left", "right"), PAIRS[:5], ids=str)
def test_extreme_and_spoiled_scales(left, right):
    x, w = varied(70, 100), varied(50, 100)
    x[3], x[20, :32], x[40] = x[3] * 2.0**-130, 0, x[40] * 2.0**100
    w[7, 96:], w[20], w[35] = w[7, 96:] * 2.0**-128, w[20] * 2.0**10, 0
    a, b = mx.quantize(x, left), mx.quantize(w, right)
    a.scales[60, 1] = b.scales[-1, -1] = 255
    assert_right(a, b.mT)
    assert_right(b, a.mT)


def test_codes_that_are_not_finite():
    a, b = mx.quantize(varied(40, 70), mx.per_tensor(mx.e5m2)), mx.quantize(varied(20, 70), mx.mxfp8)
    a.data[3, 5], a.data[20, 69], a.data[21, 0], b.data[2, 5], b.data[17, 40] = 0x7C, 0xFC, 0x7F, 0, 0xFF
    assert decoded(a)[3, 5] == math.inf
    assert_right(a, b.mT)
    assert_right(b, a.mT)


def test_results_do_not_depend_on_threads_or_tiles(monkeypatch):
    assert_same_in_other_tiles(product, InVectors, Tiling(48, 512, 16), monkeypatch)


def test_operands_that_need_the_general_product_are_declined():
    x, w = varied(200, 64), mx.quantize(varied(4, 64, 20), mx.mxfp8, -2)
    other = mx.Groups.from_counts([1, 2, 3, 4])
    assert product(mx.quantize(x, mx.per_tensor(mx.e4m3), groups=other), w, GROUPS) is None
    assert product(torch._neg_view(x), w, GROUPS) is None
    assert (
        packed.plan(x, mx.quantize(varied(4, 64, 20), mx.per_block(mx.e4m3, 6), -2), 4, torch.float32) == []
    )
    q = mx.quantize(x, mx.mxfp8, groups=GROUPS)
    assert_right(evolve(q, groups=mx.Groups.from_counts(COUNTS)), w, GROUPS)


def _packing(left, right, target):
    a, b = operand(varied(16, 128), left, -1), operand(varied(128, 16), right, -2)
    storages = packed_operands.source(a, -1, None).storage, packed_operands.source(b, -2, None).storage
    return storages, packed_arithmetic.choose_packing(*storages, False, target)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "+sse2,+ssse3,+avx2,+fma,+f16c"


@pytest.mark.parametrize(
    ("target", "sizes"),
    [
        (compiler.Target(_X86, "alderlake", f"{_AVX2},+avxvnni"), [BYTES, WORDS]),
        (compiler.Target(_X86, "skylake-avx512", f"{_AVX2},+avx512bw"), [BYTES, FLOATS]),
        (compiler.Target(_X86, "znver4", f"{_AVX2},+avx512bw,+avx512vnni"), [BYTES, WORDS]),
        (compiler.Target(_ARM, "generic", "+neon,+dotprod"), [BYTES, FLOATS]),
    ],
    ids=["AVX-VNNI", "AVX-512", "AVX-512 VNNI", "Arm"],
)
def test_kernels_compile_for_other_cpus(target, sizes):
    for formats, size in zip(PAIRS[:2], sizes, strict=True):
        storages, packing = _packing(*formats, target)
        assert packing.size == size
        for text in (
            multiply.source(packing, torch.float32, target),
            pack.source(storages[1], packing, False, target),
        ):
            assert compiler.object_code(text, target)[:4] == b"\x7fELF"


@pytest.mark.parametrize(("left", "right"), [PAIRS[4], PAIRS[2]], ids=["bytes", "words"])
def test_the_tiles_of_avx512_vnni_with_plain_instructions(left, right, monkeypatch):
    vnni = compiler.Target(_X86, "znver4", f"{_AVX2},+avx512bw,+avx512vnni")
    _, packing = _packing(left, right, vnni)
    monkeypatch.setattr(packed_arithmetic, "choose_packing", lambda *_: packing)
    monkeypatch.setattr(packed_arithmetic, "_target", lambda: compiler.Target(_X86, "64 plain bytes", ""))
    monkeypatch.setattr(integers, "vector_bytes", lambda _: 64)
    monkeypatch.setattr(integers, "register_count", lambda _: 32)
    x, w = varied(37, 300), varied(69, 300)
    x[3], w[20], w[35] = x[3] * 2.0**-130, w[20] * 2.0**100, w[35] * 2.0**100
    a, b = mx.quantize(x, left), mx.quantize(w, right)
    assert_right(a, b.mT)
    # A strip that needs float32 leaves the bits of the strip beside it alone.
    assert_equal(product(a, b.mT)[:, 16:], product(a, b[16:].mT))
