"""Where each expert's matrices lie: in tensors of their own, or in stacks that may be fused or transposed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from briskmoe.checkpoints.files import Tensors
from briskmoe.checkpoints.model_config import LayerConfig
from briskmoe.checkpoints.naming import ExpertsModule, Projection, unknown_tensor

WEIGHT_SUFFIXES = ("weight_packed", "qweight", "blocks", "weight")
INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
NOT_OF_THE_WEIGHT = (
    *INPUT_SCALES,
    "input_global_scale",
    "input_scale_2",
    "input_zero_point",
    "output_scale",
    "weight_shape",
)
_NOT_ALWAYS_NEEDED = (*NOT_OF_THE_WEIGHT, "g_idx", "weight_g_idx", "qzeros", "weight_zero_point")
_VALUES_PER_ELEMENT = {
    torch.int32: (4, 8),
    torch.uint8: (2,),
    torch.int8: (1, 2),
    torch.float4_e2m1fn_x2: (2,),
}


@dataclass(frozen=True)
class Place:
    """Where one matrix is stored."""

    module: str
    tensors: dict[str, str]  # suffix -> tensor name
    index: int | None = None  # along the first axis of stacked tensors
    flattened: int = 0  # the number of matrices whose rows follow each other, with no axis for experts
    half: int | None = None  # of a fused projection: 0 is the gate
    interleaved: bool = False
    transposed: bool = False


@dataclass(frozen=True)
class ExpertPlaces:
    w1: tuple[Place, ...]  # gate and up, or up alone
    w2: Place


@dataclass(frozen=True)
class Layout:
    """An expert is looked for only when asked for, so a rank needs no tensor of the others."""

    experts: int
    places_of: Callable[[int], ExpertPlaces]


def layout_of(tensors: Tensors, module: ExpertsModule, config: LayerConfig) -> Layout:
    if name := module.foreign_tensor():
        raise unknown_tensor(tensors.source, module, name)
    found = module.projections()
    if None not in found:
        return _separate(tensors, config, module.name, found)
    if len(found) > 1:
        raise ValueError(
            f"{tensors.source}: {module.name} has stacked and per-expert tensors; expected one kind"
        )
    return _stacked(tensors, config, module.name, found[None])


def weight_name(tensors: Tensors, place: Place) -> str:
    for suffix in WEIGHT_SUFFIXES:
        if suffix in place.tensors:
            return place.tensors[suffix]
    raise ValueError(
        f"{tensors.source}: the weight of {place.module} is missing; "
        f"found only {', '.join(place.tensors.values())}"
    )


def _separate(
    tensors: Tensors, config: LayerConfig, module: str, found: dict[int | None, dict[str, Projection]]
) -> Layout:
    count = max(config.size("experts") or 0, *(expert + 1 for expert in found if expert is not None))
    # What any expert has and needs, all must have: a lost scale or bias would otherwise go unnoticed.
    needed = {
        (role, suffix): (expert, name)
        for expert, roles in found.items()
        for role, projection in roles.items()
        for suffix, name in projection.tensors.items()
        if suffix not in _NOT_ALWAYS_NEEDED
    }

    def places_of(expert: int) -> ExpertPlaces:
        roles = found.get(expert, {})
        for (role, suffix), (other, name) in sorted(needed.items()):
            if role not in roles or suffix not in roles[role].tensors:
                ending = name.removeprefix(module).replace(f".{other}.", f".{expert}.", 1)
                raise ValueError(f"{tensors.source}: tensor {module}{ending} is missing")
        return _arrange(tensors, config, f"{module}.{expert}", roles)

    return Layout(count, places_of)


def _stacked(tensors: Tensors, config: LayerConfig, module: str, roles: dict[str, Projection]) -> Layout:
    whole, experts = _arrange(tensors, config, module, roles), config.size("experts")
    if roles["down"].module.endswith("experts.mlp.w2") and experts:  # DBRX
        flattened, up_transposed, down_transposed = experts, False, True
    else:
        w1, w2 = (_stack(tensors, place) for place in (whole.w1[0], whole.w2))
        if experts not in (None, len(w1)) or len(w2) != len(w1):
            raise ValueError(
                f"{tensors.source}: {module} stacks {len(w1)} and {len(w2)} experts; "
                f"expected {experts or len(w1)}"
            )
        is_plain = "qweight" not in whole.w2.tensors and w1.dim() == 3  # the others have one orientation
        up_transposed = is_plain and _is_transposed(w1, w2, "gate_up" in roles, config.hidden)
        is_square = w1.shape[1] == w1.shape[2] or w2.shape[1] == w2.shape[2]  # so either way would fit
        if is_plain and is_square and config.family.transposed and not up_transposed:
            raise ValueError(
                f"{tensors.source}: {module} has stacks of shapes {list(w1.shape)} and {list(w2.shape)}; "
                "expected [experts, inputs, outputs], as this family stores them"
            )
        experts, flattened, down_transposed = len(w1), 0, up_transposed

    def places_of(index: int) -> ExpertPlaces:
        ups = (replace(each, index=index, flattened=flattened, transposed=up_transposed) for each in whole.w1)
        down = replace(whole.w2, index=index, flattened=flattened, transposed=down_transposed)
        return ExpertPlaces(tuple(ups), down)

    return Layout(experts, places_of)


def _is_transposed(w1: torch.Tensor, w2: torch.Tensor, fused: bool, hidden: int | None) -> bool:
    """The shapes tell, even when H equals I or 2I, unless gate and up are separate and not packed."""
    return any(
        (w1.shape[1] * width, w1.shape[2]) == (w2.shape[2], (1 + fused) * w2.shape[1] * width)
        and (fused or width > 1 or w1.shape[1] == hidden != w1.shape[2])
        for width in _VALUES_PER_ELEMENT.get(w1.dtype, (1,))
    )


def _stack(tensors: Tensors, place: Place) -> torch.Tensor:
    name = weight_name(tensors, place)
    stack = tensors[name]
    if stack.dim() < 3 or not stack.numel():
        raise ValueError(
            f"{tensors.source}: {name} has shape {list(stack.shape)}; expected a matrix for each expert"
        )
    return stack


def _arrange(
    tensors: Tensors, config: LayerConfig, module: str, roles: dict[str, Projection]
) -> ExpertPlaces:
    places = {role: Place(projection.module, projection.tensors) for role, projection in roles.items()}
    for place in places.values():
        if config.family.has_bias and "bias" not in place.tensors:
            raise ValueError(f"{tensors.source}: the bias of {place.module} is missing")
    present = sorted(places)
    if present == ["down", "gate_up"]:
        interleaved = config.family.interleaved or roles["gate_up"].word == "w13"  # Inkling's name
        halves = (replace(places["gate_up"], half=half, interleaved=interleaved) for half in (0, 1))
        return ExpertPlaces(tuple(halves), places["down"])
    if present == ["down", "gate", "up"]:
        return ExpertPlaces((places["gate"], places["up"]), places["down"])
    if present == ["down", "up"] and config.may_lack_gate:
        return ExpertPlaces((places["up"],), places["down"])
    needed = ("gate_up", "down") if "gate_up" in places else ("gate", "up", "down")
    missing = [f"{role}_proj" for role in needed if role not in places]
    fault = f"{' and '.join(missing)} is missing" if missing else "fused and separate projections are mixed"
    raise ValueError(f"{tensors.source}: in {module}, {fault}")
