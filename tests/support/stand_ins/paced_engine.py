"""Stands in for a vLLM engine in benchmarks/serve.py, with known speeds."""

import os
from pathlib import Path

from serve_engine import CELLS


class PacedEngine:
    """The plug-in is twice as fast, on a machine that slows down steadily. GPT-OSS fails with it."""

    def __init__(self, folder, model, layer_share, attention_backend):
        self.is_served = os.environ["BRISKMOE_VLLM"] != "0"
        if self.is_served and model == "gpt-oss-20b":
            raise RuntimeError("out of memory")
        self.facts = dict(model=model, layers=2, served_layers=2 * self.is_served, start_s=1.0)
        self.facts |= dict(dense_layers=4 * self.is_served, shared_experts=0)
        self.facts |= dict(card="H200", vllm="0.36.0", torch="2.11.0", triton="3.6.0")
        self.facts |= dict(attention=attention_backend, absent=["flashinfer"])
        self.facts["logprobs"] = [-1.0, -2.0, -3.0] if self.is_served else [-1.0, -3.0, -2.0]

    def measure(self, cell):
        clock = Path(os.environ["PACED_CLOCK"], str(list(CELLS).index(cell)))
        with clock.open("ab") as file:
            file.write(b".")
        rate = (100 - 10 * clock.stat().st_size) * (1 + self.is_served)
        return {"tokens_per_s": rate, "gpu_ms": 3.0 - self.is_served, "host_ahead": float("decode" in cell)}
