"""Find the torch_npu wheel and import it on top of the double."""

import importlib
import os
import pathlib
import sys

SOC_NAMES = {"950": "Ascend950PR_9599", "A2": "Ascend910B3", "A3": "Ascend910_9391"}
RELEASES = {"9.0": (9, 0), "9.2": (9, 2)}
WHEEL_VARIABLE = "MXARRAY_TORCH_NPU"

_chip = _release = None


def chip():
    """The chip that this process imitates, or None if the double is not loaded."""
    return _chip


def release():
    """The CANN release that this process imitates, such as (9, 2)."""
    return _release


def load(name, cann="9.2"):
    """Import torch_npu as the chip `name`. This patches torch, and lasts for the life of the process."""
    global _chip, _release
    if _chip is not None:
        raise RuntimeError(f"the double is already loaded as chip {_chip}; use a process for each chip")
    folder = wheel_folder()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    os.environ["TASK_QUEUE_ENABLE"] = "0"  # run each kernel in the thread that calls it

    _chip, _release = name, RELEASES[cann]

    from tests.cann import aten, bridge, meta

    bridge.connect(folder / "torch_npu", SOC_NAMES[name], f"{cann}.0")
    sys.path.append(str(folder))
    importlib.import_module("torch_npu")
    aten.install()
    meta.install()


def wheel_folder():
    default = pathlib.Path(__file__).parents[2] / ".venv" / "torch_npu"
    folder = pathlib.Path(os.environ.get(WHEEL_VARIABLE, default)).resolve()
    if not (folder / "torch_npu" / "__init__.py").exists():
        raise ModuleNotFoundError(
            f"there is no torch_npu in {folder}. Run `make torch-npu`, or set {WHEEL_VARIABLE} to a folder "
            "that the wheel was installed into with `pip install --no-deps --target`."
        )
    return folder
