"""The audit of machine code finds the assembler's two known faults, and passes the same code without them."""

import pytest

from briskmoe.kernels.nvidia.wgmma.audit import faults

PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R88, gdesc[UR4], R24, gsb0"
DESCRIPTOR = "UIADD3.X UR7, UR4, 0x40000040, URZ, UP0, !UPT"


def faults_of(*instructions):
    lines = [f"/*{16 * index:04x}*/   {text} ;" for index, text in enumerate([*instructions, "EXIT"])]
    return faults("\n".join(lines))


def test_a_descriptor_that_a_branch_can_skip():
    assert faults_of(DESCRIPTOR, "@P1 BRA 0x30", "NOP", PRODUCT) == []
    (fault,) = faults_of("NOP", "@P1 BRA 0x30", DESCRIPTOR, PRODUCT)
    assert "0x30 has a descriptor" in fault


def test_an_instruction_without_operands_hides_no_other():
    listing = f"/*0000*/ {DESCRIPTOR} ;\n/*0010*/ ERRBAR;\n/*0020*/ UMOV UR7, URZ ;\n/*0030*/ {PRODUCT} ;"
    assert faults(listing + "\n/*0040*/ EXIT ;")


def test_a_descriptor_is_followed_through_copies_and_lost_when_overwritten():
    assert faults_of("UMOV UR11, 0x40000040", "UIADD3.64 UR6, UR10, 0x2, URZ", PRODUCT) == []
    assert faults_of(DESCRIPTOR, "UMOV UR7, URZ", PRODUCT)


@pytest.mark.parametrize("write", ["LDS.128 R88, [R2]", "LOP3.LUT P0, R91, R0, 0x3, RZ", "CS2R R30, SRZ"])
def test_a_register_of_a_running_product(write):
    later = "HGMMA.64x16x16.F32.BF16 R32, R92, gdesc[UR4], R32, gsb0"
    assert faults_of(DESCRIPTOR, PRODUCT, later, "WARPGROUP.DEPBAR.LE gsb0, 0x1", write) == []
    (fault,) = faults_of(DESCRIPTOR, later, PRODUCT, "WARPGROUP.DEPBAR.LE gsb0, 0x1", write)
    assert "0x40 overwrites" in fault
