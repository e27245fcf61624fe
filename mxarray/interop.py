"""NumPy and ml_dtypes arrays, in and out."""

from collections.abc import Mapping
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray

from mxarray import formats
from mxarray.core import packing
from mxarray.core.errors import as_int, describe, negative_axis
from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor, stored
from mxarray.core.torch_internals import is_concrete, materialized
from mxarray.core.validation import check_quantized
from mxarray.formats import Element, Format, Minifloat
from mxarray.primitives import layouts

# NumPy's own types, and those of ml_dtypes that torch has under the same name.
_NATIVE = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_SHARED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
_ELEMENTS: dict[Element, str] = {
    formats.e4m3: "float8_e4m3fn",
    formats.e5m2: "float8_e5m2",
    formats.e2m3: "float6_e2m3fn",
    formats.e3m2: "float6_e3m2fn",
    formats.e2m1: "float4_e2m1fn",
    formats.int8: "int8",
    formats.int4: "int4",
    Minifloat(3, 4, specials="ieee"): "float8_e3m4",
    Minifloat(4, 3, specials="ieee"): "float8_e4m3",
    Minifloat(4, 3, 8, "fnuz"): "float8_e4m3fnuz",
    Minifloat(4, 3, 11, "fnuz"): "float8_e4m3b11fnuz",
    Minifloat(5, 2, 16, "fnuz"): "float8_e5m2fnuz",
}
_DTYPES = frozenset((*_NATIVE, *_SHARED, *_ELEMENTS.values(), "uint4", "int2", "uint2"))
_REQUIRED = ("codes", "scales", "format")
_OPTIONAL = ("axis", "dtype", "global_scale", "zero_point", "group_ends", "group_axis")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_dtype(operation: str, name: str) -> np.dtype[Any]:
    """The number type that NumPy or ml_dtypes has under `name`."""
    if name not in _DTYPES:
        raise TypeError(f"{operation}: needs a number type of NumPy or ml_dtypes, got {name}.")
    if name in _NATIVE:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError(f"{operation}: {name} needs ml_dtypes. Install mxarray[numpy].") from error
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def host_tensor(operation: str, tensor: torch.Tensor) -> torch.Tensor:
    """The values of `tensor`, contiguous on the CPU. It may share their memory."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{operation}: needs a dense tensor, got a sparse, nested or torch.ao one. "
            "Convert it with .to_dense(), .unbind() or .dequantize()."
        )
    if not is_concrete(tensor):
        raise TypeError(
            f"{operation}: needs a plain tensor that holds values, got a {type(tensor).__name__} on "
            f"{tensor.device}. Call it outside vmap, grad and jit, and gather a DTensor with .full_tensor()."
        )
    return materialized(tensor.detach().cpu().resolve_conj())


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor as uint8 `[*shape, itemsize]`."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).view(*tensor.shape, tensor.itemsize)


def from_bytes(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `as_bytes`."""
    return data.as_strided((data.numel(),), (1,)).view(dtype).view(data.shape[:-1])


def array_bytes(operation: str, array: Any) -> torch.Tensor:
    """A copy of an array of numbers as uint8 `[*shape, itemsize]`, in the machine's byte order."""
    if not isinstance(array, (np.ndarray, np.generic)) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{operation}: needs a NumPy array without a mask, got {describe(array)}.")
    dtype = numpy_dtype(operation, array.dtype.name)
    data = torch.empty((*array.shape, dtype.itemsize), dtype=torch.uint8, device="cpu")
    bytes_array(data, dtype)[...] = array
    return data


def bytes_array(data: torch.Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A view of uint8 `[*shape, itemsize]` as an array."""
    return data.numpy().reshape(-1).view(dtype).reshape(data.shape[:-1])


def _array(tensor: torch.Tensor, name: str | None = None) -> NDArray[Any]:
    data = as_bytes(host_tensor("to_numpy", tensor))
    name = name or dtype_name(tensor.dtype)
    if name not in _DTYPES:
        raise TypeError(
            f"to_numpy: NumPy and ml_dtypes have no {name}. Convert it, or wrap packed codes with "
            "QuantizedTensor.from_parts."
        )
    return bytes_array(data, numpy_dtype("to_numpy", name)).copy()


def _tensor(array: Any) -> torch.Tensor:
    data = array_bytes("from_numpy", array)
    if array.dtype.name not in (*_NATIVE, *_SHARED):
        raise TypeError(
            f"from_numpy: torch has no {array.dtype.name}. Convert it with .astype('float32'), or pass "
            "{'codes': array, 'scales': ..., 'format': ...} for a QuantizedTensor."
        )
    return from_bytes(data, getattr(torch, array.dtype.name))


@overload
def to_numpy(value: torch.Tensor) -> NDArray[Any]: ...
@overload
def to_numpy(value: QuantizedTensor) -> dict[str, Any]: ...
def to_numpy(value: torch.Tensor | QuantizedTensor) -> NDArray[Any] | dict[str, Any]:
    """A copy of a tensor as an array of the same dtype, from ml_dtypes where NumPy lacks it.

    A `QuantizedTensor` gives a dict of `codes` (one for each element), plain `scales`, `format`, `axis` and
    `dtype`, and where it has them `global_scale`, `zero_point`, `group_ends` and `group_axis`.
    """
    if isinstance(value, torch.Tensor):
        return _array(value)
    if not isinstance(value, QuantizedTensor):
        raise TypeError(f"to_numpy: needs a tensor or a QuantizedTensor, got {describe(value)}.")
    check_quantized("to_numpy", value)
    q, format = layouts.plain(layouts.cleaned(value)), value.format
    codes = packing.unpack(host_tensor("to_numpy", q.data), format.element.storage_bits, stored(q).shape[-1])
    own = format.scaling._scale_type.torch_dtype if format.scaling == format.scaling._scale_type else None
    parts: dict[str, Any] = {
        "codes": _array(codes.mT if q.transposed else codes, _ELEMENTS.get(format.element)),
        "scales": _array(q.scales, None if own is None else dtype_name(own)),
        "format": format,
        "axis": q.axis,
        "dtype": q.dtype,
    }
    for name in ("global_scale", "zero_point"):
        if getattr(q, name) is not None:
            parts[name] = _array(getattr(q, name))
    if q.groups is not None:
        parts.update(group_ends=_array(q.groups.ends), group_axis=q.group_axis)
    return parts


def _codes(array: Any, element: Element) -> torch.Tensor:
    data, names = array_bytes("from_numpy", array), sorted({_ELEMENTS.get(element, "uint8"), "uint8"})
    if array.dtype.name not in names:
        raise TypeError(
            f"from_numpy: codes of {element} must be {' or '.join(names)}, got {array.dtype.name}. "
            "To round values, use mx.quantize."
        )
    codes = data[..., 0]
    if array.dtype.name == "int4":  # ml_dtypes ignores the upper bits
        return codes & 15
    if codes.numel() and int(codes.max()) >> element.bits:
        raise ValueError(
            f"from_numpy: codes of {element} have {element.bits} bits, got {int(codes.max())}. "
            "For packed codes, use QuantizedTensor.from_parts."
        )
    return codes


def _quantized(parts: Mapping[str, Any]) -> QuantizedTensor:
    if not set(_REQUIRED) <= set(parts) <= {*_REQUIRED, *_OPTIONAL}:
        raise ValueError(
            f"from_numpy: a dict needs {', '.join(_REQUIRED)} and may have {', '.join(_OPTIONAL)}, "
            f"got {list(parts)}."
        )
    format, ends, global_scale = parts["format"], parts.get("group_ends"), parts.get("global_scale")
    global_scale = None if global_scale is None else np.asarray(global_scale)
    if not isinstance(format, Format):
        raise TypeError(f"from_numpy: format must be one such as mx.mxfp8, got {describe(format)}.")
    codes, scales = _codes(parts["codes"], format.element), _tensor(parts["scales"])
    zero_point = None if parts.get("zero_point") is None else _tensor(parts["zero_point"])
    axis, swap = negative_axis("from_numpy", parts.get("axis", -1), codes.ndim), False
    if parts.get("group_axis") is not None:
        split = negative_axis(
            "from_numpy", as_int("from_numpy", "group_axis", parts["group_axis"]), codes.ndim
        )
        if ends is None or split < -2 or min(codes.ndim, scales.ndim) < 2:
            raise ValueError(
                f"from_numpy: group_axis must be -2 or -1, and needs group_ends and matrices, got {split}."
            )
        swap = split == -1
    if swap:  # groups split the stored rows
        codes, scales, axis = codes.mT, scales.mT.contiguous(), {-1: -2, -2: -1}.get(axis, axis)
        if zero_point is not None and zero_point.ndim > 1:
            zero_point = zero_point.mT.contiguous()
        if format.outer not in (None, "tensor") and global_scale is not None and global_scale.ndim > 1:
            global_scale = np.swapaxes(global_scale, -1, -2)
    q = QuantizedTensor.from_parts(
        packing.pack(codes, format.element.storage_bits),
        scales,
        format,
        axis=axis,
        shape=codes.shape,
        dtype=parts.get("dtype", torch.float32),
        groups=None if ends is None else Groups.from_ends(_tensor(np.asarray(ends))),
        zero_point=zero_point,
        global_scale=None if global_scale is None else _tensor(global_scale),
    )
    return q.mT if swap else q


@overload
def from_numpy(value: NDArray[Any] | np.generic) -> torch.Tensor: ...
@overload
def from_numpy(value: Mapping[str, Any]) -> QuantizedTensor: ...
def from_numpy(value: NDArray[Any] | np.generic | Mapping[str, Any]) -> torch.Tensor | QuantizedTensor:
    """A copy of a NumPy or ml_dtypes array as a CPU tensor of the same dtype.

    A dict like that of `to_numpy` gives a `QuantizedTensor`. It needs `codes`, `scales` and `format`.
    """
    return _quantized(value) if isinstance(value, Mapping) else _tensor(value)
