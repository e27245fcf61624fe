"""The base of small frozen descriptions: elements, formats, quantizers, recipes."""

from typing import Any, ClassVar, TypeVar

from mxarray.core.torch_internals import register_node

R = TypeVar("R", bound="Record")

_CLASSES: dict[str, type["Record"]] = {}


class Record:
    """A hashable value and a pytree without leaves.

    Dynamo cannot trace the `__init__` that attrs generates, so a subclass writes its own and
    ends it with `_fill`. `_key` spells the record in plain values: it defines equality, and it
    is the form in which a record crosses a compiled graph's boundary.
    """

    __slots__ = ("_key",)
    __match_args__: ClassVar[tuple[str, ...]]
    _tag: ClassVar[str]
    _key: tuple[Any, ...]

    def _fill(self, *values: Any) -> None:
        for name, value in zip(self.__match_args__, values, strict=True):
            object.__setattr__(self, name, value)
        key = (self._tag, *[value._key if isinstance(value, Record) else value for value in values])
        object.__setattr__(self, "_key", key)

    def replace(self: R, **changes: Any) -> R:
        """A validated copy with some fields changed."""
        fields = {name: getattr(self, name) for name in self.__match_args__}
        for name in changes:
            if name not in fields:
                raise TypeError(
                    f"{type(self).__name__}.replace: no field {name!r}. The fields are {', '.join(fields)}."
                )
        return type(self)(**{**fields, **changes})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self._key == other._key

    def __hash__(self) -> int:
        # Dynamo in torch 2.9 hashes a blank stand-in for a record that compiled code builds and calls.
        return hash(getattr(self, "_key", None))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_key, (self._key,)

    def __repr__(self) -> str:
        if self in _NAMES:
            return _NAMES[self]
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
        return f"{type(self).__name__}({fields})"


_NAMES: dict[Record, str] = {}


def named(name: str, value: R) -> R:
    """Make `value`, and any equal record, print as `name`."""
    _NAMES[value] = name
    return value


def from_key(key: Any) -> Any:
    """Rebuild a record from its `_key`, without validation. Other values pass through."""
    if not (isinstance(key, tuple) and key and isinstance(key[0], str) and key[0] in _CLASSES):
        return key
    value = object.__new__(_CLASSES[key[0]])
    value._fill(*[from_key(field) for field in key[1:]])
    return value


def _flatten(value: Record) -> tuple[list[Any], Any]:
    return [], value._key


def _unflatten(_: Any, key: Any) -> Any:
    return from_key(key)


def record(cls: type[R]) -> type[R]:
    """Register a `Record` subclass. Goes above its attrs decorator."""
    cls._tag = f"mx.{cls.__name__}"
    _CLASSES[cls._tag] = cls
    register_node(cls, _flatten, _unflatten)
    return cls
