"""The GPU path beside FireANTs and the official `voxelmorph`, on oasis3d. Prints the tables of docs/gpu.md.

The peers need `pip install voxelmorph SimpleITK` and `pip install --no-deps fireants`.
"""

import argparse
import cProfile
import gc
import pstats
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from official import create_official_step

import voxwarp
from voxwarp import nn
from voxwarp.kernels.devices import get_backend
from voxwarp.nn.convolution import enable_mixed_precision
from voxwarp.training.optimizer import Optimizer

PAIRS = [("0455", "0456"), ("0456", "0457"), ("0457", "0001")]
SCORE_FORMAT = "{dice:.4f} | {folded_percent:.4f} | {sd_log_j:.3f}"


class Pair:
    """Two images and their label maps, on the host and as (1, 1, X, Y, Z) tensors on `device`."""

    def __init__(self, directory, names, device):
        self.images = [voxwarp.read_image(directory / f"images/{name}.nii.gz") for name in names]
        self.labels = [voxwarp.read_labels(directory / f"labels/{name}.nii.gz") for name in names]
        self.image_tensors, self.label_tensors = (
            [torch.from_numpy(np.ascontiguousarray(image.data, np.float32))[None, None].to(device) for image in images]
            for images in (self.images, self.labels)
        )

    def register(self, model):
        fixed, moving = self.images
        return voxwarp.register_tensors(
            *self.image_tensors, fixed_affine=fixed.affine, moving_affine=moving.affine, model=model
        )

    def score_field(self, field):
        transform = nn.to_transform(field, *(image.grid for image in self.images))
        return voxwarp.evaluate(transform, labels=self.labels, device="cpu")


def time_call(function):
    """Return the seconds that `function` takes, including the GPU work that it queues."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def time_warm_calls(function, repeat_count):
    function()
    return [time_call(function) for _ in range(repeat_count)]


def format_times(seconds):
    """Return the median and the range, in milliseconds."""
    return f"{1000 * statistics.median(seconds):.1f} ({1000 * min(seconds):.1f} to {1000 * max(seconds):.1f})"


def format_mean_scores(scores):
    names = ("dice", "folded_percent", "sd_log_j")
    return SCORE_FORMAT.format(**{name: np.mean([score[name] for score in scores]) for name in names})


def create_fireants_call(pair):
    """Return a function that runs FireANTs' greedy registration, with no linear stage, and gives the voxel field."""
    import SimpleITK as sitk
    from fireants.io.image import BatchedImages, Image
    from fireants.registration.greedy import GreedyRegistration

    fixed = pair.image_tensors[0]
    arrays = [tensor[0, 0].cpu().numpy() for tensor in pair.image_tensors]
    images = [BatchedImages([Image(sitk.GetImageFromArray(array), device=fixed.device)]) for array in arrays]
    settings = {"cc_kernel_size": 5, "optimizer_lr": 0.5, "smooth_grad_sigma": 1.0, "smooth_warp_sigma": 0.25}
    indices = torch.from_numpy(np.indices(fixed.shape[2:], np.float32)).to(fixed.device)
    last_index = indices[:, -1:, -1:, -1:]

    def register():
        registration = GreedyRegistration([4, 2, 1], [100, 50, 10], *images, progress_bar=False, **settings)
        registration.optimize()
        normalized = registration.get_warped_coordinates(*images).detach().flip(-1).movedim(-1, 1)
        return (normalized + 1) / 2 * last_index - indices

    return register


def benchmark_registration(pairs, repeat_count):
    print("| Method | Milliseconds | First call, s | Dice | Folded % | SD log J | Dice on the CPU | Spread, voxels |")
    for title, model in (("No model", None), ("Brain model", voxwarp.load_model("brain"))):
        first_seconds = time_call(partial(pairs[0].register, model))
        seconds = [value for pair in pairs for value in time_warm_calls(partial(pair.register, model), repeat_count)]
        fields = [pair.register(model) for pair in pairs]
        spread = max(
            float((pair.register(model) - field).abs().max()) for pair, field in zip(pairs, fields, strict=True)
        )
        scores = format_mean_scores(list(map(Pair.score_field, pairs, fields)))
        cpu_results = [voxwarp.register(*pair.images, labels=pair.labels, model=model, device="cpu") for pair in pairs]
        cpu_dice = np.mean([result.summary["dice"]["after"] for result in cpu_results])
        print(f"| {title} | {format_times(seconds)} | {first_seconds:.1f} | {scores} | {cpu_dice:.4f} | {spread:.2g} |")


def benchmark_fireants(pairs, repeat_count):
    calls = list(map(create_fireants_call, pairs))
    first_seconds = time_call(calls[0])
    seconds = [time_call(call) for call in calls for _ in range(min(repeat_count, 2))]
    scores = format_mean_scores([pair.score_field(call()) for pair, call in zip(pairs, calls, strict=True)])
    print(f"| FireANTs | {format_times(seconds)} | {first_seconds:.1f} | {scores} | | |")


def create_training_step(fixed, moving, labels=None):
    """Return a function that takes one step of the paper's network as `train` does, on the whole pair."""
    backend = get_backend(fixed.device)
    network = nn.VoxelMorph().to(fixed.device)
    optimizer = Optimizer(network, backend)
    loss = nn.RegistrationLoss(label_count=None if labels is None else int(max(map(torch.max, labels))) + 1)

    @backend.capture_graph
    def compute_gradient():
        with enable_mixed_precision(fixed.device):
            field = network(fixed, moving)
        return optimizer.compute_gradient(loss(fixed, moving, field, labels))

    return lambda: optimizer.step(compute_gradient(), 1, 0)


def measure_step(create_step, pair, labels, repeat_count):
    """Return the seconds of each step, and the peak of allocated GPU memory in GiB."""
    time_call(create_step(*pair.image_tensors, labels))  # cuDNN's search for algorithms must not count as memory.
    gc.collect()
    is_gpu = pair.image_tensors[0].is_cuda
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    idle_bytes = torch.cuda.memory_allocated()
    seconds = time_warm_calls(create_step(*pair.image_tensors, labels), repeat_count)
    return seconds, (torch.cuda.max_memory_allocated() - idle_bytes) / 2**30 if is_gpu else np.nan


def benchmark_training(pairs, repeat_count):
    print("| One step | voxwarp, ms | GiB | Official, ms | GiB | Speed |")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for title, labels in (("LNCC", None), ("With 35 labels", pairs[0].label_tensors)):
            seconds, peak = measure_step(create_training_step, pairs[0], labels, repeat_count)
            peer_seconds, peer_peak = measure_step(create_official_step, pairs[0], labels, repeat_count)
            speedup = statistics.median(peer_seconds) / statistics.median(seconds)
            cells = [title, format_times(seconds), f"{peak:.1f}", format_times(peer_seconds), f"{peer_peak:.1f}"]
            print(f"| {' | '.join(cells)} | {speedup:.1f}× |")


def print_kernel_profile(function, row_count=25):
    """Print the GPU kernels in which one call of `function` spends most time."""
    with torch.profiler.profile() as profile:
        time_call(function)
    kernels = [event for event in profile.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: -event.device_time_total)
    total_ms = sum(event.device_time_total for event in kernels) / 1000
    print(f"{total_ms:.1f} ms in {sum(event.count for event in kernels)} kernels")
    for event in kernels[:row_count]:
        print(f"{event.device_time_total / 1000:8.2f} ms {event.count:5} {event.key[:150]}")


def profile_registration(pairs, repeat_count):
    for model in (None, voxwarp.load_model("brain")):
        register = partial(pairs[0].register, model)
        register()
        with cProfile.Profile() as profile:
            time_warm_calls(register, repeat_count)
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(70)
        print_kernel_profile(register)


SECTIONS = {
    "registration": benchmark_registration,
    "fireants": benchmark_fireants,
    "training": benchmark_training,
    "profile": profile_registration,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory that contains oasis3d/")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=["registration", "fireants", "training"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    pairs = [Pair(options.data / "oasis3d", names, options.device) for names in PAIRS]
    print(torch.cuda.get_device_name() if options.device != "cpu" else "CPU", "with PyTorch", torch.__version__)
    for section in options.sections:
        SECTIONS[section](pairs, options.repeats)


if __name__ == "__main__":
    main()
