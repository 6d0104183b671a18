"""Short batches of an engine's linear layers, on the engine's own parameters. Long ones keep its kernel."""

import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from briskmoe.calls import dispatch
from briskmoe.calls.borrowed_linear import SCHEDULE, Matrix, borrowed_layer
from briskmoe.integrations.engines.declining import FORCE, NotServed, is_forced, reason_of
from briskmoe.integrations.engines.environment import architecture_of
from briskmoe.kernels.operands import Layer
from briskmoe.plans.choice import choose
from briskmoe.specs import BUCKETS, CallSpec, LayerSpec, Target, bucket_of
from briskmoe.specs.call import call_options
from briskmoe.warming import load_calls

# The longest batch that we serve, by architecture and bits of a weight. Forced, others take sm_90's.
MOST_ROWS = {"sm_90": {8: 16, 16: 8}}
# Routers are the block's, and encoders see no short batches.
_SKIPPED = re.compile(r"(^|\.)(gate|router|shared_expert_gate)$|vision|visual|audio")

Read = Callable[[Any], Matrix]  # an engine's layer as it lies now, without the bias; or raises NotServed
Log = Callable[[str], object]
Trace = Callable[["ShortBatches", torch.Tensor, torch.Tensor | None], torch.Tensor]  # under torch.compile


def most_rows(spec: LayerSpec, arch: str | None) -> int:
    return MOST_ROWS.get(arch or "", MOST_ROWS["sm_90"])[spec.up.bits]


def options_for(dtype: torch.dtype) -> CallSpec:
    return call_options(dtype, "a16", SCHEDULE.path, False, False)


def short_calls(spec: LayerSpec, dtype: torch.dtype, target: Target) -> tuple[CallSpec, ...]:
    """Raises NotServed unless the streamed GEMM runs them all."""
    if reason := SCHEDULE.why_not_layer(spec, target):
        raise NotServed(f"{SCHEDULE.name} cannot read them: {reason}")
    buckets = BUCKETS[: BUCKETS.index(bucket_of(most_rows(spec, target.arch))) + 1]
    calls = tuple(options_for(dtype)._replace(bucket=each, x_dtype=dtype) for each in buckets)
    if any(choose(spec, call, target).plan.schedule != SCHEDULE.name for call in calls):
        raise NotServed(f"their plan is not {SCHEDULE.name}")
    return calls


def fp8_matrix(linear: Any, block: Iterable[int] | None) -> Matrix:
    """Both engines hold FP8 as [N, K] if it has blocks, and else as [K, N]."""
    weight, scale = linear.weight, getattr(linear, "weight_scale_inv", None)
    scale = linear.weight_scale if scale is None else scale
    if block is None:
        return Matrix(weight.data.T, scale.data.view(()) if scale.numel() == 1 else scale.data.view(-1))
    if tuple(block) != (128, 128) or scale.dim() != 2:
        raise NotServed("their scales are not for blocks of 128 × 128")
    return Matrix(weight.data, scale.data)


class Borrowed:
    """Linear layers of an engine as one of ours. Updates write in place, but a loader may still move them."""

    def __init__(self, read: Read, *linears: Any) -> None:
        self._read, self._linears = read, linears
        self._addresses: list[int] = []
        self._layer: Layer

    def layer(self, bias: torch.Tensor | None = None) -> Layer:
        held = [each for linear in self._linears for each in linear._parameters.values()]
        addresses = [each.data_ptr() for each in (*held, bias) if each is not None]
        if addresses != self._addresses:
            data = None if bias is None else bias.data
            self._layer = borrowed_layer(*(self._read(each)._replace(bias=data) for each in self._linears))
            self._addresses = addresses
        return self._layer


class ShortBatches:
    """Takes the place of `apply` on a linear layer's method, whose class the engine and its models test."""

    def __init__(self, linear: Any, read: Read, trace: Trace) -> None:
        self.linear, self.theirs, self.dtype = linear, linear.quant_method.apply, linear.params_dtype
        self._trace, self._borrowed, device = trace, Borrowed(read, linear), linear.weight.device
        spec, arch = self._borrowed.layer().spec, architecture_of(device)
        self.format, self.outputs, self.inputs = spec.up.format.name, spec.up.rows, spec.up.columns
        if self.outputs != sum(getattr(linear, "output_partition_sizes", [linear.output_size])):
            raise NotServed("their weights are padded")
        if arch not in MOST_ROWS and not is_forced():
            raise NotServed(f"they have not been measured on {arch or 'a CPU'}; {FORCE}=1 serves them anyway")
        self.most_rows, self._options = most_rows(spec, arch), options_for(self.dtype)
        for bias in (None, linear.bias):  # ranks and models differ in who adds it
            layer = self._borrowed.layer(bias)
            if target := dispatch.target_for(device):
                load_calls(layer, None, short_calls(layer.spec, self.dtype, target), device)

    def __call__(self, layer: Any, x: Any, bias: torch.Tensor | None = None, **others: Any) -> Any:
        # The kernel before may have quantized x already.
        if others or layer is not self.linear or not isinstance(x, torch.Tensor) or x.dtype != self.dtype:
            return self.theirs(layer, x, bias, **others)
        return self._trace(self, x, bias) if torch.compiler.is_compiling() else self.run(x, bias)

    def through_op(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`run`, in a form that compiles."""
        if bias is not None and self.format == "fp8_block":
            # The engines add it after their GEMM, where Inductor fuses that into the next kernel.
            return self.through_op(x, None) + bias
        result: torch.Tensor = torch.ops.briskmoe.engine_linear(x, self.linear.weight, bias, self.outputs)
        return result

    def run(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if 0 < x.numel() <= self.most_rows * self.inputs and x.shape[-1] == self.inputs:
            return dispatch.dense(self._borrowed.layer(bias), x, None, None, self._options)
        result: torch.Tensor = self.theirs(self.linear, x, bias)
        return result


def take_linears(
    model: torch.nn.Module,
    kind: type,
    read: Read,
    log: Log,
    engine: str,
    trace: Trace = ShortBatches.through_op,
) -> list[ShortBatches]:
    """Call this once the engine has laid out the weights of its layers of that `kind`, before it compiles."""
    taken = []
    linears: list[Any] = [
        each for name, each in model.named_modules() if isinstance(each, kind) and not _SKIPPED.search(name)
    ]
    for linear in linears:
        try:
            if "apply" in vars(linear.quant_method):
                raise NotServed("their method is shared or has been replaced")
            ours = ShortBatches(linear, read, trace)
        except Exception as error:  # whatever is amiss, the engine's own method still works
            log(f"briskmoe leaves linear layers to {engine}: {reason_of(error)}")
            continue
        linear.quant_method.apply = ours
        _served.add(ours)
        taken.append(ours)
        log(f"briskmoe runs short batches of {ours.format} linear layers")
    return taken


# An engine compiles one graph for many batch sizes, so the choice is made inside an op. That finds its layer
# by the weight: a name would be a constant, and each layer's piece of the graph would then compile apart.
_served: "weakref.WeakSet[ShortBatches]" = weakref.WeakSet()
_by_address: "weakref.WeakValueDictionary[int, ShortBatches]" = weakref.WeakValueDictionary()


def _run_in_graph(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, outputs: int
) -> torch.Tensor:
    address = weight.data_ptr()
    ours = _by_address.get(address)
    if ours is None or ours.linear.weight.data_ptr() != address:
        _by_address.update({each.linear.weight.data_ptr(): each for each in _served})
        ours = _by_address[address]
    return ours.run(x, bias).contiguous()


_library = torch.library.Library("briskmoe", "FRAGMENT")  # `custom_op` takes several times the host time
_library.define(
    "engine_linear(Tensor x, Tensor weight, Tensor? bias, int outputs) -> Tensor",
    tags=[torch.Tag.needs_exact_strides],  # or else Inductor might copy a transposed weight
)
_library.impl("engine_linear", _run_in_graph, "CompositeExplicitAutograd")
torch.library.register_fake(
    "briskmoe::engine_linear",
    lambda x, weight, bias, outputs: x.new_empty((*x.shape[:-1], outputs)),
    lib=_library,
)
