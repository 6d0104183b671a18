"""A checkpoint's config, quantization and tensors: what the loader and the commands all read it through."""

import functools

from briskmoe.activation import Activation
from briskmoe.checkpoints.files import Tensors
from briskmoe.checkpoints.model_config import ModelConfig
from briskmoe.checkpoints.naming import ExpertsModule, experts_modules
from briskmoe.checkpoints.quantization import Quantization
from briskmoe.checkpoints.sources import CONFIG, Files

MISTRAL_CONFIG = "params.json"


class Checkpoint:
    """Only the config is read at first, so a folder without weights serves to describe a model."""

    def __init__(self, files: Files, config_file: str = CONFIG, activation: Activation | None = None) -> None:
        self.files, self.source = files, files.name
        config, wanted = files.read_json(config_file), config_file
        if config is None and config_file == CONFIG:
            config, config_file = files.read_json(MISTRAL_CONFIG), MISTRAL_CONFIG
        if config is None:
            raise ValueError(f"found no {wanted} in '{self.source}'; expected a Hugging Face checkpoint")
        if config_file == MISTRAL_CONFIG:
            config = {"model_type": "mistral"} | config
        self.config = ModelConfig(config, activation)

    @functools.cached_property
    def quantization(self) -> Quantization:
        return Quantization(self.config, self.files)

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.files)

    @functools.cached_property
    def experts_modules(self) -> list[ExpertsModule]:
        return experts_modules(self.tensors.file_of)

    def experts_of_layer(self, layer: int) -> ExpertsModule:
        """Those of the language model."""
        modules = [module for module in self.experts_modules if not module.is_aside]
        found = [module for module in modules if module.layer == layer]
        if len(found) > 1:
            names = ", ".join(module.name for module in found)
            raise ValueError(f"layer: {layer} names several sets of experts ({names}); expected one")
        if not found:
            exists = any(f".layers.{layer}." in f".{name}" for name in self.tensors.file_of)
            fault = "is a dense layer, with no routed experts" if exists else "does not exist"
            layers = ", ".join(map(str, sorted({module.layer for module in modules})))
            expected = f"one of {layers}" if modules else "a mixture-of-experts model"
            raise ValueError(f"layer: layer {layer} of {self.source} {fault}; expected {expected}")
        return found[0]
