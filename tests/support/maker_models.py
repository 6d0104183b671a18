"""The model that the scripts in tests/checkpoints/makers give to each quantization library."""

import multiprocessing
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import checkpoint_writers, tiny_models

SMALL, BLOCKS, SHORT_GROUP = (64, 32), (256, 128), (128, 192)  # H and I
_KEPT = ("config.json", "hf_quant_config.json", "quantize_config.json")


def model(hidden, intermediate):
    """One layer of Qwen3-MoE, whose two experts are those of `checkpoint_writers.unquantized`."""
    sizes = {"num_experts": 2, "num_hidden_layers": 1, "head_dim": 32, "vocab_size": 8}
    made = tiny_models.tiny_model("qwen3_moe", torch.bfloat16, hidden, intermediate, **sizes)
    made.config.architectures = [type(made).__name__]
    for name, weight in made.named_parameters():  # the same under every release of transformers
        if weight.dim() == 2:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 8)
    original = checkpoint_writers.unquantized(experts=2, hidden=hidden, intermediate=intermediate)
    made.model.layers[0].mlp.experts.load_state_dict({"gate_up_proj": original.w1, "down_proj": original.w2})
    return made


def tokens():
    return torch.randint(8, (1, 32), generator=torch.Generator().manual_seed(0))


def save_with_tokenizer(made, folder):
    from tokenizers import Tokenizer, models

    made.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(index): index for index in range(8)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    ).save_pretrained(folder)
    return str(folder)


def in_fp8(made, folder, **options):
    """transformers asks for a GPU, which only its forward pass needs."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.FineGrainedFP8Config(**options)
    made.save_pretrained(folder)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return type(made).from_pretrained(folder, quantization_config=config)


def write_all(maker, recipes, quantize):
    """`quantize(model, folder, recipe)` saves a checkpoint. The command line may name the recipes to run."""
    for name in sys.argv[1:] or recipes:
        # A process for each, because some libraries patch transformers' classes for good.
        arguments = checkpoint_writers.MAKERS / f"{maker}_{name}", quantize, *recipes[name]
        process = multiprocessing.get_context("fork").Process(target=_write, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{name} failed")


def _write(folder, quantize, sizes, recipe):
    with tempfile.TemporaryDirectory() as scratch:
        quantize(model(*sizes), Path(scratch, "out"), recipe)
        (saved,) = (config.parent for config in Path(scratch, "out").rglob("config.json"))
        _keep(saved, folder, whole=sizes == SMALL)


def _keep(saved, folder, whole):
    """Of a larger model, only the experts."""
    folder.mkdir(exist_ok=True)
    for file in _KEPT:
        if (saved / file).exists():
            shutil.copyfile(saved / file, folder / file)
    tensors = {name: each for file in saved.glob("*.safetensors") for name, each in load_file(file).items()}
    kept = {name: tensor for name, tensor in tensors.items() if whole or ".experts." in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
