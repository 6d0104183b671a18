"""One stored matrix, as views in the plain layout. Its format follows from its tensors."""

from dataclasses import dataclass, replace

import torch

from briskmoe.checkpoints import int4
from briskmoe.checkpoints.files import Tensors
from briskmoe.checkpoints.layouts import INPUT_SCALES, NOT_OF_THE_WEIGHT, WEIGHT_SUFFIXES, Place, weight_name
from briskmoe.checkpoints.scales import scale_fault
from briskmoe.checkpoints.schemes import Scheme
from briskmoe.checks.arguments import FLOATS, FP8
from briskmoe.checks.sizes import cdiv
from briskmoe.formats.elements import INT4_ZERO, pack_nibbles
from briskmoe.formats.groups import DEFAULT_BLOCK, MX_GROUP, NVFP4_GROUP
from briskmoe.formats.registry import FORMATS

# A scale called "inv" multiplies the codes like any other.
_PARTS = {
    **dict.fromkeys(WEIGHT_SUFFIXES, "codes"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale", "scale_inv", "scales"), "scale"),
    **dict.fromkeys(("weight_zero_point", "qzeros"), "zero_point"),
    **dict.fromkeys(("weight_g_idx", "g_idx"), "column_groups"),
    **dict.fromkeys(("weight_scale_2", "weight_amax"), "global_scale"),
    **dict.fromkeys(("weight_global_scale", "weight_outer_scale_denominator"), "global_divisor"),
    "bias": "bias",
}
QUANTIZER_SUFFIXES = frozenset((*_PARTS, *NOT_OF_THE_WEIGHT)) - {"weight", "bias"}


@dataclass(frozen=True)
class Matrix:
    """[N, K], with the tensors of a `WeightStack` less their first axis."""

    format: str
    codes: torch.Tensor
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    block: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * FORMATS[self.format].values_per_code

    @property
    def group(self) -> int:
        """As a `Scheme` has it."""
        if self.format != "int4_group" or self.scale is None:
            return self.block
        return self.shape[1] // self.scale.shape[1]

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}


def read_matrix(tensors: Tensors, place: Place, scheme: Scheme) -> Matrix:
    weight_name(tensors, place)
    try:
        parts = _read_parts(tensors, place)
        matrix = _interpret(parts, scheme, 1 if place.half is None else 2)
        _check_scales(tensors, place, parts, matrix)
        _check_column_order(parts.get("column_groups"), matrix)
        return matrix if place.half is None else _half_of(matrix, place.half, place.interleaved)
    except _Fault as fault:
        raise ValueError(f"{tensors.source}: {place.module} {fault}") from None


def is_quantized(tensors: Tensors, place: Place) -> bool:
    return tensors[weight_name(tensors, place)].dtype not in FLOATS


class _Fault(Exception):
    """Completes a sentence whose subject is the matrix."""


def _read_parts(tensors: Tensors, place: Place) -> dict[str, torch.Tensor]:
    parts = {}
    for suffix, name in place.tensors.items():
        if suffix in NOT_OF_THE_WEIGHT:
            continue
        if suffix not in _PARTS:
            raise _Fault(f"has a tensor {suffix}, which is not supported; expected {', '.join(_PARTS)}")
        if _PARTS[suffix] in parts and _PARTS[suffix] != "codes":
            raise _Fault(f"has {suffix} and another tensor for the same thing; expected one")
        tensor = tensors[name]
        if tensor.dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
            tensor = tensor.view(torch.uint8)
        if place.index is not None and tensor.numel() > 1:
            if place.flattened and len(tensor) % place.flattened == 0:
                tensor = tensor.unflatten(0, (place.flattened, -1))
            if place.index >= len(tensor):
                raise _Fault(f"has {suffix} for {len(tensor)} experts; expected as many as its weights")
            tensor = tensor[place.index]
        if suffix == "blocks" and tensor.dim() == 3:
            tensor = tensor.flatten(1)
        if tensor.dim() == 4 and tensor.shape[1::2] == (1, 1):  # ModelOpt's block scales
            tensor = tensor[:, 0, :, 0]
        parts[_PARTS[suffix]] = tensor.T if place.transposed and tensor.dim() == 2 else tensor
    return parts


def _interpret(parts: dict[str, torch.Tensor], scheme: Scheme, halves: int) -> Matrix:
    codes, scale = parts["codes"], parts.get("scale")
    if codes.dim() != 2 or not codes.numel():
        raise _Fault(f"has a weight of shape {list(codes.shape)}; expected a matrix")
    if codes.dtype in FLOATS:
        if scale is not None:
            raise _Fault(f"has scales beside {codes.dtype} weights; expected a checkpoint saved compressed")
        matrix = Matrix("unquantized", codes)
    elif scale is None:
        names = "scales" if scheme.packing in int4.TRANSPOSED else "weight_scale or weight_scale_inv"
        raise _Fault(f"has {codes.dtype} weights, but its tensor {names} is missing")
    elif codes.dtype in FP8:
        matrix = _fp8(codes, scale, scheme, halves)
    elif scheme.packing and codes.dtype in int4.code_dtypes(scheme.packing) and scale.dtype in FLOATS:
        matrix = _int4(codes, scale, parts.pop("zero_point", None), scheme)
    elif codes.dtype in (torch.uint8, torch.int8) and scale.dtype == torch.uint8:
        matrix = _grouped(Matrix("mxfp4", codes.view(torch.uint8), scale), MX_GROUP)
    elif codes.dtype == torch.uint8 and scale.dtype == torch.float8_e4m3fn:
        matrix = _grouped(
            Matrix("nvfp4", codes, scale, global_scale=_global_scale(parts, halves)), NVFP4_GROUP
        )
    else:
        raise _Fault(
            f"has {codes.dtype} weights with {scale.dtype} scales; "
            "expected e4m3, FP4, or INT4 that quantization_config declares"
        )
    if "zero_point" in parts and parts["zero_point"].float().any():
        raise _Fault(f"has zero points, which {matrix.format} does not support")
    if matrix.format != "nvfp4" and parts.keys() & {"global_scale", "global_divisor"}:
        raise _Fault(f"has a global scale, which {matrix.format} does not support")
    if "bias" in parts:
        _check_shape("bias", parts["bias"], matrix.shape[0])
    return replace(matrix, bias=parts.get("bias"))


def _fp8(codes: torch.Tensor, scale: torch.Tensor, scheme: Scheme, halves: int) -> Matrix:
    rows, columns = codes.shape
    block = scheme.group if scheme.format == "fp8_block" else 0
    if scale.dtype == torch.uint8 and scale.shape == (rows, columns // MX_GROUP):
        return Matrix("mxfp8", codes, scale)
    if scale.shape in ((rows,), (rows, 1), (1, rows)):
        return Matrix("fp8_channel", codes, scale.reshape(rows, 1))
    if (scale.numel() == 1 and not block) or scale.shape in ((), (halves,)):
        return Matrix("fp8_tensor", codes, scale.flatten())
    block = block or DEFAULT_BLOCK
    _check_shape("scale", scale, cdiv(rows, block), cdiv(columns, block))
    return Matrix("fp8_block", codes, scale, block=block)


def _int4(stored: torch.Tensor, scale: torch.Tensor, zeros: torch.Tensor | None, scheme: Scheme) -> Matrix:
    is_transposed = scheme.packing in int4.TRANSPOSED
    scale = scale.T if is_transposed and scale.dim() == 2 else scale
    if (scheme.packing, stored.dtype) == ("compressed-tensors", torch.int8):
        codes = pack_nibbles(_nibbles("weight", stored))
    else:
        codes = int4.plain_codes(stored, scheme.packing)
    matrix = Matrix(scheme.format, codes, scale)
    rows, columns = matrix.shape
    if scale.dim() != 2 or len(scale) != rows or not scale.shape[1] or columns % scale.shape[1]:
        raise _Fault(f"has a scale of shape {list(scale.shape)}; expected [{rows}, {columns}/group]")
    if scale.shape[1] > 1:
        matrix = replace(matrix, format="int4_group")
    if zeros is None:
        if scheme.zero_points:
            name = "qzeros" if is_transposed else "weight_zero_point"
            raise _Fault(f"is asymmetric, but its tensor {name} is missing")
        return matrix
    zero_point = _zero_points(zeros, scheme.packing, *scale.shape)
    if not scheme.zero_points and (zero_point == INT4_ZERO).all():
        return matrix
    if not scheme.zero_points and is_transposed:  # engines differ on which of the two is right
        raise _Fault(f"has qzeros other than {INT4_ZERO}, though quantization_config says it is symmetric")
    return replace(matrix, format="int4_group", zero_point=zero_point)


def _zero_points(stored: torch.Tensor, packing: str, rows: int, groups: int) -> torch.Tensor:
    if stored.dtype != torch.int32:
        _check_shape("zero point", stored, rows, groups)
        return _nibbles("zero point", stored)
    is_transposed, shape = packing in int4.TRANSPOSED, (groups, cdiv(rows, 8))  # they are packed along N
    _check_shape("zero point", stored, *(shape if is_transposed else reversed(shape)))
    return int4.plain_zero_points(stored if is_transposed else stored.T, packing)[:rows]


def _nibbles(part: str, values: torch.Tensor) -> torch.Tensor:
    if values.dtype != torch.int8 or values.min() < -INT4_ZERO or values.max() >= INT4_ZERO:
        raise _Fault(f"has a {part} that is not INT4; expected int8 values from -8 to 7")
    return (values + INT4_ZERO).view(torch.uint8)


def _check_scales(tensors: Tensors, place: Place, parts: dict[str, torch.Tensor], matrix: Matrix) -> None:
    is_integer = matrix.format.startswith("int")  # AutoRound flips a group's sign to use the code -8
    scale_dtypes = FORMATS[matrix.format].scale_dtypes
    weight_file = tensors.file_of[weight_name(tensors, place)]
    for suffix, name in place.tensors.items():
        part, fault = _PARTS.get(suffix), ""
        if part == "scale":
            fault = scale_fault(parts[part], may_be_e8m0="uint8" in scale_dtypes, may_be_negative=is_integer)
        elif part in ("global_scale", "global_divisor"):
            fault = scale_fault(parts[part])
        elif suffix in INPUT_SCALES and tensors.file_of[name] == weight_file:  # no file is fetched for it
            fault = scale_fault(tensors[name])
        if fault:
            raise _Fault(f"has a {suffix} that {fault}")
    if matrix.global_scale is not None and not matrix.global_scale.isfinite().all():
        raise _Fault("has a global scale that divides by zero")
    whole = matrix.scale if matrix.format == "fp8_tensor" else matrix.global_scale
    if whole is not None and not whole.all():  # right only for a matrix of zeros, such as a pruned expert's
        magnitudes = matrix.codes.view(torch.uint8) & (0x77 if matrix.format == "nvfp4" else 0x7F)
        if magnitudes.any():
            raise _Fault("has a scale of zero for the whole matrix, though its weights are not zero")


def _check_column_order(groups: torch.Tensor | None, matrix: Matrix) -> None:
    """GPTQ lists each column's group, also when the columns are in order."""
    if groups is None:
        return
    columns = matrix.shape[1]
    in_order = torch.arange(columns, device="cpu") // (matrix.group or columns)
    if groups.shape != in_order.shape or not torch.equal(groups.long(), in_order):
        raise _Fault("has a g_idx that is out of order: activation reordering (actorder) is not supported")


def _global_scale(parts: dict[str, torch.Tensor], halves: int) -> torch.Tensor:
    given = {name: parts[name].flatten() for name in ("global_scale", "global_divisor") if name in parts}
    if not given:
        raise _Fault("is NVFP4, but its tensor weight_scale_2 or weight_global_scale is missing")
    for scale in given.values():
        _check_shape("global scale", scale, halves if len(scale) == halves else 1)
    divisor = given["global_divisor"].double() if "global_divisor" in given else 1
    return torch.div(given.get("global_scale", 1), divisor).float()


def _grouped(matrix: Matrix, group: int) -> Matrix:
    _check_shape("scale", matrix.parts["scale"], matrix.shape[0], matrix.shape[1] // group)
    return matrix


def _check_shape(part: str, tensor: torch.Tensor, *expected: int) -> None:
    if tensor.shape != expected:
        raise _Fault(f"has a {part} of shape {list(tensor.shape)}; expected {list(expected)}")


def _half_of(matrix: Matrix, half: int, interleaved: bool) -> Matrix:
    rows = matrix.shape[0]
    if rows % 2:
        raise _Fault(f"has {rows} rows; expected as many gate rows as up rows")
    if matrix.block and (interleaved or rows // 2 % matrix.block):
        raise _Fault(
            f"has FP8 blocks that mix gate and up rows; expected each to start a block of {matrix.block}"
        )

    def pick(tensor: torch.Tensor) -> torch.Tensor:
        if len(tensor) == 1:  # a scale for the whole matrix
            return tensor
        return tensor[half::2] if interleaved else tensor.chunk(2)[half]

    return Matrix(
        matrix.format, block=matrix.block, **{name: pick(part) for name, part in matrix.parts.items()}
    )
