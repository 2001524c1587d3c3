"""One transform for each volume of a series, anywhere in a chain."""

import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
from fsl.data.image import Image as FslImage
from fsl.transform import flirt
from numpy.testing import assert_allclose
from phantoms import (
    compute_voxel_centres,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
    save_image,
)

import voxwarp
from voxwarp import Affine, Dense, Image, InputError
from voxwarp.io.transforms import itk
from voxwarp.motion.directory import MotionTransforms

SERIES_GRID = make_grid((20, 22, 18), [4, 4, 5], (10, -5, 8))
TARGET_GRID = make_grid((9, 10, 8), 4, (0, 12, 0))
MOTION = [Affine(make_affine((index, -2 * index, 3), (index, 1, -index))) for index in range(3)]
COREGISTRATION = Affine(make_affine((5, 0, -7), (2, -1, 0)))


def make_field(grid, seed):
    points = compute_voxel_centres(grid)
    return Dense.from_displacement(make_smooth_deformation(2, seed)(points) - points, grid)


WARP = make_field(TARGET_GRID, 0)


def make_coordinate_series():
    """Return the series whose volume i holds RAS coordinate i, so that resampling it shows the positions."""
    return nib.Nifti1Image(compute_voxel_centres(SERIES_GRID).astype(np.float32), SERIES_GRID.affine)


def assert_positions(moved, map_points, grid=TARGET_GRID):
    points = compute_voxel_centres(grid)
    expected = np.stack([map_points(points, index)[..., index] for index in range(3)], -1)
    assert_allclose(moved.get_fdata(), expected, atol=0.001)


def write_motion(directory, tool):
    if tool == "voxwarp":
        return MotionTransforms(MOTION, SERIES_GRID, SERIES_GRID)
    if tool != "mcflirt":
        itk.write_affine_list(MOTION, directory / tool)
        return directory / tool
    image = FslImage(make_coordinate_series())
    (directory / "bold.mat").mkdir()
    for index, transform in enumerate(MOTION):
        matrix = flirt.toFlirt(transform.inverse.matrix, image, image, "world", "world")
        np.savetxt(directory / f"bold.mat/MAT_{index:04}", matrix)
    return directory / "bold.mat"


@pytest.mark.parametrize("tool", ["voxwarp", "list.tfm", "list.h5", "list.mat", "mcflirt"])
def test_each_volume_is_resampled_through_its_own_transform(tmp_path, tool):
    moved = voxwarp.apply(make_coordinate_series(), [write_motion(tmp_path, tool), COREGISTRATION, WARP])
    assert_positions(moved, lambda points, index: MOTION[index](COREGISTRATION(WARP(points))))


def test_mcflirt_matrices_precede_a_flirt_matrix(tmp_path):
    voxwarp.convert(COREGISTRATION, tmp_path / "a.fsl", "fsl", source=SERIES_GRID, reference=TARGET_GRID)
    transforms = [write_motion(tmp_path, "mcflirt"), tmp_path / "a.fsl"]
    moved = voxwarp.apply(make_coordinate_series(), transforms, reference=TARGET_GRID)
    assert_positions(moved, lambda points, index: MOTION[index](COREGISTRATION(points)))


def test_series_of_fields_may_lie_between_other_transforms():
    fields = [make_field(SERIES_GRID, seed) for seed in range(3)]
    distortion = make_field(SERIES_GRID, 5)
    transforms = [distortion, MotionTransforms(fields, SERIES_GRID, SERIES_GRID), WARP]
    moved = voxwarp.apply(make_coordinate_series(), transforms)
    assert_positions(moved, lambda points, index: distortion(fields[index](WARP(points))))


def test_list_alone_keeps_the_grid_of_the_series(tmp_path):
    moved = voxwarp.apply(make_coordinate_series(), write_motion(tmp_path, "list.tfm"))
    assert_allclose(moved.affine, SERIES_GRID.affine, atol=1e-4)


def test_inverse_maps_one_image_to_every_volume(tmp_path):
    image = Image(compute_voxel_centres(SERIES_GRID)[..., 0], SERIES_GRID)
    moved = voxwarp.apply(image, write_motion(tmp_path, "list.tfm"), inverse=True, reference=TARGET_GRID)
    expected = [transform.inverse(compute_voxel_centres(TARGET_GRID))[..., 0] for transform in MOTION]
    assert_allclose(moved.get_fdata(), np.stack(expected, -1), atol=0.001)


@pytest.mark.skipif(not shutil.which("antsApplyTransforms"), reason="ANTs is not on PATH")
def test_positions_match_ants(tmp_path):
    series = make_coordinate_series()
    save_image(Image(np.zeros(TARGET_GRID.shape), TARGET_GRID), tmp_path / "target.nii")
    voxwarp.convert(WARP, tmp_path / "warp.nii")
    voxwarp.convert(COREGISTRATION, tmp_path / "coregistration.mat")
    voxwarp.convert(MOTION[2], tmp_path / "motion.mat")
    series.slicer[..., 2].to_filename(tmp_path / "volume.nii")
    command = "antsApplyTransforms -i volume.nii -r target.nii -t warp.nii -t coregistration.mat -t motion.mat -o a.nii"
    subprocess.run(command.split(), cwd=tmp_path, check=True, timeout=60)
    transforms = [write_motion(tmp_path, "list.tfm"), tmp_path / "coregistration.mat", tmp_path / "warp.nii"]
    assert_allclose(voxwarp.apply(series, transforms).dataobj[..., 2], nib.load(tmp_path / "a.nii").dataobj, atol=0.001)


def test_jacobian_has_a_volume_for_each_field(tmp_path):
    points = compute_voxel_centres(TARGET_GRID)
    fields = [Dense.from_displacement(points * scale, TARGET_GRID, Affine(np.eye(4))) for scale in (0, 0.1, -0.2)]
    voxwarp.jacobian(MotionTransforms(fields, TARGET_GRID, TARGET_GRID), tmp_path / "jacobian.nii")
    actual = nib.load(tmp_path / "jacobian.nii").get_fdata()
    assert_allclose(actual, np.broadcast_to([1, 1.331, 0.512], (*TARGET_GRID.shape, 3)), atol=1e-4)


def test_directory_of_a_deformable_correction_is_a_transform(tmp_path, run_cli):
    grid = make_grid((40, 44), 3.5)
    deformations = [make_smooth_deformation(size, flat=True) for size in (0, 1.5, 3)]
    phases = np.stack([make_head_phantom(grid, deformation)[0].data for deformation in deformations], -1)
    nib.Nifti1Image(phases[:, :, None], grid.affine).to_filename(path := tmp_path / "cine.nii")
    voxwarp.correct_motion(path, directory := tmp_path / "motion", reference=0, transform="deformable")
    assert run_cli("apply", path, directory, "--interpolation", "cubic", "-o", tmp_path / "moved.nii")[0] == 0
    moved, corrected = (nib.load(name).get_fdata() for name in (tmp_path / "moved.nii", directory / "corrected.nii.gz"))
    assert_allclose(moved, corrected, atol=0.01)
    assert run_cli("jacobian", directory, "-o", tmp_path / "jacobian.nii")[0] == 0
    spreads = nib.load(tmp_path / "jacobian.nii").get_fdata().std((0, 1, 2))
    assert spreads[0] < spreads[1] < spreads[2]


def test_other_volume_count_is_rejected(tmp_path):
    with pytest.raises(InputError, match="transforms for 3 volumes, but the series has 2"):
        voxwarp.apply(make_coordinate_series().slicer[..., :2], write_motion(tmp_path, "list.tfm"))


def test_missing_mcflirt_matrix_is_rejected(tmp_path):
    (write_motion(tmp_path, "mcflirt") / "MAT_0001").unlink()
    with pytest.raises(InputError, match="lacks the matrix MAT_0001"):
        voxwarp.apply(make_coordinate_series(), tmp_path / "bold.mat")


def test_operations_on_one_transform_reject_a_series(tmp_path):
    path = write_motion(tmp_path, "list.tfm")
    operations = [
        lambda: voxwarp.apply(make_coordinate_series().slicer[..., 0], path),
        lambda: voxwarp.apply_to_points(np.zeros(3), path),
        lambda: voxwarp.convert(path, tmp_path / "a.mat", linear_only=True),
        lambda: voxwarp.evaluate(path, reference=SERIES_GRID),
    ]
    for operation in operations:
        with pytest.raises(InputError, match="one for each volume of a series"):
            operation()
