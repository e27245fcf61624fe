"""What an Ascend can do, by chip, by CANN release and by torch_npu release."""

import functools
import importlib
import re
from typing import Any, NamedTuple

import torch

from mxarray.core.torch_internals import schema_of

Release = tuple[int, int]
OLDEST, NEWEST = (9, 0), (9, 2)

# Each release line of torch_npu gets new operators in its later patches, so its number says too little.
# A feature is an operator and an argument of it. That shows the wrapper, but only CANN has the kernel.
_FEATURES = {
    "dtype tags": ("npu_grouped_matmul", "x_dtype"),
    "MX quantizers": ("npu_dynamic_mx_quant", "dst_type_max"),
    "MX decoder": ("npu_anti_mx_quant", "src_type"),
    "dual-level operators": ("npu_dual_level_quant_matmul", "bias"),
    "4-bit NZ": ("npu_format_cast", "input_dtype"),
    "grouped scale rules": ("npu_grouped_dynamic_mx_quant", "scale_alg"),
    "grouped block quantizer": ("npu_grouped_dynamic_block_quant", "dst_type_max"),
    "MLA prolog": ("npu_mla_prolog_v3", "kv_cache_dtype"),
}
FEATURES = frozenset(_FEATURES)
ALL = ("950", "A2", "A3")
_CHIPS = {"Ascend950": "950", "Ascend910_95": "950", "Ascend910B": "A2", "Ascend910_93": "A3"}


class Capabilities(NamedTuple):
    chip: str
    """"950", "A2", "A3", or the device's name if it is none of these."""
    features: frozenset[str] = FEATURES
    cann: Release = NEWEST

    def lacks(
        self, work: str, *features: str, chips: tuple[str, ...] = ("950",), since: Release = (0, 0)
    ) -> str | None:
        """Why `work` cannot run, or None."""
        if self.chip not in chips:
            return f"{work} needs an Ascend {' or '.join(chips)}, and this chip is {self.chip}"
        if self.cann < since:
            return f"{work} needs CANN {since[0]}.{since[1]}, and this is {self.cann[0]}.{self.cann[1]}"
        for feature in features:
            if feature not in self.features:
                return f"{work} needs {feature}, which this torch_npu lacks (2.13.0 has them)"
        return None


def vendor() -> Any:
    return importlib.import_module("torch_npu")


def chip_of(device_name: str) -> str:
    return next((chip for prefix, chip in _CHIPS.items() if prefix in device_name), device_name)


def cann_version() -> str | None:
    """As CANN spells it, such as "9.0.0", "8.3.RC1" or "9.1.0-beta.1". None if it does not say."""
    query = vendor().npu.utils.get_cann_version
    return query("CANN") or query("ops_nn") or None


def release_of(version: str | None) -> Release:
    """A beta lacks kernels of its release, so it counts as the one before."""
    found = re.match(r"(\d+)\.(\d+)", version or "")
    if found is None:
        return OLDEST
    is_early = re.search("alpha|beta", found.string) is not None
    return int(found[1]), max(int(found[2]) - is_early, 0)


def _has(operator: str, argument: str) -> bool:
    return hasattr(torch.ops.npu, operator) and f" {argument}=" in schema_of(getattr(torch.ops.npu, operator))


@functools.cache
def installed() -> Capabilities:
    """Those of this process. One process drives one kind of chip."""
    chip = chip_of(vendor().npu.get_device_name())
    features = frozenset(name for name, where in _FEATURES.items() if _has(*where))
    return Capabilities(chip, features, release_of(cann_version()))
