"""What the host does: which launches a step makes, and that a CUDA graph could capture them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mxarray as mx
from mxarray.formats.hadamard import _spelled_out
from tests.cuda import planning
from tests.cuda.planning import blank
from tests.helpers import assert_equal, assert_same_bytes, varied

RECIPES = ["mxfp8", "w4a8", "mxfp4", "nvfp4", "mxfp4_unbiased", "quartet"]
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA card")


class DeviceOnly(TorchDispatchMode):
    """Fails at an operation on host memory. Reading a value already fails, since meta tensors have none."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        assert all(x.is_meta for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)), operation
        return result


@pytest.fixture
def launches(monkeypatch):
    with mx.backend("cuda"):
        yield planning.record(monkeypatch)


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_neither_reads_the_device_nor_copies_to_it(launches, monkeypatch, name):
    *tensors, key = planning.layer()
    number = blank(dtype=torch.int64)
    for maker in ("tensor", "as_tensor", "asarray"):  # their copies pass no dispatch mode
        monkeypatch.delattr(torch, maker)
    with DeviceOnly():
        planning.step(getattr(mx.recipes, name), *tensors, mx.random.fold_in(key, number))
    assert [launch.name for launch in launches].count("product") == 3


def test_that_check_catches_a_key_on_the_host(launches):
    *tensors, _ = planning.layer()
    key = mx.random.key(0)
    with pytest.raises(AssertionError), DeviceOnly():
        planning.step(mx.recipes.nvfp4, *tensors, key)


@pytest.mark.parametrize(("name", "reads"), [("mxfp8", ["quantize"]), ("nvfp4", ["measure", "quantize"])])
def test_both_copies_of_an_operand_come_from_the_same_reads(launches, name, reads):
    planning.step(getattr(mx.recipes, name), *planning.layer())
    names = [launch.name for launch in launches if launch.name != "assign_slots"]
    product = ["stage", "stage", "product"]
    assert names == [*reads, *reads, *product, *reads, *product, *product]


def test_a_product_with_few_rows_decodes_in_registers(launches):
    w = mx.quantize(blank(4096, 4096), mx.mxfp4).mT
    launches.clear()
    mx.matmul(blank(16, 4096), w)
    assert [launch.name for launch in launches] == ["product"]


@pytest.mark.parametrize("size", [16, 256])
def test_signs_made_on_the_device_are_the_given_ones(size):
    signs = torch.randint(2, (size,)) * 2.0 - 1
    assert_equal(_spelled_out(signs.tolist(), torch.device("cpu")), signs)


def test_too_many_tiles_are_an_error(launches):
    with pytest.raises(mx.CapabilityError, match="Split the batch"):
        mx.quantize(blank(2**16, 2**16, 1, 1), mx.nvfp4)


@pytest.mark.parametrize("format", [mx.mxfp4, mx.nvfp4], ids=str)
def test_offsets_beyond_32_bits(device, format):
    # Only the pages that hold the view are ever touched on the host.
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    x = varied(3, 32, dtype=torch.bfloat16)
    far = memory.as_strided(x.shape, (2**30, 1)).copy_(x)
    for ours, theirs in ((far, x), (far.mT, x.mT), (far[:, None], x[:, None])):
        with mx.backend("cuda"):
            found = mx.quantize(ours, format)
        with mx.backend("reference"):
            assert_same_bytes(found.to("cpu"), mx.quantize(theirs, format))


@needs_card
@pytest.mark.parametrize("name", RECIPES[:4])
def test_a_graph_replays_a_step_with_new_routing_and_a_new_key(name):
    tensors = [varied(*shape, dtype=torch.bfloat16).cuda() for shape in ((300, 128), (3, 64, 128), (300, 64))]
    groups, key = mx.Groups.from_counts([100, 100, 100]).to("cuda"), mx.random.key(0).cuda()
    arguments, graph = (getattr(mx.recipes, name), *tensors, groups, key), torch.cuda.CUDAGraph()
    with mx.backend("cuda"):
        planning.step(*arguments)
        with torch.cuda.graph(graph):
            captured = planning.step(*arguments)
        groups.ends.copy_(torch.tensor([7, 7, 290]))
        key.copy_(mx.random.key(1))
        graph.replay()
        for ours, theirs in zip(captured, planning.step(*arguments), strict=True):
            assert_equal(ours, theirs)
