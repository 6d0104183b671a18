"""Real vLLM engines on a GPU, each in a process of its own. Results are lists of log-probabilities."""

import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from briskmoe.calls import dispatch
from briskmoe.integrations.engines import shared_expert
from serve_engine import DEFAULT_ENVIRONMENT, count_dense_layers, count_served_layers, count_shared_experts
from support import engine_checkpoints
from support.oracles import granite

PROMPT_TOKENS, NEW_TOKENS, PROMPTS, SCORED_TOKEN = 50, 4, 4, 300
# Graphs for decoding, without the minutes that torch.compile takes. Half of their rows are padding.
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2 * PROMPTS]}
OPTIONS = dict(
    skip_tokenizer_init=True, attention_backend="TRITON_ATTN", enforce_eager=True, max_model_len=64,
    max_num_seqs=2 * PROMPTS, max_num_batched_tokens=256, enable_prefix_caching=False,
    gpu_memory_utilization=0.01, kv_cache_memory_bytes=64 << 20,
)  # fmt: skip
ROUTING_JOBS = ("plain", "graphed", "compiled", "updated", "overwritten")
taken = {}  # how many linear layers and shared experts the engine serves


def start(folder, **options):
    import vllm
    from vllm.model_executor.models import registry

    from briskmoe.integrations.vllm import register

    register()  # a source tree has no entry point
    registry._run_in_subprocess = lambda job: job()  # saves importing vLLM a second time
    is_served = os.environ["BRISKMOE_VLLM"] != "0"
    if is_served:
        from briskmoe.integrations.vllm import _features, _kernel

        _kernel.warm_up = lambda *arguments, **options: 0  # two batch sizes need far fewer kernels
        _features.padding_of = mock.Mock(wraps=_features.padding_of)
        dispatch.dense = mock.Mock(wraps=dispatch.dense)
        shared_expert.run_block = mock.Mock(wraps=shared_expert.run_block)
    llm = vllm.LLM(str(folder), **OPTIONS | options)
    layers = llm.model_config.hf_config.num_hidden_layers
    assert llm.collective_rpc(lambda worker: count_served_layers(worker.get_model())) == [is_served * layers]
    [model] = llm.collective_rpc(lambda worker: worker.get_model())
    taken.update(dense=count_dense_layers(model), shared=count_shared_experts(model))
    return llm


def score(llm, requests=range(PROMPTS), length=PROMPT_TOKENS):
    """For each request, its prompt's log-probabilities, then a token's at each step of a forced decode.

    That is not the forced token: with tied embeddings, a model cut to a few layers is sure to repeat it.
    """
    import vllm

    prompts = torch.randint(1, 512, (64, length), generator=torch.Generator().manual_seed(0)).tolist()
    options = dict(max_tokens=NEW_TOKENS, prompt_logprobs=0, temperature=0, detokenize=False)
    outputs = llm.generate(
        [{"prompt_token_ids": prompts[index]} for index in requests],
        [
            vllm.SamplingParams(allowed_token_ids=[index + 1], logprob_token_ids=[SCORED_TOKEN], **options)
            for index in requests
        ],
        use_tqdm=False,
    )
    return [
        [
            entry[token].logprob
            for entry, token in zip(
                [*output.prompt_logprobs[1:], *output.outputs[0].logprobs],
                [*output.prompt_token_ids[1:], *[SCORED_TOKEN] * NEW_TOKENS],
                strict=True,
            )
        ]
        for output in outputs
    ]


def plain(folder):
    return score(start(folder))


def graphed(folder):
    return score(start(folder, enforce_eager=False, compilation_config=GRAPHS))


def compiled(folder):
    """One graph of torch.compile's for the long prefill and the short decode steps."""
    return score(start(folder, enforce_eager=False, compilation_config=GRAPHS | {"mode": 3}))


def untested(folder):
    """As on a newer release, where the layer must first pass the self-check against vLLM's kernel."""
    from briskmoe.integrations.engines import self_check
    from briskmoe.integrations.vllm import _features

    _features.TESTED_RELEASES.clear()
    scores = plain(folder)
    print(distances := list(self_check._results.values()))
    assert [type(each) for each in distances] == [float]
    return scores


def updated(folder):
    """Graphs are captured on dummy experts and a dummy gate, before the real ones arrive."""
    llm = start(folder, load_format="dummy", enforce_eager=False, compilation_config=GRAPHS)
    weights = list(load_file(folder / "model.safetensors").items())
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
    return score(llm)


def overwritten(folder):
    """An update that copies processed weights into the parameters under captured graphs."""
    llm = start(folder, enforce_eager=False, compilation_config=GRAPHS)
    [saved] = llm.collective_rpc(
        lambda worker: {name: each.detach().clone() for name, each in worker.get_model().named_parameters()}
    )
    blank = {name: torch.zeros_like(each) for name, each in saved.items() if ".experts." in name}
    scores = []
    for weights in (saved | blank, saved):
        update = {"weights_iterator": iter(weights.items()), "is_checkpoint_format": False}
        with torch.inference_mode():
            llm.collective_rpc("reload_weights", kwargs=update)
        scores.append(score(llm))
    assert scores[0] != scores[1]
    return scores[1]


def modular(folder):
    """Through the modular kernel, which one rank otherwise goes around."""
    from briskmoe.integrations.vllm import _kernel

    _kernel.is_dispatched = lambda moe: True
    return plain(folder)


def batched(folder):
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

    from briskmoe.integrations.vllm import _kernel

    _kernel.maybe_make_prepare_finalize = lambda moe, *unused, **options: BatchedPrepareAndFinalize(
        moe.max_num_tokens, moe.num_local_experts, num_dispatchers=1, rank=0
    )
    return modular(folder)


def invariant(folder):
    """One request alone, then among 63 others."""
    llm = start(folder, max_num_seqs=64, max_num_batched_tokens=1024)
    return [score(llm, [17], 12)[0], score(llm, range(64), 12)[17]]


def main(job, name, result):
    os.environ |= DEFAULT_ENVIRONMENT | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": f"{result}.cache",
    }
    folder = Path(f"{result}.model")
    folder = granite.CHECKPOINT if name == "granite" else engine_checkpoints.save_model(name, folder)
    Path(result).write_text(json.dumps(globals()[job](folder)))
    if os.environ["BRISKMOE_VLLM"] != "0":  # decoding went through our router, where that may be
        from briskmoe.integrations.vllm import _features

        assert _features.padding_of.called == (job in ROUTING_JOBS)
        has_dense, has_shared = job not in ("untested", "invariant"), name.startswith("glm4_moe")
        assert bool(taken["dense"]) == dispatch.dense.called == has_dense, taken
        assert bool(taken["shared"]) == shared_expert.run_block.called == has_shared, taken
        assert taken["dense"] == 4 or "+" not in name, taken


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)  # vLLM's own exit takes seconds
