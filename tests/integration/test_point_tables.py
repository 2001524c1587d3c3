"""Tables of points: every row and column is used, kept or rejected."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_allclose
from phantoms import make_affine

import voxwarp
from voxwarp import Affine, InputError, InputWarning

TRANSLATION = Affine(make_affine(shift=(10, 20, 30)))  # In LPS, points move by (10, 20, -30).


def transform_table(directory, text, transform=TRANSLATION, name="points.csv"):
    """Return the rows that `apply` writes for a table."""
    (directory / name).write_text(text)
    voxwarp.apply(directory / name, transform, directory / f"moved_{name}")
    with (directory / f"moved_{name}").open(newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["#2", "# 2", "#tip", "# tip", "#"])
def test_point_name_may_start_with_a_hash(tmp_path, name):
    rows = transform_table(tmp_path, f"name,x,y,z\nfirst,0,0,0\n{name},1,2,3\n")
    assert rows[2] == [name, "11.000000", "22.000000", "-27.000000"]


def test_slicer_point_name_may_start_with_a_hash(tmp_path):
    rows = transform_table(tmp_path, "# CoordinateSystem = LPS\n#2,1,2,3\nb,0,0,0\n", name="points.fcsv")
    assert rows[1] == ["#2", "11.000000", "22.000000", "-27.000000"]


def test_comments_stay_on_their_lines(tmp_path):
    rows = transform_table(tmp_path, "name,x,y,z\n#left\na,0,0,0\n# right, checked\n# empty,,,\nb,0,0,0\n")
    assert [row[0] for row in rows] == ["name", "#left", "a", "# right", "# empty", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "name,x,y,z\na,1,2,3\n#2,,,\n",
        "x,y,z\n1,2,3\n#4,5,6\n",
        "name,x,y,z\na,1,2,3\nTotal,1,2,3\n",
        "x,y,z,name\n1,2,3,a\n1,2,3,Grand total:\n",
        "name,x,y,z\na,1,2,3\nSUBTOTAL,1,2,3\nb,4,5,6\n",
    ],
)
def test_row_that_may_not_be_a_point_is_rejected_with_its_line(tmp_path, text):
    with pytest.raises(InputError, match="line 3"):
        transform_table(tmp_path, text)


@pytest.mark.parametrize("last_row", ["Gesamt,4.5,6,8", ",4.5,6,8", "Average,2.25,3,4"])
def test_summary_row_is_recognised_by_its_values(tmp_path, last_row):
    with pytest.raises(InputError, match="line 4: seems to be a total"):
        transform_table(tmp_path, f"name,x,y,z\na,1.5,2,3\nb,3,4,5\n{last_row}\n")


def test_points_that_only_resemble_a_total_are_kept(tmp_path):
    text = "name,x,y,z,quality\ntotal hip,1,0,0,good\nb,0,1,0,good\nc,0,0,1,good\nd,1,1,1,average\n"
    assert len(transform_table(tmp_path, text)) == 5


HEADERS_WITHOUT_Z = ["x,y,z (slice)", "x,y,Z [cm]", "x,y,pos z", "x,y,slice", "x,y,depth"]
ROTATION_3D = Affine(make_affine((10, 20, 0)))


@pytest.mark.parametrize("header", HEADERS_WITHOUT_Z)
def test_apply_rejects_points_without_z_for_a_3d_transform(tmp_path, header):
    with pytest.raises(InputError, match=r"\bz\b"):
        transform_table(tmp_path, f"{header}\n1,2,3\n", ROTATION_3D)


@pytest.mark.parametrize("header", HEADERS_WITHOUT_Z)
def test_evaluate_rejects_landmarks_without_z_for_a_3d_transform(tmp_path, header):
    (path := tmp_path / "points.csv").write_text(f"{header}\n1,2,3\n")
    with pytest.raises(InputError, match=r"\bz\b"):
        voxwarp.evaluate(ROTATION_3D, landmarks=[path, path])


def test_separator_and_decimal_comma_are_kept(tmp_path):
    transform_table(tmp_path, "x;y;z\n1,5;2;3\n")
    assert (tmp_path / "moved_points.csv").read_text() == "x;y;z\n11,500000;22,000000;-27,000000\n"


def test_2d_transform_accepts_points_without_z(tmp_path):
    rows = transform_table(tmp_path, "x,y,size\n1,2,3\n", Affine(make_affine((0, 0, 90))))
    assert_allclose(np.array(rows[1], float), [2, -1, 3])


def test_second_set_of_coordinate_columns_gives_a_warning(tmp_path):
    with pytest.warns(InputWarning, match="x, y are left unchanged"):
        transform_table(tmp_path, "x,y,z,r,a,s\n1,2,3,-1,-2,3\n")


PLAIN_NAMES = ["-left", "+right", "@home", "-", "--", "-left-upper 2", "-5", "-5 mm", "-1,5", "+1e-3", "-scan.nii.gz"]
FORMULAS = ["=1+1", " =A1", "=tip", "-2+3", "-2-3", "+A1", "-SUM(A1)", "@SUM(A1)", "-x|y!A0", "\t=1", "+a&b", "-A1:B2"]


def test_only_formulas_are_escaped(tmp_path):
    names = PLAIN_NAMES + FORMULAS
    rows = transform_table(tmp_path, "name,x,y,z\n" + "".join(f'"{name}",0,0,0\n' for name in names))
    assert [row[0] for row in rows[1:]] == PLAIN_NAMES + [f"'{formula}" for formula in FORMULAS]
