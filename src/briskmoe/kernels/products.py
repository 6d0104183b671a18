"""Which kernel runs a product."""

import functools
from collections.abc import Callable

import torch

from briskmoe.kernels.operands import Activations, Order, PackedStack, Routing
from briskmoe.kernels.portable.product import run_product
from briskmoe.kernels.specs import Product
from briskmoe.kernels.target import Target

# Takes the source, the weights, the routing, the sorted order, the result and a static scale for it.
ProductRunner = Callable[
    [Activations, PackedStack, Routing | None, Order | None, Activations, torch.Tensor | None], None
]


@functools.cache
def runner_for(product: Product, target: Target) -> ProductRunner:
    return functools.partial(run_product, product, target)
