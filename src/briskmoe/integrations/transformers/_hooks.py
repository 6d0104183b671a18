"""The two places where transformers has no hook: around a save, and before it picks a quantizer."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, modeling_utils

from briskmoe.checkpoints.staging import staged
from briskmoe.integrations.transformers._reopening import mark_config, quantizer_for
from briskmoe.integrations.transformers._saving import Saver


def install() -> None:
    """Other models, and other checkpoints, go straight to transformers' own code."""
    save = PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: PreTrainedModel, *arguments: Any, **options: Any) -> Any:
        is_ours = isinstance(getattr(model, "hf_quantizer", None), Saver)
        if not is_ours or getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            return save(model, *arguments, **options)
        given = inspect.signature(save).bind(model, *arguments, **options).arguments
        given |= given.pop("kwargs", {})
        return _save(save, given.pop("self"), **given)

    PreTrainedModel.save_pretrained = save_pretrained
    modeling_utils.get_hf_quantizer = functools.partial(quantizer_for, modeling_utils.get_hf_quantizer)


def _save(
    save: Callable[..., None],
    model: PreTrainedModel,
    save_directory: str | Path,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    model.hf_quantizer.is_serializable()
    if push_to_hub and options.get("variant"):
        raise ValueError("variant: got one with push_to_hub; expected one or the other")
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return
    folder = Path(save_directory)
    with staged(folder, options.get("variant")) as new, model.hf_quantizer.saving(options.get("state_dict")):
        save(model, new, **options)
        mark_config(new, model.config)
    if push_to_hub:  # save_pretrained would upload the config before it is marked
        passed = options.keys() & {"commit_message", "create_pr", "max_shard_size", "private", "token"}
        model.push_to_hub(options.get("repo_id", folder.name), **{name: options[name] for name in passed})
