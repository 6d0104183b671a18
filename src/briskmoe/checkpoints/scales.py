"""Scales that no quantizer writes. A damaged file that holds one would load, and compute something else."""

import torch

from briskmoe.formats.elements import decode_scale


def scale_fault(scale: torch.Tensor, *, may_be_e8m0: bool = False, may_be_negative: bool = False) -> str:
    """What is wrong with it, if anything, in words that follow its name."""
    if not scale.numel():
        return "is empty"
    if not (scale.is_floating_point() or (may_be_e8m0 and scale.dtype == torch.uint8)):
        return f"is {scale.dtype}; expected floats"
    values = decode_scale(scale)
    if not values.isfinite().all():
        return "holds NaN or infinity; expected finite values"
    if not may_be_negative and values.min() < 0:
        return f"holds {float(values.min()):g}; expected no negative value"
    return ""
