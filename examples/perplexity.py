"""Prints a model's perplexity on a text, and the memory that its experts take, in each format."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from briskmoe import Experts
from briskmoe.integrations.transformers import convert_experts

FORMATS = ["unquantized", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4_group"]


@torch.inference_mode()
def predict(args: argparse.Namespace, tokens: torch.Tensor, format: str | None) -> tuple[torch.Tensor, int]:
    """Log-probabilities of each next token, and the experts' bytes. No format means transformers' code."""
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, experts_implementation="eager"
    )
    if format is None:
        size = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
    else:
        convert_experts(model, format)
        size = sum(module.nbytes for module in model.modules() if isinstance(module, Experts))
    logits = model.to(args.device)(tokens[None, :-1].to(args.device)).logits[0]
    return logits.float().log_softmax(-1).cpu(), size


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub id or a folder"
    )
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("passage.txt"), help="in UTF-8")
    parser.add_argument("--max-tokens", type=int, default=2048, help="how much of the text is scored")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="to compare")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run"
    )
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--text: cannot read {args.text} as UTF-8: {error}")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[
        0, : args.max_tokens
    ]
    if len(tokens) < 2:
        parser.error(f"--text: {args.text} gave {len(tokens)} tokens; expected at least 2")
    print(f"{len(tokens)} tokens on {args.device}\n")
    print("| Experts | MiB | Perplexity | KL divergence |\n|---|---:|---:|---:|")
    for format in [None, *args.formats]:
        predicted, size = predict(args, tokens, format)
        if format is None:
            original = predicted
        perplexity = F.nll_loss(predicted, tokens[1:]).exp()
        divergence = F.kl_div(predicted, original, reduction="batchmean", log_target=True).abs()
        print(
            f"| {format or 'transformers'} | {size / 2**20:.0f} | {perplexity:.2f} | {divergence:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
