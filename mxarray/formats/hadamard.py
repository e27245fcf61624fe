"""The rotation that may come before quantizing."""

from collections.abc import Sequence

import numpy as np
import torch

from mxarray.core import noise
from mxarray.core.derived import constant
from mxarray.core.errors import as_int, describe
from mxarray.core.groups import Groups
from mxarray.core.keys import required_key
from mxarray.core.record import METHODS, Record
from mxarray.core.torch_internals import is_concrete

_SIZES = (16, 32, 64, 128, 256)
_SIGNS = np.array([1, -1], np.float32)


class Hadamard(Record):
    """Multiplies each run of `size` values along an axis by signs, then by an orthonormal Hadamard matrix.

    `signs` is None, `size` values of 1 or -1, or `"keyed"` to draw them from the call's key. Runs restart at
    each group. A short last run is split into powers of two, so the transform cancels in any product.
    Sums are in float32, and the result has the input's dtype.
    """

    size: int
    signs: tuple[int, ...] | str | None

    def __init__(self, size: int, signs: Sequence[int] | str | None = None) -> None:
        size = as_int("Hadamard", "size", size)
        if size not in _SIZES:
            raise ValueError(f"Hadamard: size must be one of {_SIZES}, got {size}.")
        fixed = signs.tolist() if isinstance(signs, torch.Tensor) else signs
        if isinstance(fixed, (tuple, list)) and len(fixed) == size and all(sign in (1, -1) for sign in fixed):
            signs = tuple([int(sign) for sign in fixed])
        elif fixed is not None and fixed != "keyed":
            raise ValueError(
                f"Hadamard: signs must be None, 'keyed' or {size} values of 1 or -1, got {describe(signs)}."
            )
        self._fill(size, signs)

    @property
    def needs_key(self) -> bool:
        return self.signs == "keyed"

    def __call__(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Rotate `x`. Rows past the last group become zero."""
        result: torch.Tensor = METHODS["rotate"](self, x, axis, groups, key, False)
        return result

    def inverse(
        self, x: torch.Tensor, axis: int = -1, groups: Groups | None = None, key: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Undo the rotation that has the same axis, groups and key."""
        result: torch.Tensor = METHODS["rotate"](self, x, axis, groups, key, True)
        return result

    def sign_vector(self, key: torch.Tensor | None, device: torch.device) -> torch.Tensor:
        key = required_key("Hadamard", key, "signs='keyed'" if self.needs_key else None, device)
        if key is not None and device.type == "cpu" and is_concrete(key):  # numpy is quicker on so few
            return torch.from_numpy(_SIGNS[noise.of_run(key, -1, self.size) >> noise.BITS - 1])
        if key is not None:
            place = torch.arange(self.size, device=device)
            return 1 - 2 * (noise.draw(key, place.new_full((1,), -1), place) >= 1 << noise.BITS - 1).float()
        if self.signs is None or isinstance(self.signs, str):
            return torch.ones(self.size, dtype=torch.float32, device=device)
        if device.type == "npu" and is_concrete():  # an upload would make the host wait
            return constant(_as_tensor, device, self.signs)
        if device.type in ("cpu", "npu"):
            return torch.tensor(self.signs, dtype=torch.float32, device=device)
        return _spelled_out(self.signs, device)


def _as_tensor(signs: Sequence[int]) -> torch.Tensor:
    return torch.tensor(signs, dtype=torch.float32)


def _spelled_out(signs: Sequence[int], device: torch.device) -> torch.Tensor:
    """Fixed signs from the arguments of kernels, since a CUDA graph cannot capture a copy from the host."""
    place = torch.arange(_SIZES[0], device=device)
    runs = [signs[first : first + _SIZES[0]] for first in range(0, len(signs), _SIZES[0])]
    words = [sum(1 << bit for bit, sign in enumerate(run) if sign < 0) for run in runs]
    return 1 - 2 * (torch.cat([torch.full_like(place, word) >> place for word in words]) & 1).float()


def check_rotation(operation: str, rotation: object) -> None:
    if rotation is not None and not isinstance(rotation, Hadamard):
        raise TypeError(f"{operation}: rotation must be an mx.Hadamard or None, got {describe(rotation)}.")
