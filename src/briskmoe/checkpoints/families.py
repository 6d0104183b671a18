"""What the modelling code of a family decides, where config.json is silent or says otherwise.

The facts are those of transformers 5.27, vLLM 0.36 and SGLang 1.0.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from briskmoe.checkpoints.settings import count
from briskmoe.checkpoints.sources import Settings


@dataclass(frozen=True)
class Family:
    defaults: Settings = field(default_factory=dict)  # for keys that a config leaves out
    fixed: Settings = field(default_factory=dict)  # for keys that the code does not read
    derived: Callable[[Settings], Settings] = lambda settings: {}  # usual keys, from its own
    blocks: tuple[str, ...] = ("mlp.experts", "block_sparse_moe.experts")  # the experts' names in a layer
    activation: str | None = "silu"  # where no key names one
    clamps_after_silu: bool | None = None  # as a rule, limits that are listed by layer do
    gated: bool = True
    has_bias: bool = False
    interleaved: bool = False  # a fused projection alternates gate and up rows
    transposed: bool = False  # its stacks are [E, K, N]
    refusal: str = ""  # what its experts do that no kernel does


def _megatron_zaya(settings: Settings) -> Settings:
    """Attention and experts take turns, and the width counts gate and up."""
    width = count(settings, "ffn_hidden_size_list", "ffn_hidden_size", position=1)
    if settings.get("moe_intermediate_size") or not width:
        return {}
    return {"moe_intermediate_size": width // 2, "expert_layer_period": 2, "expert_layer_offset": 1}


UNKNOWN = Family(activation=None)

_SILU = {"hidden_act": "silu"}
_SWIGLU = {"hidden_act": "swigluoai"}  # their configs say "silu" or nothing
_ONE_WIDTH = {"moe_intermediate_size": None}  # the experts are as wide as intermediate_size
_CLAMPED = {"swiglu_limit": 10.0}
_FEED_FORWARD = ("feed_forward.experts",)

# Each word is the start of a model_type or of an architecture, in lower case and without underscores.
_FAMILIES = {
    "afmoe aliceai axk1 axk2 bailing beam deepseekforcausallm deepseekocr deepseekv2 deepseekv3 deepseekvl "
    "dots1 dots3 dotsvlm ernie45 flint glm4 glmmoedsa hyv3 inklingfor inklingmm inklingmodel inklingtext "
    "interns1 interns2 k2horizon kimik2 kimilinear kimivl kolibri1 laguna laramini lingv3 llada2 "
    "longcatflash mellum mimov2 minicpm mingv3 pangu param2moe qwen2moe qwen3 qwen4 sarvam sdarmoe "
    "solaropen unlimitedocr xing4 xllm xverse": Family(),
    "cohere2moe flexolmo granitemoe minimax mixtral olmoe phimoe quantmixtral": Family(fixed=_ONE_WIDTH),
    "aria": Family(fixed=_SILU | _ONE_WIDTH, transposed=True),
    "dbrx": Family(blocks=("ffn.experts", "ffn.experts.mlp")),
    "deepseekv4 deepseekref": Family(_CLAMPED, blocks=("ffn.experts", "mlp.experts")),
    "doge": Family(refusal="are single neurons that are looked up by product keys"),
    "ergo musespark": Family(refusal="put a norm on each expert's output"),
    "ernie55 kimik3": Family(activation="situ"),
    "exaonemoe": Family(clamps_after_silu=False),
    "gemma4 diffusiongemma": Family(
        {"hidden_activation": "gelu_pytorch_tanh"}, blocks=("experts", "moe", "moe.experts")
    ),
    "gigachat35": Family(clamps_after_silu=True),
    "gigachat4": Family(_CLAMPED, clamps_after_silu=True),
    "glm5next hyv4": Family(_CLAMPED, _SILU),
    "gptoss": Family(fixed=_SWIGLU | _ONE_WIDTH, has_bias=True, interleaved=True),
    "grok": Family(fixed={"hidden_act": "gelu"}),
    "hunyuanv1moe hunyuanmoev1": Family({"num_shared_expert": 1}, _ONE_WIDTH),
    "inkling2": Family({"mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0}),
    "iquestq1": Family({"mlp_only_layers": [0]}, _ONE_WIDTH),
    "jamba": Family(fixed=_ONE_WIDTH, blocks=_FEED_FORWARD),
    "jetmoe": Family(fixed=_ONE_WIDTH, blocks=("mlp",)),
    "lfm2moe": Family(fixed=_SILU, blocks=_FEED_FORWARD),
    "llama4": Family(
        fixed=_ONE_WIDTH | {"moe_apply_router_weight_on_input": True, "n_shared_experts": 1},
        blocks=_FEED_FORWARD,
        transposed=True,
    ),
    "minimaxm3": Family(fixed=_SWIGLU | _ONE_WIDTH),
    "mistral": Family(blocks=("experts", "mlp.experts")),
    "moondream3 hfmoondream": Family(refusal="add 1 to the up projection of a GELU"),
    "nemotron": Family({"mlp_hidden_act": "relu2"}, blocks=("mixer.experts",), gated=False),
    "nomicbert": Family(refusal="share one bias that follows their sum"),
    "openaiprivacyfilter": Family(fixed=_SWIGLU | _ONE_WIDTH, has_bias=True),
    "step": Family(fixed=_SILU, blocks=("moe", "moe.experts", "mlp.experts")),
    "zaya": Family(
        {"num_experts": 16, "moe_router_topk": 1},
        derived=_megatron_zaya,
        blocks=("mlp.experts", "zaya_block.experts.local_experts"),
    ),
}
_BY_START = {start: family for starts, family in _FAMILIES.items() for start in starts.split()}


def family_of(names: Iterable[object]) -> Family:
    """That of the first name that is known. The longest start wins."""
    for name in names:
        plain = re.sub("[^a-z0-9]", "", str(name).lower())
        if known := [start for start in _BY_START if plain.startswith(start)]:
            return _BY_START[max(known, key=len)]
    return UNKNOWN
