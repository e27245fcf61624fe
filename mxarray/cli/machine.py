"""What this machine has."""

import importlib
import importlib.metadata
import platform

import torch

import mxarray as mx
from mxarray.core import startup
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.npu import chips

_NO_CANN = (
    "torch_npu is installed but does not load: {error}\n"
    "It needs Huawei's CANN toolkit. On an Ascend host, install the CANN release that matches torch_npu and\n"
    "source its set_env.sh. Anywhere else, `pip uninstall torch-npu`, or set\n"
    "TORCH_DEVICE_BACKEND_AUTOLOAD=0, without which a plain `import torch` fails too."
)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    others = {name: _version(name) for name in ("torch", "torch_npu", "llvmlite", "triton")}
    cann = None if npu_problem() else chips.cann_version() or "unknown"
    return {"mxarray": mx.__version__, "python": platform.python_version(), **others, "cann": cann}


def npu_problem() -> str | None:
    """Why no Ascend can be used, or None."""
    if _version("torch_npu") is None:
        return "torch_npu is not installed. On an Ascend host, install mxarray's npu extra."
    try:
        if "torch_npu" in startup.failures:
            raise startup.failures["torch_npu"]
        available = importlib.import_module("torch_npu").npu.is_available()
    except Exception as error:
        return _NO_CANN.format(error=str(error).strip().partition("\n")[0])
    return (
        None if available else "torch_npu loads, but finds no device. Check the driver with `npu-smi info`."
    )


def cuda_problem(device: torch.device) -> str | None:
    """Why the cuda kernels cannot run on a card, or None."""
    if not torch.cuda.is_available():
        if torch.backends.cuda.is_built():
            return "torch finds no card. Check the driver with `nvidia-smi`."
        return "this torch is built without CUDA. On a host with an NVIDIA card, install a build with it."
    try:
        backend = selection.load("cuda")
    except ImportError as error:
        return str(error)
    if backend.device_type != "cuda":
        return "TRITON_INTERPRET is set, so the kernels would not run on the card. Unset it."
    return backend.refusal("rotate", torch.empty(0, 0, device=device))


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} {compiler.host().cpu}, {torch.get_num_threads()} threads"
    module = torch.get_device_module(device)
    return str(module.get_device_name(device)) if hasattr(module, "get_device_name") else device.type
