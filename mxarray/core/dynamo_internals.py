"""Dynamo's private APIs: passing objects and whole calls through it unread."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from mxarray.core.torch_internals import tree_flatten, tree_unflatten

F = TypeVar("F", bound=Callable[..., Any])

# Whether `nonstrict_trace` is known to return any pytree. In torch 2.9 it returns only lists of tensors.
_RETURNS_TREES = torch.__version__ >= (2, 13)  # type: ignore[operator]


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Functions and other objects that compiled graphs refer to, by identity.
OBJECTS: dict[int, Any] = {}
_TICKETS = itertools.count()


class _Findings:
    """What tracing found out, under a ticket, on its way to the code that Dynamo interprets.

    Attributes, because Dynamo would copy a dict at its first use, and guard on all its keys.
    """


_FINDINGS = _Findings()


@constant_under_compile
def _next_number() -> int:
    return next(_TICKETS)


@constant_under_compile
def _raise_if_error(ticket: str) -> None:
    found = getattr(_FINDINGS, ticket)
    if isinstance(found, Exception):
        delattr(_FINDINGS, ticket)
        exc = torch._dynamo.exc
        raise exc.UserError(exc.UserErrorType.INVALID_INPUT, f"{type(found).__name__}: {found}") from found


def _new_ticket() -> str:
    return f"ticket_{_next_number()}"


def _finding(ticket: str) -> Any:
    _raise_if_error(ticket)
    return getattr(_FINDINGS, ticket)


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
        raise TypeError(
            f"compiled code cannot hand mxarray this {variable.python_type_name()}, or a function that "
            "captures it. Pass tensors as arguments, and make other objects outside the compiled code."
        )
    if not torch._dynamo.source.is_constant_source(variable.source):
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return variable.value
    return variable.as_python_constant()


def _find_object(context: Any) -> None:
    """Dynamo runs this while it traces `pinned`, whose local variables it reads."""
    ticket = context.get_local("ticket").as_python_constant()
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    try:
        found = _guarded_object(translator, variable)
    except TypeError as error:
        setattr(_FINDINGS, ticket, error)
    else:
        OBJECTS[id(found)] = found
        setattr(_FINDINGS, ticket, id(found))


def pinned(value: object) -> int:
    """In compiled code, the key of `value` in `OBJECTS`. Another object makes the code compile again.

    `id` would not do: for it torch 2.9 guards only on a function's code, which closures share.
    """
    ticket = _new_ticket()
    torch._dynamo.comptime.comptime(_find_object)
    key: int = _finding(ticket)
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


def _tree_out(key: int, argument: Any) -> Any:
    with _errors_kept_while_tracing():
        return OBJECTS[key](argument)


def _leaves_out(key: int, argument: Any, ticket: str) -> list[Any]:
    """The leaves of the result. The first call, which is Dynamo's, files their structure or its error."""
    try:
        leaves, tree = tree_flatten(OBJECTS[key](argument))
    except Exception as error:
        if hasattr(_FINDINGS, ticket) or torch._guards.TracingContext.try_get() is None:
            raise
        setattr(_FINDINGS, ticket, error)
        return []
    if vars(_FINDINGS).setdefault(ticket, tree) != tree:
        raise RuntimeError(f"A result was compiled as {getattr(_FINDINGS, ticket)}, but now is {tree}.")
    return leaves


def call_untraced(function: Callable[[Any], Any], argument: Any) -> Any:
    """In compiled code, put a call from a pytree to a pytree into the graph without Dynamo reading it."""
    key = pinned(function)
    if _RETURNS_TREES:
        return torch._dynamo.nonstrict_trace(_tree_out)(key, argument)
    ticket = _new_ticket()
    leaves = torch._dynamo.nonstrict_trace(_leaves_out)(key, argument, ticket)
    return tree_unflatten(leaves, _finding(ticket))
