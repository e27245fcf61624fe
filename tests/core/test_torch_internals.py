"""Torch's private interfaces stay in three files, and those of its compiler matter only to compiling."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mxarray as mx
from mxarray.core import dynamo_internals
from mxarray.core.torch_internals import Observer, is_concrete
from tests.helpers import run_python

ROOT = Path(__file__).parents[2]
HOMES = {"autograd_internals.py", "torch_internals.py", "dynamo_internals.py"}
PRIVATE = re.compile(r"\.(_(?!_)|experimental\b)")
# Private attributes of tensors and operators, but for names that our own classes use too.
MEMBERS = {name for name in (*dir(torch.Tensor), "_schema") if PRIVATE.match(f".{name}")}
MEMBERS -= {"_values", "_indices"}


def dotted(node, imported):
    """The full name of a chain of attributes, or "" if it does not start at an import."""
    if isinstance(node, ast.Name):
        return imported.get(node.id, "")
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value, imported)) and f"{owner}.{node.attr}"
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr"):
        return (owner := dotted(node.args[0], imported)) and f"{owner}.{getattr(node.args[1], 'value', '')}"
    return ""


def private_names(source):
    """What `source` uses of torch's private names. Those of torch_npu, `torch.npu` among them, are exempt."""
    nodes, imported, used = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            local = alias.asname or alias.name.split(".")[0]
            imported[local] = name if alias.asname or isinstance(node, ast.ImportFrom) else local
            used.add(name)
    used |= {dotted(node, imported) for node in nodes}
    used = {name for name in used if re.match(r"torch\.(?!(ops\.)?npu\.)", name) and PRIVATE.search(name)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    return used | {a.attr for a in attributes if a.attr in MEMBERS and getattr(a.value, "id", "") != "self"}


def test_private_interfaces_live_in_one_place():
    folders = ("mxarray", "primitives", "transforms", "benchmarks")
    paths = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert len(paths) > 100
    strays = {str(path): private_names(path.read_text()) for path in paths if path.name not in HOMES}
    assert not {path: names for path, names in strays.items() if names}, "Move these to torch_internals.py."


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._int_mm(a, b)",
        "import torch as t; t._C.__file__",
        "import torch._dynamo",
        "import torch; getattr(torch, '_grouped_mm')",
        "from torch.utils import _pytree",
        "from torch.utils._pytree import tree_map",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "x._version",
    ],
)
def test_a_stray_is_found(source):
    assert private_names(source)


def test_public_names_and_torch_npu_s_are_no_strays():
    assert not private_names("import torch, torch_npu; torch.__version__, torch_npu._C, torch.npu._lazy_init")


@pytest.mark.parametrize(("base", "concrete"), [(Observer, True), (TorchDispatchMode, False)])
def test_only_an_observer_leaves_tensors_concrete(base, concrete):
    class Names(base):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.namespace)
            return func(*args, **(kwargs or {}))

    class Other(Observer):
        __torch_dispatch__ = Names.__torch_dispatch__

    x, seen = torch.ones(2, 32), set()
    with Names(), Other():
        assert is_concrete(x) == concrete
        mx.dequantize(mx.quantize(x, mx.mxfp4))
    assert ("mxarray" not in seen) == concrete


@pytest.mark.slow
def test_eager_code_runs_without_dynamo():
    run_python("""
import sys, torch
sys.modules["torch._dynamo"] = None
import mxarray as mx
layer, x = mx.nn.Linear(32, 32), torch.ones(2, 32)
layer(x).sum().backward()
assert layer.weight.grad.eq(2).all()
try:
    mx.jit(layer)
except RuntimeError as error:
    assert "torch._dynamo.nonstrict_trace is missing" in str(error)
else:
    raise AssertionError
""")


def round_trip(x):
    return mx.dequantize(mx.quantize(x, mx.mxfp4))


def test_each_missing_name_stops_only_compiling():
    x = torch.ones(2, 32)
    mx.jit(round_trip)
    for module, names in dynamo_internals.NEEDED.items():
        for name in names:
            with pytest.MonkeyPatch.context() as patch:
                patch.delattr(f"{module}.{name.split('.')[0]}")
                assert torch.equal(round_trip(x), x)
                with pytest.raises(
                    RuntimeError, match=f"cannot be compiled with torch .* {module}.* missing"
                ):
                    mx.jit(round_trip)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_torch_compile_names_what_is_missing(fullgraph, monkeypatch):
    compiled = torch.compile(round_trip, fullgraph=fullgraph, backend="eager")
    monkeypatch.delattr("torch._dynamo.source.is_constant_source")
    with pytest.raises(RuntimeError, match=r"is_constant_source is missing\. Run without mx\.jit"):
        compiled(torch.ones(2, 32))


def test_a_changed_signature_is_explained(monkeypatch):
    compiled = mx.jit(round_trip, backend="eager")
    name = "torch._dynamo.comptime.ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker"
    monkeypatch.setattr(name, lambda self, new_argument: None)
    with pytest.raises(RuntimeError, match=r"cannot be compiled with torch .*new_argument"):
        compiled(torch.ones(2, 32))
