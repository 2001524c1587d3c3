"""A registration with a known ground truth: the MNI152 template and a synthetically distorted copy."""

from pathlib import Path

import numpy as np

from voxwarp.geometry.alignment import build_rotation_matrix
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine, AffineAndField, Dense
from voxwarp.io.files import write_atomically
from voxwarp.io.images.dispatch import write_image
from voxwarp.io.images.templates import TEMPLATE_KEYWORD, read_template
from voxwarp.io.outputs import OutputState, check_replaceable, claim_output_file
from voxwarp.kernels import cpu
from voxwarp.registration.pipeline import register
from voxwarp.registration.result import Registration
from voxwarp.registration.result_directory import RESULT_FORMAT
from voxwarp.reporting.slices import SliceView, build_montage
from voxwarp.runtime.progress import ProgressCallback, StageTimer

FIXED_FILE = "deformed_template.nii.gz"
MONTAGE_FILE = "before_and_after.png"
RESULT_DIRECTORY = "result"

_ROTATION_DEGREES = (10, -6, 12)
_SCALES = (1.08, 1.04, 1.06)
_TRANSLATION_MM = (7, -8, 5)
_FIELD_SHRINK_FACTOR = 4
_WAVE_COUNT = 6  # For each component of the field. Each wave has an amplitude of one template voxel.
_WAVE_NUMBER_SD = 0.04  # Radians per template voxel
_MAX_WAVE_PHASE = 6  # Radians
_BRAIN_THRESHOLD = 0.1  # A fraction of the maximum intensity


def write_demo(
    directory: Path, device: str, overwrite: bool, progress: ProgressCallback
) -> tuple[Registration, dict[str, float]]:
    """Register the template to its distorted copy with the bundled model, and write the files into `directory`.

    Return the result, and the mean error in mm before registration, after the network and after refinement.
    """
    template = read_template()
    with (
        RESULT_FORMAT.claim_directory(directory / RESULT_DIRECTORY, overwrite, []),
        claim_output_file(directory / FIXED_FILE, overwrite),
        claim_output_file(directory / MONTAGE_FILE, overwrite),
    ):
        if not RESULT_FORMAT.list_files(directory / RESULT_DIRECTORY):  # Only an earlier demo's files may be replaced.
            for path in filter(Path.exists, (directory / FIXED_FILE, directory / MONTAGE_FILE)):
                check_replaceable(path, OutputState.FOREIGN, overwrite)
        timer = StageTimer(progress)
        with timer("synthesize"):
            ground_truth = _build_ground_truth(template.grid)
            fixed = _apply_bias_field(resample(template, ground_truth, template.grid))
        predicted, refined = (
            register(fixed, TEMPLATE_KEYWORD, model="brain", refine=refine, device=device, progress=progress)
            for refine in (False, True)
        )
        with timer("write"):
            refined.save(directory / RESULT_DIRECTORY, overwrite)
            write_image(fixed, directory / FIXED_FILE, overwrite)
            moved_images = {"Before": template, "Network": predicted.moved, "Refined": refined.moved}
            _write_montage(fixed, moved_images, directory / MONTAGE_FILE)
    is_brain = fixed.data[::2, ::2, ::2] > _BRAIN_THRESHOLD * fixed.data.max()
    points = fixed.grid.to_world(2 * np.argwhere(is_brain))
    expected = ground_truth(points)
    estimates = {"Before": points, "Network": predicted.transform(points), "Refined": refined.transform(points)}
    return refined, {stage: np.linalg.norm(actual - expected, axis=1).mean() for stage, actual in estimates.items()}


def _build_ground_truth(grid: Grid) -> Dense:
    """Return a rotation by 17°, a scaling by up to 8%, a translation by 12 mm and a deformation of about 3 mm."""
    linear = build_rotation_matrix(np.radians(_ROTATION_DEGREES)) * _SCALES
    affine = build_affine(linear, grid.centre - linear @ grid.centre + _TRANSLATION_MM)
    field_grid = grid.resize(np.array(grid.shape) // _FIELD_SHRINK_FACTOR)
    positions = np.indices(field_grid.array_shape, float) * _FIELD_SHRINK_FACTOR
    rng = np.random.default_rng(0)
    wave_vectors = rng.normal(0, _WAVE_NUMBER_SD, (3, _WAVE_COUNT, 3))
    phases = rng.uniform(0, _MAX_WAVE_PHASE, (3, _WAVE_COUNT, 1, 1, 1))
    field = np.sin(np.tensordot(wave_vectors, positions, 1) + phases).sum(1) / _FIELD_SHRINK_FACTOR
    return AffineAndField(field_grid, cpu.to_device(field), Affine(affine)).on(grid)


def _apply_bias_field(image: Image) -> Image:
    x, y, z = (np.linspace(-1, 1, size, dtype=np.float32) for size in image.shape)
    log_bias = 0.25 * x[:, None, None] - 0.2 * y[:, None] ** 2 + 0.15 * z
    return Image(image.data * np.exp(log_bias), image.grid, "copy")


def _write_montage(fixed: Image, moved_images: dict[str, Image], path: Path) -> None:
    """Overlay `fixed` in magenta on each moved image in green, so that equal intensities appear grey."""
    view = SliceView.from_image(fixed)
    fixed_slices = view.render_intensities(fixed)
    overlays = {
        stage: view.draw_figures(np.stack([fixed_slices, view.render_intensities(moved), fixed_slices], -1))
        for stage, moved in moved_images.items()
    }
    with write_atomically(path) as temporary_path:
        build_montage(overlays).save(temporary_path)
