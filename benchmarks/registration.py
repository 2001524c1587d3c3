"""Compare voxwarp with greedy and ANTs on labelled brains: the table `registration` of docs/benchmarks.md."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from command_line import create_parser, parse_options
from itk_scores import average_scores, score_field
from markdown_tables import read_published_rows, report_table
from processes import run_peer, run_voxwarp

PEERS = ["greedy", "ants"]
UNALIGNED_DATASETS = {"miccai2012"}
WEIGHTS_FILE = "cvpr2018_vm2_cc.h5"
VOXWARP_TOOLS = {
    "oasis3d": [
        "voxwarp",
        "voxwarp --model none",
        "voxwarp --preset fast",
        "voxwarp --preset best",
        f"voxwarp --model {WEIGHTS_FILE} --aligned --no-refine",
        f"voxwarp --model {WEIGHTS_FILE}",
    ],
    "lpba40": ["voxwarp", "voxwarp --model none"],
    "miccai2012": ["voxwarp", "voxwarp --model none", f"voxwarp --model {WEIGHTS_FILE}"],
}
HEADER = [
    "Data set",
    "Tool",
    "Dice",
    "Folded %",
    "Folded %, strict",
    "SD log J",
    "Seconds",
    "Speed-up over greedy",
    "Peak GiB",
]


def measure_pair(tool, dataset_name, pair, options):
    """Return the scores, the seconds and the peak GiB of `tool`, which is a peer's name or a voxwarp command line."""
    images = [subject.image for subject in pair]
    with tempfile.TemporaryDirectory() as directory:
        field_path = Path(directory, "warp.nii.gz")
        if tool in PEERS:
            mode = "unaligned" if dataset_name in UNALIGNED_DATASETS else "aligned"
            python = options.peer_python or sys.executable
            _, seconds, peak_gib = run_peer(python, f"register_with_{tool}", *images, field_path, mode)
        else:
            weights_path = options.data.path / "weights" / WEIGHTS_FILE
            flags = [weights_path if flag == WEIGHTS_FILE else flag for flag in tool.split()[1:]]
            seconds, peak_gib, _ = run_voxwarp("register", *images, "-o", directory, *flags)
        return score_field(pair, field_path), seconds, peak_gib


def measure_tool(tool, dataset_name, options):
    """Return the means of `measure_pair` over the test pairs of a data set."""
    results = [measure_pair(tool, dataset_name, pair, options) for pair in options.data.select_pairs(dataset_name)]
    scores, seconds, peaks_gib = zip(*results, strict=True)
    return average_scores(scores), np.mean(seconds), np.mean(peaks_gib)


def find_published_peer_rows(dataset_name):
    """Return the published row of each peer on a data set, by the peer's name."""
    rows = {row[1].strip("`"): row for row in read_published_rows("registration") if row[0] == dataset_name}
    return {peer: rows[peer] for peer in PEERS if peer in rows}


def measure_dataset(dataset_name, options):
    """Yield the rows of one data set. A peer that is not measured keeps its published row."""
    results = {tool: measure_tool(tool, dataset_name, options) for tool in VOXWARP_TOOLS[dataset_name] + options.peers}
    published_rows = {} if options.quick else find_published_peer_rows(dataset_name)
    greedy_seconds = None
    if "greedy" in results:
        greedy_seconds = results["greedy"][1]
    elif "greedy" in published_rows:
        greedy_seconds = float(published_rows["greedy"][HEADER.index("Seconds")])
    for tool, (scores, seconds, peak_gib) in results.items():
        yield [
            dataset_name,
            f"`{tool}`",
            f"{scores.dice:.4f}",
            f"{scores.folded_percent:.4f}",
            f"{scores.folded_strict_percent:.4f}",
            f"{scores.sd_log_j:.3f}",
            f"{seconds:.1f}",
            f"{greedy_seconds / seconds:.0f}×" if greedy_seconds else "",
            f"{peak_gib:.2f}",
        ]
    yield from (row for peer, row in published_rows.items() if peer not in results)


def main(arguments=None):
    parser = create_parser(__doc__, [*VOXWARP_TOOLS, "weights"], "picsl-greedy and antspyx")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        help="the peers to measure, by default all if --peer-python is given; the others keep their published rows",
    )
    options = parse_options(parser, arguments, keeps_peer_results=True)
    if options.peers is None:
        options.peers = PEERS if options.peer_python else []
    if not options.quick:  # A first run compiles the kernels.
        for tool in VOXWARP_TOOLS["miccai2012"]:
            measure_pair(tool, "lpba40", options.data.select_pairs("lpba40")[0], options)
    rows = (row for dataset_name in VOXWARP_TOOLS for row in measure_dataset(dataset_name, options))
    report_table(options, "registration", HEADER, rows)


if __name__ == "__main__":
    main()
