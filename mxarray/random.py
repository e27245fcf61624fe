"""Explicit random keys, as in `jax.random`. A key is an int64 tensor of shape (2,)."""

from mxarray.core.keys import fold_in, key, split

__all__ = ["fold_in", "key", "split"]
