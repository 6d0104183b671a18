"""What `save_pretrained` writes for packed experts: compressed-tensors, or plain weights if not quantized."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from briskmoe.checkpoints import writing
from briskmoe.checkpoints.matrix import QUANTIZER_SUFFIXES
from briskmoe.checkpoints.sources import Settings
from briskmoe.integrations.transformers._backend import NAME
from briskmoe.integrations.transformers._modules import ExpertsModule, check_module, own_layout

ALL_EXPERTS = r"re:.*experts\.\d+\.\w+$"
_CPU, _META = torch.device("cpu"), torch.device("meta")


class Saver(HfQuantizer):
    """`save_pretrained` asks a model's quantizer whether it can be saved, and then for its tensors."""

    is_trainable = False
    is_compileable = True
    _given_state: dict[str, torch.Tensor] | None = None

    def __init__(self, modules: dict[str, ExpertsModule], other_quantized: str | None) -> None:
        super().__init__(QuantizationConfigMixin(NAME))
        self._modules, self._other_quantized = modules, other_quantized

    def is_serializable(self) -> bool:
        """Nothing has been written when this is asked. A False could not say why."""
        try:
            if self._other_quantized:
                raise ValueError(f"{self._other_quantized} is in another library's quantized format")
            self._config_groups()
        except ValueError as error:
            raise ValueError(
                f"save_pretrained: {error}; expected a model that a standard checkpoint can hold "
                "(its state_dict and a pickle can hold any)"
            ) from None
        return True

    @contextlib.contextmanager
    def saving(self, state_dict: dict[str, torch.Tensor] | None) -> Iterator[None]:
        """transformers drops its caller's `state_dict` when a model has a quantizer."""
        self._given_state = state_dict
        try:
            yield
        finally:
            del self._given_state

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, torch.Tensor], Settings]:
        packed = {name: module for name, module in self._modules.items() if hasattr(module, "packed")}
        given = self._given_state
        state = _state_without_packed(model, list(packed.values())) if given is None else dict(given)
        _skip_checked_transposes(model)
        *up_names, down_name = _projection_names(model, next(iter(self._modules)))
        for name, module in packed.items():
            plain = module.packed._plain(_CPU) if given is None else _take_plain(state, name, module)
            if module.packed.format == "unquantized":
                tensors = own_layout(module, plain)
            else:
                names = up_names if module.has_gate else up_names[1:]
                tensors = writing.expert_tensors(module.packed.format, plain, names, down_name)
            state |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        forget_quantization(model.config)
        if groups := self._config_groups():
            linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
            model.config.quantization_config = writing.quantization_config(groups, ignore=linears)
        return state, {}

    def _config_groups(self) -> list[Settings]:
        members = defaultdict(list)
        for name, module in self._modules.items():
            if group := _config_group(name, module):
                members[json.dumps(group)].append(name)
        groups = []
        for settings, names in members.items():
            layers = ""
            if len(names) < len(self._modules):
                numbers = re.findall(r"(?:layers|blocks)\.(\d+)\.", " ".join(names))
                layers = rf"(layers|blocks)\.({'|'.join(numbers)})\..*"
            groups.append(
                {"targets": [ALL_EXPERTS.replace("experts", f"{layers}experts")], **json.loads(settings)}
            )
        return groups


def make_savable(model: PreTrainedModel) -> None:
    """Also the models inside it, each of which has a `save_pretrained` of its own."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            modules = {name: each for name, each in part.named_modules() if hasattr(each, "is_concatenated")}
            if modules:
                if not isinstance(getattr(part, "hf_quantizer", None), Saver | None):
                    # The conversions that it noted, to undo them when saving, were that quantizer's.
                    vars(part).pop("_weight_conversions", None)
                part.hf_quantizer = Saver(modules, _first_quantized(part, modules))


def forget_quantization(config: Any) -> None:
    for key in ("quantization_config", "transformers_weights"):
        vars(config).pop(key, None)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            forget_quantization(part)


def _first_quantized(model: PreTrainedModel, experts: dict[str, ExpertsModule]) -> str | None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        module, _, suffix = name.rpartition(".")
        is_codes = suffix == "weight" and tensor.itemsize == 1
        if (is_codes or suffix in QUANTIZER_SUFFIXES - {"scale"}) and module not in experts:
            return module
    return None


def _config_group(name: str, module: ExpertsModule) -> Settings | None:
    """None for unquantized experts. Raises ValueError for any that would not be read back as they are."""
    if not hasattr(module, "packed"):  # its conversion failed
        if module.down_proj.itemsize == 1:
            raise ValueError(f"{name} is in another library's quantized format")
        return None
    packed = module.packed
    plain, options = packed._plain(_META), packed._options()
    as_configured = {
        "activation": packed.activation == check_module(module),
        "weight_on_input": options["weight_on_input"] == getattr(module, "weight_on_input", False),
        "biases": ("w1_bias" in plain) == ("w2_bias" in plain) == module.has_bias,
    }
    if changed := [option for option, is_same in as_configured.items() if not is_same]:
        raise ValueError(f"the model's config cannot tell of the {' and '.join(changed)} of {name}")
    if packed.format == "unquantized":
        return None
    return writing.config_group(packed.format, packed.precision, options["block_size"] or 0, plain)


def _state_without_packed(model: PreTrainedModel, modules: list[ExpertsModule]) -> dict[str, torch.Tensor]:
    """Else every layer would be unpacked at once, on its GPU."""
    held = [module._modules.pop("packed") for module in modules]
    try:
        return dict(model.state_dict())
    finally:
        for module, packed in zip(modules, held):
            module.packed = packed


def _take_plain(state: dict[str, torch.Tensor], name: str, module: ExpertsModule) -> dict[str, torch.Tensor]:
    plain = {}
    for key, like in module.packed._plain(_META).items():
        tensor = state.pop(f"{name}.packed.{key}", None)
        if tensor is None or (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
            raise ValueError(f"state_dict: expected {name}.packed.{key} of {like.dtype} {list(like.shape)}")
        plain[key] = tensor.cpu()
    return plain


def _reads(model: PreTrainedModel, names: str) -> bool:
    """Whether transformers has a conversion for tensors with such names."""
    sources = (source for each in get_model_conversion_mapping(model) for source in each.source_patterns)
    return any(re.search(names, source) for source in sources)


def _projection_names(model: PreTrainedModel, module: str) -> tuple[str, ...]:
    """Those of the model's original checkpoints, from which transformers and vLLM gather the stacks."""
    is_numbered = _reads(model, r"experts.*\.w3\b")
    # A renaming that is meant for attention can catch every gate_proj.
    (saved_as,) = revert_weight_conversion(model, {f"{module}.0.gate_proj.weight_scale": torch.empty(0)})
    if is_numbered or ".gate_proj." not in saved_as:
        return "w1", "w3", "w2"
    return "gate_proj", "up_proj", "down_proj"


def _skip_checked_transposes(model: PreTrainedModel) -> None:
    """They change nothing in saving, but look up the shape of a parameter that is gone."""
    known = getattr(model, "_weight_conversions", None)
    known = get_model_conversion_mapping(model, add_legacy=False) if known is None else known
    kept = [each for each in known if not _is_checked_transpose(each)]
    if len(kept) < len(known):
        model._weight_conversions = kept


def _is_checked_transpose(conversion: object) -> bool:
    return any(getattr(step, "check_dims", False) for step in getattr(conversion, "operations", ()))
