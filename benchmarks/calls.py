"""Time moe_block, batched_moe and the variants of fused_moe, each beside what it is judged by."""

import argparse
import functools
import statistics
from dataclasses import replace

import torch
import triton

import briskmoe
from briskmoe.tools.bench.report import markdown
from briskmoe.tools.synthetic import random_batch, random_weights
from briskmoe.tools.timing import calls_per_round, measure_ceilings, time_calls
from briskmoe.tools.tuning.benchmark import ERROR_BOUNDS
from briskmoe.tools.tuning.presets import HEADLINE, PRESETS

DEEPSEEK_ROUTER = dict(scoring="sigmoid", groups=8, top_groups=4, scale=2.5)
BLOCKS = {  # the layer, its router's options, and whether the shared expert has a gate
    "Qwen3.5-35B": (PRESETS["qwen3.5-35b"][0], {}, True),
    "DeepSeek-V3, TP8": (PRESETS["dsv3-tp8"][0], DEEPSEEK_ROUTER, False),
}
DEEPSEEK_EP8, CAPACITY = PRESETS["dsv3-ep8"][0], 1024
OPTIONS = {
    "batch_invariant=True": (dict(batch_invariant=True), (1, 8, 32, 128, 512, 2048, 8192)),
    "deterministic=False": (dict(deterministic=False), (2048, 8192)),
}


def timed(runs, batches):
    """Microseconds of each of several ways to compute one result. Raises if they disagree."""
    timings = [time_calls(run, batches, "cuda") for run in runs]
    first = torch.cat(timings[0].outputs).float()
    for timing in timings[1:]:
        # The median row, since a router in 16 bits now and then chooses another expert.
        error = ((torch.cat(timing.outputs) - first).norm(dim=-1) / first.norm(dim=-1)).median()
        if not error <= 2 * ERROR_BOUNDS["a8"]:
            raise RuntimeError(f"two ways differ by {error:.3g}")
    return [timing.microseconds for timing in timings]


def batches_of(shape, tokens):
    return [random_batch(shape, tokens, "cuda") for _ in range(calls_per_round(tokens))]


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
        experts, parts = random_weights(shape, "cuda"), []
        for _ in range(calls_per_round(1)):
            rows = torch.randn(shape.experts + 1, shape.hidden, device="cuda").bfloat16() / shape.hidden**0.5
            bias = torch.zeros(shape.experts, device="cuda") if rule else None
            router = briskmoe.Router(rows[:-1], 8, bias=bias, shared_gate=rows[-1] if gated else None, **rule)
            parts.append((router, random_weights(replace(shape, experts=1, top_k=1), "cuda")))
        read = ceilings.floor_microseconds(rows.nbytes + parts[0][1].nbytes, 0, fp8=False)
        for tokens in (1, 2, 4, 8):
            xs, one = [batch[0] for batch in batches_of(shape, tokens)], torch.ones(tokens, 1, device="cuda")
            model = dict(experts=experts, rule=rule, gated=gated, first_expert=(one, 0 * one.int()))
            runs = [
                lambda x, router, shared, experts=experts: briskmoe.moe_block(x, router, experts, shared),
                functools.partial(separate_calls, **model),
            ]
            times = timed(runs, [(x, *part) for x, part in zip(xs, parts)])
            routed = [
                (x, *briskmoe.moe_block(x, router, experts, shared, return_routing=True)[1:])
                for x, (router, shared) in zip(xs, parts)
            ]
            times += timed([layer_call(experts)], routed)
            yield name, tokens, *(f"{each:.1f}" for each in (*times, read))


def layer_call(experts, **options):
    return lambda x, weights, ids: briskmoe.fused_moe(x, experts, weights, ids, **options)


def expert_major_inputs(shape):
    """Rows in bf16, and in FP8 with their scales laid out as DeepEP gives them."""
    x = torch.randn(shape.experts, CAPACITY, shape.hidden, device="cuda", dtype=torch.bfloat16)
    scales = torch.ones(len(x), shape.hidden // 128, CAPACITY, device="cuda").mT
    return x, x.to(torch.float8_e4m3fn), scales


def counts_about(rows, experts):
    return torch.poisson(torch.full((experts.num_experts,), float(rows), device="cuda")).int().clamp_min(1)


def batched_floor(ceilings, experts, counts):
    values = int(counts.sum()) * experts.hidden_size
    flops = 6 * values * experts.intermediate_size
    return ceilings.floor_microseconds(experts.nbytes + 4 * values, flops, fp8=True)


def batched(ceilings):
    yield "Rows of an expert", "bf16 input", "FP8 input", "Floor"
    experts = random_weights(DEEPSEEK_EP8, "cuda")
    x, codes, scales = expert_major_inputs(DEEPSEEK_EP8)
    for rows in (8, 32, 128):
        counts, times = counts_about(rows, experts), []
        one = torch.ones(len(x), 1, device="cuda")
        want = briskmoe.fused_moe(x[:, 0], experts, one, one.cumsum(0).int() - 1, "a16").float()
        for given in ((x, experts, counts, None), (codes, experts, counts, scales)):
            run = functools.partial(briskmoe.batched_moe, out=torch.empty_like(x), expected_rows=rows)
            timing = time_calls(run, [given] * 4, "cuda")
            if not (timing.outputs[-1][:, 0] - want).norm() <= 2 * ERROR_BOUNDS["a8"] * want.norm():
                raise RuntimeError("batched_moe differs from fused_moe")
            times.append(timing.microseconds)
        yield rows, *(f"{each:.0f}" for each in (*times, batched_floor(ceilings, experts, counts)))


def deep_gemm(ceilings):
    """Needs vLLM 0.26 and nvcc. The input is FP8, the only kind that DeepGEMM takes with these weights."""
    import deep_gemm_peer

    yield "Rows of an expert", "`batched_moe`", "DeepGEMM and vLLM's SiLU", "Its two GEMMs alone", "Floor"
    experts = random_weights(DEEPSEEK_EP8, "cuda")
    out, x, scales = expert_major_inputs(DEEPSEEK_EP8)
    cases = [(f"About {rows}", rows, counts_about(rows, experts)) for rows in (8, 32, 128)]
    # DeepGEMM's best case: no expert spills into a second tile of 128 rows.
    cases.append(("Exactly 128", 128, torch.full_like(cases[0][2], 128)))
    for name, rows, counts in cases:
        ours = functools.partial(briskmoe.batched_moe, x, experts, counts, scales, out, expected_rows=rows)
        counted, times = torch.arange(CAPACITY, device="cuda") < counts[:, None], []
        want = ours()[counted].float()
        for run in (ours, *deep_gemm_peer.batched_calls(experts, x, scales, counts, rows)):
            timing = time_calls(run, [()] * 4, "cuda")
            worst = ((timing.outputs[-1][counted] - want).norm(dim=-1) / want.norm(dim=-1)).max()
            if not worst <= 2 * ERROR_BOUNDS["a8"]:
                raise RuntimeError(f"a row of DeepGEMM and batched_moe differs by {worst:.3g}")
            times.append(timing.microseconds)
        yield name, *(f"{each:.0f}" for each in (*times, batched_floor(ceilings, experts, counts)))


def options(ceilings):
    """Time with the option over time without, on the headline layers at a8."""
    ratios = {(name, tokens): [] for name, (_, counts) in OPTIONS.items() for tokens in counts}
    for preset in HEADLINE:
        shape = replace(PRESETS[preset][-1], precision="a8")
        experts = random_weights(shape, "cuda")
        for (name, tokens), found in ratios.items():
            usual, other = timed(
                [layer_call(experts), layer_call(experts, **OPTIONS[name][0])], batches_of(shape, tokens)
            )
            found.append(other / usual)
    yield "Option", "Tokens", "Geometric mean", *HEADLINE
    for (name, tokens), found in ratios.items():
        yield f"`{name}`", tokens, *(f"{each:.2f}" for each in (statistics.geometric_mean(found), *found))


def main():
    tables = {each.__name__: each for each in (block, batched, deep_gemm, options)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.manual_seed(0)
    ceilings = measure_ceilings("cuda", torch.float8_e4m3fn)
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}. Times are in µs.")
    for name in args.tables:
        header, *rows = ([*map(str, row)] for row in tables[name](ceilings))
        print(f"\n{markdown(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
