"""What to quantize in attention."""

from mxarray.core.errors import as_int, as_number, check_choice, check_flag, describe
from mxarray.core.record import Record
from mxarray.training.adaptive import Adaptive
from mxarray.training.recipe import Dot

_NAME = "AttentionRecipe"
_PLAIN = Dot(None, None)

PRODUCTS = ("scores", "output", "dp", "dv", "dq", "dk")


class AttentionRecipe(Record):
    """The six products of `mx.attention`, by default unquantized, and how the softmax between them runs.

    Each operand is blocked along the axis that its product sums, except that `value_axis="head"` blocks the
    forward's `v` along the head dimension. `p` is the softmax's numerator, `do` is the output's gradient, and
    `ds` is that of the scores.

    - `tile` keys are handled at a time, and `k`, `v`, `p` and `ds` are quantized tile by tile.
    - `p` is relative to a running maximum, which moves only when `p` would exceed `2 ** slack`.
    - `p` is multiplied by `p_scale` for its quantizer, and by `backward_p_scale` in the backward pass.
    - `smooth_keys` takes the mean key out of `k`. `smooth_queries` takes the mean of so many tokens out of
    `q`, and adds their scores back unquantized.
    - With `requantize`, the backward products start from the forward's quantized `q`, `k`, `v` and `p`. If
    they are unquantized themselves, that gives the straight-through gradient.
    """

    scores: Dot
    """`q @ k.mT`"""
    output: Dot
    """`p @ v`"""
    dp: Dot
    """`do @ v.mT`"""
    dv: Dot
    """`p.mT @ do`"""
    dq: Dot
    """`ds @ k`"""
    dk: Dot
    """`ds.mT @ q`"""
    value_axis: str
    tile: int
    slack: float
    p_scale: float
    backward_p_scale: float
    smooth_keys: bool
    smooth_queries: int | None
    requantize: bool

    def __init__(
        self,
        scores: Dot = _PLAIN,
        output: Dot = _PLAIN,
        dp: Dot = _PLAIN,
        dv: Dot = _PLAIN,
        dq: Dot = _PLAIN,
        dk: Dot = _PLAIN,
        *,
        value_axis: str = "keys",
        tile: int = 128,
        slack: float = 0.0,
        p_scale: float = 1.0,
        backward_p_scale: float = 1.0,
        smooth_keys: bool = False,
        smooth_queries: int | None = None,
        requantize: bool = False,
    ) -> None:
        dots = scores, output, dp, dv, dq, dk
        for name, dot in zip(PRODUCTS, dots, strict=True):
            _check_dot(name, dot)
        check_choice(_NAME, "value_axis", value_axis, ("keys", "head"))
        check_flag(_NAME, "smooth_keys", smooth_keys)
        check_flag(_NAME, "requantize", requantize)
        if (requantize and (scores.rotation or output.rotation)) or (
            value_axis == "head" and output.rotation
        ):
            raise ValueError(
                f"{_NAME}: a rotation in a forward product needs requantize=False, and in the output also "
                "value_axis='keys'. Leave out one of them."
            )
        self._fill(
            *dots,
            value_axis,
            _count("tile", tile),
            as_number(_NAME, "slack", slack, 0, 32),
            as_number(_NAME, "p_scale", p_scale, 2.0**-32, 2.0**32),
            as_number(_NAME, "backward_p_scale", backward_p_scale, 2.0**-32, 2.0**32),
            smooth_keys,
            None if smooth_queries is None else _count("smooth_queries", smooth_queries),
            requantize,
        )

    @property
    def dots(self) -> list[Dot]:
        return [getattr(self, name) for name in PRODUCTS]


def _check_dot(name: str, dot: object) -> None:
    if not isinstance(dot, Dot):
        raise TypeError(f"{_NAME}: {name} must be an mx.Dot(lhs, rhs), got {describe(dot)}.")
    if isinstance(dot.lhs, Adaptive) or isinstance(dot.rhs, Adaptive):
        raise TypeError(
            f"{_NAME}: attention has no variables, but {name} has an adaptive quantizer. Use a format, a "
            "Quantizer or a function."
        )


def _count(name: str, value: object) -> int:
    if (count := as_int(_NAME, name, value)) < 1:
        raise ValueError(f"{_NAME}: {name} must be a number of tokens, at least 1, got {count}.")
    return count


def check_recipe(operation: str, name: str, recipe: object) -> None:
    if not isinstance(recipe, AttentionRecipe):
        raise TypeError(
            f"{operation}: {name} must be one such as mx.attention_recipes.mxfp8, got {describe(recipe)}. "
            "mx.AttentionRecipe() quantizes nothing."
        )
