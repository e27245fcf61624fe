"""mx.nn.monitor: its figures, its steps, and that training does not notice it."""

import copy
import functools
import gc
import io
import json
import math
import weakref

import pytest
import torch
import transformers
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mxarray as mx
from mxarray.training import observing

pytestmark = pytest.mark.filterwarnings("error:nn.monitor")
OPERANDS = [f"{product} {side}" for product in ("forward", "dgrad", "wgrad") for side in ("lhs", "rhs")]
FIGURES = ("count", "snr", "amax", "clipped", "flushed", "nonfinite")


def mlp(recipe=mx.recipes.mxfp4, **options):
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 32)
    return mx.nn.convert(torch.nn.Sequential(*layers), recipe, **options)


def batch(rows=8):
    return torch.randn(rows, 32, requires_grad=True)


def everywhere(quantizer, rotation=None):
    return mx.Recipe(*[mx.Dot(quantizer, quantizer, rotation)] * 3)


def pick(log, field, **where):
    return [row[field] for row in log.rows() if all(row[name] == value for name, value in where.items())]


def counts(log, **where):
    """The rows of input that the first layer saw, by step."""
    where |= {"layer": "0", "operand": "forward lhs"}
    return dict(zip(pick(log, "step", **where), [n // 32 for n in pick(log, "count", **where)], strict=True))


def figures(x, decoded, clipped):
    x, decoded = x.detach().double(), decoded.detach().double()
    finite = x.isfinite() & decoded.isfinite()
    snr = 10 * torch.log10(x[finite].square().sum() / (x - decoded)[finite].square().sum())
    shares = clipped * finite, finite & (x != 0) & (decoded == 0), ~finite
    values = x.numel(), snr, x.abs().max(), *(share.double().mean() for share in shares)
    return pytest.approx([float(value) for value in values], rel=1e-4, nan_ok=True)


def mxfp4_figures(x, axis):
    """From the OCP's definition, in float64."""
    blocks = x.detach().double().movedim(axis, -1).unflatten(-1, (-1, 32))
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2)
    sizes = (blocks / scale).abs()
    step = 2 ** (sizes.clamp(1, 6).log2().floor() - 1)
    return figures(blocks, ((sizes / step).round() * step).clamp(max=6) * blocks.sign() * scale, sizes > 6)


def found(log, operand, **where):
    return [value for name in FIGURES for value in pick(log, name, operand=operand, **where)]


def one_layer(recipe, x, dy):
    layer = mx.nn.Linear(x.shape[1], dy.shape[1], dtype=x.dtype, recipe=recipe)
    with mx.nn.monitor(layer) as log:
        layer(x.requires_grad_()).backward(dy)
    w = layer.weight.mT
    return log, dict(zip(OPERANDS, [(x, -1), (w, -2), (dy, -1), (w, -1), (x, -2), (dy, -2)], strict=True))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 1), (torch.bfloat16, 1), (torch.float32, 1e-28), (torch.float32, 1e25)],
)
def test_all_six_operands_have_the_figures_of_the_definition(dtype, size):
    x, dy = (size * torch.randn(64, 96).relu()).to(dtype), torch.randn(64, 32).to(dtype)
    log, sources = one_layer(mx.recipes.mxfp4, x, dy)
    assert pick(log, "operand") == OPERANDS and set(pick(log, "format")) == {"mxfp4"}
    for operand, (source, axis) in sources.items():
        assert found(log, operand) == mxfp4_figures(source, axis)
    assert json.loads(json.dumps(log.rows())) == log.rows()


def test_a_rotated_operand_is_compared_with_its_rotation():
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 4).double() / 4
    log, sources = one_layer(everywhere(mx.mxfp4, mx.Hadamard(16)), torch.randn(64, 96), torch.randn(64, 32))
    for operand, (source, axis) in sources.items():
        runs = source.double().movedim(axis, -1).unflatten(-1, (-1, 16))
        assert found(log, operand) == mxfp4_figures((runs @ matrix).flatten(-2), -1)


def test_a_range_with_a_zero_point_clips_at_both_ends():
    def narrow(x, axis, groups, key):
        return mx.quantize(x, mx.per_tensor(mx.int8), axis, scale=2**-7, zero_point=40)

    log, _ = one_layer(everywhere(narrow), x := torch.randn(64, 96), torch.randn(64, 32))
    codes = x.double() * 128
    decoded, low = codes.round().clamp(-168, 87) / 128, mx.int8.min - 40
    assert found(log, "forward lhs") == figures(x, decoded.clamp(min=low / 128), (codes > 87) | (codes < low))
    assert pick(log, "clipped", operand="forward rhs") == [0]


def test_values_that_are_not_finite_are_counted_and_left_out_of_the_snr():
    x = torch.randn(64, 96)
    x[3, 5] = math.inf
    log, _ = one_layer(mx.recipes.mxfp4, x, torch.randn(64, 32))
    q = mx.quantize(x.detach(), mx.mxfp4)
    assert found(log, "forward lhs") == figures(x, mx.dequantize(q), mx.clipped(x, q))
    assert pick(log, "nonfinite", operand="forward lhs") == [32 / x.numel()]


def test_unquantized_operands_and_plain_results_claim_only_what_is_known():
    def halves(x, axis, groups, key):
        return (2 * x).round() / 2

    recipe = mx.Recipe(mx.Dot(halves, None), mx.Dot(None, None, mx.Hadamard(16)), mx.Dot(None, mx.mxfp4))
    log, sources = one_layer(recipe, x := torch.randn(64, 96), torch.randn(64, 32))
    assert pick(log, "format") == ["halves", None, None, None, None, "mxfp4"]
    assert found(log, "forward lhs") == figures(x, (2 * x).round() / 2, torch.tensor(math.nan))
    assert all(math.isnan(v) for name in ("snr", "clipped", "flushed") for v in pick(log, name, format=None))
    assert pick(log, "amax", operand="forward rhs") == [sources["forward rhs"][0].abs().max().item()]


@pytest.mark.parametrize("quantizer", [mx.mxfp4, lambda x, axis, groups, key: x.round(), None])
def test_rows_past_the_last_group_are_left_out(quantizer):
    layer, groups = (
        mx.nn.GroupedLinear(3, 32, 32, recipe=everywhere(quantizer)),
        mx.Groups.from_counts([32, 0, 64]),
    )
    x, dy, logs = torch.randn(110, 32), torch.randn(110, 32), []
    x[96:], dy[96:] = math.nan, 1e9
    for rows in (110, 96):
        with mx.nn.monitor(layer) as log:
            layer(x[:rows].requires_grad_(), groups).backward(dy[:rows])
        logs.append([value for operand in OPERANDS for value in found(log, operand)])
    assert logs[0] == pytest.approx(logs[1], rel=1e-5, nan_ok=True)
    assert quantizer is not mx.mxfp4 or found(log, "wgrad lhs") == mxfp4_figures(x[:96], -2)


def test_a_batch_without_tokens_has_no_figures():
    log, _ = one_layer(mx.recipes.mxfp4, torch.randn(0, 32), torch.randn(0, 32))
    assert found(log, "forward lhs") == pytest.approx([0, math.nan, 0, *[math.nan] * 3], nan_ok=True)


def train(model, run=None, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        sum((run or model)(batch(rows)).square().mean() for rows in (32, 64)).backward()
        optimizer.step()
    return [*model.parameters(), torch.get_rng_state()]


@pytest.mark.parametrize("name", ["nvfp4", "quartet", "quartet2", "mxfp4_unbiased", "int8", "hif4"])
def test_training_keeps_its_bits_and_each_operand_is_counted_once(name):
    model = mlp(getattr(mx.recipes, name))
    expected = train(copy.deepcopy(model))
    with mx.nn.monitor(model) as log:
        assert all(map(torch.equal, train(model), expected))
    assert pick(log, "count", step=1, layer="0") == [96 * 32, 4096, 96 * 64, 4096, 96 * 32, 96 * 64]
    assert pick(log, "format", step=1, layer="0").count(None) == (2 if name == "mxfp4_unbiased" else 0)
    assert all(8 < row["snr"] < 50 for row in log.rows() if row["format"])


def test_quartet_is_measured_after_its_rotation():
    log, _ = one_layer(mx.recipes.quartet, x := torch.randn(64, 96), torch.randn(64, 32))
    turned = mx.Hadamard(32)(x.detach())
    q = mx.recipes.quartet.forward.lhs(turned)
    assert found(log, "forward lhs") == figures(turned, mx.dequantize(q), mx.clipped(turned, q))


def selective():
    return create_selective_checkpoint_contexts(
        lambda _, op, *__, **___: (
            CheckpointPolicy.MUST_SAVE
            if op is torch.ops.aten.abs.default
            else CheckpointPolicy.PREFER_RECOMPUTE
        )
    )


@pytest.mark.parametrize(
    "nesting", [[True], [False], [True, False], [False, True], [True, True], [selective]]
)
def test_a_recomputed_pass_counts_once(nesting):
    plain, model = mlp(mx.recipes.nvfp4), mlp(mx.recipes.nvfp4)
    run = model
    for kind in nesting:
        options = {"use_reentrant": kind is True} | ({"context_fn": kind} if callable(kind) else {})
        run = functools.partial(checkpoint, run, **options)
    with mx.nn.monitor(plain, every=2) as expected, mx.nn.monitor(model, every=2) as log:
        assert all(map(torch.equal, train(plain, steps=3), train(model, run, steps=3)))
    assert log.rows() == expected.rows() and len(log.rows()) == 2 * 2 * 6


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_late_backward_pass_belongs_to_the_step_of_its_forward_pass(reentrant):
    model = mlp()
    with mx.nn.monitor(model, every=2) as log:
        y = model(batch()) if reentrant is None else checkpoint(model, batch(), use_reentrant=reentrant)
        log.step()
        y.sum().backward()
    assert pick(log, "operand", step=0, training=True) == OPERANDS * 2 and len(log.rows()) == 12


def test_a_step_is_an_update_whatever_the_batches_evaluations_and_optimizers():
    model, other = mlp(), torch.optim.SGD([batch()], 0.1)
    optimizers, handed = [torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 2)], []
    with mx.nn.monitor(model, every=2) as log:
        for step in range(4):
            with torch.no_grad():
                for _ in range(3):
                    model(batch(5))
            for _ in range(2):
                model[0](batch(step + 1)).sum().backward()
                model[2](torch.randn(4, 64)).sum().backward()
                other.step()
            assert not log.new_rows()
            for optimizer in optimizers:
                optimizer.step()
            handed += log.new_rows()
    assert counts(log, training=True) == {0: 2, 2: 6} and counts(log, training=False) == {0: 10, 2: 10}
    assert handed == log.rows()


def test_batches_of_a_step_are_pooled_as_one_tensor():
    model, x = mlp(), torch.randn(24, 32) * torch.logspace(-2, 2, 24)[:, None]
    with mx.nn.monitor(model) as log:
        for part in x.split([3, 20, 1]):
            model(part)
    assert found(log, "forward lhs", layer="0") == mxfp4_figures(x, -1)
    assert log.new_rows() == log.rows() and not log.new_rows()


def test_an_update_by_hand_ends_a_step_and_a_run_without_steps_says_so():
    model = mlp()
    with mx.nn.monitor(model) as log:
        for _ in range(3):
            model(batch()).sum().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
    assert counts(log) == {0: 8, 1: 8, 2: 8}
    with pytest.warns(UserWarning, match=r"log\.step\(\)"), mx.nn.monitor(model, every=2):
        for _ in range(3):
            model(batch()).sum().backward()


def test_a_pass_is_training_if_a_gradient_can_reach_it():
    model = mlp()
    with mx.nn.monitor(model) as log:
        with torch.no_grad():
            checkpoint(model, batch(1), use_reentrant=True)
        with torch.inference_mode():
            model(batch(2))
        model.eval()(batch(4))
        model(batch(8)).sum().backward()
    assert counts(log, training=False) == {0: 7} and counts(log, training=True) == {0: 8}


def test_frozen_layers_report_the_operands_that_they_quantize():
    packed, fixed = mlp(frozen=True), mlp().requires_grad_(False)
    with mx.nn.monitor(packed) as first, mx.nn.monitor(fixed) as second:
        (packed(x := batch()) + fixed(x)).sum().backward()
    assert pick(first, "operand") == ["forward lhs"] * 2 and pick(second, "operand") == OPERANDS[:4] * 2
    assert found(first, "forward lhs", layer="0") == mxfp4_figures(x, -1)


def test_a_transformers_mixture_under_autocast_checkpointing_and_generate():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = mx.nn.convert(transformers.MixtralForCausalLM(config), mx.recipes.mxfp8, "*experts")
    model.gradient_checkpointing_enable()
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(3, 50, (2, 9))
    with mx.nn.monitor(model) as log:
        with torch.autocast("cpu"):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        model.eval().generate(ids, min_new_tokens=3, max_new_tokens=3)
    names = [f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    assert pick(log, "layer", step=0, training=True) == [name for name in names for _ in OPERANDS]
    assert pick(log, "count", operand="forward lhs") == [36 * 32, 36 * 48, 44 * 32, 44 * 48]
    assert set(pick(log, "training", step=1)) == {False}


class Ruled(mx.nn.Linear):
    """A layer whose rule makes any number of projections."""

    def __init__(self, *recipes):
        super().__init__(32, 32)
        self.recipes = recipes

    def forward(self, x):
        with observing.layer(self, "weight"):
            return sum((mx.project(x, self.weight, None, recipe) for recipe in self.recipes), x)


def test_each_projection_of_a_rule_has_a_name_and_a_rule_without_any_is_reported():
    model = torch.nn.Sequential(Ruled(mx.recipes.mxfp8, mx.recipes.mxfp4), Ruled())
    with pytest.warns(UserWarning, match=r"1 of 2 layers \(1\) did not call"), mx.nn.monitor(model) as log:
        model(batch()).sum().backward()
    assert pick(log, "layer") == ["0"] * 6 + ["0#2"] * 6
    assert pick(log, "format", layer="0#2") == ["mxfp4"] * 6


def test_it_sees_through_grad_and_says_that_it_cannot_see_through_vmap():
    model, x = mlp().eval(), batch()
    with mx.nn.monitor(model) as expected:
        model(x).sum().backward()
    with mx.nn.monitor(model) as log:
        loss = lambda weights, x: torch.func.functional_call(model, weights, x).sum()  # noqa: E731
        mx.grad(loss, (0, 1))(dict(model.named_parameters()), x)
    assert log.rows() == expected.rows()
    with pytest.warns(UserWarning, match="vmap"), mx.nn.monitor(model):
        mx.vmap(model)(torch.randn(2, 8, 32))


def test_it_keeps_no_activation_graph_or_model_alive():
    model, x = mlp(), batch()
    with mx.nn.monitor(model) as log:
        hidden = model[0](x)
        model[2](hidden).sum().backward()
        references = [weakref.ref(x), weakref.ref(hidden)]
        del x, hidden
        assert not any(reference() is not None for reference in references)
    reference = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert reference() is None and len(log.rows()) == 12


def test_nothing_is_recorded_after_the_block_even_if_it_raised():
    model = mlp()
    with pytest.raises(KeyError), mx.nn.monitor(model) as log:
        y = model(batch())
        raise KeyError
    before = log.rows()
    (y + model(batch())).sum().backward()
    assert log.rows() == before and not observing.WATCHERS
    with pytest.raises(RuntimeError, match="inside the with block"):
        log.step()


def test_what_cannot_be_monitored_is_refused():
    model, compiled = mlp(), mlp()
    compiled[2].compile(backend="eager")
    for error, match, arguments, every in [
        (ValueError, "mx.nn.convert", torch.nn.Linear(4, 4), 1),
        (ValueError, "the model is compiled", torch.compile(model, backend="eager"), 1),
        (ValueError, "2 is compiled", compiled, 1),
        (TypeError, "torch.nn.Module", [model], 1),
        (ValueError, "at least 1", model, 0),
        (TypeError, "every", model, 0.1),
    ]:
        with pytest.raises(error, match=match), mx.nn.monitor(arguments, every=every):
            pass
    with mx.nn.monitor(model):
        model(batch())
        with pytest.raises(RuntimeError, match="one monitor at a time"), mx.nn.monitor(model[0]):
            pass


def test_a_model_that_runs_compiled_gives_no_empty_log():
    model = mlp()
    with pytest.warns(UserWarning, match="2 of 2 layers"), mx.nn.monitor(model) as log:
        torch.compile(model, backend="eager", fullgraph=True)(batch())
    with pytest.raises(RuntimeError, match="ran compiled"):
        log.rows()


def labels(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return {a.get_title(): [t.get_text() for t in a.get_yticklabels()] for a in figure.axes if a.images}


def test_the_heat_map_shows_names_as_text_and_marks_cells_without_a_figure():
    recipes = {"10": mx.recipes.mxfp8, "$\\oops$": everywhere(None), "2": mx.recipes.mxfp4}
    model = torch.nn.ModuleDict({name: mx.nn.Linear(32, 32, recipe=r) for name, r in recipes.items()})
    with mx.nn.monitor(model) as log:
        for size in (1, math.inf):
            for name, layer in model.items():
                layer(batch() * (size if name == "2" else 1))
            log.step()
    figure = log.plot("snr", "forward lhs")
    assert labels(figure) == {"": list(recipes)}
    good, plain, bad = figure.axes[0].images[0].get_array()[..., :3].tolist()
    assert sum(good[0]) < sum(bad[0]) and plain[0] == pytest.approx([211 / 255] * 3) and bad[1] == [1, 0, 0]
    for options in (
        {"measure": "loss"},
        {"operand": "x"},
        {"layers": "3"},
        {"training": False},
        {"layers": "$*"},
    ):
        with pytest.raises(ValueError, match=r"nn\.monitor: plot"):
            log.plot(**options)


def test_a_deep_model_gets_a_panel_for_each_projection():
    blocks = [torch.nn.ModuleDict({name: mx.nn.Linear(32, 32) for name in "qk"}) for _ in range(21)]
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(blocks), "head": mx.nn.Linear(32, 32)})
    with mx.nn.monitor(model) as log, torch.no_grad():
        for layer in (module for module in model.modules() if isinstance(module, mx.nn.Linear)):
            layer(batch())
    numbers = [str(number) for number in range(21)]
    assert labels(log.plot("amax")) == {"layers.*.q": numbers, "layers.*.k": numbers, "": ["head"]}
