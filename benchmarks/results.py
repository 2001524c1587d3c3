"""Compare `apply`, the inverse and `evaluate` with ANTsPy and SimpleITK: the table `results` of docs/benchmarks.md."""

import tempfile
import timeit
from pathlib import Path

import nibabel as nib
import numpy as np
from command_line import create_parser, parse_options
from markdown_tables import report_table
from processes import run_peer, run_voxwarp

import voxwarp

_POINT_STRIDE = 7  # Every seventh labelled voxel is transformed.


def time_call(function, repeat_count=2):
    """Return the shortest time of `repeat_count` calls of `function`."""
    return min(timeit.repeat(function, number=1, repeat=repeat_count))


def time_peer(options, job_name, *arguments, repeat_count=1):
    """Return the shortest time of a peer's job without its imports, or None if no peer is measured."""
    if not options.peer_python:
        return None
    return min(run_peer(options.peer_python, job_name, *arguments).work_seconds for _ in range(repeat_count))


def format_timing_row(title, seconds, peer_seconds=None):
    """Return a row with voxwarp's time and, if it was measured, the peer's time and the speed-up."""
    peer_cell = "" if peer_seconds is None else f"{peer_seconds:.2f} s, so {peer_seconds / seconds:.1f}×"
    return [title, f"{seconds:.2f} s", peer_cell]


def measure_round_trips(pair, result_directory, work_directory):
    """Yield the inverse-consistency error of the centres of labelled voxels, transformed through the command line."""
    label_maps = [voxwarp.read_labels(subject.labels) for subject in pair]
    fixed_points, moving_points = (
        labels.grid.to_world(np.argwhere(labels.data > 0))[::_POINT_STRIDE] for labels in label_maps
    )
    inverse_path = work_directory / "inverse.nii.gz"
    run_voxwarp("convert", result_directory, "--inverse", "-o", inverse_path)
    to_fixed = [result_directory]
    to_moving = [result_directory, "--inverse"]
    exported_to_fixed = [inverse_path, "--inverse"]
    round_trips = {
        "Fixed to moving to fixed, by `apply`": (fixed_points, to_moving, to_fixed),
        "Moving to fixed to moving, by `apply`": (moving_points, to_fixed, to_moving),
        "Moving to fixed by the exported inverse field, then to moving": (moving_points, exported_to_fixed, to_moving),
        "Fixed to moving, then to fixed by the exported inverse field": (fixed_points, to_moving, exported_to_fixed),
    }
    input_path, intermediate_path, output_path = (work_directory / f"points_{index}.csv" for index in range(3))
    for title, (points, first_transform, second_transform) in round_trips.items():
        np.savetxt(input_path, points, "%.6f", ",", header="r,a,s", comments="")
        run_voxwarp("apply", input_path, *first_transform, "-o", intermediate_path, "--overwrite")
        run_voxwarp("apply", intermediate_path, *second_transform, "-o", output_path, "--overwrite")
        errors_mm = np.linalg.norm(np.loadtxt(output_path, delimiter=",", skiprows=1) - points, axis=1)
        yield [title, f"mean {errors_mm.mean():.2g} mm, 99.9th percentile {np.percentile(errors_mm, 99.9):.2g} mm", ""]


def measure_image_commands(options, pair, result_directory, work_directory):
    """Yield the times of `apply` and `evaluate` on one brain."""
    moving = pair[1].image
    output = work_directory / "moved.nii.gz"
    yield format_timing_row(
        "`apply`, a 1 mm brain, file to file; ANTsPy",
        time_call(lambda: voxwarp.apply(moving, result_directory, output, overwrite=True)),
        time_peer(options, "resample_with_ants", moving, result_directory, output, repeat_count=2),
    )
    arguments_by_command = {
        "apply": [moving, result_directory, "-o", output, "--overwrite"],
        "evaluate": [result_directory, "--labels", *(subject.labels for subject in pair)],
    }
    for command, arguments in arguments_by_command.items():
        seconds = run_voxwarp(command, *arguments).seconds
        yield format_timing_row(f"`{command}` on that brain, the whole command", seconds)


def measure_series(options, work_directory):
    """Return the row of `apply` on a 4-D series."""
    bold = nib.load(options.data.get_raw_head("niivue_register_fmri"))
    result_directory = work_directory / "bold_result"
    voxwarp.register(bold, options.data.get_raw_head("niivue_register_T1_head_ext2")).save(result_directory)
    volume_count = 2 if options.quick else 200
    volumes = np.asanyarray(bold.dataobj)[..., None].astype(np.int16) + np.arange(volume_count, dtype=np.int16)
    series_path = work_directory / "series.nii.gz"
    nib.Nifti1Image(volumes, bold.affine).to_filename(series_path)
    output = work_directory / "moved_series.nii.gz"
    return format_timing_row(
        f"`apply`, {volume_count} volumes of {'×'.join(map(str, bold.shape))}; ANTsPy",
        time_call(lambda: voxwarp.apply(series_path, result_directory, output, force=True), repeat_count=1),
        time_peer(options, "resample_with_ants", series_path, result_directory, output),
    )


def measure_label_scores(options, fixed, moved, work_directory):
    """Return the row of `evaluate` on two label maps in memory, with its largest difference from SimpleITK."""
    scores_by_label = voxwarp.evaluate(labels=(fixed, moved))["labels"]
    seconds = time_call(lambda: voxwarp.evaluate(labels=(fixed, moved)))
    title = f"`evaluate`, {len(scores_by_label)} labels"
    if not options.peer_python:
        return format_timing_row(title, seconds)
    input_path, output_path = work_directory / "label_maps.npz", work_directory / "scores.npy"
    np.savez(input_path, fixed=fixed.array[0], moved=moved.array[0], labels=list(map(int, scores_by_label)))
    peer_seconds = time_peer(options, "score_arrays_with_sitk", input_path, output_path)
    scores = np.array([[scores["dice"], scores["hd95_mm"]] for scores in scores_by_label.values()], float)
    difference = np.nanmax(np.abs(np.load(output_path) - scores))
    return format_timing_row(f"{title}; a SimpleITK loop, equal to {difference:.0e}", seconds, peer_seconds)


def measure_operations(options, work_directory):
    """Yield the rows of the table."""
    pair = options.data.select_pairs("miccai2012")[0]
    result = voxwarp.register(*(subject.image for subject in pair))
    result_directory = work_directory / "result"
    result.save(result_directory)
    yield from measure_round_trips(pair, result_directory, work_directory)
    yield format_timing_row("Computing the inverse field", time_call(lambda: result.inverse.on(result.moving_grid)))
    yield from measure_image_commands(options, pair, result_directory, work_directory)
    yield measure_series(options, work_directory)
    yield measure_label_scores(
        options, voxwarp.read_labels(pair[0].labels), result.apply(pair[1].labels), work_directory
    )


def main(arguments=None):
    options = parse_options(create_parser(__doc__, ["miccai2012", "raw_heads"], "antspyx and SimpleITK"), arguments)
    with tempfile.TemporaryDirectory() as directory:
        report_table(options, "results", ["Case", "voxwarp", "Peer"], measure_operations(options, Path(directory)))


if __name__ == "__main__":
    main()
