"""AdamW with quantized moments, as pure functions and as a `torch.optim.Optimizer`."""

from mxarray.optim.functional import adamw, apply_updates
from mxarray.optim.stateful import AdamW

__all__ = ["AdamW", "adamw", "apply_updates"]
