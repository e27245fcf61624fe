"""The ordinary operators: which dtypes each chip takes, and on which unit.

To add a row:

1. Find the aclnn call that the operator reaches, in op-plugin's `op_plugin_functions.yaml` or `ops/opapi`.
2. Take the accepted dtypes from that `aclnn_*.cpp`, and note which it casts before the kernel.
3. The file beside it without the prefix lists the dtypes of the vector cores. The others go to the AICPU.
4. Compare with the branch of CANN 9.0.

A key is an operator, which covers its in-place form, or `operator.overload`. The rows leave out complex
dtypes and unsigned ones wider than 8 bits, so the double refuses those. Matrix products count as vector work.
"""

import dataclasses
from collections.abc import Callable

from tests.cann.operators import rules
from tests.cann.operators.dtypes import parse


@dataclasses.dataclass(frozen=True)
class Row:
    """Dtypes are written as in `dtypes.py`: F is float32, float16 and bfloat16, and I is the integers."""

    source: str  # "folder" or "folder:stem" for folder/op_api/aclnn_stem.cpp, or a file of op-plugin
    vector: str  # on every chip
    aicpu: str = ""  # on every chip, unless one of the next two lists the dtype
    on_950: str = ""  # also on the vector cores of a 950
    on_950_92: str = ""  # the same, from CANN 9.2
    dtype: Callable = rules.first  # the dtype that these lists judge
    demoted: Callable | None = None  # whether the shapes send the call to the AICPU
    reads: Callable | None = None  # whether the host waits for the device

    @property
    def file(self):
        if self.source.endswith(".cpp"):
            return f"op-plugin/op_plugin/ops/opapi/{self.source}"
        folder, _, stem = self.source.partition(":")
        family, name, *_ = folder.split("/")
        repository = "ops-math" if family in ("math", "conversion", "random") else "ops-nn"
        return f"{repository}/{folder}/op_api/aclnn_{stem or name}.cpp"

    def units(self, chip, release):
        """The unit for each accepted dtype."""
        vector = self.vector
        if chip == "950":
            vector += f" {self.on_950} {self.on_950_92 if release >= (9, 2) else ''}"
        return dict.fromkeys(parse(self.aicpu), "aicpu") | dict.fromkeys(parse(vector), "vector")


COMMON, REST = "F i8 u8 i32 i64 b", "i16 f64"
ALL = "F I b"

ARITHMETIC = {
    "add": Row("math/add", COMMON, REST, dtype=rules.add),
    "sub": Row("math/sub", COMMON, REST, dtype=rules.add),
    "rsub": Row("math/sub:rsub", "F i8 u8 i32 i64", REST, dtype=rules.promoted),
    "mul": Row("math/mul", COMMON, REST, "i16 f64", dtype=rules.mul),
    "div": Row("math/div", "F i8 u8 i32 i64", REST, dtype=rules.div),
    "floor_divide": Row("math/floor_div:floor_divide", "F i8 u8 i32 i64", REST, dtype=rules.floor_divide),
    "remainder": Row("math/floor_mod:remainder", "F i32 i64", "f64", dtype=rules.promoted),
    "pow": Row("math/pow", "F i8 u8 i32", "i16 i64 f64", "i16", dtype=rules.promoted),
    "neg": Row("math/neg", "F i8 i32 i64", "f64"),
    "abs": Row("math/abs", "F u8 i32 i64 b", "i8 i16 f64", "i8 i16"),
    "sign": Row("math/sign", "F i32 b", "i64 f64", "i64"),
    "sgn": Row("math/sign", "F i32 b", "i64 f64", "i64"),
    "round": Row("math/round", "F i32", "i64 f64"),
    "floor": Row("math/floor", "F I", "f64"),
    "ceil": Row("math/ceil", "F", "f64"),
    "trunc": Row("math/trunc", "F", "", "i8 u8 i32"),
    "addcmul": Row("math/addcmul", "F i32", "i8 u8 i64 f64", dtype=rules.promoted),
    "addcdiv": Row("math/addcdiv", "F", "i64 f64", dtype=rules.promoted),
    "lerp": Row("math/lerp:lerp_scalar", "F"),
    # These cast integers to float32.
    "reciprocal": Row("math/reciprocal", ALL, "f64"),
    "sqrt": Row("math/sqrt", ALL, "f64"),
    "rsqrt": Row("math/rsqrt", ALL, "f64"),
    "exp": Row("math/exp", "F i64 b", "f64"),
    "exp2": Row("math/pow:exp2", ALL, "f64"),
    "log": Row("math/log", ALL, "f64"),
    "log2": Row("math/log:log2", ALL, "f64"),
    "sin": Row("math/sin", ALL, "f64"),
    "cos": Row("math/cos", ALL, "f64"),
    "tanh": Row("math/tanh", ALL),
    "sigmoid": Row("activation/sigmoid", ALL, "f64"),
}

WORDS, BYTES = "i16 i32 i64 b", "i8 u8"
BITS = {
    "bitwise_and": Row("math/bitwise_and:bitwise_and_tensor", WORDS, BYTES, dtype=rules.widened),
    "bitwise_or": Row("math/bitwise_or:bitwise_or_tensor", WORDS, BYTES, "", BYTES, rules.or_xor),
    "bitwise_xor": Row("math/bitwise_xor:bitwise_xor_tensor", WORDS, BYTES, "", BYTES, rules.or_xor),
    "bitwise_not": Row("math/bitwise_not", "i16 b", "I", "I"),
    "__lshift__": Row("math/left_shift", "", "I", dtype=rules.promoted),
    "__rshift__": Row("math/right_shift", "", "I", "I", demoted=rules.right_shift_shape),
    "bitwise_left_shift": Row("math/left_shift", "", "I", dtype=rules.promoted),
    "bitwise_right_shift": Row("math/right_shift", "", "I", "I", dtype=rules.promoted),
    "logical_and": Row("math/logical_and", "b", dtype=rules.boolean),
    "logical_or": Row("math/logical_or", "b", dtype=rules.boolean),
    "logical_xor": Row("math/not_equal:logical_xor", "b", dtype=rules.boolean),
    "logical_not": Row("math/logical_not", "b", dtype=rules.boolean),
}

CLAMP = Row("conversion/clip_by_value_v2:clamp", "F i32 i64", "i8 u8 i16 f64", dtype=rules.promoted)
COMPARISONS = {
    "eq": Row("math/equal:eq_tensor", COMMON, REST, "f64", dtype=rules.promoted),
    "ne": Row("math/not_equal:ne_tensor", COMMON, REST, dtype=rules.promoted),
    "lt": Row("math/less:lt_scalar", COMMON, REST, "f64", dtype=rules.less),
    "le": Row("math/less_equal:le_scalar", COMMON, REST, dtype=rules.less),
    "gt": Row("math/greater:gt_scalar", COMMON, REST, dtype=rules.greater),
    "ge": Row("math/greater_equal:ge_scalar", COMMON, REST, dtype=rules.greater),
    "equal": Row("math/tensor_equal:equal", "F i8 u8 i32 b", "I f64", "I", reads=rules.always),
    "isnan": Row("math/not_equal:ne_tensor", COMMON, REST),
    "isfinite": Row("math/is_finite", ALL, "f64"),
    "isneginf": Row("math/is_neg_inf:isneginf", ALL),
    "isposinf": Row("math/is_pos_inf:isposinf", ALL),
    "signbit": Row("math/signbit", COMMON, REST, "f64"),
    "nan_to_num": Row("math/nan_to_num", ALL),
    "where": Row("math/select:s_where", COMMON, REST, dtype=rules.promoted),
    "masked_fill": Row("conversion/masked_fill:masked_fill_scalar", "F i8 i32 b", "i64", "i64"),
    "maximum": Row("math/maximum", "F i8 i32 i64 b", "u8 i16 f64", "u8", dtype=rules.promoted),
    "minimum": Row("math/minimum", "F i8 i32 i64 b", "u8 i16 f64", "u8", dtype=rules.promoted),
    "clamp": CLAMP,
    "clamp_min": CLAMP,
    "clamp_max": CLAMP,
}

MAX_DIM = Row("math/arg_max_with_value:max_dim", "F i64 b", "", "i32")
MIN_DIM = Row("math/arg_min_with_value:min_dim", "F i64 b", "", "i32")
REDUCTIONS = {
    "amax": Row("math/reduce_max:amax", COMMON, REST),
    "amin": Row("math/reduce_min:amin", COMMON, REST),
    "max": Row("math/reduce_max:max", COMMON, REST),
    "min": Row("math/reduce_min:min", COMMON, REST),
    "max.dim": MAX_DIM,
    "max.dim_max": MAX_DIM,
    "min.dim": MIN_DIM,
    "min.dim_min": MIN_DIM,
    "argmax": Row("math/arg_max_v2:argmax", "F i32 i64", "I f64"),
    "argmin": Row("math/arg_min:argmin", "F i64", "I f64"),
    "all": Row("math/reduce_all:all", "F i8 i32 i64 b", "I f64", "I"),
    "any": Row("math/reduce_any:any", "F i8 i32 i64 b", "I f64", "I"),
    "sum": Row("math/reduce_sum", "F i32 i64 b", "I f64", dtype=rules.accumulated),
    "mean": Row("math/reduce_mean:mean", "F", "I f64", dtype=rules.created),
    "std": Row("math/reduce_std_v2:std", "F"),
    "var": Row("math/reduce_var:var", "F"),
    "linalg_vector_norm": Row("norm/lp_norm_v2:linalg_vector_norm", "F"),
    "cumsum": Row("math/cumsum", "F i32", "I f64", "i8 u8 i64", dtype=rules.accumulated),
    "_cummax_helper": Row("math/cummax", "", "F I b f64"),
    "sort": Row("math/sort", "F", "I b", "I b"),
    "topk": Row("index/gather_elements:topk", "F", "I f64", "I"),
    "searchsorted": Row("math/search_sorted:searchsorted", "", "f32 f16 f64 I", dtype=rules.promoted),
    "bucketize": Row(
        "BucketizeKernelNpuOpApi.cpp", "F I", "f64", dtype=rules.promoted, demoted=rules.bucketize_release
    ),
    "histc": Row("math/histogram_v2:histc", "f32 f16 I", reads=rules.no_range),
    "bincount": Row("math/bincount", "", "I", reads=rules.always),
}

INDEX_PUT = Row(
    "index/index_put_v2:index_put_impl",
    COMMON,
    REST,
    demoted=rules.index_put_shape,
    reads=rules.index_put_reads,
)
SCATTER = Row(
    "index/scatter_elements_v2:scatter", "F i8 u8 i32", "I b f64", "I b", demoted=rules.scatter_shape
)
INDEXING = {
    "index_select": Row("index/gather_v2:index_select", ALL, "f64", "f64"),
    "embedding": Row("index/embedding", ALL, "f64", "f64"),
    "gather": Row(
        "index/gather_elements_v2/op_host:gather", "F I", "b f64", "b FP8 e8m0", demoted=rules.gather_shape
    ),
    "index": Row("index/index", COMMON, REST, demoted=rules.index_shape, reads=rules.has_mask),
    "index_put": INDEX_PUT,
    "_index_put_impl": INDEX_PUT,
    "index_copy": Row("index/scatter_update:index_copy", "F i32 i64", "I b f64", BYTES),
    "index_add": Row("index/inplace_scatter_add/op_host:index_add", "F i16 i32", "I b f64", "I b"),
    "scatter": SCATTER,
    "scatter_add": SCATTER,
    "scatter_reduce": Row("ScatterReduceKernelNpuOpApi.cpp", "f32", demoted=rules.scatter_reduce_mode),
    "nonzero": Row("index/non_zero:nonzero", "F i8 u8 b", "I f64", "I", reads=rules.always),
    "masked_select": Row("conversion/masked_select_v3:masked_select", "F I b f64", reads=rules.always),
    "repeat_interleave": Row("index/repeat_interleave", "i32 i64", reads=rules.no_output_size),
    "one_hot": Row("math/one_hot", "i32 i64", reads=rules.no_class_count),
}

FILL = Row("conversion/fill:fill_scalar", "F i8 i32 i64 b", "u8 i16 f64", dtype=rules.created)
ONES = Row("math/ones_like:ones", "F i8 u8 i32 b", "i16 i64 f64", dtype=rules.created)
ZEROS = Row("math/zero_op:zero", COMMON, REST, "FP8", dtype=rules.created)
LAYOUT = {
    "cat": Row("conversion/concat_d:cat", "F I b f64", "", "FP8 e8m0", dtype=rules.joined),
    "stack": Row("conversion/pack:stack", "F I b f64", dtype=rules.joined),
    "constant_pad_nd": Row("conversion/pad_v3:constant_pad_nd", "F i8 i32", "I b f64", "I b f64 FP8 e8m0"),
    "repeat": Row("math/tile:repeat", ALL, "f64", "FP8"),
    "flip": Row("index/reverse_v2:flip", "f32 f16 i16 i32 i64", "F I b f64", "F I b f64"),
    "roll": Row("conversion/roll", ALL),
    "tril": Row("conversion/tril", "F I b f64"),
    "triu": Row("conversion/triu", "F I b f64"),
    "arange": Row("math/range:arange", "F i32 i64", "f64", dtype=rules.created),
    "eye": Row("math/eye", ALL, dtype=rules.created),
    "fill": FILL,
    "full": FILL,
    "ones": ONES,
    "ones_like": ONES,
    "zero": ZEROS,
    "zeros": ZEROS,
    "uniform": Row("random/dsa_random_uniform/op_host:uniform", "F"),
    "normal": Row("random/dsa_random_normal/op_host:normal", "F", dtype=rules.created),
    "random": Row("random/dsa_random_uniform/op_host:random", ALL),
}

NETWORKS = {
    "mm": Row("matmul/mat_mul_v3/op_host:matmul", "F"),
    "addmm": Row("matmul/mat_mul_v3/op_host:addmm", "F"),
    "bmm": Row("matmul/batch_mat_mul_v3/op_host:batch_matmul", "F"),
    "baddbmm": Row("matmul/batch_mat_mul_v3/op_host:baddbmm", "F"),
    "dot": Row("math/dot", "F"),
    "silu": Row("activation/swish:silu", "F"),
    "silu_backward": Row("activation/silu_grad:silu_backward", "F"),
    "sigmoid_backward": Row("activation/sigmoid_grad:sigmoid_backward", "F", "f64"),
    "_softmax": Row("activation/softmax_v2:softmax", "F", "f64"),
    "_softmax_backward_data": Row("activation/softmax_grad:softmax_backward", "F"),
    "_log_softmax": Row("activation/log_softmax_v2:log_softmax", "F", "f64"),
    "_log_softmax_backward_data": Row("activation/log_softmax_grad:logsoftmax_backward", "F"),
    "nll_loss_forward": Row("loss/nll_loss", "F"),
    "nll_loss_backward": Row("loss/nll_loss_grad:nll_loss_backward", "F"),
    "embedding_dense_backward": Row("index/embedding_dense_grad_v2:embedding_dense_backward", "F"),
}

# Where these have no kernel for a list, they loop over the operators above.
OPTIMIZERS = {
    "_foreach_add": Row("ForeachAddKernelNpuOpApi.cpp", "F"),
    "_foreach_sub": Row("ForeachSubKernelNpuOpApi.cpp", "F"),
    "_foreach_mul": Row("ForeachMulKernelNpuOpApi.cpp", "F"),
    "_foreach_div": Row("ForeachDivKernelNpuOpApi.cpp", "F"),
    "_foreach_addcmul": Row("ForeachAddcmulScalarKernelNpuOpApi.cpp", "F"),
    "_foreach_addcdiv": Row("ForeachAddcdivScalarListKernelNpuOpApi.cpp", "F"),
    "_foreach_lerp": Row("ForeachLerpScalarKernelNpuOpApi.cpp", "F"),
    "_foreach_sqrt": Row("ForeachSqrtKernelNpuOpApi.cpp", "F"),
    "_foreach_norm": Row("ForeachNormKernelOpApi.cpp", "F"),
    "_foreach_zero": Row("ForeachZeroInplaceKernelNpuOpApi.cpp", "F"),
}

ROWS = ARITHMETIC | BITS | COMPARISONS | REDUCTIONS | INDEXING | LAYOUT | NETWORKS | OPTIMIZERS
