"""`npu_trans_quant_param`, and the 64-bit words in which it packs a scale and an offset."""

import numpy as np

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.entry import EntryPoint

DTYPES = ("INT64", "UINT64")
KEPT_BITS = 0xFFFFE000
MARKER = 1 << 46


def trans_quant_param(scale, offset, round_mode, out):
    checks.one_of("round_mode", round_mode, [0, 1])
    checks.tensor("scale", scale, ["FLOAT"], ranks=[1, 2])
    require(scale.shape[:-1] in ((), (1,)), f"scale must have shape [N] or [1, N], got {scale.shape}")
    words = scale.read().view(np.uint32).astype(np.int64)
    if round_mode == 1:
        words = words + 0xFFF + (words >> 13 & 1)
    words = words & KEPT_BITS | MARKER
    if offset:
        checks.tensor("offset", offset, ["FLOAT"], ranks=[len(scale.shape)])
        require(
            offset.shape == scale.shape or (1,) in (offset.shape, scale.shape),
            f"offset and scale must agree in shape, got {offset.shape} and {scale.shape}",
        )
        words = words | (s9(offset.read()) & 0x1FF) << 37
    checks.dense("out", out, DTYPES, words.shape)
    out.write(words)


def unpack(name, given):
    """The float32 scales and the integer offsets in a tensor of packed words."""
    words = given.read().view(np.int64)
    require((words & MARKER).all(), f"{name} must hold packed scales, which have bit 46 set")
    return (words & KEPT_BITS).astype(np.uint32).view(np.float32), ((words >> 37 & 0x1FF) ^ 256) - 256


def t19(values):
    """Keep the top 19 bits of float32 numbers."""
    return (np.asarray(values, np.float32).view(np.uint32) & np.uint32(KEPT_BITS)).view(np.float32)


def s9(values):
    """Round to a signed 9-bit integer."""
    return np.clip(np.rint(np.nan_to_num(values)), -256, 255).astype(np.int64)


def requantized(values, offsets):
    return np.clip(s9(values) + offsets, -128, 127)


ENTRY_POINTS = {
    "TransQuantParamV3": EntryPoint(trans_quant_param, "scale offset round_mode:int out"),
}
