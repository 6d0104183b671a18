"""One quantized matrix for each expert, as the plain tensors that checkpoints hold."""

from dataclasses import dataclass

import torch

from briskmoe.formats.format import Format


@dataclass(frozen=True)
class WeightStack:
    """E matrices of N rows and K columns, already checked and in one canonical form.

    Codes are [E, N, K], or [E, N, K/2] for 4 bits. Scales have the shape that `Format.scale_shape` gives,
    except that one may serve both gate and up. E8M0 scales and 4-bit codes are held as uint8.
    """

    format: Format
    codes: torch.Tensor
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None  # shaped like scale; int8, or for INT4 uint8 from 0 to 15
    global_scale: torch.Tensor | None = None  # nvfp4: float32 [E, 1], or [E, 2] for gate and up
    block: int = 0  # fp8_block: the side of a block; gate and up each start one
    gated: bool = False  # the first N/2 rows are the gate, the rest are up

    @property
    def element(self) -> str:
        return self.format.element_of(self.codes.dtype)
