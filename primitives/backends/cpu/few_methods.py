"""Which kernels can multiply a few tokens per expert, and up to how many each of them is the fastest."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats.element import significant_bits
from mxarray.primitives.backends.cpu import gemm
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.kernels import bfloat16_dot, digits, few_rows, integer_dot, tokens
from mxarray.primitives.backends.cpu.kernels.shares import Weight

MOST_TOKENS = 128
"""No method takes more."""
_MOST_IN_BYTES, _MOST_IN_WORDS = 16, 12
_SMALLEST_FLOAT_WEIGHT = 1 << 14


class Problem(NamedTuple):
    tokens: tokens.Tokens
    weight: Weight
    depth: int
    width: int
    dtype: torch.dtype


class Kernels(NamedTuple):
    arrange: int
    multiply: int
    token_bytes: int
    """What one token takes once it is arranged."""
    most_tokens: int
    """Of one piece of a group."""


class Method(NamedTuple):
    most_tokens: int
    """The mean for each expert that has any, beyond which the general product wins."""
    kernels: Callable[[], Kernels]
    """Compiles them."""


def _suits_amx(problem: Problem) -> bool:
    """Whether the general product is likely to run on the matrix unit, and so to win sooner."""
    return gemm.has_amx() and problem.tokens not in (torch.float32, torch.float16)


def _record(problem: Problem) -> digits.Record | None:
    """How the integer kernel would read the tokens, if it takes the problem."""
    coded, weight, lanes = problem.tokens, problem.weight, integer_dot.lanes(compiler.host())
    if not isinstance(coded, tokens.Coded) or not integer_dot.decodes(weight.format.grid):
        return None
    along, across = weight.spans[::-1] if weight.transposed else weight.spans
    segment = math.gcd(32, problem.depth, along or 0, coded.spans.columns or 0)
    if segment < 16 or (planes := digits.of(coded.format.grid)) is None:
        return None
    if not weight.transposed:
        return digits.Record(planes, segment, 1) if across == 1 and problem.width % (8 * lanes) == 0 else None
    if across not in (1, None) and across % lanes:
        return None
    record = digits.Record(planes, segment, lanes)
    return record if along is None or along % record.length == 0 or record.length % along == 0 else None


def _integers(problem: Problem) -> Method | None:
    if (record := _record(problem)) is None:
        return None

    def kernels() -> Kernels:
        host, is_ragged = compiler.host(), problem.depth % record.length > 0
        return Kernels(
            compiler.kernel(digits.source, problem.tokens, record, host),
            compiler.kernel(integer_dot.source, problem.weight, record, is_ragged, problem.dtype, host),
            -(-problem.depth // record.length) * record.size,
            integer_dot.MOST_TOKENS,
        )

    in_words = 8 if _suits_amx(problem) else _MOST_IN_WORDS
    return Method(_MOST_IN_BYTES if record.digits.length == 1 else in_words, kernels)


@functools.cache
def most_bfloat16_tokens() -> int:
    """0 if this CPU cannot run that kernel. On one with AMX, another is faster at every count."""
    return MOST_TOKENS if compiler.host().has("avx512bf16") and not gemm.has_amx() else 0


def _fits_bfloat16(a: Operand, kind: tokens.Tokens) -> bool:
    """Whether `tokens.bfloat16_source` is exact."""
    if not isinstance(a, QuantizedTensor):
        return a.dtype == torch.bfloat16
    if not isinstance(kind, tokens.Coded):
        return a.format.fits_bfloat16 and a.global_scale is None and a.zero_point is None
    return significant_bits(a.format.grid) <= 8 if tokens.keeps_scale_apart(kind) else a.format.fits_bfloat16


def _bfloat16(a: Operand, w: QuantizedTensor, problem: Problem) -> Method | None:
    is_tiled = problem.depth % bfloat16_dot.TILE == problem.width % bfloat16_dot.TILE == 0
    if not (most_bfloat16_tokens() and is_tiled and w.axis == -2 and bfloat16_dot.takes(w.format)):
        return None

    def kernels() -> Kernels:
        return Kernels(
            compiler.kernel(tokens.bfloat16_source, problem.tokens),
            compiler.kernel(bfloat16_dot.source, problem.weight, problem.dtype),
            4 + 2 * problem.depth,
            bfloat16_dot.MOST_TOKENS,
        )

    fits = w.format.fits_bfloat16 and _fits_bfloat16(a, problem.tokens)
    return Method(most_bfloat16_tokens(), kernels) if fits else None


def _float32(problem: Problem) -> Method | None:
    weight, element = problem.weight, problem.weight.format.grid
    if not few_rows.decodes(element) or problem.depth * problem.width < _SMALLEST_FLOAT_WEIGHT:
        return None
    phases, span = few_rows.phases(element), weight.spans.columns
    chunk, length = few_rows.LANES * phases, problem.depth if weight.transposed else problem.width
    spans_fit = (
        span is None or span % chunk == 0 or (chunk % span == 0 and (span > 1 or not weight.transposed))
    )
    is_short = not weight.transposed or length <= few_rows.MOST_SCALES * (span or length)

    def kernels() -> Kernels:
        order = phases if weight.transposed else 1
        return Kernels(
            compiler.kernel(tokens.float32_source, problem.tokens, few_rows.gain(element), order),
            compiler.kernel(few_rows.source, weight, problem.dtype),
            4 * problem.depth,
            few_rows.MOST_TOKENS,
        )

    has_fast_gemm = problem.dtype == torch.bfloat16 and gemm.has_bfloat16_gemm()
    most = 4 if _suits_amx(problem) else 6 if has_fast_gemm else 10
    return Method(most, kernels) if spans_fit and is_short and length % chunk == 0 else None


def for_operands(a: Operand, w: QuantizedTensor, problem: Problem) -> Iterator[Method]:
    """The fastest first. Each takes more tokens than the one before."""
    most, methods = 0, [_integers(problem)]
    # Beyond its limit, tokens that fit in bytes belong to the packed integer GEMM.
    if methods[0] is None or methods[0].most_tokens < _MOST_IN_BYTES:
        methods += [_bfloat16(a, w, problem), _float32(problem)]
    for method in methods:
        if method is not None and method.most_tokens > most:
            most = method.most_tokens
            yield method
