"""Compare one interpolation of a moving series with two: the table `series-chain` of docs/results.md.

The series is a brain at 3 mm with known rigid motion, which is resampled into another brain's space at 2 mm. With
ANTs' programs on PATH, the sampled positions are compared with those of `antsApplyTransforms`.
"""

import shutil
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from command_line import create_parser, parse_options
from markdown_tables import report_table
from processes import run_process, run_voxwarp
from scipy.spatial.transform import Rotation

import voxwarp
from voxwarp.io.transforms.itk import write_affine_list

_VOLUME_COUNT = 100
_SERIES_SPACING_MM = 3
_OUTPUT_SPACING_MM = 2
_REPEAT_COUNT = 2


def write_inputs(options, directory):
    """Write the series, its motion, the registration and the output grid. Return the motion and the brain mask."""
    fixed, moving = (voxwarp.read_image(subject.image) for subject in options.data.select_pairs("miccai2012")[0])
    result = voxwarp.register(fixed, moving, model=None, preset="fast")
    result.save(directory / "result")
    reference = voxwarp.apply(moving, result, directory / "reference.nii", spacing=_OUTPUT_SPACING_MM)
    grid = moving.grid.with_spacing(_SERIES_SPACING_MM)
    rng = np.random.default_rng(0)
    motion = []
    for _ in range(3 if options.quick else _VOLUME_COUNT):
        rotation = Rotation.from_rotvec(rng.normal(0, 1, 3), degrees=True).as_matrix()
        translation = grid.centre - rotation @ grid.centre + rng.normal(0, 1, 3)
        motion.append(voxwarp.Affine(nib.affines.from_matvec(rotation, translation)))
    write_affine_list(motion, directory / "motion.tfm")
    volumes = [voxwarp.apply(moving, transform.inverse, reference=grid).data for transform in motion]
    nib.Nifti1Image(np.stack(volumes, -1), grid.affine).to_filename(directory / "series.nii.gz")
    return motion, reference.data > 0


def measure_pipeline(directory, commands, brain_mask):
    """Return the cells for the `apply` `commands`, each of which is a list of arguments that ends with its output."""
    runs = [
        [run_voxwarp("apply", *arguments, "--overwrite", "-o", output) for *arguments, output in commands]
        for _ in range(_REPEAT_COUNT)
    ]
    seconds = min(sum(step.seconds for step in run) for run in runs)
    volume = nib.load(commands[-1][-1]).dataobj[..., 1]
    sharpness = np.linalg.norm(np.gradient(volume, _OUTPUT_SPACING_MM), axis=0)[brain_mask].mean()
    error = (volume - nib.load(directory / "reference.nii").get_fdata())[brain_mask].std()
    scale = 100 / volume[brain_mask].mean()
    return (
        f"{seconds:.1f}",
        f"{max(step.peak_gib for step in runs[0]):.2f}",
        f"{sharpness * scale:.2f}",
        f"{error * scale:.1f}",
    )


def measure_position_error(directory, motion, brain_mask):
    """Return the largest distance in mm from ANTs' positions, by resampling an image of each coordinate."""
    grid = voxwarp.read_image(directory / "series.nii.gz", volume=0).grid
    coordinates = grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1)).astype(np.float32)
    chosen_motion = [motion[0], motion[len(motion) // 2], motion[-1]]
    write_affine_list(chosen_motion, directory / "chosen.tfm")
    differences = np.empty((3, len(chosen_motion), brain_mask.sum()))
    for axis in range(3):
        series = nib.Nifti1Image(np.stack([coordinates[..., axis]] * len(chosen_motion), -1), grid.affine)
        series.slicer[..., 0].to_filename(directory / "coordinate.nii")
        transforms = [directory / "chosen.tfm", directory / "result"]
        actual = voxwarp.apply(series, transforms, reference=directory / "reference.nii", interpolation="linear")
        for index, transform in enumerate(chosen_motion):
            voxwarp.convert(transform, directory / "volume.mat", overwrite=True)
            inputs = ["-i", directory / "coordinate.nii", "-r", directory / "reference.nii"]
            chain = ["-t", directory / "result/warp.nii.gz", "-t", directory / "volume.mat"]
            run_process(["antsApplyTransforms", *inputs, *chain, "-o", directory / "ants.nii"])
            expected = nib.load(directory / "ants.nii").get_fdata()
            differences[axis, index] = (actual.dataobj[..., index] - expected)[brain_mask]
    return np.linalg.norm(differences, axis=0).max()


def measure_pipelines(options, directory):
    """Yield the rows of the table."""
    motion, brain_mask = write_inputs(options, directory)
    series, corrected, output = (directory / f"{name}.nii.gz" for name in ("series", "corrected", "output"))
    correction = [series, directory / "motion.tfm", "--interpolation", "cubic", corrected]  # As `motion` writes it
    for method in ("linear", "cubic"):
        last_arguments = [directory / "result", "--reference", directory / "reference.nii", "--interpolation", method]
        one_step = [[series, directory / "motion.tfm", *last_arguments, output]]
        yield [f"One chain, {method}", *measure_pipeline(directory, one_step, brain_mask)]
        two_steps = [correction, [corrected, *last_arguments, output]]
        yield [f"Cubic correction, then {method}", *measure_pipeline(directory, two_steps, brain_mask)]
    if shutil.which("antsApplyTransforms") and not options.quick:
        print(f"Positions differ from ANTs' by at most {measure_position_error(directory, motion, brain_mask):.2g} mm.")


def main(arguments=None):
    options = parse_options(create_parser(__doc__, ["miccai2012"]), arguments)
    header = ["Resampling", "Time, s", "Memory, GiB", "Mean gradient, %/mm", "RMS error, %"]
    with tempfile.TemporaryDirectory() as directory:
        report_table(options, "series-chain", header, measure_pipelines(options, Path(directory)), "results.md")


if __name__ == "__main__":
    main()
