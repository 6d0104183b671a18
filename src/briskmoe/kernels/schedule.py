"""What a schedule offers: one sequence of launches, and the plans for it. Nothing here imports Triton."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from briskmoe.kernels.ops import chunking
from briskmoe.specs import CallSpec, Feature, LayerSpec, Plan, Stage, Target

MOE, DENSE = "moe", "dense"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    name: str  # as plans begin
    path: str
    layouts: tuple[str, ...]  # that it reads
    features: Feature  # that it needs
    layers: tuple[str, ...] = (MOE,)
    has_atomic_sums: bool = False

    why_not_weights: Callable[[LayerSpec], str | None] = lambda layer: None  # in one of its layouts
    # Hard limits only. Users' tables may name any plan that passes, so these can only widen.
    why_not: Callable[[LayerSpec, CallSpec, Plan, Target], str | None]
    # The stages of the plans that are worth ranking. Of equal costs, the first leads.
    candidates: Callable[[LayerSpec, CallSpec, Target], Iterable[tuple[Stage, ...]]]
    cost: Callable[[LayerSpec, CallSpec, Plan, Target], float]  # in µs
    bytes_per_token: Callable[[LayerSpec, CallSpec, Plan], int] = chunking.bytes_per_token  # of scratch
    # Plans for which this is equal give a row the same bits, in any batch. None if no plan does.
    arithmetic: Callable[[Plan], Hashable] | None = None
    # Whether its launcher can take this shared expert too, as a third argument.
    holds_shared: Callable[[LayerSpec, LayerSpec, CallSpec], bool] = lambda layer, shared, call: False

    build: str  # module:function, which makes a `Launcher` from (layer, call, plan, target)

    def why_not_layer(self, layer: LayerSpec, target: Target) -> str | None:
        if (DENSE if layer.is_dense else MOE) not in self.layers:
            return f"{self.name} is for another kind of layer"
        if not target.has(self.features):
            return f"{target.arch} lacks the instructions of {self.name}"
        if layer.up.layout not in self.layouts:
            return f"the weights are packed as {layer.up.layout}, which {self.name} does not read"
        return self.why_not_weights(layer)
