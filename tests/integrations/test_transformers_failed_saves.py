"""Whenever a save ends, the folder holds one whole model."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest
import torch
import transformers

from briskmoe.integrations.transformers import convert_experts, load_model
from support.tiny_models import logits_of, tiny_model

SHARDS = {"one file": "1GB", "shards": "300KB"}


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


@contextlib.contextmanager
def before_each_move(action):
    """Every step that changes what a reader of the folder sees is a rename."""
    replace = os.replace

    def moving(*paths):
        action()
        replace(*paths)

    with mock.patch("os.replace", moving):
        yield


@pytest.fixture(
    params=[("shards", "shards"), ("shards", "one file"), ("one file", "shards")], ids=" to ".join
)
def overwrite(request, tmp_path):
    """A folder with a model and a user's file, and a function that quantizes it in place."""
    folder, (old, new) = tmp_path / "model", (SHARDS[each] for each in request.param)
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    model.save_pretrained(folder, max_shard_size=old)
    (folder / "notes.txt").write_text("mine")
    convert_experts(model, "fp8_block")
    return folder, model, lambda: model.save_pretrained(folder, max_shard_size=new)


def test_a_save_leaves_nothing_of_the_old_checkpoint(overwrite, tmp_path):
    folder, model, save = overwrite
    (folder / "quantize_config.json").write_text("{}")
    (folder / "config.json").chmod(0o600)
    save()
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o600
    after = contents(folder)
    shutil.rmtree(folder)
    save()
    assert after == contents(folder) | {"notes.txt": b"mine"}
    assert torch.equal(logits_of(load_model(folder, dtype=torch.float32)), logits_of(model))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_at_any_step_changes_nothing(overwrite, error):
    folder, _, save = overwrite
    before = contents(folder)
    with mock.patch("transformers.modeling_utils.safe_save_file", side_effect=error), pytest.raises(error):
        save()
    for step in itertools.count():
        assert contents(folder) == before
        failing = mock.Mock(side_effect=itertools.chain([None] * step, [error], itertools.repeat(None)))
        with before_each_move(failing), contextlib.suppress(error):
            save()
            break
    assert step > 6


def test_a_kill_at_any_step_leaves_the_old_model(overwrite, tmp_path):
    folder, _, save = overwrite
    before, states = contents(folder), []
    with before_each_move(lambda: states.append(shutil.copytree(folder, tmp_path / str(len(states))))):
        save()
    assert len(states) > 6
    for state in states:
        if visible(state) != before:
            with pytest.raises((OSError, ValueError)):
                transformers.AutoModelForCausalLM.from_pretrained(state)
        load_model(state)
        assert visible(state) == before


def test_the_next_save_clears_what_a_killed_one_left(overwrite, tmp_path):
    folder, model, save = overwrite
    states = []
    with before_each_move(lambda: states.append(shutil.copytree(folder, tmp_path / str(len(states))))):
        save()
    for state in states[0], states[-1]:
        model.save_pretrained(state)
        assert set(contents(state)) == {
            "config.json",
            "generation_config.json",
            "model.safetensors",
            "notes.txt",
        }


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(FileExistsError):
        convert_experts(tiny_model("qwen3_moe")).save_pretrained(tmp_path / "file")
    assert contents(tmp_path) == {"file": b"mine"}
