"""Shapes from presets and shape lists."""

import pytest

from briskmoe.activation import Activation
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.specs import BUCKETS
from briskmoe.tools.tuning.presets import PRESETS
from briskmoe.tools.tuning.shape_list import read_shape_list

AITER = (
    "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1\n"
    "56,512,256,8,2,ActivationType.Gelu,torch.float16,torch.float8_e4m3fnuz,torch.float8_e4m3fnuz,"
    "QuantType.per_Token,0,1\n"
)


def listed(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    return read_shape_list(tmp_path / "shapes.csv")


def test_a_list_without_tokens_asks_for_every_bucket(tmp_path):
    shapes = listed(tmp_path, "Format;Hidden;Intermediate;Experts;Top-K\nMXFP4;6144;512;257;9\n")
    assert shapes.buckets == {PRESETS["glm5-mxfp4"][0]: set(BUCKETS)}


def test_remarks_are_no_shapes_but_a_spreadsheets_error_is_a_bad_cell(tmp_path):
    path = tmp_path / "dense.csv"
    path.write_text("```csv\ngfx,M,N,K\n# a comment\ngfx950,1,256,128\nTotal,1,512,256\n```\n")
    assert [shape.intermediate for shape in read_shape_list(path).buckets] == [256]
    path.write_text("M,N,K\n1,256,128\n#DIV/0!,256,128\n")
    with pytest.raises(ValueError, match=r"line 3, column 1 \(M\)"):
        read_shape_list(path)


def test_aiters_cells_keep_their_meaning(tmp_path):
    details = {"activation": Activation("gelu"), "weight_on_input": True, "dtype": "float16"}
    assert listed(tmp_path, AITER).buckets == {
        Shape("fp8_channel", 512, 256, 8, 2, gated=False, **details): {64}
    }
    assert listed(tmp_path, "M,N,K\n3,384,256\n").buckets == {Shape("fp8_block", 256, 384, kind=DENSE): {4}}


def test_a_bad_cell_is_blamed_under_aiters_name_for_it(tmp_path):
    with pytest.raises(ValueError, match=r"shapes\.csv, line 2, column 4 \(expert\)"):
        listed(tmp_path, AITER.replace(",8,", ",eight,"))


@pytest.mark.parametrize(
    ("old", "new", "where"),
    [
        ("56,", "0,", "column 1 (token)"),
        ("512,", "1000000000,", "column 2 (model_dim)"),
        (",2,", ",99,", "column 5 (topk)"),
        ("Gelu", "Tanh", "column 6 (act_type)"),
        ("torch.float16", "torch.float32", "column 7 (dtype)"),
        ("float8_e4m3fnuz", "float6_e2m3fn", "column 8 (q_dtype_a)"),
        ("per_Token", "per_256x128", "column 10 (q_type)"),
    ],
)
def test_a_row_that_cannot_be_served_costs_only_itself(old, new, where, tmp_path):
    shapes = listed(tmp_path, AITER + AITER.splitlines()[1].replace(old, new, 1))
    (unserved,) = shapes.unserved
    assert f"shapes.csv, line 3, {where}" in unserved
    assert shapes.buckets == listed(tmp_path, AITER).buckets


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("a8w8_blockscale_untuned_fmoe_ds_v3", "dsv3-fp8block"),
        ("a8w8_bpreshuffle_tuned_gemm_glm5.2", "glm5-dense"),
        ("a8w8_bpreshuffle_untuned_gemm_glm5.2", "glm5-dense"),
        ("glm5_mxfp8_tuned_fmoe", "glm5-mxfp8"),
        ("glm5_mxfp8_untuned_fmoe", "glm5-mxfp8-i256"),
        ("glm5_ptpc_untuned_fmoe", "glm5-fp8-i256"),
        ("gptoss_fp8fp4_tuned_fmoe", "gptoss-mxfp4"),
        ("kimik2_i4_untuned_fmoe", "kimi-int4"),
    ],
)
def test_aiters_files_list_the_presets_shapes(name, preset, test_data):
    shapes = read_shape_list(test_data / "aiter-tables" / f"{name}.csv")
    assert not shapes.unserved
    assert {shape.key for shape in shapes.buckets} & {shape.key for shape in PRESETS[preset]}


def test_a_row_without_a_format_is_named_and_the_rest_are_kept(test_data):
    shapes = read_shape_list(test_data / "aiter-tables" / "untuned_fmoe.csv")
    (unserved,) = shapes.unserved
    assert "line 4" in unserved and "torch.int8" in unserved
    assert len(shapes.buckets) == 6


@pytest.mark.parametrize(("cells", "column"), [("56,512,256,8,-1", "topk"), ("-1,512,256,8,2", "token")])
def test_a_row_for_any_size_is_named_and_skipped(tmp_path, cells, column):
    shapes = listed(tmp_path, AITER + AITER.splitlines()[1].replace("56,512,256,8,2", cells))
    assert shapes.buckets == listed(tmp_path, AITER).buckets
    (line,) = shapes.unserved
    assert "line 3" in line and f"({column}): got '-1'" in line
