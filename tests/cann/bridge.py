"""Receive calls from the C runtime, decode their arguments and run the kernels."""

import ctypes
import math
import re
import traceback

import numpy as np

from tests.cann import build, recording
from tests.cann.checks import Refusal
from tests.cann.descriptor import Descriptor
from tests.cann.kernels import format_cast
from tests.cann.signatures import ENTRY_POINTS

INVALID_PARAMETER = 161002
RECORDED_AS_ATEN = {"Cast", "InplaceCopy"}

_runtime = None
_dtypes = {}
_formats = {}


def connect(package, soc_name, cann_version):
    """Put the double's libraries in the process. `package` is the folder of the torch_npu package."""
    global _runtime
    header = (package / "include/acl/acl_base_rt.h").read_text()
    _dtypes.update(_enum(header, "aclDataType", "ACL_"))
    _formats.update(_enum(header, "aclFormat", "ACL_FORMAT_"))
    _runtime = build.open_libraries(package)
    _runtime.double_setup(soc_name.encode(), cann_version.encode(), _handler)


def _enum(header, name, prefix):
    body = re.search(rf"\{{([^{{}}]*)\}} *{name};", header)[1]
    return {int(value): member for member, value in re.findall(prefix + r"(\w+) *= *(-?\d+)", body)}


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
def _handler(name, slots):
    # An exception cannot cross into C. torch_npu raises a RuntimeError with the text left here.
    name = name.decode()
    try:
        if name == "NpuFormatCastCalculateSizeAndFormat":
            _plan_format_cast(slots)
        else:
            _run(name, slots)
    except Refusal as refusal:
        message = f"aclnn{name} refused the call: {refusal}"
    except BaseException:
        message = f"the CANN double crashed in aclnn{name}:\n{traceback.format_exc(limit=-4)}"
    else:
        return 0
    _runtime.double_error(message.encode())
    return INVALID_PARAMETER


def _run(name, slots):
    entry = ENTRY_POINTS[name]
    args = {key: _argument(kind, slots + 8 * i) for i, (key, kind) in enumerate(entry.parameters)}
    if name not in RECORDED_AS_ATEN:
        values = [item for value in args.values() for item in (value if isinstance(value, list) else [value])]
        numel = max(math.prod(value.shape) for value in values if isinstance(value, Descriptor))
        recording.note(recording.Call("kernel", re.sub(r"V\d$", "", name), numel, args))
    with np.errstate(all="ignore"):
        entry.kernel(**args)


def _plan_format_cast(slots):
    source, wanted, partner, answer = _words(slots, 4)
    actual, shape = format_cast.plan(_tensor(source), _formats.get(wanted, wanted), _dtypes[partner])
    code = next(code for code, name in _formats.items() if name == actual)
    _words(answer, 2 + len(shape))[:] = [code, len(shape), *shape]


def _argument(kind, slot):
    if kind in ("double", "float"):
        return ctypes.c_double.from_address(slot).value
    word = _words(slot, 1)[0]
    match kind:
        case "tensor":
            return _tensor(word)
        case "list":
            return [_tensor(item) for item in _sequence(word, "L")]
        case "ints":
            return _sequence(word, "A")
        case "str":
            return ctypes.string_at(word).decode()
        case "dtype":
            return _dtypes[word]
    return word


def _words(address, count):
    return (ctypes.c_int64 * count).from_address(address)


def _length(address, tag):
    found, length = _words(address, 2)
    if found != ord(tag):
        raise TypeError("the order of arguments of the entry point does not match this torch_npu")
    return length


def _sequence(address, tag):
    return list(_words(address + 16, _length(address, tag))) if address else []


def _tensor(address):
    if not address:
        return None
    rank = _length(address, "T")
    storage_rank, dtype, offset, format, data = _words(address + 16, 5)
    sizes = tuple(_words(address + 56, 2 * rank + storage_rank))
    # torch_npu names plain storage after its rank.
    format = "ND" if _formats[format] in ("NCL", "NCHW", "NCDHW") else _formats[format]
    shape, strides, storage = sizes[:rank], sizes[rank : 2 * rank], sizes[2 * rank :]
    return Descriptor(_dtypes[dtype], shape, strides, offset, format, storage, data)
