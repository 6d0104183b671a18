"""Writes the GPTQModel folders here with gptqmodel 7.7.0, which is too large to install for every test run.

From the repository's root: PYTHONPATH=tests python tests/checkpoints/makers/write_gptqmodel.py [RECIPE ...]
"""

from support.maker_models import SHORT_GROUP, SMALL, save_with_tokenizer, write_all

RECIPES = {
    "int4": (SMALL, ("RTNConfig", {"bits": 4, "group_size": 32})),
    "int4_short_group": (SHORT_GROUP, ("RTNConfig", {"bits": 4, "group_size": 128, "sym": False})),
    "int4_awq": (SMALL, ("RTNConfig", {"bits": 4, "group_size": 32, "sym": False, "format": "gemm"})),
    "int8": (SMALL, ("RTNConfig", {"bits": 8, "group_size": 32})),
    "int8_channel": (SMALL, ("RTNConfig", {"bits": 8, "group_size": -1})),
    "fp8_channel": (SMALL, ("FP8Config", {})),
}


def quantize(model, folder, recipe):
    import gptqmodel  # here, because it starts threads that a fork would lose

    config = getattr(gptqmodel.quantization.config, recipe[0])(
        **recipe[1], device="cpu", offload_to_disk=False
    )
    loaded = gptqmodel.GPTQModel.load(save_with_tokenizer(model, folder.with_name("model")), config)
    loaded.quantize(None)
    loaded.save(str(folder))


if __name__ == "__main__":
    write_all("gptqmodel", RECIPES, quantize)
