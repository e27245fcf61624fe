"""How the codes of a quantized tensor lie in memory."""

import attrs

from mxarray.core.record import Record, named, record


@record
@attrs.frozen(init=False, eq=False, repr=False, getstate_setstate=False)
class Layout(Record):
    """`mx.ND` is row-major order."""

    kind: str

    def __init__(self, kind: str) -> None:
        self._fill(kind)


ND = named("ND", Layout("ND"))
