"""Products of many small matrices. A Python step for each would cost more than its product."""

import math

import torch

from mxarray.core.tensor import Operand, QuantizedTensor, map_parts, stored
from mxarray.primitives.backends.cpu import gemm
from mxarray.primitives.backends.cpu.decode import dequantize
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import stacks as kernel

_ELEMENTS_AT_ONCE = 1 << 22
_WIDEST = 256


def _values(operand: Operand) -> torch.Tensor:
    """A flat stack, in float32."""
    if isinstance(operand, QuantizedTensor):
        values = dequantize(stored(operand), torch.float32)
        operand = values.mT if operand.transposed else values
    return operand.float().resolve_neg().reshape(math.prod(operand.shape[:-2]), *operand.shape[-2:])


def _some(operand: Operand, matrices: torch.Tensor) -> Operand:
    if not (batch := operand.shape[:-2]):
        return operand

    def pick(part: torch.Tensor) -> torch.Tensor:
        return part[torch.unravel_index(matrices, batch)]

    if not isinstance(operand, QuantizedTensor):
        return pick(operand)
    picked = map_parts(pick, stored(operand))
    return picked.mT if operand.transposed else picked


def _multiply(
    out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, of_a: torch.Tensor, of_b: torch.Tensor
) -> None:
    """`out = a[of_a] @ b[of_b]`. The kernel serves shapes at which a BLAS spends much of its time packing."""
    (count, height, width), depth = out.shape, a.shape[-1]
    fits = width % kernel.LANES == 0 and width <= _WIDEST and depth > 0 and a.data_ptr() and b.data_ptr()
    if not (fits and out.dtype == torch.float32 and compiler.host().has("avx512f")):
        a, b = (x if len(x) in (1, count) else x[numbers] for x, numbers in ((a, of_a), (b, of_b)))
        out.copy_(gemm.torch_product(a, b))
        return
    b, bands = b.contiguous(), -(-height // kernel.BAND)
    vectors = next(n for n in (4, 3, 2, 1) if width % (n * kernel.LANES) == 0)
    addresses = b.data_ptr(), of_a.data_ptr(), of_b.data_ptr(), out.data_ptr()
    arguments = (
        a.data_ptr(),
        *(4 * stride for stride in a.stride()),
        *addresses,
        height,
        depth,
        width,
        bands,
    )
    launch([(compiler.kernel(kernel.source, vectors), arguments)], count * bands, out.numel() * depth // 16)


def fill(
    out: torch.Tensor,
    a: Operand,
    b: Operand,
    of_a: torch.Tensor,
    of_b: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    """`out[n] = a[of_a[n]] @ b[of_b[n]] + bias[n]`, where the numbers count an operand's matrices."""
    size = max(math.prod(x.shape[-2:]) for x in (out, a, b))
    step = _ELEMENTS_AT_ONCE // size
    for start in range(0, len(out), step):
        some = slice(start, start + step)
        target = out[some] if bias is None else torch.empty_like(out[some], dtype=torch.float32)
        if step >= len(out):
            _multiply(target, _values(a), _values(b), of_a.contiguous(), of_b.contiguous())
        else:
            left, right = _values(_some(a, of_a[some])), _values(_some(b, of_b[some]))
            each = torch.arange(len(target), device="cpu")
            _multiply(target, left, right, each % len(left), each % len(right))
        if bias is not None:
            out[some] = target + bias[some]
