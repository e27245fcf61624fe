"""Adaptive quantizers, functions and key streams in modules."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import mxarray as mx
from tests.adaptive.own import E4M3, INT4, Counter, Gain, everywhere, only, problem, step
from tests.test_nn import moe
from tests.transforms.helpers import jit, same

DELAYED, NOISY = mx.Delayed(E4M3, history=4), mx.Quantizer(mx.mxfp8, rounding="stochastic")
MIXED = mx.Recipe(
    mx.Dot(mx.Learned(mx.per_tensor(mx.int8)), mx.Learned(mx.per_axis(mx.int4))),
    mx.Dot(DELAYED, DELAYED),
    mx.Dot(DELAYED, NOISY),
)
KEY = mx.random.key(7)


def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))


def batch(number):
    return torch.randn(20, 32, generator=torch.Generator().manual_seed(number)) * (1 + number % 3)


def train(model, numbers, run=None):
    optimizer = torch.optim.Adam(model.parameters())
    for number in numbers:
        (run or model)(batch(number).requires_grad_()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict())


def test_a_layer_does_what_the_functional_form_does():
    recipe, (x, w, groups, dy) = everywhere(DELAYED), problem()
    layer, variables = mx.nn.GroupedLinear(3, 64, 32, recipe=recipe), mx.init(recipe, x, w, groups)
    layer.weight.data = w.mT.contiguous()
    for factor in (1, 3, 2):
        y, _, dw, grads = step(recipe, variables, x * factor, w, groups, dy)
        found = layer(x * factor, groups)
        torch.testing.assert_close([found, *torch.autograd.grad(found, layer.weight, dy)], [y, dw.mT])
        variables = mx.advance(variables, grads)
        same(layer.variables.wgrad_rhs.history, variables.state["wgrad_rhs"]["history"])
    assert layer.variables.dgrad_lhs.multiplier.tolist() == [1] * 3  # nobody wanted that product


def test_variables_exist_at_once_and_belong_to_one_operand_of_one_layer():
    model = mlp()
    low = mx.nn.convert(model, MIXED)
    added = {name: tuple(value.shape) for name, value in low.state_dict().items() if name.startswith("0.v")}
    assert added == {
        **{f"0.variables.forward_lhs.{entry}": (1, 1) for entry in ("scale", "unit")},
        **{f"0.variables.forward_rhs.{entry}": (1, 64) for entry in ("scale", "unit")},
        **{f"0.variables.{name}.multiplier": () for name in ("dgrad_lhs", "dgrad_rhs", "wgrad_lhs")},
        **{f"0.variables.{name}.history": (4,) for name in ("dgrad_lhs", "dgrad_rhs", "wgrad_lhs")},
    }
    assert len(list(low.parameters())) == 8 and len(model.state_dict()) == 4
    before, after = copy.deepcopy(low.state_dict()), train(low, range(2))
    assert [name for name in before if torch.equal(before[name], after[name])] == [
        f"{layer}.variables.forward_rhs.unit" for layer in (0, 2)
    ]
    start = 2 * batch(0).abs().mean() / 127**0.5
    torch.testing.assert_close(after["0.variables.forward_lhs.unit"].squeeze(), start)


def test_evaluation_and_forward_passes_alone_change_no_state():
    model = mx.nn.convert(mlp(), MIXED, key=KEY)
    train(model, [0])
    before, x = copy.deepcopy(model.state_dict()), batch(1)
    model(x)
    with torch.inference_mode():
        model(x)
    model.eval()(x).sum().backward()
    same(model.state_dict(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_shared_layer_combines_its_uses_and_recomputation_changes_nothing(reentrant):
    plain, recomputed = (mx.nn.convert(mlp(), MIXED, key=KEY) for _ in range(2))

    def twice(x):
        for _ in range(2):
            x = checkpoint(recomputed, x, use_reentrant=reentrant)
        return x

    same(train(recomputed, range(3), twice), state := train(plain, range(3), lambda x: plain(plain(x))))
    expected = [0, *[batch(number).abs().max() for number in range(3)]]  # of the first use, which is larger
    same(state["0.variables.wgrad_lhs.history"], torch.tensor(expected))


def test_a_failed_backward_pass_leaves_the_state_as_it_was():
    layer, x = mx.nn.Linear(32, 32, recipe=only("forward_lhs", Counter())), batch(0)
    with pytest.raises(NotImplementedError, match="Define combine"):
        layer(layer(x)).sum().backward()
    layer(x).sum().backward()
    assert layer.variables.forward_lhs.steps == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_trains_with_the_same_bits_and_compiles_once(backend):
    eager, model = (mx.nn.convert(mlp()[::2], MIXED, key=KEY) for _ in range(2))
    compiled = jit(model, backend=backend)
    train(model, [0], compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = train(model, [1, 2], compiled)
    tolerance = 0 if backend == "aot_eager" else 1e-5
    train(eager, [0])
    torch.testing.assert_close(found, train(eager, [1, 2]), rtol=tolerance, atol=tolerance)


def test_copies_and_casts_keep_the_state():
    model = mx.nn.convert(mlp(), MIXED, key=KEY)
    train(model, [0])
    copies = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        mx.nn.convert(mlp(), MIXED, key=KEY + 1),
    ]
    copies[2].load_state_dict(model.state_dict())
    expected = train(model, [1, 2])
    for other in copies:
        same(train(other, [1, 2]), expected)
    same(model.bfloat16()[0].variables.dgrad_lhs.multiplier, expected["0.variables.dgrad_lhs.multiplier"])
    model(batch(0).bfloat16()).sum().backward()
    assert model[0].variables.forward_rhs.scale.grad.dtype == torch.bfloat16


def test_converting_again_switches_the_recipe_and_keeps_what_it_can():
    model = mx.nn.convert(mlp(), MIXED, key=KEY)
    state = train(model, [0])
    switched = mx.nn.convert(model, mx.Recipe.forward_only(Gain(), MIXED.forward.rhs))
    assert switched[0].variables.forward_rhs.scale is model[0].variables.forward_rhs.scale
    assert switched[0].variables.forward_lhs.gain.shape == (1,)
    train(switched, [1])
    same(model[0].variables.dgrad_lhs.history, state["0.variables.dgrad_lhs.history"])
    assert list(mx.nn.convert(model, mx.recipes.mxfp8)[0].state_dict()) == [
        "weight",
        "bias",
        "keys._extra_state",
    ]
    model[0].recipe = everywhere(DELAYED)
    with pytest.raises(ValueError, match=r"were made for .*nn\.convert"):
        model(batch(0))


@pytest.mark.parametrize(
    "recipe", [MIXED, everywhere(DELAYED), mx.Recipe.forward_only(None, mx.Learned(INT4))]
)
def test_freezing_keeps_the_trained_scales(recipe):
    model = mx.nn.convert(mlp(), recipe)
    train(model, range(3))
    frozen = mx.nn.convert(model, recipe, frozen=True)
    same(frozen(batch(5)), model(batch(5)))
    assert not any("rhs" in name or "grad" in name for name in frozen.state_dict())


def test_a_key_gives_a_model_its_own_stream():
    def run(key, seed):
        model = mx.nn.convert(mlp(), mx.recipes.nvfp4, key=key)
        torch.manual_seed(seed)
        before, gradients = torch.get_rng_state(), []
        for _ in range(2):
            gradients.append(torch.autograd.grad(model(batch(0)).square().sum(), model[0].weight)[0])
        return gradients, torch.equal(before, torch.get_rng_state())

    (first, second), is_untouched = run(KEY, 0)
    assert is_untouched and not run(None, 0)[1] and not torch.equal(first, second)
    same(run(KEY, 1)[0], [first, second])
    assert not torch.equal(run(KEY + 1, 0)[0][0], first)


def test_any_function_can_be_the_rule():
    calls = []

    def doubled(x, w, groups, key):
        calls.append((x.shape, w.shape, groups is None, tuple(key.tolist())))
        return 2 * mx.project(x, w, groups, everywhere(None))

    layer, x = mx.nn.Linear(32, 8, bias=False, recipe=doubled), torch.randn(2, 5, 32)
    torch.testing.assert_close(layer(x), 2 * x @ layer.weight.mT)
    model = mx.nn.convert(moe(), doubled, "*.0.*experts", key=KEY)
    model(torch.zeros(1, 5, dtype=torch.long))
    assert [call[:3] for call in calls] == [
        ((10, 32), (32, 8), True),
        ((10, 32), (4, 32, 96), False),
        ((10, 48), (4, 48, 32), False),
    ]
    assert len({call[3] for call in calls}) == 3 and "recipe=doubled" in repr(model)
    with pytest.raises(ValueError, match="frozen=True needs a recipe"):
        mx.nn.convert(layer, doubled, frozen=True)
    with pytest.raises(TypeError, match="must return the product"):
        mx.nn.Linear(32, 8, recipe=lambda x, w, groups, key: x)(x)
    for wrong in (mx.mxfp4, NOISY, DELAYED, "mxfp8", None):
        with pytest.raises(TypeError, match="forward_only"):
            mx.nn.convert(layer, wrong)


def test_the_first_pattern_that_matches_wins():
    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)])
    low = mx.nn.convert(model, {"0": None, "[01]": mx.recipes.int8, "*": mx.recipes.mxfp4}, exclude="3")
    assert [getattr(layer, "recipe", None) for layer in low] == [
        None,
        mx.recipes.int8,
        mx.recipes.mxfp4,
        None,
    ]
    for patterns, message in [
        ({"*": mx.recipes.int8, "0": None}, "earlier ones took all"),
        ({"head": mx.recipes.int8}, "matches none"),
        ({"*": None}, "nothing to convert"),
        ({}, "nothing to convert"),
    ]:
        with pytest.raises(ValueError, match=message):
            mx.nn.convert(model, patterns)


@pytest.mark.parametrize("name", ["w4a16", "nvfp4_w4a16", "nvfp4_w4a4", "mxfp4_w4a16"])
def test_forward_only_is_autograd_through_fake_quantization(name):
    recipe, (x, w, groups, dy) = getattr(mx.recipes, name), problem()

    def fake(x, w):
        (x,) = mx.quantize_many(x, [(recipe.forward.lhs, -1)], groups=groups)
        x = x if recipe.forward.lhs is None else mx.dequantize(x)
        return mx.grouped_matmul(x, mx.dequantize(recipe.forward.rhs(w, -2)), groups)

    y, pullback = mx.vjp(fake, x, w)
    found = step(recipe, mx.init(recipe, x, w, groups), x, w.mT.contiguous().mT, groups, dy)[:3]
    torch.testing.assert_close(found, (y, *pullback(dy)), rtol=1e-4, atol=1e-4)


def test_function_transforms_see_a_pure_model():
    model, x = mx.nn.convert(mlp(), MIXED, key=KEY), batch(0)
    before, params = copy.deepcopy(model.state_dict()), tree_map(torch.detach, dict(model.named_parameters()))
    grads = mx.grad(lambda params: torch.func.functional_call(model, params, x).square().sum())(params)
    same(model.state_dict(), before)
    model(x).square().sum().backward()
    same(grads, {name: parameter.grad for name, parameter in model.named_parameters()})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "reentrant"), [("Mixtral", False), ("GraniteMoe", True)])
def test_the_trainer_resumes_bit_for_bit(tmp_path, kind, reentrant):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 50, (32, 12))]

    def run(folder, seed, resume=None):
        torch.manual_seed(seed)
        model = mx.nn.convert(moe(kind), MIXED, exclude="lm_head", key=mx.random.key(seed))
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            learning_rate=1e-3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            bf16=True,
            use_cpu=True,
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train(resume)
        return model.state_dict()

    whole = run("whole", 0)
    same(run("resumed", 1, str(tmp_path / "whole" / "checkpoint-2")), whole)
    assert all(
        value.all() for name, value in whole.items() if name.endswith("o_proj.variables.dgrad_lhs.history")
    )
