"""The simulator, on kernels in plain Triton: the compiler picks the instructions, torch gives the results."""

import re

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import simulator
from support.layers import seeded
from support.oracles.oracle import E2M1
from support.stand_ins.simulated import ARCH, FP8

only_gfx950 = pytest.mark.skipif(ARCH != "gfx950", reason="an instruction of gfx950")


def build(function, *tensors, **constants):
    signature = dict(zip(function.arg_names, map(mangle_type, tensors))) | dict.fromkeys(
        constants, "constexpr"
    )
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(tensors))}
    source = ASTSource(function, signature, constants, aligned)
    return triton.compile(source, GPUTarget("hip", ARCH, 64), dict(matrix_instr_nonkdim=16))


def run(function, *tensors, uses, **constants):
    compiled = build(function, *tensors, **constants)
    assert re.search(uses, compiled.asm["amdgcn"])
    simulator.execute(compiled, (1,), tensors)


@triton.jit
def tile(base, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PITCH: tl.constexpr):
    return base + tl.arange(0, ROWS)[:, None] * PITCH + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def matmul(a, b, out):
    total = tl.zeros([32, 32], tl.float32)
    for first in range(0, 384, 128):
        left, right = tl.load(tile(a + first, 32, 128, 384)), tl.load(tile(b + first, 32, 128, 384))
        total = tl.dot(left, right.T, total)
    tl.store(tile(out, 32, 32, 32), total * 2)


def matmul_operands(dtype):
    a, b = (torch.randint(-8, 8, (32, 384), **seeded(seed)).to(dtype) for seed in (0, 1))
    return a, b, torch.zeros(32, 32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
def test_matmul(dtype):
    a, b, out = matmul_operands(dtype)
    run(matmul, a, b, out, uses="v_mfma_f32_16x16")
    assert torch.equal(out, 2 * a.float() @ b.float().T)


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr):
    A_ITEMS: tl.constexpr = 128 if A == "e2m1" else 256
    B_ITEMS: tl.constexpr = 128 if B == "e2m1" else 256
    left, right = tl.load(tile(a, 64, A_ITEMS, A_ITEMS)), tl.load(tile(b, 64, B_ITEMS, B_ITEMS))
    left_scales = None if A == "bf16" else tl.load(tile(a_scales, 64, 8, 8))
    total = tl.dot_scaled(left, left_scales, A, right.T, tl.load(tile(b_scales, 64, 8, 8)), B)
    tl.store(tile(out, 64, 64, 64), total)


def scaled_operand(element, seed):
    scales = torch.randint(124, 130, (64, 8), dtype=torch.uint8, **seeded(seed))
    nibbles = torch.randint(16, (64, 256), dtype=torch.uint8, **seeded(seed + 1))
    values = torch.tensor([*E2M1, *(-value for value in E2M1)])[nibbles.long()]
    if element == "bf16":
        return values.bfloat16(), scales, values
    codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4 if element == "e2m1" else values.to(FP8)
    return codes, scales, values * torch.exp2(scales - 127.0).repeat_interleave(32, 1)


@only_gfx950
@pytest.mark.parametrize(
    ("left", "right", "instruction"),
    [
        ("e4m3", "e4m3", "v_mfma_scale"),
        ("e4m3", "e2m1", "v_mfma_scale"),
        ("e2m1", "e2m1", "v_mfma_scale"),
        ("bf16", "e2m1", "v_cvt_scalef32_pk_bf16_fp4"),
        ("bf16", "e4m3", "v_cvt_scalef32_pk_bf16_fp8"),
    ],
)
def test_matmul_with_scales(left, right, instruction):
    (*a, a_values), (*b, b_values), out = (
        scaled_operand(left, 0),
        scaled_operand(right, 2),
        torch.zeros(64, 64),
    )
    run(scaled_matmul, *a, *b, out, A=left, B=right, uses=instruction)
    torch.testing.assert_close(out, a_values @ b_values.T, rtol=1e-6, atol=1e-3)


@triton.jit
def convert(source, out):
    at = tl.arange(0, 2048)
    tl.store(out + at, tl.load(source + at).to(out.dtype.element_ty))


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_fp8_code_is_widened(wide):
    codes, out = torch.arange(2048).to(torch.uint8).view(FP8), torch.zeros(2048, dtype=wide)
    run(convert, codes, out, uses="v_cvt.*_fp8")
    torch.testing.assert_close(out, codes.to(wide), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("narrow", [FP8, torch.bfloat16, torch.float16], ids=str)
def test_floats_round_to_nearest(narrow):
    values = torch.randn(2048, **seeded(0)) * torch.logspace(-4, 1.5, 2048)
    out = torch.zeros(2048).to(narrow)
    run(convert, values, out, uses="v_cvt|v_add3")
    assert torch.equal(out.float(), values.to(narrow).float())


@triton.jit
def across_lanes(values, floats, sums, counts, largest):
    at = tl.arange(0, 512)
    numbers = tl.load(values + at)
    tl.store(sums + at, tl.cumsum(numbers // 7 - numbers % 5, 0))
    tl.atomic_add(counts + (numbers & 15), 1, sem="relaxed")
    rows = tl.load(tile(floats, 8, 256, 256))
    tl.store(largest + tl.arange(0, 8), tl.max(tl.exp2(rows) / tl.sqrt(tl.abs(rows) + 1), 1))


def test_scans_reductions_and_atomics():
    values, floats = torch.randint(1 << 20, (512,), **seeded(0)).int(), torch.randn(8, 256, **seeded(1))
    sums, counts, largest = torch.zeros_like(values), torch.zeros(16).int(), torch.zeros(8)
    run(across_lanes, values, floats, sums, counts, largest, uses="row_shr")
    assert torch.equal(sums, (values // 7 - values % 5).cumsum(0))
    assert torch.equal(counts, (values & 15).bincount())
    torch.testing.assert_close(largest, (floats.exp2() / (floats.abs() + 1).sqrt()).amax(1))


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"s_barrier", "", simulator.Fault, "LDS"),
        (r"vmcnt\(\d+\)", "vmcnt(63)", simulator.Fault, "does not wait for global_load|being loaded"),
        (r"lgkmcnt\(\d+\)(?=\s+v_mfma)", "lgkmcnt(15)", simulator.Fault, "does not wait for ds_read"),
        (r"s_nop \d+", "", simulator.Fault, "too early"),
        (r"(global_store\w+ .*)", r"\1 offset:4000", simulator.Fault, "outside every argument"),
        (r"s_barrier", "s_sleep 1", simulator.Unmodelled, "s_sleep"),
        (r"(v_mfma.*)", r"\1 abid:1", simulator.Unmodelled, "abid"),
    ],
)
def test_a_planted_fault_is_reported(pattern, replacement, error, message):
    tensors = matmul_operands(torch.bfloat16)
    compiled = build(matmul, *tensors)
    assembly, planted = re.subn(pattern, replacement, compiled.asm["amdgcn"])
    assert planted
    with pytest.raises(error, match=message):
        simulator.execute(compiled, (1,), tensors, assembly)
