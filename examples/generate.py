"""Generates text with a mixture-of-experts model whose experts run in briskmoe."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from briskmoe.integrations.transformers import convert_experts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "prompt", nargs="?", default="What is the capital of France?", help="the user's message"
    )
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub id or a folder"
    )
    parser.add_argument("--format", default="fp8_channel", help="what the experts are quantized to")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run"
    )
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    # The experts reach the device a layer at a time, so their 16-bit weights never have to fit there.
    convert_experts(model, args.format, device=args.device).to(args.device)

    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
        args.device
    )
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    main()
