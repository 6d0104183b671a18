"""Expert parallelism over torch.distributed, for use without a serving engine."""

import torch
import torch.distributed as dist

from briskmoe.calls.batch_checks import check_routing
from briskmoe.calls.gradients import refuse_backward
from briskmoe.checkpoints.shards import share_of
from briskmoe.checks.arguments import FLOATS, MAX_EXPERTS, check_integer, check_tensor, shape_error
from briskmoe.experts import Experts, check_experts
from briskmoe.kernels.operands import Batch
from briskmoe.moe import fused_moe

__all__ = ["ExpertParallel"]


class ExpertParallel(torch.nn.Module):
    """One layer whose experts are spread over the ranks of `group`, while each rank has its own tokens.

    `experts` is this rank's run of the `total_experts`, as `Experts.from_checkpoint` reads it with
    `ep_rank` and `ep_size`: the runs follow rank order, and the first ones are longer if they must be.
    """

    def __init__(self, experts: Experts, total_experts: int, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        check_experts("experts", experts)
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise ValueError("group: got one that this process is not in; expected one that it belongs to")
        check_integer("total_experts", total_experts, size, size * MAX_EXPERTS)
        self.shares = [share_of(total_experts, other, size) for other in range(size)]
        if experts.num_experts != len(self.shares[rank]):
            raise ValueError(
                f"experts: got {experts.num_experts} on rank {rank}; "
                f"expected {len(self.shares[rank])}, its share of {total_experts} over {size} ranks"
            )
        self.experts = experts
        self.group = group

    def forward(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, precision: str | None = None
    ) -> torch.Tensor:
        """Like `fused_moe`, with global ids. Every rank must call it, also one that has no tokens."""
        self._check_batch(x, weights, ids)
        return refuse_backward(self._run(x, weights, ids, precision), x, weights)

    @torch.no_grad()
    def _run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, precision: str | None
    ) -> torch.Tensor:
        first, last = ids.new_tensor([[share[0], share[-1]] for share in self.shares]).T[..., None, None]
        is_theirs = (ids >= first) & (ids <= last)  # [ranks, T, k]
        visits = is_theirs.any(2)
        # A token travels once to each rank that it needs, with all of its slots.
        ranks, tokens = visits.nonzero(as_tuple=True)
        their_ids = torch.where(is_theirs, ids - first, -1)[ranks, tokens].int()

        counts = visits.sum(1)
        ones = [1] * len(self.shares)
        sent, received = counts.tolist(), self._exchange([counts[:, None]], ones, ones)[0].flatten().tolist()
        rows, slot_weights, slot_ids = self._exchange(
            [x[tokens], weights[tokens].float(), their_ids], sent, received
        )
        results = fused_moe(rows, self.experts, slot_weights, slot_ids, precision)
        (returned,) = self._exchange([results], received, sent)

        total = torch.zeros_like(x, dtype=torch.float32)
        for their_tokens, their_rows in zip(tokens.split(sent), returned.split(sent)):
            total[their_tokens] += their_rows  # rank by rank, so that the sum has one order
        return total.to(x.dtype)

    def _check_batch(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> None:
        """Before anything is sent, so that the rank with the fault is the one that reports it."""
        check_tensor("x", x, FLOATS, self.experts.device)
        if x.dim() != 2 or x.shape[1] != self.experts.hidden_size:
            raise shape_error("x", x, f"[tokens, {self.experts.hidden_size}]")
        check_routing(Batch(x, weights, ids, None), x.shape[0], x.device)
        if not ids.shape[1]:
            raise shape_error("ids", ids, f"[{len(x)}, top_k]")

    def _exchange(
        self, tensors: list[torch.Tensor], sent: list[int], received: list[int]
    ) -> list[torch.Tensor]:
        """One all-to-all for the rows of several matrices, as bytes, which every backend takes."""
        widths = [tensor.shape[1] * tensor.itemsize for tensor in tensors]
        outgoing = torch.cat([_view(tensor, torch.uint8, width) for tensor, width in zip(tensors, widths)], 1)
        incoming = outgoing.new_empty(sum(received), sum(widths))
        dist.all_to_all_single(incoming, outgoing, received, sent, group=self.group)
        return [
            _view(part, like.dtype, like.shape[1]) for part, like in zip(incoming.split(widths, 1), tensors)
        ]


def _view(matrix: torch.Tensor, dtype: torch.dtype, width: int) -> torch.Tensor:
    # A copy with fresh strides: empty and one-row matrices count as contiguous with any.
    return matrix.clone(memory_format=torch.contiguous_format).view(dtype).view(len(matrix), width)
