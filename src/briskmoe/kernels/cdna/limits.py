"""Which plans the kernels can run. A plan that passes may still be slow, or spill."""

from briskmoe.kernels.cdna.geometry import UNIT, Geometry
from briskmoe.kernels.layouts import mfma
from briskmoe.specs import GROUPED, StackSpec, Target, features_of

MOST_RESIDENT_UNITS = 4


def _reads(stack: StackSpec, target: Target) -> bool:
    """Borrowed codes must lie in aligned runs of 16 bytes, and offsets within an expert have 31 bits."""
    if not mfma.accepts(stack, features_of(target.arch)):
        return False
    if not (where := stack.addressing):
        return True
    codes, scales = where.codes, where.row_scale or where.group_scale
    *others, adjacent = codes.expert, codes.half, *codes.row.strides, *codes.column.strides
    span = max(each.half + each.row.span + each.column.span for each in (codes, scales, where.bias) if each)
    in_runs = adjacent == 1 and not any(stride % 16 for stride in (*others, codes.column.sizes[-1]))
    return in_runs and span < 1 << 30 and scales is not None and scales.dtype in ("float32", "uint8")


def why_not_gemm(gemm: Geometry, target: Target) -> str | None:
    tile = gemm.tile
    if not _reads(gemm.stack, target):
        return f"it has no kernels for these {gemm.stack.format} weights on {target.arch}"
    if tile.warps not in (1, 2, 4, 8) or tile.split_k not in (1, 2, 4, 8) or tile.split_k > tile.warps:
        return f"{tile.name} needs 1, 2, 4 or 8 waves, and splits K among them"
    if gemm.precision not in (("a8",) if gemm.role == "dense" else gemm.stack.format.precisions):
        return f"{gemm.stack.format} has no {gemm.precision} GEMM"
    reason = _why_not_sweep(gemm) if gemm.loops_over_n else _why_not_k_loop(gemm)
    reason = reason or (_why_not_tiled(gemm) if gemm.path == GROUPED else _why_not_streamed(gemm))
    if not reason and gemm.has_block_scales and gemm.pass_n > 256:
        return f"{tile.name} spans more than two scale blocks"
    if not reason and gemm.lds_bytes > target.shared_bytes:
        return f"{tile.name} does not fit in LDS"
    return reason


def _why_not_sweep(gemm: Geometry) -> str | None:
    tile, span = gemm.tile, gemm.passes_in_flight * gemm.pass_n
    if gemm.role != "down" or gemm.units > MOST_RESIDENT_UNITS or tile.split_k > 1:
        return f"only a down GEMM with K up to {MOST_RESIDENT_UNITS * UNIT}, unsplit, can have one stage"
    if tile.block_k != gemm.units * UNIT or tile.block_n < span or tile.block_n % span or gemm.is_ragged:
        return f"with one stage, block_k is all of K, and block_n a multiple of {span} that divides N"
    return None


def _why_not_k_loop(gemm: Geometry) -> str | None:
    if gemm.tile.block_n not in (rows * gemm.waves_n for rows in (16, 32, 64)):
        return f"{gemm.tile.name} does not give a wave 16, 32 or 64 rows"
    return None


def _why_not_streamed(gemm: Geometry) -> str | None:
    tile = gemm.tile
    if gemm.precision != "a16" or tile.block_m != 16:
        return "a short batch is multiplied in 16 bits, 16 slots at a time"
    if not gemm.loops_over_n and (tile.block_k != UNIT or not 2 <= tile.stages <= 8):
        return f"a streamed loop over K has 2 to 8 steps of {UNIT} columns in flight"
    return None


def _why_not_tiled(gemm: Geometry) -> str | None:
    tile, outputs = gemm.tile, gemm.pass_n // gemm.halves
    if tile.block_m not in (16, 32, 64, 128) or tile.split_k > 1 or gemm.fragments < 2:
        return f"{tile.name} needs 16 to 128 slots, 32 rows or more for a wave, and no split"
    if not gemm.loops_over_n and (tile.block_k not in (UNIT, 2 * UNIT) or tile.stages != 2):
        return f"a tiled loop over K has 2 steps of {UNIT} or {2 * UNIT} columns in flight"
    if (gemm.output_scales == "unit" and outputs != UNIT) or (gemm.output_scales == "mx" and outputs < 32):
        return "a tile of the up GEMM must hold the values that share a scale of the intermediate"
    return None
