"""Prints, as JSON, what the driver is asked to launch when calls are worked out and when they are replayed.

Run as `python -m support.scripts.replayed_calls`, in a process that has no GPU and does not interpret.
"""

import json
from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode

import briskmoe
from briskmoe.calls import dispatch
from briskmoe.plans import tables
from briskmoe.plans.shape import Shape
from briskmoe.tools import synthetic
from support.stand_ins import idle_driver

PLAIN = Shape("fp8_channel", 128, 128, experts=8, top_k=2)
BIASED = replace(PLAIN, format="mxfp4", element="", scale_dtype="", bias_dtype="bfloat16")
PORTABLE = replace(PLAIN, format="fp8_block", group=64, hidden=1024)


def parallel(entries):
    return lambda x: dict(expert_map=torch.arange(entries), row_count=torch.tensor([1], dtype=torch.int32))


def block(shared):
    return lambda x: dict(
        router=x.new_ones(8, 128), shared=shared and synthetic.random_weights(shared, "cpu")
    )


def call(experts, x, weights, ids, router=None, **options):
    """The result, after the routing if the call makes that."""
    if router is None:
        return [briskmoe.fused_moe(x, experts, weights, ids, **options)]
    return briskmoe.moe_block(x, briskmoe.Router(router, 2), experts, **options, return_routing=True)[::-1]


# Neighbours differ in one thing that a replay depends on.
CASES = {
    "one token": (PLAIN, 1, lambda x: dict(path="direct")),
    "two tokens": (PLAIN, 2, lambda x: dict(path="direct")),
    "into out": (PLAIN, 2, lambda x: dict(path="direct", out=torch.empty_like(x))),
    "small batch": (PLAIN, 2, lambda x: dict(path="small_batch")),
    "expert parallel": (BIASED, 5, parallel(16)),
    "longer map": (BIASED, 5, parallel(24)),
    "FP8 input": (PLAIN, 2, lambda x: dict(x=x.to(torch.float8_e4m3fn), x_scale=torch.ones(2, 1))),
    "portable": (PORTABLE, 1, lambda x: {}),
    "block": (PLAIN, 1, block(None)),
    "block with a shared expert": (PLAIN, 1, block(replace(PLAIN, experts=1, top_k=1))),
}


class Allocations(TorchFunctionMode):
    """Holds new tensors, so that no address is used twice."""

    def __init__(self):
        self.tensors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
            self.tensors.append(result)
        return result


def launches(shape, tokens, options):
    """The scratch sizes and launches of one call with new tensors. Addresses give way to names."""
    experts = synthetic.random_weights(shape, "cpu")
    x, weights, ids = synthetic.random_batch(shape, tokens, "cpu")
    arguments = dict(x=x, weights=weights, ids=ids) | options(x)
    idle_driver.launched.clear()
    with Allocations() as allocations:
        *routing, result = call(experts, **arguments)
    operands = experts._operands + (arguments["shared"]._operands if arguments.get("shared") else [])
    named = {f"operand {index}": t for index, t in enumerate(operands)} | arguments
    named |= dict(zip(("ids", "weights"), routing))
    names = {t.data_ptr(): name for name, t in (named | {"result": result}).items() if torch.is_tensor(t)}
    names.pop(0, None)
    # Scratch is numbered in the order of its first use, and reaches to the next buffer of its allocation.
    used, sizes = dict.fromkeys(value for each in idle_driver.launched for value in each.parameters), []
    spans = [range(t.data_ptr(), t.data_ptr() + t.nbytes) for t in allocations.tensors if not t.is_meta]
    for address in (each for each in used if each not in names):
        for span in (each for each in spans if address in each):
            names[address] = f"scratch {len(sizes)}"
            sizes.append(min(each for each in (*used, span.stop) if each > address) - address)
    return sizes, [
        [function, dimensions, [names.get(value, value) for value in parameters]]
        for function, dimensions, parameters in idle_driver.launched
    ]


if __name__ == "__main__":
    idle_driver.install()
    worked_out = {}
    for name, case in CASES.items():
        tables.reset()
        assert not dispatch._replays, "a replay outlived the table that chose its plan"
        worked_out[name] = launches(*case)
    for case in CASES.values():
        launches(*case)
    dispatch.launcher_of = None  # only a replay can serve a call now
    print(json.dumps([worked_out, {name: launches(*case) for name, case in CASES.items()}]))
