"""Work on a few experts at a time, so that temporaries stay small."""

from collections.abc import Callable

import torch

_CHUNK_VALUES = 1 << 24


def expert_chunks(experts: int, values_each: int, device: torch.device) -> list[slice]:
    step = experts if device.type == "meta" else _CHUNK_VALUES // max(values_each, 1)
    return [slice(start, start + max(step, 1)) for start in range(0, experts, max(step, 1))]


def gather_chunks(
    parts_of: Callable[[slice], dict[str, torch.Tensor]], shape: tuple[int, ...], device: torch.device
) -> dict[str, torch.Tensor]:
    """New tensors on `device` that join the parts of each run of experts. `shape` is [E, N, K]."""
    experts, rows, columns = shape
    whole: dict[str, torch.Tensor] = {}
    for chunk in expert_chunks(experts, rows * columns, device):
        for name, part in parts_of(chunk).items():
            if name not in whole:
                whole[name] = part.new_empty(experts, *part.shape[1:], device=device)
            whole[name][chunk] = part
    return whole
