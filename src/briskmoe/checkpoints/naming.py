"""Finds the experts' modules and projections among a checkpoint's tensor names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

_ROLES = {
    **dict.fromkeys(("gate_up_proj", "input_linear", "w13", "fc1", "linear_fc1", "fc"), "gate_up"),
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3", "v1"), "up"),
    **dict.fromkeys(("down_proj", "output_linear", "w2", "fc2", "linear_fc2", "proj"), "down"),
}
# Most models call the module "experts". Step, Granite and JetMoE keep the stacks in the block itself.
_EXPERT_TENSOR = re.compile(
    r"(?P<module>(?:.*\.)?(?:layers|blocks)\.(?P<layer>\d+)\.(?:"
    r"(?:.+\.)?experts(?:\.mlp|\.local_experts)?"
    r"|moe(?=\.(?:gate_up|gate|up|down)_proj)"
    r"|(?:block_sparse_moe|mlp)(?=\.(?:in|out)put_linear)"
    r"))\.(?!e_score_correction_bias$).+"  # Laguna keeps its router's bias there
)
# An expert's number comes before the projection, or, from ModelOpt, after it.
_PROJECTION = re.compile(
    rf"(?P<name>(?:(?P<expert>\d+)\.)?(?P<projection>{'|'.join(_ROLES)})(?:s?\.(?P<late_expert>\d+))?)"
    r"(?:[._](?P<suffix>.+))?"
)
# Draft heads, other towers and JetMoE's attention number their layers from 0 too.
_ASIDE = re.compile(r"(^|\.)(mtp|visual|vision\w*|audio\w*|talker|self_attention)\.")


@dataclass
class Projection:
    """The tensors of one matrix, or of a stack of them."""

    module: str
    word: str  # such as gate_proj or w1
    tensors: dict[str, str] = field(default_factory=dict)  # suffix -> tensor name


@dataclass
class ExpertsModule:
    name: str
    layer: int
    tensor_names: list[str] = field(default_factory=list)

    @property
    def is_aside(self) -> bool:
        """Whether it lies outside the language model."""
        return _ASIDE.search(self.name) is not None

    def foreign_tensor(self) -> str | None:
        """The name of one that belongs to no known projection."""
        start = len(self.name) + 1
        return next((name for name in self.tensor_names if not _PROJECTION.fullmatch(name, start)), None)

    def projections(self) -> dict[int | None, dict[str, Projection]]:
        """By expert, which is None for stacks, and by role: gate, up, gate_up or down."""
        found: dict[int | None, dict[str, Projection]] = defaultdict(dict)
        # Weights first, because W4AFP8 names the same projection otherwise for its input scale.
        for name in sorted(self.tensor_names, key=lambda name: name.endswith("input_scale")):
            if match := _PROJECTION.fullmatch(name, len(self.name) + 1):
                number = match["expert"] or match["late_expert"]
                new = Projection(name[: match.end("name")], match["projection"])
                projection = found[int(number) if number else None].setdefault(_ROLES[new.word], new)
                projection.tensors[match["suffix"] or "weight"] = name
        return dict(found)


def experts_modules(tensor_names: Iterable[str]) -> list[ExpertsModule]:
    modules: dict[str, ExpertsModule] = {}
    for name in tensor_names:
        if match := _EXPERT_TENSOR.fullmatch(name):
            if match["module"] not in modules:
                modules[match["module"]] = ExpertsModule(match["module"], int(match["layer"]))
            modules[match["module"]].tensor_names.append(name)
    return list(modules.values())


def unknown_tensor(source: str, module: ExpertsModule, name: str) -> ValueError:
    if name.startswith(f"{module.name}.packed."):
        return ValueError(
            f"{source}: {module.name} was saved after convert_experts by a release that wrote briskmoe's own "
            "names; convert a model alike, and give it these tensors with load_state_dict"
        )
    return ValueError(
        f"{source}: {name} is not supported; "
        f"expected experts that hold only the projections {', '.join(_ROLES)}"
    )
