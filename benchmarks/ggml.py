"""MXFP4 experts against ggml's repacked product, which is what llama.cpp runs on a CPU.

It needs `pip install --no-binary llama-cpp-python -e '.[ggml]'`, which builds ggml for this CPU.
"""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.core import packing

_TARGETS = {mx.mxfp4: 1.0, mx.mxint8: 1.0, mx.mxfp8: 1.5}
_FLOAT32, _INT32, _MXFP4 = 0, 26, 39  # in `enum ggml_type`
_QUIET = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda level, text, data: None)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The type of each function's result, and then those of its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "mul_mat_id": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_free": (None, c_void_p),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "cpu_has_avx2": (c_int,),
    "cpu_has_dotprod": (c_int,),
}


class _Library:
    """ggml's functions, without their prefix. Those of the base library come with the CPU's."""

    def __init__(self, folder: Path) -> None:
        suffix = "dylib" if sys.platform == "darwin" else "so"
        library = ctypes.CDLL(str(folder / f"libggml-cpu.{suffix}"))
        self._functions = {name: library[f"ggml_{name}"] for name in _SIGNATURES}
        for name, (result, *arguments) in _SIGNATURES.items():
            self._functions[name].restype, self._functions[name].argtypes = result, arguments
        self.log_set(_QUIET, None)  # it would report each tensor that it repacks

    def __getattr__(self, name: str) -> Any:
        return self._functions[name]


def _blocks(w: mx.QuantizedTensor) -> torch.Tensor:
    """ggml's block is its scale and 16 bytes, of which byte `i` has codes `i` and `i + 16`."""
    halves = packing.unpack(w.data, 4, w.shape[-1]).unflatten(-1, (-1, 2, 16))
    return torch.cat([w.scales[..., None], halves[..., 0, :] + 16 * halves[..., 1, :]], -1)


class _Product(NamedTuple):
    run: Callable[[], None]
    """Quantizes float32 tokens to INT8 blocks, and multiplies."""
    result: torch.Tensor


class _Experts:
    """Weights `[G, N, K]` in ggml's `CPU_REPACK` buffer. `stack` frees all that they allocate."""

    def __init__(self, ggml: _Library, w: mx.QuantizedTensor, stack: contextlib.ExitStack) -> None:
        if not (ggml.cpu_has_avx2() or ggml.cpu_has_dotprod()):
            raise RuntimeError("This ggml was built without vector kernels, so it cannot repack MXFP4.")
        self._ggml, self._stack, self._width = ggml, stack, w.shape[1]
        self._backend = ggml.backend_cpu_init()
        stack.callback(ggml.backend_free, self._backend)
        ggml.backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        blocks = _blocks(w)
        self._stacked, self._matrices = self._repacked(blocks), [self._repacked(one[None]) for one in blocks]

    def _repacking_buffer_type(self) -> int:
        ggml, name = self._ggml, b"ggml_backend_dev_get_extra_bufts"
        address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), name)
        extra_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        for buffer_type in itertools.takewhile(bool, extra_types(ggml.backend_get_device(self._backend))):
            if ggml.backend_buft_name(buffer_type) == b"CPU_REPACK":
                return int(buffer_type)
        raise RuntimeError("This ggml was built without GGML_CPU_REPACK.")

    @contextlib.contextmanager
    def _context(self, buffer_type: int) -> Iterator[int]:
        """Its tensors get their memory when the block ends."""
        ggml = self._ggml
        context = ggml.init(_InitParams(1 << 18, None, True))
        self._stack.callback(ggml.free, context)
        yield context
        buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        self._stack.callback(ggml.backend_buffer_free, buffer)

    def _tensor(self, values: torch.Tensor, kind: int, shape: Sequence[int], buffer_type: int) -> int:
        with self._context(buffer_type) as context:
            tensor: int = self._ggml.new_tensor_3d(context, kind, *shape[::-1])
        values = values.contiguous()
        self._ggml.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)
        return tensor

    def _repacked(self, blocks: torch.Tensor) -> int:
        shape = *blocks.shape[:2], blocks.shape[2] * 32
        tensor = self._tensor(blocks, _MXFP4, shape, self._repacking_buffer_type())
        if ctypes.string_at(self._ggml.get_data(tensor), blocks.nbytes) == blocks.numpy().tobytes():
            raise RuntimeError("ggml left the weights in their order, so it would not run its best kernel.")
        return tensor

    def _plain(self, values: torch.Tensor, kind: int = _FLOAT32) -> int:
        return self._tensor(values, kind, values.shape, self._ggml.backend_cpu_buffer_type())

    def _graph(self, operator: Callable[..., int], calls: list[tuple[int, ...]], rows: int) -> _Product:
        """The result has the `rows` of each call in turn."""
        ggml = self._ggml
        with self._context(ggml.backend_cpu_buffer_type()) as context:
            graph, nodes = ggml.new_graph(context), [operator(context, *operands) for operands in calls]
            for node in nodes:
                ggml.build_forward_expand(graph, node)

        def run() -> None:
            if status := ggml.backend_graph_compute(self._backend, graph):
                raise RuntimeError(f"ggml failed with status {status}.")

        run()
        result = torch.empty(len(nodes), rows, self._width)
        for node, part in zip(nodes, result, strict=True):
            ggml.backend_tensor_get(node, part.data_ptr(), 0, part.nbytes)
        return _Product(run, result)

    def products(self, x: torch.Tensor) -> dict[str, _Product]:
        """Both ways from tokens `[G, T, K]` to `[G, T, N]`. Only `mul_mat` decodes once for four tokens."""
        experts, tokens, _ = x.shape
        # Each of ggml's tokens has a row for every expert, which lets its threads share the quantizing.
        choices = torch.arange(experts, dtype=torch.int32).expand(1, tokens, experts)
        operands = self._stacked, self._plain(x.transpose(0, 1)), self._plain(choices, _INT32)
        run, result = self._graph(self._ggml.mul_mat_id, [operands], tokens * experts)
        pairs = zip(self._matrices, x, strict=True)
        return {
            "mul_mat_id": _Product(run, result.view(tokens, experts, -1).transpose(0, 1)),
            "mul_mat": self._graph(self._ggml.mul_mat, [(w, self._plain(a[None])) for w, a in pairs], tokens),
        }


def _ours(x: torch.Tensor, format: mx.Format, w: mx.QuantizedTensor, groups: mx.Groups) -> torch.Tensor:
    return mx.grouped_matmul(mx.quantize(x, format), w, groups)


def _row(theirs: _Experts, w: mx.QuantizedTensor, tokens: int, options: harness.Options) -> list[str]:
    experts, depth, _ = w.shape
    x, groups = torch.randn(experts * tokens, depth), mx.Groups.from_counts([tokens] * experts)
    expected, products = _ours(x, mx.mxint8, w, groups), theirs.products(x.view(experts, tokens, depth))
    for name, product in products.items():
        # The two choose their INT8 scales differently, and so differ by about 1%.
        if not (error := (product.result.flatten(0, 1) - expected).norm() / expected.norm()) < 0.02:
            raise RuntimeError(f"The result of ggml's {name} differs from ours by {error:.1%}.")
    cells, baselines = [], {name: product.run for name, product in products.items()}
    for format, target in _TARGETS.items():
        # One format at a time, so that none finds weights in the cache that another has just read.
        seconds = options.time(**baselines, ours=functools.partial(_ours, x, format, w, groups))
        best = min(baselines, key=seconds.__getitem__)
        cells.append(harness.at_most(seconds["ours"] / seconds[best], target))
    return [str(tokens), *(harness.milliseconds(seconds[name]) for name in baselines), *cells]


def measure(options: harness.Options) -> harness.Report:
    experts, width, depth = 2 if options.tiny else 24, options.size(1536), options.size(2560)
    title = f"{experts} MXFP4 experts of {width}x{depth}: time over ggml's faster product, by activations"
    header = ["tokens per expert", "mul_mat_id", "mul_mat", *map(str, _TARGETS)]
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        return harness.Report(f"{title}\nNot measured: install the `ggml` extra.", header, [])
    torch.manual_seed(0)
    w = mx.quantize(torch.randn(experts, width, depth), mx.mxfp4)
    with contextlib.ExitStack() as stack:
        theirs = _Experts(_Library(Path(package.origin).parent / "lib"), w, stack)
        return harness.Report(title, header, [_row(theirs, w.mT, tokens, options) for tokens in (1, 4, 32)])


if __name__ == "__main__":
    harness.main(measure)
