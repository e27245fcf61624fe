"""What to quantize in the three products of a training step."""

from collections.abc import Callable

import attrs

from mxarray.core.errors import describe
from mxarray.core.record import Record, record
from mxarray.core.tensor import Operand
from mxarray.transforms.quantization import QuantizerLike, as_quantizer


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Dot(Record):
    """The quantizers of one product's two operands.

    Each is a `Format`, a `Quantizer`, a function `(x, axis=, groups=, key=)`, or None for unquantized.
    """

    lhs: Callable[..., Operand] | None
    rhs: Callable[..., Operand] | None

    def __init__(self, lhs: QuantizerLike, rhs: QuantizerLike) -> None:
        self._fill(as_quantizer("Dot", lhs), as_quantizer("Dot", rhs))


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Recipe(Record):
    """The three products of `mx.project`, for input `x`, weight `w` and output gradient `dy`."""

    forward: Dot
    """`x @ w`"""
    dgrad: Dot
    """`dy @ w.mT`"""
    wgrad: Dot
    """`x.mT @ dy`"""

    def __init__(self, forward: Dot, dgrad: Dot, wgrad: Dot) -> None:
        for name, dot in (("forward", forward), ("dgrad", dgrad), ("wgrad", wgrad)):
            if not isinstance(dot, Dot):
                raise TypeError(
                    f"Recipe: {name} must be an mx.Dot(lhs, rhs), got {describe(dot)}. "
                    "mx.Dot(None, None) leaves a product unquantized."
                )
        self._fill(forward, dgrad, wgrad)
