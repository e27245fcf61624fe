"""What a row of the table cannot say with a list of dtypes.

Each rule takes the arguments of a call, by their names in the aten schema. Arguments that were left at their
defaults are absent. A 0-dim CPU tensor has become a Python number, as op-plugin's wrappers make it.
"""

import functools
import math

import torch

from tests.cann import loader
from tests.cann.checks import require
from tests.cann.operators.dtypes import parse

HALVES = parse("f16 bf16")
SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
OPERANDS = ("self", "other", "min", "max", "exponent", "tensor1", "tensor2", "sorted_sequence", "boundaries")


def on_950():
    return loader.chip() == "950"


def operands(args):
    return [args[name] for name in OPERANDS if isinstance(args.get(name), torch.Tensor)]


def scalar(args):
    """The right operand, if it is a number and the left one is a tensor."""
    other = args.get("other")
    return other if type(other) in SCALAR_DTYPES and isinstance(args["self"], torch.Tensor) else None


# The dtype that the kernel works in.


def first(args):
    value = next(iter(args.values()))
    return (value[0] if isinstance(value, list) else value).dtype


def joined(args):
    return functools.reduce(torch.promote_types, {tensor.dtype for tensor in args["tensors"]})


def created(args):
    if "out" in args:
        return args["out"].dtype
    if args.get("dtype") is not None:
        return args["dtype"]
    if isinstance(args.get("self"), torch.Tensor):
        return args["self"].dtype
    numbers = [args[name] for name in ("start", "end", "step", "fill_value") if name in args]
    return torch.tensor(numbers, device="cpu").dtype


def accumulated(args):
    dtype = created(args)
    chosen = "out" in args or args.get("dtype") is not None
    return dtype if chosen or dtype.is_floating_point else torch.int64


def boolean(args):
    return torch.bool


def promoted(args):
    """As in PyTorch, except that a 0-dim device tensor counts like any other tensor."""
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in operands(args)})
    if not dtype.is_floating_point:
        kinds = {type(args.get(name)) for name in OPERANDS}
        if float in kinds:
            return torch.float32
        if int in kinds and dtype == torch.bool:
            return torch.int64
    return dtype


def widened(args):
    """An A2 counts a Python number as an int64 or float64 tensor."""
    if on_950() or scalar(args) is None:
        return promoted(args)
    return torch.promote_types(args["self"].dtype, SCALAR_DTYPES[type(args["other"])])


def or_xor(args):
    if not on_950() and type(scalar(args)) is int and -(2**31) <= args["other"] < 2**31:
        return torch.promote_types(args["self"].dtype, torch.int32)
    return widened(args)


def add(args):
    """An A2 rounds a number to a 16-bit tensor's dtype, and a 950 keeps it as float32."""
    dtype = promoted(args)
    return torch.float32 if on_950() and dtype in HALVES and scalar(args) is not None else dtype


def mul(args):
    dtype = add(args)
    return torch.float32 if dtype == torch.bfloat16 and scalar(args) is not None else dtype


def floor_divide(args):
    dtype = add(args) if on_950() else widened(args)
    return torch.float32 if dtype == torch.bool else dtype


def div(args):
    mode, dtype = args.get("rounding_mode"), add(args)
    if mode == "floor":
        dtype = floor_divide(args)
        return torch.int32 if on_950() and dtype == torch.int16 else dtype
    if dtype.is_floating_point:
        mixed = mode is None and dtype == torch.bfloat16 and type(scalar(args)) is float
        return torch.float32 if mixed else dtype
    if mode == "trunc" and on_950():
        return torch.promote_types(dtype, torch.int32)
    dtypes = [tensor.dtype for tensor in operands(args)]
    exact = mode == "trunc" and loader.release() >= (9, 2) and dtypes == [torch.int32] * 2
    return torch.int32 if exact else torch.float32


def less(args):
    dtype = promoted(args)
    return dtype if dtype.is_floating_point else widened(args)


def greater(args):
    """An A2 compares in float64, unless rounding the number to the tensor's dtype hardly moves it."""
    dtype = widened(args)
    if dtype == torch.float64 and scalar(args) is not None and args["self"].is_floating_point():
        rounded = torch.tensor(args["other"], dtype=args["self"].dtype, device="cpu").item()
        if abs(rounded - args["other"]) <= 2**-23:
            return args["self"].dtype
    return dtype


# Whether a call leaves the vector cores although its dtype has a kernel there. These may also refuse it.
# Where the vendor makes exceptions for a few special shapes, they err towards the AICPU.


def gather_shape(args):
    x, index = args["self"], args["index"]
    if on_950() or x.nbytes <= 3000 * 1024 or index.numel() <= 2000:
        return False
    dim = args["dim"] % x.ndim
    aligned = all(x.shape[i] == index.shape[i] for i in range(x.ndim) if i != dim)
    if aligned and x.dtype in parse("F i32"):
        return False
    row = x.shape[dim] * x.itemsize + index.shape[dim] * (x.itemsize + index.itemsize)
    return row >= 190 * 1024


def scatter_shape(args):
    """An A2 swaps `dim` with the last axis, and then wants the operands to agree on the inner axes."""
    if on_950() or args["self"].ndim < 3:
        return False
    tensors = [args[name] for name in ("self", "index", "src") if isinstance(args.get(name), torch.Tensor)]
    return len({tensor.transpose(args["dim"], -1).shape[1:-1] for tensor in tensors}) > 1


def index_shape(args):
    indices = args["indices"]
    shapes = {index.shape for index in indices if index is not None and not _is_mask(index)}
    used = [i for i, index in enumerate(indices) if index is not None]
    return len(shapes) > 1 or (not on_950() and len(used) < len(indices) - used[0])


def index_put_shape(args):
    if on_950() or _fills_mask(args):
        return False
    x, indices = args["self"], [index for index in args["indices"] if index is not None]
    axes = len(args["indices"]) + sum(index.ndim - 1 for index in indices if _is_mask(index))
    large = indices[0].numel() > 100 or math.prod(x.shape[axes:]) > 70
    return index_shape(args) or (large and x.dtype in parse("u8 i64"))


def right_shift_shape(args):
    """The wrapper of `>>` allocates a result like the left operand."""
    x, other = args["self"], args["other"]
    if isinstance(other, torch.Tensor):
        require(
            torch.broadcast_shapes(x.shape, other.shape) == x.shape
            and torch.result_type(x, other) == x.dtype,
            "the left operand must have the shape and dtype of the result",
        )
    return False


def bucketize_release(args):
    """Without aclnnBucketize the wrapper calls searchsorted."""
    if on_950() and loader.release() >= (9, 2):
        return False
    require(torch.bfloat16 not in {x.dtype for x in operands(args)}, "searchsorted does not take bfloat16")
    return True


def scatter_reduce_mode(args):
    require(
        not on_950() and args["reduce"] == "sum" and args.get("include_self", True),
        f"the wrapper copies its operands to the host for {args['reduce']!r}",
    )
    return scatter_shape(args)


# Whether the host waits for the device.


def always(args):
    return True


def has_mask(args):
    return any(index is not None and _is_mask(index) for index in args["indices"])


def index_put_reads(args):
    return isinstance(args["values"], torch.Tensor) if _fills_mask(args) else has_mask(args)


def no_output_size(args):
    return args.get("output_size") is None


def no_class_count(args):
    return args.get("num_classes", -1) == -1


def no_range(args):
    return args.get("min", 0) == args.get("max", 0)


def _is_mask(index):
    return index.dtype in (torch.bool, torch.uint8)


def _fills_mask(args):
    """The wrapper turns `x[mask] = value` into masked_fill, for which it takes the value to the host."""
    indices, values = [index for index in args["indices"] if index is not None], args["values"]
    return (
        not args.get("accumulate")
        and (not isinstance(values, torch.Tensor) or values.numel() == 1)
        and len(indices) == 1
        and _is_mask(indices[0])
        and args["self"].dtype in parse("F i8 i32 i64 b")
    )
