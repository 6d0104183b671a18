"""Single numbers: FP8, E2M1, E8M0 and nibbles, to and from float32."""

import torch

E2M1_MAX = 6.0
E8M0_BIAS = 127
E8M0_NAN = 255
INT4_ZERO = 8
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, E2M1_MAX)


def divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """True division. On a GPU, `values / divisor` multiplies by a reciprocal, which rounds differently."""
    return values / values.new_full((), divisor)


def pack_nibbles(nibbles: torch.Tensor) -> torch.Tensor:
    """Two uint8 values from 0 to 15 in each byte, with the even column in the low nibble."""
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)


def encode_fp8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds to nearest even, and saturates where a bare cast would give NaN."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Packed codes of the nearest values. Ties go to the even code, and zeros keep their sign."""
    magnitudes = values.abs()
    nibbles = values.signbit().to(torch.uint8) << 3
    for code in range(1, len(_E2M1_MAGNITUDES)):
        midpoint = (_E2M1_MAGNITUDES[code - 1] + _E2M1_MAGNITUDES[code]) / 2
        nibbles += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return pack_nibbles(nibbles)


def decode_e2m1(codes: torch.Tensor) -> torch.Tensor:
    values = [*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES)]
    # One look-up for each byte: its two float32 values travel as one int64.
    pairs = [value for high in values for low in values for value in (low, high)]
    table = torch.tensor(pairs, dtype=torch.float32, device=codes.device).view(torch.int64)
    return table.index_select(0, codes.flatten().int()).view(codes.shape).view(torch.float32)


def decode_scale(scale: torch.Tensor) -> torch.Tensor:
    """Float32 from any scale; bytes are E8M0."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
