"""One vLLM engine of serve.py: a model at its real size with random weights, and how it is timed.

torch and vLLM are imported late, because they read the environment as they load.
"""

import contextlib
import importlib.util
import json
import os
import statistics
import time
import traceback
import zlib
from unittest import mock

MODELS = {
    "qwen3-30b-fp8": dict(
        architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", num_hidden_layers=48, hidden_size=2048,
        num_attention_heads=32, num_key_value_heads=4, head_dim=128, intermediate_size=6144,
        vocab_size=151936, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
        norm_topk_prob=True,
        quantization_config=dict(
            quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128],
            modules_to_not_convert=["lm_head", *(f"model.layers.{n}.mlp.gate" for n in range(48))],
        ),
    ),
    "gpt-oss-20b": dict(
        architectures=["GptOssForCausalLM"], model_type="gpt_oss", num_hidden_layers=24, hidden_size=2880,
        num_attention_heads=64, num_key_value_heads=8, head_dim=64, intermediate_size=2880,
        vocab_size=201088, num_local_experts=32, num_experts_per_tok=4, experts_per_token=4,
        swiglu_limit=7.0, attention_bias=True, quantization_config=dict(quant_method="mxfp4"),
    ),
    # Five of its 45 MoE layers, and as large a share of its vocabulary, so that the head weighs as it would.
    "glm-4.5-air-fp8-5-layers": dict(
        architectures=["Glm4MoeForCausalLM"], model_type="glm4_moe", num_hidden_layers=5, hidden_size=4096,
        num_attention_heads=96, num_key_value_heads=8, head_dim=128, attention_bias=True, use_qk_norm=False,
        vocab_size=16384, n_routed_experts=128, num_experts_per_tok=8, moe_intermediate_size=1408,
        n_shared_experts=1, first_k_dense_replace=0, n_group=1, topk_group=1, norm_topk_prob=True,
        routed_scaling_factor=1.0,
        quantization_config=dict(
            quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128],
            modules_to_not_convert=["lm_head", *(f"model.layers.{n}.mlp.gate" for n in range(5))],
        ),
    ),
}  # fmt: skip
EXPERTS_ALONE = "experts"
BATCHES = (1, 4, 16, 64)
PREFILL = "prefill 8 × 1024"
CELLS = {f"decode {batch}": (batch, 128) for batch in BATCHES} | {PREFILL: (8, 1024)}  # prompts, their length
# Decoding is timed as the difference between two runs, which removes their prefill.
SHORT_STEPS, TIMED_STEPS, GPU_STEPS = 4, 96, 12
# About 10 and 300 ms, longer than the host takes to queue a step. No graph holds a prefill.
DECODE_HOLD_CYCLES, PREFILL_HOLD_CYCLES = 20_000_000, 600_000_000
# These may be overridden. They keep the engine from compiling kernels that no cell runs, and from looking
# beyond this machine.
DEFAULT_ENVIRONMENT = dict(
    VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_DEEP_GEMM_WARMUP="skip", VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo",
)  # fmt: skip
# The cache's size is given, so the utilization only has to let engines share the GPU.
OPTIONS = dict(
    load_format="dummy", skip_tokenizer_init=True, max_model_len=2048, max_num_seqs=max(BATCHES),
    max_num_batched_tokens=8192, enable_prefix_caching=False, gpu_memory_utilization=0.05,
    kv_cache_memory_bytes=2 << 30, compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
)  # fmt: skip
KERNEL_PACKAGES = ("cutlass", "flashinfer", "humming", "vllm.third_party.deep_gemm")  # of a full install


def write_config(folder, model, **changes):
    config = MODELS[model] | dict(torch_dtype="bfloat16", eos_token_id=0, pad_token_id=0)
    (folder / "config.json").write_text(json.dumps(config | changes))


def start(setting, folder, log, make_engine, options):
    """Builds this process's engine, and returns its facts."""
    global _engine
    folder.mkdir()
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ |= DEFAULT_ENVIRONMENT | dict(os.environ)
    os.environ |= {"BRISKMOE_VLLM": setting, "VLLM_CACHE_ROOT": str(folder / "cache")}
    os.environ |= {"BRISKMOE_VLLM": "1", "BRISKMOE_DENSE": "0"} if setting == EXPERTS_ALONE else {}
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "2"}
    try:
        _engine = make_engine(folder, **options)
    except Exception:
        traceback.print_exc()  # the caller gets only its last line
        raise
    return _engine.facts


def measure(cell):
    return _engine.measure(cell)


def fill_weights(loader, model, config):
    """In place of vLLM's dummy weights, which are so small that all tokens would choose the same experts."""
    import torch

    for name, parameter in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))
        values = parameter.data
        if values.dtype == torch.uint8:
            values.random_(*((119, 121) if "scale" in name else (0, 256)))
        elif values.dtype == torch.float8_e4m3fn:
            values.copy_(torch.randn(values.shape, device=values.device, dtype=torch.bfloat16).mul_(64))
        elif "weight_scale" in name:
            values.uniform_(0.5, 1.5).div_(64 * (128 * values.shape[-1]) ** 0.5)
        elif "correction_bias" in name:  # small beside the scores' spread, or it would choose the experts
            values.normal_(0, 0.002)
        elif "norm" in name or "scale" in name:
            values.fill_(1)
        else:
            values.normal_(0, 1 if "embed" in name else config.hf_config.hidden_size**-0.5)


def count_served_layers(model):
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    return sum(type(method).__module__.startswith("briskmoe.") for method in methods)


def count_dense_layers(model):
    """The linear layers whose short batches are served."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    return sum(type(getattr(method, "apply", None)).__name__ == "ShortBatches" for method in methods)


def count_shared_experts(model):
    """Those that run inside `moe_block`."""
    steps = (vars(module).get("_forward_impl") for module in model.modules())
    return sum(type(step).__name__ == "SummingForward" for step in steps)


class Engine:
    def __init__(self, folder, model, layer_share, attention_backend):
        import torch
        import triton
        import vllm
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.model_executor.models import registry

        from briskmoe.integrations.vllm import register

        register()  # a source tree has no entry point
        registry._run_in_subprocess = lambda job: job()  # saves importing vLLM a second time
        DummyModelLoader.load_weights = fill_weights
        layers = max(1, int(MODELS[model]["num_hidden_layers"] * layer_share))
        write_config(folder, model, num_hidden_layers=layers)
        self.most_id = min(MODELS[model]["vocab_size"], 50000)
        began = time.perf_counter()
        self.llm = vllm.LLM(str(folder), attention_backend=attention_backend, **OPTIONS)
        start_s = time.perf_counter() - began
        (self.worker,) = self.llm.collective_rpc(lambda worker: worker)
        scored = self.generate(1, 300, 1, prompt_logprobs=0)[1][0].prompt_logprobs[1:]
        loaded = self.worker.get_model()
        self.facts = dict(
            model=model, layers=layers, served_layers=count_served_layers(loaded),
            dense_layers=count_dense_layers(loaded), shared_experts=count_shared_experts(loaded),
            card=torch.cuda.get_device_name(), vllm=vllm.__version__, torch=str(torch.__version__),
            triton=triton.__version__, start_s=start_s, attention=attention_backend,
            absent=[name for name in KERNEL_PACKAGES if not importlib.util.find_spec(name)],
            logprobs=[next(iter(entry.values())).logprob for entry in scored],
        )  # fmt: skip
        for batch, length in CELLS.values():
            self.generate(batch, length, SHORT_STEPS)
        torch.cuda.synchronize()

    def generate(self, batch, length, new_tokens, **options):
        import torch
        import vllm

        ids = torch.randint(1, self.most_id, (batch, length), generator=torch.Generator().manual_seed(batch))
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
        sampling = vllm.SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)
        began = time.perf_counter()
        outputs = self.llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - began, outputs

    def measure(self, cell):
        batch, length = CELLS[cell]
        if cell == PREFILL:
            rate = batch * length / self.generate(batch, length, 1)[0]
            with timed_steps(self.worker, PREFILL_HOLD_CYCLES) as steps:
                self.generate(batch, length, 1)
            gpu_ms = sum(step["ms"] for step in steps)
        else:
            short, long = (self.generate(batch, length, SHORT_STEPS + more)[0] for more in (0, TIMED_STEPS))
            rate = batch * TIMED_STEPS / (long - short)
            with timed_steps(self.worker, DECODE_HOLD_CYCLES) as steps:
                self.generate(batch, length, 1 + GPU_STEPS)
            steps = [step for step in steps if step["tokens"] == batch]
            gpu_ms = statistics.median(step["ms"] for step in steps)
        host_ahead = statistics.fmean(step["host_ahead"] for step in steps)
        return {"tokens_per_s": rate, "gpu_ms": gpu_ms, "host_ahead": host_ahead}


@contextlib.contextmanager
def timed_steps(worker, hold_cycles):
    """Yields a list that, on exit, holds the GPU's time for each step, from its inputs to its sampled tokens.

    The GPU spins before each step while the host queues it, so the step then runs without waiting for the
    host. `host_ahead` is false where the GPU began too early for that; the time is then an upper bound.
    """
    import torch

    steps, execute_model, sample_tokens = [], worker.execute_model, worker.sample_tokens

    def mark():
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def begin_step(scheduled):
        if scheduled.total_num_scheduled_tokens:
            torch.cuda._sleep(hold_cycles)
            steps.append({"tokens": scheduled.total_num_scheduled_tokens, "start": mark()})
        return execute_model(scheduled)

    def end_step(*arguments):
        output = sample_tokens(*arguments)
        steps[-1] |= {"end": mark(), "host_ahead": not steps[-1]["start"].query()}
        return output

    # The worker's wrapper forwards what it lacks, so these shadow the methods for its callers only.
    with mock.patch.dict(vars(worker), execute_model=begin_step, sample_tokens=end_step):
        yield steps
    torch.cuda.synchronize()
    for step in steps:
        step["ms"] = step.pop("start").elapsed_time(step.pop("end"))
