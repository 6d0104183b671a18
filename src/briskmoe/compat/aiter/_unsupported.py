"""AITER's other MoE functions that vLLM or SGLang call: stages of its kernels, and its own tables.

Servers import many of them up front and call few, so each can be imported, and raises when it is called.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import NoReturn

_TRITON_MOE = {  # AITER has moved these from ops.triton to ops.triton.moe, and servers try both
    "moe_op_gemm_a16w4": "moe_gemm_a16w4",
    "moe_op_gemm_a4w4": "moe_gemm_a4w4 mxfp4_quant",
    "moe_op_gemm_a8w4": "moe_gemm_a8w4",
    "moe_op_gemm_a8w8": "moe_gemm_a8w8",
    "moe_routing.routing": "ExptData RoutingData ep_sort_routing is_tdm_avail routing routing_from_hash",
    "moe_routing.topk": "grouped_topk hash_routing topk",
    "moe_situ_epilogue": "moe_situ_epilogue",
    "quant_moe": "downcast_to_static_fp8",
}
UNSUPPORTED = {
    "": "moe_sum",
    "fused_moe": (
        "AsmMoeMode cktile_moe_stage1 cktile_moe_stage2 fused_moe_2stages get_2stage_cfgs get_cu_num "
        "get_inter_dim get_padded_M parse_flydsl_v2_gemm2_kernel resolve_activation_dtype"
    ),
    "ops.flydsl.kernels.mega_moe": "MegaMoEV2",
    "ops.flydsl.kernels.mega_moe.mega_moe_config": "build_mega_moe_bundle_plan",
    "ops.flydsl.kernels.mega_moe_gfx1250": "MegaMoEGfx1250",
    "ops.flydsl.kernels.moe_2stage_a16wmix": "flydsl_a16w4_gemm1 flydsl_a16w4_gemm2",
    "ops.flydsl.moe_kernels": "flydsl_moe_stage1 flydsl_moe_stage2 get_flydsl_kernel_params",
    "ops.quant": "fused_dynamic_mx_quant_moe_sort_hip mxfp4_moe_sort_fwd",
    "ops.shuffle": "moe_shuffle_scale moe_shuffle_weight",  # servers call these for gfx1250's layouts
    "ops.triton.comms.fused.all_reduce_rmsnorm_moe_route": (
        "AllReduceRmsnormMoeRoute fused_all_reduce_rmsnorm_moe_route"
    ),
    "ops.triton.comms.fused.moe_combine_reduce_scatter": (
        "MoeCombineReduceScatter fused_moe_combine_reduce_scatter"
    ),
    "ops.triton.utils.shuffle": "moe_weight_decode_view shuffle_scale_moe",
    "utility.fp4_utils": "dynamic_mxfp4_quant e8m0_to_f32 moe_mxfp4_sort mxfp4_to_f32",
    **{f"ops.triton.{moe}{module}": names for module, names in _TRITON_MOE.items() for moe in ("", "moe.")},
}


def add_refusals(package: str) -> None:
    for path, names in UNSUPPORTED.items():
        module = sys.modules[package]
        for part in filter(None, path.split(".")):
            module = _submodule(module, part)
        vars(module).update({name: _refusal(name) for name in names.split()})


def _submodule(parent: ModuleType, part: str) -> ModuleType:
    name = f"{parent.__name__}.{part}"
    if name not in sys.modules:  # the package has imported all that have a file
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        setattr(parent, part, module)
    return sys.modules[name]


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(f"{name}: briskmoe does not have it; its fused_moe runs the whole layer")

    return refuse
