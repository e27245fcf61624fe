"""The other route of `npu_format_cast` on an A2 or A3, through the graph operator Identity.

torch_npu takes it for every tensor before CANN 9.1, and after that for a view whose base has another shape
(FormatCastKernelNpu.cpp, MaybeUseAclnnNpuFormatCast). It casts the whole base in the base's own shape, and
gives the result the sizes, strides and offset of the view (npu_format_cast_impl). So a transposed view stays
one, and a reshaped view or a slice comes out in tiles that do not fit its shape.

The double has no graph engine, so this stands in for torch_npu's half of the route as well.
"""

import functools
import math

import torch

from tests.cann import loader, nz, recording
from tests.cann.descriptor import Descriptor
from tests.cann.kernels.format_cast import C0_BEFORE_950

NZ = 29
BASE_FORMATS = {0, 2, 30, 47}  # NCHW, ND, NCDHW, NCL
DTYPES = {
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BF16",
    torch.int32: "INT32",
}


def install(library):
    if loader.chip() == "950":
        return
    overloads = torch.ops.npu._npu_format_cast
    for op in (getattr(overloads, name) for name in overloads.overloads()):
        kernel = functools.partial(_route, torch.library.get_kernel(op, "PrivateUse1"))
        library.impl(op, kernel, "PrivateUse1", with_keyset=True)


def _route(native, keys, tensor, wanted, *tags):
    import torch_npu

    base = torch_npu._C._tensor_construct_from_storage(tensor.untyped_storage())
    formats = {int(torch.ops.npu.get_npu_format(tensor)), wanted}
    is_view = tensor.shape != base.shape or (_is_nz(tensor) and not tensor.is_contiguous())
    # Before 9.1, torch_npu itself refuses a dtype tag.
    by_graph = is_view or (loader.release() < (9, 1) and not tags)
    if not (by_graph and NZ in formats and formats & BASE_FORMATS):
        return native.call_boxed(keys, tensor, wanted, *tags)
    if tensor.dtype not in DTYPES or base.dtype.itemsize != tensor.dtype.itemsize or not base.numel():
        raise RuntimeError(f"the CANN double cannot cast {tensor.dtype} stored as {base.dtype} {base.shape}")

    result = torch.ops.npu.unsafe_empty_with_format(
        base.shape, dtype=tensor.dtype, device=tensor.device, acl_format=wanted
    )
    src, dst = (_whole(t, tuple(base.shape)) for t in (tensor, result))
    recording.note(recording.Call("kernel", "Identity", base.numel(), {"src": src, "dst": dst}))
    dst.write(src.read())
    return result.set_(result.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_nz(tensor):
    return torch.ops.npu.get_npu_format(tensor) == NZ


def _whole(tensor, shape):
    dtype = DTYPES[tensor.dtype]
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    format, storage = "ND", shape
    if _is_nz(tensor):
        format, storage = "FRACTAL_NZ", nz.storage_shape(shape, C0_BEFORE_950[dtype])
    if math.prod(storage) * tensor.dtype.itemsize > tensor.untyped_storage().nbytes():
        raise RuntimeError(f"the CANN double cannot cast {format} data of shape {shape} in this storage")
    return Descriptor(dtype, shape, strides, 0, format, storage, tensor.untyped_storage().data_ptr())
