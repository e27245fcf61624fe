"""The double's dense products with ND weights, and its packed scales, through raw torch_npu calls."""

import pytest
import torch
import torch_npu

from tests import cann
from tests.cann import meta
from tests.npu.double_operands import (
    E2M1,
    E4M3,
    E5M2,
    HIF8,
    INT4,
    before_950,
    ints,
    matmul,
    mx,
    mx_matmul,
    on_9_2,
    on_950,
    packed,
    powers,
    refused,
    refused_on_9_0,
    small,
    spread,
    stored,
    weight_only,
)

BF16 = torch.bfloat16
TENTH_IN_19_BITS = 0.0999755859375


def int4_needs_9_1(dtype=INT4):
    return refused_on_9_0(when=dtype == INT4 and cann.chip() == "950")


class TestPackedScales:
    def test_known_answers(self):
        words = packed(torch.tensor([1, 0.1, -2.5]))
        assert words.tolist() == [0x40003F800000, 0x40003DCCC000, 0x4000C0200000]
        scale, offset = torch.tensor([[1.0459, 0.1742, -0.4009], [1, -2, -1]])
        words = torch_npu.npu_trans_quant_param(scale.npu(), offset.npu())
        assert words.tolist() == [70507248869376, 140463653937152, 140603250524160]

    def test_rounding_goes_to_even_and_flushes_subnormals(self):
        scale = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 2.0**-127]).npu()
        words = torch_npu.npu_trans_quant_param(scale, round_mode=1)
        assert words.tolist() == [0x40003F800000, 0x40003F804000, 0x400000000000]

    def test_strides_are_refused(self):
        with refused("scale must be contiguous"):
            torch_npu.npu_trans_quant_param(torch.ones(1).npu().expand(8))


class TestIntegers:
    @pytest.mark.parametrize("dtype", [torch.int8, INT4])
    def test_static(self, dtype):
        x, w, sw, bias = ints(6, 64), ints(64, 24), powers(24), ints(24)
        with int4_needs_9_1(dtype):
            out = matmul(stored(x, dtype), stored(w, dtype), sw, bias=bias.int(), output_dtype=torch.half)
            assert torch.equal(out, ((x @ w + bias) * sw).half())

    def test_requantize(self):
        x, w = stored(torch.tensor([[100]])), stored(torch.tensor([[1, 8, -8]]))
        out = matmul(x, w, torch.tensor([0.125, 1, 1]), offset=torch.tensor([1.5, -200, 0]))
        assert out.tolist() == [[12 + 2, 255 - 200, -128]]

    def test_float_scale_and_raw(self):
        x, w, sw, bias = ints(2, 6, 64), ints(64, 24), powers(24), ints(24)
        out = matmul(stored(x), stored(w), sw, bias=bias, output_dtype=BF16)
        assert torch.equal(out, (x @ w * sw + bias).bfloat16())
        out = matmul(stored(x, transposed=True), stored(w), sw, bias=bias.int(), output_dtype=torch.int32)
        assert torch.equal(out, (x @ w + bias).int())

    def test_a_950_cuts_a_lone_float_scale(self, chip):
        one, scale = stored(torch.ones(1, 1)), torch.tensor([1 + 2**-8 + 2**-12])
        assert matmul(one, one, scale, output_dtype=BF16) == (1 if chip == "950" else 1 + 2**-7)

    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize("dtype", [torch.int8, INT4])
    def test_per_token(self, dtype, transposed):
        x, w, sx, sw, bias = ints(6, 64), ints(64, 24), powers(6), powers(24), ints(24)
        operands = stored(x, dtype), stored(w, dtype, transposed), sw
        with int4_needs_9_1(dtype):
            out = matmul(*operands, pertoken_scale=sx, bias=bias, output_dtype=BF16)
            assert torch.equal(out, (x @ w * sw * sx[:, None] + bias).bfloat16())

    def test_other_views_are_copied(self):
        x, w, sx, sw = ints(6, 128), ints(64, 48), powers(1), powers(48)
        operands = stored(x)[:, ::2], stored(w)[:, 24:], sw.npu()[::2]
        out = matmul(*operands, pertoken_scale=sx.npu().expand(6), output_dtype=BF16)
        assert torch.equal(out, (x[:, ::2] @ w[:, 24:] * sw[::2] * sx).bfloat16())

    def test_int8_has_no_per_tensor_activation_scale(self):
        x = stored(ints(8, 8))
        with refused("pertoken_scale must have shape"):
            matmul(x, x, powers(8), pertoken_scale=powers(1), output_dtype=torch.half)

    def test_only_a_950_takes_no_rows(self, chip):
        operands = stored(ints(0, 8)), stored(ints(8, 4)), powers(4)
        if chip == "950":
            assert matmul(*operands, output_dtype=BF16).shape == (0, 4)
        else:
            with refused("must not be empty"):
                matmul(*operands, output_dtype=BF16)

    @before_950
    def test_long_rows(self):
        x, w, one = small(1, 65536), small(65536, 2), torch.ones(1)
        options = {"pertoken_scale": one, "output_dtype": BF16}
        with refused_on_9_0("below 65536"):
            assert torch.equal(matmul(stored(x), stored(w), one, **options), (x @ w).bfloat16())
        with refused("below 65536"):
            matmul(stored(x), stored(w), one, output_dtype=BF16)
        with refused("below 65536"):
            matmul(stored(x, INT4), stored(w, INT4, True), one, **options)

    def test_int4_per_group(self):
        x, w, sx, sw, zero = ints(6, 1024), ints(1024, 256), powers(6, 1), powers(4, 256), ints(4, 256)
        operands = stored(x, INT4), stored(w, INT4, True)
        options = {"offset": zero.half(), "pertoken_scale": sx, "group_sizes": [0, 0, 256]}
        options["output_dtype"] = torch.half
        with pytest.raises(RuntimeError):  # why the double spares this mode the meta function
            meta.run(torch.ops.npu.npu_quant_matmul.default, (*operands, sw.T), options)
        with int4_needs_9_1():
            weight = (w - spread(zero, 256, 1, w)) * spread(sw, 256, 1, w)
            assert torch.equal(matmul(*operands, sw.npu().T, **options), (x @ weight * sx).half())
            with refused("scale must be stored as"):
                matmul(*operands, stored(sw, torch.float32, True), **options)
            with refused("transpose"):  # by torch_npu
                matmul(*operands, sw, **options)

    @before_950
    def test_int4_per_group_with_groups_that_do_not_divide_n(self):
        operands = stored(ints(2, 3072), INT4), stored(ints(3072, 256), INT4, True), powers(12, 256).npu().T
        options = {"offset": ints(12, 256).half(), "pertoken_scale": powers(2, 1), "output_dtype": BF16}
        matmul(*operands, group_sizes=[1, 1, 256], **options)
        with refused_on_9_0():
            matmul(*operands, group_sizes=[0, 0, 256], **options)

    @before_950
    def test_a8w4(self):
        x, w, sx, sw = ints(6, 512) * 18, ints(512, 24), powers(6, 1), powers(2, 24)
        weight, zeros = w * spread(sw, 256, 1, w), torch.zeros(24)
        operands = stored(x), stored(w, INT4), packed(sw)
        options = {"pertoken_scale": sx, "group_sizes": [0, 0, 256], "output_dtype": torch.half}
        assert torch.equal(matmul(*operands, offset=8 * weight.sum(0), **options), (x @ weight * sx).half())
        assert torch.equal(matmul(*operands, offset=zeros, **options), ((x - 8) @ weight * sx).half())
        for sizes in None, [1, 1, 256]:
            with refused("group_sizes must be"):
                matmul(*operands, offset=zeros, **options | {"group_sizes": sizes})


@on_950
@pytest.mark.parametrize("dtype", [E4M3, E5M2, HIF8])
class TestFloat8:
    def test_static_and_double_scale(self, dtype):
        one, tenth = stored(torch.ones(2, 1), dtype), torch.tensor([0.1])

        def first(**options):
            return matmul(one, one[:1], tenth, output_dtype=torch.float32, **options)[0, 0]

        assert first(bias=torch.ones(1)) == 2 * TENTH_IN_19_BITS
        assert first(pertoken_scale=torch.ones(1)) == TENTH_IN_19_BITS
        assert first(pertoken_scale=torch.ones(1), bias=torch.zeros(1)) == tenth
        assert first(pertoken_scale=torch.ones(2)) == tenth

    @pytest.mark.parametrize("rows", [1, 6])
    def test_per_channel(self, dtype, rows):
        x, w, sx, sw, bias = ints(6, 64), ints(64, 24), powers(rows), powers(24), ints(24)
        operands = stored(x, dtype), stored(w, dtype, True), sw
        options, expected = {"pertoken_scale": sx, "output_dtype": torch.float32}, x @ w * sw * sx[:, None]
        assert torch.equal(matmul(*operands, **options), expected)
        with refused_on_9_0(when=rows == 1):
            assert torch.equal(matmul(*operands, bias=bias, **options), expected + bias)

    @pytest.mark.parametrize("rows", [1, 128])
    def test_tiles_and_blocks(self, dtype, rows):
        x, w, sx, sw = ints(130, 300), ints(140, 300), powers(-(-130 // rows), 3), powers(2, 3)
        operands = stored(x, dtype), stored(w, dtype).T, sw.npu().T
        options = {"pertoken_scale": sx, "output_dtype": torch.float32}
        out = matmul(*operands, group_sizes=[rows, 128, 128], **options)
        assert torch.equal(out, (x * spread(sx, rows, 128, x)) @ (w * spread(sw, 128, 128, w)).T)
        with refused("zeros are inferred"):
            matmul(*operands, group_sizes=[0, 0, 0], **options)


@on_950
class TestMx:
    @pytest.mark.parametrize("batch", [(), (2,)])
    @pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1])
    @pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
    def test_layouts_and_batches(self, layout, dtype, batch):
        left = mx(small(*batch, 6, 176), dtype, -1, layout[0] == "T")
        right = mx(small(*batch, 176, 24), dtype, -2, layout[1] == "T")
        bias = ints(*batch, 1, 24) if batch else ints(24)
        with refused_on_9_0(when=batch or (dtype == E2M1 and layout != "NT")):
            assert torch.equal(mx_matmul(left, right, bias=bias), left[2] @ right[2] + bias)

    @pytest.mark.parametrize(("m", "k", "n"), [(1, 128, 8), (8, 64, 8), (8, 128, 1), (1, 64, 1)])
    def test_dimensions_of_one(self, m, k, n):
        left, right = mx(small(m, k), E4M3, -1), mx(small(k, n), E4M3, -2, True)
        assert torch.equal(mx_matmul(left, right), left[2] @ right[2])

    @pytest.mark.parametrize("dtype", [E4M3, E2M1])
    def test_an_odd_number_of_blocks(self, dtype):
        left, right = mx(small(6, 96), dtype, -1), mx(small(96, 24), dtype, -2, True)
        with refused_on_9_0(when=dtype == E2M1):
            assert torch.equal(mx_matmul(left, right), left[2] @ right[2])

    @pytest.mark.parametrize("k", [128, 72])
    def test_w4a8(self, k):
        left, right, bias = mx(small(6, k), E4M3, -1), mx(small(k, 20), E2M1, -2, True), ints(1, 20)
        with refused_on_9_0("multiple of 64", when=k % 64):
            out = mx_matmul(left, right, bias=bias.bfloat16(), output_dtype=BF16)
            assert torch.equal(out, (left[2] @ right[2] + bias).bfloat16())

    def test_w4a8_infers_no_group_size(self):
        left, right = mx(small(6, 128), E4M3, -1), mx(small(128, 24), E2M1, -2, True)
        with refused("group_sizes|dim"):
            mx_matmul(left, right, group_sizes=None, output_dtype=BF16)

    def test_an_fp4_slice_is_refused(self):
        data, scale, _ = mx(small(8, 128), E2M1, -1)
        with refused("start of its storage"):
            mx_matmul((data[4:], scale[4:], None), mx(small(128, 8), E2M1, -2, True))


@before_950
def test_mx_needs_a_950():
    with refused("needs an Ascend 950"):
        mx_matmul(mx(small(6, 128), E2M1, -1), mx(small(128, 8), E2M1, -2, True))


class TestWeightOnly:
    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize("dtype", [torch.int8, INT4])
    @pytest.mark.parametrize("half", [torch.half, BF16])
    @pytest.mark.parametrize(("shape", "group"), [((1,), 0), ((24,), 0), ((1, 24), 0), ((3, 24), 32)])
    def test_modes(self, shape, group, half, dtype, transposed):
        x, w, scale, offset, bias = ints(6, 80), ints(80, 24), powers(*shape), ints(*shape), ints(24)
        given = (stored(t, half, transposed and t.ndim == 2) for t in (scale, offset))
        options = {"antiquant_group_size": group, "bias": bias.half() if half == torch.half else bias}
        out = weight_only(x.to(half), stored(w, dtype, transposed), *given, **options)
        if group:
            scale, offset = spread(scale, group, 1, w), spread(offset, group, 1, w)
        assert torch.equal(out, (x @ ((w + offset) * scale) + bias).to(half))

    @pytest.mark.parametrize("half", [torch.half, BF16])
    def test_where_the_weight_is_rounded(self, chip, half):
        w, scale, offset = ints(40, 24) * 18, torch.rand(24).to(half), torch.rand(24).to(half)
        out = weight_only(torch.eye(40, dtype=half), stored(w), scale, offset)
        working = torch.float32 if half == BF16 and chip != "950" else half
        assert torch.equal(out, ((w.to(working) + offset) * scale).to(half))

    @before_950
    @pytest.mark.parametrize(("rows", "expected"), [(64, 0), (65, 2**-20)])
    def test_few_rows_are_split_into_integers(self, rows, expected):
        x = torch.zeros(rows, 32, dtype=BF16)
        x[:, 0], x[:, 1] = 1, 2**-20
        out = weight_only(x, stored(torch.eye(32)), torch.ones(32, dtype=BF16))
        assert out[0, :2].tolist() == [1, expected]

    def test_what_only_one_chip_takes(self, chip):
        x, w, scale, bias = ints(6, 40), ints(40, 24), powers(24).bfloat16(), ints(24).bfloat16()
        takes = {
            "950": lambda: weight_only(x.bfloat16(), stored(w), scale, bias=bias * 0),
            "older": lambda: weight_only(stored(x, BF16, True), stored(w), scale),
        }
        assert torch.equal(takes.pop(chip if chip == "950" else "older")(), (x @ w * scale).bfloat16())
        with refused("not to be a transposed view" if chip == "950" else "dtype of bias"):
            takes.popitem()[1]()

    def test_refusals(self):
        x, w = ints(6, 64).half(), ints(64, 24)
        with refused("dtype of antiquant_scale"):
            weight_only(x, stored(w), powers(24))
        with refused("like the weight"):
            weight_only(x, stored(w, transposed=True), powers(2, 24).half(), antiquant_group_size=32)
        with refused("antiquant_group_size"):
            weight_only(x, stored(w), powers(1, 24).half(), antiquant_group_size=64)
        with refused("x must be contiguous"):
            weight_only(ints(6, 128).half().npu()[:, :64], stored(w), powers(24).half())
        with refused("rank of x"):
            weight_only(x[None], stored(w), powers(24).half())

    @on_950
    @on_9_2
    def test_a_row_of_scales_needs_the_strides_of_the_weight(self):
        with refused("if and only if"):
            weight_only(ints(6, 64).half(), stored(ints(64, 24), transposed=True), powers(1, 24).half())

    @before_950
    def test_long_dimensions(self):
        with refused("below 65536"):
            weight_only(ints(1, 2).half(), stored(ints(2, 65536), transposed=True), powers(1).half())
