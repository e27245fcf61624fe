"""One weight from the rows of several, as when a model fuses and stacks experts that were stored singly.

Codes and scales are only moved. Where rows with different scales come to lie under one, the format gets a
scale for each row instead.
"""

from collections.abc import Iterable

import torch

from mxarray.core.tensor import QuantizedTensor, parts_of
from mxarray.formats import Format
from mxarray.primitives import layouts


def _by_row(q: QuantizedTensor) -> dict[str, torch.Tensor]:
    """Each part as a matrix with a row for each of the weight's."""
    rows, parts = q.shape[-2], parts_of(layouts.plain(q))
    if "global_scale" in parts:
        parts["global_scale"] = parts["global_scale"][..., None, None]
    for name, part in parts.items():
        if part.shape[-2] != rows:
            span = rows if part.shape[-2] == 1 else q.format.across or rows
            parts[name] = part.index_select(-2, torch.arange(rows) // span)
    return {name: part.flatten(0, -2) for name, part in parts.items()}


def _shared(part: torch.Tensor, span: int) -> torch.Tensor | None:
    """One row for each run of `span` rows, if the rows of each run are equal."""
    first = part[..., ::span, :]
    is_shared = torch.equal(first.index_select(-2, torch.arange(part.shape[-2]) // span), part)
    return first.contiguous() if is_shared else None


def _coarsened(parts: dict[str, torch.Tensor], format: Format) -> tuple[dict[str, torch.Tensor], Format]:
    """The parts in `format` if their rows allow it, and otherwise in its form with scales by row."""
    rows = parts["data"].shape[-2]
    if format.covers_matrix:
        names = parts.keys() & {"scales", "zero_point"}
        found = {
            name: part for name in names if (part := _shared(parts[name], format.across or rows)) is not None
        }
        if found.keys() == names:
            parts = parts | found
        else:
            format = format.replace(block=format.along or "axis")
    if "global_scale" in parts:
        if (whole := _shared(parts["global_scale"], rows)) is None:
            return parts, format.replace(outer="axis")
        parts = parts | {"global_scale": whole[..., 0, 0]}
    return parts, format


def joined(weights: Iterable[QuantizedTensor], rows: torch.Tensor) -> QuantizedTensor:
    """The weight `[*rows.shape, K]` that has these rows of `weights`, which are counted straight through.

    Only one of `weights` is needed at a time.
    """
    wanted, places = rows.flatten().long().sort()
    parts: dict[str, torch.Tensor] = {}
    kinds, start = set(), 0
    for q in weights:
        kinds.add((q.format, q.shape[-1]))
        if len(kinds) > 1:
            found = " and ".join(sorted(f"{format} with {length} columns" for format, length in kinds))
            raise ValueError(f"its parts must have one format and width, got {found}.")
        count = q.shape[:-1].numel()
        low, high = torch.searchsorted(wanted, torch.tensor([start, start + count])).tolist()
        for name, part in _by_row(q).items():
            if name not in parts:  # a part without zero points has those of 0
                parts[name] = part.new_zeros(len(places), part.shape[-1])
            taken = part if high - low == count else part.index_select(0, wanted[low:high] - start)
            parts[name].index_copy_(0, places[low:high], taken)
        start, dtype = start + count, q.dtype
    ((format, length),) = kinds
    parts, format = _coarsened({name: part.unflatten(0, rows.shape) for name, part in parts.items()}, format)
    return QuantizedTensor.from_parts(
        parts["data"],
        parts["scales"],
        format,
        shape=(*rows.shape, length),
        dtype=dtype,
        zero_point=parts.get("zero_point"),
        global_scale=parts.get("global_scale"),
    )


def transposed(q: QuantizedTensor) -> QuantizedTensor:
    """A weight that was stored `[..., K, N]`, as `[..., N, K]` and blocked along K."""
    if not q.format.covers_matrix or q.format.element.storage_bits != 8 or q.zero_point is not None:
        raise ValueError(f"it is stored [in, out], so its blocks of {q.format} run along the outputs.")
    format = q.format.replace(block=q.format.block[::-1]) if isinstance(q.format.block, tuple) else q.format
    return QuantizedTensor.from_parts(q.data.mT.contiguous(), q.scales.mT.contiguous(), format, dtype=q.dtype)
