"""Static scales calibrated for the weights' encoding saturate nothing, whichever a GPU multiplies."""

import pytest
import torch

from briskmoe.specs import GROUPED
from support.layers import random_inputs, random_model
from support.oracles import oracle
from support.rig import BACKENDS, Rig, case

STORAGES = {"fp8_tensor": 448, "fp8_channel_fnuz": 240, "int4_channel": 448}


@pytest.mark.parametrize(("backend", "storage"), [case(each, name) for each in BACKENDS for name in STORAGES])
def test_calibrated_static_scales_keep_the_bound(backend, storage):
    model = random_model(storage, experts=1, hidden=128, inter=128)
    inputs = random_inputs(model, tokens=9, top_k=1)
    inputs = inputs._replace(x=inputs.x.sign())  # every value is the largest
    hidden = oracle.activate(inputs.x.double() @ oracle.matrix(model.up, 0).T, model.activation, gated=True)
    scales = torch.tensor([[1.0], [hidden.abs().max().item()]]) / STORAGES[storage]
    rig = Rig(backend, model.replace(input_scale=scales[0], intermediate_scale=scales[1]))
    out = rig.check(inputs, rig.plan(inputs, GROUPED))
    assert oracle.relative_error(out, oracle.moe(model, inputs).values) < oracle.WHOLE_ERROR["a8"]
