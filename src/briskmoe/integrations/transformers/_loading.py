"""Loads a checkpoint into a transformers model without ever expanding its experts."""

import copy
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.dense import lazy_state_dict
from briskmoe.checkpoints.sources import Source, open_source
from briskmoe.checks.arguments import FLOATS, check_choice
from briskmoe.experts import Experts
from briskmoe.formats.format import PRECISIONS
from briskmoe.integrations.transformers._attaching import ExpertsRemover, Stored
from briskmoe.integrations.transformers._backend import NAME, drop_weights
from briskmoe.integrations.transformers._exaone import add_clamps
from briskmoe.integrations.transformers._matching import stored_experts
from briskmoe.integrations.transformers._modules import experts_modules, pack_module
from briskmoe.integrations.transformers._saving import forget_quantization, make_savable

# Programs rely on getting the text model of these wrappers, as AutoModelForCausalLM gives it too.
_TEXT_MODEL_BY_DEFAULT = ("qwen3_5", "qwen4")


@register_quantization_config(NAME)
class _PackedConfig(QuantizationConfigMixin):
    def __init__(self, checkpoint: Checkpoint | None = None, stored: Stored | None = None, **unused: Any):
        self.quant_method, self.checkpoint, self.stored = NAME, checkpoint, stored

    def __deepcopy__(self, memo: object) -> "_PackedConfig":
        return self  # transformers copies the config, and the checkpoint holds open files

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}


@register_quantizer(NAME)
class _Remover(ExpertsRemover):
    def _process_model_before_weight_loading(self, model: PreTrainedModel, **unused: Any) -> None:
        add_clamps(model)
        self.remove_experts(model, self.quantization_config.checkpoint, self.quantization_config.stored)


def load_model(
    source: Source,
    *,
    revision: str | None = None,
    model_class: type[PreTrainedModel] | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    precision: str | None = None,
) -> PreTrainedModel:
    """A model from a folder or Hub id, whose experts stay in the checkpoint's format.

    Other quantized layers are dequantized to `dtype`. `precision` overrides the checkpoint's. Without
    `model_class`, it is the causal language model, or the multimodal model that the checkpoint names.
    """
    check_choice("dtype", dtype, FLOATS)
    check_choice("precision", precision, (*PRECISIONS, None))
    if model_class is not None and not _is_model_class(model_class):
        raise TypeError(f"model_class: got {model_class!r}; expected a subclass of PreTrainedModel")
    checkpoint = Checkpoint(open_source(source, revision))
    model_class, config = _class_and_config(checkpoint, model_class)
    with torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    stored = stored_experts(skeleton, checkpoint)

    model = _load_the_rest(checkpoint, skeleton, config, stored, dtype).to(device)
    read: dict[str, Experts] = {}  # tied modules share theirs
    for name, module in logging.tqdm(experts_modules(model).items(), desc="Loading experts"):
        if name not in stored:
            module.packed = pack_module(module, precision=precision)
            drop_weights(module)
            continue
        if stored[name].name not in read:
            read[stored[name].name] = model.hf_quantizer.read_experts(name, precision, device)
        module.packed = read[stored[name].name]
    make_savable(model)
    return model


def _class_and_config(
    checkpoint: Checkpoint, model_class: type[PreTrainedModel] | None
) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The config has no quantization. Code shipped with a checkpoint is never run."""
    settings = PreTrainedConfig._decode_special_floats(checkpoint.config.whole)  # a copy
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(f"config.json: model_type is {model_type!r}; expected one that transformers knows")
    config = CONFIG_MAPPING[model_type].from_dict(settings)
    forget_quantization(config)
    model_class = model_class or _default_class(config)
    text = config.get_text_config(decoder=True)
    return model_class, text if isinstance(text, model_class.config_class) else config


def _default_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_wrapper = config.get_text_config(decoder=True) is not config
    if causal and (not is_wrapper or config.model_type.startswith(_TEXT_MODEL_BY_DEFAULT)):
        return causal
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    usual = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
    for each in (*named, usual, causal):
        if each is not None and _is_model_class(each):
            return each
    raise ValueError(
        f"config.json: architectures is {config.architectures}; expected a class, or model_class="
    )


def _is_model_class(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, PreTrainedModel)


def _load_the_rest(
    checkpoint: Checkpoint,
    skeleton: PreTrainedModel,
    config: PreTrainedConfig,
    stored: Stored,
    dtype: torch.dtype,
) -> PreTrainedModel:
    """The model, with no weights in the experts modules that `stored` names."""
    ours = {name for module in stored.values() for name in module.tensor_names}
    model, report = type(skeleton).from_pretrained(
        None,
        config=config,
        state_dict=lazy_state_dict(checkpoint, checkpoint.tensors.file_of.keys() - ours, dtype, skeleton),
        dtype=dtype,
        quantization_config=_PackedConfig(checkpoint, stored),
        experts_implementation=NAME,
        ignore_mismatched_sizes=True,  # they are refused below, by name
        output_loading_info=True,
    )
    model.hf_quantizer.check_shapes(model, report["mismatched_keys"])
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random values
        raise ValueError(f"{checkpoint.source}: {len(missing)} tensors are missing: {', '.join(missing[:5])}")
    if generation := checkpoint.files.read_json("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(generation)
    model.name_or_path = model.config.name_or_path = checkpoint.source
    forget_quantization(model.config)
    return model
