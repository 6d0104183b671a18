"""Packs a model and runs its kernels: on the GPU if there is one, else in Triton's interpreter."""

import dataclasses
import functools
import gc
import itertools

import pytest
import torch
from torch.overrides import TorchFunctionMode

from briskmoe.compat import aiter
from briskmoe.compat.aiter import _layouts, _weights
from briskmoe.kernels import packing
from briskmoe.kernels.layouts.fragments import NAME as FRAGMENTS
from briskmoe.kernels.layouts.row_major import NAME as ROWS
from briskmoe.kernels.operands import Batch, Layer
from briskmoe.kernels.ops.top_k import run_route
from briskmoe.kernels.schedules import launcher_of
from briskmoe.plans.candidates import candidates
from briskmoe.plans.legality import why_not
from briskmoe.specs import ARCHITECTURES, PATHS, CallSpec, Feature, LayerSpec, Target, bucket_of, target_of
from support.oracles import oracle
from support.stand_ins import simulated

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
_BITS = {"a16": 16, "a8": 8, "a4": 4}


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    target: Target
    portable: bool  # keeps to the row-major layout where the target has another

    def layout(self, *stacks):
        return ROWS if self.portable else packing.layout_for(stacks, self.target.arch)

    def rounding(self, plan, spec=None):
        fp8 = self.target.fp8 or torch.float8_e4m3fn
        if len(plan.stages) == 1:
            return oracle.Rounding(plan.up.precision, fp8=fp8)
        group = (
            plan.up.tile.block_n // (2 if spec.up.gated else 1)
            if plan.schedule.startswith("portable.")
            else 0
        )
        sum_slack, value_slack = 2.0**-18, 2.0**-16  # float32 arithmetic
        if ON_GPU:  # FP8 products are summed in about 14 bits, 32 at a time; tanh and exp are approximate
            sum_slack, value_slack = max(2.0**-10, spec.up.columns * 2.0**-20), 2.0**-9
        if spec.up.layout == FRAGMENTS:  # a value and its row's largest are both stored in bfloat16 first
            value_slack = 2.0**-7
        is_cdna = plan.schedule.startswith("cdna.")
        is_mx = is_cdna and self.target.arch == "gfx950"
        if is_cdna:
            group = 32 if is_mx else 128
        slack = sum_slack, value_slack
        return oracle.Rounding(*precisions_of(plan), fp8, group, *slack, is_mx)


def _backends():
    if simulated.ARCH:
        return [Backend("cdna", dataclasses.replace(ARCHITECTURES[simulated.ARCH], sm_count=2), False)]
    if not ON_GPU:
        # With few processors, a persistent program takes several tiles even of a small layer.
        targets = [dataclasses.replace(ARCHITECTURES[a], sm_count=6) for a in ("sm_90", "gfx942", "gfx950")]
        return [Backend(f"interpreted_{target.arch}", target, True) for target in targets]
    target = target_of(torch.device("cuda", 0))
    return [Backend("cdna" if target.is_amd else "nvidia", target, False), Backend("portable", target, True)]


BACKENDS = _backends()
MAIN = BACKENDS[0]
NEEDS_MMA = pytest.mark.skipif(MAIN.name != "nvidia", reason="needs an NVIDIA GPU")
NEEDS_HOPPER = pytest.mark.skipif(
    not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90"
)
NEEDS_WGMMA = pytest.mark.skipif(MAIN.portable or not MAIN.target.has(Feature.WGMMA), reason="needs wgmma")


def case(backend, *values, marks=()):
    name = "-".join([backend.name, *map(str, values)])
    return pytest.param(backend, *values, id=name, marks=[*marks, *[pytest.mark.gpu] * ON_GPU])


def cases(subjects, paths=PATHS, backends=BACKENDS):
    """(backend, subject, path): every path on the main backend; on the others, subjects take turns at them.

    The full product would take too long to compile, and to interpret.
    """
    turns = itertools.cycle(paths)
    return [
        case(backend, subject, path)
        for subject in subjects
        for backend in backends
        for path in (paths if backend is MAIN else [next(turns)])
    ]


class PoisonedMemory(TorchFunctionMode):
    """Fills new tensors with NaNs or huge integers, so that reading scratch before writing it shows."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
            result.untyped_storage().fill_(0x7F if result.dtype in (torch.int32, torch.int64) else 0xFF)
        return result


def run_guarded(launch, rows, columns, dtype):
    """Calls `launch(out)`, checks that the rows around `out` are untouched, and returns `out`."""
    padded = torch.full((rows + 16, columns), float("nan"), dtype=dtype, device=DEVICE)
    with PoisonedMemory():
        launch(padded[8:-8])
    assert padded[:8].isnan().all() and padded[-8:].isnan().all(), "a kernel wrote outside its output"
    return padded[8:-8]


def scratch_taken(call, *arguments, **options):
    """The most bytes that the call holds and then frees."""
    gc.collect()  # or an earlier test's tensors might be freed meanwhile, and count
    torch.cuda.reset_peak_memory_stats()
    call(*arguments, **options)
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


def call_of(batch):
    """With options that permit any plan."""
    return batch.spec(CallSpec(out_dtype=batch.out.dtype, precision="a4", atomic=True))


def run_plan(layer, batch, plan, target):
    if batch.x_scale is not None:
        batch = batch._replace(x_scale=batch.x_scale.expand(len(batch.x), -1).contiguous())
    assert why_not(layer.spec, call_of(batch), plan, target) is None
    launcher_of(layer.spec, call_of(batch), plan, target)(layer, batch)


def same_bits(a, b):
    return torch.equal(a.view(torch.int16), b.view(torch.int16))


def first_of_each(plans, kind):
    """The best plan for each value of `kind(plan)`."""
    return [*{kind(plan): plan for plan in reversed(plans)}.values()][::-1]


def precisions_of(plan):
    return tuple(stage.precision for stage in plan.stages)


def narrowest(plans):
    """The best of the plans that round the activations most."""
    assert plans, "no plan is legal"
    return min(plans, key=lambda plan: sum(_BITS[precision] for precision in precisions_of(plan)))


def route_with_kernel(logits, bias, rule, run_route=run_route, padding=None):
    """Weights and ids, on the CPU."""
    shape = (len(logits), rule.top_k + rule.shared_experts)
    weights = torch.full(shape, float("nan"), device=DEVICE)
    ids = torch.full(shape, -1, dtype=torch.int32, device=DEVICE)
    bias, padding = (each if each is None else each.to(DEVICE) for each in (bias, padding))
    run_route(logits.to(DEVICE), bias, weights, ids, rule, MAIN.target, padding=padding)
    return weights.cpu(), ids.cpu()


def shuffled(model, interleaved=False):
    """The specs and stacks of a model in AITER's order, for sizes too that `shuffle_weight` refuses."""
    codes, scales, is_mx = [], [], model.up.format.is_mx
    for stack in model.up, model.down:
        mixes, data = interleaved and stack.gated, stack.codes.view(torch.uint8)
        codes += [_layouts.tile(_layouts.interleave_gate(data) if mixes else data).view(stack.codes.dtype)]
        scale = stack.scale.flatten(0, 1)
        scales += [aiter.shuffle_scale(scale, model.experts, interleaved, mixes) if is_mx else scale]
    tensors = (
        each if each is None else each.to(DEVICE)
        for each in (*codes, *scales, model.up_bias, model.down_bias)
    )
    return _weights.borrow(
        _weights.Weights(*tensors), _weights.Layout(model.up.format.name, True, interleaved)
    )


class Rig:
    """A model, packed for a backend."""

    def __init__(self, backend, model):
        self.backend, self.model = backend, model
        layout, device = backend.layout(model.up, model.down), torch.device(DEVICE)
        up_spec, up = packing.pack(model.up, layout, model.up_bias, device)
        down_spec, down = packing.pack(model.down, layout, model.down_bias, device)
        static = [s.to(device) for s in (model.input_scale, model.intermediate_scale) if s is not None]
        self.spec = LayerSpec((up_spec, down_spec), model.activation, model.weight_on_input, bool(static))
        self.layer = Layer(self.spec, (up, down), *static)

    def plans(self, inputs, path=None, precision="a8", atomic=False):
        tokens, top_k = inputs.ids.shape
        call = CallSpec(bucket_of(tokens), top_k, precision=precision, path=path, atomic=atomic)
        return candidates(self.spec, call, self.backend.target)

    def plan(self, inputs, path=None, precision="a8"):
        return narrowest(self.plans(inputs, path, precision))

    def launch(self, inputs, out, plan):
        """Launches the kernels and nothing else. The inputs must be on the device."""
        run_plan(self.layer, Batch(*inputs[:3], out, *inputs[3:]), plan, self.backend.target)

    def run(self, inputs, plan):
        inputs = inputs.to(DEVICE)
        dtype = inputs.x.dtype if inputs.x_scale is None else torch.bfloat16
        return run_guarded(lambda out: self.launch(inputs, out, plan), *inputs.x.shape, dtype)

    def expected(self, inputs, plan):
        return oracle.moe(self.model, inputs, self.backend.rounding(plan, self.spec))

    def check(self, inputs, plan):
        """Runs the plan, judges each row, and returns the result."""
        __tracebackhide__ = True
        out = self.run(inputs, plan)
        layer = functools.partial(oracle.moe, self.model, inputs)
        expected = oracle.closest(out, layer, self.backend.rounding(plan, self.spec), inputs.x_scale)
        oracle.assert_rows_match(out, expected, f"{self.spec.up.layout} {plan.name}")
        return out
