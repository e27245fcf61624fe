"""Products are those of the decoded operands in float64, and training steps those of the reference."""

import pytest
import torch

import mxarray as mx
from mxarray.core.groups import wrap_ends
from mxarray.core.tensor import evolve
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.cuda import products
from mxarray.primitives.backends.cuda.kernels import decode
from mxarray.testing import modes
from tests.helpers import assert_equal, assert_product, decoded, spans, varied

SIZES = (77, 90, 34)
PAIRS = [
    (mx.mxfp8, mx.mxfp8_e5m2),
    (mx.mxfp6_e2m3, mx.mxint8),
    (mx.Format(mx.e4m3, 128), mx.Format(mx.e2m1, 128)),
    (mx.nvfp4, mx.nvfp4_2d),
    (mx.nvfp4.replace(element=mx.int8), mx.Quantizer(mx.mxfp4, prescale=0.75)),
    (None, mx.mxfp4),
    (None, None),
]


@pytest.fixture(autouse=True)
def _dirty_results(monkeypatch):
    """An element that no kernel writes must show."""
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k).fill_(77))


@pytest.fixture
def staged(monkeypatch):
    """Small products decode their operands beforehand, as large ones do, and into dirty memory."""
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(products, "STAGE_ABOVE", 0)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(77))


@pytest.fixture(params=["in registers", "staged"])
def each_way(request):
    if request.param == "staged":
        request.getfixturevalue("staged")


def exact(a, b, groups):
    if groups is None:
        return a @ b
    runs = spans(groups.counts.tolist())
    if b.ndim == 2:
        return torch.stack([a[:, run] @ b[run] for run in runs])
    parts = [a[run] @ w for run, w in zip(runs, b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - runs[-1].stop, b.shape[-1])])


def check(device, a, b, groups=None, dtype=torch.float32, bias=None):
    with mx.backend("cuda"):
        if groups is None:
            found = mx.matmul(a.to(device), b.to(device), None if bias is None else bias.to(device), dtype)
        else:
            found = mx.grouped_matmul(a.to(device), b.to(device), groups, dtype)
    x, y, offset = decoded(a), decoded(b), 0 if bias is None else bias.double()
    size = exact(x.abs(), y.abs(), groups) + abs(offset)
    assert found.dtype == dtype
    assert_product(found.cpu(), exact(x, y, groups) + offset, size, x.shape[-1])
    assert not found.cpu()[size == 0].any()


def quantized(x, format, axis=-1, groups=None):
    with mx.backend("reference"):
        return mx.quantize_many(x, [(format, axis)], groups=groups)[0]


def bfloat16(*shape):
    return varied(*shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize(
    ("form", "flipped", "dtype"),
    [
        ("dense", True, torch.float32),
        ("grouped", False, torch.bfloat16),
        ("grouped", True, torch.float32),
        ("weight gradient", False, torch.float32),
    ],
    ids=str,
)
def test_each_form(device, pair, form, flipped, dtype):
    check(device, *modes.operands(modes.Mode("", *pair, 0), form, bfloat16, SIZES, flipped), dtype)


@pytest.mark.parametrize("form", modes.FORMS)
def test_several_tiles_along_every_axis(device, each_way, form):
    check(device, *modes.operands(modes.Mode("", mx.nvfp4, mx.mxfp8, 0), form, bfloat16, (300, 130, 140)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_plain_operands_are_not_rounded_to_bfloat16(device, dtype):
    a, b = varied(20, 40, dtype=dtype), varied(40, 9, dtype=dtype)
    check(device, a, b)
    check(device, a, quantized(b, mx.nvfp4, -2))


def test_batches_broadcast_and_take_a_bias(device, each_way):
    a, b = quantized(varied(2, 1, 5, 40), mx.nvfp4), quantized(varied(3, 40, 7), mx.nvfp4, -2)
    check(device, a, b, dtype=torch.float16, bias=bfloat16(3, 1, 7))
    check(device, bfloat16(2, 40, 5).mT, b[1], bias=varied(7))


def test_other_layouts(device):
    a, b = (quantized(varied(length, 64), mx.mxfp8) for length in (5, 20))
    check(device, mx.to_scale_layout(a, "swizzled"), mx.to_layout(b, mx.NZ).mT)


def test_nothing_to_sum_and_nothing_to_return(device):
    groups = mx.Groups.from_counts([0, 0])
    none = quantized(varied(0, 8), mx.nvfp4, -2, groups)
    check(device, none.mT, none, groups)
    check(device, quantized(varied(0, 8), mx.mxfp8), bfloat16(2, 8, 3), groups)
    check(device, quantized(varied(3, 0), mx.mxfp8), bfloat16(0, 5), bias=varied(5))


@pytest.mark.parametrize("format", [mx.mxfp8, mx.nvfp4, None], ids=str)
def test_nan_stays_in_its_group_and_rows_past_the_last_do_nothing(device, each_way, format):
    x, dy, w, groups = (
        bfloat16(50, 20),
        bfloat16(50, 9),
        bfloat16(3, 20, 9),
        mx.Groups.from_counts([7, 30, 3]),
    )
    x[8, 3], x[40:], dy[40:], w[2, 0, 0] = torch.nan, torch.nan, torch.inf, torch.nan
    check(device, quantized(x, format, -1, groups), quantized(w, format, -2), groups)
    check(device, quantized(x, format, -2, groups).mT, quantized(dy, format, -2, groups), groups)


@pytest.mark.parametrize("format", [mx.mxfp8_e5m2, mx.mxint8, mx.nvfp4], ids=str)
def test_tiny_values_times_huge_ones(device, each_way, format):
    size = 2.0**-100 if format.is_two_level else 2.0**-133
    a, b = quantized(varied(5, 40) * size, format), quantized(varied(40, 6) * 2.0**118, format, -2)
    check(device, a, b)
    check(device, b.mT, a.mT)


def test_a_decoded_value_saturates(device):
    largest = torch.full((1, 32), torch.finfo(torch.float32).max)
    check(device, quantized(largest, mx.Quantizer(mx.mxfp8, "round_up")), bfloat16(32, 3) * 2.0**-30)


def test_padding_codes_are_ignored(device):
    a = quantized(varied(4, 7), mx.Format(mx.Minifloat(2, 1, specials="nan")))
    a.data[:, -1] |= 0xF0
    check(device, a, bfloat16(7, 3))


def test_blocks_of_zeros_stay_on_the_tensor_cores(device, monkeypatch):
    x = varied(6, 64)
    x[:, :32] = 0
    if device.type == "cpu":  # compiled code holds both paths
        monkeypatch.delattr(decode, "exact")
    check(device, quantized(x, mx.mxfp8), quantized(x, mx.mxfp4).mT)


@pytest.mark.parametrize("form", ["grouped", "weight gradient"])
def test_bad_group_sizes_are_clamped(device, form):
    a, b, groups = modes.operands(modes.Mode("", mx.nvfp4, mx.mxfp8, 0), form, bfloat16, SIZES)
    a, b = (q.to(device) for q in (a, b))

    def product(ends):
        split = wrap_ends(torch.tensor(ends, device=device))
        operands = (q if q.groups is None else evolve(q, groups=split) for q in (a, b))
        return selection.load("cuda").grouped_matmul(*operands, split, torch.float32)

    assert_equal(product([int(groups.ends[0]), -3, 2**40]), product([*groups.ends[:2].tolist(), SIZES[0]]))


def test_the_gradients_of_a_quantized_product(device):
    x, w, dy = varied(40, 50), varied(2, 50, 20), varied(40, 20)
    groups = mx.Groups.from_counts([9, 28])

    def gradients(device):
        def product(x, w):
            return mx.grouped_matmul(
                mx.quantize(x, mx.nvfp4, groups=groups), mx.quantize(w, mx.mxfp4, -2), groups
            )

        return mx.vjp(product, x.to(device), w.to(device))[1](dy.to(device))

    with mx.backend("cuda"):
        found = gradients(device)
    with mx.backend("reference"):
        for ours, theirs in zip(found, gradients("cpu"), strict=True):
            torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=theirs.abs().max() * 2.0**-20)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, [21, 0, 40]) for name in ("mxfp8", "w4a8", "mxfp4", "nvfp4")),
        *((name, None) for name in ("nvfp4", "w4a8_block128", "mxfp4_unbiased")),
    ],
    ids=str,
)
def test_a_training_step(device, staged, name, counts):
    groups = counts and mx.Groups.from_counts(counts)
    tensors = bfloat16(64, 48), bfloat16(*[3] * bool(counts), 32, 48), bfloat16(64, 32)

    def step(x, w, dy):
        y = mx.project(
            x.requires_grad_(), w.requires_grad_().mT, groups, getattr(mx.recipes, name), mx.random.key(3)
        )
        return y.detach(), *torch.autograd.grad(y, (x, w), dy)

    with mx.backend("cuda"):
        found = step(*(tensor.detach().to(device) for tensor in tensors))
    with mx.backend("reference"):
        for ours, theirs in zip(found, step(*tensors), strict=True):
            torch.testing.assert_close(ours.cpu(), theirs, rtol=2.0**-7, atol=theirs.abs().max() * 2.0**-20)
