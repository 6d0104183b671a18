"""What `Experts` and `LinearWeight` share: packed tensors that behave like a module's state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from briskmoe.calls import dispatch, ops
from briskmoe.calls.model_checks import check_device
from briskmoe.checks.arguments import FLOATS, FP8, check_have_values
from briskmoe.kernels.operands import Layer

_META = torch.device("meta")


class PackedModule(torch.nn.Module, ABC):
    """The packed tensors are neither parameters nor buffers, so no cast of a parent can reach them.

    Moving, saving, loading and copying all go through the plain tensors, because the layout depends on
    the device and the release.
    """

    format: str
    precision: str
    device: torch.device
    # A torch.library op takes only tensors and plain values, so it gets the state in this form.
    _operands: list[torch.Tensor | None]
    _description: str
    _HELD: ClassVar[tuple[str, ...]] = "device", "_layer", "_operands", "_description"  # never stored

    def __init__(self, layer: Layer, precision: str) -> None:
        super().__init__()
        self.format, self.precision = layer.spec.up.format.name, precision
        self._hold(ops.describe(layer.spec), list(layer.tensors()))

    def _hold(self, description: str, operands: list[torch.Tensor | None]) -> None:
        self._description, self._operands = description, operands
        # Layers that are alike then share one spec, which caches find without comparing its fields.
        self._layer = ops.layer_from(description, operands)
        self.device = self._layer.up.codes.device

    @abstractmethod
    def _plain(self, device: torch.device) -> dict[str, torch.Tensor]:
        """Copies of the tensor arguments of `from_quantized` that give this module."""

    def _options(self) -> dict[str, Any]:
        """Its other arguments."""
        stack = self._layer.spec.up
        block_size = stack.group if stack.format.has_blocks else None
        return {"format": self.format, "block_size": block_size, "precision": self.precision}

    @classmethod
    @abstractmethod
    def _build(cls, arguments: dict[str, Any]) -> Self:
        """`from_quantized`, which may empty `arguments` to free the plain tensors early."""

    @property
    def nbytes(self) -> int:
        """The memory that the packed tensors take."""
        return sum(tensor.nbytes for tensor in self._operands if tensor is not None)

    def _rebuilt(self, plain: dict[str, Any], device: torch.device) -> Self:
        plain.update(self._options(), device=device)
        return self._build(plain)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(1, dtype=torch.uint8, device=self.device)).device
        if device != self.device:
            check_device(device, device)
            plain = self._plain(_META if self.device == _META else device)
            if self.device.type == "meta":  # to_empty(): any valid values serve until a load
                plain = {name: _placeholder(tensor, device) for name, tensor in plain.items()}
            moved = self._rebuilt(plain, device)
            self._hold(moved._description, moved._operands)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._plain(self.device).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # The base class runs the hooks. It has no state, so it finds every key unexpected.
        foreign: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, [], foreign, error_msgs)
        plain = self._plain(_META)
        unexpected_keys += [key for key in foreign if key.removeprefix(prefix) not in plain]
        given = {name: state_dict[prefix + name] for name in plain if prefix + name in state_dict}
        if strict:
            missing_keys += [prefix + name for name in plain if name not in given]
        try:
            if given:
                self._load(plain, given, assign=local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")

    def _load(self, plain: dict[str, torch.Tensor], given: dict[str, Any], assign: bool) -> None:
        """Changes nothing unless every tensor fits. `plain` gives the shapes and dtypes."""
        given = {name: _conform(name, tensor, plain[name]) for name, tensor in given.items()}
        check_have_values(given, self.device)
        plain = given if len(given) == len(plain) else self._plain(self.device) | given
        if self.device.type == "meta" and assign:
            loaded = self._rebuilt(plain, next(iter(given.values())).device)
            self._hold(loaded._description, loaded._operands)
            return
        loaded = self._rebuilt(plain, self.device)
        for old, new, stack in zip(self._layer.spec.stacks, loaded._layer.spec.stacks, self._layer.stacks):
            is_captured = stack.codes.untyped_storage() in dispatch.captured_in_fp8
            if is_captured and old.folds_to_fp8 and not new.folds_to_fp8:
                raise ValueError(
                    "scales: got a wider range than the FP8 kernels in a captured CUDA graph can read; "
                    "make a new layer from these weights and capture again, or capture with precision='a16'"
                )
        self._overwrite(loaded)
        self._hold(loaded._description, self._operands)

    def _overwrite(self, source: Self) -> None:
        with torch.inference_mode():  # the only mode that may write to tensors made in any mode
            for mine, theirs in zip(self._operands, source._operands, strict=True):
                if mine is not None and theirs is not None:
                    mine.copy_(theirs)

    def __reduce__(self) -> tuple[Any, ...]:
        # FP8 goes as bytes, because the pickle module cannot restore its storage.
        plain = {
            name: (tensor.view(torch.uint8) if tensor.dtype in FP8 else tensor, tensor.dtype)
            for name, tensor in self._plain(self.device).items()
        }
        rest = {name: value for name, value in super().__getstate__().items() if name not in self._HELD}
        return _unpickle, (type(self), plain, self._options()), rest


def _unpickle(
    cls: type[PackedModule], plain: dict[str, tuple[torch.Tensor, torch.dtype]], options: dict[str, Any]
) -> PackedModule:
    return cls._build({name: data.view(dtype) for name, (data, dtype) in plain.items()} | options)


def _placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.ones((), dtype=like.dtype, device=device).expand(like.shape)


def _conform(name: str, given: object, current: torch.Tensor) -> torch.Tensor:
    """`given` in the shape and dtype of `current`, if that changes no value."""
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{name}: got {type(given).__name__}; expected a tensor")
    tensor = given.detach()
    if current.dtype == torch.uint8 and tensor.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
        tensor = tensor.view(torch.uint8)
    if tensor.dim() == current.dim() - 1:  # scales may come without their last axis
        tensor = tensor.unsqueeze(-1)
    if tensor.dim() == 2 and tensor.shape[1] == 1 and current.shape == (len(tensor), 2):
        tensor = tensor.expand(-1, 2)  # one scale for gate and up
    if tensor.shape != current.shape:
        raise ValueError(f"{name}: got shape {list(given.shape)}; expected {list(current.shape)}")
    if tensor.dtype == current.dtype:
        return tensor
    if tensor.dtype in FLOATS and current.dtype in FLOATS:
        cast = tensor.to(current.dtype)
        if tensor.is_meta or torch.equal(cast.to(tensor.dtype), tensor):
            return cast
    raise TypeError(
        f"{name}: got dtype {given.dtype}; expected {current.dtype}, or values that it holds exactly"
    )
