"""Quantizers with parameters, state, or a derivative of their own."""

from typing import TypeAlias

import torch

from mxarray.core.groups import Groups
from mxarray.core.record import Record
from mxarray.core.tensor import Operand
from mxarray.training.site import Site

Tensors: TypeAlias = dict[str, torch.Tensor]


class Adaptive(Record):
    """A quantizer that learns or remembers, for any operand of a recipe. A subclass defines `apply`.

    Annotated attributes are its settings, as in a frozen dataclass. Its parameters and state are dicts of
    float32 tensors, which `mx.init` or a layer holds for each operand. Their shapes begin with `site.batch`,
    so each expert has its own.

    In the forward product, the gradient flows through `apply` to the operand and the parameters. The loss
    does not depend on the operands of the backward products, so their parameters get the gradient of half
    their relative squared error instead.
    """

    def init(self, x: torch.Tensor, site: Site) -> tuple[Tensors, Tensors]:
        """The first `(params, state)`. `x` is zeros for gradients, and for the inputs of a module."""
        return {}, {}

    def apply(self, x: torch.Tensor, params: Tensors, state: Tensors, site: Site) -> tuple[Operand, Tensors]:
        """The quantized `x`, or a plain tensor of its shape, and the state for the next step."""
        raise NotImplementedError(
            f"{type(self).__name__}: an Adaptive must define apply(self, x, params, state, site)."
        )

    def combine(self, first: Tensors, second: Tensors) -> Tensors:
        """One next state from two that began the same, but saw other tokens: in two calls, or on two ranks.

        Every use of a weight sees the same values, so there the first state is kept without asking.
        """
        raise NotImplementedError(
            f"{type(self).__name__}: its state was used more than once in a step, by a shared layer or on "
            "several ranks, and states are never summed. Define combine(self, first, second)."
        )

    @property
    def has_variables(self) -> bool:
        return type(self).init is not Adaptive.init

    def __call__(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> Operand:
        if self.has_variables:
            raise ValueError(
                f"quantize: {self!r} needs variables, and got none. Put it in a recipe, make them with "
                "mx.init(recipe, x, w, groups), and pass them as variables=."
            )
        return self.apply(x, {}, {}, Site("input", axis, key, x.shape, groups))[0]
