"""A call gives the same bits, whatever other threads, streams and kernels do meanwhile."""

import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

import briskmoe
from briskmoe.plans.shape import Shape
from briskmoe.tools.synthetic import random_batch, random_weights

pytestmark = pytest.mark.gpu

HIDDEN, ROUNDS = 2048, 8
ROUTED = Shape("fp8_channel", HIDDEN, 128, experts=40, top_k=4)


def layer_calls():
    experts = random_weights(ROUTED, "cuda")
    batches = [random_batch(ROUTED, tokens, "cuda") for tokens in (512, 257, 511, 384, 1, 8, 8)]
    batches[-1][2].fill_(-1)  # its down GEMM finds no work
    return [lambda each=each: briskmoe.fused_moe(each[0], experts, *each[1:]) for each in batches]


def block_calls(shared_width):
    gate = torch.randn(ROUTED.experts + 1, HIDDEN, dtype=torch.bfloat16, device="cuda") / 32
    router = briskmoe.Router(gate[:-1], ROUTED.top_k, shared_gate=gate[-1])
    layers = [random_weights(each, "cuda") for each in (ROUTED, Shape("fp8_channel", HIDDEN, shared_width))]
    batches = [random_batch(ROUTED, tokens, "cuda")[0] for tokens in (1, 7, 8, 500)]
    return [lambda x=x: briskmoe.moe_block(x, router, *layers) for x in batches]


CALLS = {"layer": layer_calls, "fused_block": lambda: block_calls(512), "block": lambda: block_calls(1280)}


@triton.jit(do_not_specialize=["nanoseconds"])
def spin(sink, nanoseconds):
    start = globaltimer()
    now = start
    while now - start < nanoseconds:
        now = globaltimer()
    tl.store(sink, now)


def occupy(milliseconds, programs=1):
    """Each program holds half an SM. Launches behind it queue up, and then really overlap."""
    spin[(programs,)](torch.empty(1, dtype=torch.int64, device="cuda"), milliseconds * 10**6, num_warps=32)


def shuffled(calls, seed, stream=None, stall=5, rounds=ROUNDS):
    """(index, result) for some rounds of the calls."""
    order = random.Random(seed).sample([*range(len(calls))] * rounds, len(calls) * rounds)
    with torch.cuda.stream(stream):
        occupy(stall)
        return [(index, calls[index]()) for index in order]


def two_priorities():
    return [torch.cuda.Stream(priority=-(index % 2)) for index in range(4)]


def in_threads(calls, streams):
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(streams)) as pool:
            parts = pool.map(lambda seed: shuffled(calls, seed, streams[seed], 15), range(len(streams)))
            return [*itertools.chain.from_iterable(parts)]
    finally:
        sys.setswitchinterval(usual)


def on_streams(calls):
    streams = two_priorities()
    return [each for seed in range(ROUNDS) for each in shuffled(calls, seed, streams[seed % 4], rounds=2)]


def beside_every_stream_of_the_pool(calls):
    main, *others = (torch.cuda.Stream() for _ in range(33))
    results = []
    for seed in range(3):
        results += shuffled(calls, seed, main, stall=20, rounds=1)
        for stream in (each for each in others if each != main):
            with torch.cuda.stream(stream):
                [torch.full_like(result, torch.nan) for _, result in results[-len(calls) :]]
    return results


def beside_a_kernel_that_holds_the_sms(calls):
    hog, own, results = torch.cuda.Stream(), torch.cuda.Stream(), []
    for spare in (1, 2, 9, 0):
        torch.cuda.synchronize()
        with torch.cuda.stream(hog):
            occupy(15, 2 * torch.cuda.get_device_properties(0).multi_processor_count - spare)
        results += shuffled(calls, spare, own, stall=0, rounds=1)
    return results


def in_graphs_at_once(calls):
    graphs, results = [], []
    for seed in range(4):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, shuffled(calls, seed, stall=0, rounds=2)))
    for (graph, outputs), stream in [*zip(graphs, two_priorities())] * ROUNDS:
        with torch.cuda.stream(stream):
            graph.replay()
            results += [(index, output.clone()) for index, output in outputs]
    torch.cuda.synchronize()
    return results


SETTINGS = {
    "threads on one stream": lambda calls: in_threads(calls, [None] * 4),
    "threads on their own streams": lambda calls: in_threads(calls, two_priorities()),
    "streams of two priorities": on_streams,
    "every stream of the pool": beside_every_stream_of_the_pool,
    "few free SMs": beside_a_kernel_that_holds_the_sms,
    "graphs at once": in_graphs_at_once,
}


@pytest.mark.parametrize("name", CALLS)
def test_overlapping_calls_give_the_bits_that_they_give_alone(name):
    torch.manual_seed(0)
    calls = CALLS[name]()
    alone = [(torch.cuda.synchronize(), call())[1] for call in calls]
    occupy(0)
    for setting, run in SETTINGS.items():
        torch.cuda.synchronize()
        results = run(calls)
        torch.cuda.synchronize()
        wrong = torch.stack([(result != alone[index]).any() for index, result in results])
        assert not wrong.any(), f"{setting}: {int(wrong.sum())} of {len(wrong)} results differ"
