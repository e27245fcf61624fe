"""A program from torch.export runs in another process, and says that it cannot be trained."""

import collections
import math

import pytest
import torch

import mxarray as mx
from mxarray.core.torch_internals import tree_flatten
from mxarray.primitives import descriptions, primitive
from tests.helpers import run_python
from tests.transforms.helpers import normal, same, with_rules

Pair = collections.namedtuple("Pair", "first second")
TOKENS = (1, 31, 32, 33, 200)


def export(module, *rest):
    x, shapes = normal(40, 64), torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("tokens")}
    return torch.export.export(module, (x, *rest), dynamic_shapes=shapes)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(normal(2, 64, 32))

    def forward(self, x, *rest):
        return self.function(x, self.weight, *rest)


@pytest.mark.slow
def test_a_saved_linear_runs_in_a_new_process(tmp_path):
    layer, inputs = mx.nn.Linear(64, 32), [normal(tokens, 64) for tokens in TOKENS]
    torch.export.save(export(layer), tmp_path / "layer.pt2")
    torch.save([(x, layer(x).detach()) for x in inputs], tmp_path / "cases.pt")
    output = run_python(f"""
import torch, mxarray
layer = torch.export.load({str(tmp_path / "layer.pt2")!r}).module()
for x, y in torch.load({str(tmp_path / "cases.pt")!r}):
    assert torch.equal(layer(x), y)
try:
    layer(x).sum().backward()
except RuntimeError as error:
    print(error)
""")
    assert "holds only its forward pass" in output


@pytest.mark.parametrize("name", mx.recipes.__all__)
def test_every_recipe_takes_any_token_count_from_the_descriptions_alone(name, monkeypatch):
    layer = mx.nn.Linear(64, 32, recipe=getattr(mx.recipes, name))
    program = export(layer).module()
    monkeypatch.setattr(primitive, "_CALLS", {})
    for tokens in TOKENS:
        same(program(normal(tokens, 64)), layer(normal(tokens, 64)))


FUNCTIONS = {
    "project": lambda x, w: mx.project(x, w[0]),
    "pieces": lambda x, w: mx.matmul(mx.quantize(x, mx.mxfp8), mx.quantize(w[0], mx.mxfp4, -2)),
    "custom_vjp": lambda x, w: SEVEN(x @ w[0]),
}
SEVEN = with_rules(torch.sin, lambda _, g: (7 * g,))


@pytest.mark.parametrize("how", ["plain", "no_grad", "decomposed"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_is_an_error_however_the_program_was_made(name, how):
    module, x = Calling(FUNCTIONS[name]), normal(7, 64)
    with torch.set_grad_enabled(how != "no_grad"):
        program = export(module)
    y = (program.run_decompositions() if how == "decomposed" else program).module()(x)
    same(y, module(x))
    with pytest.raises(RuntimeError, match=r"torch\.export: .* only its forward pass"):
        y.sum().backward()


def test_groups_stay_an_input():
    module = Calling(lambda x, w, counts: mx.project(x, w, mx.Groups.from_counts(counts)))
    arguments = normal(70, 64), torch.tensor([3, 60])
    same(export(module, torch.tensor([30, 10])).module()(*arguments), module(*arguments))


def test_a_description_gives_its_value_back():
    q = mx.quantize(normal(2, 32), mx.nvfp4, groups=mx.Groups.from_counts([2]))
    value = {
        "plain": (None, True, 1, 1.0, -math.inf, "leaf", b"\0", ["tuple"], torch.Size([2]), torch.bfloat16),
        (1, 2): Pair(mx.recipes.quartet, torch.device("cpu")),
        "tree": tree_flatten((q, None, {"a": Pair(1, [2])}))[1],
    }
    found = descriptions.read(descriptions.write(value))
    assert found == value
    assert descriptions.write(found) == descriptions.write(value)


def test_closures_of_one_function_are_described_apart():
    first, second = (lambda gain=gain: gain for gain in (2, 3))
    assert descriptions.write(first) != descriptions.write(second)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["unnamed","<lambda>",1]', "<lambda>, which existed only in the process that traced it"),
        ('["named","this","s"]', r"needs this\.s, so import"),
        ('["record",["tuple","mx.Mine",3]]', r"needs the class mx\.Mine, so import"),
        ('["namedtuple",["named","builtins","print"]]', "does not know"),
        ("quantize cpu False", "cannot run this call of an exported program"),
    ],
)
def test_a_description_that_cannot_be_read_says_why(text, message):
    with pytest.raises(RuntimeError, match=message):
        torch.ops.mxarray.quantize([normal(2, 32)], text)
