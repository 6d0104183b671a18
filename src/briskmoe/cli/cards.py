"""The architecture of a card that is only named."""

import re

_MODELS = {
    "sm_80": r"A(100|800|30)",
    "sm_86": r"A(2|10G?|16|40)|RTX ?(30[5-9]0|A[2-6][05]00)",
    "sm_89": r"L(4|20|40S?)|RTX ?(40[5-9]0D?|[2-6]\d{3} (SFF )?ADA)",
    "sm_90": r"H(20|100|200|800)|GH200",
    "sm_100": r"B[12]00|GB200",
    "sm_103": r"G?B300",
    "sm_120": r"RTX ?(50[5-9]0D?|PRO [2-6]\d00)",
    "sm_121": r"GB10|DGX SPARK",
    "gfx942": r"MI(300[AX]?|308X?|325X?)",
    "gfx950": r"MI35[05]X?",
}


def architecture_of(card: str) -> str | None:
    """From the model in a name such as "NVIDIA A100-SXM4-80GB". None for a card that is not listed."""
    words = re.sub(r"[\W_]+", " ", card.upper())
    return next((arch for arch, models in _MODELS.items() if re.search(rf"\b({models})\b", words)), None)
