"""The base of small frozen descriptions: elements, formats, quantizers, recipes."""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NoReturn, TypeVar

from mxarray.core.torch_internals import register_node

R = TypeVar("R", bound="Record")

METHODS: dict[str, Callable[..., Any]] = {}
"""Methods of values that need a gradient rule, a backend or a file format. Higher layers fill this in."""

CLASSES: dict[str, type["Record"]] = {}
"""By tag, oldest first."""
_DEFINITIONS = itertools.count()


class Record:
    """A frozen, hashable value and a pytree without leaves. Its fields are its annotated attributes.

    A subclass that checks its fields writes an `__init__` that ends in `_fill`. `_key` spells the record in
    plain values: it defines equality, and it is the form in which a record crosses a compiled graph's
    boundary.
    """

    __match_args__: ClassVar[tuple[str, ...]] = ()
    _tag: ClassVar[str]
    _key: tuple[Hashable, ...]

    def __init_subclass__(cls) -> None:
        own = inspect.get_annotations(cls).items()
        fields = [
            name for name, kind in own if name[0] != "_" and "ClassVar" not in str(kind) and name != "parts"
        ]
        cls.__match_args__ = tuple(dict.fromkeys([*cls.__match_args__, *fields]))  # type: ignore[misc]
        cls._tag = f"mx.{cls.__name__}" if is_built_in(cls) else f"{cls.__module__}.{cls.__name__}"
        if (
            cls._tag in CLASSES
        ):  # a notebook cell ran again, and nothing cached for the old class may serve this one
            cls._tag += f"#{next(_DEFINITIONS)}"
        CLASSES[cls._tag] = cls
        register_node(cls, _flatten, _unflatten)

    def __init__(self, *values: Hashable, **named: Hashable) -> None:
        fields, cls = self.__match_args__, type(self)
        given = {name: getattr(cls, name) for name in fields if hasattr(cls, name)}
        given |= dict(zip(fields, values, strict=False)) | named
        if (
            len(values) > len(fields)
            or set(given) != set(fields)
            or not all(isinstance(v, Hashable) for v in given.values())
        ):
            raise TypeError(
                f"{cls.__name__}: needs hashable values for the fields {list(fields)}, got {values} "
                f"and {named}. A field is an annotated attribute, such as `base: float = 2.0`."
            )
        self._fill(*[given[name] for name in fields])

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} is frozen, so {name} cannot be set. Use .replace({name}=...). In "
            "a class of "
            "your own, declare each field as an annotated attribute, and leave out __init__."
        )

    __delattr__ = __setattr__

    def _fill(self, *values: Any) -> None:
        for name, value in zip(self.__match_args__, values, strict=True):
            object.__setattr__(self, name, value)
        key = (self._tag, *[value._key if isinstance(value, Record) else value for value in values])
        object.__setattr__(self, "_key", key)

    @functools.cached_property
    def _is_plain(self) -> bool:
        """Whether it holds no function, however deeply."""
        fields = [getattr(self, name) for name in self.__match_args__]
        return all(field._is_plain if isinstance(field, Record) else not callable(field) for field in fields)

    @functools.cached_property
    def _signature(self) -> Hashable | None:
        """Stands for it in a plan's signature, unless it holds a function. A frozenset keeps its hash."""
        return frozenset([self._key]) if self._is_plain else None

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
        return (from_key, (self._key,)) if is_built_in(type(self)) else METHODS["reduce"](self)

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
    if not (isinstance(key, tuple) and key and isinstance(key[0], str) and key[0] in CLASSES):
        return key
    value = object.__new__(CLASSES[key[0]])
    value._fill(*[from_key(field) for field in key[1:]])
    return value


def _flatten(value: Record) -> tuple[list[Any], Any]:
    return [], value._key


def _unflatten(_: Any, key: Any) -> Any:
    return from_key(key)


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("mxarray.")
