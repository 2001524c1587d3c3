"""Score the bundled model's labels and brain mask, through the command line: the table of docs/segmentation.md."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from any_scan import synthesize_head
from command_line import create_parser, parse_options
from markdown_tables import report_table
from processes import run_peer, run_voxwarp

import voxwarp

# FreeSurfer's value of each of oasis3d's consecutive labels
OASIS_LABELS = np.array(
    [
        *(0, 2, 3, 4, 5, 7, 8, 10, 11, 12, 13, 14, 15, 16, 17, 18, 26, 28, 30, 31),
        *(41, 42, 43, 44, 46, 47, 49, 50, 51, 52, 53, 54, 58, 60, 62, 63),
    ]
)
_HEAD_COUNT = 4


def compute_dice(actual, expected):
    """Return the Dice coefficient of two boolean arrays."""
    return 2 * np.count_nonzero(actual & expected) / (np.count_nonzero(actual) + np.count_nonzero(expected))


def measure_labels(subject, work_directory):
    """Return the mean Dice over the subject's structures, and the command's `Measurement`."""
    labels_path = work_directory / "labels.nii.gz"
    measurement = run_voxwarp("segment", subject.image, "-o", labels_path, "--overwrite")
    actual = voxwarp.read_labels(labels_path).data
    expected = OASIS_LABELS[voxwarp.read_labels(subject.labels).data]
    return np.mean([compute_dice(actual == label, expected == label) for label in np.unique(expected)[1:]]), measurement


def measure_brain_mask(map_path, seed, work_directory):
    """Return the Dice of the mask of a head that is synthesised from `map_path`, and the command's `Measurement`."""
    (head, brain_labels), _ = synthesize_head(voxwarp.read_labels(map_path), seed)
    head_path, labels_path, mask_path = (work_directory / f"{name}.nii.gz" for name in ("head", "labels", "mask"))
    voxwarp.write_image(voxwarp.Image(np.rint(1000 * head.data).astype(np.int16), head.grid), head_path, overwrite=True)
    measurement = run_voxwarp("segment", head_path, "-o", labels_path, "--brain-mask", mask_path, "--overwrite")
    return compute_dice(voxwarp.read_labels(mask_path).data > 0, brain_labels.data > 0), measurement


def format_results(title, results, peer_seconds):
    """Return the row of `results`, each of which is a Dice coefficient and a `Measurement`."""
    scores, measurements = zip(*results, strict=True)
    print("Dice of each image:", *(f"{score:.4f}" for score in scores), file=sys.stderr)
    seconds = np.median([measurement.seconds for measurement in measurements])
    peak_gib = max(measurement.peak_gib for measurement in measurements)
    speed = f"{peer_seconds / seconds:.0f}×" if peer_seconds else "not measured"
    return [title, f"{np.mean(scores):.3f}", f"{min(scores):.3f}", f"{seconds:.1f}", f"{peak_gib:.2f}", speed]


def measure_cases(options, work_directory):
    """Yield the rows of the labels and of the brain mask."""
    count = 1 if options.quick else None
    subjects = options.data.list_subjects("oasis3d")[:count]
    map_paths = sorted((options.data.path / "synthseg").glob("*.nii*"))[: count or _HEAD_COUNT]
    peer_seconds = None
    if options.peer_python:
        images = [subject.image for subject in options.data.select_pairs("oasis3d")[0]]
        arguments = (*images, work_directory / "greedy.nii", "aligned")
        peer_seconds = run_peer(options.peer_python, "register_with_greedy", *arguments).work_seconds
    if not options.quick:  # A first run compiles the kernels.
        measure_labels(subjects[0], work_directory)
    results = [measure_labels(subject, work_directory) for subject in subjects]
    yield format_results("Labels of the 4 oasis3d brains, mean of 35 structures", results, peer_seconds)
    results = [measure_brain_mask(path, seed, work_directory) for seed, path in enumerate(map_paths, 1)]
    yield format_results(f"Brain mask of {_HEAD_COUNT} synthetic whole heads", results, peer_seconds)


def main(arguments=None):
    options = parse_options(create_parser(__doc__, ["oasis3d", "synthseg"], "picsl-greedy"), arguments)
    header = ["Case", "Dice", "Lowest", "Seconds", "Peak GiB", "Speed against greedy's pair"]
    with tempfile.TemporaryDirectory() as directory:
        report_table(options, "segmentation", header, measure_cases(options, Path(directory)), "segmentation.md")


if __name__ == "__main__":
    main()
