"""`briskmoe prebuild`, and the processes that serve from what it wrote."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch

import briskmoe
from briskmoe.bundles import serving
from briskmoe.cli.main import main
from briskmoe.kernels.runtime import launch
from briskmoe.plans import tables
from briskmoe.plans.table_file import read_table, write_table
from briskmoe.specs import target_of
from briskmoe.tools import synthetic
from support.tuning_helpers import H200, SMALL, command_line, row, run_helper

SHAPES = "format,hidden,intermediate,experts,top_k\nfp8_channel,256,128,8,8\n"
ROUTER = "--router", "experts=8,top_k=2"


def prebuild(folder, *options, env, arch="sm_90"):
    """Starts the command where it sees no GPU, with a compiler cache of its own inside `folder`."""
    env = env | {"CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(folder / "cache")}
    command = command_line("prebuild", "--arch", arch, "--out", folder / "built", *options)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=env, start_new_session=True, **pipes)


def finished(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


def build_and_move(folder, env, *options, arch="sm_90"):
    (folder / "shapes.csv").write_text(SHAPES)
    finished(
        prebuild(folder, "--shapes", folder / "shapes.csv", "--ids", "int32", *options, env=env, arch=arch)
    )
    return (folder / "built").rename(folder / "moved")


def serve(bundle, cache, env, *options):
    env = env | {"BRISKMOE_PREBUILT": str(bundle), "TRITON_CACHE_DIR": str(cache)}
    return run_helper("tuning_server", *options, env=env)


@pytest.mark.gpu
def test_a_bundle_built_without_a_gpu_serves_on_one_and_compiles_nothing(tmp_path, child_env):
    bundle = build_and_move(tmp_path, child_env, arch=target_of(torch.device("cuda", 0)).arch)
    shutil.rmtree(tmp_path / "cache")
    report = serve(bundle, tmp_path / "empty", child_env)
    assert report["compiled"] == []
    assert not [*(tmp_path / "empty").rglob("*.cubin"), *(tmp_path / "empty").rglob("*.hsaco")]
    assert report["errors"] and all(error <= 0.12 for error in report["errors"])  # twice a8's bound: one row


@pytest.mark.gpu
def test_nothing_compiles_on_a_gpu_after_a_warm_up(child_env):
    report = run_helper("tuning_server", "warm", env=child_env)
    assert report["compiled"] == []
    assert report["errors"] and all(error <= 0.12 for error in report["errors"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests on the GPU cover it")
@pytest.mark.slow
def test_nothing_compiles_late_after_a_prebuild_or_a_warm_up(tmp_path, child_env):
    bundle = build_and_move(tmp_path, child_env)
    assert serve(bundle, tmp_path / "empty", child_env) == {"compiled": [], "errors": [], "warnings": []}

    # The builder's cache spares the time; a kernel that is taken from it still counts as compiled.
    env = child_env | {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    assert run_helper("tuning_server", "warm", env=env)["compiled"] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the bundle is for the idle driver's card")
def test_a_bundle_serves_what_it_holds_and_names_what_it_lacks(tmp_path, child_env):
    bundle = build_and_move(tmp_path, child_env, "--max-tokens", 1)
    manifest = json.loads((path := bundle / "sm_90" / "manifest.json").read_text())
    assert all(
        entry["registers"] > 0 and entry["file"].endswith(".cubin") for entry in manifest["kernels"].values()
    )
    missing, _ = manifest["kernels"].popitem()
    path.write_text(json.dumps(manifest))
    report = serve(bundle, tmp_path / "cache", child_env, "short")
    assert manifest["kernels"] and report["compiled"] == [missing.partition("-")[0]]
    assert len(report["warnings"]) == 1 and missing in report["warnings"][0]


def test_a_bundle_follows_a_tuned_table_and_names_shapes_without_kernels(tmp_path, child_env):
    write_table(tmp_path / "tuned.csv", [row(1, bucket=1, target=H200)])
    (tmp_path / "odd.csv").write_text(SHAPES.replace("256", "100"))
    files = tmp_path / "odd.csv", tmp_path / "tuned.csv"
    process = prebuild(tmp_path, "--shapes", *files, "--max-tokens", 1, "--ids", "int32", env=child_env)
    assert "not built: sm_90, fp8_channel H=100 I=128" in finished(process, status=1)
    plans = {(each.card, each.plan) for each in read_table(tmp_path / "built" / "sm_90" / "plans.csv")}
    assert plans == {(card, row(1, bucket=1).plan) for card in ("", H200.card)}


@pytest.mark.slow
def test_eight_builders_share_a_cold_cache_and_a_folder(tmp_path, child_env, capsys):
    for process in [prebuild(tmp_path, *ROUTER, "--jobs", 1, env=child_env) for _ in range(8)]:
        finished(process)
    assert main(["info", "--bundle", str(tmp_path / "built")]) == 0
    assert "sm_90: 3 kernels, all sound" in capsys.readouterr().out


@pytest.fixture(scope="module")
def survivor(tmp_path_factory, child_env):
    """A small bundle, whose first builder was killed halfway."""
    folder = tmp_path_factory.mktemp("survivor")
    process = prebuild(folder, *ROUTER, "--jobs", 1, env=child_env, arch="gfx942")
    while not any((folder / "cache").glob("*/*.ttir")):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    finished(process, status=-signal.SIGKILL)
    finished(prebuild(folder, *ROUTER, env=child_env, arch="gfx942"))
    return folder


@pytest.fixture
def bundle(survivor, tmp_path, monkeypatch, shipped):
    monkeypatch.setattr(launch, "sources", [])
    monkeypatch.setattr(serving, "_bundles", {})
    return shutil.copytree(survivor / "built", tmp_path / "built")


def test_a_killed_builder_needs_no_clean_up(bundle):
    assert briskmoe.load_prebuilt(bundle) == 3
    assert all(path.read_bytes()[:4] == b"\x7fELF" for path in bundle.glob("gfx942/*.hsaco"))


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "does not match its checksum": lambda folder: next(folder.glob("*.hsaco")).write_bytes(b"\x7fELF"),
    "json is missing": lambda folder: next(folder.glob("_*.json")).unlink(),
    "plans.csv does not match": lambda folder: (folder / "plans.csv").write_text(""),
    "manifest.json cannot be read": lambda folder: (folder / "manifest.json").write_text('{"version": 1, '),
    "has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "stale: triton is 3.0.0": lambda folder: edit_manifest(folder, triton="3.0.0"),
    "stale: kernel_source": lambda folder: edit_manifest(folder, kernel_source="0"),
    "outside.hsaco is missing": lambda folder: edit_manifest(folder, kernels={"../outside": {}}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_stale_or_damaged_bundle_is_refused(message, bundle, monkeypatch):
    DAMAGE[message](bundle / "gfx942")
    with pytest.raises(ValueError, match=message):
        briskmoe.load_prebuilt(bundle)
    monkeypatch.setenv("BRISKMOE_PREBUILT", str(bundle))
    with pytest.warns(UserWarning, match=f"BRISKMOE_PREBUILT: .*{message}"):
        serving.load_from_environment()
    assert launch.sources == [] and tables.known_rows() == []


def test_building_again_mends_a_bundle_and_leaves_other_files(bundle, survivor, tmp_path, child_env):
    DAMAGE["does not match its checksum"](bundle / "gfx942")
    (bundle / "gfx942" / "notes.json").write_text("mine")
    (tmp_path / "cache").symlink_to(survivor / "cache")
    finished(prebuild(tmp_path, *ROUTER, env=child_env, arch="gfx942"))
    assert briskmoe.load_prebuilt(bundle) == 3
    assert (bundle / "gfx942" / "notes.json").read_text() == "mine"


@pytest.mark.parametrize("router", ["top_k=2", "experts=8,top_k=9", "experts=8,top_k=2,colour=red"])
def test_a_bad_router_is_refused_before_anything_is_written(router, tmp_path):
    assert main(["prebuild", "--arch", "sm_90", "--out", str(tmp_path / "out"), "--router", router]) == 2
    assert not (tmp_path / "out").exists()


def test_a_warm_up_on_the_cpu_only_checks_its_arguments():
    layer = synthetic.random_weights(SMALL, "cpu")
    assert briskmoe.warm_up(layer, 2) == 0
    with pytest.raises(TypeError, match="top_k: got None"):
        briskmoe.warm_up(layer)
    with pytest.raises(ValueError, match="x_scale_groups: got 3"):
        briskmoe.warm_up(layer, 2, x_scale_groups=3)
