"""Where one step of training ends and the next begins."""

from collections.abc import Callable

import torch

from mxarray.core.torch_internals import version_of


class Steps:
    """Counts updates of a model's weights. Several updates with no call of a layer between them are one."""

    def __init__(self, model: torch.nn.Module, on_end: Callable[[], None]) -> None:
        self.number, self._model, self._on_end = 0, model, on_end
        self._has_begun = self._has_optimizer = False
        self._trained: dict[int, tuple[torch.Tensor, int]] = {}
        """By id, each trained parameter and its version when the step began."""
        # FSDP swaps the parameters while a layer runs, so they are listed now.
        self._parameters = list(model.parameters())

    def end(self) -> None:
        if self._has_begun:
            self._has_begun = False
            self.number += 1
            self._on_end()

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it trains this model. Any optimizer does so for a model with nothing to train."""
        trained = {id(parameter) for parameter in self._model.parameters() if parameter.requires_grad}
        if trained and not any(id(p) in trained for group in optimizer.param_groups for p in group["params"]):
            return False
        self._has_optimizer = True
        self.end()
        return True

    def before_call(self, weight: object) -> None:
        """Without an optimizer, a write to this weight ends the step, or to another if this one is frozen."""
        if self._has_begun and not self._has_optimizer and self._trained:
            parameter, version = self._trained.get(id(weight)) or next(reversed(self._trained.values()))
            if version_of(parameter) != version:
                self.end()
        if not self._has_begun and not self._has_optimizer:
            self._trained = {id(p): (p, version_of(p)) for p in self._parameters if p.requires_grad}
        self._has_begun = True
