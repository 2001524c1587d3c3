"""Training, from directories of raw images to a model that `register` uses."""

import csv
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from fine_tuning import fine_tune_and_check_weights
from phantoms import (
    compute_voxel_centres,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
    save_image,
)

import voxwarp
from voxwarp import Affine, Image, InputError, InputWarning
from voxwarp.errors import ExecutionError
from voxwarp.nn import RegistrationLoss
from voxwarp.training.optimizer import Optimizer
from voxwarp.training.validation_case import ValidationCase

ignore_untrained_warning = pytest.mark.filterwarnings("ignore:.*(did not improve|no better than none)")


def write_subject(directory, index, is_2d):
    """Write an image and a label map whose size, spacing, orientation, position and intensity depend on `index`."""
    rng = np.random.default_rng(index)
    deformation = make_smooth_deformation(4, index, is_2d)
    matrix = make_affine([0, 0, rng.uniform(-15, 15)], [*rng.uniform(-30, 30, 2), 0])
    inverse = Affine(np.linalg.inv(matrix))
    spacing = rng.uniform(2.4, 2.8) * np.array([1, 1, 1] if is_2d else [1.6, 1.6, 3.5]) * [(-1) ** index, 1, 1]
    grid = make_grid(tuple((135 / np.abs(spacing)).astype(int))[: 2 if is_2d else 3], spacing, centre=matrix[:3, 3])
    image, labels = make_head_phantom(grid, lambda points: deformation(inverse(points)))
    save_image(Image(image.data * 10.0 ** (index % 4), grid), directory / f"images/s{index:02}_0000.nii.gz")
    save_image(labels, directory / f"labels/s{index:02}_seg.nii")


def write_dataset(directory, subject_count, is_2d):
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(subject_count):
        write_subject(directory, index, is_2d)
    return directory


def read_weights(path):
    return torch.cat(
        [torch.tensor(array).flatten() for array in voxwarp.load_model(path).network.get_weights().values()]
    )


def read_log(model_path):
    return list(csv.DictReader(model_path.with_suffix(".csv").read_text().splitlines()))


def build_command(dataset, output, steps, *options):
    arguments = ["train", dataset / "images", "--labels", dataset / "labels", "--steps", steps, "-o", output, *options]
    return list(map(str, arguments))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("dataset"), 12, is_2d=True)


@pytest.fixture(scope="module")
def model_path(dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "<b>model.safetensors"
    validation = ["s10_0000", "s11_0000.nii.gz"]
    voxwarp.train(dataset / "images", path, labels=dataset / "labels", steps=300, validation=validation)
    return path


@pytest.fixture(scope="module")
def summaries(dataset, model_path):
    """The summaries of the held-out pair, by method."""
    images = [dataset / f"images/s{index}_0000.nii.gz" for index in (10, 11)]
    labels = [dataset / f"labels/s{index}_seg.nii" for index in (10, 11)]
    methods = {
        "affine": {"transform": "affine"},
        "network": {"model": model_path, "refine": False},
        "default": {"model": model_path},
    }
    return {name: voxwarp.register(*images, labels=labels, **options).summary for name, options in methods.items()}


@pytest.mark.slow
class TestTrainedModel:
    def test_network_improves_on_affine_for_held_out_images(self, summaries):
        assert summaries["network"]["dice"]["after"] > summaries["affine"]["dice"]["after"] + 0.05

    def test_model_segments_a_held_out_image_with_its_training_labels(self, dataset, model_path):
        labels = voxwarp.segment(dataset / "images/s11_0000.nii.gz", model=model_path).labels
        assert voxwarp.evaluate(labels=(dataset / "labels/s11_seg.nii", labels))["dice"] > 0.6

    @ignore_untrained_warning
    def test_fine_tuning_without_labels_discards_the_label_values(self, dataset, model_path, tmp_path):
        model = voxwarp.train(dataset / "images", tmp_path / "tuned.safetensors", start_from=model_path, steps=1)
        assert model.class_labels == ()

    def test_network_field_rarely_folds(self, summaries):
        assert summaries["network"]["folded_percent"] < 0.05

    def test_default_refinement_keeps_the_accuracy_of_the_network(self, summaries):
        assert summaries["default"]["dice"]["after"] > summaries["network"]["dice"]["after"] - 0.02

    def test_run_leaves_only_the_model_the_report_and_the_log(self, model_path):
        assert sorted(path.suffix for path in model_path.parent.iterdir()) == [".csv", ".html", ".safetensors"]

    def test_log_has_a_row_for_each_tenth_of_the_run(self, model_path):
        assert [int(row["step"]) for row in read_log(model_path)] == list(range(0, 301, 30))

    def test_model_has_the_step_with_the_best_validation_dice(self, model_path):
        best_row = max(read_log(model_path), key=lambda row: float(row["validation_dice"]))
        assert voxwarp.load_model(model_path).training["step"] == int(best_row["step"])

    def test_training_record_has_the_stored_keys(self, model_path):
        training = voxwarp.load_model(model_path).training
        assert training.keys() >= {"settings", "step", "validation", "baseline"}
        assert (training["format_version"], training["scans"], training["finished"]) == (1, 10, True)
        assert isinstance(training["beats_baseline"], bool)

    def test_report_escapes_the_model_name(self, model_path):
        html = model_path.with_suffix(".html").read_text("utf-8")
        assert "&lt;b&gt;model" in html
        assert "<b>" not in html

    def test_report_shows_an_example(self, model_path):
        assert model_path.with_suffix(".html").read_text("utf-8").count("data:image") == 4

    def test_stored_reference_is_coarser_than_the_images(self, model_path):
        assert voxwarp.load_model(model_path).space.reference.grid.finest_spacing >= 2 * 2.4

    def test_model_file_has_no_input_file_name(self, model_path):
        assert not re.search(rb"s\d\d_(0000|seg)", model_path.read_bytes())

    def test_2d_model_rejects_3d_images(self, pair, model_path):
        with pytest.raises(InputError, match="model is 2-D"):
            voxwarp.register(pair.fixed, pair.moving, model=model_path)

    @ignore_untrained_warning
    def test_fine_tuning_continues_from_its_weights_and_grid(self, dataset, model_path, tmp_path):
        model = fine_tune_and_check_weights(dataset / "images", tmp_path / "model.safetensors", model_path)
        assert model.space.grid.matches(voxwarp.load_model(model_path).space.grid)

    def test_fine_tuning_never_replaces_its_start_model(self, dataset, model_path):
        with pytest.raises(InputError, match="is an input"):
            voxwarp.train(dataset / "images", model_path, start_from=model_path, steps=2, overwrite=True)


@ignore_untrained_warning
def test_stored_reference_equals_no_single_image(tmp_path):
    """Each image has its own bright disc, which an average over the images attenuates."""
    grid = make_grid((50, 56), 2.4)
    centres = np.array([[-22, -22, 0], [22, -22, 0], [-22, 22, 0], [22, 22, 0]])
    discs = np.linalg.norm(compute_voxel_centres(grid)[:, :, 0] - centres[:, None, None], axis=-1) < 14
    background = 0.4 * (make_head_phantom(grid)[0].data > 0)
    for index, disc in enumerate(discs):
        save_image(Image(background + 0.6 * disc, grid), tmp_path / f"{index}.nii")
    reference = voxwarp.train(tmp_path, tmp_path / "model.safetensors", steps=1, aligned=True).space.reference
    indices = np.rint(reference.grid.to_voxels(centres)).astype(int)
    assert reference.data[indices[:, 0], indices[:, 1]] == pytest.approx([0.4 + 0.6 / 4] * 4, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["--network voxelmorph --metric mse", "--spacing 5 --atlas {}/images/s00_0000.nii.gz"]
)
def test_partly_labelled_thick_slices_train_on_an_anisotropic_grid(run_cli, tmp_path, options):
    dataset = write_dataset(tmp_path, 4, is_2d=False)
    (dataset / "labels/s03_seg.nii").unlink()
    path = tmp_path / "model.safetensors"
    status, _, messages = run_cli(*build_command(dataset, path, 80, *options.format(dataset).split()))
    assert status == 0
    assert "4 images, 3 labelled" in messages
    spacing = voxwarp.load_model(path).space.grid.spacing
    assert spacing[2] > 1.6 * spacing[0]
    rows = read_log(path)
    assert float(rows[-1]["validation_dice"]) > float(rows[0]["validation_dice"])


@pytest.mark.slow
def test_killed_run_resumes_to_the_weights_of_an_uninterrupted_run(run_cli, run_failing_command, dataset, tmp_path):
    killed_path = tmp_path / "killed.safetensors"
    expected_path = tmp_path / "uninterrupted.safetensors"
    command = build_command(dataset, killed_path, 60, "--seed", 3)
    with subprocess.Popen([sys.executable, "-m", "voxwarp", *command], stderr=subprocess.PIPE, encoding="utf-8") as run:
        next(line for line in run.stderr if line.startswith("Step 12"))
        assert "another run" in run_failing_command(*command)
        run.kill()
    assert "Resuming from step" in run_cli(*command)[2]
    run_cli(*build_command(dataset, expected_path, 60, "--seed", 3, "--threads", 1))
    assert torch.equal(read_weights(killed_path), read_weights(expected_path))


@pytest.mark.slow
def test_two_processes_train_like_one_with_the_same_batch_size(run_cli, dataset, tmp_path):
    paths = [tmp_path / f"{name}.safetensors" for name in ("distributed", "single", "half_batch")]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "voxwarp"]
    subprocess.run([*launcher, *build_command(dataset, paths[0], 60, "--batch", 2)], check=True, timeout=200)
    run_cli(*build_command(dataset, paths[1], 60, "--batch", 2))
    run_cli(*build_command(dataset, paths[2], 60, "--batch", 1))
    distributed, single, half_batch = map(read_weights, paths)
    assert (single - distributed).norm() < 0.02 * (single - half_batch).norm()


@ignore_untrained_warning
def test_run_ends_shortly_before_its_minutes(dataset, tmp_path, monkeypatch):
    """The clock is simulated: only steps and scored registrations take time."""
    durations = []

    def set_duration(owner, method_name, seconds):
        method = getattr(owner, method_name)

        def call_method(*arguments):
            durations.append(seconds)
            return method(*arguments)

        monkeypatch.setattr(owner, method_name, call_method)

    set_duration(Optimizer, "step", 1.5)
    set_duration(ValidationCase, "compute_metrics", 0.2)
    monkeypatch.setattr(time, "perf_counter", lambda: float(sum(durations)))
    voxwarp.train(dataset / "images", tmp_path / "model.safetensors", minutes=1)
    assert 45 < sum(durations) <= 60


def test_non_finite_loss_stops_the_run_and_keeps_the_best_model(dataset, tmp_path, monkeypatch):
    compute_loss = RegistrationLoss.forward
    is_training_call = []

    def diverge_after_25_pairs(*arguments):
        is_training_call.append(torch.is_grad_enabled())
        return compute_loss(*arguments) * (float("nan") if sum(is_training_call) > 25 else 1)

    monkeypatch.setattr(RegistrationLoss, "forward", diverge_after_25_pairs)
    with pytest.raises(ExecutionError, match=r"not finite at step 13.*is kept"):
        voxwarp.train(dataset / "images", tmp_path / "model.safetensors", steps=100)
    with pytest.warns(InputWarning, match="unfinished model"):
        assert read_weights(tmp_path / "model.safetensors").isfinite().all()


def test_run_with_zero_learning_rate_warns_that_it_does_not_beat_the_baseline(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("voxwarp.training.trainer.LEARNING_RATES", (0, 0))
    with pytest.warns(InputWarning, match="no better than none"):
        voxwarp.train(dataset / "images", tmp_path / "model.safetensors", steps=2)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [(["labels"], "stray.nii: matches no image"), (["labels", "images"], "images/stray.nii: is corrupt")],
)
def test_invalid_file_is_reported_before_any_output(run_failing_command, dataset, tmp_path, directories, expected):
    copied_dataset = shutil.copytree(dataset, tmp_path / "dataset")
    for name in directories:
        (copied_dataset / name / "stray.nii").write_text("no image")
    assert expected in run_failing_command(*build_command(copied_dataset, tmp_path / "model.safetensors", 1))
    assert list(tmp_path.iterdir()) == [copied_dataset]
