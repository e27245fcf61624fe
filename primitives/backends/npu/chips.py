"""What an Ascend can do, by chip and by torch_npu release."""

import functools
import importlib
from typing import Any, NamedTuple

import torch

from mxarray.core.torch_internals import schema_of

# Each release line gets new operators in its later patches, so a version number says too little.
# A feature is an operator and an argument of it.
_FEATURES = {
    "dtype tags": ("npu_grouped_matmul", "x_dtype"),
    "MX quantizers": ("npu_dynamic_mx_quant", "dst_type_max"),
    "4-bit NZ": ("npu_format_cast", "input_dtype"),
    "grouped scale rules": ("npu_grouped_dynamic_mx_quant", "scale_alg"),
    "MLA prolog": ("npu_mla_prolog_v3", "kv_cache_dtype"),
}
FEATURES = frozenset(_FEATURES)
ALL = ("950", "A2", "A3")
_CHIPS = {"Ascend950": "950", "Ascend910_95": "950", "Ascend910B": "A2", "Ascend910_93": "A3"}


class Capabilities(NamedTuple):
    chip: str
    """"950", "A2", "A3", or the device's name if it is none of these."""
    features: frozenset[str] = FEATURES

    def lacks(self, work: str, *features: str, chips: tuple[str, ...] = ("950",)) -> str | None:
        """Why `work` cannot run, or None."""
        if self.chip not in chips:
            return f"{work} needs an Ascend {' or '.join(chips)}, and this chip is {self.chip}"
        for feature in features:
            if feature not in self.features:
                return f"{work} needs {feature}, which this torch_npu lacks (2.13.0 has them)"
        return None


def vendor() -> Any:
    return importlib.import_module("torch_npu")


def chip_of(device_name: str) -> str:
    return next((chip for prefix, chip in _CHIPS.items() if prefix in device_name), device_name)


def _has(operator: str, argument: str) -> bool:
    return hasattr(torch.ops.npu, operator) and f" {argument}=" in schema_of(getattr(torch.ops.npu, operator))


@functools.cache
def installed() -> Capabilities:
    """Those of this process. One process drives one kind of chip."""
    chip = chip_of(vendor().npu.get_device_name())
    return Capabilities(chip, frozenset(name for name, where in _FEATURES.items() if _has(*where)))
