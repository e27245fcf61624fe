"""The aclnn entry points that the double exports, and the order of their arguments.

torch_npu calls the newest version of an entry point that it finds, so only that one is listed, unless the
arguments decide the version.
An argument is `name` for a tensor, or `name:kind` with a kind from C_TYPES.
"""

import typing

from tests.cann.kernels import (
    copy,
    format_cast,
    grouped_matmul,
    mla_prolog,
    mx_quant,
    packed_scale,
    quant_matmul,
    scaled_quant,
)

# kind: (C type, member of the `slot` union)
C_TYPES = {
    "tensor": ("void *", "pointer"),
    "list": ("void *", "pointer"),
    "ints": ("void *", "pointer"),
    "str": ("void *", "pointer"),
    "int": ("int64_t", "integer"),
    "dtype": ("int", "integer"),
    "bool": ("_Bool", "integer"),
    "double": ("double", "real"),
    "float": ("float", "real"),
}


class EntryPoint(typing.NamedTuple):
    kernel: typing.Callable
    signature: str

    @property
    def parameters(self):
        """(name, kind) for each argument."""
        return [tuple(f"{word}:tensor".split(":")[:2]) for word in self.signature.split()]


def _grouped_matmul(extra):
    return EntryPoint(
        grouped_matmul.grouped_matmul,
        "x:list weight:list bias:list scale:list offset:list antiquant_scale:list antiquant_offset:list "
        "per_token_scale:list group_list activation_input:list activation_scale:list activation_offset:list "
        f"split_item:int group_type:int group_list_type:int act_type:int {extra} "
        "out:list activation_out:list scale_out:list",
    )


_QUANT_MATMUL = EntryPoint(
    quant_matmul.quant_matmul,
    "x1 x2 x1_scale x2_scale y_scale x1_offset x2_offset y_offset bias "
    "transpose_x1:bool transpose_x2:bool group_size:int out",
)

ENTRY_POINTS = {
    "Cast": EntryPoint(copy.cast, "src dtype:dtype dst"),
    "InplaceCopy": EntryPoint(copy.copy, "dst src"),
    "NpuFormatCast": EntryPoint(format_cast.format_cast, "src dst"),
    "DynamicMxQuantV3": EntryPoint(
        mx_quant.single_axis,
        "x axis:int round_mode:str dst_type:dtype block_size:int scale_alg:int dst_type_max:double "
        "max_low_bound:double y scale",
    ),
    "DynamicMxQuantWithDualAxisV2": EntryPoint(
        mx_quant.dual_axis,
        "x round_mode:str dst_type:dtype scale_alg:int dst_type_max:double y1 scale1 y2 scale2",
    ),
    "GroupedDynamicMxQuantV2": EntryPoint(
        mx_quant.grouped,
        "x group_index round_mode:str dst_type:dtype block_size:int scale_alg:int dst_type_max:double "
        "y scale",
    ),
    "DynamicQuantV2": EntryPoint(
        scaled_quant.dynamic, "x smooth_scales group_index dst_type:dtype y scale offset"
    ),
    "DynamicQuantV3": EntryPoint(
        scaled_quant.dynamic,
        "x smooth_scales group_index dst_type:dtype symmetric:bool mode:str y scale offset",
    ),
    "DynamicQuantV4": EntryPoint(
        scaled_quant.dynamic,
        "x smooth_scales group_index dst_type:dtype symmetric:bool mode:str dst_type_max:float "
        "y scale offset",
    ),
    "DynamicBlockQuantV2": EntryPoint(
        scaled_quant.block,
        "x min_scale:double round_mode:str dst_type:dtype rows:int columns:int dst_type_max:double y scale",
    ),
    "Quantize": EntryPoint(scaled_quant.dividing, "x scales zero_points dst_type:dtype axis:int y"),
    "AscendQuantV3": EntryPoint(
        scaled_quant.multiplying,
        "x scales zero_points sqrt_mode:bool round_mode:str dst_type:dtype axis:int y",
    ),
    "TransQuantParamV3": EntryPoint(packed_scale.trans_quant_param, "scale offset round_mode:int out"),
    "GroupedMatmulV4": _grouped_matmul(""),
    "GroupedMatmulV5": _grouped_matmul("tuning_config:ints"),
    "GroupedMatmulWeightNz": _grouped_matmul("tuning_config:ints quant_group_size:int"),
    "MlaPrologV3WeightNz": EntryPoint(
        mla_prolog.mla_prolog,
        "token_x weight_dq weight_uq_qr weight_uk weight_dkv_kr gamma_cq gamma_ckv rope_sin rope_cos "
        "kv_cache kr_cache cache_index dequant_scale_x dequant_scale_w_dq dequant_scale_w_uq_qr "
        "dequant_scale_w_dkv_kr quant_scale_ckv quant_scale_ckr smooth_scales_cq actual_seq_len "
        "k_nope_clip_alpha epsilon_cq:double epsilon_ckv:double cache_mode:str weight_quant_mode:int "
        "kv_cache_quant_mode:int query_quant_mode:int ckvkr_repo_mode:int quant_scale_repo_mode:int "
        "tile_size:int qc_qr_scale:double kc_scale:double "
        "query query_rope dequant_scale_q_nope query_norm dequant_scale_q_norm",
    ),
    "QuantMatmulV5": _QUANT_MATMUL,
    "QuantMatmulWeightNz": _QUANT_MATMUL,
}
