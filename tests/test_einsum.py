"""`einsum`, and the batched and quantized weights of `project`."""

import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal, varied

LENGTHS = {"b": 2, "h": 3, "t": 40, "s": 48, "d": 64, "n": 32}
KEY = mx.random.key(0)


@pytest.fixture(autouse=True)
def _without_kernels():
    with mx.backend("emulated"):
        yield


def operands(spec):
    return [varied(*[LENGTHS[label] for label in term]) for term in spec.partition("->")[0].split(",")]


def step(function, a, b):
    y, pullback = mx.vjp(function, a, b)
    return y, *pullback(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype))


def assert_near(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * float(wanted.detach().abs().max()))


SPECS = ["td,dn->tn", "bhtd,bhsd->bhts", "bthd,bshd->bhst", "bdht,hdn->nbt", "d,d->", "btd,nd->n", "dt,dn"]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("format", [None, mx.mxfp4, mx.nvfp4, mx.hif4, mx.per_axis(mx.int8)], ids=str)
def test_without_a_recipe_it_is_the_sum_of_the_decoded_operands(spec, format):
    given = plain = operands(spec)
    if format is not None:
        axes = [term.index("d") - len(term) for term in spec.partition("->")[0].split(",")]
        formats = [format if axis >= -2 else mx.mxfp8 for axis in axes]
        given = [mx.quantize(*each) for each in zip(plain, formats, axes, strict=True)]
        plain = [q.dequantize() for q in given]
    assert_near(
        step(lambda a, b: mx.einsum(spec, a, b), *given), step(lambda a, b: torch.einsum(spec, a, b), *plain)
    )


def test_each_product_is_quantized_along_its_own_summed_axis():
    def fake(x, axis):
        return mx.quantize(x, mx.mxfp4, axis).dequantize()

    q, k = operands("bthd,bshd")
    y, pullback = mx.vjp(lambda q, k: mx.einsum("bthd,bshd->bhts", q, k, mx.recipes.mxfp4), q, k)
    g = varied(*y.shape)
    expected = (
        torch.einsum("bthd,bshd->bhts", fake(q, 3), fake(k, 3)),
        torch.einsum("bhts,bshd->bthd", fake(g, 3), fake(k, 1)),
        torch.einsum("bthd,bhts->bshd", fake(q, 1), fake(g, 2)),
    )
    assert_near((y, *pullback(g)), expected)


@pytest.mark.parametrize("name", ["mxfp8", "fp8", "nvfp4", "quartet2"])
def test_with_a_recipe_it_is_project(name):
    recipe = getattr(mx.recipes, name)
    for spec in ("btd,dn->btn", "btd,bdn->btn"):
        x, w = operands(spec)
        expected = step(lambda x, w: mx.project(x, w, recipe=recipe, key=KEY), x, w)
        assert_equal(step(lambda x, w, spec=spec: mx.einsum(spec, x, w, recipe, KEY), x, w), expected)


@pytest.mark.parametrize("format", [mx.hif4, mx.nvfp4], ids=str)
def test_a_recipe_keeps_the_values_of_operands_that_have_its_format(format):
    recipe = mx.Recipe(*[mx.Dot(format, format)] * 3)
    for spec in ("td,sd->ts", "bthd,bshd->bhts"):
        a, b = (mx.quantize(x, format) for x in operands(spec))
        y, *gradients = step(lambda a, b, spec=spec: mx.einsum(spec, a, b, recipe), a, b)
        plain = step(lambda a, b, spec=spec: mx.einsum(spec, a, b, recipe), a.dequantize(), b.dequantize())
        assert_near((y, *gradients), (mx.einsum(spec, a, b), *plain[1:]))


def test_vmap_and_jit():
    def loss(a, b):
        return mx.einsum("htd,hsd->hts", a, b, mx.recipes.mxfp8).square().sum()

    a, b = operands("bhtd,hsd")
    gradient, b = mx.grad(loss, 1), mx.quantize(b, mx.mxfp8)
    batched = mx.jit(mx.vmap(gradient, (0, None)), backend="aot_eager")
    assert_near(batched(a, b), [gradient(example, b) for example in a])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mx.einsum(x, x, x), "spec must be a string"),
        (lambda x: mx.einsum("ij->j", x, x), "needs two operands"),
        (lambda x: mx.einsum("ii,ij->j", x, x), "once in each term"),
        (lambda x: mx.einsum("ij,jk->ik", x, x), "need one length"),
        (lambda x: mx.einsum("ij,kj->ik", x, x, key=KEY), "a key needs a recipe"),
        (lambda x: mx.einsum("ij,kj->ik", x, x, mx.mxfp8), "recipe must be one such as"),
        (lambda x: mx.einsum("ij,kj->ik", x, x, mx.recipes.fp8_static), "takes no variables"),
        (lambda x: mx.einsum("ij,ik->jk", x, mx.quantize(x, mx.mxfp8)), "b must be blocked .* axis=-2"),
        (lambda x: mx.project(x, varied(2, 32, 3)), "For experts, pass groups"),
        (lambda x: mx.project(x.expand(3, 4, 32), varied(2, 32, 3)), "batch dimensions are equal or 1"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(varied(4, 32))


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_a_batch_of_weights_is_a_loop(name):
    def one(x, w):
        return mx.project(x, w, recipe=getattr(mx.recipes, name))

    def loop(x, w):
        return torch.stack([one(*pair) for pair in zip(x, w, strict=True)])

    x, w = operands("bhtd,bhdn")
    assert_near(step(one, x[0], w[0]), step(loop, x[0], w[0]))
    assert_near(step(one, x, w[:, :1]), step(lambda x, w: loop(x, w[:, 0]), x, w[:, :1]))
    assert_near(step(one, x[0, :1], w[0]), step(lambda x, w: loop(x.expand(3, -1, -1), w), x[0, :1], w[0]))
    assert_equal(one(x, mx.prepare(w[0], getattr(mx.recipes, name))), one(x, w[0]))
    assert [g.shape for g in step(one, x[:0], w[:0])] == [(0, 3, 40, 32), (0, 3, 40, 64), (0, 3, 64, 32)]


@pytest.mark.parametrize("name", mx.recipes.__all__)
def test_a_quantized_weight_in_another_format_stands_for_its_values(name):
    def run(x, w):
        return mx.project(x, w, mx.Groups.from_counts([7, 33]), getattr(mx.recipes, name), KEY)

    x, w = operands("td,bnd")
    q = mx.quantize(w, mx.mxint8).mT
    assert_near(step(run, x, q), step(run, x, q.dequantize()))


@pytest.mark.parametrize(
    ("format", "recipe"), [(mx.hif4, mx.recipes.hif4), (mx.nvfp4, None)], ids=["hif4", "default"]
)
def test_a_quantized_weight_is_not_quantized_again_for_the_forward_product(format, recipe):
    def run(x, w):
        return mx.project(x, w, recipe=recipe, key=KEY)

    x, w = (t.bfloat16() for t in operands("td,dn"))
    q, inputs = mx.quantize(w, format, -2), (recipe or mx.recipes.mxfp8).forward.lhs
    assert_equal(step(run, x, q), (mx.matmul(inputs(x), q), *step(run, x, q.dequantize())[1:]))


def test_a_tiled_weight_is_saved_without_a_copy():
    x, w = operands("td,dn")
    q, saved = mx.quantize(w, mx.nvfp4_2d, -2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        mx.project(x.requires_grad_(), q, recipe=mx.recipes.nvfp4, key=KEY)
    assert q.data.data_ptr() in saved


def test_learned_scales_get_gradients_beside_a_batch_of_quantized_weights():
    learned = mx.Learned(mx.per_tensor(mx.int4))
    recipe, (x, w) = mx.Recipe.forward_only(learned, learned), operands("btd,bdn")
    q = mx.quantize(w, mx.mxfp8, -2)
    gradient = mx.grad(lambda w, v: mx.project(x, w, recipe=recipe, variables=v).square().sum(), (0, 1))
    variables = mx.init(recipe, x, q)
    (dq, found), (dw, expected) = gradient(q, variables), gradient(q.dequantize(), variables)
    assert_equal((dq, found.params), (dw, expected.params))
    assert all(value.all() for own in found.params.values() for value in own.values())
