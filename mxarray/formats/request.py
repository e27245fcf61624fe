"""One quantization, spelled out: from the caller, through the gradient rule, to the backend."""

import ctypes
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch

from mxarray.core.record import Record
from mxarray.core.torch_internals import register_node

if TYPE_CHECKING:
    from mxarray.core.groups import Groups
    from mxarray.core.tensor import Operand
    from mxarray.formats.format import Format
    from mxarray.formats.hadamard import Hadamard
    from mxarray.formats.quantizer import QuantizerFunction

GIVEN = "given"
"""The scale rule of a request whose scales come with it."""


def float32(value: float) -> float:
    return ctypes.c_float(value).value


class Encoding(NamedTuple):
    """What a kernel is specialized for: all of a request but its tensors. See `Quantizer` for the fields."""

    format: "Format"
    axis: int
    scale_rule: str
    rounding: str
    target_max: float | None = None
    symmetric: bool = True
    scale_max: float | None = None
    prescale: float = 1.0
    rotation: int = 0
    """The size of a Hadamard transform along `axis` that comes first, or 0."""
    is_outer_given: bool = False
    rule_terms: tuple[float, ...] = ()
    """The fields of a `Deviation`. Only a backend that asks for it gets this or the next. See `fusion.py`."""
    corrected: int = 0
    """The size of an `Eden`, or 0."""

    @property
    def target(self) -> float:
        """What a block's largest magnitude is scaled to."""
        return self.format.grid.max if self.target_max is None else float32(self.target_max)

    @property
    def compares_errors(self) -> bool:
        return self.scale_rule.startswith("four_over_six")

    @property
    def has_outer(self) -> bool:
        """Whether the block scales are chosen under a global scale."""
        return self.format.outer is not None or self.is_outer_given

    @property
    def measures_nothing(self) -> bool:
        """Whether the scales depend on the values only where those are not finite."""
        return self.scale_rule == GIVEN and self.has_outer == self.is_outer_given

    @property
    def has_global_scale(self) -> bool:
        return self.has_outer or self.prescale != 1


@attrs.frozen(eq=False, slots=False)
class Request:
    """A quantizer and all that it is called with.

    A pytree. The tensors are checked, and on the input's device.
    """

    quantizer: "QuantizerFunction | None"
    axis: int = -1
    key: torch.Tensor | None = None
    rotation: "Hadamard | None" = None
    rotation_key: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    """float32, in the shape of the plain scales. With `global_scale` it is relative to that."""
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    smooth: torch.Tensor | None = None
    """`[1, C]` or `[G, C]`, to multiply the rows by."""
    transposed: bool = False
    """Whether the input is a transposed view, whose codes are to be stored in the order of its memory."""
    observer: "Callable[[torch.Tensor, Request, Operand, Groups | None], None] | None" = None
    """`quantize_many` calls it with its input, this request, the result and the groups."""

    def replace(self, **changes: Any) -> "Request":
        if not changes.keys() <= _FIELDS:
            return attrs.evolve(self, **changes)  # which raises
        copy = object.__new__(Request)
        copy.__dict__.update(zip(_FIELDS, _values(self), strict=False), **changes)
        return copy

    def with_keys(self, keys: dict[str, torch.Tensor]) -> "Request":
        """Other values for its keys, which leaves all that has been worked out from it."""
        copy = object.__new__(Request)
        copy.__dict__.update(self.__dict__, **keys)
        return copy

    @property
    def mT(self) -> "Request":
        """The same request for the transposed input."""
        return self.replace(axis=-3 - self.axis, transposed=not self.transposed)

    @functools.cached_property
    def encoding(self) -> Encoding:
        """Only a request that reaches a backend has one, since its quantizer is `Describable`."""
        q: Any = self.quantizer
        own: Encoding = q._encoding(self.axis)
        return own._replace(
            scale_rule=own.scale_rule if self.scale is None else GIVEN,
            rotation=0 if self.rotation is None else self.rotation.size,
            is_outer_given=self.global_scale is not None,
        )

    @property
    def has_given(self) -> bool:
        return not (self.scale is self.zero_point is self.global_scale is self.smooth is None)

    @property
    def signature(self) -> Hashable:
        """All but the values of its tensors. A function counts only as being one."""
        q = self.quantizer  # a cache must not keep a function alive, with all that it captures
        quantizer: object = q._signature if isinstance(q, Record) and q._is_plain else type(q)
        given = self.scale is None, self.zero_point is None, self.global_scale is None, self.smooth is None
        rotation = None if self.rotation is None else self.rotation._signature
        return quantizer, self.axis, rotation, self.transposed, given

    def signs(self, device: torch.device) -> torch.Tensor | None:
        return None if self.rotation is None else self.rotation.sign_vector(self.rotation_key, device)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for name in _CHILDREN if isinstance(value := getattr(self, name), torch.Tensor)]


_FIELDS = attrs.fields_dict(Request).keys()
_values = operator.attrgetter(*_FIELDS)
_CHILDREN = [field.name for field in attrs.fields(Request) if field.name not in ("axis", "transposed")]


def _flatten(request: Request) -> tuple[list[object], Hashable]:
    present = tuple(name for name in _CHILDREN if getattr(request, name) is not None)
    return [getattr(request, name) for name in present], (present, request.axis, request.transposed)


def _unflatten(children: Iterable[Any], context: Any) -> Request:
    present, axis, transposed = context
    return Request(
        **{"quantizer": None, **dict(zip(present, children, strict=True))}, axis=axis, transposed=transposed
    )


register_node(Request, _flatten, _unflatten)
