"""Compare `voxwarp.nn` with the official `voxelmorph` package: the table `layers` of docs/benchmarks.md.

Each figure is measured in its own process, so that the peaks of memory are independent.
"""

import argparse
import time

import numpy as np
import torch
from command_line import create_parser, parse_options
from markdown_tables import report_table
from official import PaperNetwork, create_official_layers, create_official_step
from processes import run_python

import voxwarp
from voxwarp import nn
from voxwarp.training.optimizer import Optimizer

CASE_TITLES = {
    "warp": "Warp, forward and backward",
    "lncc": "LNCC, forward and backward",
    "inference": "The paper's network, inference",
    "step": "The paper's network, one training step with LNCC",
    "labels": "The same step with 35 labels",
    "pyramid": "The default network, one step with labels on the whole pair",
}
LABEL_CASES = ("labels", "pyramid")  # They have no peer: the official Dice would need 35 channels for each label map.
_FIELD_DOWNSAMPLING = 8  # The random field is drawn on a grid that is this much coarser than the images.
_MAX_REPEAT_COUNT = 8
_TIME_BUDGET_SECONDS = 12


class TensorPair:
    """The first oasis3d test pair, as (1, 1, X, Y, Z) tensors."""

    def __init__(self, data):
        subjects = data.select_pairs("oasis3d")[0]
        images = [voxwarp.read_image(subject.image) for subject in subjects]
        self.grid = images[0].grid
        self.fixed, self.moving = map(to_tensor, images)
        self.labels = [to_tensor(voxwarp.read_labels(subject.labels)) for subject in subjects]


def to_tensor(image):
    return torch.from_numpy(np.ascontiguousarray(image.data, np.float32))[None, None]


def create_workload(case, is_official, pair):
    """Return a function that runs `case` once, with voxwarp's layers or with the official ones."""
    fixed, moving = pair.fixed, pair.moving
    if case == "warp":
        warp = create_official_layers()[0] if is_official else nn.Warp()
        coarse_field = torch.randn(1, 3, *(size // _FIELD_DOWNSAMPLING for size in fixed.shape[2:])) / 3
        field = nn.functional.resize_field(coarse_field, fixed.shape[2:]).requires_grad_()
        return lambda: torch.autograd.grad(warp(moving, field), field, fixed)
    if case == "lncc":
        lncc = create_official_layers()[1] if is_official else nn.LocalCC()
        return lambda: torch.autograd.grad(lncc(fixed, moving.requires_grad_()).sum(), moving)
    if case == "inference":
        network = PaperNetwork() if is_official else nn.VoxelMorph()
        return torch.inference_mode()(lambda: network(fixed, moving))
    if is_official:
        return create_official_step(fixed, moving)
    network = nn.Pyramid.for_grid(pair.grid) if case == "pyramid" else nn.VoxelMorph()
    optimizer = Optimizer(network)
    labels = pair.labels if case in LABEL_CASES else None

    def take_step():
        loss = nn.RegistrationLoss()(fixed, moving, network(fixed, moving), labels)
        optimizer.step(optimizer.compute_gradient(loss), 1, 0)

    return take_step


def time_workload(case, is_official, options):
    """Return the shortest time of `case`. voxwarp runs at least twice, since its first call loads the kernels."""
    run_workload = create_workload(case, is_official, TensorPair(options.data))
    min_count = 1 if is_official else 2
    max_count = min_count if options.quick else _MAX_REPEAT_COUNT
    seconds = []
    while len(seconds) < min_count or (len(seconds) < max_count and sum(seconds) < _TIME_BUDGET_SECONDS):
        start = time.perf_counter()
        run_workload()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def compute_max_difference():
    """Return the largest difference from the official warp, MSE, LNCC, diffusion and Dice, in 2-D and 3-D."""
    import neurite

    differences = []
    for shape in [(40, 50), (20, 30, 25)]:
        warp, lncc, diffusion = create_official_layers()
        generator = torch.Generator().manual_seed(0)
        fixed, moving, field = (torch.rand(1, count, *shape, generator=generator) for count in (1, 1, len(shape)))
        label_maps = [(image * 4).floor() for image in (fixed, moving)]
        fixed_one_hot, moving_one_hot = (
            torch.cat([label_map == label for label in (1, 2, 3)], 1).float() for label_map in label_maps
        )
        # The official Dice squares its sums, so it equals the paper's (eq. 8) only for integer displacements.
        integer_field = (3 * field).round()
        official_dice = neurite.nn.modules.Dice()(fixed_one_hot, warp(moving_one_hot, integer_field).clamp(0, 1))
        values = [
            (nn.Warp()(moving, 3 * field), warp(moving, 3 * field)),
            (nn.MSE()(fixed, moving), neurite.nn.modules.MSE()(fixed, moving)),
            (nn.LocalCC()(fixed, moving), -lncc(fixed, moving)),
            (nn.Diffusion()(field), diffusion(field)),
            (nn.LabelDice()(*label_maps, integer_field), -official_dice),
        ]
        differences += [(actual - expected).abs().max().item() for actual, expected in values]
    return max(differences)


def run_worker(options, case, is_official=False, environment=None):
    """Run this script on one case in a new process. Return the figure that it prints, and its peak GiB."""
    arguments = [__file__, options.data.path, "--worker", case, *(["--quick"] if options.quick else [])]
    if is_official:
        measurement = run_python(*arguments, "--official", python=options.peer_python)
    else:
        measurement = run_python(*arguments, environment=environment)
    return float(measurement.output_lines[-1]), measurement.peak_gib


def format_cost(seconds, peak_gib):
    """Return the table cell of a time and a peak of memory."""
    return f"{seconds:.3g} s, {peak_gib:.1f} GiB"


def measure_cases(options):
    """Yield the rows of the table."""
    for case, title in CASE_TITLES.items():
        seconds, peak_gib = run_worker(options, case)
        peer_cells = ["", ""]
        if options.peer_python and case not in LABEL_CASES:
            peer_seconds, peer_peak_gib = run_worker(options, case, is_official=True)
            peer_cells = [format_cost(peer_seconds, peer_peak_gib), f"{peer_seconds / seconds:.1f}×"]
        yield [title, format_cost(seconds, peak_gib), *peer_cells]
    cost = format_cost(*run_worker(options, "pyramid", environment={"GOMP_SPINCOUNT": "10000"}))
    yield ["The same with `GOMP_SPINCOUNT=10000`, which the commands set", cost, "", ""]
    if options.peer_python:
        difference, _ = run_worker(options, "difference", is_official=True)
        yield ["Largest difference in the values of the warp and the losses", f"{difference:.0e}", "", ""]


def main(arguments=None):
    parser = create_parser(__doc__, ["oasis3d"], "voxwarp and voxelmorph")
    parser.add_argument("--worker", choices=[*CASE_TITLES, "difference"], help=argparse.SUPPRESS)
    parser.add_argument("--official", action="store_true", help=argparse.SUPPRESS)
    options = parse_options(parser, arguments)
    if options.worker == "difference":
        print(compute_max_difference())
    elif options.worker:
        print(time_workload(options.worker, options.official, options))
    else:
        report_table(options, "layers", ["Case", "voxwarp", "Official", "Speed-up"], measure_cases(options))


if __name__ == "__main__":
    main()
