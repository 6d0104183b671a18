"""One GPU's share of the layers of well-known models."""

from dataclasses import replace

from briskmoe.activation import Activation
from briskmoe.plans.shape import DENSE, Shape


def _at_a16_and_a8(shape: Shape) -> tuple[Shape, ...]:
    return replace(shape, precision="a16"), replace(shape, precision="a8")


def _glm5(format: str, intermediate: int) -> Shape:
    return Shape(format, 6144, intermediate, experts=257, top_k=9)  # with the shared expert


def _gpt_oss_shards(*widths: int) -> tuple[Shape, ...]:
    return tuple(replace(_GPT_OSS, intermediate=width) for width in widths)


_GPT_OSS = Shape("mxfp4", 2880, 2880, 128, 4, activation=Activation("swiglu"), bias_dtype="bfloat16")
_GLM5_PRODUCTS = ((6144, 4096), (2624, 6144), (4096, 2048), (7168, 512))

# A preset's first shape has the format's usual precision.
PRESETS: dict[str, tuple[Shape, ...]] = {
    "qwen3.5-fp8": (Shape("fp8_channel", 4096, 128, 512, 10),),
    "glm5-fp8": (_glm5("fp8_channel", 512),),
    "glm5-mxfp8": (_glm5("mxfp8", 512),),
    "glm5-mxfp4": _at_a16_and_a8(_glm5("mxfp4", 512)),
    "gptoss-mxfp4": _at_a16_and_a8(Shape("mxfp4", 3072, 3072, 128, 4)),
    "dsv3-fp8block": (Shape("fp8_block", 7168, 256, 257, 9),),
    "kimi-int4": _at_a16_and_a8(Shape("int4_group", 7168, 256, 384, 8)),
    "qwen3-bf16": _at_a16_and_a8(Shape("unquantized", 4096, 384, 128, 8)),
    "glm5-fp8-i256": (_glm5("fp8_channel", 256),),
    "glm5-mxfp8-i256": (_glm5("mxfp8", 256),),
    "glm5-mxfp4-i256": _at_a16_and_a8(_glm5("mxfp4", 256)),
    "glm5-dense": tuple(Shape("fp8_channel", k, n, kind=DENSE) for n, k in _GLM5_PRODUCTS),
    "gptoss-120b": _at_a16_and_a8(_GPT_OSS),
    # Published checkpoints as engines split them, with the shared expert apart.
    "qwen3-30b": (Shape("fp8_block", 2048, 768, 128, 8),),
    "qwen3.5-35b": (Shape("fp8_block", 2048, 512, 256, 8),),
    "qwen3.5-397b-tp8": (Shape("fp8_block", 4096, 128, 512, 10),),
    "glm5-tp8": (Shape("fp8_block", 6144, 256, 256, 8),),
    "glm5-ep8": (Shape("fp8_block", 6144, 2048, 32, 8, expert_ranks=8),),
    "dsv3-tp8": (Shape("fp8_block", 7168, 256, 256, 8),),
    "dsv3-ep8": (Shape("fp8_block", 7168, 2048, 32, 8, expert_ranks=8),),
    "kimi-k2.5-tp8": (Shape("int4_group", 7168, 256, 384, 8, scale_dtype="bfloat16"),),
    "gptoss-20b": (replace(_GPT_OSS, experts=32),),
    "gptoss-120b-tp2": _gpt_oss_shards(1440),
    "gptoss-120b-tp4": _gpt_oss_shards(736, 704),
    "gptoss-120b-tp8": _gpt_oss_shards(384, 352),
}

# Shipped tables cover these.
HEADLINE = tuple(PRESETS)[:8]  # the layers that speed is reported on
PUBLISHED = tuple(PRESETS)[13:]
