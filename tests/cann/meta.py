"""Run the vendor's meta function before each of its operators: it and the C++ make different checks."""

import functools

import torch
from torch.utils._pytree import tree_map_only

OPERATORS = [
    "npu_dynamic_mx_quant",
    "npu_dynamic_mx_quant_with_dual_axis",
    "npu_grouped_dynamic_mx_quant",
    "npu_grouped_matmul",
    "npu_quant_matmul",
]

_library = torch.library.Library("npu", "FRAGMENT")


def install():
    for name in OPERATORS:
        op = getattr(torch.ops.npu, name).default
        kernel = functools.partial(_checked, op, torch.library.get_kernel(op, "PrivateUse1"))
        _library.impl(op, kernel, "PrivateUse1", with_keyset=True)


def _checked(op, native, keys, /, *args, **kwargs):
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
    op(*meta_args, **meta_kwargs)
    return native.call_boxed(keys, *args, **kwargs)


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
