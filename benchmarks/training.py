"""Train through the command line, and score held-out pairs: the table `training` of docs/benchmarks.md."""

import csv
import tempfile
from pathlib import Path
from typing import NamedTuple

from command_line import create_parser, parse_options
from itk_scores import average_scores, score_field
from markdown_tables import report_table
from processes import run_voxwarp


class TrainingRun(NamedTuple):
    """The data and the compute budget of one model."""

    dataset_name: str
    uses_labels: bool
    minutes: float
    thread_count: int

    @property
    def title(self):
        cores = "1 core" if self.thread_count == 1 else f"{self.thread_count} cores"
        return f"{'with' if self.uses_labels else 'no'} labels, {self.minutes:g} minutes on {cores}"


RUNS = [
    TrainingRun("hippocampus", uses_labels=True, minutes=5, thread_count=2),
    TrainingRun("oasis2d", uses_labels=True, minutes=5, thread_count=2),
    TrainingRun("oasis2d", uses_labels=False, minutes=5, thread_count=1),
    TrainingRun("lpba40", uses_labels=True, minutes=60, thread_count=1),
]
QUICK_RUNS = [run for run in RUNS if run.dataset_name == "oasis2d"]


def train_model(run, subjects, model_path, is_quick):
    """Train the model of `run` on `subjects`. A quick run takes one step."""
    flags = ["--threads", run.thread_count, *(["--steps", 1] if is_quick else ["--minutes", run.minutes])]
    if run.uses_labels:
        flags += ["--labels", subjects[0].labels.parent]
    run_voxwarp("train", *(subject.image for subject in subjects), "-o", model_path, *flags)


def read_step_count(model_path):
    """Return the last step in the training log beside the model."""
    return list(csv.DictReader(model_path.with_suffix(".csv").read_text().splitlines()))[-1]["step"]


def score_pairs(pairs, flags, result_directory):
    """Return the cells of the mean Dice, folding and SD log J of `register` with `flags`."""
    pair_scores = []
    for pair in pairs:
        run_voxwarp("register", *(subject.image for subject in pair), "-o", result_directory, "--overwrite", *flags)
        pair_scores.append(score_field(pair, result_directory / "warp.nii.gz"))
    scores = average_scores(pair_scores)
    return [f"{scores.dice:.4f}", f"{scores.folded_percent:.4f}", f"{scores.sd_log_j:.2f}"]


def measure_runs(options, work_directory):
    """Yield a row for each run, after a row without a model for each data set."""
    result_directory = work_directory / "result"
    for run in QUICK_RUNS if options.quick else RUNS:
        training_subjects, pairs = options.data.split_dataset(run.dataset_name)
        model_name = f"{run.dataset_name}{'_labels' if run.uses_labels else ''}.safetensors"
        model_path = (options.keep or work_directory) / model_name
        if not model_path.exists():
            train_model(run, training_subjects, model_path, options.quick)
        if run.uses_labels:
            yield [run.dataset_name, "no model", "", *score_pairs(pairs, ["--model", "none"], result_directory)]
        cells = score_pairs(pairs, ["--model", model_path], result_directory)
        yield [run.dataset_name, run.title, read_step_count(model_path), *cells]


def main(arguments=None):
    parser = create_parser(__doc__, ["hippocampus", "oasis2d", "lpba40"])
    parser.add_argument("--keep", type=Path, help="a directory for the models; those in it are not trained again")
    options = parse_options(parser, arguments)
    if options.quick and options.keep:
        parser.error("--keep cannot be combined with --quick, since a full run would reuse the one-step models")
    with tempfile.TemporaryDirectory() as directory:
        header = ["Data set", "Training", "Steps", "Dice", "Folded %", "SD log J"]
        report_table(options, "training", header, measure_runs(options, Path(directory)))


if __name__ == "__main__":
    main()
