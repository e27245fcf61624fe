"""The case of `ranks.py` for `mx.optim.AdamW` on DTensors."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import mxarray as mx
from tests.optim.runs import assert_same


def whole(model, optimizer):
    states = [(param, dict(sorted(optimizer.state[param].items()))) for param in model.parameters()]
    values = [value for param, state in states for value in (param, *state.values())]
    return [(v.full_tensor() if isinstance(v, DTensor) else v).detach().clone() for v in values]


def build(mesh, dtype=torch.float32, **options):
    """The shards are uneven, and one is empty."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(130, 67), torch.nn.Linear(67, 4100), torch.nn.Linear(4100, 1)]
    layers[1].bias = None
    model = torch.nn.Sequential(*layers).to(dtype)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return model, mx.optim.AdamW(model.parameters(), lr=0.01, **options)


def step(model, optimizer, seed):
    """Both ranks have the same batch, so that the mean gradient is that of one process."""
    torch.manual_seed(seed)
    model(torch.randn(4, 130).to(model[0].weight.dtype)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return whole(model, optimizer)


def save(folder, model, optimizer):
    state = dict(zip(("model", "optimizer"), helpers.get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder)


def load(folder, model, optimizer):
    state = dict(zip(("model", "optimizer"), helpers.get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    helpers.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return model, optimizer


def match_and_resume(folder):
    mesh = init_device_mesh("cpu", (2,))
    sharded, single = build(mesh), build(None)
    assert_same(step(*sharded, 0), step(*single, 0))
    save(folder / "float32", *sharded)
    full = helpers.StateDictOptions(full_state_dict=True)
    gathered, from_full = helpers.get_state_dict(*sharded, options=full), build(mesh)
    helpers.set_state_dict(
        *from_full, model_state_dict=gathered[0], optim_state_dict=gathered[1], options=full
    )
    expected = step(*sharded, 1)
    for resumed in (
        load(folder / "float32", *build(mesh)),
        load(folder / "float32", *build(None)),
        from_full,
    ):
        assert_same(step(*resumed, 1), expected)

    options = {"dtype": torch.bfloat16, "moments": ("4bit", mx.nvfp4.replace(outer="axis"))}
    sharded = build(mesh, key=mx.random.key(3), **options)
    step(*sharded, 0)
    save(folder / "bfloat16", *sharded)
    assert_same(step(*load(folder / "bfloat16", *build(mesh, **options)), 1), step(*sharded, 1))
    with pytest.raises(ValueError, match="outer='axis'"):
        build(mesh, moments=mx.nvfp4)

    for shape, axis, is_quantized in [((32, 512), 1, True), ((32, 200), 1, False), ((5001,), 0, False)]:
        start, results = torch.randn(shape), []
        for value in (distribute_tensor(start.clone(), mesh, [Shard(axis)]), start):
            model = torch.nn.ParameterList([value])
            optimizer = mx.optim.AdamW(model, moments="8bit" if is_quantized or not results else None)
            model[0].grad = value.clone()
            optimizer.step()
            results.append(whole(model, optimizer))
        assert_same(*results)
