"""Quantizing, decoding and rotating give the reference's bytes."""

import itertools

import pytest
import torch

import mxarray as mx
from mxarray.core.groups import wrap_ends
from mxarray.formats.request import Request
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.cuda import decode, launch, quantize
from tests.helpers import DTYPES, PRESETS, assert_equal, assert_same_bytes, every_bfloat16, varied

KEY = mx.random.key(-12345)
ROUNDINGS = ("nearest", "away", "floor", "stochastic")
DECLARED = [
    mx.e1m2,
    mx.int4,
    mx.Minifloat(2, 2),
    mx.Minifloat(2, 0),
    mx.Minifloat(7, 0),
    mx.Minifloat(3, 4, specials="ieee"),
    mx.Minifloat(4, 3, 11, "fnuz"),
    mx.Minifloat(3, 2, -20, "nan"),
]
FORMATS = [*PRESETS, *map(mx.Format, DECLARED)]


@pytest.fixture(autouse=True)
def _dirty_results(monkeypatch):
    """A byte that no kernel writes must show."""
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(77))


def check(device, x, requests, counts=None, decode=()):
    groups = None if counts is None else mx.Groups.from_counts(counts)
    with mx.backend("reference"):
        wanted = mx.quantize_many(x, requests, groups=groups)
        values = [mx.dequantize(q, dtype) for q in wanted for dtype in decode]
    with mx.backend("cuda"):
        found = mx.quantize_many(x.to(device), requests, groups=groups)
        decoded = [mx.dequantize(q, dtype) for q in found for dtype in decode]
    for ours, theirs in zip(found, wanted, strict=True):
        assert_same_bytes(ours.to("cpu"), theirs)
    for ours, theirs in zip(decoded, values, strict=True):
        assert_equal(ours.cpu(), theirs)


def both_axes(quantizer, *rest):
    return [(quantizer, axis, KEY, *rest) for axis in (-1, -2)]


def extreme(rows=32, columns=128):
    """Blocks along the rows in every binade of float32, with maxima around each rule's step."""
    exponents = torch.linspace(-149, 127, rows * columns // 32).round().double()[:, None]
    x = (torch.rand(len(exponents), 32).double() * 2 - 1) * 2.0 ** -torch.randint(0, 20, (1, 32))
    tops = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 2 - 2**-23])
    x[:, 0] = tops[torch.randint(len(tops), (len(x),))] + torch.randint(-1, 1, (len(x),)) * 2.0**-23
    return (x * 2.0**exponents).float().view(rows, columns)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_rounding_of_the_values_around_every_code(device, format):
    element = format.grid
    sizes = torch.tensor([element.value(code) for code in range(1 << element.bits)]).nan_to_num(0, 0, 0)
    sizes = sizes.abs().unique()
    points = torch.cat([sizes, (sizes[1:] + sizes[:-1]) / 2, torch.tensor([2.0**-149])])
    points = torch.cat([points, points.nextafter(points * 2), points.nextafter(points * 0)])
    points = torch.cat([points, -points, torch.zeros(-2 * len(points) % 31)]).view(-1, 31)
    x = torch.cat([torch.full((len(points), 1), element.max), points], 1)
    check(device, x, [(mx.Quantizer(format, rounding=rounding), -1, KEY) for rounding in ROUNDINGS])


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_scale_rule_in_every_binade(device, format):
    rules = [mx.Quantizer(format, rule) for rule in format.scale_rules if rule != "mse"]
    check(device, extreme(), [(q, -1) for q in (*rules, mx.Quantizer(format, rounding="floor"))])


@pytest.mark.parametrize("format", [*FORMATS, mx.nvfp4], ids=str)
def test_every_code_decodes_under_extreme_scales(device, format):
    data = torch.randint(256, (32, 16 * format.element.storage_bits), dtype=torch.uint8)
    data.view(-1)[:256] = torch.arange(256)
    scales = torch.randint(256, (32, 128 // format.run), dtype=torch.uint8)
    scales[:4], scales[4:8, 0] = 126, torch.tensor([0, 1, 254, 255])
    outer = 0.3 if format.is_two_level else None
    q = mx.QuantizedTensor.from_parts(data, scales, format, global_scale=outer)
    for dtype in DTYPES:
        with mx.backend("cuda"):
            found = mx.dequantize(q.to(device), dtype)
        with mx.backend("reference"):
            assert_equal(found.cpu(), mx.dequantize(q, dtype))


def test_every_bfloat16(device, monkeypatch):
    if device.type == "cpu":
        # The interpreter's time goes by the tile.
        monkeypatch.setattr(quantize, "TALL_TILE", launch.Tile(32, 2048, 16))
        monkeypatch.setattr(decode, "TILE", launch.Tile(32, 2048, 16))
    check(device, every_bfloat16().view(30, -1), both_axes(mx.mxfp8), decode=[torch.bfloat16])


@pytest.mark.parametrize(
    ("format", "dtype"), list(zip([*PRESETS, mx.nvfp4, mx.nvfp4_2d], itertools.cycle(DTYPES))), ids=str
)
def test_ragged_groups_with_damage(device, format, dtype):
    x = varied(75, 133, dtype=dtype)
    x[5:37, :32], x[2, 40], x[41, 130], x[70:] = 0, torch.nan, -torch.inf, torch.nan
    check(device, x, both_axes(mx.Quantizer(format, rounding="stochastic")), [5, 0, 35, 3, 27], [dtype])


@pytest.mark.parametrize("format", [mx.mxfp6_e3m2, mx.nvfp4, mx.nvfp4_2d], ids=str)
def test_batches_vectors_strides_and_nothing(device, format):
    quantizer = mx.Quantizer(format, rounding="stochastic")
    check(device, varied(2, 1, 20, 9), both_axes(quantizer), [3, 16], [torch.float32])
    check(device, varied(2, 35, 20).mT, both_axes(quantizer), decode=[torch.float32])
    check(device, varied(70), [(quantizer, -1, KEY)], decode=[torch.float32])
    check(device, varied(1, 1).expand(3, 5), both_axes(quantizer))
    check(device, varied(0, 8), both_axes(quantizer), [0, 0], [torch.float32])


def test_six_bit_rows_of_whole_words(device):
    check(device, varied(35, 144), both_axes(mx.mxfp6_e2m3), [33])


def test_a_leading_axis_and_a_lazy_negation(device):
    check(device, varied(35, 2, 6), [(mx.mxfp4, 0)], decode=[torch.float32])
    check(device, torch.randn(4, 40, dtype=torch.complex64).conj().imag, [(mx.mxfp4, -1)])


@pytest.mark.parametrize("block", [1, 2, 128, 256, (32, 32), (4, 64)], ids=str)
def test_other_blocks(device, block):
    check(device, varied(40, 30), both_axes(mx.Format(mx.e2m1, block)), [33, 4], [torch.float32])


@pytest.mark.parametrize("size", [2.0**-140, 2.0**-120, 0, 1, 2.0**120])
def test_global_scales_of_any_size(device, size):
    x = varied(32, 128) * size
    x[:8] *= 2.0 ** -torch.arange(8.0, 24, 2)[:, None]
    wide = mx.Quantizer(mx.nvfp4.replace(element=mx.int4), rounding="floor", target_max=9, scale_max=256)
    check(device, x, [(mx.nvfp4, -1), (wide, -2)], decode=[torch.float32])


def test_options_and_scale_functions(device):
    def half(blocks):
        return blocks.abs().amax(-1) / 8 + 0.125

    requests = [
        (mx.Quantizer(mx.mxfp4, rounding="stochastic", prescale=0.7), -1, KEY),
        (mx.Quantizer(mx.mxfp8, "round_up", target_max=300), -2),
        *both_axes(mx.Quantizer(mx.mxfp4, half)),
        (mx.Quantizer(mx.nvfp4, half), -1),
    ]
    check(device, varied(40, 50), requests, [20, 15], [torch.float32])


@pytest.mark.parametrize(
    ("format", "size", "dtype"),
    [(mx.nvfp4, 16, torch.bfloat16), (mx.mxfp4, 64, torch.float16), (mx.mxfp8, 256, torch.float32)],
    ids=str,
)
def test_fused_rotation(device, format, size, dtype):
    x = varied(size + 13, size + 7, dtype=dtype)
    x[:, :4], x[3:7] = 0, -0.0
    requests = both_axes(mx.Quantizer(format, rounding="stochastic"), mx.Hadamard(size, "keyed"), KEY)
    check(device, x[:, :20], requests[1:], [size + 3, 7])
    check(device, x[:20], requests, [11, 7])


@pytest.mark.parametrize("axis", [-1, -2])
def test_rotation_alone(device, axis):
    rotation, x = mx.Hadamard(32, [1, -1, -1, 1] * 8), varied(50, 45, dtype=torch.bfloat16)
    groups = mx.Groups.from_counts([39, 0, 7])
    for turn in (rotation, rotation.inverse):
        with mx.backend("cuda"):
            found = turn(x.to(device), axis, groups)
        with mx.backend("reference"):
            assert_equal(found.cpu().view(torch.int16), turn(x, axis, groups).view(torch.int16))


def test_more_groups_and_slots_than_one_program_takes(device):
    counts = torch.randint(4, (70,)) * 20
    ends, rows = counts.cumsum(0), int(counts.sum()) + 5
    slots = rows // 32 + 71
    table = launch.slot_table(wrap_ends(ends.to(device)), rows, 32, slots).tolist()
    edges = [0, *ends.tolist(), rows]
    for slot, entry in enumerate(table):
        group = max(g for g in range(71) if edges[g] // 32 + g <= slot)
        assert entry == [group, edges[group], edges[group + 1]]


@pytest.mark.parametrize("ends", [[30, 10, 35], [-7, 2**40 + 3, 5], [-(2**62), -1, -1]], ids=str)
def test_bad_group_sizes_are_clamped(device, ends):
    x, ends, cuda = varied(40, 20), torch.tensor(ends), selection.load("cuda")
    jobs = [Request(mx.Quantizer(mx.nvfp4), axis) for axis in (-1, -2)]
    clamped = mx.Groups.from_ends(ends.clamp(0, 40).cummax(0).values)
    with mx.backend("reference"):
        wanted = mx.quantize_many(x, both_axes(mx.nvfp4), groups=clamped)
        for ours, theirs in zip(
            cuda.quantize(x.to(device), wrap_ends(ends.to(device)), jobs), wanted, strict=True
        ):
            assert_same_bytes(ours.to("cpu"), theirs)
            assert_equal(cuda.dequantize(ours, torch.float32).cpu(), mx.dequantize(theirs))
