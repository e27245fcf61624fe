"""Planted faults, which show that Arm code is what runs and that its mistakes are seen."""

import ctypes
import mmap
from pathlib import Path

import numpy as np
import pytest
import torch

import mxarray as mx
from mxarray.primitives.backends.cpu.jit import compiler, integers, launch
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I32, call
from tests.arm.emulator import ArmFault

NOP = 0xD503201F


def run(k, *arguments):
    launch.launch([(compiler.load(k.finish()), arguments)], 1, 1)


def is_code(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access = line.split()[:2]
        if address in range(*(int(edge, 16) for edge in span.split("-"))):
            return "x" in access
    return False


def without_multiplications(code):
    """A NOP for each `fmul` of four floats, by a vector or by one lane."""
    words = np.frombuffer(code, np.uint32).copy()
    words[(words & 0xFFE0FC00 == 0x6E20DC00) | (words & 0xFFC0F400 == 0x4F809000)] = NOP
    return words.tobytes()


def test_removing_an_arm_instruction_changes_the_result_of_a_public_call(emulator, monkeypatch):
    q, read = mx.quantize(torch.randn(64, 256), mx.per_tensor(mx.int8)), emulator._read_page
    with mx.backend("reference"):
        expected = mx.dequantize(q)
    assert torch.equal(mx.dequantize(q), expected)

    def damaged(address):
        return without_multiplications(read(address)) if is_code(address) else read(address)

    monkeypatch.setattr(emulator, "_read_page", damaged)
    emulator.restart()
    try:
        assert torch.equal(mx.dequantize(q), q.data.view(torch.int8).float())  # the scale is not applied
    finally:
        emulator.restart()


def test_floats_behave_as_on_arm():
    """The NaN of 0 / 0 is negative on x86."""
    x, k = torch.zeros(4), Kernel()
    address = k.argument()
    k.store(address, k.load(address, F32, 4) / k.load(address, F32, 4))
    run(k, x.data_ptr())
    assert x.view(torch.int32).tolist() == [0x7FC00000] * 4


def test_sdot_runs_only_on_a_cpu_that_has_it(emulator, monkeypatch):
    assert compiler.host().has("dotprod") == emulator.has_dot_product
    target = compiler.host()._replace(features="+neon,+dotprod")
    monkeypatch.setattr(compiler, "host", lambda: target)
    x, sums, k = torch.arange(-8, 8, dtype=torch.int8), torch.zeros(4, dtype=torch.int32), Kernel()
    a = k.load(k.argument(), I8, 16)
    k.store(k.argument(), integers.plus_byte_quads(target, k.constant(I32, 0, 4), a, a))
    if emulator.has_dot_product:
        run(k, x.data_ptr(), sums.data_ptr())
        assert sums.tolist() == x.int().square().view(4, 4).sum(1).tolist()
    else:
        with pytest.raises(ArmFault, match="status -4"):
            run(k, x.data_ptr(), sums.data_ptr())


def test_a_read_past_a_buffer_is_a_fault():
    area = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    end, k = area.data_ptr() + mmap.PAGESIZE, Kernel()
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
    k.store(k.argument(), k.load(k.argument(), I8, 16))
    with pytest.raises(ArmFault, match=f"touched {end:#x}"):
        run(k, area.data_ptr(), end - 15)


def test_a_kernel_may_not_need_more_stack_than_a_small_thread_has():
    k, x = Kernel(), torch.zeros(8, dtype=torch.uint8)
    buffer, address, size = k.buffer(512 << 10), k.argument(), k.argument()
    k.clear(buffer, size)
    k.store(address, k.load(buffer, I8, 8))
    with pytest.raises(ArmFault, match="its stack"):
        run(k, x.data_ptr(), 512 << 10)


def test_a_kernel_may_not_call_a_library():
    k = Kernel()
    call(k.builder, "rand", I32)
    with pytest.raises(ArmFault, match="rand"):
        run(k)
