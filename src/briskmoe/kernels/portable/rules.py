"""Ranked plans for the portable kernels."""

from briskmoe.checks.sizes import cdiv
from briskmoe.formats.format import PRECISIONS
from briskmoe.kernels.ops import chunking
from briskmoe.kernels.portable.units import matrix_units
from briskmoe.kernels.ranking import pairs
from briskmoe.specs import GROUPED, CallSpec, Feature, LayerSpec, Plan, StackSpec, Stage, Target, Tile

_BLOCK_MS = (16, 32, 64, 128)
_MFMA_RESULTS = 16 * 16  # of AMD's smallest MFMA; a wave with fewer repeats another's work
_WIDEST_LOAD_BITS = 128  # a step gives every lane at least one such load of weights


def candidates(path: str, layer: LayerSpec, call: CallSpec, target: Target) -> list[tuple[Stage, ...]]:
    sorted_rows = 1.25 * call.slots_per_expert(layer.up.experts) if path == GROUPED else 0
    ranked = [
        _stage_lists(layer, call, precision, block_m, target)
        for block_m in _block_ms(call.bucket if layer.is_dense else sorted_rows)
        for precision in _precisions(layer.up, call.precision, path, target)
    ]
    return [each for lists in ranked for each in lists[:1]] + [each for lists in ranked for each in lists[1:]]


def _stage_lists(
    layer: LayerSpec, call: CallSpec, precision: str, block_m: int, target: Target
) -> list[tuple[Stage, ...]]:
    if layer.is_dense:
        return [
            (stage,) for stage in _stages(layer.up, precision, block_m, cdiv(call.bucket, block_m), target)
        ]
    groups = min(call.slots, layer.up.experts + call.slots // block_m)
    ups, downs = (_stages(stack, precision, block_m, groups, target) for stack in layer.stacks)
    downs = [stage for stage in downs if stage.tile.split_k == 1]
    return [pair for pair in pairs(ups, downs) if scales_last_a_step(layer, *pair)]


def scales_last_a_step(layer: LayerSpec, up: Stage, down: Stage) -> bool:
    """The up GEMM gives each of its tiles one FP8 scale, or an MX scale for every 32 columns."""
    outputs = up.tile.block_n * layer.up.outputs // layer.up.rows
    return outputs >= {"a16": 1, "a8": down.tile.block_k, "a4": 32}[down.precision]


def bytes_per_token(layer: LayerSpec, call: CallSpec, plan: Plan) -> int:
    """Programs that split K leave their partial sums in memory."""
    splits = ((stage.tile.split_k, stack) for stage, stack in zip(plan.stages, layer.stacks))
    partials = sum(4 * split_k * stack.rows for split_k, stack in splits if split_k > 1)
    return chunking.bytes_per_token(layer, call, plan) + call.top_k * partials


def precisions_of(stack: StackSpec, target: Target) -> list[str]:
    """Lowest first."""
    has_a8 = stack.bits < 16 and stack.element != "int8" and target.fp8  # FP8 cannot hold INT8's codes
    return ["a4"] * ("a4" in stack.format.precisions) + ["a8"] * bool(has_a8) + ["a16"]


def steps_that_fit(stack: StackSpec, block_n: int, block_m: int, block_k: int, target: Target) -> int:
    weight_bytes = 4 if stack.element == "fp32" else 2
    return target.shared_bytes // ((weight_bytes * block_n + 2 * block_m) * block_k)


def _block_ms(rows: float) -> list[int]:
    fitting = next((block_m for block_m in _BLOCK_MS if block_m >= rows), _BLOCK_MS[-1])
    return [fitting, fitting // 2] if fitting > _BLOCK_MS[0] else [fitting]


def _precisions(stack: StackSpec, lowest: str, path: str, target: Target) -> list[str]:
    """Narrow activations lead only where matrix units multiply them and the sort already costs a launch."""
    allowed = PRECISIONS[1 : PRECISIONS.index(lowest) + 1]
    narrow = [precision for precision in precisions_of(stack, target) if precision in allowed]
    native = [p for p in narrow if path == GROUPED and matrix_units(stack, p, 128, target) != "bf16"]
    return [*native, "a16", *(precision for precision in narrow if precision not in native)]


def _stages(stack: StackSpec, precision: str, block_m: int, groups: int, target: Target) -> list[Stage]:
    if block_m > 32 or precision != "a16":
        shapes = [(128, 64), (128, 128), (256, 128), (64, 64)]
    else:
        shapes = [(64, 128), (32, 256), (128, 128), (64, 64)]
    tiles = []
    for block_n, block_k in shapes:
        warps = 8 if block_n * max(block_m, block_k // 2) >= 128 * 128 else 4
        if precision == "a8" and target.arch.startswith("sm_10") and block_n * block_m >= 128 * 128:
            continue  # two sets of sums, read from tensor memory, spill
        if target.is_amd:
            warps = min(warps, block_n * block_m // _MFMA_RESULTS)
            if precision == "a8" and block_n * block_m * block_k >= 128**3:
                continue  # with two sets of sums, it needs more than a wave's 256 registers
            if precision == "a8" and stack.group and matrix_units(stack, precision, block_k, target) == "fp8":
                warps = min(warps, 4)  # alone on its SIMD, a wave has the registers for group scales
        # An FP8 step may not outlast its input's scale, and the widest tiles are short of registers.
        if precision != "a8" and block_m < _BLOCK_MS[-1]:
            block_k = max(block_k, _WIDEST_LOAD_BITS * warps * target.lanes // (block_n * stack.bits))
        stages = _steps_in_flight(steps_that_fit(stack, block_n, block_m, block_k, target), target)
        if stages < 1:
            continue
        is_starved = 2 * groups * cdiv(stack.rows, block_n) <= target.sm_count
        splits = [4, 1] if is_starved and stack.columns >= 8 * block_k else [1]
        tiles += [Tile(block_n, block_m, block_k, warps, stages, split) for split in splits]
    return [Stage(precision, tile) for tile in dict.fromkeys(tiles)]


def _steps_in_flight(fitting: int, target: Target) -> int:
    if target.is_amd and not target.has(Feature.SCALED_MFMA):
        return 2 if fitting else 0  # the next step waits in registers, so one buffer is enough
    return min(2, fitting) if target.is_amd else min(4, fitting - 1)
