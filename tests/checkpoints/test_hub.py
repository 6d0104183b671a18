"""A Hub id is read at one commit, and each file is asked for once. The client talks to a local server."""

import hashlib
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from briskmoe import Experts
from briskmoe.checkpoints import files
from briskmoe.cli.main import main
from briskmoe.integrations.transformers import load_model
from support import checkpoint_writers as writers
from support.tiny_models import logits_of, tiny_model

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, _, file = self.path.removeprefix("/someone/tiny/resolve/").partition("/")
        hub.requests[self.command, file] += 1
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not (hub.commits[commit] / file).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = (hub.commits[commit] / file).read_bytes()
        if self.command == "GET":
            hub.branches |= hub.pushed_meanwhile
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data)

    do_GET = do_HEAD

    def reply(self, status, headers, data=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`main` is at a commit with one file for each expert. A later one has other weights."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    newer = writers.unquantized()
    newer.tensors = {name: -tensor for name, tensor in newer.tensors.items()}
    server.commits = {OLD: writers.unquantized().save(tmp_path / OLD, 4), NEW: newer.save(tmp_path / NEW, 4)}
    server.branches, server.pushed_meanwhile, server.requests = {"main": OLD, "next": NEW}, {}, Counter()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(files, "_BYTES_BETWEEN_UNMAPS", 1)  # as with large tensors, files are opened often
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    yield server
    server.shutdown()
    server.server_close()


def w2_of(**options):
    return Experts.from_checkpoint("someone/tiny", 0, **options).dequantize()[1]


def test_only_the_shards_files_are_fetched_and_each_once(hub):
    assert torch.equal(w2_of(ep_rank=2, ep_size=4), writers.unquantized().w2[2:3])
    assert {file for _, file in hub.requests if file.endswith(".safetensors")} == {"part-2.safetensors"}
    assert max(hub.requests.values()) == 1


def test_a_revision_is_a_branch_or_a_commit(hub):
    for revision in ("next", NEW):
        assert torch.equal(w2_of(revision=revision), -writers.unquantized().w2)
    with pytest.raises(ValueError, match="revision: got 'v9'"):
        w2_of(revision="v9")


def test_a_push_during_the_load_changes_nothing(hub):
    hub.pushed_meanwhile = {"main": NEW}
    assert torch.equal(w2_of(), writers.unquantized().w2)
    assert torch.equal(w2_of(), -writers.unquantized().w2)


def test_offline_the_cache_serves(hub, monkeypatch):
    expected = w2_of(ep_size=2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(w2_of(ep_size=2), expected)
    with pytest.raises(ValueError, match=r"cannot fetch part-2\.safetensors"):
        w2_of()


def test_a_whole_model_is_read_at_one_commit(hub, tmp_path):
    model = tiny_model("qwen3_moe")
    hub.commits[NEW] = tmp_path / "model"
    model.save_pretrained(hub.commits[NEW], max_shard_size="500KB")
    hub.pushed_meanwhile = {"next": OLD}
    loaded = load_model("someone/tiny", revision="next", dtype=torch.float32)
    torch.testing.assert_close(logits_of(loaded), logits_of(model))
    assert max(hub.requests.values()) == 1


def test_info_fetches_no_weights(hub, capsys):
    assert main(["info", "--config", "someone/tiny", "--engine", "vllm"]) == 0
    assert "Weights are unquantized" in capsys.readouterr().out
    assert not [file for _, file in hub.requests if "safetensors" in file]
