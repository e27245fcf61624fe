"""A tree as JSON nodes and named tensors, and back. docs/files.md specifies the nodes."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mxarray import interop
from mxarray.core.errors import describe
from mxarray.core.record import Record
from mxarray.files import values
from mxarray.files.frozen_state import FrozenState

MAX_DEPTH = 64
_MAX_NAME = 200

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,  # in the state of MultiStepLR
}
_CONTAINERS = {cls: name for name, cls in (_SEQUENCES | _MAPPINGS).items()}
_DTYPES = {interop.dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
# What every supported safetensors holds under its own type. Anything else is stored as bytes.
_TYPED = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
)

Path = tuple[Any, ...]


def _place(path: Path) -> str:
    return "tree" + "".join(f"[{step!r:.60}]" for step in path[:12])


class Encoder:
    """Turns a tree into nodes, and collects its tensors."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.version = 1
        self._seen: dict[Any, tuple[str, Any]] = {}  # holds each source, so that no address is reused
        self._storages: set[int] = set()

    def encode(self, value: Any, path: Path = ()) -> Any:
        cls = type(value)
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"save: a tree may be {MAX_DEPTH} levels deep, but {_place(path)}... is deeper, "
                "or holds itself."
            )
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"type": "float", "value": str(value)}
        if cls is complex:
            return {"type": "complex", "items": self.encode([value.real, value.imag], path)}
        if cls is torch.dtype:
            return {"type": "dtype", "name": interop.dtype_name(value)}
        if cls is list or cls in _SEQUENCES.values():
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            return items if cls is list else {"type": _CONTAINERS[cls], "items": items}
        if cls is FrozenState:
            return self._mapping(value.whole(), path)
        if cls in _MAPPINGS.values():
            return self._mapping(value, path)
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            return self._array(value, path)
        if name := values.name_of(value):
            return self._value(name, value, path)
        if callable(value) and not isinstance(value, torch.nn.Module):
            raise TypeError(
                f"save: a file holds no code, but {_place(path)} is the function "
                f"{getattr(value, '__name__', cls.__name__)}. Leave it out, and put it back after loading."
            )
        raise TypeError(
            f"save: needs dicts, lists and tuples of numbers, strings, arrays and mxarray's values, but "
            f"{_place(path)} is {describe(value)}. Convert it, or save its .state_dict()."
        )

    def _mapping(self, value: Any, path: Path) -> Any:
        items = []
        for key, item in value.items():
            count = len(self.tensors)
            items.append([self.encode(key, (*path, key)), None])
            if len(self.tensors) > count or isinstance(key, torch.Tensor):
                raise TypeError(f"save: keys must hold no arrays, but {_place(path)} has {describe(key)}.")
            items[-1][1] = self.encode(item, (*path, key))
        node = {"type": _CONTAINERS[type(value)], "items": items}
        if type(value) is collections.OrderedDict:  # a state dict keeps its modules' versions here
            node["metadata"] = self.encode(getattr(value, "_metadata", None), (*path, "_metadata"))
        return node

    def _value(self, name: str, value: object, path: Path) -> Any:
        try:
            fields = values.fields_of(value)
            built = values.build(name, fields)  # what could not be read is not written
        except (TypeError, ValueError) as error:
            raise ValueError(f"save: {_place(path)} is not valid. {error}") from error
        node = {"type": name} | {field: self.encode(part, (*path, field)) for field, part in fields.items()}
        values.check_contents(built)
        self.version = max(self.version, values.version_of(name, fields))
        return node

    def _array(self, value: Any, path: Path) -> Any:
        operation = f"save, at {_place(path)}"
        if isinstance(value, torch.Tensor):
            kind, dtype, data = (
                "tensor",
                interop.dtype_name(value.dtype),
                interop.host_tensor(operation, value),
            )
            view = (value.device, value.data_ptr(), value.stride(), value.is_conj(), value.is_neg())
            identity: Any = (*view, value.shape, dtype) if value.numel() else id(value)
            data = data if dtype in _TYPED else interop.as_bytes(data)
        else:
            kind, dtype = "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar", value.dtype.name
            data, identity = interop.array_bytes(operation, value), id(value)
            data = interop.from_bytes(data, _DTYPES[dtype]) if dtype in _TYPED else data
        if identity not in self._seen:
            self._seen[identity] = self._add(data, path), value
        return {"type": kind, "name": self._seen[identity][0], "dtype": dtype}

    def _add(self, data: torch.Tensor, path: Path) -> str:
        name = ".".join(str(step)[-_MAX_NAME:] for step in path)[-_MAX_NAME:] or "tensor"
        name = name.encode(errors="replace").decode()
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        storage = data.untyped_storage()
        if storage.data_ptr() in self._storages:  # safetensors refuses overlaps
            data = data.clone()
        else:
            self._storages.add(storage.data_ptr())
        self.tensors[name] = data
        return name


def _fields(node: dict[str, Any], **types: Any) -> list[Any]:
    if set(node) != {"type", *types} or not all(isinstance(node[name], cls) for name, cls in types.items()):
        raise ValueError(f"a {node['type']} node needs valid fields {list(types)}, got {node!r:.200}.")
    return [node[name] for name in types]


class Decoder:
    """Turns nodes into a tree, with the CPU tensors that `read` gives. `path` is where it last worked."""

    def __init__(self, read: Callable[[str], torch.Tensor], device: torch.device) -> None:
        self.path: Path = ()
        self.used: set[str] = set()
        self._read, self._device = read, device
        self._made: dict[Any, Any] = {}

    def decode(self, node: Any, path: Path = (), move: bool = True) -> Any:
        self.path = path
        if len(path) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep.")
        if isinstance(node, list):
            return [self.decode(item, (*path, index), move) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        kind = node.get("type")
        if kind == "float":
            return float(*_fields(node, value=str))
        if kind == "dtype":
            return _dtype(*_fields(node, name=str))
        if kind == "complex":
            real, imag = self.decode(_fields(node, items=list)[0], path)
            return complex(real, imag)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self.decode(_fields(node, items=list)[0], path, move))
        if kind in _MAPPINGS:
            return self._mapping(node, path, move)
        if kind in ("tensor", "ndarray", "numpy_scalar"):
            name, dtype = _fields(node, name=str, dtype=str)
            key = (kind, name, dtype, move and self._device.type != "cpu")
            if key not in self._made:
                self._made[key] = self._array(*key)
            return self._made[key]
        if kind not in values.SCHEMAS:
            raise ValueError(f"it has a node of the unknown type {kind!r:.60}.")
        # A value moves as a whole, since each device lays it out in its own way.
        fields = {
            name: self.decode(part, (*path, name), False) for name, part in node.items() if name != "type"
        }
        self.path = path
        value = values.build(kind, fields)
        values.check_contents(value)
        stays = not move or self._device.type == "cpu" or isinstance(value, Record)
        return value if stays else value.to(self._device)

    @property
    def place(self) -> str:
        return _place(self.path)

    def _mapping(self, node: dict[str, Any], path: Path, move: bool) -> Any:
        extra = {"metadata": object} if node["type"] == "OrderedDict" else {}
        result = _MAPPINGS[node["type"]]()
        for pair in _fields(node, items=list, **extra)[0]:
            if not isinstance(pair, list) or len(pair) != 2:
                raise ValueError(f"a dict needs pairs of a key and a value, got {pair!r:.60}.")
            key = self.decode(pair[0], (*path, "key"))
            if key in result:
                raise ValueError(f"a dict has the key {key!r:.60} twice.")
            result[key] = self.decode(pair[1], (*path, key), move)
        if node.get("metadata") is not None:
            result._metadata = self.decode(node["metadata"], (*path, "_metadata"))
        return result

    def _array(self, kind: str, name: str, dtype: str, move: bool) -> Any:
        data = self._read(name)
        self.used.add(name)
        wanted: Any = _dtype(dtype) if kind == "tensor" else interop.numpy_dtype("load", dtype)
        typed = dtype in _TYPED
        if data.dtype != (_DTYPES[dtype] if typed else torch.uint8) or not (
            typed or data.shape[-1:] == (wanted.itemsize,)
        ):
            raise ValueError(f"{name!r} should hold {dtype}, but is {describe(data)}.")
        if kind == "tensor":
            tensor = data if typed else interop.from_bytes(data, wanted)
            return tensor.to(self._device) if move else tensor
        array = interop.bytes_array(interop.as_bytes(data) if typed else data, wanted)
        return array if kind == "ndarray" else array.reshape(())[()]


def _dtype(name: str) -> torch.dtype:
    if name not in _DTYPES or name.startswith(("qint", "quint")):
        raise ValueError(f"torch {torch.__version__} has no plain dtype {name!r:.60}.")
    return _DTYPES[name]
