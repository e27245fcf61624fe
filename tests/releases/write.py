"""Writes the files of a release. Run it with that release installed: python write.py FOLDER

It uses public names only, so it also runs on every later release, where the tests compare its results.
"""

import copy
import inspect
import json
import math
import sys
from pathlib import Path

import torch

import mxarray as mx

GROUPS = mx.Groups.from_counts([9, 0, 30])


def ramp(*shape):
    return ((torch.arange(math.prod(shape)) * 37 % 101 - 50) / 16).view(shape)


def filled(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(ramp(*parameter.shape) / 8)
    return model


def layers():
    return filled(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16)))


def experts():
    """The experts of a transformers model, without the rest, whose classes are not ours to keep."""
    import transformers
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    config = transformers.MixtralConfig(hidden_size=32, intermediate_size=32, num_local_experts=2)
    return filled(MixtralExperts(config))


def models():
    torch.manual_seed(0)
    return {
        "trainable": mx.nn.convert(layers(), mx.recipes.quartet),
        "frozen": mx.nn.convert(layers(), mx.recipes.nvfp4, frozen=True),
        "keyed": mx.nn.convert(layers(), keyed_recipe(), frozen=True),
        "grouped": filled(mx.nn.GroupedLinear(3, 32, 8, bias=True, recipe=mx.recipes.fp8)),
        "experts": mx.nn.convert(experts(), mx.recipes.w4a8),
        "frozen experts": mx.nn.convert(experts(), mx.recipes.w4a8, frozen=True),
    }


def keyed_recipe():
    return mx.recipes.mxfp4.replace(forward=mx.Dot(mx.mxfp4, mx.mxfp4, mx.Hadamard(32, "keyed")))


def output(name, model):
    x = ramp(40, 32)
    if "experts" in name:
        return model(x, torch.arange(40)[:, None] % 2, torch.ones(40, 1)).detach()
    return (model(x, GROUPS) if name == "grouped" else model(x)).detach()


def values():
    x, key = ramp(40, 32), mx.random.key(7)
    return {
        "stochastic": mx.quantize(x, mx.nvfp4, -2, groups=GROUPS, rounding="stochastic", key=key),
        "prescaled": mx.quantize(x, mx.mxfp6_e2m3, prescale=0.75).mT,
        "narrow": mx.quantize(x, mx.Format(mx.Minifloat(1, 1, bias=1), 8)),
        "asymmetric": mx.quantize(x, mx.per_block(mx.int4, 8), symmetric=False),
        "prepared": mx.prepare(ramp(3, 32, 16), mx.recipes.mxfp4_unbiased, key),
        "recipes": [getattr(mx.recipes, name) for name in RECIPES],
    }


RECIPES = """fp8 fp8_blockwise hif8 int8 mxfp4 mxfp4_unbiased mxfp8 nvfp4 nvfp4_four_over_six quartet quartet2
    w4a8 w4a8_block128""".split()  # noqa: SIM905


def step(name, flipped):
    """The output and gradients of a seeded step."""
    x, w = ramp(40, 32).requires_grad_(), ramp(3, 32, 32).requires_grad_()
    y = mx.project(x, w.mT if flipped else w, GROUPS, getattr(mx.recipes, name), mx.random.key(3))
    dx, dw = torch.autograd.grad(y, (x, w), ramp(32, 40).mT)
    return [y.detach()[::8], dx[::8], dw[::2, ::8]]


def signatures(module=mx, prefix="mx"):
    """The parameters of every public name and of its public methods."""
    found = {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            found |= signatures(value, path)
            continue
        found[path] = _parameters(value)
        if inspect.isclass(value):
            own = {
                member
                for cls in value.__mro__
                if cls.__module__.startswith("mxarray")
                for member in vars(cls)
            }
            found |= {f"{path}.{m}": _parameters(getattr(value, m)) for m in sorted(own) if m[0] != "_"}
    return found


def _parameters(value):
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return []
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return []
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)[:40]] for p in parameters]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    made = models()
    mx.save(folder / "values.safetensors", values())
    torch.save(values(), folder / "values.pt")
    states = {name: made[name].state_dict() for name in ("frozen", "keyed", "frozen experts")}
    torch.save(states, folder / "frozen_states.pt")
    torch.save(copy.deepcopy(made), folder / "models.pt")
    results = {name: output(name, model)[::8] for name, model in made.items()}
    results |= {f"{name} {flipped}": step(name, flipped) for name in RECIPES for flipped in (False, True)}
    mx.save(folder / "results.safetensors", results)
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
