"""The dense FP8 GEMM on shuffled weights: the tiled main loop, with nothing to gather."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.cdna import staging
from briskmoe.kernels.cdna.epilogue import finish, load_row_terms, store
from briskmoe.kernels.cdna.geometry import geometries_of
from briskmoe.kernels.cdna.register_layouts import results_layout
from briskmoe.kernels.cdna.tiled import sum_over_k
from briskmoe.kernels.operands import WEIGHTS, Activations, Batch, Launcher, Layer, PackedStack
from briskmoe.kernels.ops.quantize import prepare
from briskmoe.kernels.ops.slots import tile_of_turn
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import CallSpec, LayerSpec, Plan, Target

_MOST_ITEMS = 1 << 29  # of a launch's input or result, since a buffer's offsets reach 2 GiB


def build(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    (gemm,) = geometries_of(spec, call, plan, target)
    aligned = "source.data", *WEIGHTS, "out"
    kernel = Kernel(dense_gemm, gemm, target, gemm.tile.warps, registers=gemm.registers, aligned=aligned)
    is_ready = call.x_dtype == target.fp8 and (call.scale_groups == 1 or gemm.stages_scales)
    most_rows = _MOST_ITEMS // max(spec.up.rows, spec.up.columns)

    def run(layer: Layer, batch: Batch) -> None:
        x = Activations(batch.x, batch.x_scale)
        whole: tuple[torch.Tensor, ...] = *(x if is_ready else prepare(x, "a8", target)), batch.out  # type: ignore[assignment]
        for data, scales, out in (
            zip(*(each.split(most_rows) for each in whole)) if len(x.data) > most_rows else [whole]
        ):
            grid = cdiv(len(out), gemm.tile.block_m) * gemm.blocks_n, 1
            launch(kernel, grid, Activations(data, scales), layer.up, Activations(out), len(out))

    return run


@gluon.jit(repr=named("prefill"))
def dense_gemm(
    source: Activations, stack: PackedStack, out: Activations, rows: gl.tensor, G: gl.constexpr
) -> None:
    tile = tile_of_turn(gl.program_id(0), gl.num_programs(0), G.chiplets)
    position, first = tile // G.blocks_n * G.tile.block_m, tile % G.blocks_n * G.tile.block_n
    expert, count = 0 * tile, rows - position
    sums = sum_over_k(source, staging.gather_rows(None, position, count, G), stack, expert, first, G)
    row = position + gl.arange(0, G.tile.block_m, gl.SliceLayout(1, results_layout(G)))
    scales = None if G.stages_scales else gl.load(source.scales + gl.minimum(row, rows - 1))
    results = finish(sums, load_row_terms(stack, expert, first, G), scales, stack, G)
    store(out, results, gl.where(row < rows, row, -1), first, None, G)
