"""A layer's own source of random keys."""

import torch

from mxarray.core.keys import check_key
from mxarray.nn.stepping import Stepped


class KeyStream(Stepped):
    """A key that each backward pass moves on by one.

    It is extra state and no buffer, because it stays on the host, where an Ascend's operators want it.
    """

    def __init__(self, key: torch.Tensor, device: torch.device) -> None:
        super().__init__(1, device)
        self.key = key.cpu()

    def ticking(self, y: torch.Tensor) -> torch.Tensor:
        """`y`, such that a backward pass through it advances the model."""
        inbox = self.inbox(y) if y.requires_grad else None
        return y if inbox is None else y + inbox.squeeze(0)

    def advance(self) -> None:
        self.key = torch.stack([self.key[0], self.key[1] + 1 & 0xFFFFFFFF])

    def get_extra_state(self) -> torch.Tensor:
        return self.key

    def set_extra_state(self, state: torch.Tensor) -> None:
        check_key("load_state_dict", state)
        self.key = state.to("cpu", copy=True)
