"""What each of two ranks runs. Both make all the data from one seed, so each can play the single process."""

import contextlib
import copy
import datetime
import itertools
import json
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import mxarray as mx
from tests.distributed import optimizer_ranks

CASES = []
FP8 = mx.recipes.mxfp8.forward.lhs
PLAIN = mx.Recipe(*[mx.Dot(None, None)] * 3)
WIDTH, EXPERTS = 64, 4


def case(function):
    CASES.append(function)
    return function


def mine(x, sizes=None):
    return (x.chunk(2) if sizes is None else x.split(sizes))[dist.get_rank()]


def leaves(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


@contextlib.contextmanager
def bytes_sent():
    """The size of each tensor handed to torch.distributed, on leaving."""
    sizes = []
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        yield sizes
    sizes += [call.args[1].nbytes for call in spy.call_args_list]


@case
def all_to_all_moves_values_exactly_and_gradients_back():
    rank = dist.get_rank()
    formats = [mx.mxfp8, mx.mxfp4, mx.mxfp6_e2m3, mx.nvfp4, mx.per_tensor(mx.e4m3), mx.per_axis(mx.int8)]
    makers = [
        lambda x, _: x,
        *[lambda x, _, f=f: mx.quantize(x, f) for f in formats],
        *[lambda x, groups, f=f: mx.quantize(x, f, groups=groups) for f in formats[3:5]],
        lambda x, _: mx.quantize(x, mx.per_axis(mx.int8), symmetric=False),
        lambda x, _: mx.to_scale_layout(mx.to_layout(mx.quantize(x, mx.mxfp8), mx.NZ), "paired"),
    ]

    def decoded(value):
        return value if isinstance(value, torch.Tensor) else mx.dequantize(value)

    for counts in ([[3, 0, 2, 1], [1, 4, 0, 2]], [[0, 0, 0, 0], [0, 0, 5, 2]]):
        groups = [mx.Groups.from_counts(c) for c in counts]
        for make in makers:
            xs = leaves(torch.randn(sum(counts[0]), 45), 100 * torch.randn(9, 45))
            sent = [make(x, g) for x, g in zip(xs, groups, strict=True)]
            received, arrived = mx.distributed.all_to_all(sent[rank], groups[rank])
            pieces = [decoded(s)[: sum(c)].split(c) for s, c in zip(sent, counts, strict=True)]
            expected = [*pieces[0][2 * rank : 2 * rank + 2], *pieces[1][2 * rank : 2 * rank + 2]]
            assert type(received) is type(sent[rank])
            assert arrived.counts.tolist() == [len(piece) for piece in expected]
            assert torch.equal(decoded(received), torch.cat(expected))
            own = torch.cat(pieces[rank]).detach()
            assert torch.equal(decoded(mx.distributed.all_to_all(received, arrived)[0]), own)
            (decoded(received).square().sum() / 2).backward()
            assert torch.equal(xs[rank].grad[: len(own)], own)
            assert not xs[rank].grad[len(own) :].any()
    ids, _ = mx.distributed.all_to_all(torch.arange(2) + 10 * rank, mx.Groups.from_counts([1, 1]))
    assert ids.tolist() == [rank, 10 + rank]


def rounded(x):
    return mx.dequantize(FP8(x))


def one_process(x, w, weights, experts, recipe, quantized):
    rows, routing = mx.dispatch(x, experts, EXPERTS)
    out = mx.project(rounded(rows) if quantized else rows, w, routing.groups, recipe)
    if quantized:
        out.register_hook(rounded)
    return mx.combine(out, routing, weights)


def two_ranks(x, w, weights, experts, recipe=PLAIN, quantizer=None, key=None):
    rows, routing = mx.distributed.dispatch(x, experts, EXPERTS, quantizer=quantizer, key=key)
    out = mx.project(rows, w, routing.groups, recipe)
    return mx.distributed.combine(out, routing, weights, grad_quantizer=quantizer, key=key)


def problem(tokens, ids=(-1, EXPERTS + 1), dtype=torch.float32):
    x, w = torch.randn(tokens, WIDTH, dtype=dtype), torch.randn(EXPERTS, WIDTH, 32, dtype=dtype)
    return x, w, torch.rand(tokens, 2), torch.randint(*ids, (tokens, 2))


def share(x, w, weights, experts, sizes=None):
    return *leaves(mine(x, sizes), mine(w), mine(weights, sizes)), mine(experts, sizes)


@case
def experts_match_one_process():
    for sizes, ids, dtype in [
        ([37, 50], (-1, 5), torch.float32),  # some choices are dropped
        ([37, 50], (0, 4), torch.bfloat16),
        ([20, 9], (0, 2), torch.float32),  # rank 1 gets nothing
        ([0, 30], (0, 4), torch.float32),  # rank 0 sends nothing
        ([30, 0], (0, 2), torch.float32),  # rank 1 does neither
        ([0, 0], (0, 4), torch.float32),
    ]:
        *floats, experts = problem(sum(sizes), ids, dtype)
        dy = torch.randn(sum(sizes), 32, dtype=dtype)
        for recipe, quantizer in ((PLAIN, None), (mx.recipes.mxfp8, None), (mx.recipes.mxfp8, FP8)):
            whole, part = leaves(*floats), share(*floats, experts, sizes)
            expected = one_process(*whole, experts, recipe, quantizer is not None)
            found = two_ranks(*part, recipe, quantizer)
            expected.backward(dy)
            found.backward(mine(dy, sizes))
            assert_close(found, mine(expected, sizes))
            for a, b, split in zip(part[:3], whole, (sizes, None, sizes), strict=True):
                assert_close(a.grad, mine(b.grad, split))


@case
def the_recipes_own_quantizer_adds_no_error_to_results_or_input_gradients():
    part, dy = share(*problem(64)), torch.randn(32, 32)
    ys = [two_ranks(*part, mx.recipes.mxfp8, quantizer) for quantizer in (None, FP8)]
    assert torch.equal(*ys)
    assert torch.equal(*[torch.autograd.grad(y, part[0], dy)[0] for y in ys])


@case
def stochastic_nvfp4_travels_both_ways():
    part, dy = share(*problem(64)), torch.randn(32, 32)
    noisy = mx.Quantizer(mx.nvfp4, rounding="stochastic")
    ys = two_ranks(*part), two_ranks(*part, PLAIN, noisy, mx.random.key(dist.get_rank()))
    for exact, found in zip(*[(y, *torch.autograd.grad(y, part[:3], dy)) for y in ys], strict=True):
        assert 0.05 < (found - exact).norm() / exact.norm() < 0.3


@case
def grad_and_compile_agree_with_autograd():
    part = share(*problem(16))

    def loss(*args):
        return two_ranks(*args, mx.recipes.mxfp8, FP8).square().sum()

    expected = torch.autograd.grad(loss(*part), part[:3])
    assert_close(mx.grad(loss, (0, 1, 2))(*part), expected)
    assert_close(torch.autograd.grad(torch.compile(loss, backend="aot_eager")(*part), part[:3]), expected)


@case
def mxfp8_sends_at_most_053_of_bfloat16():
    x = torch.randn(128, 256, dtype=torch.bfloat16, requires_grad=True)
    experts, totals = torch.randperm(256).view(128, 2) % EXPERTS, []  # as many rows arrive as leave
    for quantizer in (None, mx.mxfp8):
        with bytes_sent() as tokens:
            rows, routing = mx.distributed.dispatch(x, experts, EXPERTS, quantizer=quantizer)
        (cut,) = leaves(rows)
        with bytes_sent() as results:
            y = mx.distributed.combine(cut, routing, grad_quantizer=quantizer)
        with bytes_sent() as result_gradients:
            y.sum().backward()
        with bytes_sent() as token_gradients:
            rows.backward(cut.grad)
        totals.append([sum(sizes) for sizes in (tokens, results, result_gradients, token_gradients)])
    full, small, header = 2 * x.nbytes, 2 * x.nbytes * 33 // 64, 8 * (EXPERTS + 2)
    assert totals == [[full + header, full, full, full], [small + header, full, small, full]]
    assert small + header <= 0.53 * full


@case
def a_subgroup_leaves_other_ranks_out():
    alone = dist.new_group([1])
    x, _, weights, experts = problem(8, (0, 4))
    if dist.get_rank() == 1:
        rows, routing = mx.distributed.dispatch(x, experts, EXPERTS, process_group=alone)
        assert_close(mx.distributed.combine(rows, routing, weights), x * weights.sum(1, keepdim=True))
    else:
        with pytest.raises(ValueError, match="not in process_group"):
            mx.distributed.dispatch(x, experts, EXPERTS, process_group=alone)


@case
def mistakes_raise_on_both_ranks():
    x, _, _, experts = problem(32)
    first, halves = dist.get_rank() == 0, mx.Groups.from_counts([16, 16])
    send, noisy = mx.distributed.all_to_all, mx.Quantizer(mx.mxfp8, rounding="stochastic")
    rows, routing = mx.distributed.dispatch(*leaves(x), experts, EXPERTS)
    for call, message in [
        (lambda: send(mx.quantize(x, mx.mxfp8 if first else mx.mxfp8_e5m2), halves), "same kind of rows"),
        (lambda: send(x.clone().requires_grad_(first), halves), "same kind of rows"),
        (lambda: send(x, mx.Groups.from_counts([1, 2, 3])), "each of 2 ranks, got 3"),
        (lambda: send(x, mx.Groups.from_counts([30, 30])), "fit in the 32 rows"),
        (lambda: send(x, [16, 16]), "must be an mx.Groups"),
        (lambda: send(mx.quantize(x, mx.mxfp8, axis=0), halves), "blocks along axis -1"),
        (lambda: send(mx.quantize(x, mx.nvfp4_2d), halves), "no tiles"),
        (lambda: send(FP8(x, groups=mx.Groups.from_counts([2, 30])), halves), "was quantized with"),
        (lambda: mx.distributed.dispatch(x, experts, 5), "equally many experts"),
        (lambda: mx.distributed.combine(rows, routing, grad_quantizer=mx.nvfp4_2d), "without tiles"),
        (lambda: mx.distributed.combine(rows, routing.groups), "second result"),
        (lambda: mx.distributed.combine(rows, routing, grad_quantizer=noisy), "needs a key"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


class Block(torch.nn.Module):
    """Each of the three ways to make a module."""

    def __init__(self, recipe):
        super().__init__()
        self.first = mx.nn.Linear(WIDTH, 32, recipe=recipe)
        self.experts = mx.nn.GroupedLinear(EXPERTS, 32, 32, recipe=recipe)
        self.last = mx.nn.convert(torch.nn.Sequential(torch.nn.Linear(32, 16)), recipe)

    def forward(self, x, experts):
        rows, routing = mx.dispatch(self.first(x), experts, EXPERTS)
        return self.last(mx.combine(self.experts(rows, routing.groups), routing)).square().mean()


def seeded(model, batch, seed):
    torch.manual_seed(seed)  # the modules draw their keys from torch's generator
    return model(*batch)


def check_data_parallel(wrap, whole):
    """One process takes the two ranks' batches in turn."""
    for recipe in (mx.recipes.mxfp8, mx.recipes.nvfp4):
        torch.manual_seed(0)
        model = Block(recipe)
        replicas = [copy.deepcopy(model) for _ in range(2)]
        model = wrap(model)
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, *replicas)]
        for step in range(3):
            torch.manual_seed(100 + step)
            # In the second step, rank 1 uses only one expert.
            batches = [
                (torch.randn(40, WIDTH), torch.randint(n, (40, 2))) for n in (4, 1 if step == 1 else 4)
            ]
            losses = [seeded(replicas[rank], batches[rank], 2 * step + rank) for rank in range(2)]
            loss = seeded(model, batches[dist.get_rank()], 2 * step + dist.get_rank())
            assert_close(loss, losses[dist.get_rank()])
            loss.backward()
            sum(losses).backward()
            for p, a, b in zip(*[m.parameters() for m in (model, *replicas)], strict=True):
                a.grad = b.grad = (a.grad + b.grad) / 2
                assert a.grad.any()
                assert_close(whole(p.grad), a.grad)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for p, a in zip(model.parameters(), replicas[0].parameters(), strict=True):
            assert_close(whole(p), a)


@case
def ddp_matches_one_process():
    check_data_parallel(torch.nn.parallel.DistributedDataParallel, lambda tensor: tensor)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (model.first, model.experts, model.last, model):
        fully_shard(module, mesh=mesh)
    return model


@case
def fsdp2_matches_one_process():
    check_data_parallel(sharded, lambda tensor: tensor.full_tensor())


class Average(mx.Adaptive):
    def init(self, x, site):
        return {"gain": torch.ones(site.batch)}, {"mean": torch.zeros_like(x)}

    def apply(self, x, params, state, site):
        return site.quantize(x * site.spread(params["gain"]), mx.mxfp8), {"mean": state["mean"] + x}


def check_adaptive(wrap, whole):
    """One process takes both batches in one backward pass, so each layer combines two uses."""
    delayed = mx.Delayed(mx.per_tensor(mx.e4m3), history=2)
    forward = mx.Dot(mx.Learned(mx.per_tensor(mx.int8)), Average())
    alone = mx.nn.convert(Block(PLAIN), mx.Recipe(forward, mx.Dot(None, delayed), mx.Dot(delayed, None)))
    model = wrap(copy.deepcopy(alone))
    mx.nn.share_state(alone, None)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, alone)]
    for ids in (
        [(0, 2), (1, 3)],
        [(0, 4), (0, 1)],
        [(0, 4), (0, 4)],
    ):  # some experts work on one rank or none
        batches = [
            (torch.randn(40, WIDTH) * (1 + rank), torch.randint(*ids[rank], (40, 2))) for rank in (0, 1)
        ]
        model(*batches[dist.get_rank()]).backward()
        (sum(alone(*batch) for batch in batches) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for found, expected in zip(model.state_dict().values(), alone.state_dict().values(), strict=True):
            assert_close(whole(found), expected)
    assert alone.experts.variables.wgrad_lhs.history.all()


@case
def ddp_ranks_agree_on_adaptive_state():
    check_adaptive(torch.nn.parallel.DistributedDataParallel, lambda tensor: tensor)


@case
def fsdp2_ranks_agree_on_adaptive_state():
    check_adaptive(sharded, lambda tensor: getattr(tensor, "full_tensor", lambda: tensor)())


@case
def tensor_parallel_layers_match_one_process():
    mesh, plan = init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "1": RowwiseParallel()}
    recipes = [getattr(mx.recipes, name) for name in ("mxfp4", "fp8", "int8", "fp8_blockwise", "nvfp4_w4a4")]
    for recipe, width in itertools.product(recipes, [256, 80]):
        model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.Linear(width, 32))
        whole, x = mx.nn.convert(model, recipe), torch.randn(2, 9, 64, requires_grad=True)
        cut = parallelize_module(mx.nn.convert(copy.deepcopy(model), recipe), mesh, plan)
        cut_first = mx.nn.convert(parallelize_module(copy.deepcopy(model), mesh, plan), recipe)
        results = []
        for each in (whole, cut, cut_first):
            y = each(x)
            gradients = torch.autograd.grad(y, [x, *each.parameters()], torch.arange(32.0).expand_as(y))
            results.append([y, *(getattr(g, "full_tensor", lambda g=g: g)() for g in gradients)])
        torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-4)
    frozen = mx.nn.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)), mx.recipes.mxfp4, frozen=True)
    with pytest.raises(ValueError, match="must not be frozen"):
        parallelize_module(frozen, mesh, {"0": ColwiseParallel()})(torch.ones(1, 32))


@case
def a_sharded_optimizer_matches_one_process_and_resumes():
    optimizer_ranks.match_and_resume(Path(sys.argv[1]))


@case
def the_script_in_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs" / "experts.md").read_text("utf-8")
    (script,) = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    namespace = {}
    with mock.patch.object(dist, "init_process_group"), mock.patch.object(dist, "destroy_process_group"):
        exec(script, namespace)
    assert namespace["layer"].weight.grad.any()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    passed = []
    for function in CASES:
        torch.manual_seed(0)
        function()
        passed.append(function.__name__)
    (Path(sys.argv[1]) / f"{dist.get_rank()}.json").write_text(json.dumps(passed))
    dist.barrier()
    dist.destroy_process_group()
