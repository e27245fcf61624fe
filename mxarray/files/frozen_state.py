"""A frozen weight's entry in a state dict."""

import collections
from collections.abc import Mapping
from typing import Any, cast

import torch

from mxarray.core.layouts import Layout
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.files import values
from mxarray.formats import Format


class FrozenState(dict[str, Any]):
    """Holds only tensors and plain values, as torch's distributed-checkpoint helpers demand.

    It still has a `"value"`, which is put together when asked for, and files and pickles store that.
    """

    def __init__(self, value: Operand, **others: object) -> None:
        self._format = getattr(value, "format", None)
        if isinstance(value, QuantizedTensor):
            fields = values.fields_of(value)
            parts = {name: part for name, part in fields.items() if name not in ("format", "dtype")}
            super().__init__(parts=parts | {"layout": values.fields_of(fields["layout"])}, **others)
            self._dtype = value.dtype
        else:
            super().__init__(value=value, **others)

    def __missing__(self, name: str) -> Operand:
        if name != "value":
            raise KeyError(name)
        return value_of(self, self._format, self._dtype)

    def whole(self) -> dict[str, Any]:
        return {"value": self["value"]} | {name: item for name, item in self.items() if name != "parts"}

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.whole().items())


def value_of(state: Mapping[str, Any], format: Format | None, dtype: torch.dtype) -> Operand:
    """The weight in a state of either form. A copy that a helper has made does not know its format."""
    if "parts" not in state:
        return cast(Operand, state["value"])
    layout = values.build(values.NAMES[Layout], state["parts"]["layout"])
    known = {"format": format, "dtype": dtype, "layout": layout}
    return cast(Operand, values.build("QuantizedTensor", state["parts"] | known))
