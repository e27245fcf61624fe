"""What the kernels of one request read: the smoothed and rotated input, and the seeds of its noise."""

import operator
from collections.abc import Callable

import torch

from mxarray.core import noise
from mxarray.core.torch_internals import materialized
from mxarray.formats.request import Request
from mxarray.primitives.axes import smoothed
from mxarray.primitives.backends.cpu import rotate
from mxarray.primitives.backends.cpu.jit.script import Frame
from mxarray.primitives.backends.cpu.passes import DETAILS, GROUPS, SOURCE, Passes, Step

_CPU = torch.device("cpu")


class Source:
    """For the request at position `number` among the `DETAILS` of a run."""

    def __init__(self, passes: Passes, number: int, like: Request, rotates: bool = True) -> None:
        """Unless it `rotates`, the kernels must, with the address `signs`."""
        self._passes, self._number, self.x, self.dtype = passes, number, passes.x, passes.dtype
        self.steps: list[Step] = []
        """They must come before any that reads `x`."""
        if like.smooth is not None:
            self.x, self.dtype = passes.tensor(self._smoothed), torch.float32
        encoding, self.signs = like.encoding, 0
        is_random = encoding.rounding == "stochastic" or encoding.corrected
        self.seeds = self._words(self.seeds_of) if is_random else (0, 0)
        self.scale_seeds = self._words(self._scale_seeds_of) if encoding.corrected else (0, 0)
        if like.rotation is not None:
            fixed = None if like.rotation.needs_key else like.signs(_CPU)
            signs = passes.tensor(lambda frame: self.request(frame).signs(_CPU) if fixed is None else fixed)
            self.signs = signs.word
            if rotates:
                self.x, step = rotate.planned(
                    passes, self.x, self.dtype, signs, like.rotation.size, like.axis, False
                )
                self.steps.append(step)

    def _words(self, compute: Callable[[Frame], tuple[int, int]]) -> tuple[int, int]:
        pair = self._passes.value(compute, operator.itemgetter(0))
        return pair.word, self._passes.value(operator.itemgetter(pair), operator.itemgetter(1)).word

    def request(self, frame: Frame) -> Request:
        result: Request = frame[DETAILS][self._number]
        return result

    def given(self, frame: Frame, part: str) -> torch.Tensor:
        return materialized(getattr(self.request(frame), part))

    def seeds_of(self, frame: Frame) -> tuple[int, int]:
        key = self.request(frame).key
        return (0, 0) if key is None else noise.seeds(*key.tolist())

    def _scale_seeds_of(self, frame: Frame) -> tuple[int, int]:
        """`Eden` rounds its scales with the flipped key."""
        return noise.seeds(*reversed(self.given(frame, "key").tolist()))

    def _smoothed(self, frame: Frame) -> torch.Tensor:
        return materialized(smoothed(frame[SOURCE], frame[GROUPS], self.request(frame).smooth))
