"""MX6 and IF4, as the notebook defines them."""

import json
from pathlib import Path

import torch

import mxarray as mx

_NOTEBOOK = json.loads((Path(__file__).parents[2] / "notebooks" / "new_formats.ipynb").read_text("utf-8"))
_CODE = ["".join(cell["source"]) for cell in _NOTEBOOK["cells"] if cell["cell_type"] == "code"]
DEFINITIONS = [source for source in _CODE if "(mx.Scaling)" in source]

_names = {"__name__": __name__, "mx": mx, "torch": torch}
for _source in DEFINITIONS:
    exec(_source.rpartition("\n")[0], _names)  # the last line shows an example
mx6, if4 = _names["mx6"], _names["if4"]


class Powers(mx.Element):
    """A sign, and zero or a power of `base`."""

    base: float = 2.0
    bits = 3

    def value(self, code):
        return (code % 4 > 0) * self.base ** (code % 4 - 1) * (-1 if code > 3 else 1)
