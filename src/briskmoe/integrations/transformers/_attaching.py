"""Has transformers load all of a model but its experts, and then gives it those, packed."""

import copy
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from briskmoe.checkpoints import naming
from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.layer import read_shard
from briskmoe.experts import Experts
from briskmoe.integrations.transformers._backend import drop_weights
from briskmoe.integrations.transformers._llama4 import adapt_blocks
from briskmoe.integrations.transformers._modules import ExpertsModule, check_module, experts_modules

Stored = dict[str, naming.ExpertsModule]  # by the name of the model's module


class ExpertsRemover(HfQuantizer):
    """A quantizer is transformers' only hook between building a model and loading its weights."""

    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def remove_experts(self, model: PreTrainedModel, checkpoint: Checkpoint, stored: Stored) -> None:
        adapt_blocks(model)
        self.checkpoint, self.stored, self.unloaded = checkpoint, stored, {}
        for name, module in experts_modules(model).items():
            check_module(module)
            if name in stored:
                self.unloaded[name] = copy.copy(module)
                self.unloaded[name]._parameters = dict(module._parameters)
                drop_weights(module)
                module._is_hf_initialized = True
        for key in [key for key in model.all_tied_weights_keys if key.rpartition(".")[0] in stored]:
            del model.all_tied_weights_keys[key]
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def check_shapes(self, model: PreTrainedModel, mismatched: Any = ()) -> None:
        """Some releases of transformers check none when a model has a quantizer."""
        loaded = {name: tensor.shape for name, tensor in model.state_dict().items()}
        for name, shape in (loaded | {name: shape for name, shape, _ in mismatched}).items():
            if shape != self._shapes.get(name, shape):
                raise ValueError(
                    f"{self.checkpoint.source}: {name} has shape {list(shape)}; "
                    f"expected the config's {list(self._shapes[name])}"
                )

    def read_experts(self, name: str, precision: str | None, device: torch.device | str) -> Experts:
        """The model's own module decides the sizes and the activation."""
        checkpoint, stored = self.checkpoint, self.stored[name]
        module: ExpertsModule = self.unloaded[name]
        count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
        config = checkpoint.config.layer(stored.layer).resized(count, hidden, is_aside=stored.is_aside)
        arguments = read_shard(checkpoint, stored, replace(config, given_activation=check_module(module)))
        arguments.update(precision=precision or arguments["precision"], device=device)
        experts = Experts._build(arguments)
        got = experts.num_experts, experts.hidden_size, experts.intermediate_size, experts.gated
        if got != (wanted := (count, hidden, width, module.has_gate)):
            raise ValueError(
                f"{checkpoint.source}: {stored.name} has (E, H, I, gated) = {got}; "
                f"expected the config's {wanted}"
            )
        return experts
