"""Compare registration with and without the bundled model, through the command line: the tables of docs/brain.md."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from command_line import create_parser, parse_options
from degradations import remap_contrast, simulate_thick_slices
from itk_scores import average_scores, score_field
from markdown_tables import report_table
from processes import run_voxwarp
from subjects import TEST_PAIRS

import voxwarp
from voxwarp.models.serialization import save_model


class Case(NamedTuple):
    """The test pairs of a data set, on which the first `method_count` methods are measured."""

    title: str
    dataset_name: str
    method_count: int
    degrade_fixed: Callable | None = None
    degrade_moving: Callable | None = None


CASES = [
    Case("oasis3d", "oasis3d", 4),
    Case("lpba40", "lpba40", 2),
    Case("miccai2012", "miccai2012", 2),
    Case("mindboggle_oasis20", "mindboggle_oasis20", 2),
    Case("oasis3d, moving contrast remapped", "oasis3d", 2, None, remap_contrast),
    Case("oasis3d, moving in 5 mm slices", "oasis3d", 2, None, simulate_thick_slices),
    Case("oasis3d, both in 5 mm slices", "oasis3d", 2, simulate_thick_slices, simulate_thick_slices),
]
QUICK_CASES = [CASES[0], CASES[-1]]  # All methods, and degraded images
AXIAL_RANGE_MM = (-20, 60)  # Of the template, which thick-slice images cover


def build_methods(model_name, work_directory):
    """Return the title and the flags of each method. The last uses a copy of the model without the feature term."""
    model = voxwarp.load_model(model_name)
    refinement = msgspec.structs.replace(model.refinement, feature_weight=0)
    copy_path = work_directory / "without_features.safetensors"
    save_model(replace(model, refinement=refinement), copy_path)
    return [
        ("`--model none`", ["--model", "none"]),
        ("default", [] if model_name == "brain" else ["--model", model_name]),
        (f"`--model {model_name} --no-refine`", ["--model", model_name, "--no-refine"]),
        ("refined on intensities alone", ["--model", copy_path]),
    ]


def prepare_image(subject, degrade, path):
    """Return the path of the subject's image or, with a function `degrade`, of a degraded copy written to `path`."""
    if degrade is None:
        return subject.image
    voxwarp.write_image(degrade(voxwarp.read_image(subject.image)), path, overwrite=True)
    return path


def measure_pair(case, pair, flags, work_directory):
    """Return the scores, the seconds and the peak GiB of one registration."""
    fixed = prepare_image(pair[0], case.degrade_fixed, work_directory / "fixed.nii.gz")
    moving = prepare_image(pair[1], case.degrade_moving, work_directory / "moving.nii.gz")
    result_directory = work_directory / "result"
    seconds, peak_gib, _ = run_voxwarp("register", fixed, moving, "-o", result_directory, "--overwrite", *flags)
    field_path = result_directory / "warp.nii.gz"
    if case.degrade_fixed:  # The field is scored on the original grid of the label map.
        field_path = work_directory / "warp.nii"
        voxwarp.convert(result_directory, field_path, reference=pair[0].labels, overwrite=True)
    return score_field(pair, field_path), seconds, peak_gib


def measure_accuracy(data, methods, work_directory):
    """Yield a row for each case and method."""
    for case in QUICK_CASES if data.is_quick else CASES:
        for method_title, flags in methods[: case.method_count]:
            results = [measure_pair(case, pair, flags, work_directory) for pair in data.select_pairs(case.dataset_name)]
            pair_scores, seconds, peaks_gib = zip(*results, strict=True)
            print("Dice of each pair:", *(f"{scores.dice:.4f}" for scores in pair_scores), file=sys.stderr)
            scores = average_scores(pair_scores)
            yield [
                case.title,
                method_title,
                f"{scores.dice:.4f}",
                f"{scores.folded_percent:.4f}",
                f"{scores.sd_log_j:.3f}",
                f"{np.mean(seconds):.1f}",
                f"{np.mean(peaks_gib):.2f}",
            ]


def register_images(fixed, moving, flags, work_directory):
    """Return the result of one `register` command, and its seconds."""
    directory = work_directory / "result"
    seconds = run_voxwarp("register", fixed, moving, "-o", directory, "--overwrite", *flags).seconds
    return voxwarp.load_result(directory), seconds


def measure_consistency(data, methods, work_directory):
    """Yield a row for each contrast of one visit: how far its transform to the template is from the T1's."""
    if data.is_quick:
        template_path, t1, *others = (subject.image for subject in data.select_subjects("oasis3d", None, 3))
    else:
        template_path = "mni152"
        t1, *others = (
            next(data.path.glob(f"clinical_heads/images/*_{name}.nii.gz")) for name in ("T1W", "T2W", "FLAIR")
        )
    template = voxwarp.read_image(template_path)
    points = template.grid.to_world(2 * np.argwhere(template.data[::2, ::2, ::2] > 0))
    points = points[(points[:, 2] >= AXIAL_RANGE_MM[0]) & (points[:, 2] <= AXIAL_RANGE_MM[1])]
    rigid_transforms = [
        register_images(t1, path, ["--transform", "rigid"], work_directory)[0].transform for path in others
    ]
    for method_title, flags in methods:
        t1_points = register_images(template_path, t1, flags, work_directory)[0].transform(points)
        for path, rigid_transform in zip(others, rigid_transforms, strict=True):
            result, seconds = register_images(template_path, path, flags, work_directory)
            distance = np.linalg.norm(result.transform(points) - rigid_transform(t1_points), axis=1).mean()
            yield [
                method_title,
                path.name.split(".")[0].split("_")[-1],
                f"{distance:.2f}",
                f"{result.summary['folded_percent']:.4f}",
                f"{result.summary['sd_log_j']:.3f}",
                result.verdict,
                f"{seconds:.1f}",
            ]


def main(arguments=None):
    parser = create_parser(__doc__, [*TEST_PAIRS, "clinical_heads"])
    parser.add_argument("--model", default="brain", help="a model file to measure instead of the bundled model")
    options = parse_options(parser, arguments)
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        methods = build_methods(options.model, work_directory)
        if not options.quick:  # A first run compiles the kernels.
            run_voxwarp("demo", "-o", work_directory / "demo")
        header = ["Pairs", "Method", "Dice", "Folded %", "SD log J", "Seconds", "Peak GiB"]
        report_table(options, "accuracy", header, measure_accuracy(options.data, methods, work_directory), "brain.md")
        header = ["Method", "Image", "Distance, mm", "Folded %", "SD log J", "Verdict", "Seconds"]
        rows = measure_consistency(options.data, methods[:2], work_directory)
        report_table(options, "consistency", header, rows, "brain.md")


if __name__ == "__main__":
    main()
