"""What the grouped GEMMs' schedules share in choosing a plan."""

from collections.abc import Callable

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels import cost
from briskmoe.specs import CallSpec, LayerSpec, Plan, StackSpec, Stage, Target


def precisions_of(layer: LayerSpec, call: CallSpec, target: Target) -> list[tuple[str, str]]:
    """Of the up and down GEMMs. The down GEMM may keep 16 bits, which saves the launch that rounds to 8."""
    is_allowed = call.precision != "a16" and target.fp8 is not None
    up, down = ("a8" if is_allowed and stack.folds_to_fp8 else "a16" for stack in layer.stacks)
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
    weights, results = cost.expert_bytes(stack), 2 * slots * stack.outputs
    tokens = slots * stack.columns * (1 if stage.precision == "a8" else 2)
    chosen = cost.over_experts(lambda slots: 1, call, stack.experts)
    return cost.Work(
        tiles * blocks, 1, chosen * weights + results, tiles * weights + blocks * tokens + results
    )


def plan_us(
    gemm_us: Callable[[StackSpec, Stage, CallSpec, Target], float],
    layer: LayerSpec,
    call: CallSpec,
    plan: Plan,
    target: Target,
) -> float:
    slots = call.slots_per_expert(layer.up.experts) * layer.up.experts
    converting = cost.pass_us(
        call.bucket * layer.up.columns * (3 if plan.up.precision == "a8" else 4), target
    )
    rounding = cost.pass_us(3 * slots * layer.down.columns, target) * (plan.down.precision == "a8")
    gemms = sum(gemm_us(stack, stage, call, target) for stack, stage in zip(layer.stacks, plan.stages))
    return cost.sort_and_sum_us(layer, call, plan, target) + converting + rounding + gemms
