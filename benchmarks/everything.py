"""Compare every command and its Python function with the fastest peer, on small and large inputs.

The results are the tables `everything`, `growth` and `starting` of docs/benchmarks.md.
"""

import contextlib
import math
import re
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
from command_line import create_parser, parse_options
from jobs import list_jobs
from markdown_tables import report_table
from peers import TOOL_NAMES
from processes import VOXWARP_COMMAND, CommandError, run_peer, run_process, run_python, run_voxwarp, start_voxwarp
from workloads import FULL_SIZES, OVERSIZED_HEADERS, PAIR_TITLES, QUICK_SIZES, write_inputs

HEADER = ["Job", "Command, s", "Python, s", "Peak GiB", "Peer", "Speed-up as a process", "Speed-up as a call"]
PEER_TIMEOUT_FACTOR = 2.5  # A peer is killed after this multiple of voxwarp's time,
MIN_PEER_TIMEOUT_SECONDS = 10  # or after this time if that is longer.
_PEER_IMPORT_SECONDS = 3  # A peer whose process is slower by less than this may still be faster as a call.
_MAX_REPEATED_SECONDS = 8  # A shorter job is timed on its second run, since its first may compile a kernel.
_CONCURRENT_RUN_COUNT = 8
_ADDRESS_SPACE_BYTES = 2**31
# It runs the statement in argv[1] argv[2] times, and prints the duration of the last run.
_CALLER_SOURCE = """
import sys, time, warnings
from numpy.random import default_rng
from voxwarp import *
warnings.simplefilter("ignore")
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    exec(sys.argv[1])
print(time.perf_counter() - start)
"""


def measure_voxwarp(job, is_quick):
    """Return the `Measurement` of the job's command and the seconds of its statement. Either is None if absent."""
    command = run_voxwarp(*job.command.split()) if job.command else None
    is_repeated = not is_quick and (command is None or command.seconds < _MAX_REPEATED_SECONDS)
    if command and is_repeated:
        command = run_voxwarp(*job.command.split())
    if not job.statement:
        return command, None
    output_lines = run_python("-c", _CALLER_SOURCE, job.statement, 2 if is_repeated else 1).output_lines
    return command, float(output_lines[-1])


def measure_peers(job, python, timeout):
    """Return the `PeerMeasurement` of each peer that does not fail, by the tool's name."""
    measurements = {}
    for job_name, *arguments in map(str.split, job.peer_commands):
        try:
            measurement = run_peer(python, job_name, *arguments, timeout=timeout)
        except CommandError as error:
            print("A peer failed:", error, file=sys.stderr)
        else:
            measurements[TOOL_NAMES[job_name.split("_")[-1]]] = measurement
            timeout = min(timeout, measurement.process_seconds + _PEER_IMPORT_SECONDS)
    return measurements


def format_speedup(seconds, peer_seconds, timeout):
    """Return the cell of a speed-up. If the peer was killed, it is a lower bound, rounded down."""
    if seconds is None:
        return ""
    return f"{peer_seconds / seconds:.1f}×" if peer_seconds < math.inf else f"over {int(10 * timeout / seconds) / 10}×"


def compare_with_peers(job, python, command_seconds, call_seconds):
    """Return the cells with the fastest peers' names, and voxwarp's speed-ups as a process and as a call."""
    timeout = max(PEER_TIMEOUT_FACTOR * max(command_seconds or 0, call_seconds or 0), MIN_PEER_TIMEOUT_SECONDS)
    peers = measure_peers(job, python, timeout)
    if not peers:
        return ["failed", "", ""]
    fastest_process = min(peers, key=lambda name: peers[name].process_seconds)
    fastest_call = min(peers, key=lambda name: peers[name].work_seconds)
    are_all_killed = peers[fastest_call].work_seconds == math.inf
    return [
        " or ".join(peers) if are_all_killed else "; ".join(dict.fromkeys([fastest_process, fastest_call])),
        format_speedup(command_seconds, peers[fastest_process].process_seconds, timeout),
        format_speedup(call_seconds, peers[fastest_call].work_seconds, timeout),
    ]


def measure_jobs(jobs, options, commands_by_title):
    """Yield the row of each job, and store the `Measurement` of its command in `commands_by_title`."""
    for job in jobs:
        command, call_seconds = measure_voxwarp(job, options.quick)
        commands_by_title[job.title] = command
        peer_cells = ["", "", ""]
        if job.peer_commands and options.peer_python:
            peer_cells = compare_with_peers(job, options.peer_python, command and command.seconds, call_seconds)
        yield [
            job.title,
            f"{command.seconds:.3g}" if command else "",
            f"{call_seconds:.3g}" if job.statement else "",
            f"{command.peak_gib:.2f}" if command else "",
            *peer_cells,
        ]


def compute_scaling(commands_by_title):
    """Yield the cost per voxel of each command on the large pairs, relative to that on the 1 mm brain."""
    voxel_counts = {name: math.prod(nib.load(f"{name}_fixed.nii.gz").shape) for name in PAIR_TITLES}
    # The CT is registered without a model, so the brains must be too.
    for brain_command, ct_command in (("register --model none", "register"), ("apply",) * 2, ("jacobian",) * 2):
        baseline = commands_by_title[f"`{brain_command}`, {PAIR_TITLES['brain']}"]
        for pair_name, command_name in (("fine", brain_command), ("ct", ct_command)):
            title = f"`{command_name}`, {PAIR_TITLES[pair_name]}"
            if command := commands_by_title.get(title):
                voxel_ratio = voxel_counts[pair_name] / voxel_counts["brain"]
                yield [
                    title,
                    f"{voxel_ratio:.1f}×",
                    f"{command.seconds / baseline.seconds / voxel_ratio:.2f}×",
                    f"{command.peak_gib / baseline.peak_gib / voxel_ratio:.2f}×",
                ]


def measure_compilation():
    """Yield the rows of commands that start with an empty kernel cache."""
    command = ["register", "brain_fixed.nii.gz", "brain_moving.nii.gz", "-o", "other", "--overwrite"]
    for flags in ([], ["--model", "none"]):
        with tempfile.TemporaryDirectory() as cache_directory:
            first_run = run_voxwarp(*command, *flags, environment={"NUMBA_CACHE_DIR": cache_directory})
            second_run = run_voxwarp(*command, *flags, environment={"NUMBA_CACHE_DIR": cache_directory})
        title = f"The first `{' '.join(['register', *flags])}` after installing"
        yield [title, f"{first_run.seconds - second_run.seconds:.1f} s more"]
    command = ["register", "crop_fixed.nii.gz", "crop_moving.nii.gz", "-o"]
    with tempfile.TemporaryDirectory() as cache_directory:
        start = time.perf_counter()
        processes = [
            start_voxwarp(*command, f"{cache_directory}/{index}", environment={"NUMBA_CACHE_DIR": cache_directory})
            for index in range(_CONCURRENT_RUN_COUNT)
        ]
        success_count = [process.wait() for process in processes].count(0)
        seconds = time.perf_counter() - start
    yield [f"{len(processes)} concurrent first runs, on a crop", f"{success_count} succeed, in {seconds:.0f} s"]


def measure_startup(options):
    """Yield the rows of the start-up times. A quick run omits compilation, whose duration has no smaller case."""
    if not options.quick:
        yield from measure_compilation()
    yield ["`--help`", f"{run_voxwarp('--help').seconds:.2f} s"]
    for name, axis_length in OVERSIZED_HEADERS.items():
        path = f"{name}.nii"
        command = ["prlimit", f"--as={_ADDRESS_SPACE_BYTES}", *VOXWARP_COMMAND, "register", path, path, "-o", "none"]
        seconds, _, output_lines = run_process(command, expected_status=1)
        if not output_lines[-1].startswith(f"error: {path}"):
            raise CommandError(command, output_lines)
        title = f"A 4 kB file whose header declares {axis_length:,}³ voxels, with 2 GiB of address space"
        yield [title, f"rejected in {seconds:.2f} s"]


def main(arguments=None):
    dataset_names = ["hippocampus", "lpba40", "lung_ct_pair", "miccai2012", "oasis2d", "raw_heads"]
    parser = create_parser(__doc__, dataset_names, "antspyx, monai, picsl-greedy and SimpleITK")
    parser.add_argument("--work", type=Path, help="keep the inputs and the results in this directory")
    parser.add_argument("--only", help="measure only the jobs whose titles match this regular expression")
    options = parse_options(parser, arguments)
    if options.only and options.publish:
        parser.error("--publish needs all jobs, so it cannot be combined with --only")
    if options.quick and options.work:
        parser.error("--work cannot be combined with --quick, since a full run would reuse the small inputs")
    sizes = QUICK_SIZES if options.quick else FULL_SIZES
    jobs = [job for job in list_jobs(sizes, options.quick) if re.search(options.only or "", job.title)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (options.work or Path(temporary_directory)).resolve()
        work_directory.mkdir(exist_ok=True)
        write_inputs(options.data, sizes, work_directory)
        with contextlib.chdir(work_directory):
            commands_by_title = {}
            report_table(options, "everything", HEADER, measure_jobs(jobs, options, commands_by_title))
            if not options.only:
                header = ["Command", "Voxels", "Time per voxel", "Memory per voxel"]
                report_table(options, "growth", header, compute_scaling(commands_by_title))
                report_table(options, "starting", ["Case", "Result"], measure_startup(options))


if __name__ == "__main__":
    main()
