"""Modules over `mx.project`, and the conversion of existing models."""

from mxarray.nn.calibration import calibrate
from mxarray.nn.conversion import convert
from mxarray.nn.coverage import summary
from mxarray.nn.kv_cache import KVCache
from mxarray.nn.linear import GroupedLinear, Linear
from mxarray.nn.loading import from_pretrained
from mxarray.nn.mixing import choose_recipes
from mxarray.nn.monitoring import monitor
from mxarray.nn.saving import save_pretrained
from mxarray.nn.stepping import share_state

__all__ = [
    "GroupedLinear",
    "KVCache",
    "Linear",
    "calibrate",
    "choose_recipes",
    "convert",
    "from_pretrained",
    "monitor",
    "save_pretrained",
    "share_state",
    "summary",
]
