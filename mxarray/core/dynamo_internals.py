"""Dynamo's private APIs: passing objects and whole calls through it unread.

Only compiling touches them, so a torch that changes them leaves eager code working.
"""

import contextlib
import functools
import importlib
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from mxarray.core.torch_internals import PyTree, tree_flatten, tree_unflatten

if TYPE_CHECKING:
    from torch._dynamo.comptime import ComptimeContext

F = TypeVar("F", bound=Callable[..., object])

# Whether `nonstrict_trace` is known to return any pytree. In torch 2.9 it returns only lists of tensors.
_RETURNS_TREES = torch.__version__ >= (2, 13)  # type: ignore[operator]


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` eagerly, which breaks the graph of compiled code."""
    is_loaded = "torch._dynamo" in sys.modules
    return (torch.compiler.disable(function) if is_loaded else function)(*args, **kwargs)


# What compiling uses, here and in `torch_internals.specialized`, by module.
NEEDED = {
    "torch._dynamo": ("nonstrict_trace",),
    "torch._dynamo.comptime": (
        "comptime",
        "ComptimeContext.get_local",
        "ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
        "ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker",
    ),
    "torch._dynamo.exc": ("UserError", "UserErrorType.INVALID_INPUT"),
    "torch._dynamo.guards": ("install_guard", "GuardBuilder.ID_MATCH"),
    "torch._dynamo.source": ("is_constant_source",),
    "torch._dynamo.variables": (
        "ConstantVariable",
        "ConstDictVariable.keys_as_python_constant",
        "ListVariable",
        "NestedUserFunctionVariable.get_code",
        "TensorVariable",
        "TupleVariable",
        "UserDefinedObjectVariable",
        "UserMethodVariable",
        "tensor.SymNodeVariable.evaluate_expr",
    ),
    "torch._guards": ("TracingContext.try_get",),
    "torch.fx.experimental.symbolic_shapes": ("guard_scalar",),
    "torch.utils._sympy.value_ranges": ("ValueRangeError",),
}


def _unsupported(change: str) -> RuntimeError:
    return RuntimeError(
        f"mxarray cannot be compiled with torch {torch.__version__}, whose compiler has changed: {change}. "
        "Run without mx.jit and torch.compile, which does not need it, or install torch 2.13."
    )


@constant_under_compile
def require_dynamo() -> None:
    """Raise if this torch lacks something that compiling needs."""
    for module, names in NEEDED.items():
        for name in names:
            try:
                functools.reduce(getattr, name.split("."), importlib.import_module(module))
            except (ImportError, AttributeError) as error:
                raise _unsupported(f"{module}.{name} is missing") from error


# Functions and other objects that compiled graphs refer to, by identity.
OBJECTS: dict[int, Any] = {}
_NUMBERS = itertools.count()


class _Findings:
    """What tracing found out, each under a name of its own, on its way to the code that Dynamo interprets.

    Attributes, because Dynamo would copy a dict at its first use, and guard on all its keys.
    """


_FINDINGS = _Findings()


@constant_under_compile
def _next_number() -> int:
    return next(_NUMBERS)


@constant_under_compile
def _raise_if_error(finding_name: str) -> None:
    found = getattr(_FINDINGS, finding_name)
    if isinstance(found, Exception):
        delattr(_FINDINGS, finding_name)
        exc = torch._dynamo.exc
        raise exc.UserError(exc.UserErrorType.INVALID_INPUT, f"{type(found).__name__}: {found}") from found


def _new_finding_name() -> str:
    return f"finding_{_next_number()}"


def _finding(finding_name: str) -> Any:
    _raise_if_error(finding_name)
    return getattr(_FINDINGS, finding_name)


class _CannotPin(Exception):
    """The user's value has no object outside compiled code."""


def _guarded_object(translator: Any, variable: Any) -> Any:
    """The object that a Dynamo variable stands for. Code is compiled again if it would be another."""
    from torch._dynamo import guards, variables

    def real(part: Any) -> Any:
        return None if part is None else _guarded_object(translator, part)

    variable = variable.realize()
    if isinstance(variable, variables.NestedUserFunctionVariable):
        cells = getattr(variable.closure, "items", ())
        closure = tuple(types.CellType(real(translator.output.side_effects.load_cell(c))) for c in cells)
        code, name, defaults = variable.get_code(), real(variable.fn_name), real(variable.defaults)
        function = types.FunctionType(code, variable.f_globals, name, defaults, closure)
        function.__kwdefaults__ = real(variable.kwdefaults)
        return function
    if isinstance(variable, variables.UserMethodVariable):
        return types.MethodType(variable.fn, real(variable.obj))
    if isinstance(variable, variables.tensor.SymNodeVariable):
        return variable.evaluate_expr()
    if type(variable) in (variables.TupleVariable, variables.ListVariable):
        return variable.python_type()(map(real, variable.items))
    if type(variable) is variables.ConstDictVariable:
        return {key: real(item) for key, item in variable.keys_as_python_constant().items()}
    if isinstance(variable, variables.ConstantVariable):
        return variable.value
    if variable.source is None or isinstance(variable, variables.TensorVariable):
        if variable.is_python_constant():
            return variable.as_python_constant()
        raise _CannotPin(
            f"compiled code cannot hand mxarray this {variable.python_type_name()}, or a function that "
            "captures it. Pass tensors as arguments, and make other objects outside the compiled code."
        )
    if not torch._dynamo.source.is_constant_source(variable.source):
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return variable.value
    return variable.as_python_constant()


def _find_object(context: "ComptimeContext") -> None:
    """Dynamo runs this while it traces `pinned`, whose local variables it reads."""
    finding_name = context.get_local("finding_name").as_python_constant()
    try:
        variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
        found = _guarded_object(context._i_will_not_complain_if_bc_breaks_InstructionTranslator(), variable)
    except _CannotPin as error:
        setattr(_FINDINGS, finding_name, TypeError(*error.args))
    except (AttributeError, TypeError) as error:
        setattr(_FINDINGS, finding_name, _unsupported(f"{type(error).__name__}: {error}"))
    else:
        OBJECTS[id(found)] = found
        setattr(_FINDINGS, finding_name, id(found))


def pinned(value: object) -> int:
    """In compiled code, the key of `value` in `OBJECTS`. Another object makes the code compile again.

    `id` would not do: for it torch 2.9 guards only on a function's code, which closures share.
    """
    finding_name = _new_finding_name()
    torch._dynamo.comptime.comptime(_find_object)
    key: int = _finding(finding_name)
    return key


@contextlib.contextmanager
def _errors_kept_while_tracing() -> Iterator[None]:
    """Dynamo replaces an error in a `nonstrict_trace` function with one of its own, but for this type."""
    try:
        yield
    except Exception as error:
        if torch._guards.TracingContext.try_get() is None:
            raise
        from torch.utils._sympy.value_ranges import ValueRangeError  # imports sympy

        raise ValueRangeError(f"{type(error).__name__}: {error}") from error


def _tree_out(key: int, argument: PyTree) -> PyTree:
    with _errors_kept_while_tracing():
        return OBJECTS[key](argument)


def _leaves_out(key: int, argument: PyTree, finding_name: str) -> list[object]:
    """The leaves of the result. The first call, which is Dynamo's, files their structure or its error."""
    try:
        leaves, tree = tree_flatten(OBJECTS[key](argument))
    except Exception as error:
        if hasattr(_FINDINGS, finding_name) or torch._guards.TracingContext.try_get() is None:
            raise
        setattr(_FINDINGS, finding_name, error)
        return []
    if vars(_FINDINGS).setdefault(finding_name, tree) != tree:
        raise RuntimeError(f"A result was compiled as {getattr(_FINDINGS, finding_name)}, but now is {tree}.")
    return leaves


def call_untraced(function: Callable[[PyTree], PyTree], argument: PyTree) -> PyTree:
    """In compiled code, put a call from a pytree to a pytree into the graph without Dynamo reading it."""
    key = pinned(function)
    if _RETURNS_TREES:
        return torch._dynamo.nonstrict_trace(_tree_out)(key, argument)
    finding_name = _new_finding_name()
    leaves = torch._dynamo.nonstrict_trace(_leaves_out)(key, argument, finding_name)
    return tree_unflatten(leaves, _finding(finding_name))
