"""Register other contrasts, whole heads and rescans, and test the verdict on cases that must fail.

The results are the tables `any-scan` and `verdicts` of docs/benchmarks.md. Only the options in a row's title are set.
"""

import itertools
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from command_line import create_parser, parse_options
from degradations import remap_contrast
from markdown_tables import report_table
from processes import run_peer
from scipy import ndimage
from scipy.spatial.transform import Rotation
from subjects import TEST_PAIRS

import voxwarp
from voxwarp import Affine, Dense, Image, LabelMap, read_image, read_labels
from voxwarp.geometry.resample import resample
from voxwarp.kernels import cpu

RAS_TO_LPS = np.array([-1, -1, 1])
HEAD_PAIRS = {
    "PD to T1": ("chris_t1", "chris_PD"),
    "fMRI to T1": ("niivue_register_T1_head_ext2", "niivue_register_fmri"),
}
# SynthSeg's labels, by their intensity in a synthetic T1 image
T1_LABELS_BY_INTENSITY = {
    0: [0, 501, 517],  # Air
    0.05: [515],  # Compact bone
    0.2: [4, 43, 5, 44, 14, 15, 24, 72, 506, 520],  # Cerebrospinal fluid
    0.35: [502, 514],  # Vessels
    0.85: [10, 49, 13, 52, 28, 60, 512],  # Deep grey matter and the spinal cord
    1: [2, 41, 7, 46, 16, 511],  # White matter and scalp
}
VERDICTS = ("ok", "check", "failed")
_DEFAULT_T1_INTENSITY = 0.6
_FIRST_NON_BRAIN_LABEL = 100
_OUTER_CSF_LABEL = 24
_BIAS_AMPLITUDE = 0.4
_POINT_STRIDE = 3  # Distances are averaged over every third voxel along each axis.
_PEER_POINT_STRIDE = 50  # ANTsPy maps one point per call.
_MAX_ROTATION_DEGREES = 30
_MAX_TRANSLATION_MM = 40
_MAX_DISPLACEMENT_MM = 6
_DISPLACEMENT_SIGMA_MM = 20
_EPI_SPACING_MM = 2.5
_MAX_EPI_DISTORTION_MM = 8
_MIN_STRUCTURE_ML = 10
_ATROPHY_PERCENT = 3

register = partial(voxwarp.register, model=None)  # brain.py measures the bundled model.


class LabelledImage(NamedTuple):
    """An image and its label map, in memory."""

    image: Image
    labels: LabelMap

    @classmethod
    def from_subject(cls, subject):
        return cls(read_image(subject.image), read_labels(subject.labels))


def read_pairs(data, dataset_name, name_pairs=None):
    """Return the pairs that `DataDirectory.select_pairs` selects, as `LabelledImage`s."""
    return [list(map(LabelledImage.from_subject, pair)) for pair in data.select_pairs(dataset_name, name_pairs)]


def read_heads(data, names):
    """Return the images in raw_heads/ that have the given `names`."""
    return [read_image(data.get_raw_head(name)) for name in names]


def build_centred_affine(centre, linear, translation=0):
    """Return the 4×4 matrix that applies the 3×3 matrix `linear` about `centre`, and then `translation`."""
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = centre - linear @ centre + translation
    return matrix


def transform_header(image, linear, translation=0):
    """Return `image` with the same voxels, on a grid that is transformed about its centre."""
    return Image(image.data, image.grid.apply_affine(build_centred_affine(image.grid.centre, linear, translation)))


def sample_mask_points(grid, mask):
    """Return the centres in RAS mm of a regular subset of the voxels in `mask`."""
    return grid.to_world(_POINT_STRIDE * np.argwhere(mask[::_POINT_STRIDE, ::_POINT_STRIDE, ::_POINT_STRIDE]))


def sample_tissue_points(image):
    """Return points in the voxels that are brighter than a quarter of the image's 99th percentile."""
    return sample_mask_points(image.grid, image.data > 0.25 * np.percentile(image.data, 99))


def compute_mean_distance(first_points, second_points):
    """Return the mean Euclidean distance between corresponding points."""
    return np.linalg.norm(first_points - second_points, axis=1).mean()


def register_labelled_pair(fixed, moving):
    """Return the result of `register` on two `LabelledImage`s, scored on their labels."""
    return register(fixed.image, moving.image, labels=(fixed.labels, moving.labels))


def format_mean_scores(results):
    """Return the table cell with the mean Dice, folding, SD log J and time of `results`."""
    summaries = [result.summary for result in results]
    dice = np.mean([summary["dice"]["after"] for summary in summaries])
    folded_percent = np.mean([summary["folded_percent"] for summary in summaries])
    sd_log_j = np.mean([summary["sd_log_j"] for summary in summaries])
    seconds = np.mean([sum(summary["seconds"].values()) for summary in summaries])
    return f"Dice {dice:.3f}, folded {folded_percent:.3g}%, SD log J {sd_log_j:.2f}, {seconds:.1f} s"


def map_points_with_ants(options, names, points):
    """Return `points` mapped by ANTs' rigid registration of the heads `names`, and its seconds."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "fixed.npy"), Path(directory, "moving.npy")
        np.save(input_path, RAS_TO_LPS * points)
        images = map(options.data.get_raw_head, names)
        peer = run_peer(options.peer_python, "map_points_rigidly_with_ants", *images, input_path, output_path)
        return RAS_TO_LPS * np.load(output_path), peer.work_seconds


def measure_rigid_capture_range(options):
    """Yield how much the rigid result depends on a random misalignment of the moving image's header."""
    trial_count = 2 if options.quick else 20
    for title, names in HEAD_PAIRS.items():
        fixed, moving = read_heads(options.data, names)
        points = sample_tissue_points(fixed)
        rng = np.random.default_rng(0)
        mapped_points = []
        seconds = []
        for _ in range(trial_count):
            axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
            rotation = Rotation.from_rotvec(axis * rng.uniform(0, _MAX_ROTATION_DEGREES), degrees=True).as_matrix()
            translation = direction * rng.uniform(0, _MAX_TRANSLATION_MM)
            start = time.perf_counter()
            transform = register(fixed, transform_header(moving, rotation, translation), transform="rigid").transform
            seconds.append(time.perf_counter() - start)
            misalignment = build_centred_affine(moving.grid.centre, rotation, translation)
            mapped_points.append(Affine(np.linalg.solve(misalignment, transform.matrix))(points))
        spread_mm = max(itertools.starmap(compute_mean_distance, itertools.combinations(mapped_points, 2)))
        accuracy = f"within {spread_mm:.2f} mm of one another"
        speed = f"{np.median(seconds):.2f} s"
        if options.peer_python:
            peer_points, peer_seconds = map_points_with_ants(options, names, points[::_PEER_POINT_STRIDE])
            distances_mm = [compute_mean_distance(trial[::_PEER_POINT_STRIDE], peer_points) for trial in mapped_points]
            accuracy += f" and {max(distances_mm):.2f} mm of ANTs"
            speed += f", {peer_seconds / np.median(seconds):.1f}× ANTs' speed"
        limits = f"{_MAX_ROTATION_DEGREES}° and {_MAX_TRANSLATION_MM} mm"
        yield f"{title}, `--transform rigid`, {trial_count} misalignments up to {limits}", f"{accuracy}; {speed}"


def sample_smooth_field(grid):
    """Return a random smooth transform whose largest displacement is `_MAX_DISPLACEMENT_MM`."""
    noise = np.random.default_rng(0).normal(size=(3, *grid.array_shape))
    vectors = ndimage.gaussian_filter(noise, [0, *(_DISPLACEMENT_SIGMA_MM / grid.spacing[::-1])], mode="wrap")
    vectors = vectors * _MAX_DISPLACEMENT_MM / np.linalg.norm(vectors, axis=0).max()
    return Dense(grid, cpu.to_device(vectors), Affine(np.eye(4)))


def sample_brain_points(head, transform, moving_grid):
    """Return points in the brain of `head` that `transform` maps into `moving_grid`."""
    template = register(head, "mni152").moved  # The registered MNI152 template defines the brain mask.
    points = sample_mask_points(head.grid, template.data > 0.2 * template.data.max())
    moving_voxels = moving_grid.to_voxels(transform(points))
    return points[((moving_voxels > 0) & (moving_voxels < np.array(moving_grid.shape) - 1)).all(1)]


def measure_multimodal(options):
    """Yield the rows of deformable registration between contrasts. Within a subject, the rigid result is the truth."""
    fixed, moving = read_heads(options.data, HEAD_PAIRS["PD to T1"])
    rigid = register(fixed, moving, transform="rigid").transform
    points = sample_brain_points(fixed, rigid, moving.grid)
    error_mm = compute_mean_distance(register(fixed, moving).transform(points), rigid(points))
    yield "PD to T1", f"{error_mm:.2f} mm from the rigid result in the brain"

    deformation = sample_smooth_field(moving.grid)
    transform = register(fixed, resample(moving, deformation, moving.grid)).transform
    error_mm = compute_mean_distance(deformation(transform(points)), rigid(points))
    yield f"PD deformed by up to {_MAX_DISPLACEMENT_MM} mm to T1", f"{error_mm:.2f} mm from the truth in the brain"

    results = [
        register_labelled_pair(fixed, moving._replace(image=remap_contrast(moving.image)))
        for fixed, moving in read_pairs(options.data, "oasis3d")
    ]
    yield "oasis3d, moving contrast remapped", format_mean_scores(results)


def measure_epi_distortion(options):
    """Yield the row of `restrict`. The EPI volume is the PD image on an oblique grid, with a known distortion."""
    fixed, moving = read_heads(options.data, HEAD_PAIRS["PD to T1"])
    rigid = register(fixed, moving, transform="rigid").transform
    grid = moving.grid.with_spacing(np.maximum(moving.grid.spacing, _EPI_SPACING_MM))
    amplitudes = sample_smooth_field(grid).vectors[:1]
    vectors = amplitudes * grid.directions[:, 1, None, None, None] * _MAX_EPI_DISTORTION_MM / abs(amplitudes).max()
    distortion = Dense(grid, cpu.to_device(vectors), Affine(np.eye(4)))
    transform = register(fixed, resample(moving, distortion, grid), restrict="j").transform
    points = sample_brain_points(fixed, rigid, moving.grid)
    errors_mm = (compute_mean_distance(distortion(item(points)), rigid(points)) for item in (transform, rigid))
    yield (
        f"PD at {_EPI_SPACING_MM} mm, distorted by up to {_MAX_EPI_DISTORTION_MM} mm along j, to T1, `--restrict j`",
        "{:.2f} mm from the truth in the brain; {:.2f} mm uncorrected".format(*errors_mm),
    )


def synthesize_head(labels, seed):
    """Return a synthetic T1 image of a SynthSeg label map with a bias field, as a whole head and skull-stripped."""
    rng = np.random.default_rng(seed)
    intensities = np.full(labels.shape, _DEFAULT_T1_INTENSITY)
    for intensity, label_values in T1_LABELS_BY_INTENSITY.items():
        intensities[np.isin(labels.data, label_values)] = intensity
    bias = 1 + _BIAS_AMPLITUDE * ndimage.zoom(rng.uniform(-1, 1, (4, 4, 4)), np.array(labels.shape) / 4, order=1)
    head = np.abs(ndimage.gaussian_filter(intensities, 0.7) * bias + rng.normal(0, 0.02, labels.shape))
    brain_mask = (labels.data > 0) & (labels.data < _FIRST_NON_BRAIN_LABEL) & (labels.data != _OUTER_CSF_LABEL)
    brain_labels = LabelMap(labels.data * brain_mask, labels.grid)
    return (
        LabelledImage(Image(head, labels.grid), brain_labels),
        LabelledImage(Image(head * brain_mask, labels.grid), brain_labels),
    )


def measure_whole_heads(options):
    """Yield the rows of synthetic heads that are registered to skull-stripped brains."""
    paths = sorted((options.data.path / "synthseg").glob("*.nii*"))[: 2 if options.quick else 4]
    heads, brains = zip(*(synthesize_head(read_labels(path), seed) for seed, path in enumerate(paths, 1)), strict=True)
    yield (
        f"Synthetic whole heads with a {_BIAS_AMPLITUDE:.0%} bias field, to a skull-stripped brain",
        format_mean_scores(map(register_labelled_pair, brains, heads[1:])),
    )
    yield "The same heads, skull-stripped", format_mean_scores(map(register_labelled_pair, brains, brains[1:]))


def compute_volume_ratios(fixed, moving, fixed_labels, label_values):
    """Return the volume in `moving` of each structure in `label_values`, as a multiple of its volume in `fixed`."""
    determinants = voxwarp.jacobian(register(fixed, moving, same_subject=True), nonlinear_only=True)
    return ndimage.mean(determinants.data, fixed_labels.data, label_values)


def measure_rescan(options):
    """Yield the volume changes between two scans of one subject, without and with simulated atrophy."""
    (first, labels), (second, _) = read_pairs(options.data, "miccai2012", [("1003", "1023")])[0]
    label_values, voxel_counts = np.unique(labels.data[labels.data > 0], return_counts=True)
    label_values = label_values[voxel_counts * first.grid.spacing.prod() > 1000 * _MIN_STRUCTURE_ML]
    ratios = compute_volume_ratios(first, second, labels, label_values)
    second_labels = register(second, first, same_subject=True).apply(labels)
    swapped_ratios = 1 / compute_volume_ratios(second, first, second_labels, label_values)
    yield (
        f"Rescan, `--same-subject`, the {len(label_values)} structures above {_MIN_STRUCTURE_ML} ml",
        f"mean absolute volume change {100 * np.abs(ratios - 1).mean():.2f}%; with the images swapped it differs by "
        f"{100 * np.abs(ratios - swapped_ratios).mean():.2f} points",
    )
    scaling = build_centred_affine(second.grid.centre, np.eye(3) / (1 - _ATROPHY_PERCENT / 100) ** (1 / 3))
    atrophied = Image(resample(second, Affine(scaling), second.grid, "cubic").data.clip(0), second.grid)
    loss_percent = 100 * (1 - compute_volume_ratios(first, atrophied, labels, label_values) / ratios)
    yield (
        f"The same, with the second image {_ATROPHY_PERCENT}% smaller",
        f"measured {loss_percent.mean():.2f}%, from {loss_percent.min():.2f} to {loss_percent.max():.2f}",
    )


def generate_verdict_cases(data):
    """Yield the category, the image pair and the options of `register` of each test of the verdict."""

    def read_range(dataset_name, start, count):
        return [read_image(subject.image) for subject in data.select_range(dataset_name, start, count, count)]

    lpba = read_range("lpba40", 10, 5)
    oasis = read_range("oasis3d", 0, 3)
    miccai = read_range("miccai2012", 2, 4)
    hearts = read_range("acdc", 0, 8)
    lungs = read_range("lung_ct_pair", 0, 2)
    t1, pd = read_heads(data, HEAD_PAIRS["PD to T1"])
    other_t1, fmri = read_heads(data, HEAD_PAIRS["fMRI to T1"])
    fast = {"preset": "fast"}

    valid_pairs = [pair for images in (lpba, oasis, miccai) for pair in itertools.pairwise(images)]
    valid_pairs += itertools.batched(hearts, 2)
    valid_pairs += itertools.pairwise(read_range("hippocampus", 30, 6))
    valid_pairs += itertools.pairwise(read_range("oasis2d", 30, 5))
    valid_pairs += [lungs, (t1, pd), (other_t1, fmri)]
    valid_pairs += [(oasis[0], miccai[0]), (oasis[1], t1), (miccai[1], other_t1), (t1, other_t1)]
    for pair in valid_pairs:
        yield "valid pair", pair, fast
    yield "valid pair", (other_t1, fmri), {"transform": "rigid"}

    fixed_images = [lpba[0], lungs[1], hearts[0], t1, lungs[0], hearts[4]]
    moving_images = [lungs[0], oasis[0], miccai[0], hearts[2], other_t1, lungs[1]]
    for pair in zip(fixed_images, moving_images, strict=True):
        yield "different organs", pair, fast

    pairs = [lpba[:2], lpba[2:4], oasis[:2], miccai[1:3], (t1, pd), hearts[:2]]
    axis_signs = [(1, -1, -1), (-1, 1, -1), (1, 1, -1), (1, -1, -1), (-1, 1, -1), (1, -1, -1)]
    for index, ((fixed, moving), signs) in enumerate(zip(pairs, axis_signs, strict=True)):
        translation_mm = np.roll([100 + 40 * index, 60, 0], index)
        yield "no overlap", (fixed, transform_header(moving, np.eye(3), translation_mm)), fast | {"aligned": True}
        yield "upside down", (fixed, transform_header(moving, np.diag(signs))), fast

    pairs = [(t1, pd), (other_t1, fmri), miccai[1:3], hearts[:2], lungs, (lpba[0], lpba[0])]
    for (fixed, moving), scale in zip(pairs, itertools.cycle((0.9, 1.1))):
        yield "10% scale error", (fixed, transform_header(moving, scale * np.eye(3))), {"transform": "rigid"}

    for fixed, moving in [(t1, pd), (other_t1, fmri), miccai[1:2] + miccai[3:], hearts[:2], hearts[2:4], lungs]:
        yield "one subject, mirrored", (fixed, transform_header(moving, np.diag([-1, 1, 1]))), fast

    for brain, head in itertools.product([oasis[0], oasis[2], miccai[0]], [t1, other_t1]):
        correct = register(brain, head, transform="affine").transform.matrix
        enlarged = correct @ build_centred_affine(sample_tissue_points(brain).mean(0), 1.2 * np.eye(3))
        yield "scalp aligned to cortex", (brain, head), fast | {"init": enlarged, "aligned": True}


def count_verdicts(options):
    """Return a row with the number of each verdict in each category. A quick run has one case per category."""
    counts_by_category = defaultdict(Counter)
    for category, pair, register_options in generate_verdict_cases(options.data):
        if options.quick and category in counts_by_category:
            continue
        result = register(*pair, **register_options)
        counts_by_category[category][result.verdict] += 1
        print(category, Path(pair[0].name).name, result.verdict, *result.summary["reasons"], file=sys.stderr)
    return [[category, *(counts[verdict] for verdict in VERDICTS)] for category, counts in counts_by_category.items()]


def measure_cases(options):
    """Yield the rows of the table `any-scan`."""
    yield from measure_rigid_capture_range(options)
    yield from measure_multimodal(options)
    yield from measure_epi_distortion(options)
    yield from measure_whole_heads(options)
    yield from measure_rescan(options)


def main(arguments=None):
    dataset_names = [*TEST_PAIRS, "acdc", "hippocampus", "lung_ct_pair", "oasis2d", "raw_heads", "synthseg"]
    parser = create_parser(__doc__, dataset_names, "antspyx")
    parser.add_argument("--only", choices=["cases", "verdicts"], help="the table to measure")
    options = parse_options(parser, arguments)
    with warnings.catch_warnings(action="ignore", category=voxwarp.InputWarning):
        if options.only != "verdicts":
            report_table(options, "any-scan", ["Case", "Result"], measure_cases(options))
        if options.only != "cases":
            report_table(options, "verdicts", ["Cases", *VERDICTS], count_verdicts(options))


if __name__ == "__main__":
    main()
