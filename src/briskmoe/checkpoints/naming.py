"""Finds a layer's expert matrices among a checkpoint's tensor names."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from briskmoe.checkpoints.files import Checkpoint
from briskmoe.checkpoints.model_config import ModelConfig

_ROLES = {
    "gate_up_proj": "gate_up",
    "input_linear": "gate_up",
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "down_proj": "down",
    "w2": "down",
    "output_linear": "down",
}
_EXPERT_TENSOR = re.compile(
    r"(?P<module>(?:.*\.)?layers\.(?P<layer>\d+)\."
    r"(?:(?:.+\.)?experts|block_sparse_moe(?=\.(?:in|out)put_linear)))\.(?P<rest>.+)"
)
_PROJECTION = re.compile(rf"(?:(?P<expert>\d+)\.)?(?P<projection>{'|'.join(_ROLES)})(?:[._](?P<suffix>.+))?")
# Draft heads and other towers number their layers from 0 too.
_SIDE_MODEL = re.compile(r"(^|\.)(mtp|visual|vision\w*|audio\w*|talker)\.")


@dataclass(frozen=True)
class Place:
    """Where one matrix is stored."""

    module: str
    tensors: dict[str, str]  # suffix -> tensor name
    index: int | None = None  # along the first axis of stacked tensors
    half: int | None = None  # of a fused projection: 0 is the gate
    interleaved: bool = False
    transposed: bool = False


@dataclass(frozen=True)
class ExpertPlaces:
    w1: tuple[Place, ...]  # gate and up, or up alone
    w2: Place


def is_expert_tensor(name: str) -> bool:
    return _EXPERT_TENSOR.fullmatch(name) is not None


def find_experts(checkpoint: Checkpoint, config: ModelConfig, layer: int) -> list[ExpertPlaces]:
    module, names = _layer_tensors(checkpoint, layer)
    found: dict[int | None, dict[str, Place]] = defaultdict(dict)
    for name in names:
        match = _PROJECTION.fullmatch(name, len(module) + 1)
        if name.startswith(f"{module}.packed."):
            raise ValueError(
                f"{checkpoint.source}: {module} was saved after convert_experts; expected the original "
                "checkpoint (or convert a model alike, and give it these tensors with load_state_dict)"
            )
        if match is None:
            raise ValueError(
                f"{checkpoint.source}: {name} is not supported; "
                f"expected experts that hold only the projections {', '.join(_ROLES)}"
            )
        expert = None if match["expert"] is None else int(match["expert"])
        place = Place(name[: match.end("projection")], {}, interleaved=config.interleaved)
        place = found[expert].setdefault(_ROLES[match["projection"]], place)
        place.tensors[match["suffix"] or "weight"] = name
    if None not in found:
        return _separate_experts(checkpoint, config, module, found)
    if len(found) > 1:
        raise ValueError(
            f"{checkpoint.source}: {module} has stacked and per-expert tensors; expected one kind"
        )
    return _stacked_experts(checkpoint, config, module, found[None])


def _layer_tensors(checkpoint: Checkpoint, layer: int) -> tuple[str, list[str]]:
    modules: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in checkpoint.files:
        if (match := _EXPERT_TENSOR.fullmatch(name)) and not _SIDE_MODEL.search(match["module"]):
            modules[int(match["layer"])][match["module"]].append(name)
    if layer not in modules:
        exists = any(f".layers.{layer}." in f".{name}" for name in checkpoint.files)
        fault = "is a dense layer, with no routed experts" if exists else "does not exist"
        expected = (
            f"one of {', '.join(map(str, sorted(modules)))}" if modules else "a mixture-of-experts model"
        )
        raise ValueError(f"layer: layer {layer} of {checkpoint.source} {fault}; expected {expected}")
    if len(modules[layer]) > 1:
        raise ValueError(
            f"layer: {layer} names several sets of experts ({', '.join(modules[layer])}); expected one"
        )
    return next(iter(modules[layer].items()))


def _separate_experts(
    checkpoint: Checkpoint, config: ModelConfig, module: str, found: dict[int | None, dict[str, Place]]
) -> list[ExpertPlaces]:
    # What any expert has, all must have: a lost scale or bias would otherwise go unnoticed.
    endings = {
        name.removeprefix(f"{module}.{expert}.")
        for expert, places in found.items()
        for place in places.values()
        for name in place.tensors.values()
    }
    count = max(config.experts or 0, *(expert + 1 for expert in found if expert is not None))
    for expert in range(count):
        for ending in sorted(endings):
            if f"{module}.{expert}.{ending}" not in checkpoint.files:
                raise ValueError(f"{checkpoint.source}: tensor {module}.{expert}.{ending} is missing")
    return [_arrange(checkpoint, config, f"{module}.{expert}", found[expert]) for expert in range(count)]


def _stacked_experts(
    checkpoint: Checkpoint, config: ModelConfig, module: str, places: dict[str, Place]
) -> list[ExpertPlaces]:
    whole = _arrange(checkpoint, config, module, places)
    w1, w2 = (_stacked_shape(checkpoint, place) for place in (whole.w1[0], whole.w2))
    if config.experts not in (None, w1[0]) or w2[0] != w1[0]:
        raise ValueError(
            f"{checkpoint.source}: {module} stacks {w1[0]} and {w2[0]} experts; "
            f"expected {config.experts or w1[0]}"
        )
    if "gate_up" in places:  # the shapes tell, even when H equals I or 2I
        transposed = (w1[1], w1[2]) == (w2[2], 2 * w2[1])
    else:
        transposed = w1[1] == w2[2] == config.hidden_size != w1[2]
    return [
        ExpertPlaces(
            tuple(replace(place, index=index, transposed=transposed) for place in whole.w1),
            replace(whole.w2, index=index, transposed=transposed),
        )
        for index in range(w1[0])
    ]


def _stacked_shape(checkpoint: Checkpoint, place: Place) -> tuple[int, ...]:
    name = weight_name(checkpoint, place)
    shape = tuple(checkpoint.tensor(name).shape)
    if len(shape) < 3 or 0 in shape:
        raise ValueError(
            f"{checkpoint.source}: {name} has shape {list(shape)}; expected a matrix for each expert"
        )
    return shape


def weight_name(checkpoint: Checkpoint, place: Place) -> str:
    for suffix in ("weight_packed", "blocks", "weight"):
        if suffix in place.tensors:
            return place.tensors[suffix]
    raise ValueError(
        f"{checkpoint.source}: the weight of {place.module} is missing; "
        f"found only {', '.join(place.tensors.values())}"
    )


def _arrange(
    checkpoint: Checkpoint, config: ModelConfig, module: str, places: dict[str, Place]
) -> ExpertPlaces:
    for place in places.values():
        if config.expects_bias and "bias" not in place.tensors:
            raise ValueError(f"{checkpoint.source}: the bias of {place.module} is missing")
    roles = sorted(places)
    if roles == ["down", "gate_up"]:
        return ExpertPlaces(tuple(replace(places["gate_up"], half=half) for half in (0, 1)), places["down"])
    if roles == ["down", "gate", "up"]:
        return ExpertPlaces((places["gate"], places["up"]), places["down"])
    if roles == ["down", "up"] and not config.expects_gate:
        return ExpertPlaces((places["up"],), places["down"])
    needed = ("gate_up", "down") if "gate_up" in places else ("gate", "up", "down")
    missing = [f"{role}_proj" for role in needed if role not in places]
    fault = f"{' and '.join(missing)} is missing" if missing else "fused and separate projections are mixed"
    raise ValueError(f"{checkpoint.source}: in {module}, {fault}")
