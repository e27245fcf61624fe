"""Reading checkpoints that other projects quantized."""

from mxarray.checkpoints.checkpoint import open_checkpoint

__all__ = ["open_checkpoint"]
