"""From LLVM text to machine code in this process, through a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding as llvm

from mxarray.primitives.backends.cpu.jit.kernel import ENTRY

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_DIGEST = hashlib.sha256().digest_size
_engines: list[llvm.ExecutionEngine] = []  # they own the loaded code
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def _has_dot_product(triple: str) -> bool:
    """Whether this Arm CPU has `sdot`, which LLVM leaves out of the features that it reports."""
    if "apple" in triple:
        return True
    try:
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    except (AttributeError, OSError, TypeError):  # not Linux
        return False


@functools.cache
def host() -> Target:
    """This CPU. Like torch's own kernels, ours leave AVX-512 alone under `ATEN_CPU_CAPABILITY=avx2`."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if os.environ.get("ATEN_CPU_CAPABILITY") in ("avx2", "default"):
        features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
    if features.get("avx512vnni"):
        # On Intel, LLVM would split `vpdpwssd` to shorten a chain of sums. Ours are many, and overlap.
        features["fast-dpwssd"] = True
    if triple.startswith(("aarch64", "arm64")):
        features.setdefault("dotprod", _has_dot_product(triple))
        # The kernels need only NEON. The CPU's name may imply SVE where the system has switched it off.
        features.update({name: False for name in ("sve", *features) if name.startswith(("sve", "sme"))})
    return Target(triple, llvm.get_host_cpu_name(), features.flatten())


def refusal() -> str | None:
    """Why this process cannot run the kernels, if it cannot."""
    if not (host().has("f16c") or host().triple.startswith(("aarch64", "arm64"))):
        return "the cpu kernels need a 64-bit Arm CPU, or an x86 CPU with F16C"
    try:
        llvm.check_jit_execution()
    except OSError:
        return "the system does not let this process make memory executable, which the cpu kernels need"
    return None


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The JIT loads ELF objects on Windows too.
    triple = target.triple + ("-elf" if "windows" in target.triple else "")
    return llvm.Target.from_triple(triple).create_target_machine(target.cpu, target.features, opt=2)


def object_code(text: str, target: Target) -> bytes:
    with _lock:
        machine = _machine(target)
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The vectors are explicit, so a full pipeline would only cost time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


def _cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mxarray")
    return Path(os.environ.get("MXARRAY_CACHE_DIR") or default)


def _write_whole(path: Path, content: bytes) -> None:
    """Write all of the file or, whatever goes wrong, leave nothing behind."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def _cached_object(text: str) -> bytes:
    name = hashlib.sha256(f"{host()} {llvm.llvm_version_info} {text}".encode()).hexdigest()
    path = _cache_directory() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:  # a damaged file would crash
            return content[_DIGEST:]
    code = object_code(text, host())
    with contextlib.suppress(OSError):  # without a writable cache, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_whole(path, hashlib.sha256(code).digest() + code)
    return code


@functools.cache
def kernel(source: Callable[..., str], *parameters: Hashable) -> int:
    """The address of the kernel that `source(*parameters)` generates."""
    return load(source(*parameters))


@functools.cache
def load(text: str) -> int:
    """The address of a kernel's machine code."""
    with _lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host()))
        engine.add_object_file(llvm.ObjectFileRef.from_data(_cached_object(text)))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address(ENTRY))
