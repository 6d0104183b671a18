"""Which of a checkpoint's experts belong to which module of a model, by transformers' own renamings."""

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from briskmoe.checkpoints import naming
from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.integrations.transformers._llama4 import adapt_blocks
from briskmoe.integrations.transformers._modules import experts_modules


def stored_experts(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, naming.ExpertsModule]:
    """By the module's name. Those that transformers splits or otherwise rearranges are left out."""
    adapt_blocks(model)
    modules, state = experts_modules(model), model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def module_of(stored: naming.ExpertsModule, down: naming.Projection) -> str | None:
        # The names that its weight would have if it were not quantized.
        block = stored.name.removesuffix(".experts")
        spellings = (f"{stored.name}.down_proj", f"{down.module}.weight", f"{block}.down_proj.weight")
        for key in (*spellings, *down.tensors.values()):
            for applied in ((renamings, converters), ([], [])):
                renamed, _ = rename_source_key(key, *applied, model.base_model_prefix, state)
                if renamed in state and renamed.removesuffix(".down_proj") in modules:
                    return renamed.removesuffix(".down_proj")
        return None

    found = {}
    for stored in checkpoint.experts_modules:
        experts, foreign = stored.projections(), stored.foreign_tensor()
        if foreign and foreign.startswith(f"{stored.name}.packed."):
            raise naming.unknown_tensor(checkpoint.source, stored, foreign)
        down = next((roles["down"] for roles in experts.values() if "down" in roles), None)
        name = None if down is None or (foreign and stored.is_aside) else module_of(stored, down)
        if name is not None and len(experts) <= len(modules[name].down_proj):
            found[name] = stored
    for pair in model.all_tied_weights_keys.items():  # an encoder and a decoder can share their experts
        names = [key.removesuffix(".down_proj") for key in pair]
        for name, twin in (names, names[::-1]):
            if name in modules and twin in found:
                found.setdefault(name, found[twin])
    return found
