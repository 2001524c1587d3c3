"""Repeat the paper's experiments with its network and losses: the figure and the table of docs/paper.md."""

import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from command_line import create_parser, parse_options
from markdown_tables import DOCS_DIRECTORY, report_table
from matplotlib.figure import Figure

import voxwarp
from voxwarp import nn
from voxwarp.evaluation.overlap import compute_dice
from voxwarp.evaluation.regularity import compute_regularity
from voxwarp.nn.modules import PAPER_WEIGHTS
from voxwarp.runtime.threads import limit_threads

METRICS = ("cc", "mse")
METHOD_TITLES = ["Network", "Network, then pair optimisation", "Pair optimisation alone"]
# Label values of oasis2d
_HIPPOCAMPI = (11, 22)
_TISSUE_CLASSES = [(0,), (1, 14), (2, 15), (3, 4, 9, 16, 17)]  # Background, white matter, cortex and ventricles
# The label maps that supervise training, as functions of the full label map
LABEL_SUBSETS = {
    "one": lambda labels: labels * np.isin(labels, _HIPPOCAMPI),
    "half": lambda labels: labels * (labels % 2),
    "all": lambda labels: labels,
    "coarse": lambda labels: np.select([np.isin(labels, values) for values in _TISSUE_CLASSES], range(4), default=4),
}


class Sweep(NamedTuple):
    """The values that the experiments vary: the metric on lpba40, and the others on oasis2d."""

    unsupervised_metrics_3d: tuple[str, ...]
    smoothness_factors: tuple[float, ...]  # Multiples of the paper's λ
    label_weight_factors: tuple[float, ...]  # Multiples of the paper's γ
    training_set_sizes: tuple[int, ...]


FULL_SWEEP = Sweep(METRICS, (0, 0.3, 1, 3), (1, 10), (10, 100))
QUICK_SWEEP = Sweep((), (1,), (1,), ())


@dataclass(frozen=True)
class Experiment:
    """The training configuration of one model."""

    dataset_name: str = "oasis2d"
    metric: str = "cc"
    smoothness: float = 1
    training_set_size: int = 0  # 0 selects all training subjects.
    label_subset: str = ""  # A key of `LABEL_SUBSETS`, or empty for unsupervised training
    label_weight: float = 0

    @property
    def includes_pair_optimization(self):
        return self == Experiment(smoothness=self.smoothness)


def list_experiments(sweep):
    """Return the experiments of `sweep`, and one supervised experiment in 3-D."""
    return [
        *(Experiment("lpba40", metric) for metric in sweep.unsupervised_metrics_3d),
        Experiment("lpba40", "mse", label_subset="all", label_weight=10),
        *(Experiment(metric=metric, smoothness=factor) for metric in METRICS for factor in sweep.smoothness_factors),
        *(Experiment(training_set_size=size) for size in sweep.training_set_sizes),
        *(
            Experiment(metric="mse", label_subset=subset, label_weight=factor)
            for subset in LABEL_SUBSETS
            for factor in sweep.label_weight_factors
        ),
    ]


def score_transform(transform, label_maps):
    """Return the mean Dice, the percentage of folded voxels and SD log J."""
    regularity = compute_regularity(transform.to_affine_and_field(), label_maps[0].array[0] > 0)
    [dice_by_label] = compute_dice(*label_maps, [transform])
    return [np.mean(list(dice_by_label.values())), regularity.folded_percent, regularity.sd_log_j]


def optimize_pair(experiment, images, predicted):
    """Return the transforms that minimise the training loss on one pair (eq. 2), from `predicted` and from zero."""
    tensors = [torch.from_numpy(np.ascontiguousarray(image.data[..., 0]))[None, None] for image in images]
    loss = nn.RegistrationLoss(experiment.metric, experiment.smoothness * PAPER_WEIGHTS[experiment.metric][0])
    # From (3, Z, Y, X) with the components z, y, x to (1, 2, X, Y) with the components x, y
    initial_field = torch.from_numpy(predicted.to_affine_and_field().field[:0:-1, 0].transpose(0, 2, 1).copy())[None]
    fields = [nn.optimize_pair(*tensors, loss, start=start) for start in (initial_field, None)]
    return [nn.to_transform(field, images[0].grid) for field in fields]


def train_model(experiment, subjects, options, directory):
    """Train the paper's network on `subjects`, and return the model."""
    labels_directory = directory / "labels" if experiment.label_subset else None
    if labels_directory:
        for subject in subjects:
            labels = voxwarp.read_labels(subject.labels)
            subset = voxwarp.LabelMap(LABEL_SUBSETS[experiment.label_subset](labels.data), labels.grid)
            voxwarp.write_image(subset, labels_directory / f"{subject.name}.nii", overwrite=True)
    is_2d = experiment.dataset_name == "oasis2d"
    return voxwarp.train(
        [subject.image for subject in subjects],
        directory / "model.safetensors",
        labels=labels_directory,
        network="voxelmorph",
        metric=experiment.metric,
        smoothness=experiment.smoothness,
        label_weight=experiment.label_weight,
        aligned=True,
        validation=0,
        steps=options.steps if is_2d else options.steps_3d,
        spacing=None if is_2d else options.spacing_3d,
        threads=1,
        overwrite=True,
    )


def run_experiment(experiment, options):
    """Return the mean scores of each method on the held-out pairs. They are cached in the work directory."""
    directory = options.work / "_".join(map(str, astuple(experiment)))
    scores_path = directory / "scores.json"
    if not scores_path.exists():
        subjects, pairs = options.data.split_dataset(experiment.dataset_name)
        model = train_model(experiment, subjects[: experiment.training_set_size or None], options, directory)
        pair_scores = []
        for pair in pairs:
            images = [voxwarp.read_image(subject.image) for subject in pair]
            label_maps = [voxwarp.read_labels(subject.labels) for subject in pair]
            transforms = [voxwarp.register(*images, model=model, aligned=True, refine=False, threads=1).transform]
            if experiment.includes_pair_optimization:
                with limit_threads(1):
                    transforms += optimize_pair(experiment, images, transforms[0])
            pair_scores.append([score_transform(transform, label_maps) for transform in transforms])
        scores_path.write_text(json.dumps(np.mean(pair_scores, 0).tolist()))
    return json.loads(scores_path.read_text())


def run_experiments(experiments, options):
    """Return the scores of each experiment. Up to `options.jobs` of them run concurrently, on one thread each."""
    run = partial(run_experiment, options=options)
    if options.jobs == 1:
        return {experiment: run(experiment) for experiment in experiments}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        return dict(zip(experiments, pool.map(run, experiments), strict=True))


def draw_figure(scores_by_experiment, sweep, subject_count):
    """Return the figure of Dice against λ, the training set size and γ, and with pair optimisation."""

    def plot_dice(axes, label, x_values, experiments, method_index=0):
        dice = [scores_by_experiment[experiment][method_index][0] for experiment in experiments]
        axes.plot([f"{value:g}" for value in x_values], dice, "o-", label=label)

    figure = Figure(figsize=(14, 3.3), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True)
    for metric in METRICS:
        experiments = [Experiment(metric=metric, smoothness=factor) for factor in sweep.smoothness_factors]
        plot_dice(panels[0], metric.upper(), sweep.smoothness_factors, experiments)
    experiments = [Experiment(training_set_size=size) for size in (*sweep.training_set_sizes, 0)]
    plot_dice(panels[1], "CC", (*sweep.training_set_sizes, subject_count), experiments)
    for subset in LABEL_SUBSETS:
        factors = sweep.label_weight_factors
        experiments = [Experiment(metric="mse", label_subset=subset, label_weight=factor) for factor in factors]
        plot_dice(panels[2], subset, (0, *factors), [Experiment(metric="mse"), *experiments])
    experiments = [Experiment(smoothness=factor) for factor in sweep.smoothness_factors]
    for method_index, title in enumerate(METHOD_TITLES):
        plot_dice(panels[3], title, sweep.smoothness_factors, experiments, method_index)
    x_labels = ["λ / the paper's", "Training images", "γ / the paper's (MSE)", "λ (CC)"]
    for panel, x_label in zip(panels, x_labels, strict=True):
        panel.set_xlabel(x_label)
        panel.legend(frameon=False)
    panels[0].set_ylabel("Dice on oasis2d, all structures")
    return figure


def format_experiment_row(experiment, method_scores):
    """Return the table row of one experiment."""
    cells = [f"{dice:.3f}, {folded_percent:.1f}%, {sd_log_j:.2f}" for dice, folded_percent, sd_log_j in method_scores]
    return [
        experiment.dataset_name,
        experiment.metric.upper(),
        f"{experiment.smoothness:g}",
        experiment.training_set_size or "all",
        f"{experiment.label_subset}, {experiment.label_weight:g}" if experiment.label_subset else "",
        *cells,
        *[""] * (len(METHOD_TITLES) - len(cells)),
    ]


def main(arguments=None):
    parser = create_parser(__doc__, ["oasis2d", "lpba40"])
    parser.add_argument("work", type=Path, help="a directory for the models and the figure; finished runs are reused")
    parser.add_argument("--steps", type=int, default=500, help="the number of training steps in 2-D")
    parser.add_argument("--steps-3d", type=int, default=120, help="the number of training steps in 3-D")
    parser.add_argument("--spacing-3d", type=float, default=3, help="the voxel size in mm of training in 3-D")
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent experiments")
    options = parse_options(parser, arguments)
    if options.quick:
        options.steps = options.steps_3d = 1
        options.work /= "quick"  # A full run must not reuse these scores.
    sweep = QUICK_SWEEP if options.quick else FULL_SWEEP
    scores_by_experiment = run_experiments(list_experiments(sweep), options)
    training_subjects, _ = options.data.split_dataset("oasis2d")
    figure_path = options.work / "paper.png"
    draw_figure(scores_by_experiment, sweep, len(training_subjects)).savefig(figure_path, dpi=90)
    if options.publish:
        shutil.copy(figure_path, DOCS_DIRECTORY)
    header = ["Data set", "Metric", "λ ×", "Training images", "Labels, γ ×", *METHOD_TITLES]
    rows = [format_experiment_row(experiment, scores) for experiment, scores in scores_by_experiment.items()]
    report_table(options, "paper", header, rows, "paper.md")


if __name__ == "__main__":
    main()
