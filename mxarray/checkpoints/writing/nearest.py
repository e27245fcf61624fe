"""The recipe to suggest in place of one that a family cannot store."""

import math
from collections.abc import Iterator, Sequence

from mxarray import recipes
from mxarray.checkpoints.writing.writer import Inexpressible, Kind, Writer
from mxarray.formats import Format, Quantizer, e4m3, int4, per_axis, per_block
from mxarray.training.fused import Fused
from mxarray.training.recipe import Recipe
from mxarray.training.static import Static

# Among equally near ones, the first wins.
_PRESETS = """nvfp4_w4a16_fused nvfp4_w4a4_static mxfp4_w4a16 mxfp4_w4a4 mxfp4 w4a8 mxfp8 fp8_channel
    fp8_blockwise fp8 fp8_static int8 int8_static int4_w4a8 w4a16"""


def _kind(recipe: Recipe) -> Kind:
    """That of a recipe whose forward product has only built-in quantizers."""
    inputs, weights = (
        part.quantizer if isinstance(part, (Static, Fused)) else part
        for part in (recipe.forward.lhs, recipe.forward.rhs)
    )
    assert isinstance(weights, Quantizer) and (inputs is None or isinstance(inputs, Quantizer))
    return Kind(weights.format, weights.symmetric, inputs, isinstance(recipe.forward.lhs, Static))


def _candidates() -> Iterator[tuple[str, Kind]]:
    for name in _PRESETS.split():
        yield f"mx.recipes.{name}", _kind(getattr(recipes, name))
    yield "mx.Recipe.forward_only(None, mx.per_axis(mx.int4))", Kind(per_axis(int4), True, None, False)
    for size in (64, 32, 16):  # for layers that are no multiple of 128 wide
        weights = per_block(int4, size)
        yield f"mx.Recipe.forward_only(None, mx.per_block(mx.int4, {size}))", Kind(weights, True, None, False)
        yield (
            f"mx.Recipe.forward_only(mx.per_block(mx.e4m3, {size}), mx.per_block(mx.e4m3, ({size}, {size})))",
            Kind(per_block(e4m3, (size, size)), True, Quantizer(per_block(e4m3, size)), False),
        )


def _apart(a: Format | None, b: Format | None) -> float:
    if a is None or b is None:
        return 0 if a is b else 8
    sizes = [math.log2(format.along or 4096) + 2 * format.covers_matrix for format in (a, b)]
    unlike = 2 * (a.element != b.element) + 2 * (a.scale != b.scale)
    return 2 * abs(a.element.bits - b.element.bits) + unlike + abs(sizes[0] - sizes[1]) / 2


def nearest(writer: Writer, kind: Kind, shapes: Sequence[Sequence[int]]) -> str | None:
    """The code of the most similar recipe that `writer` can store for layers of all these shapes."""

    def fits(other: Kind) -> bool:
        try:
            for shape in shapes:
                writer.check(other, shape)
        except Inexpressible:
            return False
        return not any(shape[-2] % (other.weights.across or 1) for shape in shapes)

    def distance(other: Kind) -> float:
        inputs = _apart(kind.input_format, other.input_format)
        rule = other.inputs and writer.mx_rules.get(other.inputs.format)
        is_off = other.inputs is not None and rule not in (None, other.inputs.scale_rule)
        return (
            2 * _apart(kind.weights, other.weights)
            + inputs
            + (kind.is_static != other.is_static)
            + is_off / 4
        )

    fitting = {code: distance(other) for code, other in _candidates() if fits(other)}
    return min(fitting, key=fitting.__getitem__, default=None)
