"""Ordinary aten operators on the CANN double: what runs, where it runs, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests import cann
from tests.cann import aten, operators
from tests.cann.operators.table import ROWS

on_a2 = pytest.mark.chip("A2", "A3")
V, CPU = "vector", "aicpu"


def ones(dtype, *shape):
    return torch.ones(shape or (4, 6)).to(dtype).npu()


def npu(values, dtype=None):
    return torch.tensor(values, dtype=dtype).npu()


def unit(function, *args):
    with cann.record() as calls:
        function(*args)
    assert calls.aten and all(call.unit in (V, CPU) for call in calls.aten)
    return CPU if calls.aicpu else V


class TestAten:
    @pytest.mark.parametrize(
        "function",
        [
            lambda x: torch.where(x > 0, x, 0.5) * 2 + torch.arange(6, device=x.device),
            lambda x: torch.cat([x, x.T.contiguous().T]).index_select(0, x.argmax(0)),
            lambda x: (x.view(torch.int32) >> 23 & 0xFF | 1) % 7 // 2,
            lambda x: (x @ x.T).softmax(-1).to(torch.bfloat16),
            lambda x: torch.searchsorted(x[0].sort().values, x).cummax(1).values,
            lambda x: x.half().view(torch.uint8)[:, ::2].clone(),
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
        assert (torch.empty(64, device="npu").cpu().view(torch.uint8) == 0xFF).all()

    def test_device_generators(self):
        generator = torch.Generator("npu").manual_seed(1)
        first, second = (torch.rand(8, device="npu", generator=generator).tolist() for _ in range(2))
        assert second != first == torch.rand(8, device="npu", generator=generator.manual_seed(1)).tolist()

    def test_devices_do_not_mix(self):
        with pytest.raises(RuntimeError, match="one is on cpu"):
            torch.ones(2, device="npu") + torch.ones(2)


class TestTable:
    def test_every_row_is_an_operator_that_the_wheel_runs_on_the_device(self):
        found = set()
        for qualified in aten._native:
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            found.add(operators.key(name, overload))
        assert set(ROWS) <= found

    def test_no_arithmetic_in_float64_on_the_vector_cores_of_an_a2(self):
        vector = {key for key, row in ROWS.items() if row.units("A2", (9, 2)).get(torch.float64) == V}
        assert vector == {"cat", "masked_select", "stack", "tril", "triu"}


class TestUnits:
    @pytest.mark.parametrize(
        ("function", "dtype", "on_a2", "on_950"),
        [
            (lambda x: x * 3 + x, torch.int32, V, V),
            (lambda x: x + x, torch.int16, CPU, CPU),
            (lambda x: x + x, torch.float64, CPU, CPU),
            (lambda x: x // 16, torch.int64, V, V),
            (lambda x: x // 2.0, torch.float32, CPU, V),
            (lambda x: x << 1, torch.int32, CPU, CPU),
            (lambda x: x >> 1, torch.int32, CPU, V),
            (lambda x: x.__irshift__(1), torch.int32, CPU, V),
            (lambda x: x & x, torch.uint8, CPU, CPU),
            (lambda x: x & 15, torch.uint8, V, CPU),
            (lambda x: x & torch.tensor(15), torch.uint8, V, CPU),
            (lambda x: ~x, torch.int32, CPU, V),
            (lambda x: x > 0.5, torch.float32, V, V),
            (lambda x: x > 1000.1, torch.float32, CPU, V),
            (lambda x: x >= float("inf"), torch.float32, CPU, V),
            (lambda x: x < 1000.1, torch.float32, V, V),
            (lambda x: x.cumsum(0), torch.int32, CPU, V),
            (lambda x: x.cumsum(0, dtype=torch.int32), torch.int32, V, V),
            (lambda x: x.cummax(0), torch.int64, CPU, CPU),
            (lambda x: torch.searchsorted(x, x), torch.float32, CPU, CPU),
            (lambda x: x.sort(), torch.int64, CPU, V),
            (lambda x: F.pad(x, (0, 2)), torch.uint8, CPU, V),
            (lambda x: torch.full_like(x, 3), torch.uint8, CPU, CPU),
            (torch.zeros_like, torch.uint8, V, V),
            (lambda x: x[x[0]], torch.int32, V, V),
            (lambda x: x[x[:, :1], x[:1]], torch.int64, CPU, CPU),
            (lambda x: x.index_put_((x.repeat(5, 1).flatten(),), x[0].clone()), torch.int64, CPU, V),
            (lambda x: F.one_hot(x, 3), torch.int64, V, V),
            (lambda x: x.bool(), torch.uint8, CPU, V),
            (lambda x: torch.logical_and(x, x), torch.uint8, CPU, V),
            (lambda x: x.bfloat16(), torch.int16, CPU, V),
            (lambda x: x.T.contiguous(), torch.uint8, V, V),
            (lambda x: x[:1].expand(4, 6).contiguous(), torch.int16, CPU, CPU),
            (lambda x: x[:, :3].copy_(x[:, 3:].clone()), torch.uint8, V, V),
            (lambda x: x[::2, :3].view(2, 3, 1)[:, ::2].zero_(), torch.float32, CPU, V),
        ],
    )
    def test_by_chip(self, chip, function, dtype, on_a2, on_950):
        assert unit(function, ones(dtype)) == (on_950 if chip == "950" else on_a2)

    @pytest.mark.parametrize(
        ("function", "dtype"),
        [(lambda x: x | x, torch.uint8), (lambda x: torch.bucketize(x, x[0]), torch.float32)],
    )
    def test_by_release(self, chip, function, dtype):
        assert unit(function, ones(dtype)) == (V if chip == "950" and cann.release() >= (9, 2) else CPU)

    def test_a_large_gather_of_bytes(self, chip):
        x, index = ones(torch.uint8, 4_000_000), ones(torch.int64, 4000)
        assert unit(torch.gather, x, 0, index) == (V if chip == "950" else CPU)

    def test_dtypes_are_recorded(self, calls):
        x, index = ones(torch.bfloat16), npu([0], torch.int32)
        calls.clear()
        x.index_select(0, index).float()
        assert [call.dtypes for call in calls] == [
            (torch.bfloat16, torch.int32, torch.bfloat16),
            (torch.bfloat16, torch.float32),
        ]


class TestRefusals:
    def test_the_message_names_the_call_the_chip_and_the_file(self, chip):
        with pytest.raises(RuntimeError, match=rf"remainder.Scalar\(uint8\).*{chip}.*aclnn_remainder.cpp"):
            ones(torch.uint8) % 2

    @pytest.mark.parametrize(
        ("function", "dtype", "message"),
        [
            (torch.neg, torch.uint8, "would work in uint8"),
            (lambda x: x.masked_fill(x > 0, 0), torch.uint8, "would work in uint8"),
            (lambda x: x @ x.T, torch.int32, "would work in int32"),
            (lambda x: torch.arange(3, dtype=x.dtype, device=x.device), torch.int8, "would work in int8"),
            (lambda x: torch.stack([x, x]), torch.float8_e4m3fn, "would work in float8_e4m3fn"),
            (lambda x: x.int(), torch.float8_e4m3fn, "no cast from float8_e4m3fn to int32"),
            (lambda x: x.float(), torch.float8_e8m0fnu, "no cast from float8_e8m0fnu"),
            (lambda x: x.T.contiguous(), torch.float8_e8m0fnu, "cannot read float8_e8m0fnu"),
            (lambda x: x[0] >> x, torch.int32, "the shape and dtype of the result"),
            (lambda x: x << 40, torch.int32, "less than the width"),
            (lambda x: x * 2**25 % 3, torch.int32, "only up to 2"),
            (torch.atan, torch.float32, "no row"),
            (torch.frexp, torch.float32, "on the host"),
            (lambda x: x.copysign(x), torch.float32, "on the host"),
            (lambda x: x.index_reduce(0, x[:, 0].long(), x, "amax"), torch.float32, "on the host"),
            (lambda x: x.scatter(0, x.long(), 1, reduce="add"), torch.float32, "on the host"),
            (lambda x: x.scatter_reduce_(0, x.long(), x.clone(), "amax"), torch.float32, "to the host"),
        ],
    )
    @pytest.mark.filterwarnings("ignore:index_reduce")
    def test_on_every_chip(self, function, dtype, message):
        x = ones(dtype)
        with pytest.raises(RuntimeError, match=message):
            function(x)

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.to(torch.float8_e4m3fn),
            lambda x: x.int().max(0),
            lambda x: (x.int() * 2000).to(torch.int8),
        ],
    )
    def test_only_on_an_a2(self, chip, function):
        if chip == "950":
            function(ones(torch.float32))
        else:
            with pytest.raises(RuntimeError, match=chip):
                function(ones(torch.float32))

    def test_a_refused_call_writes_nothing(self):
        x = ones(torch.uint8, 2)
        with pytest.raises(RuntimeError):
            x.remainder_(1)
        assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("function", "waits"),
    [
        (lambda x: x[x > 0], True),
        (lambda x: x.index_put_((x[:, 0] > 0,), x[0].clone()), True),
        (lambda x: x.index_put_((x > 0,), x[0, 0].clone()), True),
        (lambda x: x.index_put_((x > 0,), torch.tensor(2)), False),
        (lambda x: x.masked_fill(x > 0, x[0, 0]), False),
        (lambda x: x[0].repeat_interleave(x[0]), True),
        (lambda x: x[0].repeat_interleave(x[0], output_size=6), False),
        (F.one_hot, True),
        (lambda x: F.one_hot(x, 2), False),
        (torch.histc, True),
        (lambda x: torch.histc(x, 2, 0, 1), False),
        (lambda x: x[0].bincount(), True),
    ],
)
def test_reads(calls, function, waits):
    function(ones(torch.int64))
    assert bool(calls.reads) == waits


class TestNumbers:
    def test_signbit_of_negative_zero(self, chip):
        reads_the_bit = chip == "950" and cann.release() >= (9, 2)
        assert npu([-0.0, -1.0, 0.0]).signbit().tolist() == [reads_the_bit, True, False]

    def test_division_by_a_number(self, chip):
        x = torch.arange(1.0, 100.0)
        assert not torch.equal(x / 7, x * (1 / 7))
        assert torch.equal((x.npu() / 7.0).cpu(), x * (1 / 7) if chip == "950" else x / 7)
        assert torch.equal(x.npu().div_(7.0).cpu(), (x.npu() / 7.0).cpu())
        for divisor in 7, npu(7.0):
            assert torch.equal((x.npu() / divisor).cpu(), x / 7)

    def test_an_a2_rounds_a_number_to_float16(self, chip):
        x = torch.arange(1.0, 100.0).half()
        factor = torch.tensor(0.1, dtype=torch.float32 if chip == "950" else torch.float16)
        assert torch.equal((x.npu() * 0.1).cpu(), (x.float() * factor).half())

    def test_an_a2_truncates_an_integer_quotient_in_float32(self, chip):
        quotient = torch.div(npu([2**24 + 1]), 1, rounding_mode="trunc")
        assert (quotient.dtype, quotient.item()) == (torch.int64, 2**24 + (chip == "950"))

    @on_a2
    def test_an_a2_compares_integers_with_a_number_in_int64(self):
        assert (npu([50], torch.uint8) < 300).item()

    def test_nan_casts_to_zero(self):
        assert npu([float("nan"), -1.9]).int().tolist() == [0, -1]

    def test_integers_wrap(self):
        x = torch.tensor([2**31 - 1, -(2**31), 123456789], dtype=torch.int32)
        assert torch.equal(((x.npu() * 40503 + 7) // 256 ^ -1).cpu(), (x * 40503 + 7) // 256 ^ -1)


@pytest.mark.parametrize(
    ("family", "dtype", "attention", "experts", "optimizer"),
    [
        ("GraniteMoe", torch.bfloat16, "sdpa", "grouped_mm", torch.optim.AdamW),
        ("Qwen3Moe", torch.float32, "eager", "eager", torch.optim.SGD),
        ("Mixtral", torch.bfloat16, "eager", "eager", torch.optim.AdamW),
    ],
)
def test_the_table_covers_a_training_step(family, dtype, attention, experts, optimizer):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        output_router_logits=True,
        attn_implementation=attention,
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).to("npu", dtype)
    model.set_experts_implementation(experts)
    tokens, steps = torch.randint(64, (2, 8), device="npu"), optimizer(model.parameters(), lr=0.01)
    before = model(tokens, labels=tokens).loss
    before.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    steps.step()
    assert model(tokens, labels=tokens).loss < before
