"""Formats and options without a kernel stay on the vector cores, and match the reference."""

import contextlib
from typing import ClassVar

import pytest
import torch

import mxarray as mx
from tests import cann
from tests.helpers import assert_equal, assert_same_bytes, varied
from tests.transforms.helpers import close, pull

T, K, N = 80, 128, 64
COUNTS, KEY, BF16 = [40, 0, 33], mx.random.key(0), torch.bfloat16
reference = mx.backend("reference")


class Halves(mx.Scaling):
    """A user's scaling: a power of two, and a bit that halves it for each 8 small values."""

    parts: ClassVar = {"scale": mx.Part(mx.e8m0), "small": mx.Part(1, span=8)}

    def choose(self, blocks, element):
        return blocks.abs().amax(-1) * (2 / element.max)

    def refine(self, blocks, scale, element):
        return {"small": blocks.abs().unflatten(-1, (-1, 8)).amax(-1) < scale * (element.max / 2)}

    def scales(self, parts):
        return parts["scale"] * (1 - parts["small"] / 2)


FORMATS = {
    "hif4": mx.hif4,
    "dual": mx.mxfp4_dual,
    "dual in 64s": mx.mxfp4_dual.replace(outer=64),
    "nf4": mx.per_block(mx.nf4, 64),
    "codebook": mx.Format(mx.Codebook([2, -1, 0.25, 0.5, -3])),
    "int1": mx.per_axis(mx.Integer(1)),
    "int2": mx.Format(mx.int2),
    "int3": mx.per_axis(mx.int3),
    "int7": mx.per_tensor(mx.Integer(7)),
    "unsigned elements": mx.Format(mx.ue5m3),
    "ue5m3 scales": mx.Format(mx.e2m1, 16, mx.ue5m3, outer=None),
    "e5m2 scales": mx.Format(mx.int4, 16, mx.e5m2),
    "bfloat16 scales": mx.Format(mx.int8, "axis", BF16),
    "float16 scales": mx.Format(mx.int4, 32, torch.float16),
    "mxfp8 under a tensor": mx.mxfp8.replace(outer="tensor"),
    "mxfp4 under 512": mx.mxfp4.replace(outer=512),
    "nvfp4 under an axis": mx.nvfp4.replace(outer="axis"),
    "int8 under a tensor": mx.per_axis(mx.int8).replace(outer="tensor"),
    "user": mx.Format(mx.e2m1, 32, Halves()),
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@contextlib.contextmanager
def on_the_vector_cores():
    """Yields the calls. The double itself raises on a fallback to the host."""
    with cann.record() as calls:
        yield calls
    assert not calls.reads
    assert not [call for call in calls.aicpu if call.numel >= 4 * T]  # indices of rows, never their values


def groups_on(device):
    return mx.Groups.from_counts(torch.tensor(COUNTS).to(device))


def assert_same_quantization(format, cases=((-1, False), (-1, True), (-2, False), (-2, True)), **options):
    x = varied(T, K - 6, dtype=BF16)
    x[:8, :64], x[-1] = 0, torch.nan
    there, groups = x.npu(), groups_on("npu")
    for axis, grouped in cases:
        with on_the_vector_cores():
            found = mx.quantize(there, format, axis, groups=groups if grouped else None, **options)
            values = mx.dequantize(found)
        with reference:
            wanted = mx.quantize(x, format, axis, groups=groups_on("cpu") if grouped else None, **options)
            assert_same_bytes(mx.to_scale_layout(found.to("cpu"), "plain"), wanted)
            assert_equal(values.cpu(), mx.dequantize(wanted))


@each_format
def test_quantizing_and_decoding(format):
    assert_same_quantization(format)


@pytest.mark.parametrize("name", ["hif4", "nf4", "int1", "user"])
def test_stochastic_rounding(name):
    assert_same_quantization(FORMATS[name], [(-2, True)], rounding="stochastic", key=KEY)


@pytest.mark.parametrize(
    "format",
    [mx.mxfp4, mx.nvfp4, mx.hif4, mx.per_axis(mx.int8), FORMATS["float16 scales"], FORMATS["user"]],
    ids=str,
)
def test_the_search_for_scales(format):
    assert_same_quantization(format, [(-1, False), (-2, True)], scale_rule="mse")


@pytest.mark.parametrize("format", [mx.mxfp8, mx.nvfp4, mx.hif4, mx.per_axis(mx.int8)], ids=str)
@pytest.mark.parametrize(
    "given", [{"scale": 0.75}, {"global_scale": 0.3}, {"scale": 2, "global_scale": 0.3}], ids=str
)
def test_given_scales(format, given):
    assert_same_quantization(format, [(-1, False), (-2, True)], **given)


def assert_decoded_products(a, w):
    """Only the plain grouped product of decoded operands may reach a vendor's kernel."""
    a_there, w_there, groups = a.to("npu"), w.to("npu"), groups_on("npu")
    with on_the_vector_cores() as calls:
        found = mx.matmul(a_there, w_there[0], None, BF16), mx.grouped_matmul(a_there, w_there, groups, BF16)
    assert [name for name in calls.kernels.names if name != "AntiMxQuant"] == ["GroupedMatmul"]
    with reference:
        wanted = mx.matmul(a, w[0], None, BF16), mx.grouped_matmul(a, w, groups_on("cpu"), BF16)
    for ours, theirs in zip(found, wanted, strict=True):
        close(ours.cpu(), theirs)


@each_format
def test_no_kernel_takes_it_for_a_format_of_its_own(format):
    x, w = varied(T, K, dtype=BF16), varied(3, K, N, dtype=BF16)
    with reference:
        w = mx.quantize(w, format, -2)
        partners = [mx.quantize(x, f) for f in {mx.mxfp8, mx.per_axis(mx.int8), format} - {mx.mxfp4_dual}]
    for a in (x, *partners):
        assert_decoded_products(a, w)
    assert not mx.to_layout(w.to("npu"), mx.NZ)._device_tiles
    with mx.backend("npu"), pytest.raises(mx.CapabilityError):
        mx.quantize(x.npu(), format, -2)


@pytest.mark.parametrize("format", [mx.mxfp8, mx.per_axis(mx.int8), mx.per_block(mx.int4, 32)], ids=str)
def test_no_product_drops_a_given_global_scale(format):
    x, w = varied(T, K, dtype=BF16), varied(3, K, N, dtype=BF16)
    with reference:
        a, w = mx.quantize(x, format), mx.quantize(w, format, -2, global_scale=0.3)
    assert_decoded_products(x, w)
    assert_decoded_products(a, w)


@pytest.mark.parametrize("name", ["hif4", "dual", "user"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_training_step(name, grouped):
    recipe = mx.recipes.hif4 if name == "hif4" else mx.Recipe(*[mx.Dot(FORMATS[name], FORMATS[name])] * 3)
    tensors = [varied(*shape, dtype=BF16) for shape in ((T, N), (T, K), (*[3] * grouped, K, N))]

    def step(groups, *tensors):
        return pull(lambda x, w: mx.project(x, w, groups if grouped else None, recipe, KEY), *tensors)

    arguments = groups_on("npu"), *(tensor.npu() for tensor in tensors)
    with on_the_vector_cores():
        found = step(*arguments)
    with reference:
        wanted = step(groups_on("cpu"), *tensors)
    for ours, theirs in zip(found, wanted, strict=True):
        close(ours.cpu(), theirs)
