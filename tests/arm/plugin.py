"""Sends the backend's launches to an emulator, and tells pytest's user how many there were."""

import functools
import struct
import sys

import pytest
from llvmlite import binding as llvm

from tests.arm.emulator import FUNCTIONS, ArmFault


def undefined_symbols(code):
    """What an ELF object needs from outside."""
    file = llvm.ObjectFileRef.from_data(code)
    tables = {part.name(): part.data() for part in file.sections() if part.name() in (b".strtab", b".symtab")}
    names, symbols = tables[b".strtab"], tables[b".symtab"]
    starts = [start for start, section in struct.iter_unpack("<I2xH16x", symbols) if start and not section]
    return {names[start:].partition(b"\0")[0].decode() for start in starts}


class OnArm:
    def __init__(self, emulator):
        self.emulator, self.kernels, self.with_sdot = emulator, 0, 0

    def install(self):
        assert "mxarray.primitives.backends.cpu" not in sys.modules, (
            "the backend has already seen the real CPU"
        )
        emulator = self.emulator
        features = {"neon": True, "fp-armv8": True, "dotprod": emulator.has_dot_product}
        llvm.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
        llvm.get_host_cpu_name = lambda: emulator.cpu
        llvm.get_host_cpu_features = lambda: llvm.FeatureMap(features)
        llvm.create_mcjit_compiler = functools.partial(llvm.create_mcjit_compiler, use_lmm=True)  # as on Arm
        for name, address in emulator.functions.items():
            llvm.add_symbol(name, address)

        from mxarray.primitives.backends.cpu.jit import compiler, launch

        compiler._cached_object = functools.partial(self._checked, compiler._cached_object)
        work = functools.partial(emulator.call, compiler.load(launch.worker_source()))
        launch.worker = lambda: work
        # The emulator has one thread, so it claims every run of tasks.
        launch._openmp = lambda: lambda work, address, threads, flags: work(address)

    def _checked(self, compile, text):
        code = compile(text)
        if strangers := undefined_symbols(code) - set(FUNCTIONS):
            raise ArmFault(f"a kernel calls {sorted(strangers)}, which not every system has")
        self.kernels += 1
        self.with_sdot += "neon.sdot" in text
        return code

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not self.emulator.calls:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(
            f"qemu's {self.emulator.cpu} ran {self.emulator.calls} launches of {self.kernels} kernels, "
            f"{self.with_sdot} of them with sdot"
        )
