"""Training from label maps alone."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from phantoms import make_grid, make_head_phantom, make_smooth_deformation, save_image

import voxwarp
from voxwarp import Image, LabelMap
from voxwarp.nn import VoxelMorph
from voxwarp.training.trainer import Trainer

GRID = make_grid((56, 64), 2.2)


def make_label_map(seed, grid=GRID):
    return make_head_phantom(grid, make_smooth_deformation(4, seed, flat=True))[1]


def make_random_contrast(labels, seed):
    intensities = np.random.default_rng(seed).permutation(np.linspace(0.2, 1, 15))
    return Image(intensities[labels.data // 10] * (labels.data > 0), labels.grid)


@pytest.fixture(scope="module")
def map_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("maps")
    for seed in range(6):
        save_image(make_label_map(seed), directory / f"{seed}.nii.gz")
    return directory


@pytest.fixture(scope="module")
def model_path(map_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "model.safetensors"
    voxwarp.train(map_directory, path, synthesize=True, steps=350, validation=0)
    return path


@pytest.mark.slow
def test_model_is_not_discarded_for_its_refinement_on_synthetic_pairs(model_path):
    assert voxwarp.load_model(model_path).beats_baseline


@pytest.fixture(scope="module")
def summaries(model_path):
    """The summaries of four new pairs, each image of which has its own contrast, by method."""
    model = voxwarp.load_model(model_path)
    methods = {
        "affine": {"transform": "affine"},
        "network": {"model": model, "refine": False},
        "default": {"model": model},
    }
    summaries = {name: [] for name in methods}
    for seeds in np.arange(8).reshape(-1, 2):
        labels = [make_label_map(20 + seed) for seed in seeds]
        images = list(map(make_random_contrast, labels, seeds))
        for name, options in methods.items():
            summaries[name].append(voxwarp.register(*images, labels=labels, **options).summary)
    return summaries


def compute_mean_dice(summaries):
    return np.mean([summary["dice"]["after"] for summary in summaries])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no better than none")
class TestSyntheticModel:
    """The bounds on Dice leave a margin for the seed."""

    def test_network_improves_on_affine_for_unseen_contrasts(self, summaries):
        assert compute_mean_dice(summaries["network"]) > compute_mean_dice(summaries["affine"]) + 0.2

    def test_model_stores_the_label_value_of_each_class(self, model_path):
        assert voxwarp.load_model(model_path).class_labels == tuple(np.unique(make_label_map(0).data))

    def test_network_field_rarely_folds(self, summaries):
        assert np.mean([summary["folded_percent"] for summary in summaries["network"]]) < 0.05

    def test_default_refinement_improves_on_affine_for_unseen_contrasts(self, summaries):
        assert compute_mean_dice(summaries["default"]) > compute_mean_dice(summaries["affine"]) + 0.12

    def test_run_leaves_no_base_images(self, model_path):
        assert {path.name for path in model_path.parent.iterdir()} == {"model.safetensors", "model.html", "model.csv"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no better than none")
def test_stored_prior_is_no_finer_than_the_stored_reference(tmp_path):
    """An array that is interpolated from n samples along an axis has a rank of at most n along that axis."""
    grid = make_grid((112, 128), 1.1)
    paths = [save_image(make_label_map(seed, grid), tmp_path / f"{seed}.nii") for seed in range(2)]
    space = voxwarp.train(paths, tmp_path / "model.safetensors", synthesize=True, steps=1).space
    prior = safetensors.numpy.load_file(tmp_path / "model.safetensors")["network.atlas"].astype(float)
    reference_sizes = np.ceil(space.grid.extent / space.reference.grid.spacing)
    for axis, reference_size in ((1, reference_sizes[1]), (2, reference_sizes[0])):
        matrix = np.moveaxis(prior, axis, 0).reshape(prior.shape[axis], -1)
        rank = np.linalg.matrix_rank(matrix, rtol=np.finfo(np.float16).eps)  # The file is in float16.
        assert 2 < rank <= reference_size < len(matrix)


@pytest.mark.slow
def test_3d_patches_on_a_cpu_keep_one_voxel_count_throughout_a_run(tmp_path, monkeypatch):
    """Allocations of varying sizes fragment the heap, so that memory would grow with each step."""
    step_count = 6
    shapes = []

    def record_shape(network, fixed, moving):
        shapes.append(tuple(fixed.shape[2:]))
        if len(shapes) == step_count:
            raise KeyboardInterrupt
        return torch.zeros(1, 3, *shapes[-1]) * network.flow.bias.sum()

    monkeypatch.setattr(VoxelMorph, "forward", record_shape)
    monkeypatch.setattr(Trainer, "_run_initial_validation", lambda trainer: None)
    monkeypatch.setattr(Trainer, "_validate_model", lambda trainer: None)
    # The maps exceed the longest side of a patch, so that no side is clipped.
    labels = np.kron(np.arange(1, 9).reshape(2, 2, 2), np.ones((50, 50, 50))).astype(np.int16)
    paths = [save_image(LabelMap(labels, make_grid(labels.shape, 1)), tmp_path / f"{name}.nii") for name in "ab"]
    options = {"network": "voxelmorph", "aligned": True, "batch": 1, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        voxwarp.train(paths, tmp_path / "model.safetensors", synthesize=True, steps=step_count, **options)
    assert len({tuple(sorted(shape)) for shape in shapes}) == 1
    assert len(set(shapes)) > 1
    assert np.prod(shapes[0]) < labels.size


def test_texture_trains_the_papers_network_without_storing_its_file_name(run_cli, map_directory, tmp_path):
    texture = save_image(make_head_phantom(GRID)[0], tmp_path / "real.nii")
    arguments = ["--synthesize", map_directory, "--texture", texture, "--network", "voxelmorph", "--steps", 2]
    assert run_cli("train", *arguments, "-o", tmp_path / "model.safetensors")[0] == 0
    assert b"real.nii" not in (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["{}", "--synthesize", "{}"], "Omit IMAGES"),
        (["--synthesize", "{}", "--labels", "{}"], "Leave out --labels"),
        (["{}", "--texture", "mni152"], "Add --synthesize"),
    ],
)
def test_conflicting_options_are_rejected(run_failing_command, map_directory, tmp_path, arguments, expected):
    arguments = [argument.format(map_directory) for argument in arguments]
    assert expected in run_failing_command("train", *arguments, "-o", tmp_path / "model.safetensors")


def test_intensity_images_are_rejected_as_label_maps(run_failing_command, tmp_path):
    for name in "ab":
        save_image(Image(np.rint(make_head_phantom(GRID)[0].data * 4000), GRID), tmp_path / f"{name}.nii")
    message = run_failing_command("train", "--synthesize", tmp_path, "-o", tmp_path / "model.safetensors")
    assert "label maps, not intensity images" in message
