"""Compile and open the shared libraries that torch_npu links against."""

import ctypes
import hashlib
import pathlib
import re
import subprocess
import tempfile

from tests.cann import loader
from tests.cann.entry import C_TYPES
from tests.cann.signatures import ENTRY_POINTS

# All code is in libascendcl. These are empty and link to it, so a lookup through them finds its symbols.
EMPTY_LIBRARIES = ["opapi", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"]

ALWAYS_SUCCEED = """
    aclInit aclFinalize aclAppLog MsprofRegisterCallback aclrtGetLastError aclrtPeekAtLastError
    aclrtSetDevice aclrtResetDevice aclrtSetCurrentContext aclrtSetDeviceSatMode
    aclrtSetSysParamOpt aclrtCtxSetSysParamOpt aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout
    aclrtSetStreamFailureMode aclrtDestroyStream aclrtDestroyStreamForce aclrtStreamWaitEvent
    aclrtSynchronizeStream aclrtSynchronizeStreamWithTimeout
    aclrtSynchronizeDevice aclrtSynchronizeDeviceWithTimeout
    aclrtRecordEvent aclrtSynchronizeEvent aclrtDestroyEvent
"""


def open_libraries(package):
    """Open every library, compiling them on first use, and return the one that holds the code."""
    source = _source(package)
    folder = package.parent / "cann-double" / hashlib.sha256(source.encode()).hexdigest()[:16]
    if not folder.exists():
        _compile(source, folder)
    runtime = ctypes.CDLL(str(folder / "libascendcl.so"))
    for name in EMPTY_LIBRARIES:
        ctypes.CDLL(str(folder / f"lib{name}.so"))
    return runtime


def _source(package):
    parts = [pathlib.Path(__file__).with_name("runtime.c").read_text()]
    parts += [f"int {name}(void) {{ return 0; }}" for name in ALWAYS_SUCCEED.split()]
    parts += [
        _entry_point(name, entry.parameters)
        for name, entry in ENTRY_POINTS.items()
        if entry.since <= loader.release()
    ]
    defined = set(re.findall(r"\w+", "\n".join(parts)))
    parts += [
        f'int {name}(void) {{ double_error("{name} is not in the CANN double"); return INVALID_PARAMETER; }}'
        for name in sorted(_imported_symbols(package) - defined)
    ]
    return "\n".join(parts)


def _entry_point(name, parameters):
    """An aclnn call has a planning half and a launching half. Python does all the work in the first."""
    declarations = "".join(f"{C_TYPES[kind][0]} {argument}, " for argument, kind in parameters)
    slots = ", ".join(f"{{.{C_TYPES[kind][1]} = {argument}}}" for argument, kind in parameters)
    return f"""
        int aclnn{name}GetWorkspaceSize({declarations}uint64_t *workspace, void **executor) {{
          slot arguments[] = {{{slots}}};
          *workspace = 0;
          *executor = soc;
          return handler("{name}", arguments);
        }}
        int aclnn{name}(void) {{ return 0; }}
    """


def _imported_symbols(package):
    """The wheel binds its symbols as it loads, so even those that are never called must exist."""
    libraries = [*package.glob("_C*.so"), *(p for p in package.glob("lib/*.so") if "atb" not in p.name)]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    return set(re.findall(r" U ((?:acl|Hccl|Msprof|rt[A-Z])\w*)$", listing, re.MULTILINE))


def _compile(source, folder):
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staging = pathlib.Path(scratch, "lib")
        staging.mkdir()
        _gcc(source, staging / "libascendcl.so", "-l:libstdc++.so.6")
        for name in EMPTY_LIBRARIES:
            _gcc("", staging / f"lib{name}.so", f"-L{staging}", "-lascendcl")
        try:
            staging.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another process finished first
                raise


def _gcc(source, path, *libraries):
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path, f"-Wl,-soname,{path.name},--no-as-needed"]
    subprocess.run([*command, *libraries], input=source, text=True, check=True)
