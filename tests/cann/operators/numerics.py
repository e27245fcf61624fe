"""Where the vendor's source shows that a card's results differ from the CPU's.

Most kernels of the A2 are closed, so this is what the host code shows: the dtype that it hands to a kernel,
and which kernel it picks. Values for which the vendor's documents promise nothing are refused.
"""

import torch

from tests.cann import loader
from tests.cann.checks import require
from tests.cann.operators import rules


def cast(x, dtype):
    """What to convert in place of `x` (ops-math/math/cast/README.md)."""
    if x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        return x.masked_fill(x.isnan(), 0)
    if (x.dtype, dtype) == (torch.int32, torch.int8) and not rules.on_950():
        require(
            ((x > -2048) & (x < 1920)).all(),
            f"Ascend {loader.chip()} casts int32 to int8 exactly only between -2048 and 1920",
        )
    return x


def _binary(function):
    """Convert both operands to the kernel's dtype, where PyTorch would treat a number differently."""

    def compute(args, dtype):
        x, number = args["self"], rules.scalar(args)
        if number is None or args.get("alpha", 1) != 1 or _holds(x.dtype, dtype, number):
            return None
        return function(x.to(dtype), _tensor(number, dtype))

    return compute


def _holds(given, dtype, number):
    if given.is_floating_point or dtype.is_floating_point or given == torch.bool:
        return given == dtype == torch.float32
    return torch.iinfo(given).min <= number <= torch.iinfo(given).max


def _tensor(value, dtype):
    if not isinstance(value, torch.Tensor):
        value = torch.tensor(value, dtype=rules.SCALAR_DTYPES[type(value)], device="cpu")
    return value.to(dtype)


def _div(args, dtype):
    x, other, mode = args["self"], args["other"], args.get("rounding_mode")
    if mode is None and rules.on_950() and type(rules.scalar(args)) is float:
        if x.dtype in rules.HALVES | {torch.float32} and x.is_contiguous():
            divisor = _tensor(other, torch.float64 if loader.release() >= (9, 2) else torch.float32)
            return x.float() * divisor.reciprocal().float()
    elif mode == "trunc" and dtype.is_floating_point:
        return torch.div(_tensor(x, dtype), _tensor(other, dtype)).trunc()
    return _binary(lambda a, b: torch.div(a, b, rounding_mode=mode))(args, dtype)


def _signbit(args, dtype):
    return None if rules.on_950() and loader.release() >= (9, 2) else args["self"] < 0


def _remainder(args, dtype):
    if dtype == torch.int32:
        exact = (_tensor(args["self"], torch.int64).abs() <= 2**24).all()
        require(exact, "the vendor promises an int32 remainder only up to 2**24")


def _left_shift(args, dtype):
    exact = (_tensor(args["other"], torch.int64) < 8 * dtype.itemsize).all()
    require(exact, "the vendor promises a left shift only by less than the width")


# Each takes host arguments and the kernel's dtype. It returns the card's values, or None for the CPU's.
DIFFERENCES = {
    **{name: _binary(getattr(torch, name)) for name in ("add", "sub", "mul", "floor_divide")},
    **{name: _binary(getattr(torch, name)) for name in ("lt", "le", "gt", "ge")},
    "div": _div,
    "signbit": _signbit,
    "remainder": _remainder,
    "__lshift__": _left_shift,
    "bitwise_left_shift": _left_shift,
}

# Calls that a card takes and the CPU does not.
SUBSTITUTES = {
    "histc.default": lambda x, *args, **kwargs: torch.histc(x.double(), *args, **kwargs).to(x.dtype),
}
