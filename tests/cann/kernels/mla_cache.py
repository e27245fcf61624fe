"""Where the MLA prolog puts each token in its two caches.

The functions named are in attention/mla_prolog/op_host/mla_prolog_tiling_check.cpp in ops-transformer.
"""

import math

import numpy as np

from tests.cann import checks
from tests.cann.checks import require

UNPAGED_RANKS = {"TND": 1, "BSND": 2}  # of the leading shape of token_x
MODES = ["PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", *UNPAGED_RANKS]


def rows_shape(mode, leading, cache):
    """The shape that both caches must have before their head and width axes.

    CheckCacheModeParamShape and CheckDims.
    """
    if mode in UNPAGED_RANKS:
        checks.one_of(f"the rank of token_x with a {mode} cache", len(leading) + 1, [UNPAGED_RANKS[mode] + 1])
        return leading
    checks.one_of("the rank of a paged kv_cache", len(cache.shape), [4])
    page = cache.shape[1]
    require(page in range(16, 1025, 16), f"the block size must be a multiple of 16 up to 1024, got {page}")
    return cache.shape[:2]


def operand(name, given, dtype, shape):
    """As `checks.dense`, but empty if `shape` is: a call may have no tokens."""
    if 0 not in shape:
        return checks.dense(name, given, [dtype], shape)
    require(given is not None, f"{name} is required")
    checks.one_of(f"the dtype of {name}", given.dtype, [dtype])
    require(given.shape == tuple(shape), f"{name} must have shape {tuple(shape)}, got {given.shape}")


def slots(mode, leading, rows, index, ends):
    """The cache row of each token, negative for a token that is not stored.

    FillCommonParamInfo and CheckCacheIndexDim check shapes, and nothing checks the values. What would corrupt
    memory or race on the device is refused here.
    """
    if not (mode.startswith("PA_BLK") and len(leading) == 1):
        checks.absent(actual_seq_len=ends)
    if mode in UNPAGED_RANKS:
        checks.absent(cache_index=index)
        return np.arange(math.prod(leading))
    if mode.startswith("PA_BLK"):
        found = _block_slots(leading, rows[1], index, ends)
    else:
        found = _indices(index, leading)
    if not rows[0]:  # the tiling's SetScenarioInfo: with no blocks, only the queries are computed
        return np.full_like(found, -1)
    stored, count = found[found >= 0], math.prod(rows)
    require((stored < count).all(), f"cache_index points past the end of a cache of {count} slots")
    require(len(np.unique(stored)) == len(stored), "cache_index sends two tokens to the same slot")
    return found


def _indices(index, shape):
    operand("cache_index", index, "INT64", shape)
    return np.zeros(0, np.int64) if 0 in shape else index.read().ravel()


def _block_slots(leading, page, index, ends):
    if len(leading) == 2:
        lengths = np.full(leading[0], leading[1])
        shape = (leading[0], -(-leading[1] // page))
    else:
        checks.dense("actual_seq_len", ends, ["INT32"], ranks=[1])
        require(ends.shape[0] <= 65536, f"there can be at most 65536 sequences, got {ends.shape[0]}")
        lengths = np.diff(ends.read(), prepend=0)
        require(
            (lengths >= 0).all() and lengths.sum() == leading[0],
            f"actual_seq_len must hold running totals that end at {leading[0]}, got {ends.read()}",
        )
        shape = (int((-(-lengths // page)).sum()),)
    blocks = _indices(index, shape)
    # On an A2 or A3, rows that run over into a negative block land at the start of the cache.
    require((blocks >= 0).all(), "cache_index must not hold a negative block id")
    used = [min(page, length - start) for length in lengths for start in range(0, length, page)]
    row = np.arange(page)
    return (blocks[:, None] * page + row)[row < np.array(used, int)[:, None]]


def store(cache, mode, slots, records):
    """Write a row of `records`, which holds the elements' bits, to each slot that is not negative."""
    memory = cache.memory()
    records = np.ascontiguousarray(records[slots >= 0]).view(memory.dtype)
    slots = slots[slots >= 0]
    if mode.endswith("NZ"):
        blocks, page, _, width = cache.shape
        c0 = 32 // memory.itemsize
        tiles = memory.reshape(blocks, width // c0, page, c0)
        tiles[slots // page, :, slots % page] = records.reshape(len(slots), width // c0, c0)
    else:
        memory.reshape(-1, cache.shape[-1])[slots] = records
