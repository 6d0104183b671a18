"""One real MoE layer, with the hidden states and routing of a real prompt, and transformers' own result.

`python tests/support/oracles/granite.py` saves a slice of it, and a small checkpoint of the same model, for a
GPU machine that cannot reach the Hub.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

MODEL, LAYER = "ibm-granite/granite-3.1-1b-a400m-instruct", 3
SLICE_FILE = Path(__file__).parents[3] / ".carry" / "granite.safetensors"
CHECKPOINT = SLICE_FILE.with_name("granite-fp8")
PROMPT = (
    "A lighthouse keeper logs the weather four times a day. On 12 March the wind rose from 15 to 48 knots "
    "in under three hours, and the supply boat turned back. Write a Python function that finds the largest "
    "such rise in a list of readings, then explain it in French."
)
SLICE_EXPERTS, SLICE_WIDTH = 8, 128


@torch.no_grad()
def read_layer(source=MODEL):
    """The whole layer and a slice of it. Each has w1, w2, x, weights, ids and the result, `out`."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(
        source, num_hidden_layers=LAYER + 1, dtype=torch.float32, experts_implementation="eager"
    )
    experts, calls = model.layers[LAYER].block_sparse_moe.experts, []
    experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    model(**AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt"), use_cache=False)
    x, ids, weights = calls[0]
    x = x.bfloat16()  # the model's own dtype, like its weights
    w1, w2 = experts.gate_up_proj.bfloat16(), experts.down_proj.bfloat16()
    whole = dict(w1=w1, w2=w2, x=x, weights=weights, ids=ids, out=experts(x.float(), ids, weights))

    # The busiest experts, cut as tensor parallelism would cut them. Zeros leave the rest out of the result.
    kept = ids.flatten().bincount().topk(SLICE_EXPERTS).indices
    expert_map = torch.full((len(w1),), -1).index_put_((kept,), torch.arange(SLICE_EXPERTS))
    experts.down_proj[expert_map < 0] = 0
    experts.down_proj[:, :, SLICE_WIDTH:] = 0
    return whole, whole | dict(
        w1=w1[kept].unflatten(1, (2, -1))[:, :, :SLICE_WIDTH].flatten(1, 2),
        w2=w2[kept, :, :SLICE_WIDTH].contiguous(),
        expert_map=expert_map,
        out=experts(x.float(), ids, weights),
    )


def save_checkpoint(folder, layers=2, experts=12, tokens=slice(1000, 1512)):
    """The first layers in FP8, with some of their experts and 512 common words: about 50 MB."""
    from transformers import AutoModelForCausalLM

    from briskmoe.integrations.transformers import convert_experts

    whole = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=layers, dtype=torch.bfloat16)
    whole.config.update(dict(num_local_experts=experts, vocab_size=tokens.stop - tokens.start))
    model = AutoModelForCausalLM.from_config(whole.config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        kept = tokens if "embed" in name else slice(len(parameter))
        parameter.data.copy_(whole.get_parameter(name)[kept])
    convert_experts(model, "fp8_channel").save_pretrained(folder)


if __name__ == "__main__":
    SLICE_FILE.parent.mkdir(exist_ok=True)
    save_file(read_layer()[1], SLICE_FILE)
    save_checkpoint(CHECKPOINT)
    print(f"saved {SLICE_FILE} and {CHECKPOINT}")
