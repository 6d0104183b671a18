"""Finds a checkpoint's quantization settings, and the scheme that they give one module."""

from collections.abc import Iterable

from briskmoe.checkpoints.methods import ALIASES, READERS, modelopt
from briskmoe.checkpoints.model_config import ModelConfig
from briskmoe.checkpoints.patterns import Patterns
from briskmoe.checkpoints.schemes import Module, Scheme, chosen
from briskmoe.checkpoints.settings import first, unsupported, wrong
from briskmoe.checkpoints.sources import Files, Settings

_FP8_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers")
_IGNORE_KEYS = ("ignore", "exclude", "exclude_modules", *_FP8_IGNORE_KEYS)
# Where the makers' libraries also write their settings. Older checkpoints have them only there.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}


class Quantization:
    def __init__(self, config: ModelConfig, files: Files) -> None:
        self._settings = _find_settings(config, files)
        if self._settings and config.settings.get("expert_dtype"):
            self._settings = {"expert_dtype": config.settings["expert_dtype"]} | self._settings
        self._patterns: dict[tuple[str, ...], Patterns] = {}

    def scheme(self, names: list[str], *, routed: bool, known_quantized: bool = False) -> Scheme:
        """Of the projection that has one of `names`. Raises ValueError for one that has no kernels."""
        settings = self._settings
        if not settings:
            return Scheme()
        method = _method_of(settings)
        if method not in READERS:
            raise unsupported("quant_method", method, f"one of {', '.join(READERS)}")
        module = Module(routed, lambda entries: self._covering(entries, names), known_quantized)
        # In a model that ModelOpt quantized further, its own ignore list names what it left as it came.
        is_requantized = method != "modelopt" and "quantized_layers" in settings
        keys = _FP8_IGNORE_KEYS if is_requantized else _IGNORE_KEYS
        ignored = [settings[key] for key in keys if settings.get(key)]
        try:
            if any(isinstance(entries, str) for entries in ignored):
                raise TypeError("the modules to leave out are not a list")
            if not known_quantized and any(map(module.covered_by, ignored)):
                return Scheme()
            listed = modelopt.listed(settings, module) if is_requantized else None
            return listed or READERS[method](settings, module)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"config.json: quantization_config is not laid out as {method} writes it: {error!r}"
            ) from None

    def _covering(self, entries: Iterable[str], names: list[str]) -> str | None:
        key = tuple(entries)
        if key not in self._patterns:
            self._patterns[key] = Patterns(key)
        return self._patterns[key].covering(names)


def _find_settings(config: ModelConfig, files: Files) -> Settings:
    key, settings = first(config.settings, "quantization_config", "compression_config")
    if not isinstance(settings, dict | None):
        raise wrong(key, settings, "a JSON object")
    settings = _unnested(settings or {})
    method = _method_of(settings)
    # ModelOpt can leave the settings of the FP8 model that it started from in config.json.
    if not settings or (method == "fp8" and "quantized_layers" not in settings) or _lacks_list(settings):
        side = _modelopt_files(files)
        if settings and side.get("quantized_layers"):
            return settings | {"quantized_layers": side["quantized_layers"]}
        if side.get("quant_algo"):
            return side | {"quant_method": "modelopt"}
        if "model" in side:
            return side | {"quant_method": "inkling2"}
    if method in ("gptq", "awq"):  # config.json can lack the maker's name, on which zero points depend
        given = {key: value for key, value in settings.items() if value is not None}
        side = files.read_json("quantize_config.json") or {}
        return side | given | {"meta": [side.get("meta"), given.get("meta")]}
    if settings:
        is_only_kv_cache = method == "modelopt" and settings.get("quant_algo", "") is None
        return {} if is_only_kv_cache else settings
    for file, usual in _SIDE_FILES.items():
        if side := files.read_json(file) or {}:
            return {"quant_method": usual} | side
    return _from_mistral(config.settings.get("quantization"))


def _lacks_list(settings: Settings) -> bool:
    """Whether each layer's format is only in the file beside config.json."""
    if _method_of(settings) == "inkling2":
        return "model" not in settings
    return settings.get("quant_algo") == "MIXED_PRECISION" and not settings.get("quantized_layers")


def _modelopt_files(files: Files) -> Settings:
    side = _unnested(files.read_json("hf_quant_config.json") or {})
    return side | (files.read_json("quant_cfg.json") or {}) if _lacks_list(side) else side  # TensorRT-LLM's


def _from_mistral(settings: object) -> Settings:
    if not (isinstance(settings, dict) and "qformat_weight" in settings):
        return {}
    return {
        "quant_method": chosen("qformat_weight", str(settings["qformat_weight"]), {"fp8_e4m3": "fp8"}),
        "activation_scheme": "dynamic" if settings.get("qscheme_act") in ("NO_SCALES", "BLOCK") else "static",
        "weight_block_size": [128, 128] if settings.get("qscheme_weight") == "BLOCK" else None,
    }


def _unnested(settings: Settings) -> Settings:
    inner = settings.get("quantization", {})
    if not isinstance(inner, dict):
        raise wrong("quantization", inner, "a JSON object")
    return settings | inner


def _method_of(settings: Settings) -> str:
    method = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)).lower()
    return "modelopt" if method.startswith("modelopt") else ALIASES.get(method, method)
