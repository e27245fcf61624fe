"""Huawei's dual-level MXFP4: a float32 scale for 512 values, above the E8M0 scales for 32."""

import torch

from mxarray.core.record import named
from mxarray.formats.format import Format
from mxarray.formats.minifloat import e2m1
from mxarray.formats.mx import PowerOfTwo
from mxarray.formats.request import Encoding, float32


class DualLevel(PowerOfTwo):
    """E8M0 scales under a global scale, in the steps of `npu_dynamic_dual_level_mx_quant`."""

    _default_outer = 512

    def _outer_scales(self, amax: torch.Tensor, encoding: Encoding) -> torch.Tensor:
        return amax * float32(1 / encoding.format.grid.max)

    def _under_outer(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return values.to(dtype).float()


mxfp4_dual = named("mxfp4_dual", Format(e2m1, 32, DualLevel()))
