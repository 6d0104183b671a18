"""AMD AITER's MoE interface on briskmoe's kernels.

Every name is here, and also in the submodule where AITER keeps it. The `aiter` package is left alone.
"""

import sys as _sys

from briskmoe.compat.aiter import dtypes
from briskmoe.compat.aiter._unsupported import add_refusals as _add_refusals
from briskmoe.compat.aiter.fused_moe import *
from briskmoe.compat.aiter.fused_moe_bf16_asm import *
from briskmoe.compat.aiter.int4_utils import *
from briskmoe.compat.aiter.ops.enum import *
from briskmoe.compat.aiter.ops.flydsl.moe_common import *
from briskmoe.compat.aiter.ops.gemm_op_a8w8 import *
from briskmoe.compat.aiter.ops.quant import *
from briskmoe.compat.aiter.ops.shuffle import *
from briskmoe.compat.aiter.ops.topk import *
from briskmoe.compat.aiter.utility.fp4_utils import *

__all__ = [name for name in dir() if name[0] != "_" and callable(globals()[name])] + ["dtypes"]

_add_refusals(__name__)
# The function hides the submodule of its name, so it answers for `aiter.fused_moe.fused_moe` and the rest.
vars(fused_moe).update(item for item in vars(_sys.modules[fused_moe.__module__]).items() if item[0][0] != "_")
