"""Rounding and packing of one piece: by a kernel if there is one for the element, and else by torch."""

import functools
import math

import torch

from mxarray.core import packing
from mxarray.core.torch_internals import materialized
from mxarray.formats import Element, Integer, per_axis
from mxarray.formats.request import Encoding
from mxarray.primitives.backends.cpu import memory, refusals
from mxarray.primitives.backends.cpu.jit import compiler
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.kernels import elements as kernels


@functools.cache
def _is_known(element: Element, rounding: str = "nearest") -> bool:
    return refusals.refusal("quantize", (), [Encoding(per_axis(element), -1, "amax", rounding)]) is None


@functools.cache
def _packs(element: Element) -> bool:
    bits = element.storage_bits
    return bits < 8 and (_is_known(element) or _is_known(Integer(bits)))


def encode(element: Element, values: torch.Tensor, rounding: str, draws: torch.Tensor | None) -> torch.Tensor:
    """An `Encoder`."""
    if not _is_known(element, rounding):
        return element.encode(values, rounding, draws)
    if draws is not None:
        values, draws = map(materialized, torch.broadcast_tensors(values, draws))
    values, codes = materialized(values), values.new_empty(values.shape, dtype=torch.uint8)
    arguments = kernels.Rounding(values.data_ptr(), memory.address(draws), codes.data_ptr(), codes.numel())
    launch([(compiler.kernel(kernels.round_source, element, rounding), arguments)], 1, codes.numel())
    return codes


def _run(codes: torch.Tensor, data: torch.Tensor, bits: int, unpack: bool) -> None:
    arguments = kernels.Packing(codes.data_ptr(), codes.shape[-1], data.data_ptr(), data.shape[-1])
    step = compiler.kernel(kernels.packing_source, bits, unpack), arguments
    launch([step], math.prod(codes.shape[:-1]), codes.numel())


def pack(codes: torch.Tensor, element: Element) -> torch.Tensor:
    bits = element.storage_bits
    if not _packs(element):
        return packing.pack(codes, bits)
    data = memory.empty((*codes.shape[:-1], packing.packed_length(codes.shape[-1], bits)), torch.uint8)
    _run(materialized(codes.to(torch.uint8)), data, bits, False)
    return data


def unpack(data: torch.Tensor, element: Element, length: int) -> torch.Tensor:
    if not _packs(element):
        return packing.unpack(data, element.storage_bits, length)
    codes = data.new_empty(*data.shape[:-1], length)
    _run(codes, materialized(data), element.storage_bits, True)
    return codes
