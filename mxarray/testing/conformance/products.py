"""Checks of products, against float64, and of whole training steps."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import mxarray as mx
from mxarray.core.tensor import Operand, evolve
from mxarray.primitives import factors
from mxarray.testing import modes
from mxarray.testing.conformance.check import Check, Choice, Departure, Mismatch, check, expect_close, varied

_RAGGED = (77, 90, 34)


class _Variant(NamedTuple):
    dtype: torch.dtype
    ragged: bool = False
    flipped: bool = False
    bias: bool = False
    layout: Any = None


_VARIANTS = {
    "bfloat16": _Variant(torch.bfloat16),
    "float16, transposed": _Variant(torch.float16, flipped=True),
    "bias": _Variant(torch.bfloat16, flipped=True, bias=True),
    "NZ": _Variant(torch.bfloat16, flipped=True, layout=mx.NZ),
    "NZ of c0 64": _Variant(torch.bfloat16, layout=mx.NZ.replace(c0=64)),
    "ragged, float32": _Variant(torch.float32, ragged=True),
    "ragged, float16, bias": _Variant(torch.float16, ragged=True, flipped=True, bias=True),
}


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


def _expect_product(
    found: torch.Tensor, product: modes.Product, bias: torch.Tensor | None, precision: float = 0
) -> None:
    """`precision` is the relative error that each term may have."""
    a, b, groups = product
    x, y, offset = _decoded(a), _decoded(b), torch.zeros(()) if bias is None else bias.double()
    wanted, size = _exact(x, y, groups) + offset, _exact(x.abs(), y.abs(), groups) + offset.abs()
    roundings = 1 + any(
        isinstance(q, mx.QuantizedTensor)
        and (q.format.scaling._is_plain_factor or q.global_scale is not None)
        for q in (a, b)
    )
    info = torch.finfo(found.dtype)
    bound = (
        size * (x.shape[-1] ** 0.5 * 2.0**-22 + precision)
        + (wanted.abs() + info.tiny * (size > 0)) * roundings * info.eps / 2
    )
    expect_close(f"the {found.dtype} result of {tuple(a.shape)} x {tuple(b.shape)}", found, wanted, bound)


def _with_cut_scales(a: Any, b: Any) -> tuple[Any, Any]:
    """The operands as the Ascend's static and A8W4 kernels see them."""
    if not all(isinstance(q, mx.QuantizedTensor) and q.format.scaling._is_plain_factor for q in (a, b)):
        return a, b
    return (
        mx.truncate_scales(a, b)
        if a.scales.numel() == 1
        else (a, mx.truncate_scales(b) if b.format.run else b)
    )


def _multiply(
    product: modes.Product, bias: torch.Tensor | None, dtype: torch.dtype, **options: Any
) -> torch.Tensor:
    a, b, groups = product
    if groups is None:
        return mx.matmul(a, b, None if bias is None else bias.to(a.device), dtype, **options)
    return mx.grouped_matmul(a, b, groups, dtype, **options)


def _either(expect: Callable[[modes.Product], None], product: modes.Product, device: torch.device) -> None:
    try:
        expect(product)
    except Mismatch:
        if device.type != "npu":
            raise
        expect(modes.Product(*_with_cut_scales(product.a, product.b), product.groups))
        raise Departure("cut scales") from None


def _moved(product: modes.Product, device: torch.device, layout: Any = None) -> modes.Product:
    b = product.b.to(device)
    b = mx.to_layout(b, layout) if layout is not None and isinstance(b, mx.QuantizedTensor) else b
    return modes.Product(product.a.to(device), b, product.groups)


def _narrow_arithmetic(mode: modes.Mode, form: str) -> tuple[str, float] | None:
    """The Ascend's kernels that work in 16 bits, and the relative error of one of their terms."""
    if mode.b is None or mode.b.format.element not in (mx.int8, mx.int4) or form == "weight gradient":
        return None
    if mode.a is None:
        return "16-bit weights", 2.0**-9
    is_a8w4 = (mode.a.format.element, mode.b.format.element) == (mx.int8, mx.int4)
    return ("float16 sums", 2.0**-10) if is_a8w4 and form == "grouped" else None


def _product(mode: modes.Mode, form: str, variant: _Variant, device: torch.device, choice: Choice) -> None:
    product = modes.operands(
        mode, form, varied, _RAGGED if variant.ragged else (192, mode.depth, 256), variant.flipped
    )
    bias = torch.randn(product.b.shape[-1]).to(variant.dtype) if variant.bias and form == "dense" else None
    with choice:
        found = _multiply(_moved(product, device, variant.layout), bias, variant.dtype)
    try:
        _either(lambda operands: _expect_product(found, operands, bias), product, device)
    except Mismatch:
        if device.type != "npu" or (departure := _narrow_arithmetic(mode, form)) is None:
            raise
        _expect_product(found, product, bias, departure[1])
        raise Departure(departure[0]) from None


def _integers(mode: modes.Mode, form: str, dtype: torch.dtype, device: torch.device, choice: Choice) -> None:
    product, bias = (
        modes.operands(mode, form, varied, (77, 96, 40)),
        torch.randint(-99, 99, (40,), dtype=torch.int32),
    )
    options = {"out_zero_point": 3} if dtype == torch.int8 else {}
    if dtype == torch.int8:  # in units of the result, which is what the device cuts
        b: Any = product.b
        product = product._replace(b=evolve(b, scales=b.scales / 3))
    with choice:
        found = _multiply(_moved(product, device), bias, dtype, **options)

    def expect(operands: modes.Product) -> None:
        with mx.backend("reference"):
            expect_close(f"the {dtype} result", found, _multiply(operands, bias, dtype, **options))

    _either(expect, product, device)


def product_checks() -> Iterator[Check]:
    for mode, form in itertools.product(modes.MODES, modes.FORMS):
        for name, variant in _VARIANTS.items():
            if form != "weight gradient" or not (variant.flipped or variant.layout):
                yield check(f"product {mode.name}: {form}, {name}", _product, mode, form, variant)
        if factors.are_integers(*modes.operands(mode, "dense", varied, (2, 2, 2))[:2]):
            for dtype in (torch.int32, torch.int8):
                yield check(f"product {mode.name}: {form}, {dtype}", _integers, mode, form, dtype)


def _step(
    recipe: mx.Recipe, frozen: bool, groups: mx.Groups | None, *tensors: torch.Tensor
) -> list[torch.Tensor]:
    x, w, dy = (tensor.detach() for tensor in tensors)
    key = mx.random.key(0)
    weight = mx.prepare(w.mT, recipe, key) if frozen else w.requires_grad_().mT
    y = mx.project(x.requires_grad_(), weight, groups, recipe, key)
    return [y.detach(), *torch.autograd.grad(y, (x,) if frozen else (x, w), dy)]


def _quantizing_on(device: torch.device, choice: Choice, recipe: mx.Recipe) -> mx.Recipe:
    """A recipe for the host that takes codes under float32 scales from the device, whose ties may differ."""

    def remote(quantizer: Any) -> Any:
        def quantize(x: torch.Tensor, axis: int, **options: Any) -> Any:
            if x.stride(-2) < x.stride(-1):  # as `project` quantizes a transposed weight
                return quantize(x.mT, -3 - axis, **options).mT
            with choice:
                return quantizer(x.to(device), axis, **options).to("cpu")

        is_scaled = isinstance(quantizer, mx.Quantizer) and quantizer.format.scaling._is_plain_factor
        return quantize if is_scaled else quantizer

    dots = {name: getattr(recipe, name) for name in ("forward", "dgrad", "wgrad")}
    return recipe.replace(
        **{name: dot.replace(lhs=remote(dot.lhs), rhs=remote(dot.rhs)) for name, dot in dots.items()}
    )


def _project(recipe: mx.Recipe, grouped: bool, device: torch.device, choice: Choice) -> None:
    t, k, n = 192, 256, 128
    groups = mx.Groups.from_counts([70, 0, 113]) if grouped else None
    tensors = varied(t, k), varied(*[3] * grouped, n, k), varied(t, n)
    for frozen in (False, True):
        with choice:
            found = _step(recipe, frozen, groups, *(tensor.to(device) for tensor in tensors))
        with mx.backend("reference"):
            wanted = _step(_quantizing_on(device, choice, recipe), frozen, groups, *tensors)
        # The operands are equal, so the results may differ by their rounding and the order of the sums.
        for name, ours, theirs in zip(("y", "dx", "dw"), found, wanted, strict=False):
            size = theirs.abs().double()
            if name != "y" and recipe.follows_forward and recipe.forward.rotation is not None:
                # A gradient is rounded and then rotated back, which spreads each error over its block.
                block = recipe.forward.rotation.size
                size = size.unflatten(-1, (-1, block)).amax(-1).repeat_interleave(block, -1)
            expect_close(name, ours, theirs, size * 2.0**-6 + size.max() * 2.0**-18)


def project_checks() -> Iterator[Check]:
    for name, grouped in itertools.product(mx.recipes.__all__, (False, True)):
        yield check(
            f"project {name}, {'grouped' if grouped else 'dense'}",
            _project,
            getattr(mx.recipes, name),
            grouped,
        )
