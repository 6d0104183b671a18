"""What config.json says about a model's experts, apart from their number format."""

from dataclasses import dataclass, replace

from briskmoe.activation import Activation
from briskmoe.checkpoints.activations import activation_of
from briskmoe.checkpoints.families import Family, family_of
from briskmoe.checkpoints.moe_layers import moe_layers
from briskmoe.checkpoints.settings import count, first, wrong
from briskmoe.checkpoints.sources import Settings

SIZE_KEYS = {
    "experts": ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"),
    "top_k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
        *("moe_k", "moe_topk", "moe_top_k", "moe_router_topk"),
    ),
    # Latent experts work on a projection of the hidden state.
    "hidden": ("hidden_size", "d_model", "dim"),
    "latent": ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size"),
    "intermediate": (
        *("moe_intermediate_size", "expert_ffn_hidden_size", "expert_hidden_dim"),
        *("ffn_hidden_size", "intermediate_size", "hidden_dim"),
    ),
    "shared_experts": (
        "n_shared_experts",
        "num_shared_experts",
        "moe_num_shared_experts",
        "num_shared_expert",
    ),
    "shared_width": (
        *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
        *(
            "shared_intermediate_size",
            "shared_experts_intermediate_size",
            "share_expert_dim",
            "share_expert_dims",
        ),
    ),
}
_LANGUAGE_MODELS = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config", "moe")
# What precedes a layer's number in tensor names, which differs from one wrapper and one writer to the next.
_LANGUAGE_LAYERS = (
    *("model.layers", "model.language_model.layers", "language_model.model.layers", "layers"),
    *("backbone.layers", "thinker.model.layers", "model.llm.layers", "transformer.blocks"),
)
_TOWER_LAYERS = {
    "talker_config": ("talker.model.layers",),
    "vision_config": ("vision_encoder.blocks", "visual.blocks", "model.visual.blocks", "vision_tower.blocks"),
}


@dataclass(frozen=True)
class LayerConfig:
    """One set of experts. A size is None where the config does not give it."""

    index: int
    settings: Settings
    family: Family
    stems: tuple[str, ...]
    modality: int | None = None  # ERNIE-VL has a set for text and one for images in each layer
    given_activation: Activation | None = None  # the caller's, in place of the config's

    def size(self, name: str) -> int | None:
        position = self.index if self.modality is None else self.modality
        return count(self.settings, *SIZE_KEYS[name], position=position)

    @property
    def hidden(self) -> int | None:
        return self.size("latent") or self.size("hidden")

    @property
    def shared_width(self) -> int:
        """The intermediate channels of all shared experts together."""
        experts, width = self.size("shared_experts"), self.size("shared_width")
        if width is None:
            return (experts or 0) * (self.size("intermediate") or 0)
        return width * (1 if experts is None else experts)

    @property
    def gated(self) -> bool:
        return self.family.gated and self.settings.get("mlp_hidden_act") != "relu2"

    @property
    def may_lack_gate(self) -> bool:
        """No known model uses SiLU without a gate, so there a missing gate is a damaged checkpoint."""
        return not self.gated or self.activation.name in ("relu2", "gelu", "gelu_tanh")

    @property
    def weight_on_input(self) -> bool:
        return bool(self.settings.get("moe_apply_router_weight_on_input"))

    @property
    def activation(self) -> Activation:
        return self.given_activation or activation_of(self.settings, self.family, self.index)

    def check_family(self) -> None:
        if self.family.refusal:
            raise ValueError(
                f"config.json: model_type is {self.settings.get('model_type')!r}, "
                f"whose experts {self.family.refusal}, which is not supported"
            )

    def resized(self, experts: int, hidden: int, *, is_aside: bool) -> "LayerConfig":
        """For a caller that has the model's own module. One aside goes by no name of the language model's."""
        sizes = {SIZE_KEYS["experts"][0]: experts, SIZE_KEYS["latent"][0]: hidden}
        return replace(
            self, settings=self.settings | sizes, stems=() if is_aside else self.stems, modality=None
        )

    def module_names(self, *endings: str, shared: bool = False) -> list[str]:
        """The names that a quantization config may have for these parts of the experts' module."""
        blocks = self.family.blocks
        if shared:
            parents = {block.removesuffix("experts") for block in blocks if block.endswith("experts")}
            names = ("shared_experts", "shared_expert", "shared_mlp")
            blocks = (*(parent + name for parent in parents for name in names), "share_expert", "shared_mlp")
        layers = [f"{stem}.{self.index}" for stem in self.stems]
        return [f"{layer}.{block}.{ending}" for layer in layers for block in blocks for ending in endings]


class ModelConfig:
    """The language model's settings, also where they are nested in a multimodal config."""

    def __init__(
        self,
        config: Settings,
        activation: Activation | None = None,
        stems: tuple[str, ...] = _LANGUAGE_LAYERS,
    ) -> None:
        self.whole, self._activation, self._stems = config, activation, stems
        settings = _flattened(config)
        classes = settings.get("architectures")
        names = (
            settings.get("model_type"),
            config.get("model_type"),
            *(classes if isinstance(classes, list) else ()),
        )
        self.family = family = family_of(names)
        self.settings = family.defaults | settings | family.derived(settings) | family.fixed

    @property
    def dtype(self) -> str:
        """Of the activations. A float32 model's experts run in bfloat16."""
        return "float16" if first(self.settings, "dtype", "torch_dtype")[1] == "float16" else "bfloat16"

    def layer(self, index: int, modality: int = 0) -> LayerConfig:
        settings = self.settings | self._overrides(index)
        by_modality = modality if self._modalities > 1 else None
        return LayerConfig(index, settings, self.family, self._stems, by_modality, self._activation)

    def layers(self) -> list[LayerConfig]:
        """Every set of experts in the language model."""
        if first(self.settings, *SIZE_KEYS["experts"])[1] is None:
            return []
        if first(self.settings, "enable_moe_block", "is_moe", "use_moe")[1] is False:
            return []
        settings = self.settings
        if self._modalities > 1:  # its layer numbers are listed by modality too
            settings = {key: min(value) if _is_pair(value) else value for key, value in settings.items()}
        layers = [
            self.layer(index, each) for index in moe_layers(settings) for each in range(self._modalities)
        ]
        return [layer for layer in layers if layer.size("experts")]

    def towers(self) -> list["ModelConfig"]:
        """The other parts of a multimodal model, some of which have experts of their own."""
        shared = {"dtype": self.dtype, "architectures": [self.whole.get("model_type")]}
        return [
            ModelConfig(self.whole[key] | shared, self._activation, stems)
            for key, stems in _TOWER_LAYERS.items()
            if isinstance(self.whole.get(key), dict)
        ]

    @property
    def _modalities(self) -> int:
        is_ernie = str(self.settings.get("model_type")).startswith("ernie")
        return 2 if is_ernie and _is_pair(self.settings.get("moe_intermediate_size")) else 1

    def _overrides(self, index: int) -> Settings:
        """transformers keeps what differs from layer to layer under zero-padded layer numbers."""
        by_layer = self.settings.get("per_layer_config") or {}
        if not (isinstance(by_layer, dict) and all(isinstance(each, dict) for each in by_layer.values())):
            raise wrong("per_layer_config", by_layer, "an object for each layer")
        return next((each for key, each in by_layer.items() if key.lstrip("0") == str(index).lstrip("0")), {})


def _flattened(config: Settings) -> Settings:
    """A nested value wins, but for a null."""
    for key in _LANGUAGE_MODELS:
        if isinstance(config.get(key), dict):
            inner = _flattened(config[key])
            return config | {key: value for key, value in inner.items() if value not in (None, "")}
    return config


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [int, int]
