"""The shuffle of e8m0 scales."""

import torch

from briskmoe.compat.aiter.ops.shuffle import shuffle_scale

__all__ = ["e8m0_shuffle"]


def e8m0_shuffle(scale: torch.Tensor | None) -> torch.Tensor | None:
    """Pads 2-D e8m0 scales to multiples of 256 rows and 8 columns, and tiles them."""
    return shuffle_scale(scale)
