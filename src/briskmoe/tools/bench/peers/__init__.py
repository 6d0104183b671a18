"""Other libraries' kernels, each called through its own entry points. A library is imported on first use."""

import importlib.util
import pkgutil
from dataclasses import dataclass

from briskmoe.activation import Activation
from briskmoe.specs import target_of
from briskmoe.tools.bench.job import Job, Variants

_FP8 = "fp8_channel", "fp8_block"
_MARLIN = *_FP8, "mxfp4", "nvfp4", "int4_group", "awq"
_HUMMING = *_FP8, "mxfp8", "mxfp4", "int4_group"
_FROST = "unquantized", "mxfp4", "nvfp4", "int4_group"


@dataclass(frozen=True)
class Peer:
    function: str  # in this package. It takes a `Job` and returns its `Variants`
    packages: tuple[str, ...]
    precision: str  # the lowest that it gives the activations
    formats: tuple[str, ...] = ()  # at their usual group size; "awq" is INT4 with zero points
    is_dense: bool = False
    takes_expert_map: bool = False
    arch: str | None = None  # the only one on which it has all those formats

    @property
    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.packages))

    def prepare(self, job: Job) -> Variants:
        return pkgutil.resolve_name(f"{__name__}.{self.function}")(job)

    def serves(self, job: Job) -> bool:
        """Whether it computes this layer, with no less precision than briskmoe is allowed."""
        if self is PEERS[PYTORCH]:
            return True
        spec, shape, up = job.spec, job.shape, job.spec.up
        is_usual_group = not up.format.group_is_free or up.group == up.format.group
        format = "awq" if up.zero_points else up.format.name if is_usual_group else None
        if format not in self.formats or spec.is_dense != self.is_dense or shape.dtype != "bfloat16":
            return False
        if self.precision == "a8" and shape.precision == "a16":
            return False
        if self.arch and (job.device.type == "cpu" or target_of(job.device).arch != self.arch):
            return False
        if spec.is_dense:
            return job.device.type != "cpu" and up.fp8 == target_of(job.device).fp8
        has_options = spec.weight_on_input or any(stack.bias_dtype for stack in spec.stacks)
        is_plain = up.gated and spec.activation == Activation() and not has_options
        return is_plain and (job.expert_map is None or self.takes_expert_map)


PYTORCH, SCALED_MM = "pytorch", "scaled_mm"
PEERS = {
    PYTORCH: Peer("pytorch:plain", (), "a16"),
    SCALED_MM: Peer("pytorch:scaled_mm", (), "a8", ("fp8_channel",), is_dense=True),
    "triton-a16": Peer("vllm:triton", ("vllm",), "a16", ("unquantized",), takes_expert_map=True),
    "triton-a8": Peer("vllm:triton", ("vllm",), "a8", _FP8, takes_expert_map=True),
    "cutlass": Peer("vllm:cutlass", ("vllm",), "a8", ("fp8_channel",)),
    "marlin": Peer("vllm:marlin", ("vllm",), "a16", _MARLIN, takes_expert_map=True),
    "triton_kernels": Peer("triton_kernels:matmul_ogs", ("vllm",), "a16", ("unquantized",)),
    "humming-a16": Peer("humming:indexed_a16", ("vllm", "humming"), "a16", _HUMMING),
    "humming-a8": Peer("humming:indexed_a8", ("vllm", "humming"), "a8", _HUMMING),
    "cute_dsl": Peer("flashinfer:cute_dsl", ("flashinfer",), "a16", ("unquantized",), arch="sm_90"),
    "frost-a16": Peer("flashinfer:frost", ("flashinfer",), "a16", _FROST, arch="sm_90"),
    "frost-a8": Peer("flashinfer:frost", ("flashinfer",), "a8", _FP8, arch="sm_90"),
    "aiter": Peer("aiter:fused_moe", ("aiter",), "a8", (*_FP8, "mxfp8", "mxfp4")),
}
