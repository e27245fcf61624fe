"""Pickle, `copy.deepcopy` and `torch.save` for the library's values, by the fields that files use."""

import copyreg
from typing import Any

import torch

from mxarray.core.record import METHODS
from mxarray.files import values


def rebuild(version: int, name: str, fields: dict[str, Any]) -> Any:
    """Pickles name this function, so it cannot move.

    It is safe for `torch.load(weights_only=True)`: it calls only the checking constructors of a fixed table.
    """
    if version not in range(1, values.VERSION + 1):
        raise ValueError(
            f"unpickling: this mxarray reads up to version {values.VERSION}, got {version!r}. Upgrade "
            "mxarray."
        )
    return values.build(name, fields)


def _reduce(value: Any) -> Any:
    name, fields = values.name_of(value) or "", values.fields_of(value)
    for field, part in fields.items():
        if isinstance(part, torch.Tensor) and not part.is_leaf:  # torch copies only leaves
            fields[field] = part.detach()
    values.build(name, fields)  # what could not be read is not written
    return rebuild, (values.version_of(name, fields), name, fields)


def register() -> None:
    for cls in values.NAMES:
        copyreg.pickle(cls, _reduce)
    METHODS["reduce"] = _reduce  # for classes that are defined later
    torch.serialization.add_safe_globals([rebuild])
