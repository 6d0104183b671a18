"""A made-up release of vLLM. What it computes must stay right, with us or without, and nothing may raise."""

import sys

import pytest
import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig

from briskmoe.integrations import vllm as plugin
from briskmoe.integrations.engines import self_check
from briskmoe.integrations.engines.scheme import as_rows
from briskmoe.integrations.vllm import _features, _rehearsal
from briskmoe.integrations.vllm._method import BriskMoEMethod
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm

LEAVES = "briskmoe leaves experts to vLLM: "


def triton_in_torch(kernel, output, hidden_states, w1, w2, topk_weights, topk_ids, **unused):
    """Stands in for vLLM's Triton kernel, on block FP8."""
    config = kernel.quant_config
    w1, w2 = (
        codes.float() * scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
        for codes, scale in ((w1, config.w1_scale), (w2, config.w2_scale))
    )
    gate, up = (hidden_states.float() @ w1.mT).chunk(2, -1)
    each = ((F.silu(gate) * up) @ w2.mT)[topk_ids, torch.arange(len(topk_ids))[:, None]]
    output.copy_((each * topk_weights[..., None]).where(topk_ids[..., None] >= 0, 0).sum(1))


class Renamed(fp8.Fp8MoEMethod):
    __module__ = fp8.__name__


class UpFirst(Renamed):
    """Its parameters have the up rows before the gate's."""

    __module__ = fp8.__name__

    def is_up_first(self, layer):
        return True

    def create_weights(self, layer, weight_loader, **sizes):
        def load(param, loaded_weight, weight_name, shard_id, **options):
            swapped = {"w1": "w3", "w3": "w1"} if self.is_up_first(layer) else {}
            return weight_loader(
                param, loaded_weight, weight_name, swapped.get(shard_id, shard_id), **options
            )

        super().create_weights(layer, weight_loader=load, **sizes)

    def process_weights_after_loading(self, layer):
        for parameter in (layer.w13_weight, layer.w13_weight_scale_inv) if self.is_up_first(layer) else ():
            parameter.data = torch.cat(parameter.chunk(2, 1)[::-1], 1)
        super().process_weights_after_loading(layer)


class UpFirstIfTheModelSaysSo(UpFirst):
    __module__ = fp8.__name__

    def is_up_first(self, layer):
        return getattr(layer, "up_first", False)


class NewParameter(Renamed):
    __module__ = fp8.__name__

    def create_weights(self, layer, **sizes):
        super().create_weights(layer, **sizes)
        layer.w13_rotation = torch.nn.Parameter(torch.eye(32), requires_grad=False)


@pytest.fixture(autouse=True)
def future(monkeypatch):
    monkeypatch.setattr(_features, "RELEASE", "9.9")
    monkeypatch.setattr(self_check, "_results", {})


@pytest.fixture
def release_with(monkeypatch, unforced_on, tmp_path):
    """Makes that class the method for FP8, and gives a checkpoint's experts."""

    def install(method, has_kernel=True, arch="sm_90"):
        unforced_on(arch)
        monkeypatch.setattr(fp8, "Fp8MoEMethod", method)
        if has_kernel:
            monkeypatch.setattr(TritonExperts, "apply", triton_in_torch)
            monkeypatch.setattr(TritonExperts, "expects_unquantized_inputs", True)
        return checkpoints.save("fp8_block", tmp_path)

    with vllm.configured():
        yield install


def is_ours(layer):
    return isinstance(layer.routed_experts.quant_method, BriskMoEMethod)


def test_a_renamed_class_is_served_without_the_routers_internals(release_with, logged, tmp_path, monkeypatch):
    monkeypatch.delattr(plugin, "_routing", raising=False)
    monkeypatch.setitem(sys.modules, f"{plugin.__name__}._routing", None)  # so that its import fails
    expected = release_with(Renamed)
    layer = vllm.load_layer(tmp_path)
    assert is_ours(layer) and is_ours(vllm.load_layer(tmp_path, prefix=f"second.{vllm.MODULE}"))
    vllm.assert_matches(vllm.run(layer), expected)
    assert logged() == [
        "briskmoe serves fp8_block experts",
        "briskmoe leaves routing to vLLM: vLLM 9.9 is untested",
    ]
    (distance,) = self_check._results.values()
    assert 0 < distance < vllm.BF16_ROUNDING


@pytest.mark.parametrize(("arch", "checks"), [("sm_90", 0), ("sm_89", 1)])
def test_a_tested_release_is_checked_on_a_card_that_is_not(arch, checks, release_with, tmp_path, monkeypatch):
    release_with(fp8.Fp8MoEMethod, arch=arch)
    monkeypatch.setattr(_features, "RELEASE", _features.TESTED_RELEASES[-1])
    monkeypatch.setenv("BRISKMOE_FORCE", "1")
    assert is_ours(vllm.load_layer(tmp_path)) and len(self_check._results) == checks


@pytest.mark.parametrize("force", ["0", "1"])
@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (UpFirst, "in the self-check, fp8_block experts were "),
        (NewParameter, "they have a parameter w13_rotation"),
    ],
)
def test_a_changed_layout_stays_with_vllm(method, reason, force, release_with, logged, tmp_path, monkeypatch):
    expected = release_with(method)
    monkeypatch.setenv("BRISKMOE_FORCE", force)
    layer = vllm.load_layer(tmp_path)
    assert type(layer.routed_experts.quant_method) is method
    vllm.assert_matches(vllm.run(layer), expected)
    (message,) = logged()
    assert message.startswith(LEAVES + reason)


def test_an_interface_that_our_method_no_longer_fits(release_with, logged, tmp_path, monkeypatch):
    expected = release_with(Renamed)
    monkeypatch.setattr("briskmoe.integrations.vllm._kernel.maybe_make_prepare_finalize", lambda: None)
    layer = vllm.load_layer(tmp_path)
    vllm.assert_matches(vllm.run(layer), expected)
    (message,) = logged()
    assert not is_ours(layer) and message.startswith(f"{LEAVES}TypeError: ")


def test_what_cannot_be_checked_stays_unless_forced(release_with, logged, tmp_path, monkeypatch):
    release_with(Renamed, has_kernel=False)
    assert not is_ours(vllm.build_layer(tmp_path))
    assert not is_ours(vllm.build_layer(tmp_path, prefix="dispatched", dp_size=2))
    assert ["did not run in the self-check" in logged()[0], "cannot send rows" in logged()[1]] == [True, True]
    monkeypatch.setenv("BRISKMOE_FORCE", "1")
    assert is_ours(vllm.build_layer(tmp_path, prefix="forced"))


def test_a_flag_that_the_model_sets_later_is_checked_too(release_with, tmp_path):
    expected = release_with(UpFirstIfTheModelSaysSo)
    harmless, harmful = (vllm.build_layer(tmp_path, prefix=f"{at}.{vllm.MODULE}") for at in "ab")
    harmless.routed_experts.is_last = harmful.routed_experts.up_first = True
    for layer in (harmless, harmful):
        vllm.load_weights(layer, tmp_path)
    vllm.assert_matches(vllm.run(vllm.process(harmless)), expected)
    with pytest.raises(
        RuntimeError, match=r"^the model set up_first on b\..* after briskmoe had accepted it"
    ):
        vllm.process(harmful)


def test_a_hook_that_has_gone_leaves_the_plug_in_off(logged, monkeypatch):
    monkeypatch.delattr(RoutedExperts, "_get_quant_method")
    plugin.register()
    (message,) = logged()
    assert message.startswith("briskmoe stays off in vLLM") and "_get_quant_method" in message


@pytest.mark.parametrize(
    "name",
    [
        "bf16",
        "fp8_static",
        "compressed_channel",
        "modelopt_mxfp8",
        "compressed_mxfp4",
        "modelopt_nvfp4",
        "compressed_nvfp4",
        "awq",
        "gptq",
        "compressed_int8",
        "compressed_w8a8",
    ],
)
def test_the_random_layer_of_each_format_shows_a_swap_of_gate_and_up(name, logged, tmp_path, monkeypatch):
    """vLLM has no kernels for them here, so our own method plays its part."""

    def swapped(layers):
        layer, scheme = layers.ours()
        process = layer.quant_method.process_weights_after_loading

        def swap_and_process(layer):
            for name in filter(None, (scheme.codes, scheme.scale, scheme.zero_point)):
                rows = as_rows(getattr(layer, f"w13_{name}"))
                rows.copy_(torch.cat(rows.chunk(2, 1)[::-1], 1))
            process(layer)

        layer.quant_method.process_weights_after_loading = swap_and_process
        return layer

    monkeypatch.setattr(AutoAWQConfig, "get_min_capability", lambda: -1)
    monkeypatch.setattr(_rehearsal._SmallLayers, "theirs", swapped)
    checkpoints.save(name, tmp_path)
    with vllm.configured(model_config=vllm.model_config(tmp_path)):
        assert not is_ours(vllm.build_layer(tmp_path)), logged()
    (distance,) = self_check._results.values()
    assert 0.7 < distance < 2
