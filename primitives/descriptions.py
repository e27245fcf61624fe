"""Static values as text, which is how they pass through a torch operator and into an exported program.

The text is JSON, in which every list starts with its kind. Reading it imports nothing, and builds only
containers, records and named tuples. A class or a function is found by name, in a module already imported.
"""

import functools
import json
import sys
from typing import Any

import torch

from mxarray.core.record import Record, from_key
from mxarray.core.torch_internals import TreeSpec, join_spec, split_spec

_CONTAINERS: dict[str, type] = {"tuple": tuple, "list": list, "size": torch.Size, "frozenset": frozenset}
_KINDS = {container: kind for kind, container in _CONTAINERS.items()}


def write(value: object) -> str:
    """Text that differs for any two values that do, as long as both are alive."""
    return json.dumps(_encoded(value), separators=(",", ":"))


def read(text: str) -> Any:
    """The value that `write` was given, in this or another process."""
    return _decoded(json.loads(text))


def _encoded(value: Any) -> object:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _KINDS:
        return [_KINDS[kind], *map(_encoded, value)]
    if isinstance(value, TreeSpec):
        node, context, children = split_spec(value)
        return ["leaf"] if node is None else ["tree", *map(_encoded, (node, context, *children))]
    if isinstance(value, Record):
        return ["record", _encoded(value._key)]
    if kind is dict:
        return ["dict", *map(_encoded, value.items())]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", _encoded(kind), *map(_encoded, zip(value._fields, value, strict=True))]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if kind is torch.device:
        return ["device", str(value)]
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if _find(module, name) is not value:
        return ["unnamed", name or kind.__qualname__, id(value)]
    # A notebook may define a name again while code compiled for the old object lives on. The library's own
    # names go without an id, so that the compiler's caches still hit in the next process.
    is_fixed = module.partition(".")[0] in ("builtins", "collections", "mxarray")
    return ["named", module, name] if is_fixed else ["named", module, name, id(value)]


def _find(module: str, name: str) -> object:
    found = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )
    return found


def _decoded(code: Any) -> Any:
    if not isinstance(code, list):
        return code
    kind, *items = code[0], *map(_decoded, code[1:])
    match kind, items:
        case _ if kind in _CONTAINERS:
            return _CONTAINERS[kind](items)
        case "leaf", []:
            return join_spec(None, None, [])
        case "tree", [node, context, *children]:
            return join_spec(node, context, children)
        case "record", [key]:
            if not isinstance(record := from_key(key), Record):
                raise ValueError(f"it needs the class {key[0]}, so import the module that defines it first")
            return record
        case "dict", _:
            return dict(items)
        case "namedtuple", [type() as cls, *fields] if issubclass(cls, tuple):
            return cls(**dict(fields))
        case "bytes", [digits]:
            return bytes.fromhex(digits)
        case "dtype", [name] if isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        case "device", [name]:
            return torch.device(name)
        case "named", [module, name, *_]:
            if (found := _find(module, name)) is None:
                raise ValueError(f"it needs {module}.{name}, so import the module that defines it first")
            return found
        case "unnamed", [name, _]:
            raise ValueError(
                f"it holds {name}, which existed only in the process that traced it. Define that at the top "
                "level of a module, and export again"
            )
    raise ValueError(f"it holds a {kind!r} that this version of mxarray does not know, so export it again")
