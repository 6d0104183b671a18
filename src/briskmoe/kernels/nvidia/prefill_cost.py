"""What the grouped GEMMs' schedules share in choosing a plan."""

from collections.abc import Callable

from briskmoe.checks.sizes import cdiv
from briskmoe.formats.format import PRECISIONS
from briskmoe.kernels import cost
from briskmoe.specs import CallSpec, LayerSpec, Plan, StackSpec, Stage, Target

_LAUNCH_US = 6.15
_L2_LOADS = 0.62  # long copies use L2 better than the streamed GEMMs' loads
_RESULTS_TO_MEMORY = 0.622  # the share that holds up the launch


def precisions_of(offered: list[list[str]], call: CallSpec) -> list[tuple[str, str]]:
    """Of the up and down GEMMs, from what each offers, lowest first.

    The down GEMM may keep 16 bits, which saves the launch that rounds its input.
    """
    allowed = PRECISIONS[: PRECISIONS.index(call.precision) + 1]
    up, down = (next(each for each in precisions if each in allowed) for precisions in offered)
    return [(up, down)] if call.invariant else list(dict.fromkeys([(up, down), (up, "a16"), ("a16", "a16")]))


def tiles_and_tokens(widths: tuple[int, ...], call: CallSpec, experts: int) -> tuple[float, float]:
    """The expected number of tiles, and of tokens in them once each is rounded up to one of `widths`."""

    def padded(slots: int) -> int:
        tiles = cdiv(slots, widths[-1])
        return tiles * next(width for width in widths if width * tiles >= slots)

    return cost.over_experts(lambda slots: cdiv(slots, widths[-1]), call, experts), cost.over_experts(
        padded, call, experts
    )


def work_of(stack: StackSpec, stage: Stage, call: CallSpec, tiles: float) -> cost.Work:
    """The bytes that a GEMM moves, with a program for each block of each tile."""
    slots, blocks = call.slots_per_expert(stack.experts) * stack.experts, cdiv(stack.rows, stage.tile.block_n)
    tokens, results = (
        slots * stack.columns * (2 if stage.precision == "a16" else 1),
        2 * slots * stack.outputs,
    )
    loaded = (tiles * cost.expert_bytes(stack) + blocks * tokens + results) / (tiles * blocks)
    memory = cost.chosen_bytes(stack, call) + _RESULTS_TO_MEMORY * results
    return cost.Work(_LAUNCH_US, tiles * blocks, memory, _L2_LOADS * loaded)


def plan_us(
    gemm_us: Callable[[StackSpec, Stage, CallSpec, Target], float],
    layer: LayerSpec,
    call: CallSpec,
    plan: Plan,
    target: Target,
) -> float:
    slots = call.slots_per_expert(layer.up.experts) * layer.up.experts
    converting = cost.pass_us(
        call.bucket * layer.up.columns * (4 if plan.up.precision == "a16" else 3), target
    )
    converting *= plan.up.precision != "a16" or plan.schedule.startswith("wgmma")
    rounding = cost.pass_us(3 * slots * layer.down.columns, target) * (plan.down.precision != "a16")
    gemms = sum(gemm_us(stack, stage, call, target) for stack, stage in zip(layer.stacks, plan.stages))
    return cost.sort_and_sum_us(layer, call, plan, target) + converting + rounding + gemms
