"""Shapes stand in for real layers, so both must lead to the same kernels."""

import copy

import pytest

from briskmoe.formats.registry import FORMATS
from briskmoe.kernels import packing
from briskmoe.kernels.operands import on_meta
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.tools import synthetic
from briskmoe.tools.synthetic import meta_layer
from support.tuning_helpers import layouts_of, run_helper

SHAPES = [
    *(Shape(format, 256, 128, 2, 2) for format in FORMATS),
    Shape("int4_group", 256, 128, 2, 2, zero_points=True, bias_dtype="bfloat16"),
    Shape("fp8_tensor", 256, 128, 2, 2, static_scales=True),
    *(Shape(format, 256, 128, kind=DENSE) for format in ("fp8_channel", "fp8_block")),
]


def traits(value):
    if isinstance(value, tuple):
        return [traits(part) for part in value]
    return (value.dtype, value.shape) if hasattr(value, "is_meta") else value


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_shape_is_packed_as_the_public_constructors_pack_it(shape, arch, monkeypatch):
    monkeypatch.setattr(packing, "layout_for", layouts_of(arch))
    real = copy.deepcopy(synthetic.random_weights(shape, "cpu"))  # goes through from_quantized
    assert traits(on_meta(real._layer)) == traits(meta_layer(shape, arch))


def test_a_prebuild_holds_every_kernel_of_a_block(tmp_path, child_env):
    built, launched = run_helper("prebuilt_block", str(tmp_path), env=child_env)
    assert any("with_shared" in key for key in launched) and set(launched) <= set(built)
