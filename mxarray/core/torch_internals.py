"""Every use of torch's private APIs, so that a torch upgrade touches one file."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C import _functorch
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
register_node = _pytree.register_pytree_node

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# Whether `nonstrict_trace` is known to return any pytree. In torch 2.9 it returns only lists of tensors.
_RETURNS_TREES = torch.__version__ >= (2, 13)  # type: ignore[operator]


def in_forward_mode() -> bool:
    """Whether tangents are being propagated, which `torch.no_grad` does not stop."""
    return torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether autograd or any enclosing `torch.func` transform wants a derivative through `tensor`.

    `requires_grad` alone reads False on a tracked tensor inside vmap.
    """
    if not tensor.is_floating_point():
        return False
    if in_forward_mode():  # It has no rule. Entering the autograd Function makes torch say so.
        return True
    if not torch.is_grad_enabled():
        return False
    while not tensor.requires_grad:
        if not (_functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return True


def is_concrete(*tensors: torch.Tensor) -> bool:
    """Whether the tensors are real memory that no transform, tracer or dispatch mode is watching."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return all(type(t) in _PLAIN_TYPES and torch._C._has_storage(t) and not t.is_meta for t in tensors)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as contiguous memory that holds its values, without lazy negation or lazy zeros."""
    if tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def specialized(value: Any) -> Any:
    """Nested tuples with their numbers fixed. Dynamo makes a number symbolic once it has seen two values."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    if isinstance(value, tuple):
        return tuple([specialized(item) for item in value])
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if type(value) in (int, float) else value


def with_specialized_context(node: Any) -> Any:
    """A copy of a pytree node in which the numbers of the static fields are fixed."""
    rules = _pytree.SUPPORTED_NODES[type(node)]
    children, context = rules.flatten_fn(node)
    return rules.unflatten_fn(children, specialized(context))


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
