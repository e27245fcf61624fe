"""What macOS and Windows lack, removed one piece at a time. Only speed may suffer."""

import ctypes
import mmap
import os
import platform
import threading
import types

import pytest
import torch
from llvmlite import binding as llvm

import mxarray as mx
from mxarray.core.torch_internals import _public_empty_on_cpu, empty_on_cpu
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler, launch, own_threads
from tests.helpers import run_python


def check_against_the_reference():
    """Large enough for threads and the pool, and ragged, so that kernels call the C library."""
    x, before = torch.randn(530, 517), torch.get_num_threads()
    w = mx.quantize(torch.randn(512, 512), mx.mxfp4).mT

    def run():
        q = mx.quantize(x, mx.mxfp4)
        return [q.data, q.scales, mx.dequantize(q)], mx.matmul(mx.quantize(x[:1, :512], mx.mxfp4), w)

    with mx.backend("reference"):
        expected = run()
    torch.set_num_threads(3)
    try:
        with mx.backend("cpu"):
            found = run()
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, found[0], expected[0]))
    torch.testing.assert_close(found[1], expected[1], rtol=1e-5, atol=1e-4)


@pytest.fixture
def no_openmp(monkeypatch):
    pool = own_threads._Pool()
    monkeypatch.setattr(launch, "_openmp", lambda: None)
    monkeypatch.setattr(own_threads, "_pool", lambda process: pool)


def test_without_openmp_threads_are_started_once(no_openmp):
    before = set(threading.enumerate())
    check_against_the_reference()
    assert len(set(threading.enumerate()) - before) == 2


def test_without_any_threads(no_openmp, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check_against_the_reference()


def test_own_threads_share_a_job_and_end_before_the_launch_does():
    caller, together, finished = threading.get_ident(), threading.Barrier(3, timeout=30), []

    def work(address):
        together.wait()
        if threading.get_ident() != caller:
            threading.Event().wait(0.02)
        finished.append(address)

    own_threads.run(work, 7, 3)
    assert finished == [7, 7, 7]


def test_a_busy_thread_neither_delays_a_job_nor_enters_it_later():
    pool, calls = own_threads._Pool(), []
    both_busy, go_on = threading.Barrier(3, timeout=30), threading.Event()
    other = threading.Thread(target=pool.run, args=(lambda _: (both_busy.wait(), go_on.wait(30)), 0, 2))
    other.start()
    both_busy.wait()
    pool.run(calls.append, 1, 2)
    go_on.set()
    other.join()
    together = threading.Barrier(2, timeout=30)
    pool.run(lambda _: together.wait(), 2, 2)  # by now the helper has seen the earlier request
    assert calls == [1]


def test_a_forked_child_starts_its_own_threads(monkeypatch):
    parents = own_threads._pool(os.getpid())
    monkeypatch.setattr(own_threads, "os", types.SimpleNamespace(getpid=lambda: -1))
    own_threads.run(lambda _: None, 0, 2)
    assert own_threads._pool(-1) is not parents and own_threads._pool(-1)._size == 1


@pytest.mark.parametrize("error", [AttributeError, OSError], ids=["absent", "refused"])
def test_without_madvise_surplus_memory_is_unmapped(error, monkeypatch):
    class Block(mmap.mmap):
        def madvise(self, advice):
            raise error

    for name, value in (("_MOST_IDLE", 2 << 20), ("_idle", []), ("_offered", [])):
        monkeypatch.setattr(memory, name, value)
    monkeypatch.setattr(mmap, "mmap", Block)
    check_against_the_reference()
    assert [type(block) for block in memory._idle] == [Block] and not memory._offered


def test_without_torchs_private_allocator():
    with torch.device("meta"):
        made = [empty((3, 5), (5, 1), torch.bfloat16) for empty in (_public_empty_on_cpu, empty_on_cpu)]
    assert [(t.shape, t.stride(), t.dtype, t.is_cpu) for t in made] == [
        ((3, 5), (5, 1), torch.bfloat16, True)
    ] * 2


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1 << 20, 0), (2, 3, 4), (600, 1, 500)])
def test_buffers_are_laid_out_as_torchs_are(shape):
    found, expected = memory.empty(torch.Size(shape), torch.float32), torch.empty(shape)
    assert (found.shape, found.stride(), found._is_view()) == (expected.shape, expected.stride(), False)


@pytest.mark.parametrize(
    ("triple", "cpu", "library", "has_sdot"),
    [
        ("arm64-apple-darwin24.0.0", "apple-m1", {}, True),
        ("aarch64-unknown-linux-gnu", "neoverse-v2", {"getauxval": lambda kind: 0x1000FF}, True),
        ("aarch64-unknown-linux-gnu", "cortex-a72", {"getauxval": lambda kind: 0xFF}, False),
        ("aarch64-pc-windows-msvc", "generic", {}, False),
    ],
)
def test_arm_cpus_are_described_without_llvms_list_of_features(triple, cpu, library, has_sdot, monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: types.SimpleNamespace(**library))
    target = compiler.host.__wrapped__()
    assert target.has("dotprod") == has_sdot and "-sve" in target.features.split(",")
    assert compiler.object_code(launch.worker_source(), target)


def test_a_ban_on_executable_memory_is_a_reason_to_refuse(monkeypatch):
    def forbid():
        raise PermissionError

    assert compiler.refusal() is None
    monkeypatch.setattr(llvm, "check_jit_execution", forbid)
    assert "executable" in compiler.refusal()


AS_ON_WINDOWS = '''
import ctypes, mmap, os, torch
from llvmlite import binding as llvm

del os.fork, os.register_at_fork
for name in [name for name in dir(mmap) if name.startswith(("MADV_", "MAP_", "PROT_"))]:
    delattr(mmap, name)
library, ctypes.CDLL = ctypes.CDLL(None), lambda *names, **options: object()  # no OpenMP entry
llvm.get_process_triple = lambda: "x86_64-pc-windows-msvc"

from mxarray.primitives.backends.cpu.jit import compiler, launch

def adapter(outer, inner, function):
    """Calls a function that follows the other calling convention."""
    arguments = "i64 %a, i64 %b, i64 %c"
    body = f"%r = call {inner} i64 inttoptr (i64 {function} to ptr)({arguments}) ret i64 %r"
    return compiler.load(f"define {outer} i64 @kernel({arguments}) nounwind {{ {body} }}")

for name in ("memcpy", "memmove", "memset"):
    llvm.add_symbol(name, adapter("", "x86_64_sysvcc", ctypes.cast(library[name], ctypes.c_void_p).value))
llvm.add_symbol("__chkstk", compiler.load("define void @kernel() nounwind { ret void }"))  # from ntdll
entry = adapter("x86_64_sysvcc", "", compiler.load(launch.worker_source()))
launch.worker = lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)

from tests.cpu.test_portability import check_against_the_reference
check_against_the_reference()
assert launch._openmp() is None and "windows" in compiler.host().triple
'''


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_code_for_windows_runs_without_fork_madvise_or_openmp(tmp_path):
    run_python(AS_ON_WINDOWS, MXARRAY_CACHE_DIR=str(tmp_path))
