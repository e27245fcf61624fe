"""Run the vendor's meta function before each of its operators: it and the C++ make different checks."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from tests.cann.kernels import format_cast_graph

OPERATORS = [
    "npu_anti_mx_quant",
    "npu_dynamic_block_quant",
    "npu_dynamic_dual_level_mx_quant",
    "npu_dynamic_mx_quant",
    "npu_dynamic_mx_quant_with_dual_axis",
    "npu_dynamic_quant",
    "npu_grouped_dynamic_block_quant",
    "npu_grouped_dynamic_mx_quant",
    "npu_grouped_matmul",
    "npu_mla_prolog_v3",
    "npu_mla_prolog_v3_functional",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_trans_quant_param",
    "npu_weight_quant_batchmatmul",
]

_library = torch.library.Library("npu", "FRAGMENT")


def install():
    for name in OPERATORS:
        op = getattr(torch.ops.npu, name).default
        kernel = functools.partial(_checked, op, torch.library.get_kernel(op, "PrivateUse1"))
        _library.impl(op, kernel, "PrivateUse1", with_keyset=True)
    format_cast_graph.install(_library)


def run(op, args, kwargs):
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
    op(*meta_args, **meta_kwargs)


def _is_int4_per_group(op, args, kwargs):
    """A documented mode of which the meta function refuses every form."""
    is_int4 = op is torch.ops.npu.npu_quant_matmul.default and args[0].dtype == torch.int32
    return is_int4 and list(kwargs.get("group_sizes") or [])[2:] == [256]


def _checked(op, native, keys, /, *args, **kwargs):
    if not _is_int4_per_group(op, args, kwargs):
        run(op, args, kwargs)
    return native.call_boxed(keys, *args, **kwargs)


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
