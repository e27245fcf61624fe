"""`mx.analyze` against NumPy and hand-computed cases, and the HTML views."""

import io
import itertools
import math
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import mxarray as mx

GROUPS = mx.Groups.from_counts([0, 3, 0, 37, 5])
QUANTIZERS = [
    mx.Quantizer(mx.mxfp4),
    mx.Quantizer(mx.mxfp6_e2m3),
    mx.Quantizer(mx.mxint8),
    mx.Quantizer(mx.mxfp4, rounding="stochastic", prescale=0.75),
    mx.Quantizer(mx.nvfp4),
    mx.Quantizer(mx.nvfp4_2d),
    mx.Quantizer(mx.per_tensor(mx.hif8)),
    mx.Quantizer(mx.per_axis(mx.int4), symmetric=False),
    mx.Quantizer(mx.per_block(mx.e5m2, (8, 24))),
]
KEY = mx.random.key(0)


@pytest.fixture(autouse=True)
def reference():
    with mx.backend("reference"):
        yield


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def snr(x, y):
    return 10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2))


def cells(markup):
    tables = ElementTree.fromstring(f"<div>{markup}</div>").iter("table")
    return [[[cell.text or "" for cell in row] for row in table.iter("tr")] for table in tables]


def runs(start, end, span):
    return [slice(first, min(first + (span or end), end)) for first in range(start, end, span or end or 1)]


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["whole", "grouped"])
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda q: str(q.format))
def test_figures_match_numpy(quantizer, axis, groups):
    x, ends = normal(2, 50, 41), [0, 50] if groups is None else [0, *groups.ends.tolist()]
    x[:, ends[-1] :] = math.nan
    q, found = quantizer(x, axis, groups, KEY), mx.analyze(x, quantizer, axis, groups, KEY)
    a, b = (part[:, : ends[-1]].double().numpy() for part in (x, mx.dequantize(q)))
    assert (found.count, found.nonfinite) == (a.size, 0)
    assert found.snr == pytest.approx(snr(a, b))
    assert found.flushed == pytest.approx(np.mean(b == 0))
    assert found.clipped == pytest.approx(int(mx.clipped(x, q).sum()) / a.size)
    for group, (start, end) in zip(found.by_group, itertools.pairwise(ends), strict=groups is not None):
        expected = snr(a[:, start:end], b[:, start:end]) if end > start else math.nan
        assert group.count == 82 * (end - start) and group.snr == pytest.approx(expected, nan_ok=True)

    down, along = (q.format.across, q.format.along)[:: 1 if axis == -1 else -1]
    errors = [
        np.linalg.norm((a - b)[matrix, rows, columns]) / np.linalg.norm(a[matrix, rows, columns])
        for matrix in range(2)
        for start, end in itertools.pairwise(ends)
        for rows in runs(start, end, down)
        for columns in runs(0, 41, along)
    ]
    assert found.block_error.shape == q.scales.shape
    np.testing.assert_allclose(found.block_error[~found.block_error.isnan()], errors, rtol=1e-6)


def test_a_case_worked_by_hand():
    x = torch.zeros(128)
    x[:4], x[64], x[96] = torch.tensor([7, 0.1, -3, 1]), math.nan, 2.0**100
    found = mx.analyze(x, mx.mxfp4)
    assert (found.clipped, found.flushed, found.nonfinite) == (1 / 128, 1 / 128, 1 / 4)
    assert found.snr == pytest.approx(10 * math.log10(2.0**200 / 1.01))
    assert found.block_error.tolist() == pytest.approx([math.sqrt(1.01 / 59.01), 0, math.inf, 0])
    assert cells(found._repr_html_())[0][1][3:] == ["0.78%", "0.78%", "25.00%"]
    assert str(found).endswith("Worst block: [2], not finite")
    _, _, codes, scales = found.plot().axes
    labels = [label.get_text() for label in codes.get_xticklabels()]
    used = {label: round(96 * bar.get_height()) for label, bar in zip(labels, codes.patches, strict=True)}
    assert {label: n for label, n in used.items() if n} == {"-3": 1, "0": 92, "1": 1, "4": 1, "6": 1}
    assert [round(bar.get_center()[0]) for bar in scales.patches if bar.get_height()] == [0, 98]


@pytest.mark.parametrize(
    ("x", "expected"),
    [(torch.zeros(3, 40), math.inf), (torch.full((3, 40), math.nan), math.nan), (torch.ones(0, 8), math.nan)],
)
def test_tensors_without_a_signal(x, expected):
    for quantizer in QUANTIZERS:
        found = mx.analyze(x, quantizer, key=KEY)
        assert found.snr == pytest.approx(expected, nan_ok=True) and "nan" not in str(found)
    found.plot().savefig(io.BytesIO(), dpi=20)


def test_functions_and_leading_axes():
    x = normal(40, 6, 33).bfloat16().requires_grad_()
    turned = mx.analyze(x, lambda x, **_: mx.to_layout(mx.quantize(x.mT, mx.mxfp4, -2), mx.NZ).mT)
    torch.testing.assert_close(turned.block_error, mx.analyze(x, mx.mxfp4).block_error)
    torch.testing.assert_close(
        mx.analyze(x, mx.mxfp4, 0).block_error,
        mx.analyze(x.transpose(0, 2), mx.mxfp4).block_error.transpose(0, 2),
    )

    def halve(x, **_):
        return x / 2

    halve.__name__ = r"<b>$\a$"
    found = mx.analyze(x, halve)
    assert found.snr == pytest.approx(20 * math.log10(2)) and math.isnan(found.clipped)
    assert torch.equal(found.block_error, torch.full((40, 6, 1), 0.5))
    assert "&lt;b&gt;" in found._repr_html_()
    found.plot().savefig(io.BytesIO(), dpi=20)


def test_the_worst_stays_visible_among_many():
    x = torch.ones(1000, 32)
    x[777, 0] = 7
    found = mx.analyze(x, mx.mxfp4, groups=mx.Groups.from_counts([10] * 100))
    (table,) = cells(found._repr_html_())
    assert len(table) == 19 and table[2][0] == "group 77"
    assert found.plot().axes[0].images[0].get_array().max() == pytest.approx(80**-0.5)


def test_bad_input(monkeypatch):
    x = normal(8, 8)
    for quantizer in (None, "mxfp4", mx.recipes.mxfp8):
        with pytest.raises(TypeError, match="analyze: quantizer must be"):
            mx.analyze(x, quantizer)
    with pytest.raises(ValueError, match="analyze: the groups must fit"):
        mx.analyze(x, mx.mxfp4, groups=GROUPS)
    with pytest.raises(ValueError, match="analyze: needs real values"):
        mx.analyze(x.to("meta"), mx.mxfp4)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"mxarray\[plot\]"):
        mx.analyze(x, mx.mxfp4).plot()


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda q: str(q.format))
def test_html_shows_the_first_values(quantizer):
    x = normal(2, 150, 170) * normal(2, 150, 170).exp()
    values = [quantizer(x[0, 0], key=KEY), quantizer(x[0, :2, :3], key=KEY)]
    for axis, groups in itertools.product((-1, -2), (None, GROUPS)):
        q = quantizer(x, axis, groups, KEY)
        values += [q, q.mT, mx.to_layout(q, mx.NZ)]
        if q.format.is_mx:
            values += [mx.to_scale_layout(q, name) for name in ("paired", "swizzled")]
    for q in values:
        parts, shown = cells(q._repr_html_())
        assert sum(int(row[-1].replace(",", "")) for row in parts[1:]) == q.nbytes
        expected = mx.dequantize(q)[0] if q.ndim == 3 else torch.atleast_2d(mx.dequantize(q))
        shown = [[float(cell) for cell in row[1:] if cell != "…"] for row in shown[1:]]
        np.testing.assert_allclose(shown, expected[:4, :8], rtol=1e-3)


def test_html_of_a_tensor_too_large_to_read():
    one = torch.tensor(127, dtype=torch.uint8)
    q = mx.QuantizedTensor.from_parts(one.expand(2**20, 2**20), one.expand(2**20, 2**16), mx.mxfp4)
    assert cells(q._repr_html_())[1][1][1:3] == ["-6", "6"]
    assert len(cells(q.to("meta")._repr_html_())) == 1
