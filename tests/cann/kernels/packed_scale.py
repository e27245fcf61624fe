"""`npu_trans_quant_param`, and the 64-bit words in which it packs a scale and an offset."""

import numpy as np

from tests.cann import checks
from tests.cann.checks import require
from tests.cann.entry import EntryPoint

DTYPES = ("INT64", "UINT64")
KEPT_BITS = 0xFFFFE000
MARKER = 1 << 46


def trans_quant_param(scale, offset, round_mode, out):
    """ops-nn, quant/trans_quant_param_v2: aclnn_trans_quant_param_v2.cpp, CheckParams.

    Neither that file nor trans_quant_param_v2_def.cpp has an input made contiguous, and the kernel ignores
    strides.
    """
    checks.one_of("round_mode", round_mode, [0, 1])
    checks.dense("scale", scale, ["FLOAT"], ranks=[1, 2])
    if scale.shape[:-1] not in ((), (1,)):
        checks.only_on_950(f"a scale of shape {scale.shape}")
        checks.absent(offset=offset)
    words = scale.read().view(np.uint32).astype(np.int64)
    words = (_nearest(words) if round_mode == 1 else words) & KEPT_BITS | MARKER
    if offset:
        checks.dense("offset", offset, ["FLOAT"], ranks=[len(scale.shape)])
        require(
            offset.shape == scale.shape or (1,) in (offset.shape, scale.shape),
            f"offset and scale must agree in shape, got {offset.shape} and {scale.shape}",
        )
        words = words | (s9(offset.read()) & 0x1FF) << 37
    checks.dense("out", out, DTYPES, words.shape)
    out.write(words)


def _nearest(words):
    """Round half to even, flushing subnormals. trans_quant_param_v2.h, CalQuantPreScaleValue."""
    exponent = words >> 23 & 0xFF
    rounded = words + 0xFFF + (words >> 13 & 1)
    return np.select([exponent == 0, exponent == 0xFF], [words & 1 << 31, words], rounded)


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
