"""Puts briskmoe into SGLang's MoE layers, through its registry of hooks."""

import contextvars
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from briskmoe.integrations.engines import self_check
from briskmoe.integrations.engines.declining import NotServed, reason_of
from briskmoe.integrations.engines.environment import serves_dense
from briskmoe.integrations.sglang._logging import log_once
from briskmoe.integrations.sglang._method import BriskMoEMethod
from briskmoe.integrations.sglang._selection import method_for

_model_type = contextvars.ContextVar("the type of the model that is being built", default="")
# Of the loaders that we serve. Each returns the model with its weights laid out.
_LAST_STEPS = (
    "DefaultModelLoader.load_weights",
    "DummyModelLoader.load_model",
    "RunaiModelStreamerLoader.load_model",
)


def install(precision: str | None) -> None:
    layer = "layers.moe.fused_moe_triton.layer.FusedMoE"
    updater = "model_executor.model_runner_components.weight_updater.WeightUpdater"
    hooks = {
        "model_loader.loader._initialize_model": (_note_the_model, "around"),
        f"{layer}.__setattr__": (functools.partial(_choose, precision), "around"),
        f"{layer}.__init__": (_finish, "after"),
        "layers.moe.ep_moe.layer.DeepEPMoE.__init__": (_finish, "after"),
        f"{updater}.update_weights_from_ipc": (_update_unpacked, "around"),
    }
    for target in hooks:  # SGLang would skip one that has moved and apply the others, which need it
        pkgutil.resolve_name(f"sglang.srt.{target}")
    for target, (hook, kind) in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType(kind))
    for target in _LAST_STEPS if serves_dense() else ():  # the experts need none of these
        HookRegistry.register(f"sglang.srt.model_loader.loader.{target}", _take_dense, HookType("around"))


def _note_the_model(build: Callable[..., Any], model_config: Any, *arguments: Any, **options: Any) -> Any:
    token = _model_type.set(model_config.hf_text_config.model_type)
    try:
        model = build(model_config, *arguments, **options)
    finally:
        _model_type.reset(token)
    for block in model.modules():  # nothing leads from a layer back to its block
        method = getattr(getattr(block, "experts", None), "quant_method", None)
        if isinstance(method, BriskMoEMethod):
            method.block = block
    return model


def _take_dense(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    model = load(*arguments, **options)
    try:
        methods = (getattr(each, "quant_method", None) for each in model.modules())
        # What rules out the experts, such as LoRA or offloading, rules these out too.
        if served := [each for each in methods if isinstance(each, BriskMoEMethod)]:
            from briskmoe.integrations.sglang._dense import take_layers

            take_layers(model, served)
    except Exception as error:  # whatever a release has changed, SGLang's own methods still work
        log_once(f"briskmoe leaves linear layers to SGLang: {reason_of(error)}")
    return model


def _choose(precision: str | None, assign: Callable[..., None], layer: Any, name: str, value: Any) -> None:
    """The constructor has no step to hook between choosing a method and using it, other than storing it."""
    if name == "quant_method" and value is not None and _is_choosing(layer):
        try:
            if name not in vars(layer):  # it first stores the method that it was given, usually None
                raise NotServed("the model brings its own method")
            value = method_for(layer, value, _model_type.get(), precision)
            log_once(f"briskmoe serves {value.scheme.format} experts")
        except Exception as error:  # whatever a release has changed, SGLang's own method still works
            log_once(f"briskmoe leaves experts to SGLang: {reason_of(error)}")
    assign(layer, name, value)


def _is_choosing(layer: Any) -> bool:
    return getattr(layer, "quant_method", None) is None


def _finish(result: None, layer: Any, *sizes: Any, **options: Any) -> None:
    if isinstance(layer.quant_method, BriskMoEMethod):
        layer.deprecate_flag = True  # without it, a DeepEPMoE calls SGLang's kernels itself
        layer.quant_method.built_with = self_check.flags_of(layer)


def _update_unpacked(update: Callable[..., Any], updater: Any, *request: Any, **options: Any) -> Any:
    """SGLang's other updates call `restore_weights_before_loading`; the checkpoint engine's does not."""
    modules = updater.get_model().modules()
    layers = [each for each in modules if isinstance(getattr(each, "quant_method", None), BriskMoEMethod)]
    for layer in layers:
        layer.quant_method.restore_weights_before_loading(layer)
    try:
        return update(updater, *request, **options)
    finally:  # an update that was refused has not packed them again
        for layer in layers:
            layer.quant_method.process_weights_after_loading(layer)
