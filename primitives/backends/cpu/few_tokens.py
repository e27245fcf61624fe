"""Products with few tokens per expert, for which decoding the weight into memory would cost too much.

A call makes two launches. The first reads the routing and arranges the tokens, and the second multiplies.
"""

import array
import ctypes
import math
from collections.abc import Callable

import torch

from mxarray.core.groups import Groups
from mxarray.core.layouts import ND
from mxarray.core.tensor import Operand, QuantizedTensor, geometry, stored
from mxarray.core.torch_internals import materialized
from mxarray.primitives import factors, layouts
from mxarray.primitives.backends.cpu import few_methods, memory
from mxarray.primitives.backends.cpu.decode import dequantize
from mxarray.primitives.backends.cpu.few_methods import Kernels, Problem
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.program import Job, Program, later
from mxarray.primitives.backends.cpu.kernels import codes, scales, shares, tokens
from mxarray.primitives.backends.cpu.kernels.tiles import MATRIX
from mxarray.primitives.backends.cpu.passes import spans_of

Attempt = Callable[[Operand, QuantizedTensor, Groups | None], torch.Tensor | None]
"""Gives None if the routing or the values of this call need the general product."""

_Parts = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""The data, the scales and the global scale, each contiguous in the stored orientation."""

_TASK_ELEMENTS, _TASK_TOKENS = 1 << 21, 16
_MOST_TASKS_PER_THREAD = 7  # with more, a thread would claim several at a time
_ARRANGING_COST = 8  # for each value of a token, in the elements that size a launch


def _stored_parts(q: QuantizedTensor) -> _Parts:
    plain = q if q.scale_layout == "plain" else layouts.with_scale_layout(q, "plain")
    scales = materialized(plain.scales.mT if q.transposed else plain.scales)
    return materialized(q.data), scales, None if q.global_scale is None else materialized(q.global_scale)


def _own_parts(q: QuantizedTensor) -> _Parts:
    return q.data, q.scales, None if q.global_scale is None else materialized(q.global_scale)


def _parts_like(q: QuantizedTensor) -> Callable[..., _Parts]:
    is_plain = q.scale_layout == "plain" and q.scales.dtype == torch.uint8
    is_ready = is_plain and q.data.is_contiguous() and stored(q).scales.is_contiguous()
    return _own_parts if is_ready else _stored_parts


def _float_parts(x: torch.Tensor) -> _Parts:
    return materialized(x), None, None


def _decoded_parts(q: QuantizedTensor) -> _Parts:
    values = dequantize(stored(q), torch.float32)
    return _float_parts(values.mT if q.transposed else values)


def _is_plain(q: QuantizedTensor) -> bool:
    return q.layout == ND and q.zero_point is None and codes.takes(q.format.grid) and scales.takes(q.format)


def _coded(a: Operand, is_grouped: bool) -> tokens.Coded | None:
    """None unless the kernels can read the codes of these tokens."""
    if not isinstance(a, QuantizedTensor) or a.transposed or not _is_plain(a):
        return None
    cover = geometry(a)
    spans, outer = spans_of(cover), None if a.global_scale is None else spans_of(cover.outer)
    fits = spans.rows in (1, None) and (spans.columns or 0) % tokens.LANES == 0
    fits = fits and outer in (None, (1, None), (None, None)) and (is_grouped or a.groups is None)
    return tokens.Coded(a.format, spans, outer, a.groups is not None) if fits else None


def _weight(w: QuantizedTensor) -> shares.Weight | None:
    if not _is_plain(w) or w.groups is not None:
        return None
    cover = geometry(stored(w))
    outer = None if w.global_scale is None else spans_of(cover.outer)
    is_whole, is_per_channel = outer == MATRIX, outer == ((1, None) if w.transposed else (None, 1))
    fits = outer is None or is_whole or is_per_channel
    return shares.Weight(w.format, spans_of(cover), w.transposed, is_whole, is_per_channel) if fits else None


def _program(a: Operand, w: QuantizedTensor, problem: Problem, kernels: Kernels) -> tuple[Program, int]:
    """Also gives the bytes of its workspace, which holds the arranged tokens and then the list of pieces."""
    count, group_count, depth, width = a.shape[0], math.prod(w.shape[:-2]), problem.depth, problem.width
    if isinstance(problem.tokens, tokens.Coded):
        assert isinstance(a, QuantizedTensor)
        row_bytes, scale_count = a.data.shape[-1], geometry(a).scale_shape[-1]
    else:
        row_bytes, scale_count = depth * problem.tokens.itemsize, 0
    x, x_scales, x_outer, data, w_scales, w_outer, ends, out, arranged, alarm, tasks = map(later, range(11))
    arranged_bytes = -(-count * kernels.token_bytes // 8) * 8
    pieces, most_pieces = arranged + arranged_bytes, group_count + count // kernels.most_tokens
    scale_rows, scale_columns = geometry(stored(w)).scale_shape[-2:]
    cutting = shares.Cutting(
        ends, group_count, pieces, kernels.most_tokens, out, width * problem.dtype.itemsize
    )
    arranging = tokens.Arguments(
        x, row_bytes, x_scales, scale_count, x_outer, ends, group_count, depth, count, arranged, alarm
    )
    multiplying = shares.Arguments(
        tokens=arranged,
        token_count=count,
        out=out,
        data=data,
        scales=w_scales,
        global_scales=w_outer,
        pieces=pieces,
        group_count=group_count,
        depth=depth,
        width=width,
        scale_rows=scale_rows,
        scale_columns=scale_columns,
        task_count=tasks,
        alarm=alarm,
    )
    first_steps = [(compiler.kernel(shares.cutting_source), cutting), (kernels.arrange, arranging)]
    jobs = [
        Job(first_steps, count, _ARRANGING_COST * count * depth),
        Job([(kernels.multiply, multiplying)], tasks, count * depth * width),
    ]
    return Program(jobs), arranged_bytes + 8 + most_pieces * shares.PIECE_BYTES


def _tasks_per_thread(count: int, problem: Problem) -> int:
    """More tasks even out the load, but each starts with a cold cache and cuts the rows of `[K, N]`."""
    by_work = count * problem.depth * problem.width // _TASK_ELEMENTS
    more = by_work if problem.weight.transposed else min(by_work, count // _TASK_TOKENS)
    return min(1 + more, _MOST_TASKS_PER_THREAD)


def _attempt(a: Operand, w: QuantizedTensor, problem: Problem, kernels: Kernels) -> Attempt:
    count, (program, workspace_bytes) = a.shape[0], _program(a, w, problem, kernels)
    token_parts: Callable[..., _Parts] = _float_parts
    if isinstance(a, QuantizedTensor):
        token_parts = _parts_like(a) if isinstance(problem.tokens, tokens.Coded) else _decoded_parts
    weight_parts, address, all_tokens = _parts_like(w), memory.address, array.array("q", [count])
    allocate = memory.allocator((count, problem.width), problem.dtype)
    tasks_per_thread = _tasks_per_thread(count, problem)

    def attempt(a: Operand, w: QuantizedTensor, groups: Groups | None) -> torch.Tensor | None:
        x, x_scales, x_outer = token_parts(a)
        data, w_scales, w_outer = weight_parts(w)
        ends = None if groups is None else groups.ends.contiguous()
        out, alarm = allocate(), ctypes.c_bool()
        workspace = memory.workspace("tokens", workspace_bytes)
        program(
            x.data_ptr(),
            address(x_scales),
            address(x_outer),
            data.data_ptr(),
            address(w_scales),
            address(w_outer),
            all_tokens.buffer_info()[0] if ends is None else ends.data_ptr(),
            out.data_ptr(),
            workspace.data_ptr(),
            ctypes.addressof(alarm),
            tasks_per_thread * torch.get_num_threads(),
        )
        return None if alarm.value else out

    return attempt


def plan(a: Operand, w: QuantizedTensor, dtype: torch.dtype) -> Attempt | None:
    """For `[T, K] x [G, K, N]` with groups, or `[T, K] x [K, N]`. See `products.plan`."""
    shape, count = w.shape, a.shape[0]
    group_count = math.prod(shape[:-2])
    if not dtype.is_floating_point or 0 in shape or not 0 < count <= few_methods.MOST_TOKENS * group_count:
        return None
    if (weight := _weight(w)) is None or factors.are_integers(a, w):
        return None
    floats = a.dtype if isinstance(a, torch.Tensor) else torch.float32
    problem = Problem(_coded(a, len(shape) == 3) or floats, weight, shape[-2], shape[-1], dtype)

    choices: list[tuple[int, Attempt]] = []
    for method in few_methods.for_operands(a, w, problem):
        if count <= method.most_tokens * group_count:
            choices.append((method.most_tokens, _attempt(a, w, problem, method.kernels())))
        if count <= method.most_tokens:
            break
    if not choices:
        return None
    if count <= choices[0][0]:
        return choices[0][1]

    def by_routing(a: Operand, w: QuantizedTensor, groups: Groups | None) -> torch.Tensor | None:
        assert groups is not None
        busy = len({0, *groups.ends.tolist()}) - 1
        attempt = next((attempt for most, attempt in choices if count <= most * busy), None)
        return None if attempt is None else attempt(a, w, groups)

    return by_routing
