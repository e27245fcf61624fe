"""A recipe, bound to one call: what each operand of the three products is to be quantized with."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs
import torch

from mxarray import random
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand
from mxarray.core.torch_internals import register_node
from mxarray.formats import Request
from mxarray.formats.quantizer import Describable
from mxarray.training.observing import Observer
from mxarray.training.recipe import Recipe
from mxarray.transforms.rules.products import grouped_matmul, matmul
from mxarray.transforms.rules.quantize_many import Skipped

PRODUCTS = ("forward", "dgrad", "wgrad")
_KEY_NAMES = [*(f"{product} {side}" for product in PRODUCTS for side in ("lhs", "rhs")), *PRODUCTS]
_SKIPPED = Skipped()


@attrs.frozen(slots=False)
class Signature:
    """All of a call that its plan depends on, but for the keys. It is hashable."""

    recipe: Recipe
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    w_transposed: bool
    wants_dx: bool
    wants_dw: bool

    @functools.cached_property
    def products(self) -> tuple["Product", ...]:
        return _products(self)


class Product(NamedTuple):
    """The requests for one product's operands. Call it on their results: `product(a, b, groups)`."""

    lhs: Request | Skipped
    rhs: Request | Skipped
    dtype: torch.dtype
    transposed: bool
    """Whether the result is to lie in memory as a transposed view does."""

    @property
    def wanted(self) -> bool:
        return isinstance(self.lhs, Request)

    def __call__(self, a: Operand, b: Operand, groups: Groups | None) -> Any:
        if not self.wanted:
            return None
        a, b = (b.mT, a.mT) if self.transposed else (a, b)
        result = (
            matmul(a, b, out_dtype=self.dtype) if groups is None else grouped_matmul(a, b, groups, self.dtype)
        )
        return result.mT if self.transposed else result


def _products(signature: Signature) -> tuple[Product, ...]:
    recipe, x_dtype, w_dtype, w_transposed, wants_dx, wants_dw = attrs.astuple(signature, recurse=False)

    def product(name: str, axes: tuple[int, int], dtype: torch.dtype, wanted: bool) -> Product:
        dot, is_wgrad = getattr(recipe, name), name == "wgrad"
        lhs = Request(dot.lhs, axes[0], rotation=dot.rotation)
        # A user's function sees the weight as it was passed.
        as_it_lies = w_transposed and not is_wgrad and isinstance(dot.rhs, Describable)
        rhs = Request(dot.rhs, axes[1], rotation=dot.rotation, transposed=as_it_lies)
        return Product(
            lhs if wanted else _SKIPPED, rhs if wanted else _SKIPPED, dtype, w_transposed and is_wgrad
        )

    return (
        product("forward", (-1, -2), x_dtype, True),
        product("dgrad", (-1, -1), x_dtype, wants_dx),
        product("wgrad", (-2, -2), w_dtype, wants_dw),
    )


def split_keys(key: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """The key of each operand, as in "dgrad lhs", and under a product's own name that of its rotation."""
    return {} if key is None else dict(zip(_KEY_NAMES, random.split(key, 9).unbind(), strict=True))


class Plan:
    """What `mx.project` hands its gradient rule. A pytree.

    `forward`, `dgrad` and `wgrad` are the three products. Each has `lhs` and `rhs`, which are requests for
    `mx.quantize_many` with their axis, rotation and keys bound, and is called as `plan.forward(a, b,
    groups)`. A product whose gradient nobody wants has `wanted` False: its operands are not quantized, and it
    gives None. A request has the attributes `quantizer`, `axis`, `key`, `rotation` and `rotation_key`, and
    `.replace`.
    """

    def __init__(
        self, signature: Signature, keys: dict[str, torch.Tensor], observer: Observer | None = None
    ) -> None:
        self._signature, self._keys, self._observer = signature, keys, observer
        self._changes: dict[str, dict[str, object]] = {}
        if not keys and observer is None:
            self.forward, self.dgrad, self.wgrad = signature.products

    def _changed(self, changes: dict[str, dict[str, object]]) -> "Plan":
        """With some fields of the requests replaced, by the operand's name. Flattening drops them."""
        plan = Plan(self._signature, self._keys, self._observer)
        plan._changes = changes
        for name in PRODUCTS:
            vars(plan).pop(name, None)
        return plan

    def _wanting(self, dx: bool, dw: bool) -> "Plan":
        """With these gradients wanted too."""
        old = self._signature
        signature = attrs.evolve(old, wants_dx=old.wants_dx or dx, wants_dw=old.wants_dw or dw)
        return Plan(signature, self._keys, self._observer)

    @property
    def recipe(self) -> Recipe:
        """The recipe that the plan was made from."""
        return self._signature.recipe

    def _product(self, number: int) -> Product:
        product = self._signature.products[number]
        name = PRODUCTS[number]
        return Product(
            self._bound(product.lhs, name, "lhs"), self._bound(product.rhs, name, "rhs"), *product[2:]
        )

    def _bound(self, request: Request | Skipped, product: str, side: str) -> Request | Skipped:
        if isinstance(request, Skipped):
            return request
        name = f"{product} {side}"
        observer = self._observer and functools.partial(self._observer, name)
        return request.replace(
            key=self._keys.get(name),
            rotation_key=self._keys.get(product),
            observer=observer,
            **self._changes.get(name, {}),
        )

    @functools.cached_property
    def forward(self) -> Product:
        return self._product(0)

    @functools.cached_property
    def dgrad(self) -> Product:
        return self._product(1)

    @functools.cached_property
    def wgrad(self) -> Product:
        return self._product(2)


_Context = tuple[Signature, tuple[str, ...], Observer | None]


def _flatten(plan: Plan) -> tuple[list[torch.Tensor], _Context]:
    return list(plan._keys.values()), (plan._signature, tuple(plan._keys), plan._observer)


def _unflatten(keys: Iterable[torch.Tensor], context: _Context) -> Plan:
    return Plan(context[0], dict(zip(context[1], keys, strict=True)), context[2])


register_node(Plan, _flatten, _unflatten)
