"""What a card does with an ordinary aten operator: run it on the vector cores, on the AICPU, or not at all.

The rules come from the vendor's sources: ops-math, ops-nn and op-plugin. `table.py` says how to add a row.
"""

import contextlib
import functools
import typing

import torch

from tests.cann import loader
from tests.cann.checks import Refusal, require
from tests.cann.operators import copies, numerics, rules
from tests.cann.operators.dtypes import parse, show
from tests.cann.operators.table import ROWS

FALLBACK = "pytorch/torch_npu/csrc/aten/VariableFallbackKernel.cpp"
ALIASES = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__", "__ior__": "bitwise_or"}
INDEX_DTYPES = {"index": "i32 i64", "indices": "i32 i64 b u8"}


class Verdict(typing.NamedTuple):
    unit: str
    dtype: torch.dtype  # the one that the kernel works in
    reads: bool


def key(name, overload):
    """The key of an operator's row, whether or not the table has it."""
    name = ALIASES.get(name, name if name.endswith("__") else name.removesuffix("_"))
    return f"{name}.{overload}" if f"{name}.{overload}" in ROWS else name


class Operator:
    """One overload. `on_host` says that the wheel has no kernel for it."""

    def __init__(self, op, on_host):
        self.op, self.on_host = op, on_host
        self.name, _, overload = op.__name__.partition(".")
        self.key = key(self.name, overload)
        self.row = ROWS.get(self.key)
        parameters = op._schema.arguments
        self.parameters = [parameter.name for parameter in parameters]
        self.written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]

    @functools.cached_property
    def units(self):
        return self.row.units(loader.chip(), loader.release())

    def judge(self, args, kwargs):
        """Say how the call runs, or raise."""
        args = self._bind(args, kwargs, lambda tensor: not tensor.is_npu)
        with self._explained(args):
            require(not self.on_host, "torch_npu has no kernel for it, and would run it on the host")
            require(self.row, "it has no row in tests/cann/operators/table.py")
            row, dtype = self.row, self.row.dtype(args)
            demoted = row.demoted is not None and row.demoted(args)
            if dtype not in self.units:
                accepted = show(sorted(self.units, key=str))
                raise Refusal(f"it would work in {show([dtype])}, and the table has only {accepted}")
            self._check_indices(args)
            units = {self.units[dtype], *self._moves(args, dtype)}
        unit = "aicpu" if demoted or "aicpu" in units else "vector"
        return Verdict(unit, dtype, row.reads is not None and row.reads(args))

    def run(self, verdict, args, kwargs, aliases):
        """Compute the card's result on the CPU. `aliases` has the ids of what stands for device tensors."""
        values = None
        if difference := numerics.DIFFERENCES.get(self.key):
            named = self._bind(args, kwargs, lambda tensor: id(tensor) not in aliases)
            with self._explained(named):
                values = difference(named, verdict.dtype)
        result = numerics.SUBSTITUTES.get(self.op.__name__, self.op)(*self._wrap_numbers(args), **kwargs)
        return result if values is None else result.copy_(values)

    def _bind(self, args, kwargs, is_from_host):
        named = dict(zip(self.parameters, args, strict=False), **kwargs)
        for name in ("other", "values"):
            value = named.get(name)
            if isinstance(value, torch.Tensor) and not value.ndim and is_from_host(value):
                named[name] = value.item()
        return named

    def _wrap_numbers(self, args):
        """A scalar that C++ wrapped as a tensor arrives as a number, and few operators take it back."""
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return args
        first = next((value for value in args if isinstance(value, torch.Tensor)), None)
        return [
            torch.tensor(value, dtype=torch.result_type(first, value), device="cpu")
            if isinstance(value, int | float) and isinstance(parameter.type, torch.TensorType)
            else value
            for value, parameter in zip(args, self.op._schema.arguments, strict=False)
        ]

    def _check_indices(self, args):
        for name, allowed in INDEX_DTYPES.items():
            if name in args and name not in self.written:
                for index in args[name] if isinstance(args[name], list) else [args[name]]:
                    require(index is None or index.dtype in parse(allowed), "indices must be int32 or int64")

    def _moves(self, args, dtype):
        """The units of the casts and strided copies around the kernel."""
        if self.row.dtype not in (rules.first, rules.created):
            for operand in rules.operands(args):
                yield copies.cast(operand.dtype, dtype)
        for name in self.written:
            out = args[name]
            if isinstance(out, torch.Tensor) and not out.is_contiguous():
                yield copies.store(out.dtype, out.shape, out.stride())

    @contextlib.contextmanager
    def _explained(self, args):
        try:
            yield
        except Refusal as refusal:
            values = [item for value in args.values() for item in (value if type(value) is list else [value])]
            dtypes = [getattr(value, "dtype", value) for value in values]
            given = show(dtype for dtype in dtypes if isinstance(dtype, torch.dtype))
            file = FALLBACK if self.on_host else self.row and self.row.file
            card = f"Ascend {loader.chip()} with CANN {'.'.join(map(str, loader.release()))}"
            raise RuntimeError(
                f"aten::{self.op.__name__}({given}) is refused on {card}: {refusal}"
                + (f" ({file})" if file else "")
            ) from None
