"""The AdamW step of one parameter as one kernel, for the backends and formats that have one."""

from typing import NamedTuple

import torch


class Rates(NamedTuple):
    """The numbers of one step. A tensor here has no dimensions."""

    b1: float | torch.Tensor
    rest1: float | torch.Tensor
    """`1 - b1`, taken before rounding to float32."""
    b2: float | torch.Tensor
    rest2: float | torch.Tensor
    root_correction: float | torch.Tensor
    """The bias correction of the second moment's square root, as a factor."""
    eps: float | torch.Tensor
    step_size: float | torch.Tensor
    """The learning rate times the first moment's bias correction."""
    decay: float | torch.Tensor
    """The learning rate times the weight decay."""
