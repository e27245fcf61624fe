"""The modes of `npu_quant_matmul` with integer operands, or with float32 or packed scales."""

from tests.cann import checks, loader
from tests.cann.checks import require
from tests.cann.elements import FLOATS, HALVES
from tests.cann.kernels import operands, packed_scale


def integer(call):
    """INT8 by INT8, or INT4 by INT4."""
    out, is_int4 = call.out.dtype, call.x1.dtype == "INT32"
    checks.absent(y_offset=call.y_offset)
    if is_int4:
        checks.dense("x1", call.x1, ["INT32"])
        checks.tensor("x2", call.x2, ["INT32"], ranks=[2])
        if len(call.x2_scale.shape) == 2:
            return _int4_per_group(call)
    checks.absent(group_sizes=any(call.group_sizes) and call.group_sizes)
    if out != "INT8":
        checks.absent(offset=call.x2_offset)
    sums = operands.matrix(call.x1) @ operands.matrix(call.x2)

    if call.x1_scale:
        checks.tensor("out", call.out, HALVES)
        checks.dense("pertoken_scale", call.x1_scale, ["FLOAT"], call.out.shape[-2:-1])
        scale = _per_channel(call, "scale", call.x2_scale, operands.float_scale_types(out)).floats()
        before, after = operands.split_bias(_bias(call, ["INT32", "FLOAT", out]))
        return operands.single(sums + before) * scale * call.x1_scale.floats()[:, None] + after

    if is_int4 or call.x2_scale.dtype in packed_scale.DTYPES:
        outputs = ["FLOAT16"] if is_int4 else operands.packed_scale_outputs()
        checks.tensor("out, with a packed scale,", call.out, outputs)
        before, _ = operands.split_bias(_bias(call, ["INT32"]))
        scale, offsets = _unpacked(call)
        values = operands.single(sums + before) * scale
        return packed_scale.requantized(values, _offsets(call, offsets)) if out == "INT8" else values

    checks.tensor("out, with a float scale alone,", call.out, ["BF16", "INT32"])
    scale = _per_channel(call, "scale", call.x2_scale, ["FLOAT", "BF16"]).floats()
    before, after = operands.split_bias(_bias(call, ["INT32", "FLOAT", out] if out == "BF16" else ["INT32"]))
    if out == "INT32":
        return sums + before
    if loader.chip() == "950" and scale.size == 1 and not (call.bias and call.bias.dtype != "INT32"):
        scale = packed_scale.t19(scale)
    return operands.single(sums + before) * scale + after


def _offsets(call, packed):
    if not call.x2_offset:
        return packed
    given = packed_scale.s9(_per_channel(call, "offset", call.x2_offset, ["FLOAT"]).read())
    require(not packed.any() or (packed == given).all(), "offset differs from the one packed in scale")
    return given


def _int4_per_group(call):
    x1, x2 = operands.matrix(call.x1), operands.matrix(call.x2)
    k, n = x2.shape
    checks.absent(bias=call.bias)
    checks.tensor("x1", call.x1, ["INT32"], ranks=[2])
    checks.layout("x2", call.x2, transposed=True)
    checks.tensor("out", call.out, HALVES if loader.chip() == "950" else ["BF16"])
    require(k % 1024 == n % 256 == 0, f"INT4 per group needs K % 1024 = N % 256 = 0, got {k} and {n}")
    _check_groups_of_256(call)
    checks.tensor("scale", call.x2_scale, ["FLOAT"], (k // 256, n))
    checks.tensor("offset", call.x2_offset, ["FLOAT16"], (k // 256, n))
    weight = (x2 - call.x2_offset.values().repeat(256, 0)) * call.x2_scale.values().repeat(256, 0)
    return operands.single(x1 @ weight) * call.x1_scale.floats()


def a8w4(call):
    require(loader.chip() != "950", "INT8 by INT4 needs an A2 or an A3, and this is a 950")
    checks.absent(bias=call.bias, x2_offset=call.x2_offset)
    checks.dense("x1", call.x1, ["INT8"], ranks=[2])
    checks.dense("x2", call.x2, ["INT32"], ranks=[2])
    checks.tensor("out", call.out, HALVES)
    k, n = operands.shape(call.x2)
    require(k % 256 == 0 and k < 29576, f"INT8 by INT4 needs K a multiple of 256 below 29576, got {k}")
    _check_groups_of_256(call)
    checks.dense("scale", call.x2_scale, packed_scale.DTYPES, (k // 256, n))
    checks.dense("offset", call.y_offset, ["FLOAT"], (n,))
    scale, _ = packed_scale.unpack("scale", call.x2_scale)
    sums = operands.a8w4(call.x1.values(), operands.matrix(call.x2), scale, call.y_offset.values())
    return sums * call.x1_scale.floats()


def _check_groups_of_256(call):
    m, n, k = call.group_sizes
    require(m <= 1 and n <= 1 and k in (0, 256), f"group_sizes must be [0, 0, 256], got {call.group_sizes}")
    checks.dense("pertoken_scale", call.x1_scale, ["FLOAT"], (call.out.shape[0], 1))


def float8(call):
    """FP8 by FP8, or HiFloat8 by HiFloat8."""
    checks.only_on_950(call.x1.dtype)
    checks.absent(offset=call.x2_offset, y_offset=call.y_offset)
    checks.tensor("out", call.out, FLOATS)
    if call.x1_scale and len(call.x1_scale.shape) > 1:
        return _float8_blocks(call)
    checks.absent(group_sizes=any(call.group_sizes) and call.group_sizes)
    sums = operands.single(call.x1.values() @ call.x2.values())
    _, bias = operands.split_bias(_bias(call, ["FLOAT"]))
    if not call.x1_scale:
        return (sums + bias) * _unpacked(call)[0]
    scale = _per_channel(call, "scale", call.x2_scale, ["FLOAT"]).floats()
    per_tensor = call.x1_scale.shape == scale.shape == (1,)
    checks.dense("pertoken_scale", call.x1_scale, ["FLOAT"], (1,) if per_tensor else call.out.shape[-2:-1])
    if per_tensor and not call.bias:
        return sums * packed_scale.t19(call.x1_scale.floats() * scale)
    return sums * scale * call.x1_scale.floats()[:, None] + bias


def _float8_blocks(call):
    checks.absent(bias=call.bias)
    checks.tensor("scale", call.x2_scale, ["FLOAT"], ranks=[len(call.x2.shape)])
    lengths = (*call.out.shape[-2:], call.x1.shape[-1])
    counts = (call.x1_scale.shape[-2], call.x2_scale.shape[-1], call.x1_scale.shape[-1])
    sizes = [
        given or (length // count if count and length % count == 0 else None)
        for given, length, count in zip(call.group_sizes, lengths, counts, strict=True)
    ]
    checks.one_of("group_sizes, once zeros are inferred,", sizes, [[1, 128, 128], [128, 128, 128]])
    x1 = operands.block_dequantized("pertoken_scale", call.x1_scale, call.x1, sizes[0])
    return x1 @ operands.block_dequantized("scale", call.x2_scale, call.x2, 128)


def _per_channel(call, name, given, dtypes):
    checks.dense(name, given, dtypes)
    checks.one_of(f"the shape of {name}", given.shape, [(1,), call.out.shape[-1:]])
    return given


def _unpacked(call):
    return packed_scale.unpack("scale", _per_channel(call, "scale", call.x2_scale, packed_scale.DTYPES))


def _bias(call, dtypes):
    if call.bias:
        *batch, _, n = call.out.shape
        batched = [(*batch, 1, n)] if len(batch) == 1 and call.x1.dtype != "INT32" else []
        checks.dense("bias", call.bias, dtypes)
        checks.one_of("the shape of bias", call.bias.shape, [(n,), *batched])
    return call.bias
