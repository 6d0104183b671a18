"""The GPU that kernels are planned and compiled for."""

import enum
import functools
import os
import re
from dataclasses import dataclass, replace

import torch


class Feature(enum.Flag):
    """What a schedule or a layout can need of a GPU."""

    NONE = 0
    MMA = enum.auto()  # bf16 mma.sync, and cp.async
    FP8_MMA = enum.auto()  # other cards with FP8 widen the operands of mma.sync to fp16
    SCALED_MMA = enum.auto()  # mma.sync on MX formats and NVFP4
    WGMMA = enum.auto()  # with TMA
    DEPENDENT_LAUNCH = enum.auto()
    MFMA = enum.auto()
    SCALED_MFMA = enum.auto()  # on MX formats


def _capability(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


@functools.cache
def features_of(arch: str | None) -> Feature:
    if arch is None:
        return Feature.NONE
    if arch.startswith("gfx"):
        return Feature.MFMA | Feature.SCALED_MFMA if arch == "gfx950" else Feature.MFMA
    capability = _capability(arch)
    present = {
        Feature.MMA: capability >= 80,
        Feature.FP8_MMA: capability == 89 or capability // 10 == 12,
        Feature.SCALED_MMA: capability // 10 == 12,
        Feature.WGMMA: capability == 90,
        Feature.DEPENDENT_LAUNCH: capability >= 90,
    }
    return Feature(sum(feature.value for feature, exists in present.items() if exists))


@dataclass(frozen=True)
class Target:
    arch: str  # sm_90, gfx942 and so on
    card: str  # as the driver names it; empty when only the architecture is known
    sm_count: int  # compute units, on AMD
    shared_bytes: int  # most shared memory (LDS) that one program may take
    bytes_per_cycle: float = 15.0  # that memory gives each SM, on a usual card of the architecture

    def has(self, features: Feature) -> bool:
        return features in features_of(self.arch)

    @property
    def is_amd(self) -> bool:
        return self.has(Feature.MFMA)

    @property
    def lanes(self) -> int:
        """Threads in a warp, which AMD calls a wave."""
        return 64 if self.is_amd else 32

    @property
    def chiplets(self) -> int:
        """Dies with an L2 cache of their own, to which programs are dealt in turn."""
        return 8 if self.is_amd else 1

    @property
    def fp8(self) -> torch.dtype | None:
        """The FP8 encoding that its matrix units multiply."""
        if self.is_amd:
            return torch.float8_e4m3fn if self.has(Feature.SCALED_MFMA) else torch.float8_e4m3fnuz
        return torch.float8_e4m3fn if _capability(self.arch) >= 89 else None

    @property
    def dependent_launch(self) -> bool:
        return self.has(Feature.DEPENDENT_LAUNCH) and not interpreting()


ARCHITECTURES = {
    target.arch: target
    for target in (
        Target("sm_80", "", 108, 163 << 10, 11.5),
        Target("sm_86", "", 84, 99 << 10, 6.0),
        Target("sm_89", "", 128, 99 << 10, 2.8),
        Target("sm_90", "", 132, 227 << 10, 16.0),
        Target("sm_100", "", 148, 227 << 10, 25.0),
        Target("sm_103", "", 160, 227 << 10, 24.0),
        Target("sm_120", "", 170, 99 << 10, 4.0),
        Target("sm_121", "", 48, 99 << 10, 2.2),
        Target("gfx942", "", 304, 64 << 10),
        Target("gfx950", "", 256, 160 << 10),
    )
}
SUPPORTED = "sm_80 or later, gfx942 or gfx950"


_reserved_sms = 0


def reserve_sms(count: int) -> None:
    """Makes persistent kernels leave SMs to others. Call it before this process first runs a layer."""
    global _reserved_sms
    _reserved_sms = count
    target_of.cache_clear()


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def usual_target(arch: str) -> Target | None:
    """A usual card of `arch`. An unlisted NVIDIA architecture is planned for like the smallest listed one."""
    is_newer = re.fullmatch(r"sm_\d{2,3}", arch) and Feature.MMA in features_of(arch)
    return ARCHITECTURES.get(arch, replace(ARCHITECTURES["sm_86"], arch=arch) if is_newer else None)


@functools.cache
def target_of(device: torch.device) -> Target:
    """The GPU behind `device`. Raises ValueError for one that has no kernels."""
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    if (usual := usual_target(arch)) is None:
        raise ValueError(f"device: {device} is a {card.name} ({arch}); expected {SUPPORTED}")
    return replace(usual, card=card.name, sm_count=card.multi_processor_count - _reserved_sms)
