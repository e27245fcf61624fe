"""What is particular to the generated kernels: targets, threads, the cache and memory bounds."""

import ctypes
import mmap
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mxarray as mx
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler, launch
from mxarray.primitives.backends.cpu.kernels import (
    choose,
    decode,
    encode,
    few_rows,
    measure,
    quantize,
    rotate,
)
from mxarray.primitives.backends.cpu.kernels.shares import Weight
from mxarray.primitives.backends.cpu.kernels.tiles import Spans
from mxarray.primitives.memory import release_memory
from tests.helpers import dirty_allocator, run_python

AGREE = """
import torch, mxarray as mx
torch.manual_seed(0)
x = (torch.randn(300, 517) * 2.0 ** torch.randint(-20, 12, (300, 1))).to(torch.{dtype})
def run():
    results = mx.quantize_many(x, [(f, axis) for f in {formats} for axis in (-1, -2)])
    return [t for q in results for t in (q.data, q.scales, mx.dequantize(q))]
with mx.backend("reference"):
    expected = run()
with mx.backend("cpu"):
    assert all(map(torch.equal, run(), expected))
"""


@pytest.mark.slow
def test_bytes_are_equal_without_avx512():
    code = AGREE.format(dtype="float16", formats="(mx.mxfp8, mx.mxfp6_e3m2, mx.mxfp4, mx.mxint8)")
    code += "from mxarray.primitives.backends.cpu.jit.compiler import host\nassert not host().has('avx512f')"
    run_python(code, ATEN_CPU_CAPABILITY="avx2")


@pytest.mark.slow
def test_integer_sums_are_exact_when_only_onednn_is_held_to_avx2():
    code = """
import torch, mxarray as mx
q = mx.quantize(torch.ones(64, 64), mx.per_axis(mx.int8))
assert (mx.matmul(q, q.mT, out_dtype=torch.int32) == 64 * 127**2).all()
"""
    run_python(code, ONEDNN_MAX_CPU_ISA="AVX2")


def every_portable_source(format, axis, dtype):
    encoding, spans = Encoding(format, axis, "round_up", "nearest"), Spans(*(1, format.run)[:: 2 * axis + 3])
    yield quantize.source(encoding, dtype)
    yield decode.source(format, spans, 32, False, format.is_two_level, dtype, False)
    if dtype == torch.float16:
        yield measure.source(spans, "size", dtype)
        yield choose.source(encoding)
        yield encode.source(encoding._replace(rounding="stochastic"), spans, dtype)
        yield rotate.source(16, axis, False, dtype)
    elif few_rows.decodes(format.grid):
        yield few_rows.source(Weight(format, spans, axis == -1, format.is_two_level, False), dtype)


@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp6_e2m3, mx.nvfp4], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_kernels_compile_for_aarch64(format, axis, dtype, monkeypatch):
    target = compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    monkeypatch.setattr(compiler, "host", lambda: target)
    for text in every_portable_source(format, axis, dtype):
        code = compiler.object_code(text, target)
        assert code[:4] == b"\x7fELF" and code[18] == 183  # e_machine
        assert b"hfsf" not in code and b"sfhf" not in code  # no software conversion of half precision


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    text = launch.worker_source()
    monkeypatch.setenv("MXARRAY_CACHE_DIR", str(tmp_path))
    code = compiler._cached_object(text)
    (path,) = tmp_path.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "object_code")
        assert compiler._cached_object(text) == code
    path.write_bytes(path.read_bytes()[:100])
    assert compiler._cached_object(text) == code
    monkeypatch.setenv("MXARRAY_CACHE_DIR", str(path / "below a file"))
    assert compiler._cached_object(text) == code


@pytest.mark.parametrize("failure", ["write", "rename"])
def test_a_failed_write_to_the_cache_leaves_no_file(failure, tmp_path, monkeypatch):
    text, limits = launch.worker_source(), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setenv("MXARRAY_CACHE_DIR", str(tmp_path))
    code = compiler._cached_object(text)
    (path,) = tmp_path.iterdir()
    path.unlink()
    if failure == "rename":
        path.mkdir()
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        found = compiler._cached_object(text)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == code
    assert list(tmp_path.iterdir()) == ([path] if failure == "rename" else [])


FORK = """
import os, signal, sys, traceback, warnings, torch
torch.set_num_threads(2)
x = torch.randn(1024, 1024)
x.exp()

def work():
    import mxarray as mx
    q = mx.quantize(x, mx.mxfp8, smooth=torch.ones(1024))
    y = mx.matmul(q, mx.quantize(x[:256].mT, mx.nvfp4, -2))
    return int(q.data.numpy().sum()), round(float(y[0, 0]), 2)

def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.slow
def test_a_forked_child_keeps_all_its_threads():
    run_python(f"""{FORK}
import mxarray
warnings.simplefilter("error", RuntimeWarning)

def check(expected=None):
    assert expected in (None, work()) and x.exp().isfinite().all() and torch.get_num_threads() == 2

assert "mxarray.primitives.backends.cpu" not in sys.modules
in_child(lambda: (check(), in_child(check)))
expected = work()
in_child(lambda: check(expected))
check(expected)
""")


@pytest.mark.slow
def test_a_child_that_is_first_to_import_mxarray_finishes_and_warns():
    run_python(f"""{FORK}
def check():
    with warnings.catch_warnings(record=True) as caught:
        work()
    assert any("Import mxarray before forking" in str(warning.message) for warning in caught)
    assert torch.get_num_threads() == 2
    in_child(work)

in_child(check)
""")


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.slow
def test_results_do_not_depend_on_the_thread_count(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(launch, "_openmp", lambda: None)
    x, groups, before = torch.randn(700, 9000), mx.Groups.from_counts([1, 0, 650]), torch.get_num_threads()

    def run():
        results = mx.quantize_many(x, [(mx.mxfp4, -1), (mx.mxfp8, -2)], groups=groups)
        return [t for q in results for t in (q.data, q.scales, mx.dequantize(q))]

    with mx.backend("reference"):
        expected = run()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert all(map(torch.equal, run(), expected))
    finally:
        torch.set_num_threads(before)


def test_calls_from_several_threads_do_not_share_scratch_space():
    inputs = [(torch.randn(200, 256), torch.randn(2, 256, 300)) for _ in range(4)]

    def run(pair):
        return mx.project(pair[0].bfloat16(), pair[1], mx.Groups.from_counts([90, 110]))

    expected = list(map(run, inputs))
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(run, inputs * 5), expected * 5, strict=True):
            torch.testing.assert_close(got, want)


def fenced(shape, dtype, at_end):
    """A tensor with an inaccessible page right after it, or right before it."""
    size, page = torch.Size(shape).numel() * dtype.itemsize, mmap.PAGESIZE
    body = -(-size // page) * page
    area = torch.frombuffer(mmap.mmap(-1, body + 2 * page), dtype=torch.uint8).fill_(0xFF)
    for offset in (0, page + body):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(area.data_ptr() + offset), page, 0) == 0
    start = page + (body - size if at_end else 0)
    return area[start : start + size].view(dtype).view(shape)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("format", [mx.mxfp8, mx.mxfp6_e3m2, mx.mxfp4])
def test_kernels_stay_inside_their_buffers(format, at_end, monkeypatch):
    monkeypatch.setattr(memory, "allocator", lambda shape, dtype: lambda: fenced(shape, dtype, at_end))
    monkeypatch.setattr(memory, "_scratch", memory._Scratch())
    for rows, columns in [(1, 1), (3, 31), (33, 33), (65, 4099)]:
        x = fenced((rows, columns), torch.bfloat16, at_end).normal_()
        for groups in (None, mx.Groups.from_counts([rows // 2, 0, rows // 3])):
            requests = [(format, -1), (format, -2)]
            with mx.backend("reference"):
                expected = [mx.dequantize(q) for q in mx.quantize_many(x, requests, groups=groups)]
            found = [mx.dequantize(q) for q in mx.quantize_many(x, requests, groups=groups)]
            assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(("width", "is_shared"), [(64, False), (1024, True)])
def test_one_token_uses_all_threads_unless_the_weight_is_small(width, is_shared, monkeypatch):
    a, w, teams = *(mx.quantize(torch.randn(rows, width), mx.mxfp4) for rows in (1, width)), []

    def parallel(work, address, threads, flags):
        teams.append(threads)
        work(address)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(launch, "_openmp", lambda: parallel)
    mx.matmul(a, w.mT)
    assert set(teams) == ({2} if is_shared else set())


def test_a_block_that_fits_no_vector_falls_back_or_raises():
    x, format = torch.randn(4, 20), mx.Format(mx.e4m3, 5)
    with mx.backend("cpu"), pytest.raises(mx.CapabilityError, match="multiple of 8"):
        mx.quantize(x, format)
    with pytest.warns(mx.FallbackWarning, match="multiple of 8"):
        assert mx.quantize(x, format).scales.shape == (4, 4)


def test_memory_is_reused_only_when_nothing_refers_to_it():
    first = memory.empty((3 << 20,), torch.uint8)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    second = memory.empty((3 << 20,), torch.uint8)
    assert second.data_ptr() != address
    del view
    assert memory.empty((3 << 18,), torch.float32).data_ptr() == address


def test_memory_beyond_the_idle_limit_is_reused_but_never_adds_to_the_peak(monkeypatch):
    for name, value in (("_MOST_IDLE", 4 << 20), ("_idle", []), ("_offered", [])):
        monkeypatch.setattr(memory, name, value)
    buffers = [memory.empty((4 << 20,), torch.uint8).fill_(1) for _ in range(3)]
    addresses = {buffer.data_ptr() for buffer in buffers}
    buffers.clear()
    assert (len(memory._idle), len(memory._offered)) == (1, 2)
    buffers += [memory.empty((4 << 20,), torch.uint8).fill_(2) for _ in range(3)]
    assert {buffer.data_ptr() for buffer in buffers} == addresses
    assert all(buffer.eq(2).all() for buffer in buffers)
    buffers.clear()
    larger = memory.empty((8 << 20,), torch.uint8)
    assert larger.nbytes == 8 << 20 and not memory._offered


def test_dirty_allocator_reaches_the_pool_and_the_scratch_space():
    release_memory()
    memory.scratch("test", 4, 4, torch.float32).zero_()
    dirty_allocator(1 << 20)
    assert memory.empty([1 << 18], torch.float32).isnan().all()
    assert memory.scratch("test", 4, 4, torch.float32).isnan().all()


@pytest.mark.parametrize("recipe", ["mxfp8", "int8"])
def test_results_from_a_dirty_pool_are_zero_where_no_group_is(recipe):
    x, w, groups = (
        torch.randn(8192, 128),
        torch.randn(16, 128, 128),
        mx.Groups.from_counts([40, *[0] * 14, 3]),
    )
    dirty_allocator(x.nbytes, x.numel(), w.nbytes)
    y, pullback = mx.vjp(lambda x, w: mx.project(x, w, groups, getattr(mx.recipes, recipe)), x, w)
    dx, dw = pullback(torch.ones_like(y))
    assert not (y[43:].any() or dx[43:].any() or dw[1:-1].any())
    assert all(result.isfinite().all() for result in (y, dx, dw))


def test_release_memory_unmaps_all_but_what_is_in_use(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_IDLE", 4 << 20)
    blocks, take = [], memory._block

    def noted(size):
        blocks.append(weakref.ref(block := take(size)))
        return block

    release_memory()
    monkeypatch.setattr(memory, "_block", noted)
    live = memory.scratch("live", 1024, 1024, torch.uint8).fill_(7)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(lambda: memory.scratch("idle", 1024, 1024, torch.uint8).shape).result()
        assert len([memory.empty([4 << 20], torch.uint8) for _ in range(2)]) == 2
        assert [block() is not None for block in blocks] == [True] * 4
        release_memory()
        assert [block() is not None for block in blocks] == [True, False, False, False]
    assert live.eq(7).all()


@pytest.mark.slow
def test_release_memory_loads_no_backend():
    run_python("""
import sys
from mxarray.primitives.memory import release_memory
release_memory()
assert "mxarray.primitives.backends.cpu" not in sys.modules and "llvmlite" not in sys.modules
""")
