"""A chosen weight is multiplied in low precision however the model reaches it, or the user is told."""

import copy
import functools
import pickle
import threading

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations, parametrize, prune
from transformers.pytorch_utils import Conv1D

import mxarray as mx
from tests.transforms.helpers import same

pytestmark = pytest.mark.filterwarnings("error:nn.convert")

EXACT = mx.Recipe(*[mx.Dot(None, None)] * 3)
X = torch.ones(2, 32)
frozen_or_not = pytest.mark.parametrize("frozen", [False, True])


def elevens(cls=torch.nn.Linear):
    """A row of ones gives 35.2, and under MXFP4 32."""
    layer = cls(32, 32, bias=False)
    torch.nn.init.constant_(layer.weight, 1.1)
    return layer


def check(model, frozen, **options):
    low = mx.nn.convert(model, mx.recipes.mxfp4, frozen=frozen, **options)
    assert (low(X) == 32).all()
    torch.testing.assert_close(model(X).unique(), torch.tensor([35.2]))
    return low


class Parent(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.a, self.b, self.use = elevens(), elevens(), use

    def forward(self, x):
        return self.use(self, x)


USES = {
    "linear": lambda m, x: F.linear(x, m.a.weight),
    "keywords": lambda m, x: F.linear(input=x, weight=m.a.weight, bias=None),
    "matmul": lambda m, x: x @ m.a.weight.T,
    "on the left": lambda m, x: m.a.weight @ x.T[None],
    "other axis": lambda m, x: x.mm(m.a.weight),
    "vector": lambda m, x: m.a.weight.mv(x[0]),
    "cast": lambda m, x: F.linear(x, m.a.weight.bfloat16().float().to(x.dtype) * 0 + m.a.weight),
    "einsum": lambda m, x: torch.einsum("tk,nk->tn", x, m.a.weight),
    "heads": lambda m, x: torch.einsum("tk,hdk->thd", x, m.a.weight.view(4, 8, 32)),
    "addmm": lambda m, x: torch.addmm(x, x, m.a.weight.t(), beta=0),
    "bmm": lambda m, x: torch.bmm(x[:, None], m.a.weight.view(2, 16, 32).transpose(1, 2)),
    "fused": lambda m, x: F.linear(x, torch.cat([m.a.weight, m.b.weight])),
    "slice": lambda m, x: F.linear(x, m.a.weight[:8]),
    "masked": lambda m, x: F.linear(x, m.a.weight * torch.ones(32, 32)),
}


@frozen_or_not
@pytest.mark.parametrize("use", USES)
def test_a_parent_that_reads_the_weight(use, frozen):
    check(Parent(USES[use]), frozen)


@pytest.mark.parametrize("use", USES)
def test_an_unquantized_recipe_keeps_values_and_gradients(use):
    model, x = Parent(USES[use]), torch.randn(2, 32, requires_grad=True)
    torch.nn.init.normal_(model.a.weight)
    results = [m(x) for m in (model, mx.nn.convert(model, EXACT), mx.nn.convert(model, EXACT, frozen=True))]
    torch.testing.assert_close(results[1:], [results[0]] * 2)
    gradients = [torch.autograd.grad(y.square().sum(), [x, model.a.weight]) for y in results[:2]]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@frozen_or_not
@pytest.mark.parametrize("use", USES)
def test_a_parent_compiles_into_one_graph(use, frozen):
    torch.compiler.reset()
    model = Parent(lambda m, x: USES[use](m, x.to(m.b.weight.dtype)))
    low = mx.nn.convert(model, mx.recipes.mxfp4, frozen=frozen)
    assert (torch.compile(low, backend="aot_eager", fullgraph=True)(X) == 32).all()


@pytest.mark.parametrize("is_subclass", [False, True])
def test_compiled_attention_is_quantized(is_subclass):
    layer, x = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    if is_subclass:
        layer.self_attn = type("Own", (torch.nn.MultiheadAttention,), {})(32, 2, batch_first=True)
    low = mx.nn.convert(layer, mx.recipes.mxfp4)
    with torch.no_grad():
        torch.testing.assert_close(
            torch.compile(low, backend="aot_eager", fullgraph=not is_subclass)(x), low(x)
        )


@frozen_or_not
def test_a_use_that_is_no_matrix_product_is_named(frozen):
    low = mx.nn.convert(
        Parent(lambda m, x: (x[:, None] * m.b.weight).sum(-1)), mx.recipes.mxfp4, frozen=frozen
    )
    with pytest.warns(UserWarning, match="b goes into mul, which is not in low precision"):
        low(X)


def test_penalties_writes_and_mxarrays_own_functions_see_the_float_weight():
    def use(m, x):
        m.b.weight.data.clamp_(max=1.0)
        return mx.project(x, m.a.weight.mT, recipe=EXACT), m.a.weight.square().mean()

    model = Parent(use)
    y, penalty = mx.nn.convert(model, mx.recipes.mxfp4)(X)
    torch.testing.assert_close((y, penalty), (torch.full((2, 32), 35.2), torch.tensor(1.21)))
    assert (model.b.weight == 1).all()
    with pytest.raises(RuntimeError, match="writes to the frozen weight of b"):
        mx.nn.convert(model, mx.recipes.mxfp4, frozen=True)(X)


class Own(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Calling(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


def conv1d(k, n, bias):
    return Conv1D(n, k)


@frozen_or_not
@pytest.mark.parametrize("cls", [Own, Calling, conv1d])
def test_other_linear_layers_keep_their_class_and_pickle(cls, frozen):
    layer = elevens(cls)
    low = check(layer, frozen)
    assert isinstance(low, type(layer)) and "recipe=mxfp4" in repr(low)
    assert (pickle.loads(pickle.dumps(low))(X) == 32).all() and (copy.deepcopy(low)(X) == 32).all()


def by_closure(layer):
    old = layer.forward
    layer.forward = lambda x: old(x)


def by_default(layer):
    layer.forward = lambda x, m=layer: F.linear(x, m.weight)


def by_global(layer):
    layer.forward = eval("lambda x: [old(x) for _ in range(1)][0]", {"old": layer.forward})


def by_partial(layer):
    layer.forward = functools.partial(torch.nn.Linear.forward, layer)


def by_hook(layer):
    layer.register_forward_hook(lambda _, args, y: F.linear(args[0], layer.weight))


def by_accelerate(layer):
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.ModelHook())


def by_offloading(layer):
    accelerate.cpu_offload(layer, execution_device="cpu")


@frozen_or_not
@pytest.mark.parametrize(
    "patch", [by_closure, by_default, by_global, by_partial, by_hook, by_accelerate, by_offloading]
)
def test_a_forward_set_on_the_instance(patch, frozen):
    patch(layer := elevens())
    check(torch.nn.Sequential(layer), frozen)


def test_other_methods_lists_of_functions_and_kept_views():
    class Model(Parent):
        def compute_logits(self, x):
            return x @ self.a.weight.T

        def optimizer(self):
            return torch.optim.SGD([self.a.weight])

    model = Model(lambda m, x: m.steps[0](x))
    model.steps = [lambda x, layer=model.a: layer(x)]
    low = check(model, frozen=False)
    assert (low.compute_logits(X) == 32).all() and low.optimizer().param_groups[0]["params"][
        0
    ] is model.a.weight
    model.kept = model.b.weight.T
    with pytest.warns(UserWarning, match="kept view a converted weight"):
        mx.nn.convert(model, mx.recipes.mxfp4)


def test_a_function_that_holds_the_parameter_is_refused():
    layer = elevens()
    w = layer.weight
    layer.forward = lambda x: x @ w.T
    with pytest.raises(ValueError, match=r"holds the parameter 0\.weight itself"):
        mx.nn.convert(torch.nn.Sequential(layer), mx.recipes.mxfp4)


@frozen_or_not
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap", [torch.nn.utils.weight_norm, parametrizations.weight_norm, lambda m: prune.identity(m, "weight")]
)
def test_a_computed_weight_chosen_or_not(wrap, frozen):
    model = Parent(USES["linear"])
    model.lock = threading.Lock()
    wrap(model.b)
    check(model, frozen, include="a")
    wrap(model.a)
    low = check(model, frozen)
    assert (low.a(X) == 32).all() and (not frozen or not list(low.parameters()))
    if parametrize.is_parametrized(low.a):
        parametrize.remove_parametrizations(low.a, "weight")
        assert (low(X) == 32).all()


@frozen_or_not
@pytest.mark.filterwarnings("ignore:.*nested")
def test_the_fused_encoder_is_quantized_in_evaluation(frozen):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = mx.nn.convert(model, mx.recipes.mxfp4)(x, src_key_padding_mask=padding)
    low = mx.nn.convert(model, mx.recipes.mxfp4, frozen=frozen)
    with torch.no_grad():
        torch.testing.assert_close(low(x, src_key_padding_mask=padding), expected)
    assert {row.ran for row in mx.nn.summary(low, x).rows} == {"quantized"}


@frozen_or_not
@pytest.mark.parametrize("kdim", [32, 64])
def test_attention_projections(kdim, frozen):
    model = torch.nn.MultiheadAttention(32, 1, kdim=kdim, vdim=kdim)
    q, kv = torch.randn(5, 32), torch.randn(7, kdim)
    weights = (
        model.in_proj_weight.chunk(3) if kdim == 32 else [getattr(model, f"{n}_proj_weight") for n in "qkv"]
    )
    product = lambda x, w: mx.project(x, w.mT, recipe=mx.recipes.mxfp4)  # noqa: E731
    a, b, c = map(product, (q, kv, kv), weights)
    expected = product((a @ b.T / 32**0.5).softmax(-1) @ c, model.out_proj.weight)
    torch.testing.assert_close(mx.nn.convert(model, mx.recipes.mxfp4, frozen=frozen)(q, kv, kv)[0], expected)


class Experts(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.w, self.head, self.use = torch.nn.Parameter(torch.randn(3, 64, 32)), elevens(), use

    def forward(self, x):
        return self.use(x, self.w)


EXPERT_USES = {
    "bmm": torch.bmm,
    "einsum": lambda x, w: torch.einsum("etk,ekn->etn", x, w),
    "loop": lambda x, w: torch.stack([x[e] @ w[e] for e in torch.arange(3)]),
    "iteration": lambda x, w: torch.stack([a @ b for a, b in zip(x, w, strict=True)]),
    "grouped": lambda x, w: torch._grouped_mm(x.flatten(0, 1), w, torch.tensor([4, 8, 12]).int()).view(
        3, 4, -1
    ),
}


@pytest.mark.parametrize("use", EXPERT_USES)
@pytest.mark.parametrize("recipe", [mx.recipes.fp8, mx.recipes.quartet])
def test_ones_own_experts_can_be_frozen_once_they_have_run(use, recipe):
    model, x = Experts(EXPERT_USES[use]), torch.randn(3, 4, 64)
    expected = mx.project(x.flatten(0, 1), model.w, mx.Groups.from_counts([4] * 3), recipe, mx.random.key(0))
    with pytest.warns(UserWarning, match="stay unquantized, because frozen layers"):
        mx.nn.convert(model, recipe, frozen=True)
    low = mx.nn.convert(model, recipe)
    torch.testing.assert_close(low(x).flatten(0, 1), expected)
    torch.testing.assert_close(mx.nn.convert(low, recipe, frozen=True)(x).flatten(0, 1), expected)


def test_experts_in_a_loop_have_their_own_variables():
    recipe = mx.Recipe.forward_only(mx.Delayed(mx.per_tensor(mx.e4m3), 4), mx.Learned(mx.per_axis(mx.int4)))
    x, w, states = torch.randn(3, 4, 64), torch.nn.Parameter(torch.randn(3, 64, 32)), []
    for use in ("bmm", "loop"):
        model = Experts(EXPERT_USES[use])
        model.w = w
        (low := mx.nn.convert(model, EXACT))(x)
        low = mx.nn.convert(low, recipe, exclude="head")
        low(x).square().sum().backward()
        frozen = mx.nn.convert(low, recipe, exclude="head", frozen=True)
        states.append([low.state_dict(), [p.grad for p in low.w_variables.parameters()], low(x), frozen(x)])
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)


class TopKRouter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((32, 32), 1.1))

    def forward(self, x):
        return F.linear(x, self.weight)


def test_what_is_left_out_is_named():
    model = torch.nn.ModuleDict({"a": elevens(), "conv": torch.nn.Conv1d(4, 4, 3), "gate": TopKRouter()})
    model.update({"table": torch.nn.Embedding(9, 9), "norm": torch.nn.LayerNorm(9)})
    with pytest.warns(UserWarning, match=r"stay unquantized: conv\.weight, gate\.weight\. "):
        mx.nn.convert(model, mx.recipes.mxfp4)
    mx.nn.convert(model, {"gate": None, "*": mx.recipes.mxfp4}, exclude="conv")
    for frozen in (False, True):
        assert (mx.nn.convert(model, mx.recipes.mxfp4, "gate", frozen=frozen).gate(X) == 32).all()
    with pytest.raises(ValueError, match="It cannot quantize conv"):
        mx.nn.convert(model, mx.recipes.mxfp4, "conv")


def test_a_router_that_is_caught_by_accident():
    model = torch.nn.ModuleDict({"moe": torch.nn.ModuleDict({"gate": elevens(), "experts": elevens()})})
    with pytest.warns(UserWarning, match=r"catches these routers: moe\.gate\. "):
        mx.nn.convert(model, mx.recipes.mxfp4)
    mx.nn.convert(model, mx.recipes.mxfp4, ["*.gate", "*experts"])


def test_one_layer_with_two_names():
    model = torch.nn.Sequential(*[elevens()] * 2)
    for options in ({"recipe": EXACT, "exclude": "1"}, {"recipe": {"0": EXACT, "1": mx.recipes.fp8}}):
        with pytest.raises(ValueError, match="'0' and '1' are one layer"):
            mx.nn.convert(model, **options)
    with pytest.warns(UserWarning, match="'1' and '0' are one layer"):
        mx.nn.convert(model, EXACT, "1")
    same(mx.nn.convert(model, mx.recipes.mxfp4)(X), torch.full((2, 32), 1024.0))


def test_the_summary():
    model = Parent(lambda m, x: m.b(m.a(x)) + x @ dict(m.c.named_parameters())["weight"].T)
    model.c, model.d, model.table = elevens(), elevens(), torch.nn.Embedding(128, 32)
    low = mx.nn.convert(model, {"a": mx.recipes.w4a8, "[cd]": mx.recipes.fp8})
    low = mx.nn.convert(low, mx.recipes.mxfp4, "a", frozen=True)
    plain, run = mx.nn.summary(low), mx.nn.summary(low, X)
    assert [(row.layer, row.recipe, row.nbytes) for row in plain.rows] == [
        ("a", "mxfp4", 544),
        ("b", None, 4096),
        ("c", "fp8", 4096),
        ("d", "fp8", 4096),
        ("table", None, 16384),
    ]
    assert [row.ran for row in run.rows] == ["quantized", "float", "float", "no", "no"]
    assert (plain.share, run.share, run.nbytes) == (3 / 8, 2 / 8, 544 + 7 * 4096) and low.training
    assert "float x mxint8" in repr(
        mx.nn.summary(mx.nn.convert(model, mx.Recipe.forward_only(None, mx.mxint8)))
    )
    assert "mxfp4, frozen" in repr(run) and "25.0% of the weights" in repr(run)

    assert "&lt;b&gt;" in mx.nn.summary(torch.nn.ModuleDict({"<b>": elevens()}))._repr_html_()
