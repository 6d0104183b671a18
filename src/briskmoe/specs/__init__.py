"""What kernels are planned and compiled for: hashable descriptions that hold no tensors."""

from briskmoe.specs.call import (
    BATCHED,
    BUCKETS,
    DIRECT,
    GROUPED,
    PATHS,
    SMALL_BATCH,
    BlockSpec,
    CallSpec,
    RoutingRule,
    bucket_of,
)
from briskmoe.specs.layer import Addressing, Axis, LayerSpec, StackSpec, Strides, dtype_name
from briskmoe.specs.plan import BlockPlan, Gemm, Plan, Stage, Tile, gemms_of
from briskmoe.specs.target import (
    ARCHITECTURES,
    Feature,
    Target,
    features_of,
    interpreting,
    target_of,
    usual_target,
)
