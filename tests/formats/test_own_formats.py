"""Defining a format, getting it wrong, and loading it elsewhere."""

import math
import re

import pytest
import safetensors
import torch

import mxarray as mx
from tests.formats.own import DEFINITIONS, Powers, mx6
from tests.helpers import assert_equal

X = torch.linspace(-3, 5, 64).view(2, 32)


def test_the_notebook_defines_each_format_in_thirty_lines_of_public_names():
    assert len(DEFINITIONS) == 2
    for source in DEFINITIONS:
        assert len(source.splitlines()) <= 30
        assert set(re.findall(r"\bmx\.(\w+)", source)) <= set(mx.__all__) and "._" not in source


def scaling(**members):
    defaults = {
        "parts": {"scale": mx.Part(mx.e8m0)},
        "choose": lambda _, blocks, element: blocks.abs().amax(-1),
    }
    return type("Mine", (mx.Scaling,), defaults | members)()


def test_a_class_that_is_defined_again_is_a_new_format():
    first, second = (scaling(choose=lambda _, b, e, n=n: b.new_full(b.shape[:-1], n)) for n in (1.0, 2.0))
    scales = [
        mx.quantize(X, mx.Format(mx.e4m3, 32, each)).scales.unique().tolist() for each in (first, second)
    ]
    assert scales == [[127], [128]]


def test_a_subclass_of_a_built_in_type_is_not_taken_for_it():
    class Truncating(mx.Minifloat):
        def encode(self, values, rounding="nearest", draws=None):
            return super().encode(values, "floor")

    q = mx.quantize(X, mx.Format(Truncating(2, 1)))
    assert_equal(mx.dequantize(q), mx.dequantize(mx.quantize(X, mx.mxfp4, rounding="floor")))


TWO_PARTS = {"scale": mx.Part(mx.e8m0), "bit": mx.Part(1, span=2)}


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"parts": {"scale": mx.e8m0}}, TypeError, "Mine.parts must map names to mx.Part"),
        ({"parts": {"scale": mx.Part(3)}}, TypeError, "a scale must be"),
        ({"parts": TWO_PARTS | {"bit": mx.Part(1, span=5)}}, ValueError, "spans divide the block"),
        ({"parts": TWO_PARTS | {"bit": mx.Part(8, span=1)}}, ValueError, "63 bits"),
        ({"parts": TWO_PARTS}, TypeError, r"Mine.refine must return exactly \['bit'\]"),
        (
            {"parts": TWO_PARTS, "refine": lambda _, b, *__: {"bit": b[..., ::2]}},
            TypeError,
            "integers or bools",
        ),
        ({"choose": mx.Scaling.choose}, NotImplementedError, "must define choose"),
        ({"choose": lambda _, blocks, element: blocks}, TypeError, "Mine.choose must return one scale"),
        ({"encode": lambda _, blocks, parts, round: blocks}, TypeError, "must return integer codes"),
        ({"scales": lambda _, parts: parts["scale"].flatten()}, TypeError, "Scaling.scales: must return"),
    ],
)
def test_a_mistaken_scaling_is_named(members, error, message):
    with pytest.raises(error, match=message):
        mx.quantize(X, mx.Format(mx.e4m3, 32, scaling(**members)))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1], "2 to 256"),
        (range(257), "2 to 256"),
        ([[1, 2]], "flat list"),
        ([1, 1], "distinct"),
        ([1, math.nan], "finite"),
        ([-1, 0], "positive"),
        ("ab", "list of numbers"),
        (torch.ones(2, requires_grad=True), "no gradient"),
    ],
)
def test_a_mistaken_codebook_is_named(values, message):
    with pytest.raises((TypeError, ValueError), match=f"Codebook: .*{message}"):
        mx.Codebook(values)


@pytest.mark.parametrize("size", [2, 5, 16, 200])
def test_a_codebook_rounds_to_the_nearest_entry_and_ties_go_down(size, backend):
    table = (torch.randperm(1000)[:size] - 400.0).index_fill(0, torch.tensor(0), 700)
    x = torch.arange(-1000, 1000, 0.5)
    q = mx.quantize(x, mx.per_tensor(mx.Codebook(table)), scale=1.0)
    ascending = table.sort().values
    assert_equal(mx.dequantize(q), ascending[(x[:, None] - ascending).abs().argmin(-1)])
    assert q.data.numel() == len(x) * math.ceil(math.log2(size)) // 8


@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_are_densely_packed_from_the_lowest_bit(bits, backend):
    x = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (24,))
    q = mx.quantize(x.float(), mx.per_tensor(mx.Integer(bits)), scale=1.0)
    stream = sum(value % 2**bits << bits * place for place, value in enumerate(x.tolist()))
    assert bytes(q.data.tolist()) == stream.to_bytes(3 * bits, "little")


@pytest.mark.parametrize(
    ("value", "version"),
    [
        (mx.quantize(X, mx.nvfp4), "1"),
        (mx.recipes.int8, "1"),
        (mx.recipes.hif4, "2"),
        (mx.nvfp4.replace(outer="axis"), "2"),
        (mx.Format(mx.e2m1, 32, torch.bfloat16), "2"),
        (mx.Quantizer(mx.mxfp4, "mse"), "2"),
        (mx.int3, "2"),
        (mx.ue5m3, "2"),
        (mx.nf4, "2"),
        (Powers(3.0), "2"),
    ],
    ids=repr,
)
def test_a_file_has_the_first_version_that_can_hold_it(value, version, tmp_path):
    mx.save(tmp_path / "file", [value])
    assert safetensors.safe_open(tmp_path / "file", "pt").metadata()["mxarray.version"] == version
    assert repr(mx.load(tmp_path / "file")) == repr([value])


def test_loading_needs_the_class_and_imports_nothing(tmp_path, monkeypatch):
    path = tmp_path / "file"
    mx.save(path, mx.quantize(X, mx6))
    name = b"tests.formats.own.MicroExponents"
    (tmp_path / "tripwire_of_names.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    path.write_bytes(path.read_bytes().replace(name, b"tripwire_of_names.MacroExponents"))
    with pytest.raises(ValueError, match=r"holds no code\. Import or define MacroExponents first"):
        mx.load(path)


def test_fixed_point_elements_are_not_summed_as_integers(backend):
    q = mx.quantize(X, mx.per_axis(mx.Integer(4, 2)))
    torch.testing.assert_close(q @ q.mT, mx.dequantize(q) @ mx.dequantize(q).T)


def test_unused_scales_are_zero_under_a_small_table(backend):
    format, groups = mx.Format(mx.Codebook([-0.1, 0, 0.1]), 8), mx.Groups.from_counts([0, 3])
    assert mx.quantize(torch.ones(20, 8), format, -2, groups=groups).scales.count_nonzero() == 8
