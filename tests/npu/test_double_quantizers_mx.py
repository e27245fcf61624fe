"""The double's MX quantizers and dequantizer, through raw torch_npu calls."""

import pytest
import torch
import torch_npu

from tests import cann

E4M3, E5M2 = torch_npu.float8_e4m3fn, torch_npu.float8_e5m2
E2M1, E1M2 = torch_npu.float4_e2m1fn_x2, torch_npu.float4_e1m2fn_x2
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
INF, NAN = float("inf"), float("nan")

single = torch_npu.npu_dynamic_mx_quant
dual_axis = torch_npu.npu_dynamic_mx_quant_with_dual_axis
dual_level = torch_npu.npu_dynamic_dual_level_mx_quant
dequantize = torch_npu.npu_anti_mx_quant

on_950 = pytest.mark.chip("950")
old, new = pytest.mark.cann((9, 0)), pytest.mark.cann((9, 2))


def npu(values, dtype=torch.bfloat16):
    return torch.as_tensor(values).to(dtype).npu()


def ones(*shape, dtype=torch.bfloat16):
    return npu(torch.ones(shape), dtype)


def raw(tensor):
    return tensor.cpu().view(torch.uint8)


def grouped(x, ends, dst_type=E4M3, **options):
    return torch_npu.npu_grouped_dynamic_mx_quant(x, npu(ends, torch.int32), dst_type=dst_type, **options)


def unpacked(data):
    return E2M1_VALUES[torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]


def spread(codes, length):
    return (2.0 ** (codes.flatten(-2).double() - 127)).repeat_interleave(32, -1)[..., :length]


def test_the_release_can_be_read():
    major, minor = cann.release()
    for package in "CANN", "RUNTIME", "ops_nn":
        assert torch_npu.npu.utils.get_cann_version(package) == f"{major}.{minor}.0"
    assert torch_npu.npu.utils.get_cann_version("DRIVER") == ""


@pytest.mark.chip("A2", "A3")
@pytest.mark.parametrize(
    "call",
    [
        single,
        dual_axis,
        dual_level,
        pytest.param(lambda x: grouped(x, [2]), marks=new),
        pytest.param(
            lambda x: dequantize(
                ones(2, 32, dtype=torch.uint8), ones(2, 1, 2, dtype=torch.uint8), src_type=E2M1
            ),
            marks=new,
        ),
    ],
)
def test_mx_needs_a_950(call):
    with pytest.raises(RuntimeError, match="needs an Ascend 950"):
        call(ones(2, 64))


@on_950
class TestOneAndTwoAxes:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, pytest.param(torch.float32, marks=new)])
    @pytest.mark.parametrize(
        ("options", "code", "data"),
        [
            ({"dst_type": E4M3}, 127, "7e 7e 38 b8 58 5a 00 80"),
            ({"dst_type": E4M3, "scale_alg": 1}, 128, "78 76 30 b0 50 52 00 80"),
            ({"dst_type": E2M1}, 127, "67 04 28 6a"),
            ({"dst_type": E2M1, "round_mode": "round"}, 127, "77 15 29 6b"),
            ({"dst_type": E2M1, "round_mode": "floor"}, 127, "67 04 19 5b"),
        ],
    )
    def test_known_answers(self, options, code, data, dtype):
        values = {
            E4M3: [500, 448, 1, -1.0625, 17, 19, 2**-10, -0.0],
            E2M1: [7, 5, 2.5, 0.25, -0.25, 0.75, -1.25, 3.5],
        }[options["dst_type"]]
        y, scale = single(npu([values + [0] * 24], dtype), **options)
        assert scale.tolist() == [[[code, 0]]]
        assert bytes(raw(y)[0].tolist()).rstrip(b"\0").hex(" ") == data

    def test_vendor_examples(self):
        x, data = npu([[0, 8, 64, 512]]), [0, 72, 96, 120]
        y, scale = single(x, dst_type=E4M3)
        assert (raw(y).tolist(), scale.tolist()) == ([data], [[[128, 0]]])

        y1, scale1, y2, scale2 = dual_axis(x, dst_type=E4M3)
        assert (raw(y1).tolist(), scale1.tolist()) == ([data], [[[128, 0]]])
        assert raw(y2).tolist() == [[0, 120, 120, 120]]
        assert scale2.cpu().flatten().tolist() == [0, 0, 122, 0, 125, 0, 128, 0]

    def test_zeros(self):
        assert not any(raw(t).any() for t in dual_axis(npu(torch.zeros(64, 64)), dst_type=E5M2))

    @pytest.mark.parametrize(
        ("options", "largest", "code"),
        [
            ({"dst_type": E1M2}, 1.75, 127),
            pytest.param({"scale_alg": 2}, 6.0, 127, marks=new),
            pytest.param({"scale_alg": 2}, 6.5, 128, marks=new),
            pytest.param({"scale_alg": 2, "dst_type_max": 7.0}, 6.5, 127, marks=new),
            pytest.param({"scale_alg": 2, "dst_type_max": 8.0}, 8.5, 128, marks=new),
            pytest.param({"dst_type": E4M3, "scale_alg": 1, "max_low_bound": 896.0}, 1.0, 128, marks=new),
            # torch_npu drops the bound, without a warning, when CANN has nowhere to put it
            pytest.param({"dst_type": E4M3, "scale_alg": 1, "max_low_bound": 896.0}, 1.0, 119, marks=old),
        ],
    )
    def test_scale_rules(self, options, largest, code):
        assert single(npu([[largest, 0]]), **options)[1].tolist() == [[[code, 0]]]

    def test_tiny_and_nan_blocks(self):
        x, unflushed = npu([[2.0**-120, -(2.0**-120)], [-1, INF]]), [[0x70, 0xF0], [0, 0]]
        y, scale = single(x, dst_type=E4M3)
        assert scale.tolist() == [[[0, 0]], [[255, 0]]]
        assert raw(y).tolist() == (unflushed if cann.release() == (9, 0) else [[0, 0x80], [0, 0]])
        assert raw(single(x, dst_type=E4M3, scale_alg=1)[0]).tolist() == unflushed
        assert raw(dual_axis(x, dst_type=E4M3)[0]).tolist() == unflushed

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: single(ones(2, 32), scale_alg=1), "scale_alg for"),
            (lambda: single(ones(2, 32), dst_type=E4M3, round_mode="floor"), "round_mode for"),
            (lambda: dual_axis(ones(2, 32, dtype=torch.float32)), "dtype of x"),
            pytest.param(lambda: single(ones(2, 32, dtype=torch.float32)), "needs CANN 9.1", marks=old),
            pytest.param(lambda: single(ones(2, 32), scale_alg=2), "needs CANN 9.1", marks=old),
            pytest.param(lambda: dual_axis(ones(2, 32), dst_type=E4M3, scale_alg=1), "CANN 9.1", marks=old),
            pytest.param(lambda: single(ones(2, 16, dtype=torch.float32)), "at least 32", marks=new),
            pytest.param(lambda: single(ones(2, 32), scale_alg=2, block_size=64), "block_size 32", marks=new),
            pytest.param(lambda: single(ones(2, 32), scale_alg=2, dst_type_max=5.0), "6.0 to 12", marks=new),
            pytest.param(lambda: single(ones(2, 32), dst_type_max=6.0), "only with scale_alg 2", marks=new),
            pytest.param(lambda: single(ones(2, 32), max_low_bound=1.0), "max_low_bound", marks=new),
        ],
    )
    def test_refusals(self, call, message):
        with pytest.raises(RuntimeError, match=message):
            call()


@on_950
@old
@pytest.mark.parametrize("options", [{}, {"scale_alg": None, "dst_type_max": None}])
def test_this_torch_npu_cannot_reach_the_grouped_quantizer_of_cann_9_0(options, calls):
    with pytest.raises(RuntimeError, match="scale_alg"):
        grouped(ones(4, 2), [4], **options)
    assert not calls.kernels


@on_950
@new
class TestGroups:
    def test_vendor_example(self):
        y, scale = grouped(npu([[0], [8], [64], [512]] * 2), [4, 8])
        assert (raw(y).flatten().tolist(), scale.tolist()) == ([0, 72, 96, 120] * 2, [[[128, 0]]] * 2)

    def test_gap_rows_are_poisoned(self):
        _, scale = grouped(ones(256, 1), [100, 100, 256])
        full, gap = [119, 119], [255, 255]
        assert scale.cpu()[:, 0].tolist() == [full, full, gap, full, full, [119, 0], gap]

    def test_rows_past_the_last_group_are_poisoned(self):
        y, scale = grouped(ones(66, 2), [64], E2M1)
        assert raw(y).flatten().tolist() == [0x66] * 64 + [0xFF] * 2
        assert scale.cpu()[:, 0].tolist() == [[125, 125], [255, 255]]

    def test_no_rows(self):
        y, scale = grouped(ones(0, 2), [0, 0])
        assert y.shape == (0, 2) and scale.tolist() == [[[255, 255]] * 2] * 2

    def test_e1m2_with_a_limit_is_compared_as_bfloat16(self):
        x = npu([[1.875 + 2**-10, 1.875 + 2**-7]], torch.half)
        assert grouped(x, [1], E1M2, scale_alg=2, dst_type_max=1.875)[1].tolist() == [[[127, 0], [128, 0]]]

    @pytest.mark.parametrize("ends", [[3, 2, 4], [-1, 4], [5]])
    def test_ends_rise_within_the_rows(self, ends):
        with pytest.raises(RuntimeError, match="must not decrease"):
            grouped(ones(4, 2), ends)

    def test_ends_are_int32(self):
        with pytest.raises(RuntimeError, match="dtype of group_index"):
            torch_npu.npu_grouped_dynamic_mx_quant(ones(4, 2), npu([4], torch.int64))


@on_950
class TestDualLevel:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
    def test_both_levels(self, dtype):
        values = E2M1_VALUES[torch.randint(16, (2, 3, 600))]
        values[..., ::32] = 6
        codes = torch.randint(124, 128, (2, 3, 10, 2))
        codes[..., ::8, 0], codes[..., -1, -1] = 127, 0
        outer = torch.tensor([0.625, 3.0])
        x = values * spread(codes, 600) * outer.repeat_interleave(512)[:600]
        y, scale_0, scale_1 = dual_level(npu(x, dtype))
        assert torch.equal(scale_0.cpu(), (outer * 6 * torch.tensor(1 / 6)).expand(2, 3, 2))
        assert torch.equal(scale_1.cpu().long(), codes) and torch.equal(unpacked(y.cpu()), values)

    def test_quotients_are_rounded_twice(self):
        y, _, _ = dual_level(npu([[1.2265625, 0.51171875]]))  # the second is 2.503 times the scale
        assert unpacked(y.cpu()).tolist() == [[6, 2]]

    def test_special_blocks(self):
        x = torch.zeros(3, 64)
        x[1, 0], x[1, 32], x[2, 0] = INF, 6, 2.0**-125
        y, scale_0, scale_1 = dual_level(npu(x))
        assert scale_0.tolist() == [[0], [1], [0]]
        assert scale_1.tolist() == [[[0, 0]], [[255, 127]], [[255, 0]]]
        assert y.cpu().nonzero().tolist() == [[1, 16]]

    def test_cann_9_0_ignores_smoothing(self):
        _, scale_0, _ = dual_level(npu([[6, 3]]), smooth_scale=npu([1, 4]))
        assert scale_0.tolist() == [[1 if cann.release() == (9, 0) else 2]]

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: dual_level(ones(2, 4, dtype=torch.float32)), "dtype of x"),
            (lambda: dual_level(ones(2, 4), round_mode="ceil"), "round_mode"),
            (lambda: dual_level(ones(2, 4), smooth_scale=ones(1, 4)), "smooth_scale must have shape"),
            (lambda: dual_level(ones(2, 4), smooth_scale=ones(8)[::2]), "contiguous"),
            (lambda: dual_level(ones(2, 4), smooth_scale=ones(4, dtype=torch.half)), "dtype of smooth_scale"),
        ],
    )
    def test_refusals(self, call, message):
        with pytest.raises(RuntimeError, match=message):
            call()


@on_950
@old
def test_cann_9_0_has_no_dequantizer():
    with pytest.raises(RuntimeError, match="aclnnAntiMxQuant"):
        dequantize(*single(ones(2, 32), dst_type=E4M3))


@on_950
@new
class TestDequantizer:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
    @pytest.mark.parametrize("element", [E4M3, E5M2, E2M1, E1M2])
    def test_undoes_the_quantizer(self, element, dtype):
        x = torch.randint(-1, 2, (2, 3, 70)) * spread(torch.randint(120, 135, (2, 3, 2, 2)), 70)
        y = dequantize(*single(npu(x), dst_type=element), src_type=element, dst_type=dtype)
        assert y.dtype == dtype and torch.equal(y.cpu().double(), x)

    @pytest.mark.parametrize(
        ("element", "dtype", "expected"),
        [
            (E4M3, torch.float32, [NAN, INF, 2.0**-128, -0.0]),
            (E4M3, torch.bfloat16, [0, torch.finfo(torch.bfloat16).max, 2.0**-128, 0.0]),
            (E4M3, torch.half, [0, 65504, 0, 0.0]),
            (E2M1, torch.float32, [NAN, INF, 2.0**-128, -0.0]),
            (E2M1, torch.bfloat16, [NAN, INF, 2.0**-128, -0.0]),
            (E2M1, torch.half, [0, 65504, 0, -0.0]),
        ],
    )
    def test_nan_overflow_subnormal_and_negative_zero(self, element, dtype, expected):
        x = npu([[1], [4], [0.5], [-0.0]], torch.float8_e4m3fn)
        if element == E2M1:
            x = npu([[2], [6], [1], [8]], torch.uint8)
        scale = npu([[[code, 0]] for code in (255, 254, 0, 127)], torch.uint8)
        y = dequantize(x, scale, src_type=element, dst_type=dtype).cpu()[:, 0].tolist()
        assert [repr(value) for value in y] == [repr(float(value)) for value in expected]

    def test_fp8_may_be_strided_or_empty(self):
        x, scale = torch.randn(32, 3).to(torch.float8_e4m3fn), npu([[[128, 255]]] * 3, torch.uint8)
        assert torch.equal(dequantize(x.npu().T, scale).cpu(), x.T.bfloat16() * 2)
        assert dequantize(x.npu().T[:0], scale[:0]).shape == (0, 32)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda x, s: dequantize(x, s, src_type=E2M1, axis=0), "the last one"),
            (lambda x, s: dequantize(x, s[:, :1], src_type=E2M1), "mxscale must have shape"),
            (lambda x, s: dequantize(x, s.view(4, 4), src_type=E2M1), "rank of mxscale"),
            (lambda x, s: dequantize(x, s, src_type=E2M1, dst_type=torch.int8), "dst_type"),
            (lambda x, s: dequantize(x[:, :32], s[:, :1], src_type=E2M1), "contiguous"),
        ],
    )
    def test_refusals(self, call, message):
        with pytest.raises(RuntimeError, match=message):
            call(*single(ones(4, 128)))
