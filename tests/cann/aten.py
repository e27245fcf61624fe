"""Ordinary aten operators on device tensors.

Device memory is host memory, so arithmetic runs as CPU kernels on aliases of it. Views, allocation and
copies keep torch_npu's own code. Everything is registered in the dispatcher, which leaves no dispatch
mode for the code under test to see.

`operators` decides whether a card takes a call, and where it runs. Operators that PyTorch defines by others,
such as `matmul` and attention, are judged by those, although torch_npu has kernels of its own for some.
"""

import contextlib
import ctypes
import functools
import threading

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cann import operators, recording
from tests.cann.kernels import copy

COPIES = {"copy_", "_to_copy", "clone", "_local_scalar_dense"}
ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty_strided"}
UNTOUCHED = {"set_", "resize_", "resize_as_", "is_set_to", "is_pinned", "_pin_memory", "_lazy_clone"}
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# PyTorch defines these by other operators. They need no derivative, so they can stay one call, as on a card.
KEPT_WHOLE = {"isfinite", "one_hot"}
COMPOSITE_KEYS = ["CompositeImplicitAutograd", "CompositeExplicitAutograd"]
CPU_KEYS = ["CPU", *COMPOSITE_KEYS, "CompositeExplicitAutogradNonFunctional"]
NZ_FORMATS = {29, 50, 51, 52, 53, 54}

_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()
_native = set()  # the overloads that the wheel has kernels for
_has = torch._C._dispatch_has_kernel_for_dispatch_key


def install():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    _native.update(name for name in names if _has(name, "PrivateUse1"))
    for qualified in names:
        _override(qualified, *qualified.removeprefix("aten::").partition(".")[::2])


def _override(qualified, name, overload):
    has = functools.partial(_has, qualified)
    runs_on_cpu = any(map(has, CPU_KEYS))  # torch_npu also registers names that aten does not define
    if name in UNTOUCHED or not runs_on_cpu or not (has("CPU") or has("PrivateUse1")):
        return
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return
    if name in COPIES | ALLOCATORS:
        if has("PrivateUse1"):
            native = torch.library.get_kernel(op, "PrivateUse1")
            wrapper = functools.partial(_copy, name) if name in COPIES else _allocate
            _library.impl(op, functools.partial(wrapper, native), "PrivateUse1", with_keyset=True)
    elif has("CompositeImplicitAutograd") and not has("CPU") and name not in KEPT_WHOLE:
        # torch_npu gives these a kernel and a derivative of its own. Restore PyTorch's decomposition.
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            _library.impl(op, functools.partial(_decompose, op), key)
    else:
        _library.impl(op, functools.partial(_compute, name, op), "PrivateUse1")
        if name in KEPT_WHOLE:
            _library.impl(op, torch.library.fallthrough_kernel, "AutogradPrivateUse1")


@functools.cache
def _operator(op):
    return operators.Operator(op, _falls_back(op))


def _falls_back(op):
    """Whether torch_npu runs the overload on the host, for want of a kernel."""
    qualified = op.name()
    if qualified in _native or any(_has(qualified, key) for key in COMPOSITE_KEYS):
        return False
    if not _has(qualified, "CompositeExplicitAutogradNonFunctional"):
        return True
    # A structured operator calls its `out` form.
    packet = getattr(torch.ops.aten, op._schema.name.removeprefix("aten::").removesuffix("_"))
    forms = [getattr(packet, overload) for overload in packet.overloads()]
    return not any(
        form.name() in _native
        and any(p.is_out for p in form._schema.arguments)
        and _inputs(form) == _inputs(op)
        for form in forms
    )


def _inputs(op):
    return [(p.name, str(p.type)) for p in op._schema.arguments if not p.is_out]


def _decompose(op, /, *args, **kwargs):
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _allocate(native, keys, /, *args, **kwargs):
    result = native.call_boxed(keys, *args, **kwargs)
    storage = result.untyped_storage()
    if result.is_npu and storage.nbytes():
        ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
    return result


def _copy(name, native, keys, /, *args, **kwargs):
    before = copy.aicpu_launches()
    with _nested() as outermost:
        result = native.call_boxed(keys, *args, **kwargs)
    if outermost and name == "_local_scalar_dense":
        _note("read", "item", args)
    elif outermost:
        unit = "aicpu" if copy.aicpu_launches() > before else "vector" if result.is_npu else None
        _note("aten" if result.is_npu else "read", name, _tensors(args), [result], unit)
    return result


def _compute(name, op, /, *args, **kwargs):
    tensors = _tensors((args, kwargs))
    _check_placement(name, tensors)
    operator = _operator(op)
    verdict = operator.judge(args, kwargs)
    originals = {}

    def to_host(tensor):
        if not tensor.is_npu:
            return tensor
        # An empty `out` argument needs storage that can grow.
        host = _alias(tensor) if tensor.numel() else torch.empty_like(tensor, device="cpu")
        originals[id(host)] = tensor, host
        return host

    def to_device(host):
        if id(host) not in originals:
            strides = torch.empty_like(host, device="meta").stride()
            tensor = torch.empty_strided(host.shape, strides, dtype=host.dtype, device="npu")
        elif (tensor := originals[id(host)][0]).shape == host.shape:
            return tensor
        else:
            tensor.resize_(host.shape)
        if host.numel():
            _alias(tensor).copy_(host)
        return tensor

    with _nested() as outermost:
        host_args, host_kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
        if "device" in host_kwargs:
            host_kwargs["device"] = torch.device("cpu")
        if host_kwargs.get("generator") is not None:
            host_kwargs["generator"] = _host_generator(host_kwargs["generator"])
        result = operator.run(verdict, host_args, host_kwargs, originals)
        result = tree_map_only(torch.Tensor, to_device, result)
    if outermost:
        _note("aten", name, tensors, _tensors(result), verdict.unit)
        if verdict.reads:
            _note("read", name, tensors)
    return result


def _check_placement(name, tensors):
    for tensor in tensors:
        if tensor.is_npu and torch.ops.npu.get_npu_format(tensor) in NZ_FORMATS:
            raise RuntimeError(f"aten::{name} is not supported on a tensor stored in an NZ format")
        if not tensor.is_npu and tensor.ndim and name not in TAKE_HOST_INDICES:
            raise RuntimeError(f"aten::{name} expected all tensors on npu, but one is on {tensor.device}")


def _alias(tensor):
    """A CPU tensor on the same memory."""
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _host_generator(generator):
    """A CPU generator for one draw, which advances the device generator."""
    if generator.device.type != "npu":
        raise RuntimeError(f"expected a generator on npu, got one on {generator.device}")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)))


@contextlib.contextmanager
def _nested():
    """Yield whether the program made this call itself, and not another operator on its behalf."""
    outermost = not getattr(_thread, "busy", False)
    _thread.busy = True
    try:
        yield outermost
    finally:
        _thread.busy = not outermost


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _note(kind, name, inputs, results=(), unit=None):
    tensors = [*inputs, *results]
    numel = max((tensor.numel() for tensor in tensors), default=0)
    dtypes = tuple(tensor.dtype for tensor in tensors)
    recording.note(recording.Call(kind, name, numel, unit=unit, dtypes=dtypes))
