"""Public types and functions reject invalid arguments with one line, and accept every valid form."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import make_affine, make_grid, make_head_phantom, save_image

import voxwarp
from voxwarp import Affine, Dense, Grid, Image, InputError, Picture

GRID = make_grid((6, 7, 8), [2, -3, 4], (10, 20, 30))
IMAGE = Image(np.random.default_rng(0).random(GRID.shape), GRID)
IDENTITY = Affine(np.eye(4))
DISPLACEMENT = np.broadcast_to([5.0, 0, 0], (*GRID.shape, 3))
SINGULAR = np.diag([1.0, 0, 1, 1])
SLICE, SLICE_LABELS = make_head_phantom(make_grid((40, 46), 3))


def register_slice(**options):
    return voxwarp.register(SLICE, SLICE, **options)


def apply_identity(**options):
    return voxwarp.apply(IMAGE, IDENTITY, **{"reference": GRID} | options)


INVALID_CALLS = {
    "dense_layout": ("from_displacement", lambda: Dense(GRID, DISPLACEMENT, IDENTITY)),
    "dense_linear": ("Dense linear", lambda: Dense(GRID, DISPLACEMENT.T, np.eye(4))),
    "dense_grid": ("Dense grid", lambda: Dense(IMAGE, DISPLACEMENT.T, IDENTITY)),
    "displacement_layout": ("displacement", lambda: Dense.from_displacement(DISPLACEMENT.T, GRID)),
    "displacement_nan": ("not finite", lambda: Dense.from_displacement(DISPLACEMENT * np.nan, GRID)),
    "affine_shape": ("4×4", lambda: Affine(np.eye(3))),
    "affine_transposed": ("transposed", lambda: Affine(make_affine(shift=(1, 2, 3)).T)),
    "affine_text": ("real numbers", lambda: Affine("matrix.txt")),
    "affine_singular": ("singular", lambda: Affine(SINGULAR).inverse),
    "affine_points": ("points", lambda: IDENTITY([1, 2])),
    "on_image": ("Grid", lambda: IDENTITY.on(IMAGE)),
    "ragged_points": ("points", lambda: IDENTITY.on(GRID)([[1, 2, 3], [4]])),
    "grid_axes": ("Grid shape", lambda: Grid((4, 4, 4, 4), np.eye(4))),
    "grid_negative": ("Grid shape", lambda: Grid((4, -4, 4), np.eye(4))),
    "grid_fraction": ("Grid shape", lambda: Grid((4, 4.5, 4), np.eye(4))),
    "grid_affine": ("4×4", lambda: Grid((4, 4, 4), np.eye(3))),
    "grid_voxels": ("voxels", lambda: GRID.to_world([1, 2])),
    "image_grid": ("make_image", lambda: Image(IMAGE.data, np.eye(4))),
    "image_complex": ("real numbers", lambda: Image(IMAGE.data * 1j, GRID)),
    "picture_pixels": ("pixels", lambda: Picture(SLICE.data, SLICE.grid, pixels=np.zeros((3, 3)))),
    "make_image_transposed": ("transposed", lambda: voxwarp.make_image(IMAGE.data, make_affine(shift=(1, 2, 3)).T)),
    "ragged_image": ("regular array", lambda: voxwarp.read_image([[1, 2], [3]])),
    "text_spacing": ("spacing", lambda: voxwarp.read_image(IMAGE.data, spacing="2")),
    "invert_matrix": ("Transform", lambda: voxwarp.invert(np.eye(4))),
    "to_nibabel_affine": ("convert", lambda: voxwarp.to_nibabel(IDENTITY)),
    "to_nibabel_dense": ("convert", lambda: voxwarp.to_nibabel(IDENTITY.on(GRID))),
    "write_array": ("make_image", lambda: voxwarp.write_image(IMAGE.data, "a.nii")),
    "init_singular": ("init", lambda: register_slice(init=Affine(SINGULAR))),
    "init_singular_field": ("init", lambda: register_slice(init=Affine(SINGULAR).on(SLICE.grid))),
    "init_nan": ("init", lambda: register_slice(init=Affine(make_affine(shift=(np.nan, 0, 0))))),
    "init_ragged": ("init", lambda: register_slice(init=[[1, 0], [0]])),
    "model_module": ("to_transform", lambda: register_slice(model=torch.nn.Identity())),
    "one_label_map": ("labels", lambda: register_slice(labels=SLICE_LABELS)),
    "labels_with_none": ("labels", lambda: register_slice(labels=(SLICE_LABELS, None))),
    "text_smoothness": ("smoothness", lambda: register_slice(smoothness="2")),
    "text_flag": ("aligned", lambda: register_slice(aligned="False")),
    "progress": ("progress", lambda: register_slice(progress=True)),
    "apply_reference": ("reference", lambda: apply_identity(reference=Grid((4, 4, 4), SINGULAR))),
    "apply_spacing": ("spacing", lambda: apply_identity(spacing=(1, 2, 3))),
    "apply_coordinates": ("coordinates", lambda: apply_identity(coordinates="voxels")),
    "evaluate_one_map": ("labels", lambda: voxwarp.evaluate(labels=[SLICE_LABELS])),
    "evaluate_nan": ("landmarks", lambda: voxwarp.evaluate(landmarks=([[0, 0, np.nan]], [[0, 0, 0]]))),
    "evaluate_scalars": ("landmarks", lambda: voxwarp.evaluate(landmarks=(1, 2))),
    "evaluate_matrix": ("not a transform", lambda: voxwarp.evaluate(np.eye(4))),
}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_invalid_argument_is_rejected_with_one_line(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected_message, call = INVALID_CALLS[name]
    with pytest.raises(InputError, match=expected_message) as error:
        call()
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
def test_from_displacement_copies_its_array_and_extrapolates_it(to_array):
    displacement = to_array(DISPLACEMENT.astype(np.float32, order="F"))
    transform = Dense.from_displacement(displacement, GRID)
    displacement[...] = 0
    assert_array_equal(transform.displacement, DISPLACEMENT)
    assert_allclose(transform([[0, 0, 0], [500, 0, 0]]), [[5, 0, 0], [505, 0, 0]], atol=1e-4)


def test_numpy_scalars_are_valid_options(tmp_path):
    series = nib.Nifti1Image(np.stack([0 * SLICE.data, SLICE.data], -1)[:, :, None], SLICE.affine)
    voxwarp.register(SLICE, series, volume=np.int64(1), smoothness=np.float32(2), aligned=np.True_).save(tmp_path)
    config = json.loads((tmp_path / "summary.json").read_text())["settings"]
    assert (config["volume"], config["smoothness"], config["aligned"]) == (1, 2, True)


INITIAL_MATRIX = make_affine((0, 0, 20), (30, -10, 0))


@pytest.fixture
def init_command(tmp_path):
    """A `register` command that ends in --init, for two images that differ by `INITIAL_MATRIX`."""
    fixed = save_image(SLICE, tmp_path / "fixed.nii")
    moving = save_image(Image(SLICE.data, SLICE.grid.apply_affine(INITIAL_MATRIX)), tmp_path / "moving.nii")
    return ["register", fixed, moving, "-o", tmp_path / "result", "--aligned", "--init"]


def test_init_rejects_a_bare_matrix_and_suggests_a_prefix(run_failing_command, init_command, tmp_path):
    np.savetxt(path := tmp_path / "m.txt", INITIAL_MATRIX)
    assert f"ras:{path}" in run_failing_command(*init_command, path)


@pytest.mark.parametrize(
    ("prefix", "stored_matrix"),
    [
        ("ras:", INITIAL_MATRIX),
        ("inv:ras:", np.linalg.inv(INITIAL_MATRIX)),
        ("fsl:", np.eye(4)),  # FSL's matrix maps scaled voxel indices, which are equal here.
        ("inv:fsl:", np.eye(4)),
    ],
)
def test_init_accepts_a_matrix_with_a_prefix(run_cli, init_command, tmp_path, prefix, stored_matrix):
    np.savetxt(path := tmp_path / "m.txt", stored_matrix)
    assert run_cli(*init_command, f"{prefix}{path}")[0] == 0
    result = voxwarp.load_result(tmp_path / "result")
    assert_allclose(result.transform.linear.matrix, INITIAL_MATRIX, atol=1e-3)
    assert result.summary["inputs"]["init"] == str(path)
