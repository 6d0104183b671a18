"""One quantized matrix for each expert, as the plain tensors that checkpoints hold."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class WeightStack:
    """E matrices of N rows and K columns, already checked and in one canonical form.

    | format       | codes                  | scale                                         |
    |--------------|------------------------|-----------------------------------------------|
    | unquantized  | bf16, fp16 [E, N, K]   | None                                          |
    | fp8_tensor   | e4m3fn(uz) [E, N, K]   | float [E, 1], or [E, 2] for gate and up       |
    | fp8_channel  | the same               | float [E, N, 1]                               |
    | fp8_block    | the same               | float or uint8 e8m0 [E, row blocks, ceil(K/b)]|
    | mxfp8        | e4m3fn(uz) [E, N, K]   | uint8 [E, N, K/32]                            |
    | mxfp4        | uint8 [E, N, K/2]      | uint8 [E, N, K/32]                            |
    | nvfp4        | uint8 [E, N, K/2]      | e4m3fn [E, N, K/16]                           |
    | int4_group   | uint8 [E, N, K/2]      | float [E, N, K/g]                             |
    | int4_channel | uint8 [E, N, K/2]      | float [E, N, 1]                               |

    "float" is float32, bfloat16 or float16.
    """

    format: str
    codes: torch.Tensor
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None  # int4_group: uint8 from 0 to 15, shaped like scale
    global_scale: torch.Tensor | None = None  # nvfp4: float32 [E, 1], or [E, 2] for gate and up
    block: int = 0  # fp8_block: the side of a block; gate and up each start one
    gated: bool = False  # the first N/2 rows are the gate, the rest are up
