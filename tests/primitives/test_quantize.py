import math

import pytest
import torch

import mxarray as mx
from tests.helpers import (
    PRESETS,
    assert_equal,
    assert_same_bytes,
    block,
    decoded,
    dirty_allocator,
    every_bfloat16,
    spans,
    varied,
)


@pytest.mark.parametrize(
    ("format", "rule", "values", "scale", "expected"),
    [
        (mx.mxfp8, "floor", [957], 128, [896]),
        (mx.mxfp8, "round_up", [957], 129, [960]),
        (mx.mxfp8, "round_up", [448], 127, [448]),
        (mx.mxfp8, "round_up", [448.00004], 128, [448]),
        (mx.mxfp8, "even", [495.99997], 127, [448]),
        (mx.mxfp8, "even", [496], 128, [512]),
        (mx.mxfp8_e5m2, "floor", [127.99999], 118, [112]),
        (mx.mxfp4, "floor", [2.7], 126, [3]),
        (mx.mxfp4, "floor", [5.5], 127, [6]),
        (mx.mxfp4, "floor", [1.2], 125, [1]),
        (mx.mxfp8, "floor", [2**-120, 2**-121], 0, [2**-120, 2**-121]),
        (mx.mxfp8, "round_up", [2**-120, 2**-121], 0, [2**-120, 2**-121]),
        (mx.mxfp8, "floor", [2**-130, -(2**-136)], 0, [2**-130, -(2**-136)]),
        (mx.mxfp8, "floor", [500, -511], 127, [448, -448]),
        (mx.mxint8, "floor", [-1.999, 1.999], 127, [-127 / 64, 127 / 64]),
        (mx.mxint8, "round_up", [1.999], 128, [2]),
        (mx.mxint8, "round_up", [3.4e38], 254, [127 * 2.0**121]),
    ],
    ids=str,
)
def test_known_blocks(backend, format, rule, values, scale, expected):
    q = mx.quantize(block(values), format, scale_rule=rule)
    assert q.scales.tolist() == [scale]
    assert_equal(decoded(q).float(), block(expected))


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp4], ids=str)
def test_round_up_takes_the_smallest_scale_that_does_not_clip(backend, format):
    x = torch.nn.functional.pad(every_bfloat16()[:, None], (0, 7))
    scales = mx.quantize(x, format, scale_rule="round_up").scales[:, 0]
    reach, size = format.element.max * 2 ** (scales.double() - 127), x[:, 0].double().abs()
    assert (size <= reach).all()
    assert ((size > reach / 2) | (scales == 0)).all()


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp4, mx.mxint8], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_value_poisons_its_block_alone(backend, format, axis, bad):
    x, expected = torch.ones(3, 70), torch.ones(3, 70)
    x[1, 40], expected[1, 32:64] = bad, math.nan
    q = mx.quantize(x.movedim(-1, axis), format, axis)
    assert (q.scales == 255).movedim(axis, -1).nonzero().tolist() == [[1, 1]]
    assert_equal(mx.dequantize(q).movedim(axis, -1), expected)


@pytest.mark.parametrize("format", PRESETS, ids=str)
def test_zeros_give_zero_bytes(backend, format):
    q = mx.quantize(torch.zeros(3, 45), format)
    assert not q.data.any()
    assert not q.scales.any()
    assert_equal(mx.dequantize(q), torch.zeros(3, 45))


def test_a_short_last_block_is_scaled_from_its_own_elements(backend):
    x = torch.full((2, 64), 2.0**20)
    x[:, 32] = 1
    assert mx.quantize(x[:, :33], mx.mxfp8).scales.tolist() == [[139, 119]] * 2


@pytest.mark.parametrize("counts", [[5, 27], [0, 33, 0, 0, 64, 1], [32, 32], [0, 0], [100], [1] * 9])
def test_blocks_restart_at_each_group_and_gaps_are_zero(backend, counts):
    x = varied(100, 7)
    x[sum(counts) :] = math.nan
    data = torch.zeros(100, 4, dtype=torch.uint8)
    scales = torch.zeros(100 // 32 + len(counts), 7, dtype=torch.uint8)
    for group, span in enumerate(spans(counts)):
        alone, first = mx.quantize(x[span], mx.mxfp4, -2), span.start // 32 + group
        data[span], scales[first : first + len(alone.scales)] = alone.data, alone.scales
    dirty_allocator(data.numel(), scales.numel())
    q = mx.quantize(x, mx.mxfp4, -2, groups=mx.Groups.from_counts(counts))
    assert_equal(q.data, data)
    assert_equal(q.scales, scales)


@pytest.mark.parametrize("axis", [-1, -2, -3])
def test_rows_past_the_last_group_are_ignored(backend, axis):
    x, groups = varied(2, 40, 35), mx.Groups.from_counts([3, 4])
    x[:, 7:] = 0
    expected = mx.quantize(x, mx.mxfp8, axis, groups=groups)
    x[:, 7:] = math.nan
    assert_same_bytes(mx.quantize(x, mx.mxfp8, axis, groups=groups), expected)


@pytest.mark.parametrize("shape", [(0,), (0, 32), (32, 0), (0, 0), (0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
def test_zero_size_inputs(backend, shape):
    x = torch.ones(shape)
    for axis in range(x.ndim):
        for groups in (None, mx.Groups.from_counts([0, 0]))[: x.ndim]:
            q = mx.quantize(x, mx.mxfp6_e2m3, axis, groups=groups)
            assert not q.scales.any()
            assert_equal(mx.dequantize(q), x)


def test_the_source_is_neither_changed_nor_kept(backend):
    x = varied(4, 32)
    original, q = x.clone(), mx.quantize(x, mx.mxfp8)
    assert_equal(x, original)
    x.zero_()
    assert_same_bytes(q, mx.quantize(original, mx.mxfp8))


def test_a_lazily_negated_view_is_read_by_value(backend):
    x = torch.randn(4, 32, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_same_bytes(mx.quantize(x, mx.mxfp8), mx.quantize(x.resolve_neg(), mx.mxfp8))


def test_quantize_many_equals_separate_calls(backend):
    x, groups = varied(2, 70, 45), mx.Groups.from_counts([33, 0, 30])
    fp4, fp8 = mx.Quantizer(mx.mxfp4), mx.Quantizer(mx.mxfp8, "round_up")
    requests = [(fp8, -1), (fp4, 0), (fp8, -2), (fp4, -1)]
    for q, (quantizer, axis) in zip(mx.quantize_many(x, requests, groups=groups), requests, strict=True):
        assert_same_bytes(q, quantizer(x, axis=axis, groups=groups))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(4, 32, dtype=torch.int32)}, TypeError, r"int32 tensor .* \.float\(\)"),
        ({"x": torch.ones(4, 32, dtype=torch.float64)}, TypeError, "float32, bfloat16 or float16"),
        ({"x": torch.ones(4, 32).numpy()}, TypeError, "must be a torch.Tensor"),
        ({"x": torch.ones(4, 32).to_sparse()}, TypeError, "dense tensor"),
        ({"x": torch.tensor(1.0)}, ValueError, "at least one dimension"),
        ({"format": mx.e4m3}, TypeError, r"mx.per_block\(element, 64\)"),
        ({"axis": -3}, ValueError, "axis must be from -2 to 1"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
        ({"scale_rule": "ceil"}, ValueError, "'floor', 'round_up', 'even'"),
        ({"rounding": "up"}, ValueError, "'nearest', 'away', 'floor'"),
        ({"groups": [2, 2]}, TypeError, "must be an mx.Groups"),
        ({"groups": mx.Groups.from_counts([2, 3])}, ValueError, "fit in the 4 rows .* sum to 5"),
        ({"groups": mx.Groups.from_counts([4]).to("meta")}, ValueError, "on the CPU or on the operands'"),
        ({"x": torch.ones(32), "groups": mx.Groups.from_counts([32])}, ValueError, "rows of a matrix"),
        ({"x": torch.ones(4, 32, device="meta"), "groups": mx.Groups.from_counts([5])}, ValueError, "4 rows"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        mx.quantize(**{"x": torch.ones(4, 32), "format": mx.mxfp8, **changes})
