"""The kernels have no backward pass, so a result whose inputs require gradients raises in `backward()`."""

from typing import Any

import torch


def any_requires_grad(*inputs: object) -> bool:
    if torch.is_grad_enabled():
        for each in inputs:  # a generator would take twice as long
            if each is not None and getattr(each, "requires_grad", False):
                return True
    return False


def refuse_backward(result: torch.Tensor, *inputs: Any) -> torch.Tensor:
    """`result`, or a copy that autograd knows to depend on `inputs`."""
    if not any_requires_grad(*inputs):
        return result
    return _depend_on(result, [each for each in inputs if any_requires_grad(each)])


@torch.library.custom_op("briskmoe::depend_on", mutates_args=())
def _depend_on(result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return result.clone()


# An op, because a compiler traces the backward pass ahead of time, and must not meet the error then.
@torch.library.custom_op("briskmoe::no_backward", mutates_args=())
def _no_backward(gradient: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError(
        "briskmoe is for inference, and has no backward pass; train with the model's own layers, "
        "or detach the inputs if no gradient needs to pass this call"
    )


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shapes = [each.shape for each in inputs[1]]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, list[torch.Tensor]]:
    scalar = _no_backward(gradient)
    return None, [scalar.expand(shape) for shape in ctx.shapes]


_depend_on.register_fake(lambda result, inputs: torch.empty_like(result))
_depend_on.register_autograd(_backward, setup_context=_save_shapes)
_no_backward.register_fake(lambda gradient: gradient.new_empty(()))
