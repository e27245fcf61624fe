"""The npu backend against the CPU, where the device's contract differs from the library's."""

import copy
import json
import pickle
import subprocess
import sys

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import mxarray as mx
from mxarray.cli import main
from mxarray.primitives.backends.npu import chips
from tests import cann
from tests.helpers import assert_equal, assert_same_bytes, varied
from tests.transforms.helpers import close, jit, pull

on_950 = pytest.mark.chip("950")
FP8 = mx.Quantizer(mx.mxfp8, "round_up")


def home(q):
    return mx.to_scale_layout(q.to("cpu"), "plain")


@pytest.mark.cann((9, 2))
def test_verify_passes(chip, tmp_path):
    """In its own process, since its HiFloat8 MLA checks change torch_npu for good."""
    checks = verified(chip, "9.2", tmp_path)
    departures = {check["detail"] for check in checks.values() if check["status"] == "departs"}
    own = ["tiny blocks", "tiny global scales"] if chip == "950" else ["float16 sums"]
    assert departures == {"float32 scales", "cut scales", "16-bit weights", *own}
    native = [check["backend"] == "npu" for name, check in checks.items() if name.startswith("mla")]
    assert (len(native), sum(native)) == (16, 16 if chip == "950" else 7)
    for name in ("mxfp8, grouped", "w4a8, dense", "w4a8_block128, grouped", "mxfp4, grouped"):
        assert checks[f"project {name}"]["backend"] == ("npu" if chip == "950" else "emulated")


@pytest.mark.cann((9, 0))
def test_verify_passes_without_the_newer_kernels(chip, tmp_path):
    checks = verified(chip, "9.0", tmp_path)
    assert checks["quantize mxfp8 from float32"]["backend"] == "emulated"
    assert checks["project mxfp8, grouped"]["backend"] == ("npu" if chip == "950" else "emulated")


def verified(chip, release, folder):
    command = [
        "-m",
        "tests.cann",
        "--chip",
        chip,
        "--cann",
        release,
        "-m",
        "mxarray",
        "verify",
        "--device",
        "npu",
    ]
    result = subprocess.run(
        [sys.executable, *command, "--json", folder / "report.json"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return {check["name"]: check for check in json.loads((folder / "report.json").read_text())["checks"]}


def test_doctor_names_the_chip_its_cann_and_what_is_emulated(chip, capsys):
    assert main(["doctor"]) == 0
    versions, _, section = capsys.readouterr().out.partition("npu: Ascend")
    (row,) = (line for line in section.splitlines() if line.startswith("MXFP8  "))
    assert row.count("native" if chip == "950" else "emulated") == 4
    assert "cann {}.{}.0".format(*cann.release()) in versions


@pytest.mark.parametrize(
    ("version", "release"),
    [("9.2.0", (9, 2)), ("8.3.RC1", (8, 3)), ("9.1.0-beta.1", (9, 0)), ("10.0.1", (10, 0)), (None, (9, 0))],
)
def test_versions_of_cann(version, release):
    assert chips.release_of(version) == release


@pytest.mark.chip("A2")
def test_a_chip_without_mx_emulates_it_unless_its_kernels_are_demanded():
    x = varied(4, 32).npu()
    assert_same_bytes(home(mx.quantize(x, mx.mxfp8)), mx.quantize(x.cpu(), mx.mxfp8))
    with (
        mx.backend("npu"),
        pytest.raises(mx.CapabilityError, match="needs an Ascend 950, and this chip is A2"),
    ):
        mx.quantize(x, mx.mxfp8)


@on_950
@pytest.mark.cann((9, 2))
@hypothesis.settings(max_examples=80)
@hypothesis.given(
    st.sampled_from([FP8, mx.Quantizer(mx.mxfp8_e5m2), mx.Quantizer(mx.mxfp4, rounding="floor")]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.lists(st.integers(0, 70), min_size=1, max_size=4),
    st.sampled_from([(), (2,), (0,), (1, 2, 1, 1, 1, 1)]),
    st.integers(0, 70),
    st.booleans(),
)
def test_quantizers_give_the_cpus_bytes(quantizer, dtype, counts, batch, columns, grouped):
    x = varied(*batch, sum(counts) + columns % 3, columns, dtype=dtype)
    requests = [(quantizer, axis) for axis in range(-min(x.ndim, 3), 0)]
    groups = mx.Groups.from_counts(counts) if grouped else None
    with mx.backend("npu"):
        found = mx.quantize_many(x.npu(), requests, groups=groups)
    for q, expected in zip(found, mx.quantize_many(x, requests, groups=groups), strict=True):
        assert q.scale_layout == "paired"
        assert_same_bytes(q.to("cpu"), mx.to_scale_layout(expected, "paired"))


@on_950
def test_float32_maxima_beside_a_scale_boundary():
    edge = torch.tensor(448.0)
    x = torch.stack([edge, edge.nextafter(edge * 2), edge.nextafter(edge / 2)])[:, None]
    assert_same_bytes(home(FP8(x.npu())), FP8(x))


@on_950
def test_an_older_torch_npu_quantizes_groups_with_the_plain_operator(monkeypatch, calls):
    monkeypatch.setattr(
        chips, "installed", lambda: chips.Capabilities("950", chips.FEATURES - {"grouped scale rules"})
    )
    x, groups = varied(100, 8).bfloat16(), mx.Groups.from_counts([33, 0, 60])
    assert_same_bytes(home(FP8(x.npu(), -2, groups)), FP8(x, -2, groups))
    assert calls.kernels.names == ["DynamicMxQuant"]


@on_950
@pytest.mark.cann((9, 2))
def test_gaps_are_zeroed_on_conversion_and_export():
    x, groups = varied(256, 8).bfloat16(), mx.Groups.from_counts([64, 0, 100])
    q, expected = FP8(x.npu(), -2, groups), mx.to_scale_layout(FP8(x, -2, groups), "paired")
    assert (q.scales.cpu() == 255).any()
    for clean in (mx.to_scale_layout(q, "paired"), mx.to_layout(q, mx.ND), copy.deepcopy(q)):
        assert_equal(clean.scales.cpu(), expected.scales)
        assert_equal(clean.data.cpu(), expected.data)


@pytest.mark.parametrize(
    ("format", "c0"), [(mx.mxfp8, 32), (mx.mxfp4, 32), (mx.mxfp4, 64), (mx.mxfp6_e2m3, 32)]
)
def test_an_nz_tensor_keeps_its_values_wherever_it_goes(format, c0):
    host = mx.to_layout(mx.quantize(varied(3, 64, 128), format), mx.NZ.replace(c0=c0)).mT
    q = host.to("npu")
    assert (q.layout, q.shape) == (host.layout, host.shape)
    for twin in (q, copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert_same_bytes(twin.to("cpu"), host)
    assert_same_bytes(q[1:].to("cpu"), host[1:])
    with mx.backend("reference"):
        assert_equal(mx.dequantize(q).cpu(), mx.dequantize(host))


@on_950
@pytest.mark.parametrize(
    "formats",
    [(mx.mxfp8, mx.mxfp8), (mx.mxfp4, mx.mxfp4), (mx.mxfp8, mx.mxfp4), (mx.mxfp4, mx.mxfp8_e5m2)],
    ids=str,
)
@hypothesis.given(
    st.sampled_from([((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((0,), ())]),
    st.tuples(*[st.sampled_from([0, 1, 2, 3, 6, 64])] * 3),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([None, (), (-1,), (-2, -1)]),
)
def test_dense_products_of_any_shape(formats, batches, sizes, flips, bias_axes):
    m, k, n = sizes
    a = (
        mx.quantize(varied(*batches[0], k, m), formats[0], -2).mT
        if flips[0]
        else mx.quantize(varied(*batches[0], m, k), formats[0])
    )
    b = (
        mx.quantize(varied(*batches[1], n, k), formats[1]).mT
        if flips[1]
        else mx.quantize(varied(*batches[1], k, n), formats[1], -2)
    )
    bias = None if bias_axes is None else varied(*[(m, n)[axis] for axis in bias_axes]).bfloat16()
    found = mx.matmul(a.to("npu"), b.to("npu"), None if bias is None else bias.npu(), torch.bfloat16)
    torch.testing.assert_close(found.cpu(), mx.matmul(a, b, bias, torch.bfloat16))


def step(device, x, w, dy, groups, recipe=mx.recipes.mxfp8, stage=lambda f: f):
    tensors = [tensor.to(device) for tensor in (dy, x, w)]
    return [result.cpu() for result in pull(lambda x, w: stage(mx.project)(x, w, groups, recipe), *tensors)]


def assert_same_step(*arguments, **options):
    for found, expected in zip(step("npu", *arguments, **options), step("cpu", *arguments), strict=True):
        close(found, expected)


@on_950
@pytest.mark.parametrize(
    "recipe",
    [mx.recipes.mxfp8, mx.recipes.mxfp4, mx.Recipe(*[mx.Dot(None, None)] * 3)],
    ids=["mxfp8", "mxfp4", "plain"],
)
def test_more_than_1024_groups(recipe, calls):
    groups = mx.Groups.from_counts(torch.randint(0, 3, (2050,)))
    rows = int(groups.ends[-1]) + 5
    assert_same_step(
        *(varied(*shape).bfloat16() for shape in ((rows, 8), (2050, 8, 6), (rows, 6))), groups, recipe
    )
    assert calls.kernels.names.count("GroupedMatmul") == 9


@on_950
@pytest.mark.parametrize("name", ["mxfp8", "w4a8", "mxfp4"])
@pytest.mark.parametrize(
    ("t", "k", "n"), [(1, 1, 1), (1, 64, 64), (5, 2, 64), (5, 64, 2), (3, 3, 5), (70, 4, 4)]
)
def test_tiny_axes(name, t, k, n):
    tensors = (varied(*shape).bfloat16() for shape in ((t, k), (2, k, n), (t, n)))
    assert_same_step(*tensors, mx.Groups.from_counts([0, t]), getattr(mx.recipes, name))


@on_950
def test_bad_counts_on_the_device_are_clamped_or_checked():
    x, w, dy = (varied(*shape).bfloat16() for shape in ((40, 32), (3, 32, 8), (40, 8)))
    bad = mx.Groups.from_ends(torch.tensor([30, -4, 99]).npu())
    for found, expected in zip(
        step("npu", x, w, dy, bad), step("cpu", x, w, dy, mx.Groups.from_ends([30, 30, 40])), strict=True
    ):
        close(found, expected)
    with mx.backend(check=True), pytest.raises(ValueError, match="must not be negative"):
        step("npu", x, w, dy, bad)


@on_950
def test_transforms():
    x, w, dy = (varied(*shape).bfloat16() for shape in ((70, 64), (2, 64, 64), (70, 64)))
    groups = mx.Groups.from_counts([30, 37])
    assert_same_step(x, w, dy, groups, mx.recipes.w4a8, stage=jit)

    def gradients(device):
        frozen = mx.prepare(w.to(device), mx.recipes.w4a8)
        return mx.vmap(mx.grad(lambda x: mx.project(x, frozen, groups).float().sum()))(
            torch.stack([x, dy]).to(device)
        )

    close(gradients("npu").cpu(), gradients("cpu"))
