"""Each command, on grids of any size from one slice up, any spacing and obliquity, and any data type."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from phantoms import LPS, compute_voxel_centres, make_grid, make_head_phantom, make_smooth_deformation, save_image

from voxwarp import Image, load_result, load_study, read_image

DTYPES = ["u1", "i2", "u2", "i4", "f4", "f8"]
seeds, unit_axes = st.integers(0, 10**6), st.sampled_from([None, None, 0, 1, 2])


def limit_examples(count):
    return settings(max_examples=count, suppress_health_check=[HealthCheck.function_scoped_fixture])


def write_phantoms(directory, seed, unit_axis, count, sizes):
    """Write `count` phantoms on random grids, and return the image and the label paths. Slices share a plane."""
    rng = np.random.default_rng(seed)
    plane_rotation = rng.normal(0, 25, 3)
    for kind in ("images", "labels"):
        (directory / kind).mkdir()
    for index in range(count):
        shape = rng.choice(sizes, 3)
        spacing = rng.uniform(115, 140, 3) / shape * rng.choice([-1, 1], 3)
        if unit_axis is not None:
            shape[unit_axis], spacing[unit_axis] = 1, rng.uniform(0.5, 8)
        grid = make_grid(tuple(shape), spacing, rng.normal(0, 25, 3) if unit_axis is None else plane_rotation)
        image, labels = make_head_phantom(grid, make_smooth_deformation(1.5, index))
        save_image(Image(image.data * 150, grid), directory / f"images/{index}.nii.gz", rng.choice(DTYPES))
        save_image(labels, directory / f"labels/{index}.nii", rng.choice(DTYPES))
    return sorted(directory.glob("images/*")), sorted(directory.glob("labels/*"))


@pytest.mark.slow
@limit_examples(20)
@given(seed=seeds, unit_axis=unit_axes)
def test_pair_commands_agree_on_any_grid(run_cli, seed, unit_axis):
    with TemporaryDirectory() as name:
        directory = Path(name)
        images, labels = write_phantoms(directory, seed, unit_axis, 2, [4, 7, 16, 17, 33])
        result = directory / "result"
        file = directory / "out.nii"

        def run_and_read_output(*arguments):
            assert run_cli(*arguments, "-o", file, "--overwrite")[0] == 0
            return read_image(file)

        assert run_cli("register", *images, "-o", result, "--labels", *labels, "--aligned")[0] in (0, 3)
        loaded = load_result(result)
        assert_allclose(
            run_and_read_output("apply", images[1], result, "--interpolation", "linear").data, loaded.moved.data, 1e-4
        )
        propagated = run_and_read_output("apply", labels[0], result, "--inverse", "--interpolation", "label")
        assert propagated.grid.matches(loaded.moving_grid)
        assert set(np.unique(propagated.data)) <= {0, *np.unique(read_image(labels[0]).data)}
        assert (run_and_read_output("jacobian", result).data > 0).all()
        assert run_cli("evaluate", result, "--labels", *labels, "--force", "-o", directory / "scores.json")[0] == 0
        scores = json.loads((directory / "scores.json").read_text())
        assert scores["dice"] == pytest.approx(loaded.summary["dice"]["after"])
        assert run_cli("convert", result, "-o", file, "--overwrite")[0] == 0
        field = sitk.ReadImage(file, sitk.sitkVectorFloat64)
        if field.GetDimension() == field.GetNumberOfComponentsPerPixel() == 3:
            itk_transform = sitk.DisplacementFieldTransform(field)
            for point in compute_voxel_centres(loaded.fixed_grid).reshape(-1, 3)[::97]:
                assert_allclose(LPS * itk_transform.TransformPoint(LPS * point), loaded.transform(point), atol=0.01)


@pytest.mark.slow
@limit_examples(4)
@given(seed=seeds, unit_axis=unit_axes)
def test_study_and_training_commands_run_on_any_grid(run_cli, scheduler, seed, unit_axis):
    with TemporaryDirectory() as name:
        directory = Path(name)
        images, labels = write_phantoms(directory, seed, unit_axis, 3, [19, 26, 37])
        first = read_image(images[0])
        model = directory / "model.safetensors"
        for command, arguments in {"batch": [images[0], *images[1:]], "template": [*images, "--rounds", 1]}.items():
            assert run_cli(command, *arguments, "-o", directory / command, "--scheduler", scheduler)[0] in (0, 3)
            assert all(row.output for row in load_study(directory / command).rows)
        assert run_cli("segment", images[0], "--atlases", directory, "-o", directory / "fused.nii")[0] == 0
        assert np.mean(read_image(directory / "fused.nii").data == read_image(labels[0]).data) > 0.85
        assert run_cli("train", *images, "--labels", directory / "labels", "--steps", 1, "-o", model)[0] == 0
        assert run_cli("register", *images[:2], "--model", model, "-o", directory / "learnt")[0] in (0, 3)
        assert load_result(directory / "learnt").fixed_grid.matches(first.grid)
