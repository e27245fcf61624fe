"""The double's NZ cast, and its dense products with NZ weights, through raw torch_npu calls."""

import functools

import pytest
import torch
import torch_npu

from tests.npu.double_operands import (
    E2M1,
    E4M3,
    E5M2,
    HIF8,
    ND,
    NZ,
    before_950,
    codes,
    ints,
    matmul,
    mx,
    mx_matmul,
    on_9_0,
    on_9_2,
    on_950,
    on_device,
    powers,
    refused,
    refused_on_9_0,
    small,
    spread,
    stored,
    weight_only,
)

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def internal_formats(chip):
    """The switch that an A2 or A3 needs for NZ."""
    if chip != "950":
        torch.npu.config.allow_internal_format = True
    yield
    if chip != "950":
        torch.npu.config.allow_internal_format = False


def tiled(tensor, **tags):
    return torch_npu.npu_format_cast(tensor, NZ, **tags)


tiled_w4a8 = functools.partial(tiled, customize_dtype=E4M3, input_dtype=E2M1)


class TestFormatCast:
    def test_bytes_are_rearranged(self, calls):
        x = torch.randint(-128, 128, (20, 40), dtype=torch.int8)
        weight = tiled(x.npu())
        dst = calls.kernels[0].args["dst"]
        strips = torch.nn.functional.pad(x, (0, 24, 0, 12)).view(32, 2, 32).transpose(0, 1)
        assert dst.storage == (2, 2, 16, 32)
        assert dst._bytes().view("i1").tolist() == strips.flatten().tolist()
        assert torch_npu.get_npu_format(weight) == NZ

    @pytest.mark.parametrize("shape", [(2, 20, 40), (20, 1)])
    @pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, BF16])
    def test_round_trip(self, chip, dtype, shape):
        x = ints(*shape).abs().to(dtype)
        with refused_on_9_0(when=chip == "950" and dtype == torch.uint8):
            weight = tiled(x.npu())
            assert torch.equal(torch_npu.npu_format_cast(weight, ND).cpu(), x)
            assert torch.equal(weight.cpu(), x)

    @pytest.mark.parametrize("use", [lambda w: w + 1, lambda w: w[1:].clone(), lambda w: w.T.contiguous()])
    @on_950
    def test_nz_allows_only_views(self, use):
        weight = tiled(stored(ints(32, 64)))
        assert torch_npu.get_npu_format(weight.detach().T) == NZ
        with refused(r"NZ|internal format"):
            use(weight)

    @on_950
    def test_hifloat8_comes_back_only_without_its_tag(self):
        x = codes(ints(20, 40), HIF8)
        with refused_on_9_0():
            weight = tiled(x.npu(), customize_dtype=HIF8, input_dtype=HIF8)
            assert torch.equal(weight.cpu(), x)
            with refused("dtype of src"):
                torch_npu.npu_format_cast(weight, ND, input_dtype=HIF8)

    @on_950
    def test_w4a8_weights_come_back(self, calls):
        x = torch.randint(0, 256, (2, 20, 48), dtype=torch.uint8)
        weight = tiled_w4a8(x.npu())
        dst = calls.kernels[0].args["dst"]
        assert (dst.format, dst.storage) == ("FRACTAL_NZ_C0_32", (2, 3, 2, 16, 32))
        assert torch_npu.get_npu_format(weight) == 50
        with refused_on_9_0():
            assert torch.equal(torch_npu.npu_format_cast(weight, ND, input_dtype=E2M1).cpu(), x)
        with refused_on_9_0():
            assert torch.equal(weight.cpu(), x)  # torch_npu casts to ND first, as plain bytes

    @on_950
    @pytest.mark.parametrize(("shape", "message"), [((1, 32), "one row"), ((2, 2, 16, 16), "rank of src")])
    def test_16_bit_refusals(self, shape, message):
        with refused(message):
            tiled(stored(ints(*shape), BF16))

    @before_950
    @on_9_2
    def test_without_the_switch_the_cast_fails(self):
        torch.npu.config.allow_internal_format = False
        with refused("allow_internal_format = True"):
            tiled(stored(ints(20, 40)))

    @before_950
    @on_9_0
    def test_without_the_switch_the_tensor_stays_nd(self):
        torch.npu.config.allow_internal_format = False
        assert torch_npu.get_npu_format(tiled(stored(ints(20, 40)))) == ND


class TestCastOfAView:
    @staticmethod
    def check(weight, values):
        x = ints(6, len(values))
        out = matmul(stored(x), weight, torch.ones(1), output_dtype=torch.int32)
        assert torch.equal(out, (x @ values).int())

    @pytest.mark.parametrize("view", [lambda w: w.view(32, 128), lambda w: w[:32]])
    def test_only_a_950_tiles_the_view_itself(self, chip, view):
        w = ints(64, 64)
        weight = tiled(view(stored(w)))
        if chip == "950":
            self.check(weight, view(w))
        else:
            assert torch.equal(weight.cpu(), view(w).char())
            with refused("must be a whole NZ tensor"):
                self.check(weight, view(w))

    def test_a_transposed_view(self, chip):
        w = ints(64, 96)
        weight = tiled(stored(w, transposed=True))
        assert weight.is_contiguous() == (chip == "950")
        self.check(weight, w)

    def test_a_view_of_a_vector(self, chip):
        weight = tiled(stored(ints(2048)).view(32, 64))
        assert torch_npu.get_npu_format(weight) == (NZ if chip == "950" else ND)

    @on_950
    def test_an_offset_is_refused(self):
        with refused("start of its storage"):
            tiled(stored(ints(21, 40))[1:])


class TestQuantMatmul:
    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize(
        "dtype", [torch.int8, pytest.param(E4M3, marks=on_950), pytest.param(HIF8, marks=[on_950, on_9_2])]
    )
    def test_per_token_and_static(self, dtype, transposed):
        x, w, sx, sw, bias = ints(6, 64), ints(64, 24), powers(6), powers(24), ints(24)
        operands = stored(x, dtype), stored(w, dtype, transposed, tiled), sw
        with refused_on_9_0(when=dtype != torch.int8):
            out = matmul(*operands, pertoken_scale=sx, bias=bias, output_dtype=BF16)
            assert torch.equal(out, (x @ w * sw * sx[:, None] + bias).bfloat16())
        with refused_on_9_0(when=dtype != torch.int8):
            assert torch.equal(matmul(*operands, output_dtype=torch.half), (x @ w * sw).half())

    def test_a_dimension_of_one_is_refused(self):
        with refused("no dimension of 1"):
            matmul(stored(ints(6, 64)), stored(ints(64, 1), cast=tiled), powers(1), output_dtype=BF16)

    @on_950
    @on_9_2
    def test_float8_refusals(self):
        x, weight, sw = ints(6, 64), stored(ints(64, 24), E4M3, cast=tiled), powers(24)
        with refused("for each row"):
            matmul(stored(x, E4M3), weight, sw, pertoken_scale=powers(1), output_dtype=BF16)
        with refused("x1 not to be a transposed view"):
            matmul(stored(x, E4M3, True), weight, sw, pertoken_scale=powers(6), output_dtype=BF16)
        with refused("pair of dtypes"):
            matmul(stored(x, E5M2), weight, sw, pertoken_scale=powers(6), output_dtype=BF16)

    @on_950
    def test_blocks(self):
        x, w, sx, sw = ints(6, 256), ints(256, 384), powers(6, 2), powers(2, 3)
        operands = stored(x, E4M3), stored(w, E4M3, cast=tiled), sw
        options = {"pertoken_scale": sx, "output_dtype": torch.float32}
        with refused_on_9_0():
            out = matmul(*operands, group_sizes=[1, 128, 128], **options)
            assert torch.equal(out, (x * spread(sx, 1, 128, x)) @ (w * spread(sw, 128, 128, w)))
            with refused("no group size may be 0"):
                matmul(*operands, group_sizes=[0, 0, 0], **options)

    @on_950
    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize("dtype", [E4M3, pytest.param(E2M1, marks=on_9_2)])
    def test_mx(self, dtype, transposed):
        left, right = mx(small(6, 160), dtype, -1), mx(small(160, 72), dtype, -2, transposed, cast=tiled)
        assert torch.equal(mx_matmul(left, right), left[2] @ right[2])
        if dtype == E2M1:
            with refused("x1 not to be a transposed view"):
                mx_matmul(mx(small(6, 160), dtype, -1, True), right)

    @on_950
    @pytest.mark.parametrize(
        ("k", "n", "half"), [(128, 64, BF16), (128, 64, torch.half), (72, 64, BF16), (128, 24, BF16)]
    )
    def test_mx_w4a8(self, k, n, half):
        left, right = mx(small(6, k), E4M3, -1), mx(small(k, n), E2M1, -2, True, cast=tiled_w4a8)
        with refused_on_9_0("multiple of 64|needs CANN 9", when=(k, n, half) != (128, 64, BF16)):
            assert torch.equal(mx_matmul(left, right, output_dtype=half), (left[2] @ right[2]).to(half))


class TestWeightOnly:
    @staticmethod
    def multiply(is_int4, transposed, group):
        x, w, scale = ints(70, 128), ints(128, 64), powers(128 // group if group else 1, 64)

        def cast(weight):
            return torch_npu.npu_convert_weight_to_int4pack(tiled(weight)) if is_int4 else tiled(weight)

        weight = stored(w, torch.int32 if is_int4 else torch.int8, transposed, cast)
        out = weight_only(x.half(), weight, stored(scale, torch.half, transposed), antiquant_group_size=group)
        assert torch.equal(out, (x @ (w * spread(scale, group or 128, 1, w))).half())

    @pytest.mark.parametrize(
        ("is_int4", "transposed", "group", "chips"),
        [
            (False, False, 0, "950 A2 A3"),
            (False, True, 0, "950 A2 A3"),
            (False, False, 64, "A2 A3"),
            (False, True, 64, ""),
            (True, False, 0, "950"),
            (True, True, 0, "A2 A3"),
            (True, False, 64, "950 A2 A3"),
            (True, False, 32, "950"),
            (True, True, 64, ""),
        ],
    )
    def test_modes(self, chip, is_int4, transposed, group, chips):
        if chip in chips:
            self.multiply(is_int4, transposed, group)
        else:
            with refused("WeightQuantBatchMatmul.* refused .*NZ"):
                self.multiply(is_int4, transposed, group)

    def test_no_scale_for_the_whole_tensor(self):
        with refused("no single scale"):
            weight_only(ints(6, 64).half(), stored(ints(64, 24), cast=tiled), powers(1).half())


@on_950
class TestDualLevel:
    @staticmethod
    def arguments(k=600):
        (x1, x1_level1, x), (x2, x2_level1, w) = mx(small(6, k), E2M1, -1), mx(small(24, k), E2M1, -1)
        sx, sw = powers(6, -(-k // 512)), powers(-(-k // 512), 24)
        arguments = {"x1": x1, "x2": tiled(x2.cpu().view(torch.int8).npu())}
        arguments |= {"x1_level0_scale": sx, "x2_level0_scale": sw}
        arguments |= {"x1_level1_scale": x1_level1, "x2_level1_scale": x2_level1}
        return on_device(arguments), (x * spread(sx, 1, 512, x)) @ (w.T * spread(sw, 512, 1, w.T))

    @pytest.mark.parametrize("half", [torch.half, BF16])
    @pytest.mark.parametrize("k", [32, 600, 1024])
    def test_product(self, k, half):
        (arguments, expected), bias = self.arguments(k), ints(24)
        out = torch_npu.npu_dual_level_quant_matmul(**arguments, bias=bias.npu(), output_dtype=half)
        assert torch.equal(out.cpu(), (expected + bias).to(half))

    @pytest.mark.parametrize(
        ("name", "mistake", "message"),
        [
            ("x2", lambda: stored(ints(24, 300)), "NZ"),
            ("x2", lambda: stored(ints(24, 300), E4M3, cast=tiled), "dtype of x2"),
            ("x2_level0_scale", lambda: powers(24, 2).npu(), "must have shape"),
            ("x2_level0_scale", lambda: powers(24, 2).npu().T, "must be contiguous"),
            ("bias", lambda: ints(24).bfloat16().npu(), "dtype of bias"),
            ("output_dtype", lambda: torch.float32, "dtype of out"),
        ],
    )
    def test_refusals(self, name, mistake, message):
        with refused(message):
            torch_npu.npu_dual_level_quant_matmul(**self.arguments()[0] | {name: mistake()})
