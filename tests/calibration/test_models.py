"""mx.nn.calibrate and mx.nn.choose_recipes, on small models."""

import itertools
import weakref

import pytest
import torch

import mxarray as mx
from mxarray.nn import selection, statistics
from tests.nn.sweep import build
from tests.transforms.helpers import same

pytestmark = pytest.mark.filterwarnings("ignore:nn.convert")

W4, W8 = mx.recipes.nvfp4_w4a16, mx.Recipe.forward_only(None, mx.per_axis(mx.int8))
TOKENS = torch.randint(3, 40, (6, 48), generator=torch.Generator().manual_seed(0))


def calibrate(model, recipe=W4, batches=TOKENS, **options):
    return mx.nn.calibrate(model, recipe, batches, progress=False, **options)


def error(model, low):
    with torch.no_grad():
        return float((low(TOKENS).logits - model(TOKENS).logits).square().mean())


def codes(model):
    return [
        state["value"].dequantize()
        for name, state in model.state_dict().items()
        if name.endswith("_extra_state")
    ]


class Chain(torch.nn.Module):
    """With `skip`, the last block also needs the first one's output."""

    def __init__(self, depth=3, skip=False):
        super().__init__()
        self.first, self.skip = torch.nn.Linear(32, 32), skip
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(32, 32) for _ in range(depth)])

    def forward(self, x):
        outputs = [self.first(x)]
        for block in self.blocks:
            outputs.append(block(outputs[-1].tanh() + (outputs[1] if self.skip and len(outputs) == 3 else 0)))
        return outputs[-1]


@pytest.mark.filterwarnings("error:nn.calibrate")
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("rotation", [None, mx.Hadamard(16, "keyed")])
def test_each_layer_gets_gptq_on_its_float_inputs(skip, rotation):
    model, x, inputs = Chain(skip=skip), torch.randn(1200, 32) @ torch.randn(32, 32), {}
    recipe = W4.replace(forward=W4.forward.replace(rotation=rotation))
    with pytest.warns(UserWarning, match="run again") if skip else torch.no_grad():
        low = calibrate(model, recipe, iter(x.split(500)))
    for name, layer in (("first", model.first), *((f"blocks.{n}", b) for n, b in enumerate(model.blocks))):
        layer.register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0].detach()}))
    model(x)
    for name, rows in inputs.items():
        packed = low.get_submodule(name).weight
        options = {"rotation": rotation, "key": packed.prepared.rotation_keys.get("forward")}
        wanted = mx.gptq(
            model.get_submodule(name).weight, rows.T @ rows, mx.Quantizer(mx.nvfp4, "mse"), **options
        )
        assert (
            packed.value.mT.dequantize() == wanted.dequantize()
        ).float().mean() > 0.9 and packed.tokens == (1200,)


@pytest.mark.filterwarnings("ignore:nn.calibrate.*run again")
def test_a_layer_that_blocks_share_sees_all_its_inputs():
    shared = torch.nn.Linear(32, 32)
    model = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(32, 32), shared) for _ in range(3)])
    assert [row.tokens for row in mx.nn.summary(calibrate(model, W4, [torch.randn(50, 32)])).rows[:2]] == [
        (50,),
        (150,),
    ]


def test_work_is_linear_and_memory_constant_in_the_depth(monkeypatch):
    alive, most, calls, start = weakref.WeakSet(), [], [], statistics.Statistics.__init__

    def counted(self, *arguments):
        start(self, *arguments)
        alive.add(self)
        most.append(len(alive))

    monkeypatch.setattr(statistics.Statistics, "__init__", counted)
    model = Chain(depth=20)
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    calibrate(model, W4, list(torch.randn(3, 50, 32)))
    assert max(most) <= 2 and len(calls) == 1 + 3


@pytest.mark.filterwarnings("ignore:nn.calibrate.*(no tokens|run again)")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "granitemoe", "llama4_text", "dbrx", "gemma3n_text"])
def test_models_gain_and_stay_as_they_were(kind):
    model = build(kind)
    before = model(TOKENS).logits
    names = [name for name in selection.selected(model, "*", ()) if not selection.is_router(model, name)]
    assert error(model, calibrate(model, include=names)) < 0.7 * error(model, mx.nn.convert(model, W4, names))
    same(model(TOKENS).logits, before)


def test_padding_is_left_out_of_every_form_of_batch():
    model, lengths = build("granitemoe"), [48, 20, 33, 48, 7, 41]
    mask = torch.arange(48) >= 48 - torch.tensor(lengths)[:, None]
    wanted = calibrate(model, batches=[row[-length:] for row, length in zip(TOKENS, lengths, strict=True)])
    rows = [
        {"input_ids": ids * real, "attention_mask": real.long()}
        for ids, real in zip(TOKENS, mask, strict=True)
    ]
    for batches in (
        rows,
        torch.utils.data.DataLoader(rows, 4),
        {"input_ids": TOKENS, "attention_mask": mask},
    ):
        same(codes(calibrate(model, batches=batches)), codes(wanted))
    totals = {sum(row.tokens) for row in mx.nn.summary(wanted).rows if row.tokens}
    assert totals == {sum(lengths), 2 * sum(lengths)}


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = mx.nn.GroupedLinear(3, 64, 32)

    def forward(self, x):
        return self.experts(x, mx.Groups.from_counts([len(x) - 4, 0, 4]))


@pytest.mark.parametrize("name", ["nvfp4_w4a4_static", "int8_static"])
def test_experts_have_their_own_tokens_and_scales(name):
    model, x, recipe = Routed(), torch.randn(300, 64), getattr(mx.recipes, name)
    x[-4:] /= 10
    with pytest.warns(UserWarning, match=r"had no tokens.*experts\.weight\[1\]"):
        low = calibrate(model, recipe, [x])
    nearest = mx.nn.convert(model, recipe, frozen=True).experts.weight.value
    same(low.experts.weight.value[1].dequantize(), nearest[1].dequantize())
    wanted = mx.init(recipe, x, model.experts.weight.mT, mx.Groups.from_counts([296, 0, 4])).state[
        "forward_lhs"
    ]
    same(low.experts.variables.forward_lhs.scale, wanted["scale"][[0, 0, 2]])
    assert mx.nn.summary(low).rows[0].tokens == (296, 0, 4) and "0 to 296" in repr(mx.nn.summary(low))


def test_inputs_that_are_not_finite_give_a_named_fallback():
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32)), torch.randn(99, 32)
    x[3, 3] = torch.inf
    with pytest.warns(UserWarning, match=r"not finite, and are rounded to nearest: .?0\.weight"):
        same(codes(calibrate(model, W4, [x])), codes(mx.nn.convert(model, W4, frozen=True)))
    for batches, message in ((["some text"], "Tokenize"), ([], "at least one batch")):
        with pytest.raises((TypeError, ValueError), match=message):
            calibrate(model, W4, batches)


def test_it_is_ready_to_export(tmp_path):
    low = calibrate(build("llama"), mx.recipes.nvfp4_w4a4_static, exclude="lm_head")
    mx.nn.save_pretrained(low, tmp_path)
    same(mx.nn.from_pretrained(tmp_path)(TOKENS).logits, low(TOKENS).logits)


@pytest.mark.parametrize("bits", [5, 6.5, 12])
def test_the_mix_is_the_best_of_all(bits):
    model, x, candidates = Chain(), torch.randn(200, 32), [W4, mx.recipes.int8, None]
    with torch.no_grad():
        model.blocks[1].weight *= 3
    layers, seen, scores = dict(model.named_modules()), {}, {}
    layers = {name: layer for name, layer in layers.items() if isinstance(layer, torch.nn.Linear)}
    found = mx.nn.choose_recipes(
        model, candidates, [x], bits=bits, loss=lambda y: y.square().sum(), progress=False
    )
    assert all(p.grad is None for p in model.parameters())
    for name, layer in layers.items():
        layer.register_forward_hook(lambda _, args, y, name=name: seen.update({name: (args[0], y)}))
    gradients = torch.autograd.grad(model(x).square().sum(), [y for _, y in seen.values()])
    for (name, (rows, y)), gradient in zip(dict(seen).items(), gradients, strict=True):
        for recipe in candidates[:2]:
            low = mx.nn.convert(layers[name], recipe, frozen=True)
            scores[name, recipe] = ((low(rows) - y) * gradient).square().sum().item(), low.weight.value.nbytes
        scores[name, None] = 0, 4096
    mixes = [dict(zip(layers, mix, strict=True)) for mix in itertools.product(candidates, repeat=4)]
    fitting = [mix for mix in mixes if sum(scores[pair][1] for pair in mix.items()) * 8 <= bits * 4096]
    assert found == min(fitting, key=lambda mix: sum(scores[pair][0] for pair in mix.items()))


@pytest.mark.filterwarnings("ignore:nn.calibrate")
def test_fused_layers_get_one_recipe():
    model = build("qwen2_moe")
    mix = mx.nn.choose_recipes(model, [W4, W8], TOKENS, bits=6.5, exclude="lm_head", progress=False)
    for first, other in (("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj")):
        assert all(mix[name] == mix[name.replace(first, other)] for name in mix if name.endswith(first))
    rows = [row for row in mx.nn.summary(calibrate(model, mix)).rows if row.frozen]
    assert (
        5.5 < 8 * sum(row.nbytes for row in rows) / sum(torch.Size(row.shape).numel() for row in rows) <= 6.5
    )
    with pytest.raises(ValueError, match=r"need 4\.5\d* bits per weight"):
        mx.nn.choose_recipes(model, [W4, W8], TOKENS, bits=4)
