"""Whether briskmoe would help with a layer, from what is known without its GPU or its engine."""

import csv
import math
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from briskmoe.checkpoints.shapes import open_config, read_shapes
from briskmoe.cli.cards import architecture_of
from briskmoe.integrations.engines.declining import FORCE, NotServed, check_model_type
from briskmoe.integrations.engines.scheme import Scheme, check_sizes
from briskmoe.integrations.engines.speed import beaten
from briskmoe.kernels.packing import ROW_MAJOR
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.specs import Target
from briskmoe.tools.synthetic import meta_layer
from briskmoe.tools.tuning.presets import PRESETS

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
_HOW_ENGINES_WERE_TESTED = {
    "vllm": "The vLLM plug-in has run on one GPU with vLLM 0.36, and on a CPU with 0.33 to 0.36.",
    "sglang": "The SGLang plug-in has run SGLang's layers on one GPU, but never a whole server.",
}


def how_tested(target: Target, engine: str | None) -> Iterator[str]:
    if target.arch == "sm_90":
        yield "The kernels have been tested and timed on an H100 and an H200."
    else:
        how = (
            "tested in a simulator"
            if target.is_amd
            else "compiled for this architecture, and tested on Hopper"
        )
        yield f"The kernels have been {how}, but have never run on such a card."
    if engine:
        yield _HOW_ENGINES_WERE_TESTED[engine]


def obstacle_of(config: Path, tp: int, engine: str) -> str | None:
    """What would keep a whole model with the engine."""
    model = open_config(config).config
    try:
        check_model_type(engine, str(model.settings.get("model_type")))
        for shape in read_shapes(config):
            if shape.activation.name != "swiglu":  # GPT-OSS's loaders cut between groups, and others evenly
                check_sizes(Scheme(shape.format), shape.hidden, shape.intermediate // tp, interleaved=False)
    except NotServed as reason:
        return str(reason)
    return None


def about_layer(shape: Shape, target: Target, engine: str | None, obstacle: str | None) -> Iterator[str]:
    """`obstacle` is what keeps the whole model with the engine."""
    is_portable = meta_layer(shape, target.arch).spec.up.layout == ROW_MAJOR
    if engine:
        yield _who_serves(shape, target, engine, obstacle, is_portable)
    if shape.kind == DENSE:
        return
    if is_portable:
        yield "It gets the portable kernels, which are not known to beat any other library's."
    else:
        yield from _nearest_gain(shape, target)


def _who_serves(shape: Shape, target: Target, engine: str, obstacle: str | None, is_portable: bool) -> str:
    name, slower = ENGINES[engine], beaten().get((target.arch, shape.format))
    if shape.kind == DENSE:
        obstacle = "the plug-in takes only MoE layers"
    elif engine == "sglang" and target.is_amd:
        obstacle = "SGLang has its own layouts on ROCm"
    if obstacle:
        return f"Not served in {name}: {obstacle}."
    if is_portable or not slower:
        why = f"its kernels have not been measured faster than {name}'s on {target.arch}"
        return f"Not served in {name} unless {FORCE}=1: {why}."
    return f"Served in {name}, in place of any of these kernels: {', '.join(slower)}."


def _nearest_gain(shape: Shape, target: Target) -> Iterator[str]:
    """benchmarks/report.py writes gains.csv, with a column for each token count."""

    def distance(row: dict[str, str]) -> float:
        other, sizes = PRESETS[row["preset"]][0], ("hidden", "intermediate", "experts", "top_k")
        return sum(abs(math.log(getattr(other, size) / getattr(shape, size))) for size in sizes)

    table = (resources.files(__package__) / "gains.csv").read_text("utf-8")
    rows = [
        row
        for row in csv.DictReader(table.splitlines())
        if (architecture_of(row["card"]), PRESETS[row["preset"]][0].format) == (target.arch, shape.format)
    ]
    if not rows:
        yield f"No shipped {shape.format} layer has been timed on {target.arch}."
        return
    row = min(rows, key=lambda row: (distance(row), row["card"] != target.card))
    preset, card = row.pop("preset"), row.pop("card")
    other = PRESETS[preset][-1]
    sizes = f"{other.experts} experts of width {other.intermediate} at hidden size {other.hidden}"
    yield f"The nearest measured layer is {preset} ({sizes}, {other.precision}), on an {card}."
    gains = ", ".join(f"{gain}× at {tokens}" for tokens, gain in row.items() if gain)
    yield f"That layer's speed-up over the best peer kernel is {gains} tokens."
