"""Register lungs, abdomens, hearts, mouse brains and slices with no options, and compare the verdict with Dice.

The results are the tables `anatomy` and `verdicts-by-dice` of docs/benchmarks.md.
"""

import itertools
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from command_line import create_parser, parse_options
from itk_scores import score_field, score_landmarks
from markdown_tables import report_table
from processes import run_peer, run_voxwarp
from scipy.spatial.transform import Rotation

import voxwarp

NAME_PAIRS = {
    "lung4dct": [(f"case{number:03}_T00", f"case{number:03}_T50") for number in (2, 4, 9)],
    "lung_ct_pair": [("baseline", "followup")],
    "chaos_t2": list(itertools.pairwise(["01", "02", "03", "05", "08", "10", "13"])),
    "mscmr_bssfp": list(itertools.pairwise(f"{number:02}" for number in range(1, 8))),
    "acdc": [(f"{number:03}_ED", f"{number:03}_ES") for number in range(1, 7)],
    "mouse_invivo": [("1", "2"), ("2", "3")],
    "mrbrains2d": [(f"{first}_{index}_t1", f"{first + 1}_{index}_flair") for first in (1, 2) for index in (1, 2, 3)],
    "histology": [("kidney_HE", "kidney_PanCytokeratin"), ("les3_He", "les3_CD31-3"), ("les3_He", "les3_Cc10-5")],
}
# greedy crashes on acdc, and is timed only on volumes.
GREEDY_MODES = dict.fromkeys(["lung_ct_pair", "chaos_t2", "mscmr_bssfp", "mouse_invivo"], "unaligned") | {
    "lung4dct": "aligned"
}
HEADER = [
    "Data set",
    "Dice, or landmark error",
    "Folded %",
    "SD log J",
    "Command, s",
    "Python, s",
    "greedy, s",
    "Speed-up",
]
VERDICT_DATASETS = ["chaos_t2", "mscmr_bssfp"]
VERDICTS = ["ok", "check", "failed"]
DICE_BINS = {"Below 0.4": (0, 0.4), "0.4 to 0.75": (0.4, 0.75), "Above 0.75": (0.75, np.inf)}
_WRONG_ANGLES_DEGREES = [0, 0, 30, -60, 90, 180]
_WRONG_TRANSLATION_RANGE_MM = (20, 90)


def measure_pair(pair):
    """Return the accuracy, the folded percentage and SD log J of the command, and its seconds."""
    with tempfile.TemporaryDirectory() as directory:
        seconds = run_voxwarp("register", *(subject.image for subject in pair), "-o", directory).seconds
        score_pair = score_landmarks if pair[0].landmarks.exists() else score_field
        accuracy, folded_percent, _, sd_log_j = score_pair(pair, Path(directory, "warp.nii.gz"))
    return accuracy, folded_percent, sd_log_j, seconds


def measure_dataset(name, options):
    """Return the row of one data set. The scores are means over its pairs, and the times are of its first pair."""
    pairs = options.data.select_pairs(name, NAME_PAIRS[name])
    images = [subject.image for subject in pairs[0]]
    voxwarp.register(*images)  # It compiles and loads the kernels.
    start = time.perf_counter()
    voxwarp.register(*images)
    call_seconds = time.perf_counter() - start
    measurements = list(map(measure_pair, pairs))
    accuracy, folded_percent, sd_log_j, _ = np.mean(measurements, 0)
    command_seconds = measurements[0][-1]
    peer_cells = ["", ""]
    if options.peer_python and name in GREEDY_MODES:
        with tempfile.TemporaryDirectory() as directory:
            arguments = *images, Path(directory, "warp.nii.gz"), GREEDY_MODES[name]
            seconds = run_peer(options.peer_python, "register_with_greedy", *arguments).work_seconds
        peer_cells = [f"{seconds:.0f}", f"{seconds / command_seconds:.0f}×, {seconds / call_seconds:.0f}×"]
    unit = "pixels" if name == "histology" else "mm"
    accuracy_cell = f"{accuracy:.2f} {unit}" if pairs[0][0].landmarks.exists() else f"{accuracy:.3f}"
    scores = accuracy_cell, f"{folded_percent:.4f}", f"{sd_log_j:.2f}"
    return [name, *scores, f"{command_seconds:.1f}", f"{call_seconds:.1f}", *peer_cells]


def sample_wrong_transform(fixed_grid, moving_grid, rng):
    """Return a matrix that aligns the centres, with a random rotation in the slice plane and a random translation."""
    rotation_vector = fixed_grid.directions[:, 2] * rng.choice(_WRONG_ANGLES_DEGREES)
    direction = rng.normal(size=3)
    translation = direction / np.linalg.norm(direction) * rng.uniform(*_WRONG_TRANSLATION_RANGE_MM)
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(rotation_vector, degrees=True).as_matrix()
    matrix[:3, 3] = moving_grid.centre + translation - matrix[:3, :3] @ fixed_grid.centre
    return matrix


def count_verdicts(options):
    """Return the number of each verdict by Dice, which the verdict does not see, with and without a wrong `init`."""
    rng = np.random.default_rng(7)
    counts = {title: Counter() for title in DICE_BINS}
    for name in VERDICT_DATASETS:
        for pair in list(itertools.pairwise(options.data.list_subjects(name)))[: 1 if options.quick else None]:
            fixed, moving = (voxwarp.read_image(subject.image) for subject in pair)
            wrong_options = {"init": sample_wrong_transform(fixed.grid, moving.grid, rng), "aligned": True}
            for register_options in ({}, wrong_options):
                result = voxwarp.register(fixed, moving, **register_options)
                dice = voxwarp.evaluate(result, labels=(pair[0].labels, pair[1].labels))["dice"]
                title = next(title for title, (low, high) in DICE_BINS.items() if low <= dice < high)
                counts[title][result.verdict] += 1
    return [[title, *(count[verdict] for verdict in VERDICTS)] for title, count in counts.items()]


def main(arguments=None):
    parser = create_parser(__doc__, NAME_PAIRS, "picsl-greedy")
    parser.add_argument("--only", choices=["accuracy", "verdicts"], help="the table to measure")
    options = parse_options(parser, arguments)
    with warnings.catch_warnings(action="ignore", category=voxwarp.InputWarning):
        if options.only != "verdicts":
            report_table(options, "anatomy", HEADER, (measure_dataset(name, options) for name in NAME_PAIRS))
        if options.only != "accuracy":
            report_table(options, "verdicts-by-dice", ["Dice", *VERDICTS], count_verdicts(options))


if __name__ == "__main__":
    main()
