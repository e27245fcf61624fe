"""mx.Static, against torch's observers and fake quantization."""

import pytest
import torch
from torch.ao.quantization import MinMaxObserver

import mxarray as mx
from tests.adaptive.own import E4M3, problem, step
from tests.transforms.helpers import jit

AFFINE = mx.Quantizer(mx.per_tensor(mx.int8), symmetric=False)
every_kind = pytest.mark.parametrize("format", [E4M3, AFFINE, mx.nvfp4], ids=["fp8", "affine", "nvfp4"])


def identity(format):
    layer = mx.nn.Linear(32, 32, bias=False, recipe=mx.Recipe.forward_only(mx.Static(format), None))
    torch.nn.init.eye_(layer.weight)
    return layer, layer.variables.forward_lhs


def test_training_observes_the_range_as_torch_does_and_evaluation_keeps_it():
    (layer, state), observer = identity(AFFINE), MinMaxObserver(dtype=torch.qint8)
    for shift, size in [(1, 1), (-2, 3), (0, 0.1), (9, 1)]:
        layer(observer(torch.randn(50, 32) * size + shift)).sum().backward()
    scale, zero_point = observer.calculate_qparams()
    assert state.scale.item() == pytest.approx(scale.item(), rel=0.01)
    assert abs(state.zero_point.item() - zero_point.item()) <= 1
    before, x = (state.scale.item(), int(state.zero_point)), torch.randn(8, 32) * 20
    y = layer.eval()(x)
    y.sum().backward()
    assert (state.scale.item(), int(state.zero_point)) == before
    torch.testing.assert_close(y, torch.fake_quantize_per_tensor_affine(x, *before, -128, 127))


@every_kind
def test_without_data_each_call_measures_and_the_same_data_changes_nothing(format):
    (layer, state), x = identity(format), torch.randn(8, 32)
    torch.testing.assert_close(layer(x), mx.dequantize(mx.quantize(x, format)))
    assert state.scale == 0
    scales = []
    for batch in (x, x, x * torch.inf, x * torch.nan, x * 0, x / 2):
        layer(batch).sum().backward()
        scales.append(state.scale.item())
    assert len(set(scales)) == 1 and scales[0] > 0


def test_a_stored_scale_is_used_exactly():
    (layer, state), x = identity(E4M3), torch.randn(8, 32) * 5
    state.scale.fill_(0.0123)
    expected = (x / state.scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * state.scale
    torch.testing.assert_close(layer(x), expected, rtol=1e-6, atol=0)
    frozen = mx.nn.convert(layer, layer.recipe, frozen=True)
    assert torch.equal(frozen(x), layer(x))


def test_a_global_scale_survives_a_file_that_stores_its_reciprocal():
    x, groups = torch.randn(4096, 16), mx.Groups.from_counts([1] * 4096)
    recipe = mx.Recipe.forward_only(mx.Static(mx.nvfp4), None)
    scale = mx.init(recipe, x, torch.ones(4096, 16, 1), groups).state["forward_lhs"]["scale"]
    assert torch.equal(scale.reciprocal().reciprocal(), scale)


@every_kind
def test_each_expert_has_its_own_scale_eager_and_compiled(format):
    recipe, (x, w, groups, dy) = mx.Recipe.forward_only(mx.Static(format), mx.mxfp8), problem()
    first = mx.init(recipe, torch.zeros_like(x), w, groups)

    def advanced(variables, x):
        return mx.advance(variables, step(recipe, variables, x, w, groups, dy)[3]).state["forward_lhs"]

    state = advanced(first, x)
    alone = [mx.init(recipe, rows, w[0]).state["forward_lhs"]["scale"] for rows in (x[:33], x[33:40])]
    assert state["scale"].tolist() == [alone[0].item(), 0, alone[1].item()]
    torch.testing.assert_close(jit(advanced)(first, x), state)


@every_kind
def test_two_calls_in_one_step_are_combined(format):
    (twice, a), (once, b), x = identity(format), identity(format), torch.randn(8, 32)
    (twice(x - 1) + twice(x * 3)).sum().backward()
    once(torch.cat([x - 1, x * 3])).sum().backward()
    assert a.scale.item() == pytest.approx(b.scale.item(), rel=0.01)


def test_formats_without_such_a_scale_and_unused_options_are_refused():
    assert mx.Static(mx.Quantizer(E4M3)) == mx.Static(E4M3)
    with pytest.raises(ValueError, match="a scale for the whole tensor"):
        mx.Static(mx.mxfp8)
    with pytest.raises(ValueError, match="takes no option"):
        mx.Static(mx.Quantizer(mx.nvfp4, "mse"))
    with pytest.raises(TypeError, match="needs a format"):
        mx.Static(mx.e4m3)
