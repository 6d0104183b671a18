"""Once vLLM has loaded a model whose experts we serve, takes its linear layers and its shared experts."""

import functools
import inspect
import re
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from briskmoe.calls.borrowed_linear import Matrix
from briskmoe.integrations.engines import dense
from briskmoe.integrations.engines.declining import NotServed, check_obstacles, reason_of
from briskmoe.integrations.vllm import _features, _ranges
from briskmoe.integrations.vllm._logging import logger
from briskmoe.integrations.vllm._method import BriskMoEMethod

# These only pass x to their `fp8_linear`. Others rotate it first, or quantize the weights as they load.
_FP8_METHODS = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8", "QuarkW8A8Fp8")
_METHODS_WITH_SCHEMES = ("CompressedTensorsLinearMethod", "QuarkLinearMethod")
# The kernels that leave the codes in rows. Marlin, Humming and AITER repack them.
_FP8_KERNELS = ("Cutlass", "FlashInfer", "PerTensorTorch", "ChannelWiseTorch")
_BLOCK_KERNELS = ("Cutlass", "DeepGemm", "FlashInferDeepGemmDynamic", "Triton", "BlockWiseTorch")


def install() -> None:
    load_model = inspect.unwrap(BaseModelLoader.load_model, stop=lambda each: not hasattr(each, "is_ours"))

    @functools.wraps(load_model)
    def load_and_take(*arguments: Any, **options: Any) -> Any:
        model = load_model(*arguments, **options)
        try:
            given = inspect.signature(load_model).bind(*arguments, **options).arguments
            take_layers(model, given["vllm_config"].compilation_config)
        except Exception as error:  # whatever a release has changed, vLLM's own methods still work
            logger.info_once("briskmoe leaves linear layers to vLLM: %s", reason_of(error))
        return model

    load_and_take.is_ours = True  # type: ignore[attr-defined]
    BaseModelLoader.load_model = load_and_take


def take_layers(model: torch.nn.Module, compilation: Any) -> None:
    # What rules out the experts, such as LoRA or offloading, rules these out too.
    if not any(isinstance(getattr(each, "quant_method", None), BriskMoEMethod) for each in model.modules()):
        return
    check_obstacles(
        {
            f"vLLM {_features.RELEASE} is untested": not _features.is_tested(),
            "batch invariance is on": envs.VLLM_BATCH_INVARIANT,
            "it compiles without Inductor's ranges of batch sizes": _ranges.lacks_ranges(compilation),
        }
    )
    from briskmoe.integrations.vllm import _shared_expert

    if taken := dense.take_linears(model, LinearBase, matrix_of, logger.info_once, "vLLM", _ranges.trace):
        _ranges.end_a_range_at(max(each.most_rows for each in taken), compilation)
    for module in model.modules():
        _shared_expert.take_shared_expert(module, matrix_of)


def matrix_of(linear: Any) -> Matrix:
    if type(linear.quant_method) is UnquantizedLinearMethod:
        return Matrix(linear.weight.data)
    if (kernel := _fp8_kernel_of(linear)) is None:
        raise NotServed(f"their method is {type(getattr(linear, 'scheme', linear.quant_method)).__name__}")
    name, block = type(kernel).__name__, getattr(kernel, "weight_group_shape", None)
    if _maker_of(name) not in (_FP8_KERNELS if block is None else _BLOCK_KERNELS):
        raise NotServed(f"{name} lays out their weights in its own way")
    return dense.fp8_matrix(linear, block)


def _fp8_kernel_of(linear: Any) -> Any:
    method = linear.quant_method
    method = linear.scheme if type(method).__name__ in _METHODS_WITH_SCHEMES else method
    return method.fp8_linear if type(method).__name__ in _FP8_METHODS else None


def _maker_of(kernel: str) -> str:
    """Releases spell the rest of a kernel's name in different ways."""
    return re.sub("(?i)fp8|(block)?(scaled(mm)?)?(linear)?kernel$", "", kernel).replace("GEMM", "Gemm")
