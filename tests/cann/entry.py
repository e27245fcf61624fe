"""An aclnn entry point, and the order of its arguments.

An argument is `name` for a tensor, or `name:kind` with a kind from C_TYPES.
"""

import typing

# kind: (C type, member of the `slot` union)
C_TYPES = {
    "tensor": ("void *", "pointer"),
    "list": ("void *", "pointer"),
    "ints": ("void *", "pointer"),
    "str": ("void *", "pointer"),
    "int": ("int64_t", "integer"),
    "dtype": ("int", "integer"),
    "bool": ("_Bool", "integer"),
    "double": ("double", "real"),
    "float": ("float", "real"),
}


class EntryPoint(typing.NamedTuple):
    kernel: typing.Callable
    signature: str
    since: tuple = (9, 0)  # the first CANN release that exports it

    @property
    def parameters(self):
        """(name, kind) for each argument."""
        return [tuple(f"{word}:tensor".split(":")[:2]) for word in self.signature.split()]
