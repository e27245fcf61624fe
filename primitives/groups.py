"""Groups on entry to an operation: checked, and on the operands' device."""

import torch

from mxarray.core import row_indices
from mxarray.core.errors import describe
from mxarray.core.groups import Groups, check_ends
from mxarray.core.torch_internals import is_concrete
from mxarray.core.validation import are_ends
from mxarray.primitives.backends import selection


def groups_of_rows(operation: str, x: torch.Tensor, groups: Groups | None) -> Groups | None:
    if groups is None:
        return None
    if x.ndim < 2:
        raise ValueError(f"{operation}: groups split the rows of a matrix, got shape {tuple(x.shape)}.")
    return groups_for(operation, groups, x.shape[-2], x.device)


def groups_for(operation: str, groups: Groups, rows: int, device: torch.device) -> Groups:
    """`groups`, checked and on the operands' device. Groups made on the host serve any device."""
    if not isinstance(groups, Groups):
        raise TypeError(
            f"{operation}: groups must be an mx.Groups, got {describe(groups)}. "
            "Use mx.Groups.from_counts or mx.Groups.from_ends."
        )
    ends = groups.ends
    if not are_ends(ends) or ends.ndim != 1:
        raise ValueError(f"{operation}: groups need one int64 end each, got {describe(ends)}.")
    if ends.device != device and not ends.is_cpu:
        raise ValueError(
            f"{operation}: groups must be on the CPU or on the operands' device, {device}, got "
            f"{ends.device}. Move them with groups.to(device)."
        )
    if device.type == "cpu" or not is_concrete(ends):
        return groups if ends.device == device else groups.to(device)
    if ends.is_cpu or selection.choice.value[1]:
        check_ends(operation, ends.tolist(), rows)
    if row_indices.is_trusted(groups, rows):
        return groups
    # A copy that nobody else writes to, whose indices the step's operators can then share.
    return row_indices.trusted(
        ends.to(device) if ends.is_cpu else row_indices.bounded_ends(groups, rows), rows
    )
