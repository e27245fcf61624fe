"""The kernels compile to machine code for sm_90, with instructions that keep the reference's numerics."""

import re

import pytest
import torch
import triton

import mxarray as mx
from tests.cuda import planning
from tests.cuda.planning import blank

# The least that a card of compute capability 8.0 or later gives one program.
SHARED_BYTES = 99 * 1024
APPROXIMATE = re.compile(r"\.ftz|\.approx|div\.full")


@pytest.fixture
def launches(monkeypatch, tmp_path_factory):
    with triton.knobs.cache.scope(), mx.backend("cuda"):
        triton.knobs.cache.dir = str(tmp_path_factory.getbasetemp() / "triton")
        yield planning.record(monkeypatch)


def compiled(launches, capability=90):
    """The PTX of each launch, by the kernel's name."""
    found = {}
    for launch in launches:
        kernel = launch.compile(capability)
        ptx = kernel.asm["ptx"]
        assert kernel.asm["cubin"].startswith(b"\x7fELF") and f".target sm_{capability}" in ptx
        assert kernel.metadata.shared <= SHARED_BYTES
        assert not APPROXIMATE.search(ptx)
        assert launch.name == "product" or "fma." not in ptx
        found.setdefault(launch.name, []).append(ptx)
    return found


@pytest.mark.parametrize("recipe", ["w4a8", "nvfp4"])
def test_a_training_step(launches, recipe):
    planning.step(getattr(mx.recipes, recipe), *planning.layer())
    found = compiled(launches)
    assert [bool(re.search(r"wgmma\S*f32\.bf16\.bf16", ptx)) for ptx in found["product"]] == [True] * 3
    assert all("ld.global.v4" in ptx and "st.global.v" in ptx for ptx in found["quantize"])
    assert all(("div.rn.f32" in ptx) == (recipe == "nvfp4") for ptx in found["quantize"])


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (mx.Quantizer(mx.mxfp6_e2m3, "even", "away"), mx.Quantizer(mx.mxint8, "round_up"), torch.float16),
        (
            mx.Quantizer(mx.Format(mx.Minifloat(4, 3, 8, "fnuz")), rounding="floor", prescale=0.75),
            mx.Quantizer(mx.mxfp8_e5m2, lambda blocks: blocks.amax(-1)),
            torch.float32,
        ),
    ],
    ids=["float16", "float32"],
)
def test_other_formats_at_odd_sizes(launches, first, second, dtype):
    for q in mx.quantize_many(blank(3, 77, 133, dtype=dtype), [(first, -1), (second, -2)]):
        mx.dequantize(q)
    assert list(compiled(launches)) == ["quantize", "dequantize"]


def test_sizes_of_one_which_triton_makes_constants(launches):
    groups = mx.Groups.from_counts([1]).to("meta")
    x = mx.Hadamard(16).inverse(blank(1, 1), -2, groups)
    q = mx.quantize(x, mx.nvfp4, -2, groups=groups)
    mx.grouped_matmul(q.mT, mx.dequantize(q), groups)
    assert set(compiled(launches)) == {
        "assign_slots",
        "rotate",
        "measure",
        "quantize",
        "dequantize",
        "product",
    }


def test_wider_operands_keep_their_precision(launches):
    w = mx.quantize(blank(128, 256), mx.mxfp4).mT
    launches.clear()
    for dtype in (torch.float16, torch.float32):
        mx.matmul(blank(16, 256, dtype=dtype), w, blank(128))
    half, single = compiled(launches)["product"]
    assert re.search(r"mma\S*tf32", half) and not re.search(r"\bw?g?mma\.", single)


def test_the_oldest_architecture(launches):
    mx.matmul(mx.quantize(blank(16, 256), mx.nvfp4), blank(256, 128))
    assert re.search(r"mma\.sync\S*bf16", compiled(launches, 80)["product"][0])
