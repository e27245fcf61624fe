"""`dispatch` and `combine` against a dense sum over all experts in float64."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree

import mxarray as mx

COUNT = 5


def problem(tokens=9, k=3, low=-2):
    experts = torch.randint(low, COUNT + (low < 0), (tokens, k))
    return torch.randn(tokens, 8), torch.randn(COUNT, 8, 6), torch.rand(tokens, k), experts


def layer(x, w, weights, experts):
    rows, routing = mx.dispatch(x, experts, COUNT)
    return mx.combine(mx.grouped_matmul(rows, w, routing.groups), routing, weights)


def dense_layer(x, w, weights, experts):
    chosen = (experts[..., None] == torch.arange(COUNT)).double()
    return torch.einsum("tk,ekn,tc,tce->tn", x.double(), w.double(), weights.double(), chosen).float()


def gradients(function):
    return mx.value_and_grad(lambda *args: function(*args).sin().sum(), argnums=(0, 1, 2))


def test_rows_are_sorted_stably_and_dropped_ones_come_last():
    x = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    rows, routing = mx.dispatch(x, torch.tensor([[2, 0], [-1, 2], [0, 4], [2, 2]]), 4)
    assert rows.flatten().tolist() == [1, 3, 1, 2, 4, 4, 0, 0]
    assert repr(routing) == "Routing(Groups(counts=[2, 0, 4, 0]))"
    copy = _pytree.tree_map(torch.clone, routing)
    assert mx.combine(rows, copy).flatten().tolist() == [2, 2, 3, 8]


@pytest.mark.parametrize("shape", [(9, 3, 0), (9, 3, -2), (40, 1, -2), (0, 2, 0)])
def test_a_layer_and_its_gradients_match_the_dense_sum(shape):
    *floats, experts = problem(*shape)
    expected = gradients(dense_layer)(*floats, experts)
    assert_close(gradients(layer)(*floats, experts), expected, atol=1e-4, rtol=1e-4)
    y = layer(*[t.requires_grad_() for t in floats], experts)
    assert_close(torch.autograd.grad(y.sin().sum(), floats), expected[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_one_choice_needs_no_second_axis(dtype):
    x, weights = torch.randn(3, 4), torch.rand(3)
    rows, routing = mx.dispatch(x, torch.tensor([200, 0, 7], dtype=dtype), 300)
    assert torch.equal(rows, x[[1, 2, 0]])
    assert torch.equal(mx.combine(rows, routing, weights), x * weights[:, None])


def test_garbage_of_dropped_choices_goes_nowhere():
    x = torch.tensor([[1.0], [torch.nan]], requires_grad=True)
    rows, routing = mx.dispatch(x, torch.tensor([[0, -1], [1, -5]]), 1)
    dirty = torch.tensor([[2.0], [torch.nan], [torch.inf], [torch.nan]], requires_grad=True)
    assert rows.flatten().tolist() == [1, 0, 0, 0]
    assert torch.autograd.grad(rows, x, dirty.detach())[0].tolist() == [[2], [0]]
    weights = torch.tensor([[3.0, torch.nan], [torch.inf, 1.0]], requires_grad=True)
    y = mx.combine(dirty, routing, weights)
    y.backward(torch.tensor([[1.0], [torch.nan]]))
    assert y.tolist() == [[6], [0]]
    assert dirty.grad.flatten().tolist() == [3, 0, 0, 0]
    assert weights.grad.tolist() == [[2, 0], [0, 0]]


def test_sums_are_rounded_once():
    x = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    rows, routing = mx.dispatch(x, torch.arange(5)[None], 5)
    terms = torch.tensor([[256.0], [1], [1], [1], [1]], dtype=torch.bfloat16)  # 256 + 1 is 256 in bfloat16
    expected = torch.tensor([[260.0]], dtype=torch.bfloat16)
    for result in (
        mx.combine(terms, routing),
        mx.combine(terms, routing, torch.ones(1, 5)),
        torch.autograd.grad(rows, x, terms)[0],
    ):
        assert_close(result, expected, atol=0, rtol=0)


@pytest.mark.parametrize("axes", [(0, None, 0, 0), (0, None, None, None), (None, None, None, 0)])
def test_vmap_of_grad_matches_a_loop(axes):
    first, second = problem(), problem()
    second = [a if axis is None else b for a, b, axis in zip(first, second, axes, strict=True)]
    args = [
        a if axis is None else torch.stack([a, b]) for a, b, axis in zip(first, second, axes, strict=True)
    ]
    looped = _pytree.tree_map(lambda *t: torch.stack(t), gradients(layer)(*first), gradients(layer)(*second))
    assert_close(mx.vmap(gradients(layer), axes)(*args), looped)


def test_one_graph_serves_every_routing_and_still_checks_ids():
    compiled = mx.jit(gradients(layer), backend="aot_eager")
    compiled(*problem())
    with torch.compiler.set_stance("fail_on_recompile"):
        for args in (problem(), problem(low=0)):
            assert_close(compiled(*args), gradients(layer)(*args))
        with pytest.raises(ValueError, match="below the count, 5, got 6"):
            compiled(*args[:3], torch.full((9, 3), 6))


def test_a_routing_leaves_and_enters_compiled_code():
    x, _, weights, experts = problem(low=0)
    rows, routing = mx.jit(lambda x, e: mx.dispatch(x, e, COUNT), backend="aot_eager")(x, experts)
    y = mx.jit(lambda *args: mx.combine(*args), backend="aot_eager")(rows, routing, weights)
    assert_close(y, x * weights.sum(1, keepdim=True))


def test_nothing_is_read_from_a_device():
    x, _, weights, experts = (t.to("meta") for t in problem())
    rows, routing = mx.dispatch(x.requires_grad_(), experts, COUNT)
    mx.combine(rows, routing, weights.requires_grad_()).sum().backward()
    assert (x.grad.shape, weights.grad.shape, len(routing.groups)) == (x.shape, weights.shape, COUNT)


def test_bad_arguments():
    x, _, weights, experts = problem()
    rows, routing = mx.dispatch(x, experts, COUNT)
    for call, error, message in [
        (lambda: mx.dispatch(x, experts + 9, COUNT), ValueError, "below the count"),
        (lambda: mx.dispatch(x, weights, COUNT), TypeError, "tensor of integers"),
        (lambda: mx.dispatch(x[None], experts, COUNT), ValueError, "flatten"),
        (lambda: mx.dispatch(x, experts[1:], COUNT), ValueError, r"\(9, 8\) and \(8, 3\)"),
        (lambda: mx.dispatch(x, experts[:, :0], COUNT), ValueError, "k at least 1"),
        (lambda: mx.dispatch(x, experts, 0), ValueError, "at least 1, got 0"),
        (lambda: mx.dispatch(x, experts.to("meta"), COUNT), ValueError, "one device"),
        (lambda: mx.combine(rows, routing.groups), TypeError, "second result"),
        (lambda: mx.combine(rows[1:], routing), ValueError, "Keep every row"),
        (lambda: mx.combine(rows, routing, weights[:, 0]), ValueError, "shape of the choices"),
        (lambda: mx.combine(rows, routing, weights[..., None]), ValueError, "shape of the choices"),
    ]:
        with pytest.raises(error, match=message):
            call()
