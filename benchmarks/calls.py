"""Time other calls than a plain fused_moe, each beside what it is judged by."""

import argparse
import functools
import statistics
import timeit
from dataclasses import replace

import torch
import triton

import briskmoe
from briskmoe.calls import dispatch
from briskmoe.calls.borrowed_linear import Matrix, borrowed_layer
from briskmoe.calls.borrowing import borrowed_moe
from briskmoe.checks.sizes import cdiv
from briskmoe.integrations.engines.dense import options_for
from briskmoe.plans.shape import Shape
from briskmoe.tools.bench.job import Job
from briskmoe.tools.bench.peers import aiter
from briskmoe.tools.bench.report import markdown
from briskmoe.tools.synthetic import random_batch, random_weights
from briskmoe.tools.timing import calls_per_round, cold_copies, measure_ceilings, time_calls
from briskmoe.tools.tuning.benchmark import ERROR_BOUNDS
from briskmoe.tools.tuning.presets import HEADLINE, PRESETS

DEEPSEEK_ROUTER = dict(scoring="sigmoid", groups=8, top_groups=4, scale=2.5)
BLOCKS = {  # the layer, its router's options, and whether the shared expert has a gate
    "Qwen3.5-35B": (PRESETS["qwen3.5-35b"][0], {}, True),
    "DeepSeek-V3, TP8": (PRESETS["dsv3-tp8"][0], DEEPSEEK_ROUTER, False),
}
DEEPSEEK_EP8, CAPACITY = PRESETS["dsv3-ep8"][0], 1024
INVARIANT_TOKENS = 1, 8, 32, 128, 512, 2048, 8192
BORROWED = {
    "transformers, bf16": PRESETS["qwen3-bf16"][0],
    "transformers, block FP8": PRESETS["dsv3-fp8block"][0],
    "AITER, `-q 2`": PRESETS["qwen3.5-fp8"][0],
    "AITER, `-q 7`": Shape("mxfp4", 4096, 128, 512, 10, "a8", bias_dtype="float32"),
}
BORROWED_TOKENS = 1, 2, 4, 8, 16, 32, 128, 512, 2048, 8192
PROJECTIONS = {  # whether the attention's weights are in block FP8, and their N and K
    "Qwen3-30B": (True, [(5120, 2048), (2048, 4096)]),
    "GPT-OSS": (False, [(5120, 2880), (2880, 4096)]),
    "GLM-5.2, TP8": (True, [(2624, 6144), (2048, 2048), (6144, 2048)]),
    "DeepSeek-V3, TP8": (True, [(2112, 7168), (3072, 1536), (7168, 2048)]),
}
PROJECTION_ROWS = 1, 2, 4, 8, 16
HOST_CALLS, HOST_ROUNDS = 50, 41  # few enough calls at once that the launch queue never fills
DEVICE = "cuda"


def timed(runs, batches):
    """Microseconds of each of several ways to compute one result. Raises if they disagree."""
    timings = [time_calls(run, batches, DEVICE) for run in runs]
    first = torch.cat(timings[0].outputs).float()
    for timing in timings[1:]:
        # The median row, since a router in 16 bits now and then chooses another expert.
        error = ((torch.cat(timing.outputs) - first).norm(dim=-1) / first.norm(dim=-1)).median()
        if not error <= 2 * ERROR_BOUNDS["a8"]:
            raise RuntimeError(f"two ways differ by {error:.3g}")
    return [timing.microseconds for timing in timings]


def batches_of(job, tokens):
    return [job.batch(tokens, index) for index in range(calls_per_round(tokens))]


def separate_calls(x, router, shared, experts, rule, gated, first_expert):
    routing = briskmoe.route(x @ router.weight.T, 8, bias=router.bias, **rule)
    routed, from_shared = (
        briskmoe.fused_moe(x, experts, *routing),
        briskmoe.fused_moe(x, shared, *first_expert),
    )
    if gated:
        return torch.addcmul(routed, from_shared, (x @ router.shared_gate[:, None]).sigmoid())
    return routed + from_shared


def block(ceilings):
    """Each call of a graph has a router and a shared expert of its own, so that they are cold."""
    yield "Block", "Tokens", "`moe_block`", "Separate calls", "`fused_moe` alone", "Reading the rest"
    for name, (shape, rule, gated) in BLOCKS.items():
        experts, parts = random_weights(shape, DEVICE), []
        for _ in range(calls_per_round(1)):
            rows = torch.randn(shape.experts + 1, shape.hidden, device=DEVICE).bfloat16() / shape.hidden**0.5
            bias = torch.zeros(shape.experts, device=DEVICE) if rule else None
            router = briskmoe.Router(rows[:-1], 8, bias=bias, shared_gate=rows[-1] if gated else None, **rule)
            parts.append((router, random_weights(replace(shape, experts=1, top_k=1), DEVICE)))
        read = ceilings.floor_microseconds(rows.nbytes + parts[0][1].nbytes, 0, fp8=False)
        for tokens in (1, 2, 4, 8):
            xs = [batch[0] for batch in batches_of(Job(shape, experts), tokens)]
            one = torch.ones(tokens, 1, device=DEVICE)
            model = dict(experts=experts, rule=rule, gated=gated, first_expert=(one, 0 * one.int()))
            runs = [
                lambda x, router, shared, experts=experts: briskmoe.moe_block(x, router, experts, shared),
                functools.partial(separate_calls, **model),
            ]
            times = timed(runs, [(x, *part) for x, part in zip(xs, parts)])
            routed = [
                (x, experts, *briskmoe.moe_block(x, router, experts, shared, return_routing=True)[1:])
                for x, (router, shared) in zip(xs, parts)
            ]
            times += timed([briskmoe.fused_moe], routed)
            yield name, tokens, *(f"{each:.1f}" for each in (*times, read))


def batched(ceilings, with_deep_gemm=False):
    """DeepGEMM takes only FP8 input with these weights."""
    peers = ["DeepGEMM and vLLM's SiLU", "Its two GEMMs alone"] * with_deep_gemm
    yield "Rows of an expert", "bf16 input", "FP8 input", *peers, "Floor"
    shape, experts = DEEPSEEK_EP8, random_weights(DEEPSEEK_EP8, DEVICE)
    codes = torch.randn(shape.experts, CAPACITY, shape.hidden, device=DEVICE).to(torch.float8_e4m3fn)
    scales = torch.ones(shape.experts, shape.hidden // 128, CAPACITY, device=DEVICE).mT  # as DeepEP's lie
    x, one = codes.bfloat16(), torch.ones(shape.experts, device=DEVICE)
    cases = [(f"About {rows}", rows, torch.poisson(rows * one).int().clamp_min(1)) for rows in (8, 32, 128)]
    # DeepGEMM's best case: no expert spills into a second tile of 128 rows.
    for name, rows, counts in [*cases, ("Exactly 128", 128, 128 * one.int())]:
        ours = functools.partial(briskmoe.batched_moe, out=torch.empty_like(x), expected_rows=rows)
        runs = [
            functools.partial(ours, x, experts, counts),
            functools.partial(ours, codes, experts, counts, scales),
        ]
        if with_deep_gemm:
            import deep_gemm_peer

            runs += deep_gemm_peer.batched_calls(experts, codes, scales, counts, rows)
        counted, times = torch.arange(CAPACITY, device=DEVICE) < counts[:, None], []
        ids = counted.nonzero()[:, :1]
        want = briskmoe.fused_moe(x[counted], experts, torch.ones_like(ids).float(), ids, "a16").float()
        for run in runs:
            timing = time_calls(run, [()] * 4, DEVICE)
            worst = ((timing.outputs[-1][counted] - want).norm(dim=-1) / want.norm(dim=-1)).max()
            if not worst <= 2 * ERROR_BOUNDS["a8"]:
                raise RuntimeError(f"a row differs from fused_moe's by {worst:.3g}")
            times.append(timing.microseconds)
        moved, flops = experts.nbytes + 4 * want.numel(), 6 * want.numel() * shape.intermediate
        yield name, *(f"{each:.0f}" for each in (*times, ceilings.floor_microseconds(moved, flops, fp8=True)))


def random_matrix(outputs, inputs, is_fp8):
    weight = torch.randn(outputs, inputs, device=DEVICE)
    if not is_fp8:
        return Matrix(weight.bfloat16())
    scale = torch.rand(cdiv(outputs, 128), cdiv(inputs, 128), device=DEVICE) + 0.5
    return Matrix(weight.to(torch.float8_e4m3fn), scale)


def flashinfer_linear(x, matrix):
    """What a full install of vLLM runs below 32 rows."""
    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    return fp8_blockscale_gemm_sm90(x, matrix.weight, weight_scale=matrix.scale, out_dtype=x.dtype)


def dense(ceilings, with_deep_gemm=False, with_flashinfer=False):
    """The plug-ins' linear layers / cuBLAS, or for FP8 the peers that are asked for / the floor."""

    def ours(x, matrix):
        return dispatch.dense(borrowed_layer(matrix), x, None, None, options_for(x.dtype))

    peers = {False: [lambda x, matrix: x @ matrix.weight.T], True: [flashinfer_linear] * with_flashinfer}
    if with_deep_gemm:
        import deep_gemm_peer

        peers[True].insert(0, deep_gemm_peer.linear)
    yield "Model", "N × K", *PROJECTION_ROWS
    for name, (is_fp8, sizes) in PROJECTIONS.items():
        for outputs, inputs in sizes:
            nbytes, cells = outputs * inputs * (1 if is_fp8 else 2), []
            matrices = [random_matrix(outputs, inputs, is_fp8) for _ in range(cold_copies(nbytes))]
            for rows in PROJECTION_ROWS:
                x = torch.randn(rows, inputs, device=DEVICE).bfloat16()
                times = timed([ours, *peers[is_fp8]], [(x, each) for each in matrices])
                floor = ceilings.floor_microseconds(nbytes + 2 * rows * (inputs + outputs), 0, fp8=is_fp8)
                cells.append(" / ".join(f"{each:.1f}" for each in (*times, floor)))
            yield name, f"{outputs} × {inputs}", *cells


def options(ceilings):
    """Time with batch_invariant=True over time without, on the headline layers at a8."""
    ratios = {tokens: [] for tokens in INVARIANT_TOKENS}
    for preset in HEADLINE:
        shape = replace(PRESETS[preset][-1], precision="a8")
        job = Job(shape, random_weights(shape, DEVICE))
        runs = [job.run, functools.partial(job.run, batch_invariant=True)]
        for tokens, found in ratios.items():
            usual, invariant = timed(runs, batches_of(job, tokens))
            found.append(invariant / usual)
    yield "Tokens", "Geometric mean", *HEADLINE
    for tokens, found in ratios.items():
        yield tokens, *(f"{each:.2f}" for each in (statistics.geometric_mean(found), *found))


def borrowed_call(job, order):
    if order.startswith("AITER"):
        return aiter.fused_moe(job, "briskmoe.compat.aiter")(1)[0]
    options = dict(format=job.shape.format, interleaved=False, weight_on_input=False, activation='["silu"]')
    given = job.tensors | options
    return lambda x, experts, weights, ids: borrowed_moe(x, weights, ids, given)


def in_place(ceilings):
    """Time on the caller's own weights over time on packed ones."""
    yield "Tokens", *BORROWED_TOKENS
    for order, shape in BORROWED.items():
        job = Job(shape, random_weights(shape, DEVICE))
        runs = [briskmoe.fused_moe, borrowed_call(job, order)]
        times = (timed(runs, batches_of(job, tokens)) for tokens in BORROWED_TOKENS)
        yield order, *(f"{borrowed / packed:.2f}" for packed, borrowed in times)


def host(ceilings):
    """The host's time for a call of one token outside a CUDA graph."""
    yield "Call", "Host time"
    calls = {"torch.neg": torch.ones(1, device=DEVICE).neg}
    for name in ("qwen3.5-fp8", "glm5-mxfp4"):
        shape = PRESETS[name][-1]
        experts, (x, weights, ids) = random_weights(shape, DEVICE), random_batch(shape, 1, DEVICE)
        calls[name] = functools.partial(briskmoe.fused_moe, x, experts, weights, ids, "a8")
    for name, call in calls.items():
        seconds = timeit.repeat(call, torch.cuda.synchronize, repeat=HOST_ROUNDS, number=HOST_CALLS)
        yield name, f"{1e6 * statistics.median(seconds) / HOST_CALLS:.1f}"


def main():
    tables = {each.__name__: each for each in (block, batched, dense, options, in_place, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--deep-gemm", action="store_true", help="a peer for batched and dense; needs nvcc")
    parser.add_argument("--flashinfer", action="store_true", help="a peer for dense; needs nvcc")
    args = parser.parse_args()
    tables["batched"] = functools.partial(batched, with_deep_gemm=args.deep_gemm)
    tables["dense"] = functools.partial(dense, with_deep_gemm=args.deep_gemm, with_flashinfer=args.flashinfer)
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.manual_seed(0)
    ceilings = measure_ceilings(DEVICE, torch.float8_e4m3fn)
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}. Times are in µs.")
    for name in args.tables:
        header, *rows = tables[name](ceilings)
        print(f"\n{markdown(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
