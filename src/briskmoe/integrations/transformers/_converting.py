"""The conversion that leaves only packed weights in a model."""

from typing import Any

from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.utils import logging

from briskmoe.checks.arguments import check_flag
from briskmoe.integrations.transformers._backend import NAME, drop_weights
from briskmoe.integrations.transformers._blocks import check_block, fuse_block
from briskmoe.integrations.transformers._llama4 import adapt_blocks
from briskmoe.integrations.transformers._modules import check_module, experts_modules, pack_module
from briskmoe.integrations.transformers._saving import make_savable


def convert_experts(
    model: PreTrainedModel, format: str | None = None, *, fuse_blocks: bool = False, **options: Any
) -> PreTrainedModel:
    """Packs the model's experts as `format`, a layer at a time, frees the originals and returns the model.

    With no `format` the weights keep the one that they have. `options` go to `Experts.from_float`.
    If a layer fails, it and the later ones keep their weights, and the model still runs.
    With `fuse_blocks`, each block's router and routed experts run as one `moe_block`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model: got {type(model).__name__}; expected a transformers PreTrainedModel")
    check_flag("fuse_blocks", fuse_blocks)
    adapt_blocks(model)
    modules = {
        name: module for name, module in experts_modules(model).items() if not hasattr(module, "packed")
    }
    if not modules:
        raise ValueError(
            "model: its experts are already converted, by convert_experts or load_model; "
            "expected one that has its original weights, as from_pretrained gives"
        )
    for name, module in modules.items():
        check_module(module)
        # transformers sums the ranks' outputs only while the module holds sharded parameters.
        if any(isinstance(tensor, DTensor) or tensor.is_meta for tensor in module.parameters()):
            raise ValueError(
                f"model: {name} is sharded or offloaded; expected weights that lie whole on a device"
            )
    blocks = [model.get_submodule(name.rpartition(".")[0]) for name in modules if fuse_blocks]
    for block in blocks:
        check_block(block)
    for module in logging.tqdm(modules.values(), desc="Packing experts"):
        experts = pack_module(module, format, **options)
        model.set_experts_implementation(NAME)
        drop_weights(module)
        module.packed = experts
        if module is next(iter(modules.values())):  # now, because a later layer may fail
            make_savable(model)
    for block in blocks:
        fuse_block(block)
    return model
