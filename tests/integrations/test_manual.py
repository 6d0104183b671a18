"""The examples in docs/integrations.md run, with tiny models in place of those on the Hub."""

import functools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import checkpoint_writers as writers
from support.ranks import LOOPBACK
from support.tiny_models import logits_of, tiny_model

PAGE = Path(__file__).parents[2] / "docs/integrations.md"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the examples would start NCCL")
def test_examples(tmp_path, monkeypatch):
    # A folder wins over the Hub id that it is named after.
    monkeypatch.chdir(tmp_path)
    granite = tiny_model("granitemoe", num_hidden_layers=4, num_local_experts=32)
    granite.save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    writers.save_gpt_oss_model(tiny_model("gpt_oss", torch.bfloat16), tmp_path / "openai/gpt-oss-20b")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    alone = {"init_method": (tmp_path / "store").as_uri(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", functools.partial(dist.init_process_group, **alone))

    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        exec(example, names)

    assert names["model"].model.layers[3].block_sparse_moe.experts.packed.format == "mxfp4"
    assert logits_of(names["gpt_oss"]).isfinite().all()
    assert names["y"].shape == (16, 128)
