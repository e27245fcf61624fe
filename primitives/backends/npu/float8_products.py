"""Products of FP8 or HiFloat8 operands with float32 scales, on an Ascend 950."""

from typing import Any

import torch

from mxarray import formats
from mxarray.core.groups import Groups
from mxarray.core.layouts import NZ
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.primitives import factors, layouts
from mxarray.primitives.backends.npu import batches, calls, dtypes, scale_vectors, tiles
from mxarray.primitives.backends.npu.chips import Capabilities, installed, vendor
from mxarray.primitives.reblock import refine

_RUN, _TILE = 128, (128, 128)


def takes(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    pair = {a.format.element, b.format.element}
    return (
        pair <= set(dtypes.FP8) or pair == {formats.hif8}
    ) and a.format.scale is b.format.scale is torch.float32


def _is_blockwise(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    return a.format.block in (_RUN, _TILE) and b.format.block == _TILE


def refusal(capabilities: Capabilities, call: calls.Call) -> str | None:
    a, b = call.a, call.b
    outer = factors.is_outer(a, -1, call.by_group) and factors.is_outer(b, -2, call.by_group)
    blockwise = _is_blockwise(a, b) or (b.ndim == 2 and _is_blockwise(b, a))
    if not (outer or blockwise):
        return "an 8-bit float product needs one scale along the summed axis, or 1 x 128 by 128 x 128 blocks"
    if blockwise and not call.grouped and (a.groups is not None or b.groups is not None):
        return "a dense product of 128-blocks needs operands without groups"
    return capabilities.lacks("an 8-bit float product", "dtype tags")


def _codes(a: QuantizedTensor, b: QuantizedTensor, takes_tiles: bool) -> tuple[torch.Tensor, torch.Tensor]:
    b = tiles.only_as(b, NZ if takes_tiles and a.format.element != formats.e5m2 else None)
    return dtypes.codes(layouts.row_major(a)), dtypes.codes(b)


def _product(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    options: dict[str, Any] = {}
    if a.format.along is not None:
        scale, x_scale = (scale_vectors.like_codes(q.scales, q) for q in (b, a))
        options["group_sizes"] = [a.format.across, _RUN, _RUN]
    elif scale_vectors.is_single(a) and scale_vectors.is_single(b):
        scale, x_scale = b.scales.reshape(1), a.scales.reshape(1)
    elif scale_vectors.is_single(a) and bias is None:  # the static kernel would scale a bias too
        scale, x_scale = scale_vectors.packed(scale_vectors.by_column(b) * a.scales.view(1)), None
    else:
        scale, x_scale = scale_vectors.by_column(b), scale_vectors.by_row(a)
    takes_tiles = (
        installed().cann >= (9, 2) and not a.transposed and (x_scale is None or x_scale.shape != (1,))
    )
    result: torch.Tensor = vendor().npu_quant_matmul(
        *_codes(a, b, takes_tiles),
        scale,
        pertoken_scale=x_scale,
        bias=None if bias is None else bias.float(),
        output_dtype=dtype,
        x1_dtype=dtypes.tag(a),
        x2_dtype=dtypes.tag(b),
        **options,
    )
    return result


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if a.format.along is None:
        return batches.over_batch(_product, a, b, bias, dtype)
    if bias is not None:
        return (matmul(a, b, None, torch.float32) + bias).to(dtype)
    if not _is_blockwise(a, b):
        return matmul(b.mT, a.mT, None, dtype).mT.contiguous()
    return batches.over_batch(_product, a, b, None, dtype)


def _grouped(a: QuantizedTensor, b: QuantizedTensor, ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    by_group = b.ndim == 2
    a, b = (
        (layouts.repacked(a, True), layouts.repacked(b, False))
        if by_group
        else (layouts.repacked(a, False), b)
    )
    if a.format.along is not None:
        scale, x_scale = (scale_vectors.like_codes(q.scales, q) for q in (b, a))
    else:
        scale, x_scale = scale_vectors.by_column(b, by_group), scale_vectors.by_row(a, by_group)
        scale = dtypes.dense(scale.expand(len(ends), -1)).squeeze(1)  # [G, 1] would be read as blocks
        x_scale = dtypes.dense(x_scale.expand(len(ends), -1)) if by_group else x_scale
    return calls.grouped_matmul(
        *_codes(a, b, False),
        ends,
        scale=scale,
        per_token_scale=x_scale,
        x_dtype=dtypes.tag(a),
        weight_dtype=dtypes.tag(b),
        output_dtype=dtype,
    )


def grouped_matmul(
    a: QuantizedTensor, b: QuantizedTensor, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    if a.format.along is not None and not _is_blockwise(a, b):
        return grouped_matmul(b.mT, a.mT, groups, dtype).mT.contiguous()
    if a.format.block == _TILE:
        a = refine(evolve(a, axis=-1), _RUN)
    return calls.over_groups(_grouped, a, b, groups, dtype)
