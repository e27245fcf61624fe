"""Adaptive quantizers as a user writes them, and what the tests share."""

import torch

import mxarray as mx

E4M3, INT4 = mx.per_tensor(mx.e4m3), mx.per_tensor(mx.int4)
NONE = mx.Dot(None, None)
OPERANDS = [f"{product}_{side}" for product in ("forward", "dgrad", "wgrad") for side in ("lhs", "rhs")]


def everywhere(quantizer):
    return mx.Recipe(*[mx.Dot(quantizer, quantizer)] * 3)


def only(operand, quantizer):
    product, side = operand.split("_")
    return everywhere(None).replace(**{product: NONE.replace(**{side: quantizer})})


def problem(grouped=True, seed=0):
    """x, w, groups and dy. One expert has no tokens, and two rows have no expert."""
    generator = torch.Generator().manual_seed(seed)
    x, w, dy = (torch.randn(shape, generator=generator) for shape in ((42, 64), (3, 64, 32), (42, 32)))
    return (x, w, mx.Groups.from_counts([33, 0, 7]), dy) if grouped else (x, w[0], None, dy)


def step(recipe, variables, x, w, groups, dy, **options):
    """y, dx, dw and the cotangent of the variables."""
    y, pullback = mx.vjp(
        lambda x, w, v: mx.project(x, w, groups, recipe, mx.random.key(0), variables=v, **options),
        x,
        w,
        variables,
    )
    return y, *pullback(dy)


class Gain(mx.Adaptive):
    """Rounds nothing, so its derivatives have closed forms."""

    def init(self, x, site):
        return {"gain": torch.full(site.batch, 2.0)}, {}

    def apply(self, x, params, state, site):
        return x * site.spread(params["gain"]), {}


class Cubic(mx.Adaptive):
    def apply(self, x, params, state, site):
        return x**3, {}


class Counter(mx.Adaptive):
    """Counts its steps, and has no rule for combining."""

    def init(self, x, site):
        return {}, {"steps": torch.zeros(site.batch), "amax": site.amax(x)}

    def apply(self, x, params, state, site):
        return site.quantize(x, mx.mxfp8), {"steps": state["steps"] + 1, "amax": site.amax(x)}
