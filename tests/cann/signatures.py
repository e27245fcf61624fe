"""The aclnn entry points that the double exports: the ENTRY_POINTS of each module in `kernels`.

torch_npu calls the newest version of an entry point that it finds, so a module lists that one for each CANN
release, and older ones where the arguments decide the version.
"""

import importlib
import pkgutil

from tests.cann import kernels

ENTRY_POINTS = {
    name: entry
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    for name, entry in getattr(importlib.import_module(module.name), "ENTRY_POINTS", {}).items()
}
