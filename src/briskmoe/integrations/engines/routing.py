"""An engine's gate as a `Router`, for the short batches that a plug-in routes."""

from collections.abc import Callable
from typing import Any

import torch

from briskmoe import Router, warm_up
from briskmoe.integrations.engines.declining import NotServed

MOST_TOKENS = 128  # beyond this, launches no longer count, and cuBLAS is hard to beat at the gate


class Gate:
    """It shares the engine's parameters, which updates overwrite in place but a loader may still move."""

    def __init__(
        self,
        linear: Any,
        options: dict[str, Any],
        bias: Callable[[], torch.Tensor | None] = lambda: None,
        shared_gate: Any = None,
    ) -> None:
        self.linear, self._options, self._bias, self._shared_gate = linear, options, bias, shared_gate
        self._addresses: list[int] = []
        self._router: Router

    @staticmethod
    def can_read(linear: Any, shape: tuple[int, int]) -> bool:
        """Of an unquantized layer: whether it computes x·weightᵀ + bias, as our kernel does in place."""
        return not linear.skip_bias_add and linear.weight.shape == shape and linear.weight.is_contiguous()

    def with_shared(self, shared_gate: Any, factor: float = 1.0) -> "Gate":
        """With the linear layer that gates a shared expert, if any, and a factor for the routed ones."""
        if shared_gate is not None and shared_gate.bias is not None:
            raise NotServed("its own gate has a bias")
        scale = self._options.get("scale", 1.0) * factor
        return Gate(self.linear, self._options | {"scale": scale}, self._bias, shared_gate)

    @property
    def router(self) -> Router:
        weight, bias = self.linear.weight.data, self._bias()
        logit_bias = None if self.linear.bias is None else self.linear.bias.data
        shared = None if self._shared_gate is None else self._shared_gate.weight.data
        addresses = [each.data_ptr() for each in (weight, bias, logit_bias, shared) if each is not None]
        if addresses != self._addresses:
            self._router = Router(
                weight, bias=bias, logit_bias=logit_bias, shared_gate=shared, **self._options
            )
            self._addresses = addresses
        return self._router

    def warm_up(self, dtype: torch.dtype, padding: torch.dtype) -> None:
        for each in (None, padding):
            warm_up(self.router, max_tokens=MOST_TOKENS, dtype=dtype, padding=each)
