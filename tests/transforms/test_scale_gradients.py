"""The gradients of given scales, clipped gradients, and amax beside a quantization."""

import math

import pytest
import torch

import mxarray as mx
from mxarray.core.geometry import Geometry
from mxarray.primitives import quantize_gradients
from mxarray.transforms.rules.quantize import quantize_with_amax
from tests.formats.own import Powers, if4, mx6

INT4 = mx.per_tensor(mx.int4)
GROUPS = mx.Groups.from_counts([5, 0, 33, 29])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fake(x, format, axis=-1, **options):
    return mx.dequantize(mx.quantize(x, format, axis, **options))


def gradients(function, cotangent, *args):
    args = [arg.detach().requires_grad_() for arg in args]
    return torch.autograd.grad(function(*args), args, cotangent)


def close(found, expected, tolerance=2e-5):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def test_the_gradient_of_a_scale_is_not_zero():
    x = torch.tensor([-5, 0.3, 3.6, 3.8])
    found = [mx.grad(lambda s, i=i: fake(x, INT4, scale=s)[i])(torch.tensor(0.5)) for i in range(4)]
    assert found == pytest.approx([-8, 0.4, -0.2, 7], abs=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("zero", [0.0, 2.3, -4.2])
def test_per_tensor_as_torch(backend, zero):
    """Multiples of 1/8 include the ties. Torch misrounds a negative zero point, so its range is 0 to 15."""
    x = torch.cat([3 * normal(6, 97), torch.arange(-48, 49)[None] / 8])
    args = normal(7, 97, seed=1), x, torch.tensor([0.5]), torch.tensor([zero])
    expected = gradients(
        lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(x, s, z + 8, 0, 15, 1.0), *args
    )
    with mx.backend(backend):
        found = gradients(lambda x, s, z: fake(x, INT4, scale=s, zero_point=z, gradient="clipped"), *args)
    assert torch.equal(found[0], expected[0])
    close(found[1], expected[1])
    close(found[2], expected[2])


@pytest.mark.parametrize("axis", [-1, -2])
def test_per_channel_as_torch(axis):
    args = normal(40, 40, seed=1), 9 * normal(40, 40), 0.05 + normal(40).abs() / 9, (9 * normal(40)).round()
    expected = gradients(
        lambda *a: torch._fake_quantize_learnable_per_channel_affine(*a, -1 - axis, -128, 127, 1.0), *args
    )
    found = gradients(
        lambda x, s, z: fake(x, mx.per_axis(mx.int8), axis, scale=s, zero_point=z, gradient="clipped"), *args
    )
    assert not expected[0].all()
    for pair in zip(found, expected, strict=True):
        close(*pair, 1e-4)


def owners(cover):
    """The flat position of the scale of each value."""
    return cover.expand(torch.arange(math.prod(cover.scale_shape)).view(cover.scale_shape)).expand(
        cover.shape
    )


def formulas(x, q, cotangent):
    """In float64, from the decoded values: the mask, and the gradients of the stored parts."""
    cover = Geometry(x.shape, q.format, q.axis, q.groups, x.ndim == 1)
    parts, x, y = q.parts, x.double(), mx.dequantize(q, torch.float32).double()
    scale = next(iter(parts.values())).double().flatten()[owners(cover)]
    outer = 1 if q.global_scale is None else q.global_scale.double().flatten()[owners(cover.outer)]
    unit = scale * outer
    if len(parts) > 1 and q.format != if4:
        runs = q.format.scaling.scales(parts).double()
        blocks = runs.repeat_interleave(q.format.run // runs.shape[-1], -1).flatten(0, -2)
        place = mx.core.row_indices.places(x.shape[q.axis], q.groups if q.axis == -2 else None, x.device)[0]
        unit = blocks[owners(cover), (place % q.format.run).view(-1, *[1] * (-1 - q.axis))] * outer
    if q.format == mx.hif4:  # which multiplies by a rounded reciprocal
        unit = unit / scale / (1 / scale).bfloat16()
    element = q.format.grid
    table = sorted(
        {v for c in range(1 << element.bits) if element.min <= (v := element.value(c)) <= element.max}
    )
    low, high = 1.5 * table[0] - table[1] / 2, 1.5 * table[-1] - table[-2] / 2
    if q.format == if4:
        high = torch.where(parts["is_int"].flatten()[owners(cover)] == 1, 7.5 * 6 / 7, 7)
        low = -high
    live = torch.tensor(True) if q.groups is None else torch.arange(x.shape[-2])[:, None] < q.groups.ends[-1]
    inside = (x >= low * unit) & (x <= high * unit) & live
    terms = cotangent * (y - x * inside)

    def sums(terms, cover):
        terms = torch.where(live, terms, 0).flatten()
        return terms.new_zeros(math.prod(cover.scale_shape)).index_add(0, owners(cover).flatten(), terms)

    by_outer = None if q.global_scale is None else sums(terms / outer, cover.outer).view(cover.global_shape)
    return inside, sums(terms / scale, cover).view(cover.scale_shape), by_outer


FORMATS = {
    "int4 per tensor": INT4,
    "e4m3 per axis": mx.per_axis(mx.e4m3),
    "hif8 per tensor": mx.per_tensor(mx.hif8),
    "int3 tiles": mx.per_block(mx.int3, (16, 24)),
    "nf4": mx.Format(mx.nf4, 64, torch.bfloat16),
    "powers": mx.per_block(Powers(), 8),
    "mxfp4": mx.mxfp4,
    "mxint8": mx.mxint8,
    "nvfp4": mx.nvfp4,
    "nvfp4 per token": mx.nvfp4.replace(outer="axis"),
    "nvfp4_2d": mx.nvfp4_2d,
    "hif4": mx.hif4,
    "dual": mx.mxfp4_dual.replace(outer=64),
    "mx6": mx6,
    "if4": if4,
}
PLACES = {
    "rows": ((2, 70, 75), -1, GROUPS),
    "columns": ((2, 70, 75), -2, GROUPS),
    "ungrouped": ((37, 75), -2, None),
    "vector": ((75,), -1, None),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_follows_the_formulas(name, place):
    (shape, axis, groups), format = PLACES[place], FORMATS[name]
    cover = Geometry(shape, format, axis, groups, len(shape) == 1)
    x, cotangent = normal(*shape), normal(*shape, seed=1)
    outer = 0.7 + normal(*cover.global_shape, seed=2).abs() / 9
    scale = (0.5 + normal(*cover.scale_shape, seed=3).abs()) / format.grid.max / (4 if name == "hif4" else 1)
    options = {"groups": groups, "gradient": "clipped"}
    if place == "ungrouped":
        options |= {"rounding": "stochastic", "key": mx.random.key(0)}
    q = mx.quantize(x, format, axis, scale=scale, global_scale=outer, **options)
    inside, by_scale, by_outer = formulas(x, q, cotangent)
    assert 0.05 < inside.float().mean() < 0.99
    for backend in ("cpu", "reference"):
        with mx.backend(backend):
            found = gradients(
                lambda x, s, g: fake(x, format, axis, scale=s, global_scale=g, **options),
                cotangent,
                x,
                scale,
                outer,
            )
        assert torch.equal(found[0], cotangent * inside)
        close(found[1], by_scale)
        close(found[2], by_outer, 2e-4)


@pytest.mark.parametrize("format", [mx.mxfp4, mx.per_axis(mx.int4), mx6], ids=str)
def test_a_leading_axis_and_a_broadcast_scale(format):
    x, cotangent, scale = normal(35, 70, 3), normal(35, 70, 3, seed=1), torch.tensor([0.05, 0.1, 0.2])
    inside, by_scale, _ = formulas(x, mx.quantize(x, format, 0, groups=GROUPS, scale=scale), cotangent)
    found = gradients(
        lambda x, s: fake(x, format, 0, groups=GROUPS, scale=s, gradient="clipped"), cotangent, x, scale
    )
    assert torch.equal(found[0], cotangent * inside)
    close(found[1], by_scale.sum((0, 1)))


@pytest.mark.parametrize("format", [mx.nvfp4, mx.mxfp4_dual, mx.hif4], ids=str)
def test_measured_scales_are_constants_under_a_given_global_scale(format):
    x, cotangent, outer = normal(9, 128), normal(9, 128, seed=1), torch.tensor(0.0007)
    expected = formulas(x, mx.quantize(x, format, global_scale=outer), cotangent)[2].sum()
    found = gradients(lambda x, g: fake(x, format, global_scale=g), cotangent, x, outer)
    assert torch.equal(found[0], cotangent)
    close(found[1], expected, 1e-4)


def test_a_scale_by_itself_is_the_whole_factor():
    x, cotangent, scale = normal(9, 64), normal(9, 64, seed=1), 0.1 + normal(9, 4).abs()
    q = mx.quantize(x, mx.nvfp4, scale=scale)
    (found,) = gradients(lambda s: fake(x, mx.nvfp4, scale=s), cotangent, scale)
    close(found, formulas(x, q, cotangent)[1] / q.global_scale)


def test_measured_scales_clip_too():
    x = torch.tensor([7.5, -7.0, 6.9, 1.0])
    assert mx.grad(lambda x: fake(x, mx.mxfp4, gradient="clipped").sum())(x).tolist() == [0, 0, 1, 1]
    assert mx.grad(lambda x: fake(x, mx.mxfp4).sum())(x).tolist() == [1, 1, 1, 1]


def test_a_scale_of_zero_can_recover():
    x = torch.tensor([1.0, 0.0, 2.0, -1.0])
    assert mx.grad(lambda s: fake(x, INT4, scale=s).sum())(torch.tensor(0.0)) == 7 + 7 - 8


@pytest.mark.parametrize("format", [INT4, mx.nvfp4, mx.hif4], ids=str)
@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32), (0,)], ids=str)
def test_an_empty_input_gives_a_gradient_of_zero(format, shape):
    x = torch.zeros(shape)
    for backend in ("cpu", "reference"):
        with mx.backend(backend):
            found = gradients(
                lambda x, s: fake(x, format, scale=s, gradient="clipped"), x, x, torch.tensor(0.5)
            )
        assert found[0].shape == shape and found[1] == 0


def test_smoothing_comes_first():
    x, cotangent, smooth, scale = normal(9, 16), normal(9, 16, seed=1), normal(16).exp(), torch.tensor(0.2)
    found = gradients(lambda s: fake(x, INT4, scale=s, smooth=smooth), cotangent, scale)
    assert found == gradients(lambda s: fake(x * smooth, INT4, scale=s), cotangent, scale)


def test_constant_parts_save_nothing_large():
    sizes, x = [], normal(64, 64).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        mx.quantize(x, INT4, scale=torch.tensor(0.1))
        quantize_with_amax(x, INT4, -1, scale=torch.tensor(0.1))
    assert max(sizes, default=0) <= 1


def loss(x, scale, outer):
    options = {"scale": scale, "global_scale": outer, "gradient": "clipped"}
    return fake(x, mx.nvfp4, **options).square().sum()


@pytest.mark.parametrize("shape", [(32,), (6, 32)])
@pytest.mark.parametrize("in_axes", [(0, 0, 0), (0, None, None), (None, 0, None)])
def test_vmap_equals_a_loop(in_axes, shape):
    batches = normal(3, *shape), 1 + normal(3, 2).abs(), torch.tensor([0.1, 0.2, 0.3])
    args = [batch if axis == 0 else batch[0] for batch, axis in zip(batches, in_axes, strict=True)]
    found = mx.vmap(mx.grad(loss, (0, 1, 2)), in_axes)(*args)
    for i in range(3):
        example = [arg[i] if axis == 0 else arg for arg, axis in zip(args, in_axes, strict=True)]
        for batch, expected in zip(found, gradients(loss, None, *example), strict=True):
            close(batch[i], expected)


def test_compiled_equals_eager():
    def step(x, scale, outer):
        q, amax = quantize_with_amax(x, mx.per_tensor(mx.e4m3), -1, groups=GROUPS, scale=outer)
        return loss(x, scale, outer) + mx.dequantize(q).sum(), amax

    args, function = (
        (normal(70, 32), torch.tensor([1.0, 2.0]), torch.tensor(0.2)),
        mx.grad(step, (0, 1, 2), True),
    )
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*args), function(*args))


def test_the_differentiable_form_has_the_derivatives_of_the_plain_formula():
    x, format = 3 * normal(70, 24), mx.per_block(mx.int4, 8)
    values = {
        "scale": 0.2 + normal(70, 3).abs(),
        "zero_point": normal(70, 3).round(),
        "global_scale": torch.tensor(0.7),
    }
    q, names = mx.quantize(x, format, **values), tuple(values)

    def plain(cotangent, scale, zero, outer):
        step, zeros = (scale * outer).repeat_interleave(8, -1), zero.repeat_interleave(8, -1)
        shifted = x / step + zeros
        codes = torch.where(
            (shifted.round() - -0.5).abs() < 8,
            shifted + (shifted.round() - shifted).detach(),
            shifted.detach().clamp(-8, 7),
        )
        return torch.autograd.grad((codes - zeros) * step, (scale, zero, outer), cotangent, create_graph=True)

    def ours(cotangent, *parts):
        given = dict(zip(names, parts, strict=True))
        return quantize_gradients.differentiable_gradients(x, q, cotangent, names, given).values()

    found, expected = (
        gradients(
            lambda *a, f=f: sum(g.square().sum() for g in f(*a)),
            None,
            normal(70, 24, seed=1),
            *values.values(),
        )
        for f in (ours, plain)
    )
    for pair in zip(found, expected, strict=True):
        close(*pair, 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
@pytest.mark.parametrize(
    ("format", "given"),
    [
        (mx.per_tensor(mx.e4m3), {"scale": 0.004}),
        (mx.per_tensor(mx.hif8), {"scale": 0.1}),
        (mx.per_tensor(mx.int8), {}),
        (mx.nvfp4, {"global_scale": 0.001}),
        (mx.hif4, {}),
        (mx.per_axis(mx.int4), {"scale": 0.3}),
        (mx.nvfp4_2d.replace(outer="axis"), {}),
    ],
    ids=str,
)
def test_amax_comes_with_the_same_quantization(backend, format, given):
    x = normal(2, 70, 72).bfloat16()
    x[1, 6, 3], x[:, 68] = math.nan, math.inf
    for source, axis, groups in [
        (x, -1, GROUPS),
        (x[0], -2, GROUPS),
        (x[:, :5], -2, None),
        (x[0, 0], -1, None),
        (x[0, :0], -1, None),
    ]:
        with mx.backend(backend):
            q, amax = quantize_with_amax(source, format, axis, groups=groups, **given)
        with mx.backend("reference"):
            expected = mx.quantize(source, format, axis, groups=groups, **given)
        assert torch.equal(q.data, expected.data)
        torch.testing.assert_close(mx.dequantize(q), mx.dequantize(expected), rtol=0, atol=0, equal_nan=True)
        pieces = [torch.atleast_2d(source)] if groups is None else source.split([5, 0, 33, 29, 3], -2)[:-1]
        maxima = [
            torch.nn.functional.pad(piece.flatten(-2), (0, 1)).abs().amax(-1).float() for piece in pieces
        ]
        maxima = maxima[0] if groups is None else torch.stack(maxima, -1)
        torch.testing.assert_close(
            *(m.nan_to_num(math.inf, math.inf) for m in (amax, maxima)), rtol=0, atol=0
        )


def test_amax_has_no_gradient_and_changes_none():
    x, cotangent, scale = normal(3, 8, 16), normal(3, 8, 16, seed=1), torch.tensor([0.1, 0.2, 0.3])
    found = gradients(
        lambda x, s: mx.dequantize(quantize_with_amax(x, INT4, -1, scale=s)[0]), cotangent, x, scale
    )
    torch.testing.assert_close(found, gradients(lambda x, s: fake(x, INT4, scale=s), cotangent, x, scale))
    assert not quantize_with_amax(x.requires_grad_(), INT4, -1)[1].requires_grad
    assert torch.equal(mx.vmap(lambda v: quantize_with_amax(v, INT4, -1)[1])(x[0]), x[0].abs().amax(-1))


def test_errors():
    with pytest.raises(ValueError, match=r"quantize: gradient .*'clipped'"):
        mx.quantize(normal(4), mx.mxfp4, gradient="clip")
    for zero in (7.6, math.nan):
        with pytest.raises(ValueError, match="zero_point must round to -8 to 7"):
            mx.quantize(normal(4), INT4, scale=1.0, zero_point=zero)
