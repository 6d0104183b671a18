"""Keeps a layer's packed weights in the layer's own parameters, at addresses that never change.

Engines reload, checksum, discard and rebalance weights through the parameters. Once packed, each of those
is bytes, [E, bytes of an expert], in the storage that its checkpoint tensor had or in a larger one.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from briskmoe import Experts
from briskmoe.integrations.engines.checkpoint import SIDES, Layout, as_loaded
from briskmoe.integrations.engines.scheme import Scheme, is_transposed
from briskmoe.kernels.operands import PackedStack


def is_packed(parameter: torch.Tensor) -> bool:
    return parameter.dtype == torch.uint8 and parameter.dim() == 2


class PackedParameters:
    def __init__(
        self,
        layer: Any,
        experts: Experts,
        scheme: Scheme,
        names: dict[str, str],
        interleaved: bool,
        group: Any,
    ) -> None:
        """Moves the tensors of `experts` into `layer`. `names` has the parameter behind each argument.

        `group` is the engine's group of ranks among which load balancing moves experts, or None.
        """
        if group and not _fp8_suits_every_rank(experts, group):
            experts.precision = "a16"
        self.experts = experts
        self._scheme, self._names, self._interleaved = scheme, names, interleaved
        self._layouts = {
            name: Layout(each.shape, each.dtype, is_transposed(each))
            for name, each in layer.named_parameters(recurse=False)
        }
        self._homes = _homes(experts, names)
        self._unused = {name: vars(getattr(layer, name)) for name in self._layouts if "g_idx" in name}
        operands = [
            _move_into(getattr(layer, home), tensor)
            if tensor is not None and home in self._layouts
            else tensor
            for home, tensor in zip(self._homes, experts._operands, strict=True)
        ]
        experts._hold(experts._description, operands)
        self._expose(layer)
        codes = getattr(layer, names["w1"])
        for name, parameter in layer.named_parameters(recurse=False):
            if name in self._layouts and hasattr(parameter, "weight_loader"):
                field = "_weight_loader" if hasattr(parameter, "_weight_loader") else "weight_loader"
                setattr(parameter, field, _only_while_unpacked(parameter.weight_loader, codes))
        layer.register_state_dict_post_hook(functools.partial(self._save_as_loaded))  # torch marks the hook

    def update(self, layer: Any, fresh: Experts, switch: str) -> None:
        """Takes over the values of `fresh`, which captured graphs must find at the old addresses."""
        pairs = zip(_folds_to_fp8(self.experts), _folds_to_fp8(fresh), strict=True)
        if self.experts.precision != "a16" and any(old and not new for old, new in pairs):  # a16 suits any
            raise RuntimeError(
                f"the new scales of {layer.layer_name} span too wide a range for the FP8 kernels that "
                f"briskmoe chose for the first ones; restart with these weights, or with {switch}=a16"
            )
        self.experts._overwrite(fresh)
        self._expose(layer)

    def unpack(self, layer: Any) -> None:
        """Gives the parameters their checkpoint's layout and values again, in place, until `update`."""
        device = self.experts.device
        for name, loaded in self._as_loaded(device):
            parameter = getattr(layer, name)
            offset = parameter.storage_offset() // loaded.element_size()
            with torch.inference_mode(parameter.is_inference()):
                flat = loaded.new_empty(0).set_(parameter.untyped_storage(), offset, [loaded.numel()], [1])
                parameter.data = flat.view(loaded.shape).copy_(loaded)
        for name, attributes in self._unused.items():
            blank = torch.zeros(self._layouts[name].shape, dtype=self._layouts[name].dtype, device=device)
            layer.register_parameter(name, torch.nn.Parameter(blank, requires_grad=False))
            vars(getattr(layer, name)).update(attributes)

    def _as_loaded(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        plain = self.experts._plain(device)
        for argument, name in self._names.items():
            if name in self._homes:
                layout = self._layouts[name]
                yield name, as_loaded(argument, plain.pop(argument), layout, self._scheme, self._interleaved)

    def _expose(self, layer: Any) -> None:
        for home, tensor in zip(self._homes, self.experts._operands, strict=True):
            if tensor is None:
                continue
            # Load balancing moves every parameter by its first axis, unless it has none.
            data = tensor.view(()) if home.startswith("static_") else _bytes(tensor).view(len(tensor), -1)
            if hasattr(layer, home):
                getattr(layer, home).data = data
            else:
                layer.register_parameter(home, torch.nn.Parameter(data, requires_grad=False))
        for name in self._unused:  # orders of columns for Marlin, which are large
            delattr(layer, name)

    def _save_as_loaded(self, layer: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """A sharded state is loaded into unpacked parameters, on any GPU and with or without us.

        The copies go to the host, since the GPU has no room for a second set of experts.
        """
        if not is_packed(getattr(layer, self._names["w1"])):
            return
        state.update((prefix + name, loaded) for name, loaded in self._as_loaded(torch.device("cpu")))
        for home in set(self._homes) - self._layouts.keys():
            state.pop(prefix + home, None)
        for name, layout in self._layouts.items():
            if "g_idx" in name:
                state[prefix + name] = torch.zeros(layout.shape, dtype=layout.dtype, device="cpu")


def _folds_to_fp8(experts: Experts) -> list[bool]:
    """Whether scales suit the FP8 GEMMs depends on their values, and captured graphs outlive those."""
    return [stack.folds_to_fp8 for stack in experts._layer.spec.stacks]


def _fp8_suits_every_rank(experts: Experts, group: Any) -> bool:
    """Or suits none. Load balancing can bring the experts of any rank of the engine's `group` here."""
    answers: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(answers, _folds_to_fp8(experts), group=group.cpu_group)
    return all(answer == answers[0] for answer in answers)


def _homes(experts: Experts, names: dict[str, str]) -> list[str]:
    """The parameter of each packed tensor: the one that it came from, or else a new one."""
    # A scale for a whole matrix is spread over its rows, so it keeps its own small parameter.
    scale = "row_scale" if experts.format.endswith("channel") else "group_scale"
    parts = {"codes": "", scale: "_scale", "zero_point": "_zero_point", "bias": "_bias"}
    homes = [
        names[ours + parts[field]] if field in parts and tensor is not None else f"packed_{theirs}_{field}"
        for (ours, theirs), stack in zip(SIDES.items(), experts._layer.stacks, strict=True)
        for field, tensor in zip(PackedStack._fields, stack, strict=True)
    ]
    return [*homes, "static_input_scale", "static_intermediate_scale"]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _move_into(parameter: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    """Either way, the result's storage has room for the checkpoint's tensor, as direct reloading needs."""
    if packed.nbytes > parameter.nbytes:
        return packed
    return _bytes(parameter.data)[: packed.nbytes].view(packed.dtype).view(packed.shape).copy_(packed)


def _only_while_unpacked(load: Callable[..., Any], codes: torch.Tensor) -> Callable[..., Any]:
    @functools.wraps(load)
    def checked(*arguments: Any, **options: Any) -> Any:
        if is_packed(codes):
            raise RuntimeError(
                "briskmoe has packed these experts, so load_weights cannot write into them; "
                "update them through the engine's own calls for that, or turn the plug-in off"
            )
        return load(*arguments, **options)

    return checked
