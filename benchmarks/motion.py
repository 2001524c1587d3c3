"""Correct simulated head motion, beside `niimath -moco`, through the command line: the table of docs/motion.md."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from command_line import create_parser, parse_options
from markdown_tables import report_table
from processes import run_process, run_voxwarp
from scipy import ndimage
from scipy.spatial.transform import Rotation

import voxwarp
from voxwarp.geometry.grid import LPS_TO_RAS, apply_matrix, build_affine
from voxwarp.geometry.resample import resample
from voxwarp.motion.directory import load_motion_transforms

_VOXELS_PER_SIDE = 3  # A simulated voxel is the mean of this many 1 mm voxels along each axis, so it has aliasing.
_NOISE_SD = 20
_CUT_SLICES = 10  # The field of view lacks the lowest slices of the brain.
# The simulated intensity at these fractions of a T1-weighted image's white matter: background, CSF, grey and white.
_T1_FRACTIONS = (0, 0.05, 0.3, 0.65, 1)
_BOLD_INTENSITIES = (0, 1000, 950, 720, 550)
_SHELL_INTENSITIES = ((0, 50, 60, 300, 260), (0, 5, 5, 130, 170))
_UNWEIGHTED_INTERVAL = 8
_ANISOTROPY = 0.7  # The largest relative change of white matter with the gradient's direction
_REPEAT_COUNT = 3


class Case(NamedTuple):
    """A simulated series. It is `repeat_count` passes, forwards and backwards, through `volume_count` volumes."""

    title: str
    dataset_name: str
    volume_count: int = 100
    repeat_count: int = 1
    jump: float = 0  # mm and degrees
    is_diffusion: bool = False


CASES = (
    Case("fMRI, oasis3d", "oasis3d"),
    Case("fMRI, lpba40", "lpba40"),
    Case("fMRI, miccai2012", "miccai2012"),
    Case("1,000 volumes", "oasis3d", volume_count=50, repeat_count=20),
    Case("Jumps of 10 mm and 10°", "miccai2012", volume_count=20, jump=10),
    Case("Two diffusion shells", "miccai2012", volume_count=20, is_diffusion=True),
)


def build_rigid_matrix(rotation, translation, centre):
    """Return the 4×4 matrix of a SciPy `rotation` about `centre`, followed by `translation`."""
    return build_affine(rotation.as_matrix(), centre + translation - rotation.apply(centre))


def sample_motion(case, centre, rng):
    """Return the matrices of a random walk with occasional abrupt steps, from the identity."""
    steps = rng.standard_t(3, (case.volume_count, 2, 3)) * 0.1
    parameters = steps.cumsum(0) - steps[0]
    directions = rng.normal(size=(2, 3))
    parameters[case.volume_count // 3 : 2 * case.volume_count // 3] += (
        case.jump * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    )
    return [
        build_rigid_matrix(Rotation.from_rotvec(angles, degrees=True), shift, centre) for angles, shift in parameters
    ]


def iterate_contrasts(case, fractions, rng):
    """Yield the intensities of each volume, for an array of `fractions` of the T1-weighted intensity."""
    bold, *shells = (
        np.interp(fractions, _T1_FRACTIONS, intensities).astype(np.float32)
        for intensities in (_BOLD_INTENSITIES, *_SHELL_INTENSITIES)
    )
    white_matter = np.interp(fractions, _T1_FRACTIONS[-2:], (0, 1))
    for index in range(case.volume_count):
        if case.is_diffusion and index % _UNWEIGHTED_INTERVAL:
            alignment = ndimage.zoom(rng.uniform(-1, 1, (12, 12, 12)), np.divide(fractions.shape, 12), order=1)
            yield shells[index % len(shells)] * (1 + _ANISOTROPY * white_matter * alignment)
        else:
            yield bold


def simulate_series(case, brain_path, series_path, seed):
    """Write the series of `case`, and return the matrices from its first volume to each volume."""
    rng = np.random.default_rng(seed)
    brain = voxwarp.read_image(nib.as_closest_canonical(nib.load(brain_path)))
    shape = np.array(brain.shape) // _VOXELS_PER_SIDE
    cut_slices = min(_CUT_SLICES, shape[2] // 4) + np.flatnonzero(brain.data.any((0, 1)))[0] // _VOXELS_PER_SIDE
    start = np.array([0, 0, cut_slices])
    fine_grid = brain.grid.crop_to_bounds(start * _VOXELS_PER_SIDE, shape * _VOXELS_PER_SIDE)
    grid = fine_grid.resize(shape - start)
    matrices = sample_motion(case, brain.grid.centre, rng)
    fractions = brain.data / np.percentile(brain.data[brain.data > 0], 95)
    volumes = []
    for matrix, intensities in zip(matrices, iterate_contrasts(case, fractions, rng), strict=True):
        moved = resample(voxwarp.Image(intensities, brain.grid), voxwarp.Affine(matrix).inverse, fine_grid).array[0]
        for axis in range(3):
            moved = np.add.reduceat(moved, range(0, moved.shape[axis], _VOXELS_PER_SIDE), axis) / _VOXELS_PER_SIDE
        noise = rng.normal(0, _NOISE_SD, (2, *moved.shape))
        volumes.append(np.hypot(moved + noise[0], noise[1]).astype(np.int16))
    order = np.resize([*range(len(volumes)), *reversed(range(len(volumes)))], len(volumes) * case.repeat_count)
    series = nib.Nifti1Image(np.array(volumes)[order].T, grid.affine)
    series.set_qform(grid.affine, 1)
    series.to_filename(series_path)
    return np.array(matrices)[order]


def compute_error_mm(series_path, actual, expected):
    """Return the mean distance over the brain and the volumes, with the motion relative to the first volume."""
    first_volume = voxwarp.read_image(series_path, volume=0)
    points = first_volume.grid.to_world(np.argwhere(first_volume.data > 10 * _NOISE_SD)[::50])
    differences = (actual @ np.linalg.inv(actual[0]) - expected)[1:]
    return np.mean([np.linalg.norm(apply_matrix(difference, points), axis=1).mean() for difference in differences])


def measure_voxwarp(series_path, work_directory, repeat_count):
    """Return the estimated matrices, and the `Measurement` of the fastest run."""
    directory = work_directory / "motion"
    measurement = min(run_voxwarp("motion", series_path, "-o", directory, "--overwrite") for _ in range(repeat_count))
    return np.array([transform.matrix for transform in load_motion_transforms(directory).transforms]), measurement


def measure_niimath(program, series_path, work_directory, repeat_count):
    """Return the same for niimath, at its fastest gzip level."""
    table_path = work_directory / "motion.1D"
    command = [program, series_path, "-moco", "-1Dfile", table_path, work_directory / "niimath.nii.gz"]
    measurement = min(run_process(command, environment={"NIIMATH_GZ_LEVEL": "1"}) for _ in range(repeat_count))
    centre = apply_matrix(LPS_TO_RAS, voxwarp.read_image(series_path, volume=0).grid.centre)
    # As in AFNI's 3dvolreg, a row is the correction in LPS coordinates.
    corrections = [
        build_rigid_matrix(Rotation.from_euler("zxy", angles, degrees=True), (left, posterior, superior), centre)
        for *angles, superior, left, posterior in np.loadtxt(table_path)
    ]
    return LPS_TO_RAS @ np.linalg.inv(corrections) @ LPS_TO_RAS, measurement


def measure_cases(options, work_directory):
    """Yield the row of each case."""
    series_path = work_directory / "series.nii.gz"
    cases = [Case("Jumps and shells", "oasis3d", 3, jump=5, is_diffusion=True)] if options.quick else CASES
    for seed, case in enumerate(cases):
        expected = simulate_series(case, options.data.list_subjects(case.dataset_name)[0].image, series_path, seed)
        repeat_count = 1 if options.quick or case.repeat_count > 1 else _REPEAT_COUNT
        actual, measurement = measure_voxwarp(series_path, work_directory, repeat_count)
        error_mm = compute_error_mm(series_path, actual, expected)
        peer_cells = ["", "", ""]
        if options.niimath:
            actual, peer = measure_niimath(options.niimath, series_path, work_directory, repeat_count)
            peer_error_mm = compute_error_mm(series_path, actual, expected)
            peer_cells = [f"{peer_error_mm:.3f}", f"{peer.seconds:.2f}", f"{peer.seconds / measurement.seconds:.1f}×"]
        yield [case.title, f"{error_mm:.3f}", f"{measurement.seconds:.2f}", f"{measurement.peak_gib:.2f}", *peer_cells]


def main(arguments=None):
    parser = create_parser(__doc__, ["oasis3d", "lpba40", "miccai2012"])
    parser.add_argument("--niimath", help="the program niimath; without it, only voxwarp is measured")
    options = parse_options(parser, arguments)
    if options.publish and not options.niimath:
        parser.error("--publish needs --niimath, since the published table includes it")
    header = ["Series", "Error, mm", "Seconds", "Peak GiB", "niimath: error, mm", "niimath: seconds", "Speed"]
    with tempfile.TemporaryDirectory() as directory:
        report_table(options, "motion", header, measure_cases(options, Path(directory)), "motion.md")


if __name__ == "__main__":
    main()
