"""What to quantize in the three products of a training step."""

from collections.abc import Callable
from typing import Any

from mxarray.core.errors import check_flag, describe
from mxarray.core.record import Record
from mxarray.core.tensor import Operand
from mxarray.formats import Hadamard, QuantizerLike
from mxarray.formats.hadamard import check_rotation
from mxarray.formats.quantizer import as_quantizer


class Dot(Record):
    """The quantizers of one product's two operands.

    Each is a `Format`, a `Quantizer`, an `Adaptive`, a function `(x, axis=, groups=, key=)`, or None for
    unquantized. A `rotation` rotates both along the summed axis first, with the same signs, and so cancels in
    the product.
    """

    lhs: Callable[..., Operand] | None
    rhs: Callable[..., Operand] | None
    rotation: Hadamard | None
    # Whether any part may draw random numbers. A user's quantizer may, unless it says otherwise.
    _may_draw: bool

    def __init__(self, lhs: QuantizerLike, rhs: QuantizerLike, rotation: Hadamard | None = None) -> None:
        check_rotation("Dot", rotation)
        self._fill(as_quantizer("Dot", lhs), as_quantizer("Dot", rhs), rotation)

    @property
    def needs_key(self) -> bool:
        """Whether a built-in part draws random numbers."""
        return any(
            isinstance(part, Record) and getattr(part, "needs_key", False)
            for part in (self.lhs, self.rhs, self.rotation)
        )

    def _fill(self, *parts: Any) -> None:
        super()._fill(*parts)
        draws = [
            not isinstance(part, Record) or getattr(part, "needs_key", True)
            for part in parts
            if part is not None
        ]
        object.__setattr__(self, "_may_draw", any(draws))


class Recipe(Record):
    """The three products of `mx.project`, for input `x`, weight `w` and output gradient `dy`.

    With `requantize`, the backward products start from the forward's quantized `x` and `w`, not from the
    originals. With `clip_mask`, values that the forward clipped get no gradient. With either, the backward
    pass sees `x` and `w` after the forward's rotation, and rotates their gradients back.
    """

    forward: Dot
    """`x @ w`"""
    dgrad: Dot
    """`dy @ w.mT`"""
    wgrad: Dot
    """`x.mT @ dy`"""
    requantize: bool
    clip_mask: bool

    def __init__(
        self, forward: Dot, dgrad: Dot, wgrad: Dot, requantize: bool = False, clip_mask: bool = False
    ) -> None:
        for name, dot in (("forward", forward), ("dgrad", dgrad), ("wgrad", wgrad)):
            if not isinstance(dot, Dot):
                raise TypeError(
                    f"Recipe: {name} must be an mx.Dot(lhs, rhs), got {describe(dot)}. "
                    "mx.Dot(None, None) leaves a product unquantized."
                )
        for name, flag in (("requantize", requantize), ("clip_mask", clip_mask)):
            check_flag("Recipe", name, flag)
        self._fill(forward, dgrad, wgrad, requantize, clip_mask)

    @staticmethod
    def forward_only(activations: QuantizerLike, weights: QuantizerLike) -> "Recipe":
        """For QAT: the forward product is quantized, and the backward pass is exact through its operands."""
        return Recipe(Dot(activations, weights), Dot(None, None), Dot(None, None), requantize=True)

    @property
    def follows_forward(self) -> bool:
        return self.requantize or self.clip_mask
