"""What each of two gloo ranks does in the tests of vLLM's kinds of parallelism."""

from support import vllm_layers as vllm  # isort: skip

import contextlib

import torch
from vllm.distributed import destroy_model_parallel, initialize_model_parallel
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context

from serve_engine import count_dense_layers, count_shared_experts

MODULES = (__name__, "vllm.model_executor.models.gpt_oss")  # for the ranks to import once, before they fork
SIZE = 2
HASH_TABLE = torch.tensor([[0, 1], [3, 2], [1, 3], [2, 0]], dtype=torch.int32)


def all_gatherv(communicator, tensors, dim, sizes):
    assert set(sizes) == {len(tensor) for tensor in tensors}
    return [communicator.all_gather(tensor, dim) for tensor in tensors]


def reduce_scatter(communicator, tensor, dim, sizes=None):
    assert sizes is None or sum(sizes) == len(tensor)
    return communicator.all_reduce(tensor.clone()).chunk(SIZE, dim)[communicator.rank_in_group]


def route_by_hash(hidden_states, router_logits, input_ids, **unused):
    """vLLM's own is compiled."""
    assert len(input_ids) == len(router_logits)
    ids = HASH_TABLE[input_ids]
    return router_logits.float().softmax(-1).gather(1, ids.long()), ids


@contextlib.contextmanager
def parallel(kind, rank, expert_parallel, **settings):
    """`kind` is tensor, data or prefill_context."""
    with vllm.configured(**settings) as config:
        sizes = config.parallel_config  # its constructor would look for ports and GPUs
        setattr(sizes, f"{kind}_parallel_size", SIZE)
        sizes.enable_expert_parallel, sizes.is_moe_model = expert_parallel, True
        sizes.data_parallel_rank = rank if kind == "data" else 0
        if kind != "tensor":  # those groups exist from the start
            destroy_model_parallel()
            initialize_model_parallel(1, 1, sizes.prefill_context_parallel_size)
        yield config


def hashed_batch(rank):
    """Without padding, and with other token ids on each rank."""
    x, logits = (tensor[:12] for tensor in vllm.batch(4, 256, seed=rank))
    return x, logits, (torch.arange(12) + rank) % len(HASH_TABLE)


@torch.inference_mode()
def run_own_rows(layer, config, x, logits, input_ids=None):
    with set_forward_context(
        None, config, num_tokens=len(x), num_tokens_across_dp=torch.tensor([len(x)] * SIZE)
    ):
        return layer(x, logits, input_ids=input_ids)


def run_on_rank(root, widths, rank, size):
    # vLLM has these collectives only for GPUs.
    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatter = CpuCommunicator.reduce_scatterv = reduce_scatter
    vllm.start(rank, size)
    results = {}

    def record(key, layer, output):
        experts = vllm.experts_of(layer)
        results[key] = output, (experts.num_experts, experts.intermediate_size)

    for expert_parallel in (False, True):
        for name, intermediate in widths.items():
            with parallel("tensor", rank, expert_parallel, model_config=vllm.model_config(root / name)):
                layer = vllm.load_layer(root / name, intermediate=intermediate)
                record(("tensor", name, expert_parallel), layer, vllm.run(layer))
        with parallel("tensor", rank, expert_parallel, model_config=vllm.model_config(root / "gpt_oss")):
            model = vllm.load_model()
            results["block", expert_parallel] = vllm.run_block(model)
            layer = vllm.moe_of(model)
            record(("tensor", "gpt_oss", expert_parallel), layer, vllm.run(layer))
        with parallel("tensor", rank, expert_parallel, model_config=vllm.model_config(root / "glm4_moe")):
            model = vllm.load_model()
            x, output = vllm.run_block(model)
            attended = model.model.layers[0].self_attn.o_proj(x[:, :128].chunk(SIZE, 1)[rank])[0]
            counts = count_dense_layers(model), count_shared_experts(model)
            results["shared", expert_parallel] = x, output, attended, counts
    for expert_parallel in (False, True):
        for kind in ("data", "prefill_context"):
            with parallel(kind, rank, expert_parallel) as config:
                layer = vllm.load_layer(root / "gathered")
                record(
                    (kind, "plain", expert_parallel),
                    layer,
                    run_own_rows(layer, config, *vllm.batch(4, 256, rank)),
                )
                if expert_parallel or kind == "data":  # else vLLM's runner gathers rows without their ids
                    routing = {"custom_routing_function": None, "hash_indices_table": HASH_TABLE}
                    layer = vllm.load_layer(root / "gathered", prefix=f"hashed.{vllm.MODULE}", **routing)
                    layer.router.select_experts = route_by_hash
                    record(
                        (kind, "hash", expert_parallel),
                        layer,
                        run_own_rows(layer, config, *hashed_batch(rank)),
                    )
    return results
