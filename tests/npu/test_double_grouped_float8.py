"""The double's grouped matmul with FP8, HiFloat8 and MX operands."""

import pytest
import torch

from tests.npu.double_grouped_calls import (
    BF16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP32,
    GROUP_OF_ROW,
    HIF8,
    MX,
    SPARSE,
    TENTH_IN_19_BITS,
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
    to_nz,
)


@on_950
class TestFloat8:
    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    def test_per_token_and_channel(self, dtype):
        x, w, dy, sw = ints(256, 40), ints(3, 40, 24), ints(256, 24), powers(3, 24)
        xq, options = stored(x, dtype), {"scale": sw, "output_dtype": FP32}
        out = grouped(xq, stored(w, dtype), per_token_scale=(sx := powers(256)), **options)
        assert torch.equal(out, by_rows(x * sx[:, None], w * sw[:, None]))
        out = grouped(xq.T, stored(dy, dtype), group_type=2, per_token_scale=(sx := powers(3, 40)), **options)
        assert torch.equal(out, by_contraction(x, dy) * sx[..., None] * sw[:, None])

    @pytest.mark.parametrize("form", [packed, torch.clone])
    @pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 32)])
    def test_no_activation_scale(self, shape, form):
        out = grouped(*ones(E5M2, k=1), scale=form(torch.full(shape, 0.1)), output_dtype=FP32)
        assert (out == (0.1 if shape == (3, 32) and form is torch.clone else TENTH_IN_19_BITS)).all()

    def test_as_many_groups_as_rows(self):
        x, w = stored(torch.ones(2, 1), E4M3), stored(torch.ones(2, 1, 2), E4M3)
        options = {"scale": torch.full([2], 0.1), "output_dtype": FP32}
        flat, column = torch.tensor([1.0, 2]), torch.tensor([[1.0], [2]])
        assert torch.equal(grouped(x, w, [2, 2], per_token_scale=flat, **options)[:, 0], flat * 0.1)
        assert (grouped(x, w, [2, 2], per_token_scale=column, **options) == TENTH_IN_19_BITS).all()
        x = stored(torch.ones(4, 2), E4M3)
        with refused("as many groups as rows"):
            grouped(x.T, x, [2, 4], group_type=2, per_token_scale=flat, **options)

    @pytest.mark.parametrize("dtype", [E4M3, pytest.param(HIF8, marks=in_9_2)])
    def test_no_nz_weight(self, dtype):
        with refused("ND format"):
            scales = {"scale": torch.ones(3, 32), "per_token_scale": torch.ones(256)}
            grouped(*ones(dtype, nz=True), output_dtype=FP32, **scales)

    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    def test_blocks_by_rows(self, dtype):
        x, w, sx, sw = ints(256, 300), ints(3, 300, 140), powers(256, 3), powers(3, 3, 2)
        operands, options = (stored(x, dtype), stored(w, dtype, True)), {"per_token_scale": sx}
        out = grouped(*operands, scale=stored(sw, FP32, True), output_dtype=FP32, **options)
        assert torch.equal(out, by_rows(x * spread(sx, 1, 128, x), w * spread(sw, 128, 128, w)))

    def test_one_column_of_blocks_still_needs_transposed_strides(self):
        scales = {"scale": torch.ones(3, 2, 1), "per_token_scale": torch.ones(256, 2)}
        with refused("must have the strides of a transposed view"):
            grouped(*ones(E4M3, k=256, transposed=True), output_dtype=FP32, **scales)

    @pytest.mark.parametrize("dtype", [E4M3, HIF8])
    def test_blocks_by_contraction(self, dtype):
        x, dy, sx, sy = ints(256, 40), ints(256, 140), powers(5, 40), powers(5, 2)
        sx[[1, 4]] = sy[[1, 4]] = torch.nan  # rows that no group reads
        rows = [0] * 100 + [2] * 128 + [3] * 28
        options = {"scale": sy, "per_token_scale": sx.npu().T, "output_dtype": FP32}
        out = grouped(stored(x, dtype).T, stored(dy, dtype), group_type=2, **options)
        assert torch.equal(out, by_contraction(x * sx[rows], dy * spread(sy[rows], 1, 128, dy)))


def mx_rows(*shape):
    """Elements that every MX format holds, the scales of blocks along the last axis, and their product."""
    codes, powers = ints(*shape, top=1), torch.randint(-2, 3, (*shape[:-1], -(-shape[-1] // 64), 2))
    values = codes * spread(2.0 ** powers.flatten(-2), 1, 32, codes)
    return codes, (powers + 127).byte(), values


def plain(scales):
    """The scales of a weight's columns, laid out for an untransposed weight."""
    return scales.transpose(1, 2).clone(memory_format=torch.contiguous_format)


@on_950
class TestMx:
    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize(
        ("dtype", "nz"),
        [(E4M3, False), (E4M3, True), (E5M2, False), (E2M1, False)]
        + [pytest.param(dtype, True, marks=in_9_2) for dtype in (E2M1, E1M2)],
    )
    def test_by_rows(self, dtype, nz, transposed):
        (xq, xs, x), (wq, ws, w) = mx_rows(256, 160), mx_rows(3, 72, 160)
        options = {"scale": ws.npu().transpose(1, 2) if transposed else plain(ws), "per_token_scale": xs}
        tags = {"x_dtype": dtype, "weight_dtype": dtype} if dtype in (E2M1, E1M2) else {}
        out = grouped(stored(xq, dtype), stored(wq.mT, dtype, transposed, nz), **options, **tags, **MX)
        assert torch.equal(out, by_rows(x, w.mT))

    @pytest.mark.parametrize(
        ("dtype", "nz", "message"),
        [(E1M2, False, "needs an NZ weight"), pytest.param(E2M1, True, r"not in CANN 9\.0", marks=in_9_0)],
    )
    def test_mxfp4_refusals(self, dtype, nz, message):
        scales = {"scale": plain(mx_rows(3, 64, 64)[1]), "per_token_scale": mx_rows(256, 64)[1]}
        x, w = ones(dtype, 64, 64)
        with refused(message):
            grouped(
                x, to_nz(w.view(torch.int8)) if nz else w, x_dtype=dtype, weight_dtype=dtype, **scales, **MX
            )

    def test_w4a8(self):
        (xq, xs, x), (wq, ws, w), bias = mx_rows(256, 128), mx_rows(3, 64, 128), ints(3, 64)
        operands = stored(xq, E4M3), stored(wq.mT, E2M1, True, True, customize_dtype=E4M3, input_dtype=E2M1)
        options = {"antiquant_scale": ws.npu().transpose(1, 2), "per_token_scale": xs, "output_dtype": BF16}
        options |= {"weight_dtype": E2M1, "per_token_scale_dtype": E8M0}
        out = grouped(*operands, bias=bias.to(BF16), **options)
        assert torch.equal(out, (by_rows(x, w.mT) + bias[GROUP_OF_ROW]).to(BF16))
        with refused("group_list_type"):
            grouped(*operands, SPARSE, group_list_type=2, **options)

    def test_by_contraction(self):
        x, dy = ints(256, 40), ints(256, 24)
        sx, sy = (torch.randint(125, 130, (7, columns, 2)).byte() for columns in (40, 24))
        sx[[2, 6]] = sy[[2, 6]] = 255  # rows that no group reads
        blocks = torch.cat([torch.arange(100) // 32, 6 + torch.arange(156) // 32])
        fx, fy = (2.0 ** (s.transpose(1, 2).flatten(0, 1)[blocks] - 127.0) for s in (sx, sy))
        scales = {"scale": sy, "per_token_scale": sx.npu().transpose(0, 1)}
        out = grouped(stored(x, E4M3).T, stored(dy, E4M3), group_type=2, **scales, **MX)
        assert torch.equal(out, by_contraction(x * fx, dy * fy))

    @pytest.mark.parametrize(
        ("k", "mistake", "message"),
        [
            (128, torch.clone, "must have shape"),
            (128, plain, "a transposed view"),
            (64, plain, "dimension of 1"),
        ],
    )
    def test_an_untransposed_scale_is_refused(self, k, mistake, message):
        scales = {"scale": mistake(mx_rows(3, 32, k)[1]), "per_token_scale": mx_rows(256, k)[1]}
        with refused(message):
            grouped(*ones(E4M3, k, transposed=True), **scales, **MX)

    def test_no_tokens(self):
        (xq, xs, _), (wq, ws, _) = mx_rows(0, 128), mx_rows(3, 32, 128)
        out = grouped(
            stored(xq, E4M3), stored(wq.mT, E4M3), [0] * 3, scale=plain(ws), per_token_scale=xs, **MX
        )
        assert out.shape == (0, 32)


@before_950
def test_mx_needs_a_950():
    with refused("needs an Ascend 950"):
        grouped(*ones(E2M1), x_dtype=E2M1, weight_dtype=E2M1, output_dtype=FP32)
