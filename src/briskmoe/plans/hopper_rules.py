"""Ranked plans for Hopper's own kernels."""

from briskmoe.kernels.hopper.limits import can_stream_rows, ring_stages
from briskmoe.kernels.specs import DIRECT, GROUPED, PYTORCH_TILE, Plan, StackSpec, Stage, Tile
from briskmoe.kernels.target import Target, interpreting
from briskmoe.plans.problem import DenseProblem, MoeProblem
from briskmoe.plans.ranking import pairs, slots_per_expert

_TOKEN_TILES = (16, 32, 64, 96, 128, 160)


def moe_plans(problem: MoeProblem, path: str, target: Target) -> list[Plan]:
    layer = problem.layer
    if path == GROUPED:
        mean = slots_per_expert(problem)
        tokens = next((t for t in _TOKEN_TILES if t >= mean + 3 * mean**0.5), 160)
        ups, downs = (
            [pipelined(stack, p, tokens, target) for p in ["a8"] * (problem.precision != "a16" and stack.folds_to_fp8) + ["a16"]]
            for stack in (layer.up, layer.down)
        )
    elif path == DIRECT:
        ups, downs = [Stage("a16", Tile(16, 1, 128, 8, 2, 8))], [Stage("a16", Tile(16, 1, 128, 4, 2, 4))]
    else:
        ups = [Stage("a16", Tile(32, 8 if problem.bucket > 8 else 2, 128, 4, 2, 4))]
        downs = [Stage("a16", Tile(128, 8, 128, 4, 1, 1) if problem.bucket > 8 else Tile(16, 1, 128, 4, 2, 4))]
    return [Plan(path, up, down) for up, down in pairs(ups, downs)]


def dense_plans(problem: DenseProblem, path: str, target: Target) -> list[Plan]:
    stack = problem.stack
    if target.arch != "sm_90" or interpreting():
        return []
    if path == GROUPED:
        fits = (stack.format, stack.element) == ("fp8_channel", "e4m3fn") and stack.rows % 16 == stack.columns % 16 == 0
        return [Plan(path, Stage("a8", PYTORCH_TILE))] if fits and problem.precision != "a16" else []
    if not can_stream_rows(stack, target):
        return []
    return [Plan(path, Stage("a16", Tile(32, min(max(problem.bucket, 2), 32) if problem.bucket != 4 else 8, 128, 4, 1, 4)))]


def pipelined(stack: StackSpec, precision: str, tokens: int, target: Target) -> Stage:
    depth = 64 if stack.bits == 16 else 128
    return Stage(precision, Tile(256, tokens, depth, 4, ring_stages(stack, precision, tokens, depth, target)))
