"""Hopper's grouped GEMM: one persistent program on each SM, with a producer and two consumers."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from briskmoe.kernels.common.slots import await_inputs
from briskmoe.kernels.hopper import audit
from briskmoe.kernels.hopper.consumer import consume
from briskmoe.kernels.hopper.encoder import allocate_staging, encode
from briskmoe.kernels.hopper.ring import allocate, produce, row_blocks
from briskmoe.kernels.operands import WEIGHTS, Activations, Order, PackedStack, Routing
from briskmoe.kernels.runtime.launch import Kernel, launch
from briskmoe.specs import Gemm, Target

_UNSWIZZLED = gl.NVMMASharedLayout(0, 32, rank=3)


class PipelinedGemm:
    def __init__(self, gemm: Gemm, target: Target) -> None:
        aligned = "source.data", *WEIGHTS, "order", "out"
        self.kernel = Kernel(_pipelined, gemm, target, aligned=aligned, audit=audit.faults)
        self.box = [16, gemm.tile.block_k * gemm.stack.bits // 256, 128]
        self.blocks, self.is_weighted = row_blocks(gemm), gemm.weighted

    def __call__(
        self,
        source: Activations,
        stack: PackedStack,
        routing: Routing | None,
        order: Order,
        out: torch.Tensor,
    ) -> None:
        experts, fragments, units, words = stack.codes.shape
        spanned = (experts - 1) * stack.codes.stride(0) // (units * words) + fragments  # a slab is a view
        shape, strides = [spanned, units, words], [units * words, words, 1]
        codes = TensorDescriptor(stack.codes, shape, strides, self.box, _UNSWIZZLED)
        # Not the whole routing, or each type of ids and of map would compile these large kernels again.
        weights = routing.weights if routing and self.is_weighted else None
        programs = min(order.tiles.shape[0] * self.blocks, self.kernel.target.sm_count)
        launch(self.kernel, (programs, 1), codes, source, stack, weights, order, out)


@gluon.jit
def _pipelined(
    codes: gl.tensor,
    source: Activations,
    stack: PackedStack,
    weights: gl.tensor,
    order: Order,
    out: gl.tensor,
    G: gl.constexpr,
) -> None:
    CONSUMER_REGISTERS: gl.constexpr = 232 if G.tile.block_m > 128 and G.precision == "a16" else 224
    staging = allocate_staging(G) if G.output_precision == "int8" else ()
    ring = allocate(codes, source, G)
    await_inputs(G.dependent)
    if G.output_precision == "int8":
        gl.warp_specialize(
            [
                (consume, (ring, staging, stack, weights, order, out, gl.constexpr(0), G)),
                (consume, (ring, staging, stack, weights, order, out, gl.constexpr(1), G)),
                (produce, (ring, codes, source, stack, weights, order, G)),
                (encode, (staging, order, out, G)),
            ],
            [4, 4, 4],
            [200, 48, 64],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (ring, staging, stack, weights, order, out, gl.constexpr(0), G)),
                (consume, (ring, staging, stack, weights, order, out, gl.constexpr(1), G)),
                (produce, (ring, codes, source, stack, weights, order, G)),
            ],
            [4, 4],
            [CONSUMER_REGISTERS, 504 - 2 * CONSUMER_REGISTERS],
        )
