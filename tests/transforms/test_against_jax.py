"""Small programs, written once, and differentiated by both JAX and mxarray."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import mxarray as mx


def with_vjp(lib, function, residuals, backward, **options):
    rule = lib.custom_vjp(function, **options)
    rule.defvjp(lambda *args: (rule(*args), residuals(*args)), backward)
    return rule


def computed_residual(lib, xp):
    return with_vjp(lib, xp.sin, lambda x: xp.cos(2 * x), lambda r, g: (7 * r * g,))


def saved_argument(lib, xp):
    return with_vjp(lib, xp.tanh, lambda x: x, lambda x, g: (g / (1 + x * x),))


def saved_output(lib, xp):
    rule = lib.custom_vjp(xp.exp)
    rule.defvjp(lambda x: (rule(x),) * 2, lambda y, g: (3 * y * g,))
    return rule


def straight_through(lib, xp):
    return with_vjp(lib, lambda x: xp.round(4 * x) / 4, lambda x: None, lambda _, g: (g,))


def clipped_gradient(lib, xp):
    return with_vjp(lib, lambda x: x, lambda x: None, lambda _, g: (xp.clip(g, -0.5, 0.5),))


def nested_rules(lib, xp):
    inner = computed_residual(lib, xp)
    return with_vjp(lib, xp.cos, inner, lambda r, g: (inner(r) * g,))


def trees_and_nondiff(lib, xp):
    rule = with_vjp(
        lib,
        lambda gain, tree: {"y": gain * tree["a"] * tree["b"]},
        lambda gain, tree: (tree["a"] ** 2, tree["b"]),
        lambda gain, r, g: ({"a": r[1] * g["y"], "b": gain * r[0] * g["y"]},),
        nondiff_argnums=(0,),
    )
    return lambda x: rule(3.0, {"a": x, "b": xp.sin(x)})["y"]


def plain_forward_rule(lib, xp):
    """Its output has the true derivative, so JAX can take it in forward mode over reverse mode."""
    rule = lib.custom_vjp(xp.sin)
    rule.defvjp(lambda x: (xp.sin(x), xp.cos(x)), lambda r, g: (r * g,))
    return rule


def tangent_rule(lib, xp):
    rule = lib.custom_jvp(xp.sin)
    rule.defjvp(lambda p, t: (rule(*p), 7 * xp.cos(2 * p[0]) * t[0]))
    return rule


def recursive_tangent_rule(lib, xp):
    rule = lib.custom_jvp(xp.exp)
    rule.defjvp(lambda p, t: (rule(*p), 3 * rule(*p) * t[0]))
    return rule


def smooth_rounding(lib, xp):
    rule = lib.custom_jvp(xp.round)
    rule.defjvp(lambda p, t: (rule(*p), (1 - xp.cos(6 * p[0])) * t[0]))
    return rule


def two_tangents(lib, xp):
    rule = lib.custom_jvp(lambda a, power, b: (a * b**power, a.sum()), nondiff_argnums=(1,))
    rule.defjvp(lambda n, p, t: (rule(p[0], n, p[1]), (p[1] * t[0] + n * p[0] * t[1], (p[0] * t[1]).sum())))
    return lambda x: sum(rule(x, 2, xp.cos(x)))


def mapped_tangent_rule(lib, xp):
    return lib.vmap(tangent_rule(lib, xp))


def stopped_in_the_rule(lib, xp):
    stop = jax.lax.stop_gradient if lib is jax else mx.stop_gradient
    rule = lib.custom_jvp(xp.tanh)
    rule.defjvp(lambda p, t: (rule(*p), stop(p[0]) * p[0] * t[0]))
    return rule


VJP = [computed_residual, saved_argument, saved_output, straight_through, clipped_gradient, nested_rules]
JVP = [tangent_rule, recursive_tangent_rule, smooth_rounding, two_tangents, mapped_tangent_rule]
CASES = [
    *[(program, modes) for program in (*VJP, trees_and_nondiff) for modes in ("rr", "rrr")],
    *[(plain_forward_rule, modes) for modes in ("rr", "rf", "rff")],
    *[(program, modes) for program in (*JVP, stopped_in_the_rule) for modes in ("rr", "rf", "fr", "ff")],
    *[(recursive_tangent_rule, modes) for modes in ("r", "f", "rrr", "fff", "frf", "rfr")],
]
X, V = np.array([0.3, -1.1, 0.7], np.float32), np.array([1.0, 0.5, -2.0], np.float32)


def derivative(lib, xp, program, modes):
    """Along V, once for each letter: r is reverse mode and f is forward mode."""
    rule, x, v = program(lib, xp), xp.asarray(X), xp.asarray(V)

    def along(function, mode):
        if mode == "r":
            return lambda x: (lib.grad(function)(x) * v).sum()
        return lambda x: lib.jvp(function, (x,), (v,))[1]

    return float(functools.reduce(along, modes, lambda x: xp.sin(rule(x) * x).sum())(x))


@pytest.mark.parametrize(("program", "modes"), CASES)
def test_derivatives_equal_jax_s(program, modes):
    expected = derivative(jax, jnp, program, modes)
    assert expected != 0
    assert derivative(mx, torch, program, modes) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("program", [*VJP, *JVP[:4]])
def test_create_graph_equals_jax(program):
    x, v = torch.tensor(X, requires_grad=True), torch.tensor(V)
    found = (program(mx, torch)(x) * x).sin().sum()
    for _ in range(3):
        found = torch.autograd.grad(found, x, create_graph=True)[0] @ v
    assert found.item() == pytest.approx(derivative(jax, jnp, program, "rrr"), rel=1e-4)
