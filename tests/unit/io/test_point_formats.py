"""The rules of Slicer's, elastix's and GIFTI's point formats, beyond their coordinates."""

import json

import nibabel as nib
import numpy as np
import pytest
import surfa
from numpy.testing import assert_allclose
from phantoms import apply_matrix, make_affine, make_grid

import voxwarp
from voxwarp import Affine, InputError
from voxwarp.io.points import read_points

SHIFT = Affine(make_affine(shift=(0, 0, -1)))  # It moves points up by 1 mm.
LANDMARKS = [[1, 2, 3], [30, 0, 0], [0, 40, 0], [0, 0, 50]]


def write_markups(path, points, **markup_fields):
    control_points = [
        {"position": point or [0, 0, 0], "positionStatus": "defined" if point else "missing"} for point in points
    ]
    path.write_text(json.dumps({"markups": [{"type": "Line", "controlPoints": control_points, **markup_fields}]}))
    return path


def write_fiducials(path, points):
    rows = [f"p,{','.join(map(str, point or [0, 0, 0]))},0,0,0,1,1,1,0,a,,,{2 if point else 0},0\n" for point in points]
    path.write_text("# CoordinateSystem = LPS\n" + "".join(rows))
    return path


def transform_markup(path):
    voxwarp.apply(path, SHIFT, output_path := path.with_name("moved.mrk.json"))
    return json.loads(output_path.read_text())["markups"][0]


@pytest.mark.parametrize(("write_points", "suffix"), [(write_markups, ".mrk.json"), (write_fiducials, ".fcsv")])
def test_unset_points_keep_the_pairing(tmp_path, write_points, suffix):
    first, second, third, fourth = LANDMARKS
    fixed = write_points(tmp_path / f"fixed{suffix}", [first, None, third, fourth])
    moving = write_points(tmp_path / f"moving{suffix}", [first, second, None, fourth])
    assert voxwarp.evaluate(landmarks=(fixed, moving))["landmarks"] == [0, None, None, 0]
    voxwarp.apply(fixed, SHIFT, moved := tmp_path / f"moved{suffix}")
    assert voxwarp.evaluate(landmarks=(fixed, moved))["landmarks"] == [1, None, 1, 1]


@pytest.mark.parametrize(("units", "shift"), [(["mm", "UCUM", "millimeter"], 1), ("um", 1000)])
def test_markups_keep_their_units(tmp_path, units, shift):
    markup = transform_markup(write_markups(tmp_path / "a.mrk.json", [[1, 2, 3]], coordinateUnits=units))
    assert_allclose(markup["controlPoints"][0]["position"], [1, 2, 3 + shift])


def test_unknown_markup_unit_is_named(tmp_path):
    with pytest.raises(InputError, match="unknown unit 'px'"):
        read_points(write_markups(tmp_path / "a.mrk.json", [[1, 2, 3]], coordinateUnits="px"))


def test_derived_measurements_lose_their_values(tmp_path):
    measurements = [{"name": "length", "enabled": True, "value": 29.2}, {"name": "grade", "value": 2}]
    markup = transform_markup(write_markups(tmp_path / "a.mrk.json", LANDMARKS[:2], measurements=measurements))
    assert markup["measurements"] == [{"name": "length", "enabled": True}, {"name": "grade", "value": 2}]


def test_elastix_points_without_a_keyword_are_indices(tmp_path):
    (path := tmp_path / "points.txt").write_text("2\n1 2 3\n4 5 6\n")
    grid = make_grid((8, 8, 8), 2, (10, 20, 0))
    assert_allclose(read_points(path, grid=grid).points, apply_matrix(grid.affine, np.array([[1, 2, 3], [4, 5, 6]])))


@pytest.mark.parametrize("stored_geometry", ["matrix", "volume"])
def test_surface_of_an_oblique_volume_is_placed_as_by_surfa(tmp_path, stored_geometry):
    grid = make_grid((90, 100, 80), [1, 1.2, 2], (20, -10, 5), (5, -6, 7))
    geometry = surfa.ImageGeometry(grid.shape, vox2world=np.array(grid.affine))
    to_scanner = geometry.surf2world.matrix
    vertices = nib.gifti.GiftiDataArray(np.array(LANDMARKS, np.float32), "pointset")
    if stored_geometry == "matrix":
        vertices.coordsys = nib.gifti.GiftiCoordSystem(0, 1, to_scanner)
    else:
        for column, vector in zip("XYZC", [*geometry.rotation.T, geometry.center], strict=True):
            vertices.meta.update({f"VolGeom{column}_{row}": str(vector[index]) for index, row in enumerate("RAS")})
    nib.GiftiImage(darrays=[vertices]).to_filename(path := tmp_path / "a.surf.gii")
    voxwarp.apply(path, SHIFT, tmp_path / "b.surf.gii")
    expected = apply_matrix(to_scanner, np.array(LANDMARKS)) + np.array([0, 0, 1])
    assert_allclose(nib.load(tmp_path / "b.surf.gii").darrays[0].data, expected, atol=1e-4)
    assert_allclose(read_points(tmp_path / "b.surf.gii").points, expected, atol=1e-4)
