"""What must happen before the rest of the package is imported.

Torch imports every installed device extension, and fails if one does. It is imported here so that a torch_npu
without CANN costs a warning, not the process.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import warnings

_SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"

failures: dict[str, Exception] = {}
"""Why each device extension did not load."""


def _import_torch() -> None:
    os.environ[_SWITCH] = "0"
    try:
        importlib.import_module("torch")
    finally:
        del os.environ[_SWITCH]
    for extension in importlib.metadata.entry_points(group="torch.backends"):
        try:
            extension.load()()
        except Exception as error:
            failures[extension.name] = error
            warnings.warn(
                f"{extension.name} is installed but does not load. Run `mxarray doctor`.", stacklevel=1
            )


if "torch" not in sys.modules and _SWITCH not in os.environ and importlib.util.find_spec("torch_npu"):
    _import_torch()

# In a checkout without symbolic links, `primitives` and `transforms` lie only beside the package.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
if not os.path.isdir(os.path.join(_PACKAGE, "primitives")):
    sys.modules["mxarray"].__path__.append(os.path.dirname(_PACKAGE))
