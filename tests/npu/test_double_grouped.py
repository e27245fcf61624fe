"""The double's grouped matmul with unquantized or integer operands."""

import subprocess
import sys

import pytest
import torch

from tests.npu.double_grouped_calls import (
    BF16,
    COUNTS,
    E4M3,
    ENDS,
    FP16,
    FP32,
    GROUP_OF_ROW,
    INT4,
    INT8,
    SPARSE,
    before_950,
    by_contraction,
    by_rows,
    grouped,
    in_9_0,
    in_9_2,
    ints,
    on_950,
    ones,
    packed,
    powers,
    refused,
    spread,
    stored,
)


class TestUnquantized:
    @pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
    def test_three_products(self, dtype):
        x, w, dy = ints(256, 40), ints(3, 40, 24), ints(256, 24)
        xd, wd, dyd = (stored(t, dtype) for t in (x, w, dy))
        assert torch.equal(grouped(xd, wd), by_rows(x, w).to(dtype))
        assert torch.equal(grouped(dyd, wd.mT), by_rows(dy, w.mT).to(dtype))
        assert torch.equal(grouped(xd.T, dyd, group_type=2), by_contraction(x, dy).to(dtype))

    @pytest.mark.parametrize("group_type", [0, 2])
    def test_no_float32_result_from_16_bits(self, group_type):
        x, w = ones(BF16)
        with refused("dtype of out"):
            grouped(*((x.T, x) if group_type else (x, w)), group_type=group_type, output_dtype=FP32)

    @pytest.mark.parametrize("transposed", [False, True])
    def test_nz(self, transposed):
        x, w = ints(256, 32), ints(3, 32, 48)
        assert torch.equal(
            grouped(stored(x, BF16), stored(w, BF16, transposed, True)), by_rows(x, w).to(BF16)
        )
        with refused("whole tiles"):
            grouped(*ones(BF16, n=24, transposed=transposed, nz=True))

    @pytest.mark.parametrize(("dtype", "bias"), [(BF16, BF16), (FP16, FP32)])
    def test_biases_that_only_a_950_takes(self, chip, dtype, bias):
        if chip == "950":
            assert (grouped(*ones(dtype), bias=torch.ones(3, 32, dtype=bias)) == 33).all()
        else:
            with refused("dtype of bias"):
                grouped(*ones(dtype), bias=torch.ones(3, 32, dtype=bias))

    def test_rows_past_the_last_group_are_poisoned(self):
        out = grouped(*ones(FP32), [50, 50, 200])
        assert (out[:200] == 32).all() and (out[200:].view(torch.uint8) == 0xFF).all()

    def test_no_tokens(self):
        x, w = stored(torch.ones(0, 32), FP32), ones(FP32)[1]
        assert grouped(x, w, [0, 0, 0]).shape == (0, 32)
        assert torch.equal(grouped(x.T, x, [0, 0, 0], group_type=2), torch.zeros(3, 32, 32))

    def test_counts(self):
        x, w = ints(256, 8), ints(3, 8, 4)
        assert torch.equal(grouped(x.npu(), w.npu(), COUNTS, group_list_type=1), by_rows(x, w))

    @on_950
    @in_9_2
    def test_a_sparse_list(self):
        x, w = ints(256, 8), ints(3, 8, 4)
        assert torch.equal(grouped(x.npu(), w.npu(), SPARSE, group_list_type=2), by_rows(x, w))

    @pytest.mark.parametrize("_", [pytest.param("A2", marks=before_950), pytest.param("9.0", marks=in_9_0)])
    def test_no_sparse_list(self, _):
        with refused("group_list_type"):
            grouped(*ones(FP32), SPARSE, group_list_type=2)

    def test_group_list_refusals(self):
        with refused("at most 1024"):
            grouped(torch.ones(4, 8).npu(), torch.ones(1025, 8, 4).npu(), [4] * 1025)
        with refused("dtype of group_list"):
            grouped(*ones(FP32), torch.tensor(ENDS, dtype=torch.int32))

    def test_the_stride_of_a_dimension_of_one_counts(self):
        column, row = torch.ones(256, 1).npu(), torch.ones(1, 256).npu()
        with refused("must not have the strides of a transposed view"):
            grouped(row.T, torch.ones(3, 1, 4).npu())
        with refused("must have the strides of a transposed view"):
            grouped(row, column, group_type=2)
        assert grouped(column.T, column, group_type=2).flatten().tolist() == COUNTS

    @before_950
    def test_the_innermost_dimension_counts_int4_elements(self):
        x, w = stored(torch.ones(1, 1), FP16), stored(torch.ones(1, 1, 65536), INT4)
        with refused("at most 65535"):
            grouped(x, w, [1], antiquant_scale=torch.ones(1, 65536).half())


class TestInt8:
    @pytest.mark.parametrize("nz", [False, True])
    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize(("out", "scale"), [(FP16, FP32), (BF16, BF16)])
    def test_per_token(self, out, scale, transposed, nz):
        x, w, sx, sw, bias = ints(256, 64), ints(3, 64, 32), powers(256), powers(3, 32), ints(3, 32)
        options = {"scale": sw.to(scale), "per_token_scale": sx, "bias": bias.int(), "output_dtype": out}
        found = grouped(stored(x), stored(w, INT8, transposed, nz), SPARSE, group_list_type=2, **options)
        expected = (by_rows(x, w) + bias[GROUP_OF_ROW]) * sw[GROUP_OF_ROW] * sx[:, None]
        assert torch.equal(found, expected.to(out))

    def test_static(self):
        x, w, sw = ints(256, 64), ints(3, 64, 24), powers(3, 24)
        xq, wq, values = stored(x), stored(w), by_rows(x, w) * sw[GROUP_OF_ROW]
        assert torch.equal(grouped(xq, wq, scale=packed(sw), output_dtype=torch.int32), by_rows(x, w).int())
        assert torch.equal(grouped(xq, wq, scale=sw, output_dtype=FP16), values.half())
        out = grouped(xq, wq, scale=packed(sw))  # the meta function refuses an explicit output_dtype of int8
        assert torch.equal(out, values.round().clamp(-128, 127).char())

    @pytest.mark.parametrize(
        ("options", "layout", "message"),
        [
            ({"scale": torch.ones(3, 32), "output_dtype": BF16}, {}, "dtype of scale"),
            ({"scale": packed(torch.ones(3, 32))}, {}, "dtype of scale"),
            ({"scale": torch.ones(3)}, {}, "shape of scale"),
            ({"scale": torch.ones(3, 32), "bias": torch.zeros(3, 32)}, {}, "dtype of bias"),
            ({"scale": torch.ones(3, 48)}, {"n": 48, "nz": True}, "whole tiles"),
        ],
    )
    def test_what_only_a_950_takes(self, chip, options, layout, message):
        options = {"output_dtype": FP16} | options
        if chip == "950":
            assert (grouped(*ones(INT8, **layout), **options) == 32).all()
        else:
            with refused(message):
                grouped(*ones(INT8, **layout), **options)

    @before_950
    def test_a_bfloat16_bias_needs_nz(self):
        both = torch.full((3, 32), 2, dtype=BF16)
        assert (grouped(*ones(INT8, nz=True), scale=both, bias=both, output_dtype=BF16) == 66).all()
        with refused("dtype of bias"):
            grouped(*ones(INT8), scale=both, bias=both, output_dtype=BF16)

    def test_scales_of_an_int32_result(self, chip):
        with refused("dtype of scale"):
            grouped(*ones(INT8), scale=torch.ones(3, 32), output_dtype=torch.int32)
        if chip == "950":
            with refused("scale is required"):
                grouped(*ones(INT8), output_dtype=torch.int32)
        else:
            assert (grouped(*ones(INT8), output_dtype=torch.int32) == 32).all()

    def test_refusals(self):
        x, w = ones(INT8, nz=True)
        with refused("group_type for INT8"):
            grouped(x.T, x, group_type=2, output_dtype=torch.int32)
        with refused("dtype of out"):
            grouped(x, w, scale=packed(torch.ones(3, 32)))
        with refused("dtype of out"):
            grouped(x, w, scale=torch.ones(3, 32), output_dtype=FP32)
        with refused("shape of scale"):
            grouped(*ones(INT8), scale=packed(torch.ones(3)))

    @on_950
    def test_a_lone_scale_per_tensor_is_cut(self):
        scale = torch.full([3], 1 + 2**-8 + 2**-12)
        assert (grouped(*ones(INT8, k=1), scale=scale, output_dtype=BF16) == 1).all()


class TestInt8ByInt4:
    @staticmethod
    def product(x, w, scale, bias, **options):
        options = {"scale": packed(scale), "bias": bias, "per_token_scale": torch.ones(256), **options}
        options = {"groups": COUNTS, "group_list_type": 1, "output_dtype": BF16} | options
        return grouped(stored(x), stored(w, INT4, options.pop("transposed", False)), **options)

    @before_950
    def test_the_bias_makes_up_for_the_digits(self):
        x, w, sw = ints(256, 512) * 17, ints(3, 512, 24, top=1), powers(3, 2, 24) * 8
        weight = w * spread(sw, 256, 1, w)
        assert torch.equal(self.product(x, w, sw, 8 * weight.sum(1)), by_rows(x, weight).to(BF16))
        assert self.product(x, w, sw * 2**14, torch.zeros(3, 24)).isinf().any()  # sums pass through float16
        with refused("group_list_type"):
            self.product(x, w, sw, torch.zeros(3, 24), groups=ENDS, group_list_type=0)
        with refused("must not have the strides of a transposed view"):
            self.product(x, w, sw, torch.zeros(3, 24), transposed=True)

    @on_950
    @in_9_0
    def test_not_in_9_0(self):
        with refused(r"not in CANN 9\.0"):
            self.product(ints(256, 256), ints(3, 256, 8), powers(3, 1, 8), torch.zeros(3, 8))

    @classmethod
    def first_calls(cls, start_with_fp8):
        if start_with_fp8:
            grouped(*ones(E4M3), scale=torch.ones(3), output_dtype=FP32)
        x, w = ints(256, 256, top=1), ints(3, 256, 8)
        assert torch.equal(cls.product(x, w, torch.ones(3, 1, 8), ints(3, 8)), by_rows(x, w).to(BF16))

    @on_950
    @in_9_2
    @pytest.mark.parametrize("start_with_fp8", [False, True])
    def test_a_950_ignores_the_bias_and_needs_v5(self, start_with_fp8):
        code = (
            "from tests.cann import loader; loader.load('950'); "
            f"from tests.npu.test_double_grouped import TestInt8ByInt4 as t; t.first_calls({start_with_fp8})"
        )
        run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert "needs aclnnGroupedMatmulV5" in run.stderr if start_with_fp8 else not run.returncode, (
            run.stderr
        )


class TestWeightOnly:
    @pytest.mark.parametrize("dtype", [BF16, FP16])
    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize("codes", [INT8, INT4])
    def test_per_channel(self, codes, transposed, dtype):
        x, w, scale, offset, bias = ints(256, 40), ints(3, 40, 24), powers(3, 24), ints(3, 24), ints(3, 24)
        options = {"antiquant_scale": scale.to(dtype), "antiquant_offset": offset.to(dtype)}
        options["bias"] = bias if dtype == BF16 else bias.half()
        out = grouped(stored(x, dtype), stored(w, codes, transposed), **options)
        expected = by_rows(x, (w + offset[:, None]) * scale[:, None]) + bias[GROUP_OF_ROW]
        assert torch.equal(out, expected.to(dtype))

    @pytest.mark.parametrize("with_offset", [False, True])
    @pytest.mark.parametrize(
        ("size", "transposed"),
        [
            pytest.param(32, False, marks=[on_950, in_9_2]),
            pytest.param(48, False, marks=before_950),
            pytest.param(32, True, marks=before_950),
        ],
    )
    def test_per_group(self, size, transposed, with_offset):
        x, w, scale = ints(256, 96), ints(3, 96, 24), powers(3, 96 // size, 24)
        offset = ints(*scale.shape) * with_offset
        options = {"antiquant_offset": offset.to(BF16)} if with_offset else {}
        out = grouped(stored(x, BF16), stored(w, INT4, transposed), antiquant_scale=scale.to(BF16), **options)
        weight = (w + spread(offset, size, 1, w)) * spread(scale, size, 1, w)
        assert torch.equal(out, by_rows(x, weight).to(BF16))

    @pytest.mark.parametrize("dtype", [BF16, FP16])
    def test_where_the_weight_is_rounded(self, chip, dtype):
        w, (scale, offset) = ints(1, 16, 64, top=127), torch.rand(2, 1, 64).to(dtype)
        options = {"antiquant_scale": scale.clone(), "antiquant_offset": offset.clone()}
        out = grouped(stored(torch.eye(16), dtype), stored(w), [16], **options)
        once, twice = ((w[0] + offset) * scale).to(dtype), (w[0].to(dtype) + offset) * scale
        assert not torch.equal(once, twice)
        assert torch.equal(out, once if chip != "950" and dtype == BF16 else twice)

    @before_950
    def test_few_rows_become_two_int8_digits(self):
        x, w = torch.zeros(65, 128), torch.zeros(1, 128, 1024)
        x[:, 0], x[:, 1], w[0, 1] = 127, 2**-10, 1
        options = {"antiquant_scale": torch.ones(1, 1024).half(), "antiquant_offset": w[:, 0].half()}
        assert (grouped(stored(x, FP16), stored(w), [65], **options) == 2**-10).all()
        assert (grouped(stored(x[:64], FP16), stored(w), [64], **options) == 0).all()

    def test_an_a2_needs_an_offset_for_int8(self, chip):
        scale = torch.ones(3, 32, dtype=BF16)
        if chip == "950":
            assert (grouped(*ones((BF16, INT8)), antiquant_scale=scale, bias=scale) == 33).all()
        else:
            with refused("antiquant_offset is required"):
                grouped(*ones((BF16, INT8)), antiquant_scale=scale)

    @pytest.mark.parametrize(
        ("codes", "layout", "shape", "options", "message"),
        [
            (INT8, {}, (3, 1, 32), {}, "rank of antiquant_scale"),
            (INT8, {"nz": True}, (3, 32), {}, "ND format"),
            (INT4, {}, (3, 32), {"output_dtype": FP32}, "dtype of out"),
            (INT4, {}, (3, 32), {"antiquant_scale": torch.ones(3, 32)}, "dtype of antiquant_scale"),
            (INT4, {}, (3, 32), {"groups": SPARSE, "group_list_type": 2}, "group_list_type"),
            (INT4, {}, (3, 5, 32), {}, "must divide"),
            pytest.param(INT4, {"transposed": True}, (3, 32, 32), {}, "even groups", marks=before_950),
            pytest.param(INT4, {}, (3, 1, 32), {}, r"not in CANN 9\.0", marks=[on_950, in_9_0]),
            pytest.param(INT4, {}, (3, 2, 32), {}, "group size", marks=[on_950, in_9_2]),
            pytest.param(INT4, {"transposed": True}, (3, 1, 32), {}, "be transposed", marks=[on_950, in_9_2]),
        ],
    )
    def test_refusals(self, codes, layout, shape, options, message):
        with refused(message):
            grouped(
                *ones((BF16, codes), **layout), **{"antiquant_scale": torch.ones(shape).to(BF16)} | options
            )
