"""The double's integer and float32-scale modes, through raw torch_npu calls: one correct call for each."""

import itertools

import en_dtypes
import pytest
import torch
import torch_npu

from tests.cann import meta

ND, NZ = 2, 29
E4M3, E5M2, HIF8 = torch.float8_e4m3fn, torch.float8_e5m2, torch_npu.hifloat8
ENDS = [100, 100, 256]
SPANS = list(itertools.pairwise([0, *ENDS]))
GROUP_OF_ROW = torch.tensor([0] * 100 + [2] * 156)
TENTH_IN_19_BITS = 0.0999755859375

on_950 = pytest.mark.chip("950")
before_950 = pytest.mark.chip("A2", "A3")


@pytest.fixture
def cast(chip):
    """`npu_format_cast`, with the switch that an A2 or A3 needs for NZ."""
    if chip != "950":
        torch.npu.config.allow_internal_format = True
    yield torch_npu.npu_format_cast
    if chip != "950":
        torch.npu.config.allow_internal_format = False


def ints(*shape):
    """Values that every element type holds exactly."""
    return torch.randint(-7, 8, shape).float()


def powers(*shape):
    return 2.0 ** torch.randint(-3, 0, shape)


def spread(scales, rows, columns, like):
    full = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return full[..., : like.shape[-2], : like.shape[-1]]


def stored(values, dtype=torch.int8):
    """Contiguous codes on the device."""
    values = values.contiguous()
    if dtype == HIF8:
        return torch.from_numpy(values.numpy().astype(en_dtypes.hifloat8).view("u1")).npu()
    if dtype == torch.quint4x2:  # an A2 packs only matrices
        words = torch_npu.npu_convert_weight_to_int4pack(values.flatten(0, -2).int().npu())
        return words.view(*values.shape[:-1], -1)
    return values.to(dtype).npu()


def raw(tensor):
    return tensor.cpu().view(torch.uint8)


def packed(scales):
    return torch_npu.npu_trans_quant_param(scales.flatten().npu()).view(scales.shape)


def matmul(x1, x2, scale, **options):
    options = {k: v.npu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    tags = {"x1_dtype": HIF8, "x2_dtype": HIF8} if x1.dtype == torch.uint8 else {}
    return torch_npu.npu_quant_matmul(x1, x2, scale.npu(), **tags, **options).cpu()


def grouped(x, weight, groups=ENDS, group_type=0, **options):
    options = {k: [v.npu()] if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    tags = {"x_dtype": HIF8, "weight_dtype": HIF8} if x.dtype == torch.uint8 else {}
    options |= {"group_list": torch.tensor(groups).npu(), "group_type": group_type, "split_item": 2}
    return torch_npu.npu_grouped_matmul([x], [weight], **tags, **options)[0].cpu()


def by_rows(x, weight):
    return torch.cat([x[start:end] @ weight[g] for g, (start, end) in enumerate(SPANS)])


def by_contraction(x, dy):
    return torch.stack([x[start:end].T @ dy[start:end] for start, end in SPANS])


class TestQuantizers:
    def test_printed_by_a_device(self):
        x = torch.tensor([[0.7261, 0.3726, 0.9126], [0.9023, 0.9990, 0.1279], [0.8628, 0.6240, 0.9028]])
        y, scale = torch_npu.npu_dynamic_quant(x.half().npu())
        assert y.tolist() == [[101, 52, 127], [115, 127, 16], [121, 88, 127]]
        assert scale.tolist() == pytest.approx([0.0072, 0.0079, 0.0071], abs=5e-5)

        x = torch.tensor([[0.6680, 0.9492, 0.0845], [0.1924, 0.5278, 0.1484], [0.6631, 0.9497, 0.0957]])
        smooth = torch.tensor([0.8042, 0.0884, 0.8901]).half().npu()
        y, _ = torch_npu.npu_dynamic_quant(x.half().npu(), smooth_scales=smooth)
        assert y.tolist() == [[127, 20, 18], [127, 38, 108], [127, 20, 20]]

        x = torch.tensor([0.26, 0.6782, 0.5024, 0.9492, 1.5332, -0.2123, -0.8354, -0.5366]).half().npu()
        y = torch_npu.npu_quantize(x, torch.tensor([3.0]).half().npu(), None, torch.qint8, -1, False)
        assert y.tolist() == [1, 2, 2, 3, 5, -1, -3, -2]

    def test_packed_scales(self):
        assert packed(torch.tensor([1, 0.1, -2.5])).tolist() == [
            0x40003F800000,
            0x40003DCCC000,
            0x4000C0200000,
        ]
        scale, offset = torch.tensor([[1.0459, 0.1742, -0.4009], [1, -2, -1]])
        words = torch_npu.npu_trans_quant_param(scale.npu(), offset.npu())
        assert words.tolist() == [70507248869376, 140463653937152, 140603250524160]
        ties = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11]).npu()
        assert torch_npu.npu_trans_quant_param(ties, round_mode=1).tolist() == [
            0x40003F800000,
            0x40003F804000,
        ]

    def test_each_chip_has_its_own_scale(self, chip):
        largest, top = torch.arange(2048) / 1024, torch.tensor(127.0)
        y, scale = torch_npu.npu_dynamic_quant(largest[:, None].half().npu())
        assert torch.equal(scale.cpu(), largest * (1 / top) if chip == "950" else 1 / (top / largest))
        assert y.flatten().tolist() == [0] + [127] * 2047

    def test_int4_with_smoothing_by_group(self):
        x, smooth = ints(256, 16), powers(3, 16)
        x[:, 0] = 7
        y, _ = torch_npu.npu_dynamic_quant(
            (x / smooth[GROUP_OF_ROW]).half().npu(),
            smooth_scales=smooth.half().npu(),
            group_index=torch.tensor(ENDS).int().npu(),
            dst_type=torch.quint4x2,
        )
        assert torch.equal(y.cpu(), stored(x, torch.quint4x2).cpu())

    @on_950
    @pytest.mark.parametrize(("mode", "axes"), [("pertoken", 1), ("perchannel", 0), ("pertensor", (0, 1))])
    @pytest.mark.parametrize(("dtype", "top"), [(torch.int8, 127), (E4M3, 448), (E5M2, 57344), (HIF8, 15)])
    def test_modes(self, mode, axes, dtype, top):
        x = ints(4, 6).sign() * 2
        x[0], x[:, 0] = 2, 2
        options = {"dst_type": dtype, "quant_mode": mode, "dst_type_max": top if dtype == HIF8 else 0}
        y, scale = torch_npu.npu_dynamic_quant(x.half().npu(), **options)
        torch.testing.assert_close(scale.cpu(), x.amax(axes).reshape(-1) / top)
        assert torch.equal(raw(y), raw(stored(x / 2 * top, dtype)))

    @pytest.mark.parametrize(
        ("dtype", "top", "options"),
        [
            (torch.int8, 127, {"row_block_size": 1}),
            pytest.param(E4M3, 448, {"row_block_size": 128}, marks=on_950),
            pytest.param(
                HIF8, 224, {"row_block_size": 1, "round_mode": "round", "dst_type_max": 224}, marks=on_950
            ),
        ],
    )
    def test_blocks(self, dtype, top, options):
        codes, rows = ints(130, 200), options["row_block_size"]
        codes[:, ::128] = top
        scales = powers(-(-130 // rows), 2)
        x = (codes * spread(scales, rows, 128, codes)).bfloat16()
        y, scale = torch_npu.npu_dynamic_block_quant(x.npu(), dst_type=dtype, **options)
        assert torch.equal(scale.cpu(), scales) and torch.equal(raw(y), raw(stored(codes, dtype)))

    def test_min_scale_caps_the_scale(self):
        y, scale = torch_npu.npu_dynamic_block_quant(
            torch.tensor([[-254, 1], [0, 0]]).half().npu(), min_scale=4
        )
        assert (y.tolist(), scale.tolist()) == ([[-128, 4], [0, 0]], [[0.25], [0]])

    @pytest.mark.parametrize(
        ("dtype", "codes"),
        [
            (torch.int8, "01 01 ff 0f 10 7f 7f 00 00"),
            pytest.param(E4M3, "38 38 b8 57 58 77 7e 00 80", marks=on_950),
            pytest.param(HIF8, "08 09 89 2f 40 60 6e 01 00", marks=on_950),
        ],
    )
    def test_static(self, dtype, codes):
        x = torch.tensor([[1, 1.0625, -1.0625, 15, 15.5, 240, 40960, 2**-23, -0.0]])
        scales = powers(9)
        y = torch_npu.npu_quantize((x * scales).npu(), scales.npu(), None, dtype, 1)
        assert bytes(raw(y)[0].tolist()).hex(" ") == codes

    def test_refusals(self):
        with pytest.raises(RuntimeError, match="dtype of x"):
            torch_npu.npu_dynamic_quant(torch.ones(2, 8).npu())
        with pytest.raises(RuntimeError, match="col_block_size"):
            torch_npu.npu_dynamic_block_quant(torch.ones(2, 8).half().npu(), col_block_size=32)


class TestFormatCast:
    def test_int8(self, cast):
        x = ints(2, 20, 40).char()
        tiled = cast(x.npu(), NZ)
        assert torch_npu.get_npu_format(tiled) == NZ
        assert torch.equal(cast(tiled, ND).cpu(), x) and torch.equal(tiled.cpu(), x)

    @before_950
    def test_nz_needs_the_switch(self):
        with pytest.raises(RuntimeError, match="allow_internal_format = True"):
            torch_npu.npu_format_cast(stored(ints(20, 40)), NZ)

    @on_950
    def test_hifloat8(self, cast):
        x = stored(ints(20, 40), HIF8)
        tiled = cast(x, NZ, customize_dtype=HIF8, input_dtype=HIF8)
        assert torch.equal(cast(tiled, ND).cpu(), x.cpu())


class TestQuantMatmul:
    @pytest.mark.parametrize("dtype", [torch.int8, torch.quint4x2])
    def test_static(self, dtype):
        x, w, sw, bias = ints(6, 64), ints(64, 24), powers(24), ints(24)
        out = matmul(stored(x, dtype), stored(w, dtype), packed(sw), bias=bias.int(), output_dtype=torch.half)
        assert torch.equal(out, ((x @ w + bias) * sw).half())

    def test_requantize(self):
        x, w = stored(torch.tensor([[100]])), stored(torch.tensor([[1, 8, -8]]))
        out = matmul(x, w, torch.tensor([0.125, 1, 1]), offset=torch.tensor([1.5, -200, 0]))
        assert out.tolist() == [[12 + 2, 255 - 200, -128]]

    def test_float_scale_and_raw(self):
        x, w, sw, bias = ints(2, 6, 64), ints(64, 24), powers(24), ints(24)
        out = matmul(stored(x), stored(w), sw, bias=bias, output_dtype=torch.bfloat16)
        assert torch.equal(out, (x @ w * sw + bias).bfloat16())
        out = matmul(stored(x.mT).mT, stored(w), sw, bias=bias.int(), output_dtype=torch.int32)
        assert torch.equal(out, (x @ w + bias).int())

    def test_a_950_cuts_a_lone_float_scale(self, chip):
        one, scale = stored(torch.ones(1, 1)), torch.tensor([1 + 2**-8 + 2**-12])
        assert matmul(one, one, scale, output_dtype=torch.bfloat16) == (1 if chip == "950" else 1 + 2**-7)

    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize(
        ("dtype", "format"),
        [
            (torch.int8, ND),
            (torch.int8, NZ),
            (torch.quint4x2, ND),
            *(pytest.param(*case, marks=on_950) for case in [(E5M2, ND), (E4M3, NZ), (HIF8, ND), (HIF8, NZ)]),
        ],
    )
    def test_per_token(self, cast, dtype, format, transposed):
        x, w, sx, sw, bias = ints(6, 64), ints(64, 24), powers(6), powers(24), ints(24)
        wq = cast(stored(w.T, dtype), format).T if transposed else cast(stored(w, dtype), format)
        out = matmul(stored(x, dtype), wq, sw, pertoken_scale=sx, bias=bias, output_dtype=torch.bfloat16)
        assert torch.equal(out, (x @ w * sw * sx[:, None] + bias).bfloat16())

    def test_int4_per_group(self):
        x, w, sx, sw, zero = ints(6, 1024), ints(1024, 256), powers(6, 1), powers(4, 256), ints(4, 256)
        operands = stored(x, torch.quint4x2), stored(w.T, torch.quint4x2).T, sw.T.contiguous().npu().T
        options = {"offset": zero.half(), "pertoken_scale": sx, "group_sizes": [0, 0, 256]}
        options["output_dtype"] = torch.bfloat16
        with pytest.raises(RuntimeError):  # why the double spares this mode the meta function
            meta.run(torch.ops.npu.npu_quant_matmul.default, operands, options)
        out = matmul(*operands, **options)
        weight = (w - spread(zero, 256, 1, w)) * spread(sw, 256, 1, w)
        assert torch.equal(out, (x @ weight * sx).bfloat16())

    @before_950
    def test_a8w4(self):
        x, w, sx, sw = ints(6, 512) * 18, ints(512, 24), powers(6, 1), powers(2, 24)
        weight = w * spread(sw, 256, 1, w)
        operands = stored(x), stored(w, torch.quint4x2), packed(sw)
        options = {"pertoken_scale": sx, "group_sizes": [0, 0, 256], "output_dtype": torch.half}
        assert torch.equal(matmul(*operands, offset=8 * weight.sum(0), **options), (x @ weight * sx).half())
        assert torch.equal(
            matmul(*operands, offset=torch.zeros(24), **options), ((x - 8) @ weight * sx).half()
        )

    @on_950
    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    def test_float8_static_and_double_scale(self, dtype):
        one, tenth = stored(torch.ones(2, 1), dtype), torch.tensor([0.1])

        def first(**options):
            return matmul(one, one[:1], tenth, output_dtype=torch.float32, **options)[0, 0]

        assert first(bias=torch.ones(1)) == 2 * TENTH_IN_19_BITS
        assert first(pertoken_scale=torch.ones(1)) == TENTH_IN_19_BITS
        assert first(pertoken_scale=torch.ones(1), bias=torch.zeros(1)) == tenth
        assert first(pertoken_scale=torch.ones(2)) == tenth

    @on_950
    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    @pytest.mark.parametrize("rows", [1, 128])
    def test_float8_tiles_and_blocks(self, dtype, rows):
        x, w, sx, sw = ints(130, 300), ints(140, 300), powers(-(-130 // rows), 3), powers(2, 3)
        operands = stored(x, dtype), stored(w, dtype).T, sw.npu().T
        options = {"pertoken_scale": sx, "output_dtype": torch.float32}
        out = matmul(*operands, group_sizes=[rows, 128, 128], **options)
        assert torch.equal(out, (x * spread(sx, rows, 128, x)) @ (w * spread(sw, 128, 128, w)).T)
        with pytest.raises(RuntimeError, match="zeros are inferred"):
            matmul(*operands, group_sizes=[0, 0, 0], **options)

    def test_int8_has_no_per_tensor_activation_scale(self):
        x = stored(ints(8, 8))
        with pytest.raises(RuntimeError, match="pertoken_scale must have shape"):
            matmul(x, x, powers(8), pertoken_scale=powers(1), output_dtype=torch.half)


class TestGroupedMatmul:
    @pytest.mark.parametrize("format", [ND, NZ])
    @pytest.mark.parametrize("transposed", [False, True])
    def test_int8_per_token(self, cast, format, transposed):
        x, w, sx, sw, bias = ints(256, 64), ints(3, 64, 24), powers(256), powers(3, 24), ints(3, 24)
        wq = cast(stored(w.mT), format).mT if transposed else cast(stored(w), format)
        out = grouped(stored(x), wq, scale=sw, per_token_scale=sx, bias=bias.int(), output_dtype=torch.half)
        assert torch.equal(
            out, ((by_rows(x, w) + bias[GROUP_OF_ROW]) * sw[GROUP_OF_ROW] * sx[:, None]).half()
        )

    def test_int8_static(self):
        x, w, sw = ints(256, 64), ints(3, 64, 24), powers(3, 24)
        xq, wq, values = stored(x), stored(w), by_rows(x, w) * sw[GROUP_OF_ROW]
        assert torch.equal(grouped(xq, wq, output_dtype=torch.int32), by_rows(x, w).int())
        assert torch.equal(grouped(xq, wq, scale=sw, output_dtype=torch.half), values.half())
        out = grouped(xq, wq, scale=packed(sw))  # the meta function refuses an explicit output_dtype of int8
        assert torch.equal(out, values.round().clamp(-128, 127).char())

    def test_int8_by_int4(self):
        x, w, sx, sw = ints(256, 512) * 18, ints(3, 512, 24), powers(256), powers(3, 2, 24)
        weight = w * spread(sw, 256, 1, w)
        operands = stored(x), stored(w, torch.quint4x2)
        options = {"scale": packed(sw), "bias": 8 * weight.sum(1), "per_token_scale": sx}
        out = grouped(*operands, [100, 0, 156], group_list_type=1, output_dtype=torch.half, **options)
        assert torch.equal(out, (by_rows(x, weight) * sx[:, None]).half())
        with pytest.raises(RuntimeError, match="group_list_type"):
            grouped(*operands, output_dtype=torch.half, **options)

    @on_950
    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    def test_float8_per_token_and_channel(self, dtype):
        x, w, dy, sw = ints(256, 40), ints(3, 40, 24), ints(256, 24), powers(3, 24)
        xq, options = stored(x, dtype), {"scale": sw, "output_dtype": torch.float32}
        out = grouped(xq, stored(w, dtype), per_token_scale=(sx := powers(256)), **options)
        assert torch.equal(out, by_rows(x * sx[:, None], w * sw[:, None]))
        out = grouped(xq.T, stored(dy, dtype), group_type=2, per_token_scale=(sx := powers(3, 40)), **options)
        assert torch.equal(out, by_contraction(x, dy) * sx[..., None] * sw[:, None])

    @on_950
    def test_float8_per_tensor_is_per_token_with_as_many_groups_as_rows(self):
        w = stored(torch.ones(2, 1, 2), E4M3)
        options = {"scale": torch.full([2], 0.1), "per_token_scale": torch.tensor([1.0, 2])}
        out = grouped(stored(torch.ones(3, 1), E4M3), w, [3, 3], output_dtype=torch.float32, **options)
        assert out[:, 0].tolist() == [TENTH_IN_19_BITS] * 3
        out = grouped(stored(torch.ones(2, 1), E4M3), w, [2, 2], output_dtype=torch.float32, **options)
        assert torch.equal(out[:, 0], torch.tensor([0.1, 0.2]))

    @on_950
    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    def test_blocks_by_rows(self, dtype):
        x, w, sx, sw = ints(256, 300), ints(3, 140, 300), powers(256, 3), powers(3, 2, 3)
        scales = {"scale": sw.npu().mT, "per_token_scale": sx}
        out = grouped(stored(x, dtype), stored(w, dtype).mT, output_dtype=torch.float32, **scales)
        assert torch.equal(out, by_rows(x * spread(sx, 1, 128, x), (w * spread(sw, 128, 128, w)).mT))

    @on_950
    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    def test_blocks_by_contraction(self, dtype):
        x, dy, sx, sy = ints(256, 40), ints(256, 140), powers(5, 40), powers(5, 2)
        sx[[1, 4]] = sy[[1, 4]] = torch.nan  # rows that no group reads
        rows = [0] * 100 + [2] * 128 + [3] * 28
        options = {"scale": sy, "per_token_scale": sx.npu().T, "output_dtype": torch.float32}
        out = grouped(stored(x, dtype).T, stored(dy, dtype), group_type=2, **options)
        assert torch.equal(out, by_contraction(x * sx[rows], dy * spread(sy[rows], 1, 128, dy)))
