"""The double's quantizers with float scales, through raw torch_npu calls."""

import en_dtypes
import pytest
import torch
import torch_npu

from tests import cann

E4M3, E5M2, HIF8 = torch.float8_e4m3fn, torch.float8_e5m2, torch_npu.hifloat8
ENDS = [100, 100, 256]
GROUP_OF_ROW = torch.tensor([0] * 100 + [2] * 156)
INF = float("inf")

dynamic = torch_npu.npu_dynamic_quant
block = torch_npu.npu_dynamic_block_quant

on_950, before_950 = pytest.mark.chip("950"), pytest.mark.chip("A2", "A3")
old, new = pytest.mark.cann((9, 0)), pytest.mark.cann((9, 2))


def npu(values, dtype=torch.half):
    return torch.as_tensor(values).to(dtype).npu()


def ones(*shape, dtype=torch.half):
    return npu(torch.ones(shape), dtype)


def ints(*shape):
    """Values that every element type holds exactly."""
    return torch.randint(-7, 8, shape).float()


def powers(*shape):
    return 2.0 ** torch.randint(-3, 0, shape)


def raw(tensor):
    return tensor.cpu().view(torch.uint8)


def encoded(values, dtype):
    if dtype == HIF8:
        return torch.from_numpy(values.numpy().astype(en_dtypes.hifloat8).view("u1"))
    return raw(values.to(dtype))


def case(*values, marks=()):
    return pytest.param(*values, marks=marks)


def grouped(x, ends, dst_type=E4M3, **options):
    return torch_npu.npu_grouped_dynamic_block_quant(x, npu(ends, torch.int32), dst_type=dst_type, **options)


def divide(x, scales, zero_points=None, axis=-1):
    return torch_npu.npu_quantize(x, scales, zero_points, torch.qint8, axis)


def multiply(x, scales, zero_points=None, axis=-1):
    return torch_npu.npu_quantize(x, scales, zero_points, torch.qint8, axis, False)


class TestDynamic:
    def test_printed_by_a_device(self):
        x = [[0.7261, 0.3726, 0.9126], [0.9023, 0.9990, 0.1279], [0.8628, 0.6240, 0.9028]]
        y, scale = dynamic(npu(x))
        assert y.tolist() == [[101, 52, 127], [115, 127, 16], [121, 88, 127]]
        assert scale.tolist() == pytest.approx([0.0072, 0.0079, 0.0071], abs=5e-5)

        x = [[0.6680, 0.9492, 0.0845], [0.1924, 0.5278, 0.1484], [0.6631, 0.9497, 0.0957]]
        y, _ = dynamic(npu(x), smooth_scales=npu([0.8042, 0.0884, 0.8901]))
        assert y.tolist() == [[127, 20, 18], [127, 38, 108], [127, 20, 20]]

    def test_each_chip_has_its_own_scale(self, chip):
        largest, top = torch.arange(2048) / 1024, torch.tensor(127.0)
        y, scale = dynamic(npu(largest[:, None]))
        assert torch.equal(scale.cpu(), largest * (1 / top) if chip == "950" else 1 / (top / largest))
        assert y.cpu().flatten().tolist() == [0] + [127] * 2047

    @pytest.mark.parametrize("mode", ["pertoken", case("pertensor", marks=[on_950, new])])
    def test_int4_with_smoothing_by_group(self, mode):
        x, smooth = ints(256, 16), powers(3, 16)
        x[:, 0] = 7
        options = {"smooth_scales": npu(smooth), "group_index": npu(ENDS, torch.int32), "quant_mode": mode}
        y, _ = dynamic(npu(x / smooth[GROUP_OF_ROW]), dst_type=torch.quint4x2, **options)
        nibbles = raw(x.char()) & 15
        assert torch.equal(raw(y), nibbles[:, ::2] | nibbles[:, 1::2] << 4)

    def test_more_groups_than_rows(self):
        y, _ = dynamic(ones(1, 2), smooth_scales=npu([[1, 1], [1, -1]]), group_index=npu([0, 1], torch.int32))
        assert y.tolist() == [[127, -127]]

    def test_no_elements(self):
        assert dynamic(ones(0, 8))[1].shape == (0,)
        assert dynamic(ones(2, 0))[1].cpu().isnan().all()

    @on_950
    @pytest.mark.parametrize(("mode", "axes"), [("pertoken", 1), ("perchannel", 0), ("pertensor", (0, 1))])
    @pytest.mark.parametrize(
        ("dtype", "top"),
        [(torch.int8, 127), (E4M3, 448), (E5M2, 57344), (HIF8, 32768), case(HIF8, 15, marks=new)],
    )
    def test_modes(self, mode, axes, dtype, top):
        x = ints(4, 6).sign() * 2
        x[0], x[:, 0] = 2, 2
        y, scale = dynamic(npu(x), dst_type=dtype, quant_mode=mode, dst_type_max=15 if top == 15 else 0)
        torch.testing.assert_close(scale.cpu(), x.amax(axes).reshape(-1) / top)
        assert torch.equal(raw(y), encoded(x / 2 * top, dtype))

    @pytest.mark.parametrize(
        ("options", "ends", "message"),
        [
            ({}, [2] * 1025, "at most 1024"),
            ({}, [1], "to end at 2 rows"),
            case({"dst_type": E4M3}, [2], "needs an Ascend 950", marks=before_950),
            case({"quant_mode": "pertensor"}, [2], "needs an Ascend 950", marks=before_950),
            case({"quant_mode": "perchannel"}, [2], "takes no group_index", marks=on_950),
            case({"quant_mode": "pertensor"}, [2], "needs CANN 9.1", marks=[on_950, old]),
            case({"dst_type": HIF8, "dst_type_max": 15}, [2], "check CANN version", marks=[on_950, old]),
        ],
    )
    def test_refusals(self, options, ends, message):
        with pytest.raises(RuntimeError, match=message):
            dynamic(
                ones(2, 8), smooth_scales=ones(len(ends), 8), group_index=npu(ends, torch.int32), **options
            )

    def test_float32_is_refused(self):
        with pytest.raises(RuntimeError, match="dtype of x"):
            dynamic(ones(2, 8, dtype=torch.float32))


class TestBlocks:
    @pytest.mark.parametrize(
        ("source", "dtype", "top", "rows", "batch"),
        [
            case(torch.bfloat16, torch.int8, 127, 1, (2,), marks=before_950),
            case(torch.bfloat16, E4M3, 448, 128, (), marks=on_950),
            case(torch.float32, torch.int8, 127, 64, (2,), marks=[on_950, new]),
            case(torch.half, HIF8, 224, 1, (), marks=[on_950, new]),
        ],
    )
    def test_blocks(self, source, dtype, top, rows, batch):
        codes, scales = ints(*batch, 130, 200), powers(*batch, -(-130 // rows), 2)
        codes[..., ::128] = top
        x = codes * scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)[..., :130, :200]
        options = {"round_mode": "round", "dst_type_max": top} if dtype == HIF8 else {}
        y, scale = block(npu(x, source), dst_type=dtype, row_block_size=rows, **options)
        assert torch.equal(scale.cpu(), scales) and torch.equal(raw(y), encoded(codes, dtype))

    def test_only_a_new_950_divides_for_the_scale(self, chip):
        largest = torch.arange(2048)[:, None] / 1024
        dtype, top = (E4M3, torch.tensor(448.0)) if chip == "950" else (torch.int8, torch.tensor(127.0))
        divides = chip == "950" and cann.release() > (9, 0)
        scale = block(npu(largest), dst_type=dtype)[1].cpu()
        assert torch.equal(scale, largest / top if divides else largest * (1 / top))

    def test_min_scale_caps_the_scale(self, chip):
        dtype, lowest = (E4M3, -448) if chip == "950" else (torch.int8, -128)
        y, scale = block(npu([[-896, 1], [0, 0]]), min_scale=4, dst_type=dtype)
        assert (y.cpu().float().tolist(), scale.tolist()) == ([[lowest, 4], [0, 0]], [[0.25], [0]])

    @on_950
    @pytest.mark.parametrize("quantize", [block, lambda x, **options: grouped(x, [1], **options)])
    def test_an_infinity(self, quantize):
        y, scale = quantize(npu([[INF, 448, 1]]), dst_type=E4M3, min_scale=0.5)
        expected = ([448, 448, 1], [1]) if cann.release() == (9, 0) else ([0, 0, 0], [INF])
        assert (y.cpu().float()[0].tolist(), scale.tolist()[0]) == expected

    @on_950
    @old
    def test_torch_npu_drops_dst_type_max_for_cann_9_0(self):
        options = {"dst_type": HIF8, "round_mode": "round", "dst_type_max": 15}
        assert block(ones(1, 2), **options)[1].tolist()[0] == [2**-15]
        assert grouped(ones(1, 2), [1], **options)[1].tolist()[0] == [2**-15]

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: block(ones(2, 8), col_block_size=32), "col_block_size"),
            case(lambda: block(ones(2, 8), col_block_size=1), "col_block_size", marks=before_950),
            case(lambda: block(ones(2, 8), row_block_size=128), "row_block_size", marks=before_950),
            case(lambda: block(ones(2, 8, dtype=torch.float32)), "dtype of x", marks=before_950),
            case(lambda: block(ones(2, 8)), "INT8 on a 950 needs CANN 9.2", marks=[on_950, old]),
            case(lambda: block(ones(2, 2, 8), dst_type=E4M3), "needs CANN 9.1", marks=[on_950, old]),
            case(lambda: block(ones(2, 8), dst_type=E4M3, row_block_size=64), "9.2", marks=[on_950, old]),
            case(lambda: block(npu([[1]], torch.float32), dst_type=E4M3), "CANN 9.2", marks=[on_950, old]),
            case(
                lambda: block(ones(2, 8), dst_type=E4M3, dst_type_max=15), "dst_type_max", marks=[on_950, new]
            ),
            case(lambda: grouped(ones(2, 8), [2]), "needs an Ascend 950", marks=before_950),
        ],
    )
    def test_refusals(self, call, message):
        with pytest.raises(RuntimeError, match=message):
            call()


@on_950
class TestGroupedBlocks:
    @pytest.mark.parametrize("batch", [(), (2,)])
    @pytest.mark.parametrize(
        ("dtype", "top"), [(E4M3, 448), (E5M2, 57344), (HIF8, 32768), case(HIF8, 96, marks=new)]
    )
    def test_blocks_restart_with_each_group(self, dtype, top, batch):
        codes, scales, rows = ints(*batch, 256, 200), powers(*batch, 5, 2), [0] * 100 + [2] * 128 + [3] * 28
        codes[..., ::128] = top
        x = codes * scales[..., rows, :].repeat_interleave(128, -1)[..., :200]
        options = {"round_mode": "round", "dst_type_max": top} if dtype == HIF8 else {}
        y, scale = grouped(npu(x, torch.bfloat16), ENDS, dtype, row_block_size=128, **options)
        assert torch.equal(raw(y), encoded(codes, dtype))
        assert torch.equal(scale.cpu()[..., rows, :], scales[..., rows, :])
        assert (raw(scale)[..., [1, 4], :] == 0xFF).all()

    def test_single_rows_leave_a_gap_after_each_group(self):
        y, scale = grouped(npu([[448], [896], [224], [1]]), [1, 1, 3])
        assert scale.cpu().nan_to_num(-1).flatten().tolist() == [1, -1, -1, 2, 0.5, -1, -1]
        assert raw(y).flatten().tolist() == [0x7E, 0x7E, 0x7E, 0xFF]

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: grouped(ones(2, 8, dtype=torch.float32), [2]), "dtype of x"),
            (lambda: grouped(ones(0, 8), [0]), "must not be empty"),
            (lambda: grouped(ones(2, 8), [2], torch.int8), "dst_type"),
            (lambda: grouped(ones(2, 8), [2], row_block_size=64), "row_block_size"),
            (lambda: grouped(ones(2, 8), [2], col_block_size=1), "col_block_size"),
            (lambda: grouped(ones(2, 8), [2], group_list_type=1), "group_list_type"),
            (lambda: grouped(ones(2, 8), [2], min_scale=-1), "min_scale"),
            (lambda: grouped(ones(2, 8), [2], HIF8), "round_mode"),
            (lambda: grouped(ones(2, 8), [2], HIF8, round_mode="hybrid"), "no hybrid"),
            (lambda: grouped(ones(2, 8), [3]), "nor pass the number of rows"),
            (
                lambda: torch_npu.npu_grouped_dynamic_block_quant(ones(2, 8), npu([2], torch.int64)),
                "dtype of group_list",
            ),
            case(
                lambda: grouped(ones(2, 8), [2], HIF8, round_mode="round", dst_type_max=4e4),
                "dst_type_max",
                marks=new,
            ),
        ],
    )
    def test_refusals(self, call, message):
        with pytest.raises(RuntimeError, match=message):
            call()


class TestStatic:
    def test_printed_by_a_device(self):
        x = npu([0.26, 0.6782, 0.5024, 0.9492, 1.5332, -0.2123, -0.8354, -0.5366])
        assert multiply(x, npu([3.0])).tolist() == [1, 2, 2, 3, 5, -1, -3, -2]

    @pytest.mark.parametrize(
        ("dtype", "codes"),
        [
            (torch.int8, "01 01 ff 0f 10 7f 7f 00 00"),
            case(E4M3, "38 38 b8 57 58 77 7e 00 80", marks=on_950),
            case(HIF8, "08 09 89 2f 40 60 6e 01 00", marks=on_950),
        ],
    )
    def test_known_answers(self, dtype, codes):
        x = torch.tensor([[1, 1.0625, -1.0625, 15, 15.5, 240, 40960, 2**-23, -0.0]])
        scales = powers(9)
        y = torch_npu.npu_quantize((x * scales).npu(), scales.npu(), None, dtype, 1)
        assert bytes(raw(y)[0].tolist()).hex(" ") == codes

    @pytest.mark.parametrize("offset_type", [torch.int32, case(torch.float32, marks=on_950)])
    def test_any_input_is_divided_by_float16_scales(self, offset_type):
        y = divide(ones(2, 1, dtype=torch.bfloat16), npu([0.5, 0.25]), npu([1, -1], offset_type), axis=0)
        assert y.tolist() == [[3], [3]]

    @pytest.mark.parametrize(
        ("shape", "axis", "expected"),
        [((2, 1), -2, [[2, 2], [3, 3]]), ((2,), -2, [[2, 2], [3, 3]]), ((2,), 0, [[2, 3], [2, 3]])],
    )
    def test_the_axis_of_a_product(self, shape, axis, expected):
        scales = npu(torch.tensor([2, 3]).view(shape))
        assert multiply(ones(2, 2, dtype=torch.float32), scales, axis=axis).tolist() == expected

    @pytest.mark.parametrize("quantize", [divide, multiply])
    def test_no_elements(self, quantize):
        assert quantize(ones(0, 2), ones(2)).shape == (0, 2)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: divide(ones(2), ones(2, dtype=torch.bfloat16)), "dtype of scales"),
            (lambda: divide(ones(2), ones(2), ones(2)), "dtype of zero_points"),
            (lambda: divide(ones(2), ones(3)), "scales must have shape"),
            case(
                lambda: divide(ones(2), ones(2), npu([1, 1], torch.float32)), "zero_points", marks=before_950
            ),
            (lambda: multiply(ones(2), ones(2, dtype=torch.float32)), "dtype of scales"),
            (lambda: multiply(ones(2), ones(1), axis=-2), "axis"),
            (lambda: multiply(ones(2, 2, 2), ones(2), axis=-3), "axis"),
            (lambda: multiply(ones(2, 2), ones(2, 1)), "scales must have shape"),
        ],
    )
    def test_refusals(self, call, message):
        with pytest.raises(RuntimeError, match=message):
            call()
