"""One tile of keys: its scores, and the quantizers and products of the recipe."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mxarray.attention.recipe import PRODUCTS, AttentionRecipe
from mxarray.core import noise
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import Request
from mxarray.primitives.matmul import blocked_axes
from mxarray.transforms.rules.products import matmul
from mxarray.transforms.rules.quantize import dequantize
from mxarray.transforms.rules.quantize_many import quantize_many

_AXES = {
    "scores": (-1, -1),
    "output": (-1, -2),
    "dp": (-1, -1),
    "dv": (-2, -2),
    "dq": (-1, -2),
    "dk": (-2, -2),
}
"""The summed axis of each operand, before any transpose."""
_SIDES = ("lhs", "rhs")
KEYS_PER_TILE = 2 * len(PRODUCTS) + 1
"""One for each operand, and one for dropout."""
LOG2_E = math.log2(math.e)
"""The softmax runs in powers of two, which take a third of the time of `exp` on a CPU."""


class Call(NamedTuple):
    """All of a call that has no gradient."""

    recipe: AttentionRecipe
    scale: float
    softcap: float | None
    dropout: float
    dtype: torch.dtype
    allowed: torch.Tensor | None
    """A Boolean mask."""
    positions: torch.Tensor | None
    """For a causal mask, the first query that sees each key. It is at least the key's own index."""
    keys: torch.Tensor | None
    """`[2 + tiles, KEYS_PER_TILE, 2]`: those of the rotations, of the whole operands, and of each tile."""

    def quantize(self, x: torch.Tensor, *operands: str, tile: int = -1) -> tuple[Any, ...]:
        """A copy of `x` for each operand, which is named as in "dq rhs"."""
        return quantize_many(x, [self._request(operand, tile) for operand in operands])

    def _request(self, operand: str, tile: int) -> Request:
        product, side = operand.split()
        dot, number, is_right = getattr(self.recipe, product), PRODUCTS.index(product), _SIDES.index(side)
        axis = -1 if product == "output" and self.recipe.value_axis == "head" else _AXES[product][is_right]
        if self.keys is None:
            return Request(getattr(dot, side), axis, None, dot.rotation)
        key = self.keys[2 + tile, 2 * number + is_right]
        return Request(getattr(dot, side), axis, key, dot.rotation, self.keys[0, number])

    def tiles(self, count: int) -> Iterator["Tile"]:
        """A causal mask lets early queries skip a tile. They go in units that no rotation cuts."""
        unit = max([128, *[dot.rotation.size for dot in self.recipe.dots if dot.rotation is not None]])
        for number, start in enumerate(range(0, count, self.recipe.tile)):
            first = 0 if self.positions is None else start // unit * unit
            yield Tile(self, number, first, slice(start, start + self.recipe.tile))


def decoded(x: Operand) -> torch.Tensor:
    return dequantize(x, torch.float32) if isinstance(x, QuantizedTensor) else x


def for_all_tiles(x: Operand) -> Operand:
    """A CPU decodes an operand to multiply it, so one that every tile uses is decoded once."""
    return decoded(x) if x.device.type == "cpu" else x


def spare(x: torch.Tensor) -> torch.Tensor:
    """`x`, to be written over, since allocating a tile costs more than a pass over it.

    It is a copy if a higher derivative may need `x`.
    """
    return x.clone() if torch.is_grad_enabled() else x


def product(a: Operand, b: Operand) -> torch.Tensor:
    """In float32. No kernel takes an operand that is blocked across the sum, so that one is decoded."""
    a, b = [
        x if isinstance(x, torch.Tensor) or axis in blocked_axes(x) else decoded(x)
        for x, axis in ((a, -1), (b, -2))
    ]
    return matmul(a, b, out_dtype=torch.float32)


class Tile(NamedTuple):
    call: Call
    number: int
    first: int
    """The first query that takes part."""
    keys: slice

    def quantize(self, x: torch.Tensor, *operands: str) -> tuple[Any, ...]:
        return self.call.quantize(x, *operands, tile=self.number)

    def rows(self, x: Any) -> Any:
        """The part of a value for each query that concerns this tile."""
        if self.first == 0 or x.shape[-2] == 1:
            return x
        try:
            return x[..., self.first :, :]
        except IndexError:  # that would cut a block
            return decoded(x)[..., self.first :, :]

    def of_mask(self, mask: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.rows(mask)
        return rows[..., self.keys]

    def centre_of_rows(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.arange(self.first, self.first + count, device=device) // (
            self.call.recipe.smooth_queries or 1
        )

    def scores(self, q: Operand, k: Operand, terms: dict[str, torch.Tensor]) -> tuple[torch.Tensor, Any]:
        """The softmax's input times `LOG2_E`, and the input's derivative by `q @ k.mT`."""
        call, s = self.call, product(self.rows(q), k.mT)
        if "centres" in terms:
            of_centres = product(terms["centres"], terms["plain_k"][..., self.keys, :].mT)
            s = s + of_centres.index_select(-2, self.centre_of_rows(s.shape[-2], s.device))
        if "shift" in terms:
            s = s + self.rows(terms["shift"])
        slope: Any = call.scale
        if call.softcap is None:
            s = s.mul_(call.scale * LOG2_E)
        else:
            s = torch.tanh(s * (call.scale / call.softcap))
            s, slope = s * (call.softcap * LOG2_E), (1 - s * s) * call.scale
        if call.allowed is None:
            if call.positions is not None:  # later queries see the whole tile
                near = s[..., : self.keys.stop - self.first, :]
                near.add_(torch.where(self._is_past(near), s.new_zeros(()), -math.inf))
            return s, slope
        allowed = self.of_mask(call.allowed)
        allowed = allowed if call.positions is None else allowed & self._is_past(s)
        bias = self.of_mask(terms["bias"]) if "bias" in terms else s.new_zeros(())
        return s.add_(torch.where(allowed, bias, -math.inf), alpha=LOG2_E), slope

    def _is_past(self, s: torch.Tensor) -> torch.Tensor:
        assert self.call.positions is not None
        queries = torch.arange(self.first, self.first + s.shape[-2], device=s.device)
        return self.call.positions[..., self.keys] <= queries[:, None]

    def dropped(self, p: torch.Tensor) -> torch.Tensor:
        """Without the values that dropout takes, which are the same in both passes."""
        if not self.call.dropout or self.call.keys is None:
            return p
        draws = noise.for_tensor(self.call.keys[2 + self.number, -1], p.shape, -1, p.device)
        return torch.where(draws >= round(self.call.dropout * 2**noise.BITS), p, 0)
