"""A real model's layer against transformers' own result. `pytest -rP` shows the errors."""

import pytest
from safetensors.torch import load_file

import briskmoe
from briskmoe.specs import DIRECT, GROUPED, SMALL_BATCH
from support.oracles import granite, oracle

# Relative L2 error of the whole result. With FP8 it includes the rounding of the weights.
BOUNDS = {("unquantized", "a16"): 0.01, ("fp8_channel", "a16"): 0.06, ("fp8_channel", "a8"): 0.08}


@pytest.fixture(scope="module")
def layer(granite_folder):
    pytest.importorskip("transformers")
    return granite.read_layer(granite_folder)


def check(tensors, format, precision, rows=slice(None), path=GROUPED):
    experts = briskmoe.Experts.from_float(tensors["w1"], tensors["w2"], format)
    x, weights, ids, want = (tensors[name][rows] for name in ("x", "weights", "ids", "out"))
    got = briskmoe.fused_moe(x, experts, weights, ids, precision, tensors.get("expert_map"), path=path)
    error, bound = oracle.relative_error(got, want), BOUNDS[format, precision]
    print(f"{format} {precision} {path} on {x.device}: error {error:.4f} over {len(x)} tokens")
    assert error <= bound
    assert ((got - want).norm(dim=1) <= 2 * bound * want.norm(dim=1)).all()


@pytest.mark.download
@pytest.mark.parametrize(("format", "precision"), BOUNDS)
@pytest.mark.slow
def test_the_layer_and_its_slice_on_the_cpu(layer, format, precision):
    for tensors in layer:
        check(tensors, format, precision)  # on the grouped path, a CPU rounds the activations too


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "precision"), [("unquantized", "a16"), ("fp8_channel", "a8")])
@pytest.mark.parametrize(("path", "tokens"), [(DIRECT, 4), (SMALL_BATCH, 32), (GROUPED, None)])
def test_the_slice_through_the_kernels(request, format, precision, path, tokens):
    saved = granite.SLICE_FILE
    tensors = load_file(saved) if saved.exists() else request.getfixturevalue("layer")[1]
    check({name: tensor.cuda() for name, tensor in tensors.items()}, format, precision, slice(tokens), path)
