"""The kernels and tiles that serve a call."""

from dataclasses import dataclass, replace

from briskmoe.activation import Activation
from briskmoe.specs.call import CallSpec
from briskmoe.specs.layer import LayerSpec, StackSpec
from briskmoe.specs.target import Target


@dataclass(frozen=True)
class Tile:
    """How one GEMM is cut into programs. N counts the weights' rows, M tokens, and K the weights' columns."""

    block_n: int = 0
    block_m: int = 0
    block_k: int = 0
    warps: int = 0
    stages: int = 0  # K steps in flight
    split_k: int = 1

    @property
    def name(self) -> str:
        return f"{self.block_n}x{self.block_m}x{self.block_k}w{self.warps}s{self.stages}k{self.split_k}"


@dataclass(frozen=True)
class Stage:
    precision: str  # of the activations that enter the GEMM
    tile: Tile = Tile()  # the default is for a GEMM that another library runs

    @property
    def name(self) -> str:
        return self.precision if self.tile == Tile() else f"{self.precision}-{self.tile.name}"


@dataclass(frozen=True)
class BlockPlan:
    """What `moe_block` launches beside its routed experts."""

    router_gemm: str  # names in `kernels.routers`
    top_k: str
    shared: "Plan | None" = None  # of a shared expert that the routed experts' launches do not hold


@dataclass(frozen=True)
class Plan:
    schedule: str  # its name in `kernels.schedules`
    path: str  # of that schedule
    stages: tuple[Stage, ...]  # one for each of the layer's stacks
    atomic: bool = False  # the last stage adds into the output, in no fixed order
    block: BlockPlan | None = None  # follows from the rest, so the name leaves it out

    @property
    def up(self) -> Stage:
        return self.stages[0]

    @property
    def down(self) -> Stage:
        return self.stages[-1]

    @property
    def name(self) -> str:
        """Identifies the plan in tuned tables."""
        stages = (stage.name for stage in self.stages)
        return "/".join([self.schedule, *stages, *["atomic"] * self.atomic])

    @property
    def precisions(self) -> tuple[str, ...]:
        return tuple(stage.precision for stage in self.stages)


@dataclass(frozen=True)
class Gemm:
    """One stage of a plan, as its kernel is compiled."""

    role: str  # up, down or dense
    stack: StackSpec
    path: str
    precision: str
    tile: Tile
    dependent: bool  # starts before the preceding kernel has ended
    top_k: int = 1
    capacity: int = 0  # slots that a small batch may have
    activation: Activation | None = None
    weighted: bool = False  # applies the routing weight
    is_shared: bool = False  # of a shared expert, which has no routing
    input_group: int = 0  # columns that share the scale of FP8 activations; 0 for a whole row
    output_precision: str = "a16"
    output_run: int = 0  # the `mma_run` of `quantize.prepare` in which the next GEMM reads the output
    is_block_scaled: bool = False  # the MMA applies the groups' scales
    slab: int = 0  # rows of each expert that one launch multiplies; 0 for all
    evicts_weights: bool = False  # from L2, before anything else


def gemms_of(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target, capacity: int = 0) -> list[Gemm]:
    """Each stage in its usual role. A schedule replaces what it does otherwise."""
    roles = ["dense"] if layer.is_dense else ["up", "down"]
    gemms = [
        Gemm(
            role, stack, plan.path, stage.precision, stage.tile, target.dependent_launch, call.top_k, capacity
        )
        for role, stack, stage in zip(roles, layer.stacks, plan.stages)
    ]
    if not layer.is_dense:
        activation, weighted, precision = layer.activation, layer.weight_on_input, plan.down.precision
        gemms[0] = replace(gemms[0], activation=activation, weighted=weighted, output_precision=precision)
    return gemms
