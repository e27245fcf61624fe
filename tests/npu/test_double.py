"""The CANN double itself, through raw torch_npu calls. There is one correct call for each mode."""

import itertools

import pytest
import torch
import torch_npu

from tests import cann

ND, NZ = 2, 29
E4M3, E5M2, E8M0 = torch_npu.float8_e4m3fn, torch_npu.float8_e5m2, torch_npu.float8_e8m0fnu
E2M1, E1M2 = torch_npu.float4_e2m1fn_x2, torch_npu.float4_e1m2fn_x2
MX_TAGS = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0}
ENDS = [100, 100, 256]
SPANS = list(itertools.pairwise([0, *ENDS]))

on_950 = pytest.mark.chip("950")


def npu(values, dtype):
    return torch.tensor(values, dtype=dtype).npu()


def raw(tensor):
    return tensor.cpu().view(torch.uint8)


def exact(*shape):
    """Values that every MX format holds exactly, in blocks whose scales differ along both axes."""
    values = torch.randint(-1, 2, shape).float()
    for axis in -1, -2:
        steps = 2.0 ** torch.randint(-2, 3, (shape[axis] // 32 + 1,)).repeat_interleave(32)[: shape[axis]]
        values = values * (steps if axis == -1 else steps[:, None])
    return values


def quantize(x, dst_type, axis=-1):
    return torch_npu.npu_dynamic_mx_quant(x.bfloat16().npu(), axis=axis, dst_type=dst_type)


def quantize_groups(x, ends=ENDS):
    return torch_npu.npu_grouped_dynamic_mx_quant(x.bfloat16().npu(), npu(ends, torch.int32), dst_type=E4M3)


def grouped_matmul(x, weight, group_list=None, group_type=0, **options):
    group_list = npu(ENDS, torch.int64) if group_list is None else group_list
    options = {k: [v] if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    (out,) = torch_npu.npu_grouped_matmul(
        [x], [weight], group_list=group_list, group_type=group_type, split_item=2, **options
    )
    return out.cpu()


def by_rows(x, weight):
    return torch.cat([x[start:end] @ weight[g] for g, (start, end) in enumerate(SPANS)])


def by_contraction(x, dy):
    return torch.stack([x[start:end].T @ dy[start:end] for start, end in SPANS])


class TestAten:
    @pytest.mark.parametrize(
        "function",
        [
            lambda x: torch.where(x > 0, x, 0.5) * 2 + torch.arange(6, device=x.device),
            lambda x: torch.cat([x, x.T.contiguous().T]).index_select(0, x.argmax(0)),
            lambda x: (x.view(torch.int32) >> 23 & 0xFF | 1) % 7 // 2,
            lambda x: (x @ x.T).softmax(-1).to(torch.bfloat16),
            lambda x: torch.searchsorted(x[0].sort().values, x).cummax(1).values,
            lambda x: x.to(torch.float8_e4m3fn).view(torch.uint8)[:, ::2].clone(),
            lambda x: torch.nn.functional.pad(x, (0, 3)).repeat_interleave(2, 0).gather(1, x.argsort(1)),
            lambda x: torch.add(x, x, out=x.new_empty(0))[x.isfinite()],
            lambda x: torch.func.grad(lambda x: (x @ x.T).square().sum())(x),
            lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
        ],
    )
    def test_matches_the_cpu(self, function):
        x = torch.randn(4, 6)
        result = function(x.npu())
        assert result.is_npu
        torch.testing.assert_close(result.cpu(), function(x))

    def test_writes_through_views(self):
        x = torch.zeros(2, 4, device="npu")
        x[:, 1::2] = torch.ones(2, device="npu")
        x[1].fill_(3)
        x[torch.tensor([0]), 0] = 5
        assert x.tolist() == [[5, 1, 0, 1], [3, 3, 3, 3]]

    def test_backward_is_recorded_with_no_dispatch_mode(self, calls):
        x = torch.ones(3, 2, device="npu", requires_grad=True)
        loss = (x @ x.T).sum()
        calls.clear()
        loss.backward()
        assert "mm" in calls.aten.names and not calls.reads
        assert x.grad.tolist() == [[6, 6]] * 3
        assert torch._C._len_torch_dispatch_stack() == 0

    def test_inside_a_custom_operator(self):
        with torch.library._scoped_library("double_test", "DEF") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x + x, "CompositeExplicitAutograd")
            assert torch.ops.double_test.twice(torch.ones(2, device="npu")).tolist() == [2, 2]

    def test_records_only_what_the_program_does(self):
        x = torch.ones(4, 6).npu()
        with cann.record() as calls:
            x.T.contiguous().half().sum().item()
            x.T.cpu()
        assert [(call.kind, call.name, call.numel) for call in calls] == [
            ("aten", "clone", 24),
            ("aten", "_to_copy", 24),
            ("aten", "sum", 24),
            ("read", "item", 1),
            ("read", "_to_copy", 24),
        ]

    def test_fresh_memory_is_poisoned(self):
        torch.zeros(64, device="npu")  # leaves a block for the allocator to reuse
        assert (raw(torch.empty(64, device="npu")) == 0xFF).all()

    def test_device_generators(self):
        generator = torch.Generator("npu").manual_seed(1)
        first, second = (torch.rand(8, device="npu", generator=generator).tolist() for _ in range(2))
        assert second != first == torch.rand(8, device="npu", generator=generator.manual_seed(1)).tolist()

    def test_devices_do_not_mix(self):
        with pytest.raises(RuntimeError, match="one is on cpu"):
            torch.ones(2, device="npu") + torch.ones(2)


@on_950
class TestQuantizers:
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
    def test_known_answers(self, options, code, data):
        values = {
            E4M3: [500, 448, 1, -1.0625, 17, 19, 2**-10, -0.0],
            E2M1: [7, 5, 2.5, 0.25, -0.25, 0.75, -1.25, 3.5],
        }[options["dst_type"]]
        y, scale = torch_npu.npu_dynamic_mx_quant(npu([values + [0] * 24], torch.float32), **options)
        assert scale.tolist() == [[[code, 0]]]
        assert bytes(raw(y)[0].tolist()).rstrip(b"\0").hex(" ") == data

    def test_vendor_examples(self):
        x, data = npu([[0, 8, 64, 512]], torch.bfloat16), [0, 72, 96, 120]
        y, scale = torch_npu.npu_dynamic_mx_quant(x, dst_type=E4M3)
        assert (raw(y).tolist(), scale.tolist()) == ([data], [[[128, 0]]])

        y1, scale1, y2, scale2 = torch_npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=E4M3)
        assert (raw(y1).tolist(), scale1.tolist()) == ([data], [[[128, 0]]])
        assert raw(y2).tolist() == [[0, 120, 120, 120]]
        assert scale2.flatten().tolist() == [0, 0, 122, 0, 125, 0, 128, 0]

        y, scale = quantize_groups(x.cpu().repeat(1, 2).T, [4, 8])
        assert (raw(y).flatten().tolist(), scale.tolist()) == (data * 2, [[[128, 0]]] * 2)

    def test_zeros(self):
        x = torch.zeros(64, 64, dtype=torch.bfloat16).npu()
        assert not any(raw(t).any() for t in torch_npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=E5M2))

    @pytest.mark.parametrize(
        ("options", "largest", "code"),
        [
            ({"dst_type": E1M2}, 1.75, 127),
            ({"dst_type": E2M1, "scale_alg": 2}, 6.0, 127),
            ({"dst_type": E2M1, "scale_alg": 2}, 6.5, 128),
            ({"dst_type": E2M1, "scale_alg": 2, "dst_type_max": 7.0}, 6.5, 127),
            ({"dst_type": E2M1, "scale_alg": 2, "dst_type_max": 8.0}, 8.5, 128),
            ({"dst_type": E4M3, "scale_alg": 1, "max_low_bound": 896.0}, 1.0, 128),
        ],
    )
    def test_scale_rules(self, options, largest, code):
        _, scale = torch_npu.npu_dynamic_mx_quant(npu([[largest, 0]], torch.bfloat16), **options)
        assert scale.tolist() == [[[code, 0]]]

    def test_tiny_and_nan_blocks(self):
        x = npu([[2.0**-120, -(2.0**-120)], [-1, float("inf")]], torch.bfloat16)
        y, scale = torch_npu.npu_dynamic_mx_quant(x, dst_type=E4M3)
        assert (raw(y).tolist(), scale.tolist()) == ([[0, 0x80], [0, 0]], [[[0, 0]], [[255, 0]]])
        unflushed = [[0x70, 0xF0], [0, 0]]
        assert raw(torch_npu.npu_dynamic_mx_quant(x, dst_type=E4M3, scale_alg=1)[0]).tolist() == unflushed
        assert raw(torch_npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=E4M3)[0]).tolist() == unflushed

    def test_gap_rows_are_poisoned(self):
        _, scale = quantize_groups(torch.ones(256, 1))
        full, gap = [119, 119], [255, 255]
        assert scale[:, 0].tolist() == [full, full, gap, full, full, [119, 0], gap]

    def test_refusals(self):
        with pytest.raises(RuntimeError, match="at least 32"):
            torch_npu.npu_dynamic_mx_quant(torch.ones(2, 16).npu(), dst_type=E4M3)
        with pytest.raises(RuntimeError, match="must end at the number of rows"):
            quantize_groups(torch.ones(300, 2))
        with pytest.raises(RuntimeError, match="dtype of group_index"):
            torch_npu.npu_grouped_dynamic_mx_quant(torch.ones(4, 2).half().npu(), npu([4], torch.int64))


@on_950
class TestFormatCast:
    def test_bytes_are_rearranged(self, calls):
        x = torch.randint(0, 256, (20, 40), dtype=torch.uint8)
        tiled = torch_npu.npu_format_cast(x.npu(), NZ)
        stored = calls.kernels[0].args["dst"]
        strips = torch.nn.functional.pad(x, (0, 24, 0, 12)).view(32, 2, 32).transpose(0, 1)
        assert stored.storage == (2, 2, 16, 32)
        assert stored._bytes().tolist() == strips.flatten().tolist()
        assert torch.equal(torch_npu.npu_format_cast(tiled, ND).cpu(), x)

    def test_w4a8_weights_come_back(self, calls):
        x = torch.randint(0, 256, (2, 20, 48), dtype=torch.uint8)
        tiled = torch_npu.npu_format_cast(x.npu(), NZ, customize_dtype=E4M3, input_dtype=E2M1)
        stored = calls.kernels[0].args["dst"]
        assert (stored.format, stored.storage) == ("FRACTAL_NZ_C0_32", (2, 3, 2, 16, 32))
        assert torch_npu.get_npu_format(tiled) == 50
        assert torch.equal(torch_npu.npu_format_cast(tiled, ND, input_dtype=E2M1).cpu(), x)
        assert torch.equal(tiled.cpu(), x)  # torch_npu casts to ND first, as plain bytes
        with pytest.raises(RuntimeError, match="non-contiguous"):
            tiled.mT.cpu()

    @pytest.mark.parametrize("use", [lambda w: w + 1, lambda w: w[1:].clone(), lambda w: w.T.contiguous()])
    def test_nz_allows_only_views(self, use):
        tiled = torch_npu.npu_format_cast(torch.ones(32, 64, dtype=torch.int8).npu(), NZ)
        assert torch_npu.get_npu_format(tiled.detach().T) == NZ
        with pytest.raises(RuntimeError, match=r"NZ|internal format"):
            use(tiled)


class TestGroupedMatmul:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
    def test_unquantized(self, dtype):
        x, w, dy = exact(256, 40), exact(3, 40, 24), exact(256, 24)
        xd, wd, dyd = (t.to(dtype).npu() for t in (x, w, dy))
        assert torch.equal(grouped_matmul(xd, wd), by_rows(x, w).to(dtype))
        assert torch.equal(grouped_matmul(dyd, wd.mT), by_rows(dy, w.mT).to(dtype))
        assert torch.equal(grouped_matmul(xd.T, dyd, group_type=2), by_contraction(x, dy).to(dtype))

    def test_rows_past_the_last_group_are_poisoned(self):
        out = grouped_matmul(torch.ones(300, 8).npu(), torch.ones(3, 8, 4).npu())
        assert (out[:256] == 8).all() and (raw(out[256:]) == 0xFF).all()

    @pytest.mark.parametrize(("list_type", "groups"), [(1, [100, 0, 156]), (2, [[0, 100], [2, 156], [1, 0]])])
    def test_other_group_lists(self, list_type, groups):
        x, w = exact(256, 8), exact(3, 8, 4)
        out = grouped_matmul(x.npu(), w.npu(), npu(groups, torch.int64), group_list_type=list_type)
        assert torch.equal(out, by_rows(x, w))

    def test_too_many_groups_are_refused(self):
        with pytest.raises(RuntimeError, match="at most 1024"):
            grouped_matmul(torch.ones(4, 8).npu(), torch.ones(1025, 8, 4).npu(), npu([4] * 1025, torch.int64))

    def test_an_int32_group_list_is_refused(self):
        with pytest.raises(RuntimeError, match="dtype of group_list"):
            grouped_matmul(torch.ones(256, 8).npu(), torch.ones(3, 8, 4).npu(), npu(ENDS, torch.int32))

    @on_950
    @pytest.mark.parametrize("format", [ND, NZ])
    @pytest.mark.parametrize("element", [E4M3, E2M1])
    @pytest.mark.parametrize("layout", ["NN", "NT"])
    def test_mxfp8_and_mxfp4(self, layout, element, format):
        x, w = exact(256, 160), exact(3, 160, 72)
        xq, xs = quantize(x, element)
        if layout == "NN":
            wq, ws = quantize(w, element, axis=-2)
            wq = torch_npu.npu_format_cast(wq, format)
        else:
            wq, ws = quantize(w.mT.contiguous(), element)
            wq, ws = torch_npu.npu_format_cast(wq, format).transpose(1, 2), ws.transpose(1, 2)
        tags = MX_TAGS | ({"x_dtype": E2M1, "weight_dtype": E2M1} if element == E2M1 else {})
        out = grouped_matmul(xq, wq, scale=ws, per_token_scale=xs, output_dtype=torch.float32, **tags)
        assert torch.equal(out, by_rows(x, w))

    @on_950
    def test_mx_w4a8(self, calls):
        x, w = exact(256, 128), exact(3, 64, 128)
        (xq, xs), (wq, ws) = quantize(x, E4M3), quantize(w, E2M1)
        wq = torch_npu.npu_format_cast(wq, NZ, customize_dtype=E4M3, input_dtype=E2M1)
        out = grouped_matmul(
            xq,
            wq.transpose(1, 2),
            antiquant_scale=ws.transpose(1, 2),
            per_token_scale=xs,
            weight_dtype=E2M1,
            per_token_scale_dtype=E8M0,
            output_dtype=torch.bfloat16,
        )
        assert torch.equal(out, by_rows(x, w.mT).bfloat16())
        assert calls.kernels.names[-2:] == ["NpuFormatCast", "GroupedMatmulWeightNz"]

    @on_950
    @pytest.mark.parametrize("misplaced", [False, True])
    def test_mxfp8_tn(self, misplaced):
        x, dy = exact(256, 40), exact(256, 24)
        (xq, xs), (dyq, dys) = quantize_groups(x), quantize_groups(dy)
        if misplaced:  # the last group starts on row 2, straight after the first, and not on row 3
            dys = dys[[0, 1, 3, 4, 5, 2, 6]]
        scales = {"scale": dys, "per_token_scale": xs.transpose(0, 1), **MX_TAGS}
        out = grouped_matmul(xq.T, dyq, group_type=2, output_dtype=torch.float32, **scales)
        expected = by_contraction(x, dy)
        assert torch.equal(out[:2], expected[:2])
        assert out[2].isnan().all() if misplaced else torch.equal(out[2], expected[2])

    @on_950
    @pytest.mark.parametrize(
        ("mistake", "message"),
        [(lambda s: s, "must have shape"), (lambda s: s.transpose(1, 2).contiguous(), "a transposed view")],
    )
    def test_an_untransposed_scale_is_refused(self, mistake, message):
        (xq, xs), (wq, ws) = quantize(exact(256, 128), E4M3), quantize(exact(3, 8, 128), E4M3)
        scales = {"scale": mistake(ws), "per_token_scale": xs, **MX_TAGS}
        with pytest.raises(RuntimeError, match=message):
            grouped_matmul(xq, wq.mT, output_dtype=torch.float32, **scales)


@on_950
class TestQuantMatmul:
    @staticmethod
    def matmul(x1, x2, x1_scale, x2_scale, **options):
        tags = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
        return torch_npu.npu_quant_matmul(x1, x2, x2_scale, pertoken_scale=x1_scale, **tags, **options).cpu()

    @pytest.mark.parametrize("batch", [(), (2,)])
    @pytest.mark.parametrize("element", [E4M3, E5M2, E2M1])
    @pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
    def test_mxfp8_and_mxfp4(self, layout, element, batch):
        def operand(values, axis, transposed):
            if not transposed:
                return quantize(values, element, axis)
            data, scale = quantize(values.mT.contiguous(), element, -3 - axis)
            return data.mT, scale.transpose(-3, -2)

        x, w, bias = exact(*batch, 6, 160), exact(*batch, 160, 24), exact(1, 24)[0]
        (xq, xs), (wq, ws) = operand(x, -1, layout[0] == "T"), operand(w, -2, layout[1] == "T")
        tags = {"x1_dtype": E2M1, "x2_dtype": E2M1} if element == E2M1 else {}
        out = self.matmul(xq, wq, xs, ws, bias=bias.npu(), output_dtype=torch.float32, **tags)
        assert torch.equal(out, x @ w + bias)

    def test_mx_w4a8(self):
        x, w, bias = exact(6, 128), exact(24, 128), exact(1, 24)
        (xq, xs), (wq, ws) = quantize(x, E4M3), quantize(w, E2M1)
        options = {"bias": bias.bfloat16().npu(), "x2_dtype": E2M1, "output_dtype": torch.bfloat16}
        out = self.matmul(xq, wq.T, xs, ws.transpose(0, 1), **options)
        assert torch.equal(out, (x @ w.T + bias).bfloat16())

    def test_an_fp4_slice_is_refused(self):
        data, scale = quantize(exact(8, 128), E2M1)
        options = {"x1_dtype": E2M1, "x2_dtype": E2M1, "output_dtype": torch.float32}
        with pytest.raises(RuntimeError, match="start of its storage"):
            self.matmul(data[4:], data.T, scale[4:], scale.transpose(0, 1), **options)


@pytest.mark.chip("A2", "A3")
def test_mx_needs_a_950():
    x = torch.ones(256, 64, dtype=torch.bfloat16).npu()
    data, scale = x.view(torch.uint8)[:, :64].contiguous(), torch.ones(256, 1, 2, dtype=torch.uint8).npu()
    fp4 = {"output_dtype": torch.float32, "x_dtype": E2M1, "weight_dtype": E2M1, **MX_TAGS}
    for call in (
        lambda: torch_npu.npu_dynamic_mx_quant(x),
        lambda: torch_npu.npu_dynamic_mx_quant_with_dual_axis(x),
        lambda: quantize_groups(x),
        lambda: grouped_matmul(
            data, data.expand(3, -1, -1).contiguous().mT, scale=scale, per_token_scale=scale, **fp4
        ),
    ):
        with pytest.raises(RuntimeError, match="needs an Ascend 950"):
            call()
