"""`apply` and `apply_to_points` on arrays, tables of points and surfaces."""

import json

import nibabel as nib
import numpy as np
import pytest
from itk_oracle import SAMPLE_POINTS, read_itk_field, transform_with_itk
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import compute_voxel_centres, make_affine
from scipy import ndimage

import voxwarp
from voxwarp import Affine, Image, load_result

SLICER_MARKUPS = {
    "markups": [
        {"type": "Fiducial", "coordinateSystem": "RAS", "controlPoints": [{"label": "tip", "position": [-1.5, -2, 3]}]}
    ]
}


@pytest.fixture(scope="module")
def moving_points(saved_result):
    """`SAMPLE_POINTS` in the moving space, according to ITK."""
    return transform_with_itk(read_itk_field(saved_result / "warp.nii.gz"), SAMPLE_POINTS)


def transform_ras_point(run_cli, point, result_directory, directory):
    """Return `point` transformed by the command line, and the command's messages."""
    input_path, output_path = directory / "input.csv", directory / "output.csv"
    input_path.write_text(f"x,y,z\n{','.join(map(str, point))}\n")
    messages = run_cli("apply", input_path, result_directory, "-o", output_path, "--coordinates", "RAS")[2]
    return np.loadtxt(output_path, delimiter=",", skiprows=1), messages


def test_fixed_points_map_to_the_moving_space_as_in_itk(saved_result, moving_points):
    assert_allclose(voxwarp.apply_to_points(SAMPLE_POINTS, saved_result, inverse=True), moving_points, atol=1e-3)


def test_moving_points_map_back_to_the_fixed_space(saved_result, moving_points):
    assert_allclose(voxwarp.apply_to_points(moving_points, load_result(saved_result)), SAMPLE_POINTS, atol=0.01)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "x,y,z,t,name\n1.5,2,3,0,=tip\n", "x,y,z,t,name\n11.500000,22.000000,-27.000000,0,'=tip\n"),
        (
            "a.csv",
            "\ufeffMy points\r\n\r\nName;X (mm);Y (mm);Z (mm)\r\ntip;1,5;2;3\r\n",
            "tip;11,500000;22,000000;-27,000000\n",
        ),
        ("a.tsv", "r\ta\ts\n-1.5\t-2\t3\n", "-11.500000\t-22.000000\t-27.000000\n"),
        (
            "a.fcsv",
            '# CoordinateSystem = 0\n1,-1.5,-2,3,0,0,0,1,1,1,0,"a,b",,\n',
            '1,-11.500000,-22.000000,-27.000000,0,0,0,1,1,1,0,"a,b",,\n',
        ),
        ("a.txt", "point\n1\n1.5 2 3\n", "point\n1\n11.500000 22.000000 -27.000000\n"),
        ("a.mrk.json", json.dumps(SLICER_MARKUPS), '"label": "tip"'),
    ],
    ids=["ants_csv", "spreadsheet_csv", "tsv", "slicer_fcsv", "elastix", "slicer_json"],
)
def test_transformed_points_keep_their_file_format(tmp_path, name, text, expected):
    input_path, output_path = tmp_path / name, tmp_path / f"moved_{name}"
    input_path.write_text(text, "utf-8", newline="")
    moved = voxwarp.apply(input_path, Affine(make_affine(shift=(10, 20, 30))), output_path)
    assert_allclose(moved, [[-11.5, -22, -27]])
    assert expected in output_path.read_text()
    assert_allclose(voxwarp.apply(output_path, Affine(np.eye(4))), moved)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n", "header"),
        ("x,y,z\n1,2,\n", "line 2"),
        ("x,y,z\n#N/A,2,3\n1,2,3\n", "line 2"),
        ("x,y,z\n1,5,2,5,3,5\n", "decimal"),
    ],
)
def test_ambiguous_table_is_rejected(run_failing_command, saved_result, tmp_path, text, cause):
    (tmp_path / "input.csv").write_text(text)
    assert cause in run_failing_command("apply", tmp_path / "input.csv", saved_result, "-o", tmp_path / "output.csv")


def test_each_row_of_a_long_table_keeps_its_name(tmp_path):
    indices = range(4500)
    (tmp_path / "input.csv").write_text("name,x,y,z\n" + "".join(f"{index},{index},0,0\n" for index in indices))
    voxwarp.apply(tmp_path / "input.csv", Affine(make_affine(shift=(0, 0, -1))), tmp_path / "output.csv")
    rows = np.loadtxt(tmp_path / "output.csv", delimiter=",", skiprows=1).tolist()
    assert rows == [[index, index, 0, 1] for index in indices]


def test_point_moves_with_the_image_content(run_cli, pair, saved_result, tmp_path):
    point = pair.truth(SAMPLE_POINTS[0])
    grid = load_result(saved_result).moving_grid
    gaussian = Image(np.exp(-np.sum((compute_voxel_centres(grid) - point) ** 2, -1) / 20), grid)
    moved_gaussian = voxwarp.apply(gaussian, saved_result)
    moved_point, messages = transform_ras_point(run_cli, point, saved_result, tmp_path)
    assert_allclose(moved_point, moved_gaussian.grid.to_world(ndimage.center_of_mass(moved_gaussian.data)), atol=0.5)
    assert "outside" not in messages


def test_point_outside_the_field_gets_the_linear_transform_and_is_counted(run_cli, saved_result, tmp_path):
    moved_point, messages = transform_ras_point(run_cli, (900, 0, 0), saved_result, tmp_path)
    assert "1 of them are outside" in messages
    assert_allclose(load_result(saved_result).transform.linear(moved_point), [900, 0, 0], atol=0.01)


def test_surface_keeps_its_faces(saved_result, moving_points, tmp_path):
    arrays = [
        nib.gifti.GiftiDataArray(SAMPLE_POINTS.astype(np.float32), "pointset"),
        nib.gifti.GiftiDataArray(np.array([[0, 1, 2]], np.int32), "triangle"),
    ]
    nib.GiftiImage(darrays=arrays).to_filename(tmp_path / "input.surf.gii")
    voxwarp.apply(tmp_path / "input.surf.gii", saved_result, tmp_path / "output.surf.gii", inverse=True)
    vertices, faces = nib.load(tmp_path / "output.surf.gii").agg_data()
    assert_allclose(vertices, moving_points, atol=1e-3)
    assert_array_equal(faces, [[0, 1, 2]])
