"""One stored matrix, as views in the plain layout. Its format follows from its tensors."""

from dataclasses import dataclass, replace

import torch

from briskmoe.checkpoints import integers
from briskmoe.checkpoints.files import Tensors
from briskmoe.checkpoints.integers import MatrixFault
from briskmoe.checkpoints.layouts import INPUT_SCALES, NOT_OF_THE_WEIGHT, WEIGHT_SUFFIXES, Place, weight_name
from briskmoe.checkpoints.scales import scale_fault
from briskmoe.checkpoints.schemes import Scheme
from briskmoe.checks.arguments import FLOATS, FP8
from briskmoe.checks.sizes import cdiv, round_up
from briskmoe.formats.groups import DEFAULT_BLOCK, MX_GROUP, NVFP4_GROUP
from briskmoe.formats.registry import FORMATS

# A scale called "inv" multiplies the codes like any other.
_PARTS = {
    **dict.fromkeys(WEIGHT_SUFFIXES, "codes"),
    **dict.fromkeys(
        ("weight_scale", "weight_scale_inv", "scale", "scale_inv", "scales", "qscale_weight"), "scale"
    ),
    **dict.fromkeys(("weight_zero_point", "weight_zero_point_2", "qzeros"), "zero_point"),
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
    group: int = 0  # of integers: the columns to a scale. The last group may be short

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * FORMATS[self.format].values_per_code

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def unpadded(self, columns: int) -> "Matrix":
        """AutoRound fills a short last group. Any other difference from `columns` stays."""
        if not self.group or self.shape[1] != round_up(columns, self.group):
            return self
        codes = self.codes[:, : columns // FORMATS[self.format].values_per_code]
        return replace(self, codes=codes, group=min(self.group, columns))

    def with_parts(self, parts: dict[str, torch.Tensor]) -> "Matrix":
        return replace(self, **parts)  # type: ignore[arg-type]


def read_matrix(tensors: Tensors, place: Place, scheme: Scheme) -> Matrix:
    weight_name(tensors, place)
    try:
        parts = _read_parts(tensors, place)
        matrix = _interpret(parts, scheme, 1 if place.half is None else 2)
        _check_scales(tensors, place, parts, matrix)
        _check_column_order(parts.get("column_groups"), matrix)
        return matrix if place.half is None else _half_of(matrix, place.half, place.interleaved)
    except MatrixFault as fault:
        raise ValueError(f"{tensors.source}: {place.module} {fault}") from None


def is_quantized(tensors: Tensors, place: Place) -> bool:
    return tensors[weight_name(tensors, place)].dtype not in FLOATS


def _read_parts(tensors: Tensors, place: Place) -> dict[str, torch.Tensor]:
    parts = {}
    for suffix, name in place.tensors.items():
        if suffix in NOT_OF_THE_WEIGHT:
            continue
        if suffix not in _PARTS:
            raise MatrixFault(f"has a tensor {suffix}, which is not supported; expected {', '.join(_PARTS)}")
        if _PARTS[suffix] in parts and _PARTS[suffix] != "codes":
            raise MatrixFault(f"has {suffix} and another tensor for the same thing; expected one")
        tensor = tensors[name]
        if tensor.dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
            tensor = tensor.view(torch.uint8)
        if place.index is not None and tensor.numel() > 1:
            if place.flattened and len(tensor) % place.flattened == 0:
                tensor = tensor.unflatten(0, (place.flattened, -1))
            if place.index >= len(tensor):
                raise MatrixFault(f"has {suffix} for {len(tensor)} experts; expected as many as its weights")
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
        raise MatrixFault(f"has a weight of shape {list(codes.shape)}; expected a matrix")
    if codes.dtype == torch.int8 and scheme == Scheme() and scale is not None and scale.numel() == len(codes):
        scheme = Scheme(
            "int8_channel", packing=integers.PLAIN
        )  # as SGLang's w8a8_int8, which needs no config
    if codes.dtype in FLOATS:
        if scale is not None:
            raise MatrixFault(
                f"has scales beside {codes.dtype} weights; expected a checkpoint saved compressed"
            )
        matrix = Matrix("unquantized", codes)
    elif scale is None:
        names = (
            "scales"
            if scheme.packing and scheme.packing.subtracts_from
            else "weight_scale or weight_scale_inv"
        )
        raise MatrixFault(f"has {codes.dtype} weights, but its tensor {names} is missing")
    elif codes.dtype in FP8:
        matrix = _fp8(codes, 1 / scale.float() if scheme.scale_divides else scale, scheme, halves)
    elif scheme.packing and codes.dtype in scheme.packing.dtypes and scale.dtype in FLOATS:
        matrix = _integers(parts, scheme, scheme.packing, halves)
    elif codes.dtype in (torch.uint8, torch.int8) and scale.dtype == torch.uint8:
        matrix = _grouped(Matrix("mxfp4", codes.view(torch.uint8), scale), MX_GROUP)
    elif codes.dtype == torch.uint8 and scale.dtype == torch.float8_e4m3fn:
        matrix = _grouped(
            Matrix("nvfp4", codes, scale, global_scale=_global_scale(parts, halves)), NVFP4_GROUP
        )
    else:
        raise MatrixFault(
            f"has {codes.dtype} weights with {scale.dtype} scales; "
            "expected e4m3, FP4, or integers that quantization_config declares"
        )
    if "zero_point" in parts and parts["zero_point"].float().any():
        raise MatrixFault(f"has zero points, which {matrix.format} does not support")
    if matrix.format != "nvfp4" and parts.keys() & {"global_scale", "global_divisor"}:
        raise MatrixFault(f"has a global scale, which {matrix.format} does not support")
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


def _integers(
    parts: dict[str, torch.Tensor], scheme: Scheme, packing: integers.Packing, halves: int
) -> Matrix:
    bits = FORMATS[scheme.format].bits
    matrix = Matrix(scheme.format, integers.plain_codes(parts["codes"], bits, packing))
    rows, columns = matrix.shape
    group = min(scheme.group or columns, columns)

    def for_each_group(part: str, stored: torch.Tensor, group_rows: int = scheme.group_rows) -> torch.Tensor:
        """[N, groups], also from one value for each matrix or block."""
        if not group_rows:
            stored = stored.flatten().expand(halves) if stored.numel() == 1 else stored.flatten()
            group_rows = cdiv(rows, halves)
        shape = cdiv(rows, group_rows), cdiv(columns, group)
        if shape[1] == 1 and stored.shape in (shape[:1], shape[::-1]):
            stored = stored.reshape(shape)
        _check_shape(f"{part}, for groups of {group},", stored, *shape)
        return stored if group_rows == 1 else stored.repeat_interleave(group_rows, 0)[:rows]

    def upright(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.T if packing.transposed and tensor.dim() == 2 else tensor

    if scheme.format == "int4_channel" and "global_scale" in parts:  # Quark's INT4 after FP8
        by_row = for_each_group("weight_scale_2", parts.pop("global_scale"))
        if fault := scale_fault(by_row):
            raise MatrixFault(f"has a weight_scale_2 that {fault}")
        parts["scale"] = for_each_group("scale", parts["scale"], 0).float() * by_row.float()
    scale = for_each_group("scale", upright(parts["scale"]))
    matrix = replace(matrix, scale=scale, group=group if scheme.format.endswith("group") else 0)
    if (zeros := parts.pop("zero_point", None)) is None:
        if scheme.zero_points:
            raise MatrixFault("is asymmetric, but its tensor qzeros or weight_zero_point is missing")
        return matrix
    zero_point = for_each_group("zero point", integers.zero_points(upright(zeros), bits, packing))
    middle = 1 << bits - 1
    if not scheme.zero_points and (zero_point == middle).all():
        return matrix
    if not scheme.zero_points and packing.transposed:  # engines differ on which of the two is right
        raise MatrixFault(f"has qzeros other than {middle}, though quantization_config says it is symmetric")
    zero_point = zero_point if bits == 4 else (zero_point ^ middle).view(torch.int8)
    return replace(matrix, format=f"int{bits}_group", zero_point=zero_point, group=group)


def _check_scales(tensors: Tensors, place: Place, parts: dict[str, torch.Tensor], matrix: Matrix) -> None:
    is_integer = matrix.format.startswith("int")  # AutoRound flips a group's sign to use the code -8
    scale_dtypes = FORMATS[matrix.format].scale_dtypes
    weight_file = tensors.file_of[weight_name(tensors, place)]
    for suffix, name in place.tensors.items():
        part, fault = _PARTS.get(suffix), ""
        if part == "scale":
            fault = scale_fault(parts[part], may_be_e8m0="uint8" in scale_dtypes, may_be_negative=is_integer)
        elif part in ("global_scale", "global_divisor") and part in parts:
            fault = scale_fault(parts[part])
        elif suffix in INPUT_SCALES and tensors.file_of[name] == weight_file:  # no file is fetched for it
            fault = scale_fault(tensors[name])
        if fault:
            raise MatrixFault(f"has a {suffix} that {fault}")
    if matrix.global_scale is not None and not matrix.global_scale.isfinite().all():
        raise MatrixFault("has a global scale that divides by zero")
    whole = matrix.scale if matrix.format == "fp8_tensor" else matrix.global_scale
    if whole is not None and not whole.all():  # right only for a matrix of zeros, such as a pruned expert's
        magnitudes = matrix.codes.view(torch.uint8) & (0x77 if matrix.format == "nvfp4" else 0x7F)
        if magnitudes.any():
            raise MatrixFault("has a scale of zero for the whole matrix, though its weights are not zero")


def _check_column_order(groups: torch.Tensor | None, matrix: Matrix) -> None:
    """GPTQ lists each column's group, also when the columns are in order."""
    if groups is None:
        return
    columns = matrix.shape[1]
    in_order = torch.arange(columns, device="cpu") // (matrix.group or columns)
    if groups.shape != in_order.shape or not torch.equal(groups.long(), in_order):
        raise MatrixFault(
            "has a g_idx that is out of order: activation reordering (actorder) is not supported"
        )


def _global_scale(parts: dict[str, torch.Tensor], halves: int) -> torch.Tensor:
    given = {name: parts[name].flatten() for name in ("global_scale", "global_divisor") if name in parts}
    if not given:
        raise MatrixFault("is NVFP4, but its tensor weight_scale_2 or weight_global_scale is missing")
    for scale in given.values():
        _check_shape("global scale", scale, halves if len(scale) == halves else 1)
    divisor = given["global_divisor"].double() if "global_divisor" in given else 1
    return torch.div(given.get("global_scale", 1), divisor).float()


def _grouped(matrix: Matrix, group: int) -> Matrix:
    _check_shape("scale", matrix.parts["scale"], matrix.shape[0], matrix.shape[1] // group)
    return matrix


def _check_shape(part: str, tensor: torch.Tensor, *expected: int) -> None:
    if tensor.shape != expected:
        raise MatrixFault(f"has a {part} of shape {list(tensor.shape)}; expected {list(expected)}")


def _half_of(matrix: Matrix, half: int, interleaved: bool) -> Matrix:
    rows = matrix.shape[0]
    if rows % 2:
        raise MatrixFault(f"has {rows} rows; expected as many gate rows as up rows")
    if matrix.block and (interleaved or rows // 2 % matrix.block):
        raise MatrixFault(
            f"has FP8 blocks that mix gate and up rows; expected each to start a block of {matrix.block}"
        )

    def pick(tensor: torch.Tensor) -> torch.Tensor:
        if len(tensor) == 1:  # a scale for the whole matrix
            return tensor
        return tensor[half::2] if interleaved else tensor.chunk(2)[half]

    return matrix.with_parts({name: pick(part) for name, part in matrix.parts.items()})
