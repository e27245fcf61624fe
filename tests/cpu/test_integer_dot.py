"""The integer kernels for a few tokens per expert."""

import math
from types import SimpleNamespace

import pytest
import torch

import mxarray as mx
from mxarray.core.tensor import evolve
from mxarray.primitives.backends.cpu import few_methods, few_tokens
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import digits, integer_dot
from mxarray.primitives.backends.cpu.kernels.shares import Weight
from mxarray.primitives.backends.cpu.kernels.tiles import Spans
from mxarray.primitives.backends.cpu.kernels.tokens import Coded
from mxarray.primitives.layouts import with_scale_layout
from tests.cpu.test_kernels import fenced
from tests.helpers import assert_product, decoded, dirty_allocator, varied
from tests.transforms.helpers import grouped_product

COUNTS = [1, 0, 2, 37, 0, 3]
GROUPS = mx.Groups.from_counts(COUNTS)
PAIRS = [
    (mx.mxfp8, mx.mxfp4),
    (mx.mxfp4, mx.mxfp4),
    (mx.mxint8, mx.mxfp4),
    (mx.nvfp4, mx.nvfp4),
    (mx.mxfp6_e3m2, mx.Format(mx.e1m2, 64)),
    (mx.per_axis(mx.int8), mx.per_block(mx.int4, 128)),
    (mx.per_tensor(mx.e4m3), mx.per_axis(mx.int4)),
    (mx.nvfp4.replace(outer="axis"), mx.nvfp4.replace(outer="axis")),
]
storages = pytest.mark.parametrize("transposed", [False, True], ids=["stored KN", "stored NK"])


@pytest.fixture(autouse=True)
def integers_only(monkeypatch):
    monkeypatch.setattr(few_methods, "most_bfloat16_tokens", lambda: 0)
    monkeypatch.setattr(few_methods, "_suits_amx", lambda problem: False)
    monkeypatch.setattr(few_methods, "_float32", lambda problem: None)


def weight(w, format, transposed):
    return mx.quantize(w.mT, format).mT if transposed else mx.quantize(w, format, -2)


def product(a, b, groups=None, dtype=torch.float32):
    return few_tokens.plan(a, b, dtype)(a, b, groups)


def assert_grouped(found, a, b, counts):
    left, right = decoded(a).nan_to_num(0), decoded(b)
    exact, size = grouped_product(left, right, counts), grouped_product(left.abs(), right.abs(), counts)
    assert_product(found, exact, size, a.shape[1])


@pytest.mark.parametrize("formats", PAIRS, ids=str)
@storages
def test_uneven_groups_and_ragged_edges(formats, transposed):
    depth, width = (608, 75) if transposed else (96, 1152)
    x = varied(45, depth)
    x[-1] = math.nan
    a, b = mx.quantize(x, formats[0], groups=GROUPS), weight(varied(6, depth, width), formats[1], transposed)
    dirty_allocator(45 * width * 4)
    assert_grouped(product(a, b, GROUPS), a, b, COUNTS)


@pytest.mark.parametrize(
    "format", [mx.nvfp4_2d, mx.per_block(mx.int4, (32, 512)), mx.per_tensor(mx.e2m1)], ids=str
)
def test_rows_that_share_their_scales(format):
    a, b = mx.quantize(varied(43, 1056), mx.mxfp4), weight(varied(6, 1056, 75), format, True)
    assert_grouped(product(a, b, GROUPS), a, b, COUNTS)


@pytest.mark.parametrize("formats", [PAIRS[0], PAIRS[3]], ids=str)
@pytest.mark.parametrize("features", ["", "+avx512bw"], ids=["4 lanes", "16 lanes"])
@storages
def test_other_vector_widths_and_sums_in_32_bits(monkeypatch, formats, features, transposed):
    """Code for such a target has the plain form of each instruction, which any CPU can run."""
    target = compiler.Target("plain", "", features)
    monkeypatch.setattr(few_methods, "compiler", SimpleNamespace(host=lambda: target, kernel=compiler.kernel))
    depth, width = (608, 35) if transposed else (64, 256)
    a, b = mx.quantize(varied(4, depth), formats[0]), weight(varied(2, depth, width), formats[1], transposed)
    assert_grouped(product(a, b, mx.Groups.from_counts([3, 1])), a, b, [3, 1])


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxint8], ids=str)
@storages
def test_every_pair_of_codes_gives_its_exact_sum(format, transposed):
    """A block that repeats one code also has the largest sum that 16-bit lanes must hold."""
    codes = torch.arange(256).to(torch.uint8)
    codes = codes[format.grid.decode(codes).isfinite()]
    b = weight(torch.zeros(32, 32, 128), mx.mxfp4, transposed)
    columns = (torch.arange(128) % 16).expand(32, 32, 128).to(torch.uint8)
    columns = columns.mT if transposed else columns
    b.data.copy_(columns[..., ::2] + 16 * columns[..., 1::2])
    b.scales.fill_(127)
    scales = torch.full((len(codes), 1), 127, dtype=torch.uint8)
    a = mx.QuantizedTensor.from_parts(codes[:, None].repeat(1, 32), scales, format)
    groups = mx.Groups.from_counts([8] * 31 + [len(codes) - 248])
    assert torch.equal(product(a, b, groups).double(), decoded(a) @ decoded(b)[0])


@pytest.mark.parametrize("format", [mx.mxfp4, mx.nvfp4], ids=str)
@storages
@pytest.mark.parametrize(
    "sizes", [(0, 1), (1, 0), (-126, 100), (100, -128), (-70, -70), (-20, 127), (127, -20)], ids=str
)
def test_extreme_scales_give_the_references_result(format, sizes, transposed):
    x, w = (
        torch.rand(shape) * 2.0**size if size else torch.zeros(shape)
        for shape, size in zip([(3, 64), (64, 128)], sizes, strict=True)
    )
    a, b = mx.quantize(x, mx.mxfp8), weight(w, format, transposed)
    assert_product(mx.matmul(a, b), decoded(a) @ decoded(b), decoded(a).abs() @ decoded(b).abs(), 64)
    assert 0 not in sizes or product(a, b) is not None


@storages
@pytest.mark.parametrize("case", ["NaN code", "NaN token scale", "NaN weight scale", "saturated weight"])
def test_what_is_not_a_plain_number_is_left_to_the_general_product(case, transposed):
    a, b = mx.quantize(varied(3, 64) * 2.0**-30, mx.mxfp8), weight(varied(64, 128), mx.mxfp4, transposed)
    assert product(a, b) is not None
    part = {"NaN code": a.data, "NaN token scale": a.scales}.get(case, b.scales)
    part[1, 1] = 253 if case == "saturated weight" else 255
    assert product(a, b) is None


@storages
def test_one_plan_serves_any_routing_and_any_number_of_threads(transposed):
    a, b = mx.quantize(varied(8, 256), mx.mxfp8), weight(varied(4, 256, 384), mx.mxfp4, transposed)
    attempt, threads = few_tokens.plan(a, b, torch.bfloat16), torch.get_num_threads()
    for counts in ([2, 2, 2, 2], [0, 0, 0, 8], [0, 1, 0, 0], [0, 0, 0, 0]):
        results = []
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                results.append(attempt(a, b, mx.Groups.from_counts(counts)))
        finally:
            torch.set_num_threads(threads)
        assert torch.equal(*results)
        assert_grouped(results[0], a, b, counts)


def test_a_wide_weight_takes_several_strips():
    a, b = mx.quantize(varied(11, 32), mx.mxfp8), weight(varied(1, 32, 8192), mx.mxfp4, False)
    assert_grouped(product(a, b[0]), a, b, [11])


@storages
def test_strided_and_swizzled_operands(transposed):
    a, b = mx.quantize(varied(6, 128), mx.mxfp8), weight(varied(4, 128, 128), mx.mxfp4, transposed)
    groups = mx.Groups.from_counts([2, 1])
    assert_grouped(product(a[::2], b[::2], groups), a[::2], b[::2], [2, 1])
    swizzled = (with_scale_layout(q, "swizzled") for q in (a, b[1]))
    assert torch.equal(product(*swizzled), product(a, b[1]))


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("shape", [(32, 32), (288, 3)], ids=str)
def test_ragged_rows_are_read_within_their_buffers(shape, at_end):
    def fence(q):
        data, scales = (fenced(x.shape, x.dtype, at_end).copy_(x) for x in (q.data, q.scales))
        return evolve(q, data=data, scales=scales)

    a, b = mx.quantize(varied(1, shape[0]), mx.mxfp8), mx.quantize(varied(*shape).T, mx.mxfp4)
    assert torch.equal(product(fence(a), fence(b).mT), product(a, b.mT))


TARGETS = {
    "neon": compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "sdot": compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod"),
    "vpdpbusd.256": compiler.Target("x86_64-unknown-linux-gnu", "alderlake", "+ssse3,+avx2,+avxvnni"),
    "vpdpbusd.512": compiler.Target("x86_64-unknown-linux-gnu", "znver4", "+ssse3,+avx512bw,+avx512vnni"),
    "pmaddubs.w.512": compiler.Target("x86_64-unknown-linux-gnu", "skx", "+sse2,+ssse3,+avx512bw"),
}


@pytest.mark.parametrize("instruction", TARGETS)
@storages
def test_the_kernels_compile_for_other_cpus(instruction, transposed):
    target, spans = TARGETS[instruction], Spans(1, 32) if transposed else Spans(32, 1)
    record = digits.Record(digits.of(mx.e4m3), 32, integer_dot.lanes(target) if transposed else 1)
    text = integer_dot.source(
        Weight(mx.mxfp4, spans, transposed, False, False), record, True, torch.bfloat16, target
    )
    assert instruction in text
    for source in (text, digits.source(Coded(mx.mxfp8, Spans(1, 32), None, False), record, target)):
        assert compiler.object_code(source, target)[:4] == b"\x7fELF"
