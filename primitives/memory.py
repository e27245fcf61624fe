"""Giving back the memory that backends keep between calls."""

import sys


def release_memory() -> None:
    """Give the system the memory that the `cpu` backend keeps for reuse: freed results and scratch space.

    Live tensors are not affected. Later calls allocate again, so the next one is slower.
    """
    pool = sys.modules.get("mxarray.primitives.backends.cpu.memory")
    if pool is not None:
        pool.release_memory()
