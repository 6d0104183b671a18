"""Times decoding under torch.compile with a static cache, through briskmoe and through transformers' experts.

The model has Qwen3-30B-A3B's layer shape, a few layers and random weights, so nothing is downloaded.
Each variant compiles in a process of its own; they are then timed one at a time.
"""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier, Lock

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig, StaticCache

from briskmoe.integrations.transformers import convert_experts

THEIRS = ("batched_mm", "grouped_mm")
SHAPE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TINY_SHAPE = dict(zip(SHAPE, (128, 64, 16, 4, 2, 32)))
# Its 151,936 words over its 48 layers, so that the output layer keeps its share of a step.
WORDS_PER_LAYER = 3168
WARM_UP_STEPS = 4
ROUNDS = 3


def random_model(args: argparse.Namespace) -> PreTrainedModel:
    config = Qwen3MoeConfig(
        **(TINY_SHAPE if args.tiny else SHAPE),
        num_hidden_layers=args.layers,
        vocab_size=WORDS_PER_LAYER * args.layers,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    with torch.device(args.device):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        ).eval()


def compile_decoder(name: str, args: argparse.Namespace) -> tuple[Callable[[int], float], float]:
    """A function that decodes greedily and returns tokens a second, and the logits' distance from eager."""
    model = random_model(args)
    tokens = torch.arange(args.batch, device=model.device)[:, None]
    expected = model(torch.cat([tokens, tokens + 1], 1)).logits[:, 1:].float()
    if name in THEIRS:
        model.set_experts_implementation(name)
    else:
        convert_experts(model, name)
    positions = 2 + WARM_UP_STEPS + ROUNDS * args.tokens
    # Attention kernels want the mask's rows aligned.
    cache = StaticCache(model.config, max_cache_len=positions + -positions % 16)
    model(tokens, past_key_values=cache)  # allocates the cache, outside the graph

    @torch.compile(fullgraph=True, mode="reduce-overhead", dynamic=False)
    def step(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(tokens, past_key_values=cache).logits
        return logits.argmax(-1), logits

    def decode(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            tokens.copy_(step(tokens)[0])
        tokens.cpu()  # waits for the device
        return steps * args.batch / (time.perf_counter() - start)

    distance = float((step(tokens.add_(1))[1] - expected).norm() / expected.norm())
    decode(WARM_UP_STEPS)
    return decode, distance


def share(barrier: Barrier, lock: Lock) -> None:
    """These can reach a worker only as it starts."""
    global compiled, turn
    compiled, turn = barrier, lock


@torch.no_grad()
def measure(name: str, args: argparse.Namespace) -> str | None:
    """A row of the table, or None after a failure."""
    try:
        try:
            decode, distance = compile_decoder(name, args)
        finally:
            compiled.wait()
        with turn:
            speed = max(decode(args.tokens) for _ in range(ROUNDS))
    except Exception:  # an error that cannot be unpickled, like the compiler's, would break the whole pool
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return None
    return f"| {'transformers' if name in THEIRS else 'briskmoe'} `{name}` | {speed:.0f} | {distance:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "experts",
        nargs="*",
        default=[*THEIRS, "unquantized", "fp8_block", "mxfp4"],
        help="transformers' implementations and briskmoe's formats; each takes about 8 GB of GPU memory",
    )
    parser.add_argument("--layers", type=int, default=4, help="the real model has 48")
    parser.add_argument("--batch", type=int, default=1, help="sequences")
    parser.add_argument("--tokens", type=int, default=128, help="in each timed round")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, to try the script on a CPU")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run"
    )
    args = parser.parse_args()
    if min(args.layers, args.batch, args.tokens) < 1:
        parser.error("--layers, --batch and --tokens must be at least 1")

    card = "CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(f"{card}, torch {torch.__version__}, {args.layers} layers, batch {args.batch}\n")
    print("| Experts | Tokens/s | Logits' distance from eager |\n|---|---:|---:|", flush=True)
    context, count = multiprocessing.get_context("spawn"), len(args.experts)
    with ProcessPoolExecutor(count, context, share, (context.Barrier(count), context.Lock())) as pool:
        runs = [pool.submit(measure, name, args) for name in args.experts]
        for name, run in zip(args.experts, runs):
            print(run.result() or f"| `{name}` | failed | |", flush=True)
    if not all(run.result() for run in runs):
        sys.exit(1)


if __name__ == "__main__":
    main()
