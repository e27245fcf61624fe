"""A training step with learned or delayed scales, against the same formats with measured ones."""

from collections.abc import Callable
from typing import Any

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.cli.layer import Layer, layer_around, synthetic_weights
from mxarray.core.torch_internals import tree_leaves, tree_map

E4M3, E5M2 = mx.per_tensor(mx.e4m3), mx.per_tensor(mx.e5m2)


def _all_six(x: Any, dy: Any) -> mx.Recipe:
    return mx.Recipe(mx.Dot(x, x), mx.Dot(dy, x), mx.Dot(x, dy))


def _recipes() -> dict[str, tuple[mx.Recipe, mx.Recipe]]:
    """Each adaptive recipe, and its baseline."""
    pairs: dict[str, tuple[mx.Recipe, mx.Recipe]] = {}
    formats: dict[str, tuple[Any, Any]] = {
        "FP8": (E4M3, E5M2),
        "HiFloat8": (mx.recipes.hif8.forward.lhs, mx.recipes.hif8.dgrad.lhs),
    }
    for name, (x, dy) in formats.items():
        pairs[f"Delayed {name}, all six"] = _all_six(mx.Delayed(x), mx.Delayed(dy)), _all_six(x, dy)
    for name, x, w in (("INT4", mx.per_tensor(mx.int4), mx.per_axis(mx.int4)), ("MXFP4", mx.mxfp4, mx.mxfp4)):
        plain, learned = mx.Dot(x, w), mx.Dot(mx.Learned(x), mx.Learned(w))
        rest = mx.Dot(x, w), mx.Dot(x, x)
        pairs[f"Learned {name}, forward"] = mx.Recipe(learned, *rest), mx.Recipe(plain, *rest)
        pairs[f"Learned {name}, forward_only"] = (
            mx.Recipe.forward_only(learned.lhs, learned.rhs),
            mx.Recipe.forward_only(x, w),
        )
        pairs[f"Learned {name}, all six"] = (
            mx.Recipe(learned, learned, mx.Dot(learned.lhs, learned.lhs)),
            mx.Recipe(plain, *rest),
        )
    return pairs


def _step(layer: Layer, recipe: mx.Recipe) -> Callable[[], None]:
    variables = mx.init(recipe, layer.x, layer.w, layer.groups)

    def run() -> None:
        nonlocal variables
        x, w, tracked = tree_map(lambda leaf: leaf.detach().requires_grad_(), (layer.x, layer.w, variables))
        y = mx.project(x, w, layer.groups, recipe, variables=tracked)
        grads = iter(torch.autograd.grad(y, tree_leaves((tracked, x, w)), layer.dy))
        variables = mx.advance(variables, tree_map(lambda _: next(grads), tracked))

    return run


def rows(options: harness.Options, pairs: dict[str, tuple[mx.Recipe, mx.Recipe]]) -> list[list[str]]:
    layer = layer_around(synthetic_weights(8, options.size(2048), options.size(1408)), options.size(4096))
    result = []
    for name, (adaptive, plain) in pairs.items():
        ours, baseline = options.time(adaptive=_step(layer, adaptive), plain=_step(layer, plain)).values()
        result.append(
            [name, *map(harness.milliseconds, (ours, baseline)), harness.at_most(ours / baseline, 1.15)]
        )
    return result


def measure(options: harness.Options) -> harness.Report:
    header = ["operands", "adaptive", "measured scales", "ratio"]
    return harness.Report("Forward, backward and advance, 8 experts", header, rows(options, _recipes()))


if __name__ == "__main__":
    harness.main(measure)
