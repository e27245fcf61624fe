"""Checks of products, against float64, and of whole training steps."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

import mxarray as mx
from mxarray.cli import modes
from mxarray.cli.verification.check import Check, Choice, check, expect_close, varied
from mxarray.core.errors import FLOAT_DTYPES
from mxarray.core.tensor import Operand

_ALIGNED, _RAGGED = (192, 256, 128), (77, 90, 34)


def _decoded(operand: Operand) -> torch.Tensor:
    with mx.backend("reference"):
        return (
            mx.dequantize(operand, torch.float32) if isinstance(operand, mx.QuantizedTensor) else operand
        ).double()


def _exact(a: torch.Tensor, b: torch.Tensor, groups: mx.Groups | None) -> torch.Tensor:
    if groups is None:
        return a @ b
    spans = [slice(*pair) for pair in zip(groups.starts.tolist(), groups.ends.tolist(), strict=True)]
    if b.ndim == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    parts = [a[span] @ weight for span, weight in zip(spans, b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - spans[-1].stop, b.shape[-1])])


def _compare(
    product: modes.Product,
    dtype: torch.dtype,
    layout: Any,
    with_bias: bool,
    device: torch.device,
    choice: Choice,
) -> None:
    a, b, groups = product
    bias = torch.randn(b.shape[-1]).to(dtype) if with_bias else None
    left, right = a.to(device), b.to(device)
    if layout is not None and isinstance(right, mx.QuantizedTensor):
        right = mx.to_layout(right, layout)
    with choice:
        if groups is None:
            found = mx.matmul(left, right, None if bias is None else bias.to(device), dtype)
        else:
            found = mx.grouped_matmul(left, right, groups, dtype)
    x, y, offset = _decoded(a), _decoded(b), torch.zeros(()) if bias is None else bias.double()
    wanted, size = _exact(x, y, groups) + offset, _exact(x.abs(), y.abs(), groups) + abs(offset)
    info = torch.finfo(dtype)
    bound = size * x.shape[-1] ** 0.5 * 2.0**-22 + (wanted.abs() + info.tiny * (size > 0)) * info.eps / 2
    expect_close(f"the {dtype} result of {tuple(a.shape)} x {tuple(b.shape)}", found, wanted, bound)


def _product(mode: modes.Mode, form: str, device: torch.device, choice: Choice) -> None:
    dtypes = itertools.cycle(FLOAT_DTYPES)
    for sizes, flipped in itertools.product((_ALIGNED, _RAGGED), (False, True)):
        product = modes.operands(mode, form, varied, sizes, flipped)
        _compare(product, next(dtypes), None, form == "dense" and flipped, device, choice)
        if sizes == _ALIGNED:
            for layout in (mx.NZ, mx.NZ.replace(c0=64)):
                _compare(product, torch.bfloat16, layout, False, device, choice)


def product_checks() -> Iterator[Check]:
    for mode, form in itertools.product(modes.MODES, modes.FORMS):
        yield check(f"product {mode.name}, {form}", _product, mode, form)


def _step(
    recipe: mx.Recipe, frozen: bool, groups: mx.Groups | None, *tensors: torch.Tensor
) -> list[torch.Tensor]:
    x, w, dy = (tensor.detach() for tensor in tensors)
    key = mx.random.key(0)
    weight = mx.prepare(w.mT, recipe, key) if frozen else w.requires_grad_().mT
    y = mx.project(x.requires_grad_(), weight, groups, recipe, key)
    return [y.detach(), *torch.autograd.grad(y, (x,) if frozen else (x, w), dy)]


def _project(recipe: mx.Recipe, grouped: bool, device: torch.device, choice: Choice) -> None:
    t, k, n = _ALIGNED
    groups = mx.Groups.from_counts([70, 0, 113]) if grouped else None
    tensors = varied(t, k), varied(*[3] * grouped, n, k), varied(t, n)
    for frozen in (False, True):
        with choice:
            found = _step(recipe, frozen, groups, *(tensor.to(device) for tensor in tensors))
        with mx.backend("reference"):
            wanted = _step(recipe, frozen, groups, *tensors)
        # The operands are equal, so the results may differ by their rounding and the order of the sums.
        for name, ours, theirs in zip(("y", "dx", "dw"), found, wanted, strict=False):
            expect_close(name, ours, theirs, theirs.abs().double() * 2.0**-6 + theirs.abs().max() * 2.0**-18)


def project_checks() -> Iterator[Check]:
    for name, grouped in itertools.product(mx.recipes.__all__, (False, True)):
        yield check(
            f"project {name}, {'grouped' if grouped else 'dense'}",
            _project,
            getattr(mx.recipes, name),
            grouped,
        )
