"""Runs the AdamW kernel."""

import array
import functools
import math

import torch

from mxarray.core import noise
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import materialized
from mxarray.formats import FloatScale, PowerOfTwo, Quantizer, Request
from mxarray.formats.request import Encoding
from mxarray.primitives.adamw import Plan, Rates, tensors_of
from mxarray.primitives.backends.cpu import memory
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import adamw as kernel
from mxarray.primitives.backends.cpu.kernels import codes


@functools.cache
def _takes(quantizer: Quantizer) -> bool:
    format = quantizer.format
    if type(format.scaling) not in (FloatScale, PowerOfTwo) or format.outer is not None:
        return False
    fits = format.run > 0 and format.run % kernel.LEAST_BLOCK == 0 and kernel.PIECE % format.run == 0
    return fits and codes.takes(format.element) and quantizer == Quantizer(format)


def refusal(plan: Plan) -> str | None:
    for quantizer in plan.quantizers:
        if quantizer is not None and not _takes(quantizer):
            return f"the cpu backend has no kernel for moments in {quantizer}"
    return None


@functools.cache
def _encoding(quantizer: Quantizer | None) -> Encoding | None:
    return None if quantizer is None else Request(quantizer, -1).encoding


def step(
    weight: torch.Tensor,
    grad: torch.Tensor,
    moments: tuple[Operand, Operand],
    rates: Rates,
    plan: Plan,
    in_place: bool,
    key: torch.Tensor | None,
) -> list[torch.Tensor]:
    weight, grad, numbers = materialized(weight), materialized(grad), array.array("f", map(float, rates))
    rows, length = math.prod(plan.rows[:-1]), plan.rows[-1]
    change = weight if in_place else memory.empty(weight.shape, torch.float32)
    arguments = [
        *kernel.Arguments(length, numbers.buffer_info()[0], *map(memory.address, (weight, grad, change)))
    ]
    arguments += (0, 0) if key is None else noise.seeds(*key.tolist())
    results, sources = [change], []
    for moment in moments:
        old = [materialized(part) for part in tensors_of(moment)]
        new = old if in_place else [memory.empty(part.shape, part.dtype) for part in old]
        row_bytes = moment.data.shape[-1] if isinstance(moment, QuantizedTensor) else 4 * length
        arguments += kernel.Storage._make(
            [*map(memory.address, (old[0], old[-1], new[0], new[-1])), row_bytes]
        )
        results += new
        sources += old  # a copy has to outlive the launch
    encodings = tuple(map(_encoding, plan.quantizers))
    code = compiler.kernel(kernel.source, encodings, weight.dtype, grad.dtype, in_place, key is not None)
    launch([(code, arguments)], rows * -(-length // kernel.PIECE), weight.numel())
    return results
