"""Torch's private APIs, but for Dynamo's, which are in `dynamo_internals`."""

import contextlib
import ctypes
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

T = TypeVar("T")

PyTree: TypeAlias = Any
"""Nested containers and registered nodes, whose type Python cannot spell."""

Operator = torch._ops.OpOverload
TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def register_node(
    cls: type[T],
    flatten: Callable[[T], tuple[list[PyTree], object]],
    unflatten: Callable[[Iterable[PyTree], Any], T],
) -> None:
    """Make `cls` a pytree node. torch.export also needs a path to each child, which is its position."""

    def flatten_with_keys(node: T) -> tuple[list[tuple[_pytree.KeyEntry, PyTree]], object]:
        children, context = flatten(node)
        return [(_pytree.SequenceKey(i), child) for i, child in enumerate(children)], context

    _pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


def node_rules(node: object) -> Any:
    """The `flatten_fn` and `unflatten_fn` of a pytree node. None for a leaf."""
    return _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(node))


def grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(a, b, offs=offs)


def int_mm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """The int32 product of two int8 matrices."""
    return torch._int_mm(a, b, out=out)


def _public_empty_on_cpu(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


try:
    # What Inductor's code allocates with. It skips the parsing of arguments and the dispatcher.
    empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined,unused-ignore]
except AttributeError:
    empty_on_cpu = _public_empty_on_cpu


def request_amx() -> bool:
    """Ask the system to let this process use Intel's matrix unit. Its children inherit the answer."""
    return torch.cpu._init_amx()


def native_library() -> ctypes.CDLL:
    """Torch's extension module, through which the libraries that it links can be reached."""
    return ctypes.CDLL(torch._C.__file__)


def split_spec(spec: TreeSpec) -> tuple[object, object, list[TreeSpec]]:
    """The type of the root, which is None for a leaf, its static context, and its children."""
    children = spec.children() if hasattr(spec, "children") else spec.children_specs  # torch 2.9
    return spec.type, spec.context, children


def join_spec(kind: object, context: object, children: Sequence[TreeSpec]) -> TreeSpec:
    return tree_flatten(0)[1] if kind is None else TreeSpec(kind, context, list(children))


def _forward_levels() -> list[int]:
    stack = _functorch.get_interpreter_stack() or ()
    return [layer.level() for layer in stack if layer.key() == _functorch.TransformType.Jvp]


def has_dual_level() -> bool:
    """Whether a forward-mode derivative is being taken, even if it is paused inside an autograd Function."""
    if forward_ad._current_level >= 0:
        return True
    # A compiled graph enters the level without telling Python.
    return torch._C._are_functorch_transforms_active() and bool(_forward_levels())


def in_forward_mode() -> bool:
    """Whether tangents are being propagated, which `torch.no_grad` does not stop."""
    return has_dual_level() and torch._C._is_fwd_grad_enabled()


def untracked() -> contextlib.AbstractContextManager[object]:
    """`torch.no_grad`, which here stops tangents as well."""
    if not in_forward_mode():
        return torch.no_grad()
    stack = contextlib.ExitStack()
    stack.enter_context(torch.no_grad())
    stack.enter_context(forward_ad._set_fwd_grad_enabled(False))
    return stack


def is_exporting() -> bool:
    """Whether torch.export is tracing this call, and no `torch.func` transform within the program is."""
    # Dynamo can fold `is_exporting` to True under plain compiling too.
    return (
        not torch.compiler.is_dynamo_compiling()
        and torch.compiler.is_exporting()
        and not torch._C._are_functorch_transforms_active()
    )


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether autograd or any enclosing `torch.func` transform wants a derivative through `tensor`.

    `requires_grad` alone reads False on a tracked tensor inside vmap.
    """
    if not tensor.is_floating_point():
        return False
    if in_forward_mode():  # The tangent of an outer level cannot be seen from here.
        return True
    if not torch.is_grad_enabled():
        return False
    while not tensor.requires_grad:
        if not (_functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return not is_exporting()  # an exported program holds only the forward pass


def tracking_levels(*tensors: torch.Tensor) -> set[int]:
    """The live reverse-mode transforms that track any of the tensors. Torch's own autograd is level 0."""
    levels = set()
    for tensor in tensors:
        while _functorch.is_functorch_wrapped_tensor(tensor):
            if tensor.requires_grad and _functorch.is_gradtrackingtensor(tensor):
                levels.add(_functorch.maybe_get_level(tensor))
            tensor = _functorch.get_unwrapped(tensor)
        if tensor.requires_grad:
            levels.add(0)
    return {level for level in levels if level >= 0}


def is_plain_autograd(*tensors: torch.Tensor) -> bool:
    """Whether the tensors are of torch's own types, and no `torch.func` transform is running."""
    return not torch._C._are_functorch_transforms_active() and all(type(t) in _PLAIN_TYPES for t in tensors)


def is_real(tensor: torch.Tensor) -> bool:
    """Whether there are values beneath any transforms, as there are not while compiling."""
    return type(_unwrapped(tensor)) in _PLAIN_TYPES and not tensor.is_meta


def gradient_handle(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that passes a cotangent of the shape of `tensor` on to it, without keeping it alive."""
    handle: torch.Tensor = _UNSAFE_VIEW(tensor, tensor.shape)  # a view has a base
    handle.data = tensor.new_empty(0)
    return handle


def top_graph_node(tensor: torch.Tensor) -> torch.autograd.graph.Node | None:
    """The node that made `tensor`, if the innermost `torch.func` transform tracks it."""
    return tensor.grad_fn if _functorch.maybe_get_level(tensor) == _functorch.current_level() else None


def _without_level(tensor: torch.Tensor, level: int) -> torch.Tensor:
    own = _functorch.maybe_get_level(tensor)
    if own > level and _functorch.is_batchedtensor(tensor):
        inner = _without_level(_functorch.get_unwrapped(tensor), level)
        return _functorch._add_batch_dim(inner, _functorch.maybe_get_bdim(tensor), own)
    if level < 0:  # torch's own forward mode
        return torch._unpack_dual(tensor, 0)[0]
    return _functorch.get_unwrapped(tensor) if own == level else tensor


@contextlib.contextmanager
def outer_derivatives(saved: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    """For the `jvp` of an autograd Function, in which torch drops the tangents of enclosing levels too.

    Turns those back on, and gives the saved tensors without the tangents of the level that is being served.
    """
    levels = _forward_levels()
    with forward_ad._set_fwd_grad_enabled(len(levels) > 1):
        yield [_without_level(tensor, levels[-1] if levels else -1) for tensor in saved]


def is_concrete(*tensors: torch.Tensor) -> bool:
    """Whether the tensors are real memory that no transform, tracer or mode but an `Observer` is watching."""
    if torch._C._are_functorch_transforms_active():
        return False
    if torch._C._len_torch_dispatch_stack() and not all(
        isinstance(mode, Observer) for mode in _python_dispatch._get_current_dispatch_mode_stack()
    ):
        return False
    for t in tensors:
        if type(t) not in _PLAIN_TYPES or not torch._C._has_storage(t) or t.is_meta:
            return False
    return True


def is_eager() -> bool:
    """Whether no transform, tracer, forward-mode derivative or mode but an `Observer` is at work."""
    return forward_ad._current_level < 0 and is_concrete()


def memory_signature(t: Any) -> Hashable | None:
    """All that a plan may know of a tensor whose values lie in its memory. None for anything else."""
    if type(t) not in _PLAIN_TYPES or not torch._C._has_storage(t):  # a sparse tensor has no storage
        return None
    if t.is_meta or t.is_nested or t.is_neg() or t._is_zerotensor():
        return None
    return t.shape, t.stride(), t.dtype, t.device, t.requires_grad


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for live tensors that are views of one another, also under transforms and tracers."""
    tensor = _unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """A number that changes with each write in place. Inference tensors keep none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def schema_of(operator: torch._ops.OpOverloadPacket) -> str:
    return str(operator.default._schema)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as contiguous memory that holds its values, without lazy negation or lazy zeros."""
    if tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def specialized(value: Any) -> Any:
    """Nested tuples with their numbers fixed. Dynamo makes a number symbolic once it has seen two values."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    if isinstance(value, tuple):
        return tuple([specialized(item) for item in value])
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if type(value) in (int, float) else value


def with_specialized_context(node: T) -> T:
    """A copy of a pytree node in which the numbers of the static fields are fixed."""
    rules = _pytree.SUPPORTED_NODES[type(node)]
    children, context = rules.flatten_fn(node)
    result: T = rules.unflatten_fn(children, specialized(context))
    return result


class Observer(_python_dispatch.TorchDispatchMode):
    """A dispatch mode for eager code that only observes, and that `is_concrete` therefore exempts.

    The library makes the very calls that it makes without a mode. Under any other mode it wraps them in its
    opaque operators, and keeps NZ tiles as ordinary bytes.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares the seconds that importing Dynamo takes


class Taint(_python_dispatch.TorchDispatchMode):
    """Follows which tensors depend on the values of `sources`. Calls `on_read` if Python reads one."""

    def __init__(self, sources: Iterable[torch.Tensor], on_read: Callable[[], object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_read = on_read
        # Holding a tensor keeps its number from being used again.
        self._tainted = {storage_id(tensor): tensor for tensor in sources}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def has(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and storage_id(tensor) in self._tainted

    def __torch_dispatch__(self, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        reads_only_shape = name.startswith("new_") or name.endswith("_like")
        if not reads_only_shape and any(map(self.has, tree_leaves((args, kwargs)))):
            if torch.Tag.data_dependent_output in func.tags:
                self._on_read()
            self._tainted |= {storage_id(t): t for t in tree_leaves(result) if isinstance(t, torch.Tensor)}
        return result


def named_arguments(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Every argument of a call by its name in the schema, with the defaults that the dispatcher left out."""
    return {
        parameter.name: args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for i, parameter in enumerate(operator._schema.arguments)
    }


def running_autograd_node() -> str | None:
    """The name of the node whose backward pass this thread is in."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Stop the program if `condition` is false, where that needs no wait for the device."""
    if condition.device.type in ("cpu", "cuda") and not in_function_transform():
        torch._assert_async(condition, message)


def in_function_transform() -> bool:
    """Whether a `torch.func` transform, such as `grad` or `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def after_backward(function: Callable[[], None]) -> None:
    """Call `function` at the end of the backward pass that this thread is in."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def without_torch_function() -> contextlib.AbstractContextManager[object]:
    """Within it, tensor subclasses are plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def function_name(func: Any) -> str:
    """The name of the function, or of the attribute such as `mT`, that `__torch_function__` got."""
    name: str = func.__name__
    return str(func.__self__.__name__) if name == "__get__" else name


def writes_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name in (
            "__set__",
            "__setitem__",
            "__iadd__",
            "__isub__",
            "__imul__",
            "__idiv__",
            "__itruediv__",
        )
    return name.endswith("_") and name != "requires_grad_"


def _with_globals(function: Any, **names: object) -> Callable[..., Any]:
    code = function.__code__.replace()
    return types.FunctionType(
        code, function.__globals__ | names, None, function.__defaults__, function.__closure__
    )


multi_head_attention_body = _with_globals(
    torch.nn.functional.multi_head_attention_forward, has_torch_function=lambda _: False
)
"""`multi_head_attention_forward`, such that it hands a tensor subclass on to the operations within it."""

multi_head_attention_module_body = _with_globals(
    torch.nn.MultiheadAttention.forward,
    F=types.SimpleNamespace(
        **vars(torch.nn.functional) | {"multi_head_attention_forward": multi_head_attention_body}
    ),
)
"""`MultiheadAttention.forward` on that, which Dynamo can follow too."""
