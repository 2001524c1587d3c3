"""Compare `batch`, `template` and `segment` with greedy and ANTs: the `study-*` tables of docs/benchmarks.md."""

import csv
import hashlib
import itertools
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from command_line import create_parser, parse_options
from itk_scores import average_scores, compute_mean_dice, read_label_map, score_field
from markdown_tables import report_table
from processes import run_peer, run_voxwarp, run_voxwarp_with_workers, start_voxwarp
from subjects import list_lpba40_names

import voxwarp

_FIXED_SLICE_COUNT = 10
_MOVING_SLICE_COUNT = 200
_KILL_COUNT = 20
_KILL_DELAY_RANGE_SECONDS = (0.3, 6)
_PAIR_COUNT_BEFORE_WORKER_KILL = 20
_BRAIN_THRESHOLD = 0.1  # As a fraction of the template's maximum
_PEER_TEMPLATE_SIZE = 4


def read_study_rows(study_directory):
    """Return the rows of a study's results.csv as dictionaries."""
    return list(csv.DictReader((study_directory / "results.csv").read_text().splitlines()))


def read_array(path):
    """Return the voxels of an image or a field, as SimpleITK reads them."""
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def format_scores(dice, folded_percent, sd_log_j):
    """Return the table cell of three scores."""
    return f"Dice {dice:.4f}, folded {folded_percent:.2g}%, SD log J {sd_log_j:.2f}"


def measure_brain_study(options, work_directory):
    """Yield the rows of `batch`, of `apply` on its study, and of `segment`."""
    fixed, *moving = options.data.select_subjects("lpba40", ["S01", *list_lpba40_names(5, 34)])
    study_directory = work_directory / "study"
    images = [subject.image for subject in (fixed, *moving)]
    seconds, peak_gib, _ = run_voxwarp_with_workers(
        "batch", *images, "-o", study_directory, "--labels", fixed.labels, fixed.labels.parent
    )
    seconds_per_pair = seconds / len(moving)
    yield [
        f"{len(moving)} brains to one fixed image",
        f"{seconds:.0f} s, {peak_gib:.1f} GiB: {3600 / seconds_per_pair:.0f} pairs per hour",
    ]
    if options.peer_python:
        peer_images = [subject.image for subject in options.data.select_pairs("lpba40")[0]]
        field_path = work_directory / "greedy.nii.gz"
        peer = run_peer(options.peer_python, "register_with_greedy", *peer_images, field_path, "aligned")
        yield [
            "greedy, on one pair",
            f"{peer.work_seconds:.0f} s, so {peer.work_seconds / seconds_per_pair:.0f}× fewer pairs per hour",
        ]
    rows = read_study_rows(study_directory)
    scores = [[float(row[column]) for column in ("dice", "folded_percent", "sd_log_j")] for row in rows]
    yield ["Mean scores of the study", format_scores(*np.mean(scores, 0))]
    differences = [compute_dice_difference(fixed, row, work_directory / "result") for row in rows]
    yield ["Largest difference in Dice from `register`", f"{max(differences):.0e}"]
    propagation = run_voxwarp_with_workers(
        "apply", fixed.labels, study_directory, "--inverse", "-o", work_directory / "propagated"
    )
    yield [f"Label propagation to all {len(moving)}, with volumes", f"{propagation.seconds:.0f} s"]
    yield measure_segmentation(options.data, work_directory)


def measure_mni152_study(options, work_directory):
    """Yield the rows of `batch` onto the MNI152 template, by default and without a model, and greedy's row."""
    moving = [subject.image for subject in options.data.select_subjects("lpba40", list_lpba40_names(5, 34))]
    fixed = moving[0] if options.quick else "mni152"  # A quick run must not depend on the size of the template.
    peer_seconds = None
    if options.peer_python:
        fixed_path, field_path = work_directory / "fixed.nii.gz", work_directory / "greedy.nii.gz"
        voxwarp.write_image(voxwarp.read_image(fixed), fixed_path)
        peer = run_peer(options.peer_python, "register_with_greedy", fixed_path, moving[0], field_path, "unaligned")
        peer_seconds = peer.work_seconds
        yield ["greedy, on one pair", f"{peer_seconds:.0f} s: {3600 / peer_seconds:.0f} pairs per hour"]
    for model in ("auto", "none"):
        study_directory = work_directory / model
        seconds, peak_gib, _ = run_voxwarp_with_workers(
            "batch", fixed, *moving, "-o", study_directory, "--model", model
        )
        seconds_per_pair = seconds / len(moving)
        speedup = f", {peer_seconds / seconds_per_pair:.0f}× greedy's" if peer_seconds else ""
        model_counts = Counter(row["model"] for row in read_study_rows(study_directory))
        yield [
            f"{len(moving)} brains to `mni152`, `--model {model}`",
            f"{seconds:.0f} s, {peak_gib:.1f} GiB: {3600 / seconds_per_pair:.0f} pairs per hour{speedup}; "
            f"the brain model in {model_counts['brain']}",
        ]


def compute_dice_difference(fixed, row, result_directory):
    """Return the absolute difference between the Dice in a study's `row` and that of `register` on the same pair."""
    labels = ["--labels", fixed.labels, row["moving_labels"]]
    run_voxwarp("register", fixed.image, row["moving"], "-o", result_directory, "--overwrite", *labels)
    return abs(voxwarp.load_result(result_directory).summary["dice"]["after"] - float(row["dice"]))


def measure_segmentation(data, work_directory):
    """Return the row of `segment` on four brains, with the next 15 as the atlases."""
    subjects = data.select_subjects("lpba40", list_lpba40_names(1, 19), quick_count=3)
    target_count = 1 if data.is_quick else 4
    targets, atlases = subjects[:target_count], subjects[target_count:]
    atlas_directory = work_directory / "atlases"
    for path in (path for atlas in atlases for path in (atlas.image, atlas.labels)):
        link_path = atlas_directory / path.parent.name / path.name
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.symlink_to(path)
    dice_cells = []
    measurements = []
    for target in targets:
        output = work_directory / target.image.name
        measurements.append(run_voxwarp("segment", target.image, "--atlases", atlas_directory, "-o", output))
        dice_cells.append(f"{compute_mean_dice(read_label_map(target.labels), read_label_map(output)):.4f}")
    seconds, peaks_gib, _ = zip(*measurements, strict=True)
    return [
        f"`segment`, {len(targets)} brains from {len(atlases)} atlases",
        f"Dice {', '.join(dice_cells)}; at most {max(seconds):.0f} s and {max(peaks_gib):.1f} GiB",
    ]


def prepare_batch_command(pairs, study_directory):
    """Write the table of `pairs` beside `study_directory`, and return the arguments of `batch` on it."""
    table_path = study_directory.with_suffix(".csv")
    with table_path.open("w", newline="") as file:
        csv.writer(file).writerows([("fixed", "moving"), *pairs])
    return ["batch", "--pairs", table_path, "-o", study_directory]


def measure_slice_study(options, work_directory):
    """Yield the rows of `batch` on many small pairs. A quick run ends too early to be killed, and omits that row."""
    subjects = options.data.select_range("oasis2d", 0, _FIXED_SLICE_COUNT + _MOVING_SLICE_COUNT)
    images = [subject.image for subject in subjects]
    fixed_count = 1 if options.quick else _FIXED_SLICE_COUNT
    pairs = list(itertools.product(images[:fixed_count], images[fixed_count:]))
    for pair_count in [len(pairs)] if options.quick else [_MOVING_SLICE_COUNT, len(pairs)]:
        study_directory = work_directory / f"study_{pair_count}"
        command = prepare_batch_command(pairs[:pair_count], study_directory)
        seconds, peak_gib, _ = run_voxwarp_with_workers(*command)
        yield [f"{pair_count} pairs of slices", f"{1000 * seconds / pair_count:.0f} ms per pair, {peak_gib:.2f} GiB"]
    yield ["The same command on the finished study", f"{run_voxwarp_with_workers(*command).seconds:.1f} s"]
    if not options.quick:
        yield measure_crash_recovery(pairs, study_directory, work_directory)


def find_result_files(study_directory, file_name):
    """Return the path of `file_name` in each result of a study, by the pair's name."""
    return {path.parent.name: path for path in study_directory.glob(f"pairs/*/{file_name}")}


def get_completion_times(study_directory):
    """Return the modification time of each result of a study, by the pair's name."""
    return {name: path.stat().st_mtime_ns for name, path in find_result_files(study_directory, "summary.json").items()}


def hash_fields(study_directory):
    """Return the digest of each displacement field of a study, by the pair's name."""
    field_paths = find_result_files(study_directory, "warp.nii.gz")
    return {name: hashlib.sha256(read_array(path)).digest() for name, path in field_paths.items()}


def measure_crash_recovery(pairs, clean_directory, work_directory):
    """Return the row of a study that is killed repeatedly, compared with the same study in `clean_directory`."""
    fixed = pairs[0][0]
    corrupt_path = work_directory / "corrupt.nii.gz"
    corrupt_path.write_bytes(fixed.read_bytes()[:2000])
    study_directory = work_directory / "killed"
    command = prepare_batch_command([*pairs, (fixed, corrupt_path)], study_directory)
    first_times = {}
    for delay in np.random.default_rng(0).uniform(*_KILL_DELAY_RANGE_SECONDS, _KILL_COUNT):
        process = start_voxwarp(*command)
        time.sleep(delay)
        process.kill()
        if process.wait() != -signal.SIGKILL:
            sys.exit("The study ended before it could be killed.")
        first_times = get_completion_times(study_directory) | first_times
    process = start_voxwarp(*command)
    while len(find_result_files(study_directory, "summary.json")) < len(first_times) + _PAIR_COUNT_BEFORE_WORKER_KILL:
        if process.poll() is not None:
            sys.exit("The study ended before a worker could be killed.")
        time.sleep(0.1)
    max(process.children(recursive=True), key=lambda child: child.memory_info().rss).kill()
    status = process.wait()
    expected_digests = hash_fields(clean_directory)
    identical_count = sum(expected_digests[name] == digest for name, digest in hash_fields(study_directory).items())
    final_times = get_completion_times(study_directory)
    recomputed_count = sum(final_times[name] != first_time for name, first_time in first_times.items())
    return [
        f"{len(pairs)} pairs and a corrupt image, killed {_KILL_COUNT} times, and then a worker killed",
        f"{identical_count} fields equal the uninterrupted run's; of {len(first_times)} finished, "
        f"{recomputed_count} were recomputed; exit status {status}",
    ]


def measure_template(options, work_directory):
    """Yield the rows of `template`: its cost, its bias, and the accuracy of registration through it."""
    subjects = options.data.select_subjects("lpba40", list_lpba40_names(5, 24))
    images = [subject.image for subject in subjects]
    study_directory = work_directory / "template"
    flags = ["--rounds", 1] if options.quick else []
    seconds, peak_gib, _ = run_voxwarp_with_workers("template", *images, "-o", study_directory, *flags)
    yield [f"A template of {len(images)} brains", f"{seconds:.0f} s, {peak_gib:.1f} GiB"]

    result_directories = [study_directory / row["folder"] for row in read_study_rows(study_directory)]
    template = read_array(study_directory / "template.nii.gz")
    brain_mask = template > _BRAIN_THRESHOLD * template.max()
    fields = np.array([read_array(directory / "warp.nii.gz")[brain_mask] for directory in result_directories])
    bias_mm = np.linalg.norm(fields.mean(0), axis=-1).mean()
    displacement_mm = np.linalg.norm(fields, axis=-1).mean()
    yield [
        "Norm of the mean displacement to its images",
        f"{bias_mm:.3f} mm in the brain, where the mean norm is {displacement_mm:.1f} mm",
    ]

    field_path = work_directory / "composite.nii.gz"
    pair_scores = []
    for index in range(len(subjects)):
        transforms = [result_directories[index - 1], f"inv:{result_directories[index]}"]
        run_voxwarp("convert", *transforms, "-o", field_path, "--overwrite")
        pair_scores.append(score_field((subjects[index], subjects[index - 1]), field_path))
    scores = average_scores(pair_scores)
    yield [
        "Each image to the next, through the template",
        format_scores(scores.dice, scores.folded_percent, scores.sd_log_j),
    ]

    if options.peer_python:
        images = images[:_PEER_TEMPLATE_SIZE]
        seconds = run_voxwarp_with_workers("template", *images, "-o", work_directory / "small_template").seconds
        peer_seconds = run_peer(options.peer_python, "build_template_with_ants", *images).work_seconds
        yield [
            f"A template of {len(images)}, compared with ANTsPy's `build_template`",
            f"{seconds:.0f} s against {peer_seconds:.0f} s, so {peer_seconds / seconds:.0f}×",
        ]


SECTIONS = {
    "brains": measure_brain_study,
    "mni152": measure_mni152_study,
    "slices": measure_slice_study,
    "template": measure_template,
}


def main(arguments=None):
    parser = create_parser(__doc__, ["lpba40", "oasis2d"], "picsl-greedy and antspyx")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the tables to measure")
    options = parse_options(parser, arguments)
    for name in options.only:
        with tempfile.TemporaryDirectory() as directory:
            report_table(options, f"study-{name}", ["Case", "Result"], SECTIONS[name](options, Path(directory)))


if __name__ == "__main__":
    main()
