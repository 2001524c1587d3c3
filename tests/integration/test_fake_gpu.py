"""The GPU path on a fake device: its results, and what is transferred between it and the host."""

import dataclasses

import numpy as np
import pytest
import torch
from fake_device import FakeDevice, FakeDeviceBackend, FakeDeviceTensor
from numpy.testing import assert_allclose
from phantoms import compute_mean_error_mm, make_affine, make_grid, make_head_phantom, make_smooth_deformation

import voxwarp
from voxwarp import Affine
from voxwarp.kernels import devices, reference
from voxwarp.models.refinement import RefinementConfig
from voxwarp.optimization import bfgs, global_search, metric_selection, schedule
from voxwarp.runtime.threads import limit_threads
from voxwarp.training.trainer import Trainer

DEVICES = ("cuda", "cpu")


@pytest.fixture
def fake_gpu(monkeypatch):
    """Makes `cuda` the fake device, which runs the reference implementations."""
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))
    monkeypatch.setattr(devices, "get_gpu_backend", lambda name: FakeDeviceBackend("meta"))
    # Each operation of the fake device passes through Python, so both devices get few iterations.
    probe_schedule = [dataclasses.replace(metric_selection._PROBE_SCHEDULE[0], iteration_count=2)]
    list_rotations = global_search._list_rotations
    monkeypatch.setitem(schedule._PRESET_LEVELS, "default", schedule._build_levels((4, 4, 4))[1:])
    monkeypatch.setattr(metric_selection, "_PROBE_SCHEDULE", probe_schedule)
    monkeypatch.setattr(bfgs, "_MAX_ITERATIONS", 3)
    monkeypatch.setattr(global_search, "_list_rotations", lambda grid: list_rotations(grid)[:3])
    with limit_threads(1), FakeDevice() as device:
        monkeypatch.setattr(FakeDeviceBackend, "capture_graph", device.capture_graph)
        yield device
    reference._constant.cache_clear()


def make_moved_phantom(grid, degrees):
    affine = Affine(make_affine(degrees, (4, 0, 0)))
    deformation = make_smooth_deformation(flat=grid.ndim == 2)
    return make_head_phantom(grid, lambda points: affine(deformation(points)))


@pytest.fixture(scope="module")
def slices():
    """The image and the label map of a fixed and of a moving slice."""
    return make_moved_phantom(make_grid((56, 64), 2.2), (0, 0, 10)), make_head_phantom(make_grid((60, 58), 2.3))


def run_on_host(function):
    """Return `function`, run without the fake device."""

    def call_function(*arguments):
        with torch.utils._python_dispatch._disable_current_modes():
            return function(*arguments)

    return call_function


def test_registration_transfers_only_its_inputs_and_results(fake_gpu, monkeypatch):
    grid = make_grid((22, 26, 20), 5.5)
    fixed, moving = make_moved_phantom(grid, (0, 5, 10))[0], make_head_phantom(grid)[0]
    # The statistics must use coarser levels than the image, or their transfers would look like the image's.
    monkeypatch.setattr("voxwarp.similarity.pair_statistics._MAX_VOXELS_ACROSS", {3: 11})
    monkeypatch.setattr(schedule, "_MAX_AFFINE_VOXELS", {"default": 2000, "fast": 2000})
    actual, expected = (voxwarp.register(fixed, moving, device=device) for device in DEVICES)
    assert compute_mean_error_mm(actual.transform, expected.transform, fixed) < 0.1
    assert compute_mean_error_mm(actual.transform, actual.transform.linear, fixed) > 0.1
    assert actual.summary["sd_log_j"] == pytest.approx(expected.summary["sd_log_j"], abs=0.01)
    assert isinstance(actual.transform.volume, np.ndarray)
    # Both normalised images and the original moving image are uploaded. The moved image and the field are downloaded.
    assert [size / grid.size for size in fake_gpu.upload_sizes if size > grid.size / 2] == [1, 1, 1]
    assert [size / grid.size for size in fake_gpu.download_sizes if size > grid.size / 2] == [1, 3]


def test_all_hypotheses_compete_on_the_device(fake_gpu, slices, monkeypatch):
    monkeypatch.setattr("voxwarp.optimization.alignment_competition._CONVINCING_SIMILARITY", 1)
    (fixed, _), (moving, _) = slices
    inverted = voxwarp.Image((1.3 - moving.data) * (moving.data > 0), moving.grid)
    actual, expected = (
        voxwarp.register(fixed, inverted, device=name).summary["found"]["hypotheses"] for name in DEVICES
    )
    assert "headers, discrete search" in [hypothesis["name"] for hypothesis in actual]
    assert [item["score"] for item in actual[:4]] == pytest.approx([item["score"] for item in expected[:4]], abs=0.03)


@pytest.mark.parametrize("options", [{"metric": "mind"}, {"metric": "mi", "aligned": True}, {"same_subject": True}])
def test_other_methods_match_the_cpu_in_replayable_iterations(fake_gpu, slices, options):
    (fixed, _), (moving, mask) = slices
    actual, expected = (voxwarp.register(fixed, moving, moving_mask=mask, device=name, **options) for name in DEVICES)
    assert compute_mean_error_mm(actual.transform, expected.transform, fixed) < 0.3


def test_operations_on_a_result_run_on_the_device_and_match_the_cpu(fake_gpu, slices, tmp_path):
    (fixed, fixed_labels), (moving, moving_labels) = slices
    result = voxwarp.register(fixed, moving)

    def run_operations(device):
        path = tmp_path / f"{device}.npz"
        voxwarp.convert([result, result.inverse], path, "voxelmorph", source=moving, reference=moving, device=device)
        yield np.load(path)["vol"]
        yield voxwarp.apply(fixed, result, inverse=True, interpolation="cubic", device=device)
        yield voxwarp.jacobian(result, device=device)
        scores = voxwarp.evaluate(result, labels=(fixed_labels, moving_labels), device=device)
        yield [scores[name] for name in ("dice", "hd95_mm", "sd_log_j")]

    for actual, expected in zip(*map(run_operations, DEVICES), strict=True):
        assert fake_gpu.calls
        fake_gpu.calls.clear()
        assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*unfinished model")
@pytest.mark.parametrize("kind", ["pyramid", "voxelmorph", "synthetic"])
def test_training_steps_never_synchronise_and_the_model_loads_on_a_cpu(fake_gpu, cohort, tmp_path, monkeypatch, kind):
    compute_gradient = Trainer._compute_batch_gradient
    synchronization_counts = []

    def record_step(trainer):
        sampler = trainer.sampler
        for index in trainer.job.split.training_indices:  # Each image is uploaded when it is first used.
            level = sampler.get_synthesizer(index).base_image if kind == "synthetic" else trainer.dataset[index].level
            assert isinstance(level.volume, FakeDeviceTensor)
        synchronization_counts.append(len(fake_gpu.synchronizations))
        return compute_gradient(trainer)

    monkeypatch.setattr(Trainer, "_compute_batch_gradient", record_step)
    monkeypatch.setattr("voxwarp.training.trainer.export_finished_model", lambda *arguments: None)
    monkeypatch.setattr("voxwarp.training.trainer._VALIDATION_COUNT", 1)
    monkeypatch.setattr("voxwarp.training.trainer._CHECKPOINT_INTERVAL_SECONDS", 1e9)
    monkeypatch.setattr("voxwarp.training.validation._MAX_PAIR_COUNT", 1)
    monkeypatch.setattr("voxwarp.training.api.load_model", lambda path: None)  # No model was exported.
    path = tmp_path / "model.safetensors"
    if kind == "synthetic":
        voxwarp.train(cohort / "labels", path, synthesize=True, steps=3, device="cuda")
    else:
        voxwarp.train(cohort / "images", path, labels=cohort / "labels", network=kind, steps=3, device="cuda")
    assert len(synchronization_counts) == 3
    assert fake_gpu.synchronizations[synchronization_counts[0] : synchronization_counts[-1]] == []

    model = voxwarp.load_model(path)
    assert model.network.device == "cpu"
    refinement = RefinementConfig(regularize_residual_only=True, feature_weight=1)
    model = dataclasses.replace(model, refinement=refinement, training={})
    paths = sorted((cohort / "images").iterdir())[:2]
    actual, expected = (voxwarp.register(*paths, model=model, aligned=True, device=name).transform for name in DEVICES)
    assert compute_mean_error_mm(actual, expected, voxwarp.read_image(paths[0])) < 0.1


def test_out_of_memory_gives_one_line_and_no_output(fake_gpu, run_failing_command, pair, tmp_path, monkeypatch):
    def fail_allocation(self, shape):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(FakeDeviceBackend, "empty", fail_allocation)
    message = run_failing_command("register", pair.fixed, pair.moving, "-o", tmp_path / "out", "--device", "CUDA:0")
    assert "--device cpu" in message
    assert not (tmp_path / "out").exists()


def test_index_beyond_the_visible_gpus_is_rejected(fake_gpu, run_failing_command, pair, tmp_path):
    message = run_failing_command("register", pair.fixed, pair.moving, "-o", tmp_path / "out", "--device", "cuda:1")
    assert "only 1 GPU" in message
