"""Array operations against decoding first, bit for bit."""

import math
import random

import pytest
import torch

import mxarray as mx
from tests.formats import own
from tests.helpers import assert_equal, assert_same_bytes, varied

QUANTIZERS = [
    mx.mxfp8,
    mx.mxfp6_e2m3,
    mx.mxfp4,
    mx.nvfp4,
    mx.nvfp4_2d,
    mx.nvfp4.replace(outer="axis"),
    mx.nvfp4_2d.replace(outer="axis"),
    mx.nvfp4.replace(outer=64),
    mx.hif4,
    mx.mxfp4_dual,
    own.mx6,
    mx.per_tensor(mx.e4m3),
    mx.per_axis(mx.int3),
    mx.per_block(mx.nf4, (4, 32)),
    mx.Quantizer(mx.per_block(mx.int4, 32), symmetric=False),
    mx.Quantizer(mx.mxfp4, prescale=0.75),
]
every_quantizer = pytest.mark.parametrize("quantizer", QUANTIZERS, ids=str)


@pytest.fixture(autouse=True)
def _without_kernels():
    with mx.backend("emulated"):
        yield


def some_value(rng, quantizer):
    """In any rank, blocked axis, grouping, orientation and layouts that the format can have."""
    while True:
        shape = [rng.choice([1, 2, 3, 4, 8]) for _ in range(rng.randint(1, 4))]
        axis = rng.choice([-1, -1, -2, -2, -3])
        try:
            shape[axis] = rng.choice([64, 128, 128, 67, 192])
            groups = mx.Groups.from_counts([shape[-2] // 3, shape[-2] // 2]) if rng.random() < 0.2 else None
            q = mx.quantize(varied(*shape), quantizer, axis, groups=groups)
            if axis == -1 and groups is None and rng.random() < 0.15:
                q = mx.vmap(lambda x: mx.quantize(x, quantizer))(varied(3, shape[-1]))
            q = mx.to_layout(q, mx.NZ) if rng.random() < 0.25 else q
            q = mx.to_scale_layout(q, rng.choice(["plain", "plain", "paired", "swizzled"]))
            return q.mT if rng.random() < 0.3 else q
        except (ValueError, IndexError):
            continue


def some_index(rng, shape):
    position = rng.randrange(len(shape))
    length = shape[position]
    bounds = [None, 0, 1, 3, 4, 32, 64, 128, -1]
    item = rng.choice(
        [
            rng.randrange(-length, length),
            [length - 1, 0, 0],
            *[slice(rng.choice(bounds), rng.choice(bounds), rng.choice([1, 1, 1, 2])) for _ in range(4)],
        ]
    )
    return (*[slice(None)] * position, item)


def some_shape(rng, shape):
    shape = list(shape)
    for _ in range(rng.randint(1, 2)):
        i = rng.randrange(len(shape))
        piece = math.gcd(shape[i], rng.choice([1, 2, 16, 32, 64]))
        if rng.random() < 0.5:
            shape[i : i + 2] = [math.prod(shape[i : i + 2])]
        else:
            shape[i : i + 1] = rng.choice([[shape[i] // piece, piece], [piece, shape[i] // piece]])
    return shape


def some_operation(rng, name, q):
    """A function of a quantized tensor or of its values."""
    index, shape, axis = some_index(rng, q.shape), some_shape(rng, q.shape), rng.randrange(-q.ndim, q.ndim)
    order, new_axis = rng.sample(range(q.ndim), q.ndim), rng.randint(0, q.ndim)
    return {
        "index": lambda a, b: a[index],
        "reshape": lambda a, b: a.reshape(shape),
        "permute": lambda a, b: a.permute(*order),
        "concatenate": lambda a, b: mx.concatenate([a, b, a], axis),
        "stack": lambda a, b: mx.stack([a, b], new_axis),
    }[name]


def another(rng, q, quantizer):
    """Other values, arranged like `q`."""
    if q._vectors or rng.random() < 0.3:
        return q
    if q.groups is None and rng.random() < 0.5:
        return mx.quantize(varied(*q.shape), quantizer, q.axis)
    like = q.mT if q.transposed else q
    other = mx.quantize(varied(*like.shape), quantizer, like.axis, groups=q.groups)
    return other.mT if q.transposed else other


@every_quantizer
@pytest.mark.parametrize("name", ["index", "reshape", "permute", "concatenate", "stack"])
def test_an_operation_commutes_with_decoding_or_is_refused(quantizer, name, cases=14):
    rng, done = random.Random(f"{quantizer} {name}"), 0
    for _ in range(cases):
        a = some_value(rng, quantizer)
        b, operation = another(rng, a, quantizer), some_operation(rng, name, a)
        try:
            result = operation(a, b)
        except (ValueError, IndexError) as error:
            reasons = "cannot be exact|is blocked|groups|stays a matrix|but they differ|a multiple of"
            assert any(reason in str(error) for reason in reasons.split("|")), error
            continue
        done += 1
        assert result.format == a.format
        assert_equal(result.dequantize(), operation(a.dequantize(), b.dequantize()))
    assert done >= cases // 7


OPERATIONS = {
    "slice": lambda a, b: a[..., 32:, 64:],
    "reshape": lambda a, b: a.reshape(2, 2, 32, -1),
    "permute": lambda a, b: a.permute(0, 2, 1).reshape(1, 2, 128, 64).permute(1, 0, 3, 2),
    "concatenate": lambda a, b: mx.concatenate([a, b, a]),
    "rejoin": lambda a, b: mx.concatenate([a[:, 32:], a[:, :32]], 1),
    "stack": lambda a, b: mx.stack([b, a], 1),
    "chain": lambda a, b: mx.concatenate([a[:, 32:], a], 1).reshape(2, 3, 32, -1).permute(1, 0, 3, 2),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_vmap_and_jit(name, format=mx.nvfp4):
    def loss(x, y, decode_first=False):
        a, b = mx.quantize(x, format), mx.quantize(y, format)
        if decode_first:
            return OPERATIONS[name](a.dequantize(), b.dequantize()).cumsum(-1).square().sum()
        return OPERATIONS[name](a, b).dequantize().cumsum(-1).square().sum()

    x, y = varied(2, 2, 64, 128), varied(2, 64, 128)
    expected = torch.stack([mx.grad(loss)(example, y, True) for example in x])
    assert expected.any()
    batched = mx.vmap(mx.grad(loss), in_axes=(0, None))
    torch.testing.assert_close(batched(x, y), expected)
    if name == "chain":
        torch.testing.assert_close(mx.jit(batched, backend="aot_eager")(x, y), expected)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp4, mx.nvfp4], ids=str)
def test_the_kernels_read_slices_and_permutations_as_views(format, axis):
    q = mx.quantize(varied(2, 3, 96, 128), format, axis)
    view = q[..., 32:, 64:].permute(1, 0, 2, 3)
    assert view.data.untyped_storage().data_ptr() == q.data.untyped_storage().data_ptr()
    assert view.scales.untyped_storage().data_ptr() == q.scales.untyped_storage().data_ptr()
    values = q.dequantize()[..., 32:, 64:].permute(1, 0, 2, 3)
    left, right = (view, view.mT) if axis == -1 else (view.mT, view)
    with mx.backend("cpu"):
        assert_equal(view.dequantize(), values)
        product = values @ values.mT if axis == -1 else values.mT @ values
        torch.testing.assert_close(left @ right, product, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("quantizer", [mx.mxfp6_e2m3, mx.hif4, mx.nvfp4.replace(outer="axis")], ids=str)
def test_a_cache_that_grows_has_the_bytes_of_one_quantization(quantizer):
    x = varied(2, 5, 67)
    cache = mx.quantize(x[:, :0], quantizer)
    for token in x.split(1, 1):
        cache = mx.concatenate([cache, mx.quantize(token, quantizer)], 1)
    assert_same_bytes(cache, mx.quantize(x, quantizer))


@pytest.mark.parametrize("format", [mx.mxfp4, mx.nvfp4], ids=str)
def test_an_empty_value_takes_any_empty_shape(format):
    q = mx.quantize(varied(2, 0, 128), format)
    for shape in ((2, 0, 4, 32), (0, 128), (0,), (3, 5, 0)):
        assert q.reshape(shape).dequantize().shape == shape


def test_a_slice_leaves_zeros_in_unused_bits():
    q = mx.quantize(-torch.ones(2, 8), mx.per_axis(mx.int4))[:, :3]
    assert_same_bytes(q, mx.quantize(-torch.ones(2, 3), mx.per_axis(mx.int4)))


def test_scales_of_whole_runs_are_repeated_for_their_pieces():
    for format in (mx.nvfp4, mx.mxfp4_dual, mx.per_axis(mx.int8), mx.per_tensor(mx.e4m3)):
        q = mx.quantize(varied(6, 1024), format)
        assert_equal(q.reshape(2, 3, 8, 128).dequantize(), q.dequantize().reshape(2, 3, 8, 128))


def test_a_scale_over_the_joined_axis_must_be_the_same():
    def join(x, y, **given):
        return mx.concatenate([mx.quantize(x, mx.nvfp4, **given), mx.quantize(y, mx.nvfp4, **given)])

    x, y = varied(4, 32), varied(3, 32)
    assert_same_bytes(
        join(x, y, global_scale=0.01), mx.quantize(torch.cat([x, y]), mx.nvfp4, global_scale=0.01)
    )
    for function in (join, mx.jit(lambda x, y: join(x, y), backend="aot_eager")):
        with pytest.raises(ValueError, match=r"one global scale of nvfp4 covers .* but they differ"):
            function(x, y)


def test_groups_that_vmap_gave_each_example_move_with_it():
    def grouped(x, ends):
        return mx.quantize(x, mx.nvfp4, -2, groups=mx.Groups.from_ends(ends))

    q = mx.vmap(grouped)(varied(2, 3, 40, 4), torch.tensor([[7, 40], [20, 33]]))
    for operation in (
        lambda a: a.reshape(6, 40, 4),
        lambda a: a.permute(1, 0, 3, 2),
        lambda a: mx.concatenate([a, a[1:]]),
        lambda a: mx.stack([a, a], 1),
    ):
        assert_equal(operation(q).dequantize(), operation(q.dequantize()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: q.reshape(4, 5), "product is the 256 values"),
        (lambda q: q.reshape(-1, -1), "at most one of them -1"),
        (lambda q: q.reshape(16, 16), "one scale covers 32 values"),
        (lambda q: q.reshape(4.0, 64), "must be an integer"),
        (lambda q: q.permute(0, 0), "each of the 2 axes once"),
        (lambda q: mx.concatenate(q), "list or tuple"),
        (lambda q: mx.stack([]), "at least one"),
        (lambda q: mx.concatenate([q, q.dequantize()]), "needs a QuantizedTensor"),
        (lambda q: mx.concatenate([q, q.mT]), "same blocked axis"),
        (lambda q: mx.concatenate([q, mx.quantize(q.dequantize(), mx.mxfp4)]), "same format"),
        (lambda q: mx.concatenate([q, q[:, :32]]), "same shape but for axis -2"),
        (lambda q: mx.concatenate([mx.quantize(varied(4, 40), mx.mxfp8), q], 1), "a multiple of 32"),
        (lambda q: mx.stack([q, q], 3), "axis must be from -3 to 2"),
        (lambda q: mx.quantize(varied(2, 3, 32), mx.nvfp4).permute(1, 0, 2), "cover the trailing matrix"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(mx.quantize(varied(4, 64), mx.mxfp8))
