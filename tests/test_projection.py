"""mx.project against float64 products of fake-quantized operands."""

import itertools
import weakref

import pytest
import torch

import mxarray as mx
from tests.transforms.helpers import (
    close,
    decoded,
    grouped_product,
    jit,
    normal,
    pull,
    same,
    saved_tensors,
    storage_bytes,
)

COUNTS = [5, 0, 35, 1]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SLOTS = list(itertools.product(["forward", "dgrad", "wgrad"], ["lhs", "rhs"]))
UNQUANTIZED = mx.Recipe(*[mx.Dot(None, None)] * 3)

dense_and_grouped = pytest.mark.parametrize("counts", [None, COUNTS], ids=["dense", "grouped"])
on_each_backend = pytest.mark.usefixtures("backend")


def operands(counts, x_dtype=torch.float32, w_dtype=torch.float32):
    w = normal(*([] if counts is None else [len(counts)]), 40, 35, seed=1, dtype=w_dtype)
    return normal(44, 40, dtype=x_dtype), w, normal(44, 35, seed=2, dtype=x_dtype)


def step(x, w, dy, counts, recipe=None, key=None):
    groups = None if counts is None else mx.Groups.from_counts(counts)
    return pull(lambda x, w: mx.project(x, w, groups, recipe, key), dy, x, w)


def oracle(x, w, dy, counts, recipe):
    def fake(quantizer, value, axis):
        return decoded(value if quantizer is None else quantizer(value, axis=axis, groups=None, key=None))

    def by_group(quantizer, value, axis=0):
        pieces = [value] if counts is None else value.split([*counts, len(value) - sum(counts)])
        return torch.cat([fake(quantizer, piece, axis) for piece in pieces])

    def product(a, b):
        return a @ b if counts is None else grouped_product(a, b, counts)

    return (
        product(by_group(recipe.forward.lhs, x, -1), fake(recipe.forward.rhs, w, -2)),
        product(by_group(recipe.dgrad.lhs, dy, -1), fake(recipe.dgrad.rhs, w, -1).mT),
        product(by_group(recipe.wgrad.lhs, x).mT, by_group(recipe.wgrad.rhs, dy)),
    )


def check(x, w, dy, counts, recipe):
    results = step(x, w, dy, counts, recipe)
    assert [result.dtype for result in results] == [x.dtype, x.dtype, w.dtype]
    for found, exact in zip(results, oracle(x, w, dy, counts, recipe), strict=True):
        close(found, exact)


def test_the_default_recipe_rounds_e4m3_scales_up_in_all_six_slots():
    for dot, side in SLOTS:
        assert getattr(getattr(mx.recipes.mxfp8, dot), side) == mx.Quantizer(mx.mxfp8, "round_up")
    same(step(*operands(COUNTS), COUNTS), step(*operands(COUNTS), COUNTS, mx.recipes.mxfp8))


@on_each_backend
@dense_and_grouped
@pytest.mark.parametrize(("x_dtype", "w_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_mxfp8(counts, x_dtype, w_dtype):
    check(*operands(counts, x_dtype, w_dtype), counts, mx.recipes.mxfp8)


@on_each_backend
@dense_and_grouped
@pytest.mark.parametrize("name", ["w4a8", "w4a8_block128", "mxfp4"])
@pytest.mark.parametrize(("k", "n"), [(192, 64), (41, 35)])
def test_every_recipe(counts, name, k, n):
    shapes = (44, k), (k, n) if counts is None else (len(counts), k, n), (44, n)
    check(
        *[normal(*shape, seed=i, dtype=torch.bfloat16) for i, shape in enumerate(shapes)],
        counts,
        getattr(mx.recipes, name),
    )


@on_each_backend
@dense_and_grouped
@pytest.mark.parametrize("name", ["fp8", "fp8_blockwise", "hif8", "int8"])
def test_recipes_with_float32_scales(counts, name):
    x, w, dy = operands(counts)
    for weights in (w, w.mT.contiguous().mT):
        check(x, weights, dy, counts, getattr(mx.recipes, name))


@on_each_backend
@dense_and_grouped
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(("dot", "side"), SLOTS)
def test_each_slot_reaches_its_own_operand(counts, flipped, dot, side):
    x, w, dy = operands(counts)
    recipe = UNQUANTIZED.replace(**{dot: mx.Dot(None, None).replace(**{side: mx.mxfp4})})
    check(x, w.mT.contiguous().mT if flipped else w, dy, counts, recipe)


@on_each_backend
@dense_and_grouped
def test_six_different_quantizers(counts):
    def fake_fp4(x, axis, groups, key):
        return mx.dequantize(mx.quantize(x, mx.mxfp4, axis, groups=groups))

    recipe = mx.Recipe(
        mx.Dot(mx.mxfp6_e2m3, mx.Format(mx.e2m1, 16)),
        mx.Dot(mx.Quantizer(mx.mxfp8_e5m2, "even", "away"), mx.mxint8),
        mx.Dot(fake_fp4, mx.mxfp6_e3m2),
    )
    check(*operands(counts), counts, recipe)


@on_each_backend
@dense_and_grouped
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_transposed_view_gives_the_same_bits(counts, dtype, backend):
    x, w, dy = operands(counts, dtype, dtype)
    view = w.mT.contiguous().mT
    results = step(x, view, dy, counts)
    # The reference leaves the order of a sum to the BLAS, which may choose it by the strides.
    (torch.testing.assert_close if backend == "reference" else same)(results, step(x, w, dy, counts))
    assert results[2].stride() == view.stride()


def test_a_quantizer_function_cannot_tell_how_the_weight_is_stored():
    def by_column(w, axis, groups, key):
        return w * torch.arange(w.shape[-1])

    x, w, dy = operands(None)
    recipe = UNQUANTIZED.replace(forward=mx.Dot(None, by_column), dgrad=mx.Dot(None, by_column))
    check(x, w.mT.contiguous().mT, dy, None, recipe)
    close(mx.project(x, mx.prepare(w.mT.contiguous().mT, recipe)), oracle(x, w, dy, None, recipe)[0])


@pytest.mark.parametrize("batch", [(), (2, 3), (0, 3)])
def test_dense_inputs_have_any_leading_axes(batch):
    x, w, dy = normal(*batch, 40), normal(40, 7, seed=1), normal(*batch, 7, seed=2)
    y, dx, dw = step(x.reshape(-1, 40), w, dy.reshape(-1, 7), None)
    same(step(x, w, dy, None), (y.reshape(dy.shape), dx.reshape(x.shape), dw))


def test_each_operand_has_a_key_of_its_own():
    keys = []

    def spy(x, axis, groups, key):
        keys.append(tuple(key.tolist()))
        return x

    for seed in (0, 0, 1):
        step(*operands(COUNTS), COUNTS, mx.Recipe(*[mx.Dot(spy, spy)] * 3), mx.random.key(seed))
    assert keys[:6] == keys[6:12]
    assert len(set(keys)) == 12
    same(step(*operands(COUNTS), COUNTS, key=mx.random.key(0)), step(*operands(COUNTS), COUNTS))


@pytest.mark.parametrize("stage", [lambda f: f, jit, mx.jit], ids=["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)], ids=["both", "dx", "dw"])
def test_only_the_quantized_operands_of_wanted_gradients_are_saved(stage, wanted):
    x = normal(512, 64, dtype=torch.bfloat16, grad=wanted[0])
    w = normal(4, 64, 96, seed=1, dtype=torch.bfloat16, grad=wanted[1])
    counts, dy = [100, 0, 400, 12], normal(512, 96, seed=2, dtype=torch.bfloat16)
    torch.compiler.reset()
    with saved_tensors() as saved:
        y = stage(mx.project)(x, w, mx.Groups.from_counts(counts))
    needed = wanted[0] * w.nbytes + wanted[1] * x.nbytes
    assert 0.5 * needed < storage_bytes(saved) <= 0.53 * needed
    y.backward(dy)
    for value, gradient in zip((x, w), step(x, w, dy, counts)[1:], strict=True):
        same(value.grad, gradient if value.requires_grad else None)


@dense_and_grouped
def test_the_inputs_are_not_kept_alive(counts):
    x, w, dy = operands(counts)
    copies = [value.requires_grad_() * 1 for value in (x, w)]
    storages = [weakref.ref(copy.untyped_storage()) for copy in copies]
    y = mx.project(*copies, None if counts is None else mx.Groups.from_counts(counts))
    del copies
    assert [storage() for storage in storages] == [None, None]
    y.backward(dy)
    same((x.grad, w.grad), step(x, w, dy, counts)[1:])


@dense_and_grouped
def test_the_output_may_be_changed_in_place(counts):
    x, w, dy = operands(counts)
    groups = None if counts is None else mx.Groups.from_counts(counts)
    found = pull(lambda x, w: mx.project(x, w, groups).mul_(2), dy, x, w)
    same(found, [2 * result for result in step(x, w, dy, counts)])


def weight_gradient(x, counts):
    """With a cotangent of ones, expanded from one element."""
    w = torch.ones(len(counts), 32, 8, requires_grad=True)
    mx.project(x, w, mx.Groups.from_counts(counts)).sum().backward()
    return w.grad


def by_expert(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None, None].expand(-1, 32, 8)


@on_each_backend
def test_an_empty_expert_gets_zeros_from_a_dirty_allocator():
    dirty = [torch.full((3, 32, 8), torch.nan) for _ in range(16)]
    del dirty
    same(weight_gradient(torch.ones(3, 32), [2, 0, 1]), by_expert(2, 0, 1))


@on_each_backend
def test_no_tokens():
    y, dx, dw = step(torch.ones(0, 32), torch.ones(2, 32, 8), torch.ones(0, 8), [0, 0])
    same((y, dx, dw), (torch.ones(0, 8), torch.ones(0, 32), by_expert(0, 0)))


@on_each_backend
def test_no_block_spans_two_experts():
    x = torch.ones(32, 32)
    x[:5] = 2**20
    same(weight_gradient(x, [5, 27]), by_expert(5 * 2**20, 27))


@on_each_backend
@pytest.mark.parametrize("tokens", [1, 133])
def test_odd_token_counts(tokens):
    same(weight_gradient(torch.ones(tokens, 32), [tokens]), by_expert(tokens))


@on_each_backend
@pytest.mark.parametrize("stage", [lambda f: f, mx.jit], ids=["eager", "inductor"])
def test_saturation(stage):
    recipe = UNQUANTIZED.replace(forward=mx.Dot(mx.mxfp8, None))
    run = stage(lambda x, w: mx.project(x, w, recipe=recipe))
    same(run(torch.tensor([[500.0, -511.0]]), torch.eye(2)), torch.tensor([[448.0, -448.0]]))


@on_each_backend
@pytest.mark.parametrize("recipe", [mx.recipes.mxfp8, UNQUANTIZED], ids=["mxfp8", "unquantized"])
def test_rows_past_the_last_group_have_no_effect(recipe):
    x, w, dy = operands(COUNTS)
    expected = step(x, w, dy, COUNTS, recipe)
    x[41:], dy[41:] = torch.nan, torch.inf
    y, dx, dw = step(x, w, dy, COUNTS, recipe)
    same((y, dx, dw), expected)
    assert not (y[41:].any() or dx[41:].any())


def test_meta_tensors_give_shapes():
    x, w, dy = (value.to("meta") for value in operands(COUNTS))
    assert [result.shape for result in step(x, w, dy, COUNTS)] == [dy.shape, x.shape, w.shape]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(4, 32).long()}, TypeError, "project: x must be float32"),
        ({"w": torch.ones(2, 32, 8).double()}, TypeError, "project: w must be float32"),
        ({"w": torch.ones(2, 8, 32)}, ValueError, r"pass w\.mT"),
        ({"w": torch.ones(3, 32, 8)}, ValueError, "each of the 2 groups, got 3"),
        ({"w": torch.ones(2, 32, 8, device="meta")}, ValueError, "x on cpu, w on meta"),
        ({"x": torch.ones(1, 4, 32)}, ValueError, r"with groups, needs x \[T, K\]"),
        ({"x": torch.ones(3, 32)}, ValueError, "must fit in the 3 rows"),
        ({"groups": None}, ValueError, "without groups"),
        ({"groups": [1, 3]}, TypeError, "from_counts"),
        ({"recipe": mx.mxfp8}, TypeError, r"mx\.recipes\.mxfp8"),
        ({"key": 0}, TypeError, r"mx\.random\.key"),
        (
            {"recipe": UNQUANTIZED.replace(forward=mx.Dot(lambda x, **_: x[:1], None))},
            TypeError,
            r"input's shape, \(4, 32\)",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    good = {"x": torch.ones(4, 32), "w": torch.ones(2, 32, 8), "groups": mx.Groups.from_counts([1, 3])}
    with pytest.raises(error, match=message):
        mx.project(**{**good, **changes})


def test_bad_recipes():
    with pytest.raises(TypeError, match="Dot: needs a Format"):
        mx.Dot("mxfp8", None)
    with pytest.raises(TypeError, match=r"dgrad must be an mx\.Dot"):
        mx.recipes.mxfp8.replace(dgrad=mx.mxfp8)
    with pytest.raises(TypeError, match="The fields are forward, dgrad, wgrad"):
        mx.recipes.mxfp8.replace(backward=None)
