import pytest
import torch

import briskmoe
from briskmoe import LinearWeight
from support.layers import in_fp8, random_activations, random_stack, seeded
from support.oracles import oracle
from support.public import assert_same_bits

STORAGES = ["fp8_channel", "fp8_channel_fnuz", "fp8_block", "fp8_block32_e8m0"]
ROWS, COLUMNS = 160, 288


def make(storage, device="cpu"):
    stack, bias = random_stack(storage, 1, ROWS, COLUMNS), torch.randn(1, ROWS, **seeded(3))
    options = dict(block_size=stack.block or None, bias=bias[0], device=device)
    return (
        LinearWeight.from_quantized(stack.codes[0], stack.scale[0], stack.format.name, **options),
        stack,
        bias,
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_product_and_values(storage):
    weight, stack, bias = make(storage)
    x = random_activations(6, COLUMNS)
    oracle.assert_rows_match(briskmoe.linear(x, weight), oracle.dense(stack, bias, x))
    assert torch.equal(weight.dequantize(), oracle.matrix(stack, 0).float())


@pytest.mark.parametrize("storage", ["fp8_channel", "fp8_block"])
def test_product_in_the_kernels(storage, kernel_device):
    weight, stack, bias = make(storage, kernel_device)
    x = random_activations(6, COLUMNS)
    out = briskmoe.linear(x.view(2, 3, -1).to(kernel_device), weight, precision="a16")
    oracle.assert_rows_match(out.flatten(0, 1).cpu(), oracle.dense(stack, bias, x))
    assert briskmoe.explain(weight, 6, precision="a16").precisions == ("a16",)


def test_the_grouped_path_rounds_activations():
    weight, stack, bias = make("fp8_channel")
    x = 8 * random_activations(6, COLUMNS)  # well above the bias
    expected = oracle.dense(stack, bias, x, rounding=oracle.Rounding("a8"))
    assert oracle.is_told_apart(oracle.dense(stack, bias, x), expected)
    oracle.assert_rows_match(briskmoe.linear(x, weight, path="grouped"), expected)


@pytest.mark.parametrize("groups", [1, 9])
def test_fp8_input_with_leading_axes(groups):
    weight, stack, bias = make("fp8_block")
    x, scale = in_fp8(random_activations(6, COLUMNS), (6, groups))
    out = briskmoe.linear(x.view(2, 3, -1), weight, x_scale=scale.view(2, 3, -1))
    oracle.assert_rows_match(out.flatten(0, 1), oracle.dense(stack, bias, x, scale))


@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 0)])
def test_leading_axes_and_a_strided_output(leading):
    weight, _, _ = make("fp8_channel")
    x = torch.randn(*leading, COLUMNS, **seeded(0))
    out = torch.empty(*leading, 2 * ROWS)[..., ::2]
    assert briskmoe.linear(x, weight, out=out) is out
    assert torch.equal(out, briskmoe.linear(x.reshape(-1, COLUMNS), weight).view(*leading, ROWS))


@pytest.mark.parametrize("format", ["fp8_channel", "fp8_block"])
def test_from_float_and_its_state(format):
    matrix, bias = torch.randn(ROWS, COLUMNS, **seeded(0)), torch.randn(ROWS, **seeded(1))
    weight = LinearWeight.from_float(matrix, format, bias=bias)
    x = torch.randn(32, COLUMNS, **seeded(2))
    out = briskmoe.linear(x, weight)
    assert oracle.relative_error(out, x @ matrix.T + bias) < 0.03
    assert_same_bits(
        briskmoe.linear(x, LinearWeight.from_quantized(**weight.state_dict(), format=format)), out
    )
    other = LinearWeight.from_float(-matrix, format, bias=-bias)
    other.load_state_dict(weight.state_dict())
    assert_same_bits(briskmoe.linear(x, other), out)
