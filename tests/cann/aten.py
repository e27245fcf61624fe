"""Ordinary aten operators on device tensors.

Device memory is host memory, so arithmetic runs as CPU kernels on aliases of it. Views, allocation and
copies keep torch_npu's own code. Everything is registered in the dispatcher, which leaves no dispatch
mode for the code under test to see.

This says nothing about which aten operators and dtypes a real card supports.
"""

import contextlib
import ctypes
import functools
import threading

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cann import recording

COPIES = {"copy_", "_to_copy", "clone", "_local_scalar_dense"}
ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty_strided"}
UNTOUCHED = {"set_", "resize_", "resize_as_", "is_set_to", "is_pinned", "_pin_memory", "_lazy_clone"}
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host has to wait for these, to learn the result or its size.
SYNCHRONIZING = {"equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
CPU_KEYS = [
    "CPU",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
]
NZ_FORMATS = {29, 50, 51, 52, 53, 54}

_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()


def install():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        if namespace == "aten":
            _override(qualified, *full_name.partition(".")[::2])


def _override(qualified, name, overload):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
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
    elif has("CompositeImplicitAutograd") and not has("CPU"):
        # torch_npu gives these a kernel and a derivative of its own. Restore PyTorch's decomposition.
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            _library.impl(op, functools.partial(_decompose, op), key)
    else:
        _library.impl(op, functools.partial(_compute, name, op), "PrivateUse1")


def _decompose(op, /, *args, **kwargs):
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _allocate(native, keys, /, *args, **kwargs):
    result = native.call_boxed(keys, *args, **kwargs)
    storage = result.untyped_storage()
    if result.is_npu and storage.nbytes():
        ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
    return result


def _copy(name, native, keys, /, *args, **kwargs):
    with _nested() as outermost:
        result = native.call_boxed(keys, *args, **kwargs)
    if outermost and name == "_local_scalar_dense":
        _note("read", "item", args)
    elif outermost:
        _note("aten" if result.is_npu else "read", name, (args, result))
    return result


def _compute(name, op, /, *args, **kwargs):
    _check_placement(name, _tensors((args, kwargs)))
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
        result = op(*_wrap_numbers(name, op, host_args), **host_kwargs)
        result = tree_map_only(torch.Tensor, to_device, result)
    if outermost:
        _note("aten", name, (args, kwargs, result))
        masked = name == "index" and any(index.dtype == torch.bool for index in _tensors(args[1]))
        if masked or name in SYNCHRONIZING:
            _note("read", name, args)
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


def _wrap_numbers(name, op, args):
    """A scalar that C++ wrapped as a tensor reaches Python as a number, and few operators take it back."""
    if torch._C._should_allow_numbers_as_tensors(name):
        return args
    return [
        torch.tensor(value, dtype=torch.result_type(_tensors(args)[0], value), device="cpu")
        if isinstance(value, int | float) and isinstance(parameter.type, torch.TensorType)
        else value
        for value, parameter in zip(args, op._schema.arguments, strict=False)
    ]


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


def _note(kind, name, tree):
    recording.note(recording.Call(kind, name, max((t.numel() for t in _tensors(tree)), default=0)))
