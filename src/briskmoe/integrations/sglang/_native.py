"""SGLang's own method for a layer, and the parameters that it makes when no runner wants them changed."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from sglang.srt.layers.moe.utils import MoeRunnerBackend, bound_moe_backends
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_flags, get_model

from briskmoe.checks.arguments import WIDTH_STEP
from briskmoe.checks.sizes import round_up
from briskmoe.integrations.engines import declining
from briskmoe.integrations.engines.declining import NotServed
from briskmoe.integrations.engines.scheme import Scheme, Settings, block_size_of, scheme_of

_SERIALIZED = (
    "is_checkpoint_fp8_serialized",
    "is_checkpoint_nvfp4_serialized",
    "is_checkpoint_mxfp4_serialized",
)


def method_of(layer: Any) -> Any:
    native = layer.quant_config and layer.quant_config.get_quant_method(layer, layer.layer_name)
    return native or UnquantizedFusedMoEMethod(layer.use_flashinfer_trtllm_moe, layer.use_deep_gemm)


def create_plain_weights(layer: Any, intermediate_size_per_partition: int, **options: Any) -> Scheme:
    """In the layout of the checkpoint, which SGLang's loaders then fill."""
    with _plain_layouts(layer.quant_config):
        native = method_of(layer)
        _check_method(native, layer.scheme or native)  # some methods pass everything on to a scheme
        native.moe_runner_config = layer.moe_runner_config
        if getattr(native, "is_fp4_expert", False):
            options["fp4_scale_dtype"] = torch.float8_e8m0fnu
        elif hasattr(native, "_tp_weight_block_sizes") and native.block_quant and not native.use_mxfp8:
            native.moe_block_shape = shape = [_shard_block_size(layer, native.weight_block_size)] * 2
            native._tp_weight_block_sizes = lambda **sizes: (shape, shape)  # its own choice is not square
        width = round_up(intermediate_size_per_partition, WIDTH_STEP)  # the loaders fill the rest with zeros
        native.create_weights(layer=layer, intermediate_size_per_partition=width, **options)
        if getattr(native, "load_up_proj_weight_first", False):
            raise NotServed("their up rows are loaded before the gate's")
    layer.weight_load_method = native  # whose conventions SGLang's loaders follow
    scheme = scheme_of(layer, layer.hidden_size, Settings(layer.scheme, native))
    if scheme.format == "unquantized" and not isinstance(native, UnquantizedFusedMoEMethod):
        raise NotServed("they are quantized as they load")
    return scheme


def _check_method(native: Any, held: Any) -> None:
    config = getattr(held, "quant_config", held)
    serialized = [getattr(config, flag) for flag in _SERIALIZED if hasattr(config, flag)]
    declining.check_obstacles(
        {
            "the model brings its own method": any(
                not type(each).__module__.startswith("sglang.srt.layers.quantization.")
                for each in (native, held)
            ),
            "they are quantized as they load": (
                (serialized and not any(serialized)) or getattr(held, "dequantization_config", None)
            ),
        }
    )


def _shard_block_size(layer: Any, shape: list[int]) -> int:
    """A shard that ends inside a block gets smaller blocks, which repeat its scales."""
    side, shard = block_size_of(shape), layer.intermediate_size_per_partition
    is_ragged = layer.hidden_size % side or shard * layer.moe_tp_size % side
    if shard % side and (is_ragged or layer.use_presharded_weights or layer.allow_fp8_blockwise_tail):
        raise NotServed(f"their sizes ({layer.hidden_size}, {shard}) end inside FP8 blocks")
    return block_size_of([math.gcd(shard, side)] * 2)


@contextlib.contextmanager
def _plain_layouts(quant_config: Any) -> Iterator[None]:
    """SGLang's methods pad and reorder parameters for the runner in force, but not for these."""
    name = "" if quant_config is None else quant_config.get_name()
    may_be_nvfp4 = name.startswith("modelopt") or hasattr(quant_config, "nvfp4_config")
    runner = MoeRunnerBackend.MARLIN if may_be_nvfp4 else MoeRunnerBackend.AUTO
    if (bound := bound_moe_backends()) is None:
        scope = get_flags().moe.override(runner_backend=runner)
    else:
        scope = get_model().override(moe_backends=msgspec.structs.replace(bound, runner_backend=runner))
    with scope:
        yield
