"""Makes `from_pretrained` give the model that was saved, where transformers alone would misread it.

Such a checkpoint is standard compressed-tensors, which engines read. Its config also has a key that makes
transformers raise, unless `quantizer_for` has taken the load over.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.utils.quantization_config import QuantizationConfigMixin

from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.sources import CONFIG, Folder, Settings
from briskmoe.integrations.transformers._attaching import ExpertsRemover
from briskmoe.integrations.transformers._backend import NAME
from briskmoe.integrations.transformers._matching import stored_experts
from briskmoe.integrations.transformers._modules import experts_modules, own_layout
from briskmoe.integrations.transformers._saving import ALL_EXPERTS, forget_quantization, make_savable

# transformers raises an error that quotes this key's value, if that is not the name of a safetensors file.
_GUARD_KEY = "transformers_weights"
_GUARD = "these quantized experts need `import briskmoe.integrations.transformers` before from_pretrained"
_TARGETS_END = repr(ALL_EXPERTS.removeprefix("re:.*"))[1:]
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_FORMATS_READ = ("float-quantized", "mxfp4-pack-quantized", "pack-quantized")


def mark_config(folder: Path, config: PreTrainedConfig) -> None:
    """transformers leaves the key out of a config that it saves, so it is added to the file."""
    whole = json.loads((folder / CONFIG).read_bytes())
    if settings := whole.get("quantization_config"):
        marks = {"quantization_config": settings} if _is_read(config, settings) else {_GUARD_KEY: _GUARD}
        for part in _parts(whole):  # a class for the text model alone sees only its own part
            part.update(marks)
        (folder / CONFIG).write_text(json.dumps(whole, indent=2, sort_keys=True) + "\n")


def _parts(settings: Settings) -> Iterator[Settings]:
    yield settings
    for key in _NESTED:
        if isinstance(settings.get(key), dict):
            yield from _parts(settings[key])


def _is_read(config: PreTrainedConfig, settings: Settings) -> bool:
    """transformers decodes all experts by one scheme, with one scale, and only while it stacks them."""
    first, *others = settings["config_groups"].values()
    if others or first["targets"] != [ALL_EXPERTS] or first["format"] not in _FORMATS_READ:
        return False
    if first["weights"]["strategy"] == "block" or not first["weights"]["symmetric"]:
        return False
    model_type = config.get_text_config(decoder=True).model_type
    if model_type == "llama4_text":  # it gives this model a Linear for each projection
        return True
    types = {config.model_type, model_type}
    conversions = [each for name in types for each in get_checkpoint_conversion_mapping(name) or ()]
    sources = [each.source_patterns[0] for each in conversions if hasattr(each, "operations")]
    stacked = [source for source in sources if re.search(r"experts\\?\.\*", source)]
    # It also tries to unpack every other weight that it rearranges, and fails.
    unpacks_others = any(source.endswith("weight") for source in set(sources) - set(stacked))
    # It splits ERNIE-VL's stacks by modality, which were saved apart.
    is_split = model_type.startswith("ernie4_5_vl")
    return bool(stacked) and not is_split and (first["format"] == "float-quantized" or not unpacks_others)


def _needs_us(config: PreTrainedConfig) -> bool:
    if getattr(config, _GUARD_KEY, None) == _GUARD:
        return True
    # Checkpoints from before the guard are known by their targets.
    settings = getattr(config, "quantization_config", None)
    if not isinstance(settings, dict) or _TARGETS_END not in repr(settings.get("config_groups")):
        return False
    return not _is_read(config, settings)


def quantizer_for(
    original: Callable[..., Any], config: Any, given: Any, device_map: Any, *others: Any, **options: Any
) -> tuple[Any, Any, Any]:
    """Stands in for transformers' `get_hf_quantizer`."""
    if not _needs_us(config):
        return original(config, given, device_map, *others, **options)
    if given is not None and getattr(given, "quant_method", None) != "compressed-tensors":
        raise ValueError(f"quantization_config: got {given!r} for quantized experts; expected none")
    if getattr(config, "distributed_config", None) is not None:
        raise ValueError("distributed_config: got one for packed experts; expected a model on one rank")
    forget_quantization(config)
    wants_floats = getattr(given, "dequantize", False) or config._experts_implementation not in (None, NAME)
    return _Reopener(wants_floats), config, device_map


class _Listed(Folder):
    """The weights are those that transformers chose, which may be a variant's."""

    def __init__(self, weights: list[str]) -> None:
        super().__init__(Path(weights[0]).parent)
        self._weights = [Path(file).name for file in weights]

    def path(self, file: str) -> Path | None:
        return super().path(file) if file in (CONFIG, *self._weights) else None

    def unindexed_weights(self) -> list[str]:
        return self._weights


class _Reopener(ExpertsRemover):
    def __init__(self, wants_floats: bool) -> None:
        super().__init__(QuantizationConfigMixin(NAME), pre_quantized=False)
        self._wants_floats = wants_floats

    def preprocess_model(self, model: PreTrainedModel, **options: Any) -> None:
        if not options.get("checkpoint_files"):
            raise ValueError(
                "state_dict: got one with the config of quantized experts; expected their folder"
            )
        checkpoint = Checkpoint(_Listed(options["checkpoint_files"]))
        stored = stored_experts(model, checkpoint)
        if lost := [name for name in experts_modules(model) if name not in stored]:
            raise ValueError(f"{checkpoint.source}: the tensors of {lost[0]} are missing")
        self.remove_experts(model, checkpoint, stored)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, r"experts\.(?!e_score_correction_bias)"}

    def postprocess_model(self, model: PreTrainedModel, **unused: Any) -> None:
        del model.hf_quantizer
        self.check_shapes(model)
        for name in self.stored:
            module, block = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
            device = next(block.parameters(), model).device
            if device.type == "meta":
                raise ValueError(f"device_map: it offloads {name}; expected packed experts on a device")
            experts = self.read_experts(name, None, device)
            if not self._wants_floats:
                module.packed = experts
                continue
            floats = {key: bias for key, bias in experts._plain(device).items() if key.endswith("_bias")}
            floats |= dict(zip(("w1", "w2"), experts.dequantize()))
            for key, tensor in own_layout(module, floats).items():
                setattr(module, key, torch.nn.Parameter(tensor.to(getattr(self.unloaded[name], key).dtype)))
        if self._wants_floats:
            del model._weight_conversions  # they leave out the experts', which were not used
        else:
            model.set_experts_implementation(NAME)
            make_savable(model)
