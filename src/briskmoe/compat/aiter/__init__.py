"""AMD AITER's MoE interface on briskmoe's kernels.

Every name is here, and also in the submodule where AITER keeps it. The `aiter` package is left alone.
"""

import sys as _sys

from briskmoe.compat.aiter import dtypes
from briskmoe.compat.aiter._unsupported import add_refusals as _add_refusals
from briskmoe.compat.aiter.fused_moe import fused_moe, fused_topk, moe_sorting, to_experts
from briskmoe.compat.aiter.fused_moe_bf16_asm import asm_moe_tkw1
from briskmoe.compat.aiter.int4_utils import convert_int8_to_uint32_int4, rearrange_4bit_elements
from briskmoe.compat.aiter.ops.enum import ActivationType, QuantType
from briskmoe.compat.aiter.ops.flydsl.moe_common import GateMode
from briskmoe.compat.aiter.ops.gemm_op_a8w8 import (
    gemm_a8w8,
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_bpreshuffle,
    gemm_a8w8_bpreshuffle,
    gemm_a8w8_CK,
)
from briskmoe.compat.aiter.ops.quant import (
    dynamic_per_group_scaled_quant,
    dynamic_per_tensor_quant,
    dynamic_per_token_scaled_quant,
    get_hip_quant,
    get_torch_quant,
    per_1x32_f4_quant,
    per_1x32_f4_quant_hip,
    per_1x32_f8_scale_f8_quant,
    per_1x32_i4_quant,
    per_1x32_mx_quant_hip,
    per_group_quant_hip,
    per_tensor_quant,
    pertoken_quant,
    static_per_tensor_quant,
)
from briskmoe.compat.aiter.ops.shuffle import (
    interleave_gate_up_rows,
    pack_int8_to_packed_int4,
    shuffle_scale,
    shuffle_scale_a16w4,
    shuffle_scale_for_int4,
    shuffle_weight,
    shuffle_weight_a16w4,
)
from briskmoe.compat.aiter.ops.topk import (
    biased_grouped_topk,
    grouped_topk,
    topk_gating,
    topk_sigmoid,
    topk_softmax,
)
from briskmoe.compat.aiter.utility.fp4_utils import e8m0_shuffle

_add_refusals(__name__)
# The function hides the submodule of its name, so it answers for `aiter.fused_moe.fused_moe` and the rest.
vars(fused_moe).update(item for item in vars(_sys.modules[fused_moe.__module__]).items() if item[0][0] != "_")

__all__ = [
    "ActivationType",
    "GateMode",
    "QuantType",
    "asm_moe_tkw1",
    "biased_grouped_topk",
    "convert_int8_to_uint32_int4",
    "dtypes",
    "dynamic_per_group_scaled_quant",
    "dynamic_per_tensor_quant",
    "dynamic_per_token_scaled_quant",
    "e8m0_shuffle",
    "fused_moe",
    "fused_topk",
    "gemm_a8w8",
    "gemm_a8w8_CK",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "gemm_a8w8_bpreshuffle",
    "get_hip_quant",
    "get_torch_quant",
    "grouped_topk",
    "interleave_gate_up_rows",
    "moe_sorting",
    "pack_int8_to_packed_int4",
    "per_1x32_f4_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_f8_scale_f8_quant",
    "per_1x32_i4_quant",
    "per_1x32_mx_quant_hip",
    "per_group_quant_hip",
    "per_tensor_quant",
    "pertoken_quant",
    "rearrange_4bit_elements",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_scale_for_int4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
    "static_per_tensor_quant",
    "to_experts",
    "topk_gating",
    "topk_sigmoid",
    "topk_softmax",
]
