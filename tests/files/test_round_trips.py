import copy
import io
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import mxarray as mx
from mxarray.core import record
from mxarray.files import values
from tests.files.samples import assert_same, everything, library_values, ramp

VERSION_1 = Path(__file__).with_name("version1.safetensors")
FORMATS = [
    *(mx.mxfp8, mx.mxfp8_e5m2, mx.mxfp6_e2m3, mx.mxfp6_e3m2, mx.mxfp4, mx.mxint8, mx.nvfp4, mx.nvfp4_2d),
    *(mx.per_tensor(mx.hif8), mx.per_axis(mx.int4), mx.per_block(mx.e4m3, (8, 16)), mx.Format(mx.e1m2)),
]


@pytest.fixture
def again(tmp_path):
    def again(tree, **options):
        mx.save(tmp_path / "file", tree)
        return mx.load(tmp_path / "file", **options)

    return again


def through_torch(tree):
    buffer = io.BytesIO()
    torch.save(tree, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_the_version_1_file_still_loads():
    """Never write this file again: users have ones like it."""
    assert_same(mx.load(VERSION_1), everything())


def test_version_1_is_still_what_is_written(tmp_path):
    mx.save(tmp_path / "file", everything())
    old, new = (safetensors.safe_open(path, "pt").metadata() for path in (VERSION_1, tmp_path / "file"))
    assert json.loads(old["mxarray.tree"]) == json.loads(new["mxarray.tree"])
    assert all(
        f'"type":"{name}"' in old["mxarray.tree"]
        for name, schema in values.SCHEMAS.items()
        if schema.since == 1
    )


def test_every_record_is_stored_with_all_its_fields():
    for cls, name in values.NAMES.items():
        if issubclass(cls, record.Record):
            schema = values.SCHEMAS[name]
            stored = f"{schema.fields} {schema.added}".replace("width fraction", "bits fraction").split()
            assert stored == list(cls.__match_args__)


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_every_layout_and_orientation(format, again):
    tree, x = [], ramp(2, 19, 37)
    with mx.backend("reference"):
        for axis, groups in itertools.product((-1, -2), (None, mx.Groups.from_counts([5, 0, 12]))):
            tree.append(mx.quantize(x, format, axis, groups=groups))
        tree += [mx.quantize(x[:, :0], format), tree[0][1]]
        vectors = mx.vmap(lambda row: mx.quantize(row, format))(x[0])
    tree = [mx.to_layout(q, layout) for q in tree for layout in (mx.ND, mx.NZ, mx.NZ.replace(c0=64))]
    if format.run:
        tree += [mx.to_scale_layout(q, name) for q in tree for name in ("paired", "swizzled")]
    tree += [*(q.mT for q in tree), vectors, vectors.mT, vectors[0]]
    assert_same(again(tree), tree)


def test_groups_stacked_by_vmap(again):
    def blocked(x, counts):
        return mx.quantize(x, mx.mxfp8, -2, groups=mx.Groups.from_counts(counts))

    q = mx.vmap(blocked)(ramp(2, 40, 8), torch.tensor([[10, 30], [35, 0]]))
    assert_same(again([q, q.groups]), [q, q.groups])


@pytest.mark.parametrize("twin", [through_torch, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_torch_save_pickle_and_deepcopy(twin):
    tree = library_values() | {name: getattr(mx.recipes, name) for name in mx.recipes.__all__}
    assert_same(twin(tree), tree)


def test_a_pickle_is_checked_like_a_file():
    rebuild, (version, name, fields) = mx.files.pickling._reduce(mx.mxfp8)

    class Changed:
        def __reduce__(self):
            return rebuild, (version, name, fields | {"block": 0})

    with pytest.raises(ValueError, match="block must be from 1"):
        through_torch(Changed())


def test_deepcopy_keeps_functions_and_leaves_graphs():
    quantizer = mx.Quantizer(mx.mxfp4, lambda blocks: blocks.amax(-1))
    assert copy.deepcopy(quantizer) == quantizer
    weights = library_values()["weights"].replace(uk=ramp(2, 2, 4).requires_grad_() * 2)
    assert_same(copy.deepcopy(weights), weights)


def test_every_recipe_and_a_changed_quartet(again):
    recipes = [getattr(mx.recipes, name) for name in mx.recipes.__all__]
    recipes.append(mx.recipes.quartet.replace(clip_mask=False))
    assert again(recipes) == recipes


def test_every_cache(again):
    options = [{}, {"format": mx.per_tensor(mx.e4m3), "scale": 2.0}]
    options += [{"format": mx.per_block(mx.int8, 128), "clip": 0.5}]
    caches = [make(2, 3, **each) for make in (mx.MLACache.paged, mx.MLACache.dense) for each in options]
    assert_same(again(caches), caches)


def test_tensors_of_any_dtype_and_shape(again):
    names = "uint16 int64 float64 complex32 complex128 float8_e5m2 float8_e4m3fnuz float4_e2m1fn_x2 bfloat16"
    noise = torch.randint(256, (2, 32), dtype=torch.uint8)
    tree = [noise.view(getattr(torch, name)) for name in names.split()] + [noise > 9]
    tree += [part for t in tree for part in (t[0, 0], t[:0], t[1:])]
    assert_same(again(tree), tree)


def test_views_and_ties(again):
    w = ramp(4, 4)
    tree = [w, w.detach(), w.mT, w[1:], w[:, ::2], w[0].expand(3, 4), torch.tensor([1j]).conj()]
    loaded = again(tree)
    assert_same(loaded, tree)
    assert loaded[0] is loaded[1]


def test_arrays_as_users_have_them(again):
    a = np.arange(6.0).reshape(2, 3)
    tree = [a.T, a[::-1], a[:0], np.array(2), np.broadcast_to(a, (2, 2, 3)), a.astype(complex), np.True_]
    assert_same(again(tree), tree)
    assert_same(again(a.astype(">f8")), a)


def test_keys_that_spell_one_name(again):
    tree = {"a.b": ramp(1), "a": {"b": ramp(2)}, 1: ramp(3), "1": ramp(4), "__metadata__": ramp(5)}
    tree |= {"type": "tensor", "\ud800": ramp(6), "": ramp(7)}
    assert_same(again(tree), tree)


def test_training_resumes_exactly(again):
    def new():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def train(model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            model(ramp(8, 4)).pow(3).sum().backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()

    first, second = new(), new()
    train(*first)
    for part, state in zip(second, again([part.state_dict() for part in first]), strict=True):
        part.load_state_dict(state)
    assert_same(train(*second), train(*first))


def test_safetensors_reads_a_state_dict(tmp_path):
    state = torch.nn.Linear(2, 3).state_dict()
    mx.save(tmp_path / "file", state)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), state, rtol=0, atol=0)


def test_device(again):
    tree = again(everything(), device="meta")
    moved = [tree[name] for name in ("groups", "tiled", "prepared", "cache")] + tree["tensors"]
    assert {value.device.type for value in [*moved, tree["weights"].uk]} == {"meta"}


def test_loaded_tensors_do_not_depend_on_the_file(tmp_path, again):
    loaded = again(ramp(4096))
    with open(tmp_path / "file", "r+b") as file:
        file.write(bytes(16000))
    assert_same(loaded, ramp(4096))
