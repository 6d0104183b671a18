"""Once SGLang has loaded a model whose experts we serve, takes its linear layers and its shared experts."""

from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec, get_parallel

from briskmoe.calls.borrowed_linear import Matrix
from briskmoe.integrations.engines import dense
from briskmoe.integrations.engines.declining import NotServed, check_obstacles
from briskmoe.integrations.sglang import _routing
from briskmoe.integrations.sglang._logging import log_once


def take_layers(model: torch.nn.Module, methods: list[Any]) -> None:
    """`methods` are those of the served experts."""
    check_obstacles(
        {
            f"SGLang {_routing.RELEASE} is untested": _routing.RELEASE not in _routing.TESTED_RELEASES,
            "deterministic inference is on": get_exec().deterministic.enable_deterministic_inference,
            "SGLang cuts their weights anew for each decode step": get_parallel().enable_cp_decode_attn_tp,
        }
    )
    dense.take_linears(model, LinearBase, matrix_of, log_once, "SGLang")
    for method in methods:
        _routing.take_shared_expert(method, matrix_of)


def matrix_of(linear: Any) -> Matrix:
    method = linear.quant_method
    if type(method) is UnquantizedLinearMethod:
        return Matrix(linear.weight.data)
    method = linear.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method
    if type(method).__name__ not in ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8"):
        raise NotServed(f"their method is {type(method).__name__}")
    if any(getattr(method, name, False) for name in ("use_marlin", "use_mxfp8", "block_fp8_as_mxfp8")):
        raise NotServed("SGLang lays out their weights for Marlin or as MXFP8")
    return dense.fp8_matrix(linear, method.weight_block_size)
