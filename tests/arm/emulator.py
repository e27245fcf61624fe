"""An aarch64 process under qemu that calls functions on this process's memory. See runner.c."""

import ctypes
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

QEMU, COMPILER = "qemu-aarch64", "aarch64-linux-gnu-gcc"
PACKAGES = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
FUNCTIONS = ("memcpy", "memmove", "memset")
"""All that a kernel may call. Every system's C library has them."""

_PAGE = 4096
_DONE, _WANTS_DATA, _WANTS_CODE = range(3)
_STACK = 512 << 10  # that of a new thread on macOS, which is the smallest
_ROOM_TO_GROW = 16 << 30
_HWCAP_ASIMDDP = 1 << 20


class ArmFault(Exception):
    """A kernel crashed, or would have."""


def missing_programs():
    return [name for name in (QEMU, COMPILER) if shutil.which(name) is None]


def _mappings(process):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    # The stacks of all processes lie close together, and a kernel is never given an address on ours.
    spans = [line.split()[0] for line in lines if "[stack]" not in line and "[v" not in line]
    return [[int(edge, 16) for edge in span.split("-")] for span in spans]


def _may_collide(process):
    """Whether our memory could come to lie where that process has its own, which would never fault."""
    ours, theirs = np.array(_mappings("self"))[:, None], np.array(_mappings(process))
    return (
        (ours[..., 0] - _ROOM_TO_GROW < theirs[:, 1]) & (theirs[:, 0] < ours[..., 1] + _ROOM_TO_GROW)
    ).any()


def _page_at(address):
    return (ctypes.c_uint8 * _PAGE).from_address(address)


class Emulator:
    """`cpu` is a name that both qemu and LLVM know. An instruction that it lacks is a fault."""

    def __init__(self, cpu):
        self.cpu, self.calls, self._lock = cpu, 0, threading.Lock()
        self._folder, self._staging = tempfile.TemporaryDirectory(), os.memfd_create("page")
        self._program = Path(self._folder.name, "runner")
        source = Path(__file__).with_name("runner.c")
        apart = "-Wl,-Ttext-segment=0x4000000000"  # Python itself may lie at the usual address
        subprocess.run([COMPILER, "-O2", "-static", apart, source, "-o", self._program], check=True)
        self._start()

    def _start(self):
        command = [QEMU, "-cpu", self.cpu, "-s", str(_STACK), self._program]
        for _ in range(20):
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=self._folder.name
            )
            capabilities, *addresses = struct.unpack("4Q", self._receive(32))
            self.has_dot_product = bool(capabilities & _HWCAP_ASIMDDP)
            self.functions = dict(zip(FUNCTIONS, addresses, strict=True))
            if not _may_collide(self._process.pid):
                return
            self._stop()
        raise RuntimeError("qemu keeps using the addresses of this process. Is address randomization off?")

    def _stop(self):
        with self._process:
            self._process.kill()

    def restart(self):
        self._stop()
        self._start()

    def close(self):
        self._stop()
        self._folder.cleanup()
        os.close(self._staging)

    def _send(self, message):
        os.write(self._process.stdin.fileno(), message)

    def _receive(self, size):
        message = self._process.stdout.read(size)
        if len(message) < size:
            raise ArmFault(f"qemu ended with status {self._process.wait()}. -4 is an illegal instruction.")
        return message

    def _read_page(self, address):
        """Through a system call, for which a bad address is an error instead of a crash."""
        try:
            os.pwrite(self._staging, _page_at(address - address % _PAGE), 0)
        except (OSError, ValueError):
            raise ArmFault(f"a kernel touched {address:#x}, outside its buffers and its stack") from None
        return os.pread(self._staging, _PAGE, 0)

    def _serve(self):
        lent = []
        while (request := struct.unpack("2Q", self._receive(16)))[0] != _DONE:
            kind, address = request
            self._send(content := self._read_page(address))
            if kind == _WANTS_DATA:
                lent.append((address - address % _PAGE, content))
        for page, before in lent:
            if (after := self._receive(_PAGE)) != before:
                # Only the bytes that changed, since Python has gone on using the others.
                old, new = np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8)
                np.copyto(np.frombuffer(_page_at(page), np.uint8), new, where=new != old)

    def call(self, function, argument):
        with self._lock:
            self.calls += 1
            try:
                self._send(struct.pack("2Q", function, argument))
                self._serve()
            except BaseException:
                self.restart()
                raise
