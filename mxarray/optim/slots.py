"""How a `torch.optim` state holds a moment: as plain tensors, which are sharded like their parameter.

Checkpointing tools know only tensors. So the moment `exp_avg` is either one float32 tensor of that name, or
its parts under the names `exp_avg_data`, `exp_avg_scales` and so on.
"""

import functools
import math
import sys
import zlib
from typing import Any, NamedTuple

import torch

from mxarray.core.errors import describe
from mxarray.core.geometry import Geometry
from mxarray.core.tensor import Operand, assemble, part_types, parts_of, reaches_across
from mxarray.formats import Quantizer, Request
from mxarray.formats.element import value_table
from mxarray.optim.moments import in_rows, row_axis
from mxarray.transforms.rules.layouts import to_scale_layout

NAMES = ("exp_avg", "exp_avg_sq")


class _Float32(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype = torch.float32


def is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part."""
    result: torch.Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return result


def _cuts(param: Any) -> dict[int, int]:
    """The number of shards along each sharded axis."""
    cuts: dict[int, int] = {}
    if is_distributed(param):
        for placement, size in zip(param.placements, param.device_mesh.shape, strict=True):
            if hasattr(placement, "dim"):
                cuts[placement.dim] = cuts.get(placement.dim, 1) * size
    return cuts


def can_quantize(param: torch.Tensor, quantizer: Quantizer) -> bool:
    """Whether every scale would belong to one shard, so that the state can be gathered and sharded anew."""
    cuts, axis, format = _cuts(param), row_axis(param.shape), quantizer.format
    if cuts and reaches_across(format, Request(quantizer, -1).encoding.has_global_scale):
        raise ValueError(
            f"AdamW: the moments of a sharded parameter need scales that stay within a row, got {format}. "
            "Use blocks of a given length, and .replace(outer='axis') for a global scale."
        )
    if all(cut < axis for cut in cuts):
        return True
    if not 0 < axis == max(cuts) or not format.run or format.outer is not None:
        return False
    length, rest = divmod(param.shape[axis], cuts[axis])
    return rest == 0 and length * math.prod(param.shape[axis + 1 :]) % math.lcm(format.run, 8) == 0


def local_rows(param: torch.Tensor) -> tuple[int, ...]:
    return in_rows(local(param).shape, row_axis(param.shape))


def layout(name: str, param: torch.Tensor, quantizer: Quantizer | None) -> dict[str, tuple[Any, ...]]:
    """The dtype and the whole shape of each tensor of a moment."""
    return _layout(name, tuple(param.shape), quantizer)


@functools.lru_cache(maxsize=4096)
def _layout(name: str, shape: tuple[int, ...], quantizer: Quantizer | None) -> dict[str, tuple[Any, ...]]:
    if quantizer is None:
        return {name: (torch.float32, shape)}
    rows, format = in_rows(shape), quantizer.format
    types = part_types(format, Geometry(rows, format, -1, None, len(rows) == 1), "plain")
    if not Request(quantizer, -1).encoding.has_global_scale:
        del types["global_scale"]
    if quantizer.symmetric:
        del types["zero_point"]
    return {f"{name}_{part}": (kind.dtype, tuple(kind.shape)) for part, kind in types.items()}


def create(
    state: dict[str, Any], name: str, param: Any, quantizer: Quantizer | None, moment: Operand
) -> None:
    """Put a moment of this rank's shard into the state."""
    if not isinstance(moment, torch.Tensor) and moment.scale_layout != "plain":
        moment = to_scale_layout(moment, "plain")
    parts = {name: moment} if isinstance(moment, torch.Tensor) else parts_of(moment)
    for (slot, (_, shape)), part in zip(layout(name, param, quantizer).items(), parts.values(), strict=True):
        part = part.contiguous()
        if is_distributed(param):
            stride = torch.empty(shape, device="meta").stride()
            part = type(param).from_local(
                part, param.device_mesh, param.placements, shape=torch.Size(shape), stride=stride
            )
        state[slot] = part


def read(state: dict[str, Any], name: str, param: torch.Tensor, quantizer: Quantizer | None) -> Operand:
    """The moment of this rank's shard, in the state's own memory."""
    if quantizer is None:
        return local(state[name])
    data, scales, zero_point, global_scale = (
        state.get(f"{name}_{part}") for part in ("data", "scales", "zero_point", "global_scale")
    )
    source = _Float32(torch.Size(local_rows(param)))
    return assemble(
        local(data),
        local(scales),
        quantizer.format,
        -1,
        source,
        None,
        "plain",
        local(zero_point),
        local(global_scale),
    )


def checked(state: dict[str, Any], name: str, param: torch.Tensor, quantizer: Quantizer | None) -> Operand:
    """`read`, from a state that the user can have changed, or outgrown. A kernel trusts these sizes."""
    for slot, (dtype, shape) in layout(name, param, quantizer).items():
        part = state.get(slot)
        if part is None or (part.dtype, part.shape, part.device) != (dtype, shape, param.device):
            raise ValueError(
                f"AdamW: a parameter of shape {tuple(param.shape)} needs {slot} as {dtype} of shape {shape} "
                f"on {param.device}, got {describe(part)}. After changing a parameter, moments or min_size, "
                "make a new optimizer."
            )
    return read(state, name, param, quantizer)


def signature(quantizer: Quantizer | None) -> str:
    """What a saved state records of a format. It follows from what the codes mean, not from any name."""
    if quantizer is None:
        return "float32"
    format = quantizer.format
    element, scale = format.grid, format.scaling._scale_type
    stored = torch.arange(1, 128, device="cpu")
    meanings = [value_table(element), scale.load(scale.from_bits(stored))]
    checksum = zlib.crc32(torch.cat(meanings).nan_to_num().numpy().astype("<f4").tobytes())
    return f"{element.bits} bits, block {format.block}, outer {format.outer}, values {checksum:08x}"
