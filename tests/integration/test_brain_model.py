"""The bundled brain model."""

import numpy as np
import pytest
from brains import IDENTITY, add_scalp, compute_mean_distance, deform_image, read_brain, sample_tissue_points, to_t2
from fine_tuning import fine_tune_and_check_weights
from phantoms import make_affine, make_grid, make_smooth_deformation, save_image
from scipy import ndimage

import voxwarp
from voxwarp import Affine, Image
from voxwarp.geometry.resample import resample
from voxwarp.io.bundled import BUNDLED_MODELS
from voxwarp.models.model import Model
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.registration import model_initialization, stages
from voxwarp.registration.config import RegistrationConfig
from voxwarp.runtime.progress import StageTimer


@pytest.fixture
def brain():
    return read_brain()


def make_deformed_t2(brain, deformation):
    return to_t2(deform_image(brain, deformation))


def test_model_file_is_small():
    assert BUNDLED_MODELS["brain"].stat().st_size < 10e6


def test_model_file_names_no_training_file():
    assert b".nii" not in BUNDLED_MODELS["brain"].read_bytes()[:100_000]


@pytest.mark.slow
def test_network_improves_on_the_affine_across_contrasts_and_refinement_on_the_network(brain):
    points = sample_tissue_points(brain)
    deformation = make_smooth_deformation(3, 1)
    t2 = make_deformed_t2(brain, deformation)
    errors = []
    for options in (
        {"transform": "affine", "model": None},
        {"model": "brain", "refine": False},
        {"model": "BRAIN", "refine": True},
    ):
        result = voxwarp.register(t2, brain, **options)
        assert result.summary["folded_percent"] == 0
        errors.append(compute_mean_distance(result.transform, deformation, points))
    affine_error, network_error, refined_error = errors
    assert refined_error < network_error < 0.75 * affine_error


def test_shading_is_not_taken_for_another_contrast(brain):
    shaded = Image(
        deform_image(brain, make_smooth_deformation(5, 1)).data * np.geomspace(0.2, 1, brain.data.shape[2]), brain.grid
    )
    assert voxwarp.register(shaded, brain, model="brain", refine=False).summary["found"]["metric_used"] == "cc"


def test_thick_slices_are_upsampled_for_refinement_only(brain, monkeypatch):
    thick = resample(brain, IDENTITY, brain.grid.with_spacing([2, 2, 6]))
    fitted_grids = []
    monkeypatch.setattr(
        stages.DeformableFit, "run", lambda _, state, __: fitted_grids.append(state.fixed.grid) or state
    )
    assert voxwarp.register(thick, brain, model="brain", refine=True).transform.grid.matches(thick.grid)
    assert fitted_grids[-1].spacing == pytest.approx([2, 2, 2], abs=0.05)


@pytest.mark.parametrize("order", [1, -1])
def test_image_that_is_not_a_brain_is_rejected(run_failing_command, brain, tmp_path, order):
    grid = make_grid((60, 60, 50), 4)
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=grid.shape), 3).clip(0)
    paths = save_image(brain, tmp_path / "brain.nii"), save_image(Image(blobs, grid), tmp_path / "blobs.nii")
    message = run_failing_command("register", *paths[::order], "--model", "brain", "-o", tmp_path / "result")
    assert "blobs.nii: does not look like a whole brain" in message


def test_cached_fixed_image_is_encoded_once(brain, monkeypatch):
    model = voxwarp.load_model("brain")
    fixed, moving = preprocess_image(brain), preprocess_image(brain)
    encoding = model.align_and_encode(fixed)
    encoded_images = []
    monkeypatch.setattr(Model, "encode_image", lambda _, image, *__: encoded_images.append(image) or encoding)
    cache = {}
    for _ in range(2):
        model_initialization.initialize_with_model(
            fixed, moving, RegistrationConfig(), model, StageTimer(), fixed_encodings=cache
        )
    assert (encoded_images.count(fixed), encoded_images.count(moving)) == (1, 2)


def test_one_subject_gets_a_stiff_field_without_the_networks(brain, monkeypatch):
    fits = []
    monkeypatch.setattr(stages.DeformableFit, "run", lambda fit, state, _: fits.append(fit) or state)
    truth = Affine(make_affine((4, -3, 5), (3, 2, -4)))
    result = voxwarp.register(deform_image(brain, truth), brain)
    assert [(fit.metric.name, fit.smoothness) for fit in fits] == [("cc", 4)]
    assert "network" not in result.summary["seconds"]
    assert compute_mean_distance(result.transform, truth, sample_tissue_points(brain)) < 0.5


def test_two_contrasts_of_one_subject_stay_rigid(brain):
    truth = Affine(make_affine((4, -3, 5), (3, 2, -4)))
    result = voxwarp.register(to_t2(deform_image(brain, truth)), brain)
    assert result.summary["sd_log_j"] < 0.01
    assert compute_mean_distance(result.transform, truth, sample_tissue_points(brain)) < 0.3


@pytest.fixture(scope="module")
def head():
    """A T2 head of another shape, the mask of its scalp, and the transform from it to the template."""
    deformation = make_smooth_deformation(5, 1)
    scaling = Affine(make_affine((5, 0, 0), scale=1.2))

    def truth(points):
        return deformation(scaling(points))

    return *add_scalp(to_t2(deform_image(read_brain(), truth))), truth


@pytest.mark.slow
def test_scalp_without_a_counterpart_is_not_deformed_more_than_the_brain(brain, head):
    image, is_scalp, truth = head
    result = voxwarp.register(image, brain)
    assert result.summary["found"]["skull_removed_from"] == "fixed"
    assert compute_mean_distance(result.transform, truth, image.grid.to_world(np.argwhere(is_scalp))) < 5
    assert np.abs(voxwarp.jacobian(result, log=True, nonlinear_only=True).data[is_scalp]).max() < 1


@pytest.mark.parametrize("model", ["auto", "brain", None])
def test_affine_fits_a_small_head_by_its_brain(brain, head, model):
    image, _, truth = head
    points = sample_tissue_points(deform_image(brain, truth))
    transform = voxwarp.register(brain, image, transform="affine", model=model).transform
    assert compute_mean_distance(transform.inverse, truth, points) < 6.5


def test_rigid_transform_with_the_model_is_rigid(brain, head):
    matrix = voxwarp.register(brain, head[0], transform="rigid", model="brain").transform.matrix[:3, :3]
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(3), atol=1e-6)


@pytest.mark.slow
def test_contrasts_of_a_clinical_visit_agree_in_template_space(data):
    t1, t2 = (data / f"clinical_heads/images/01_study1_{name}.nii.gz" for name in ("T1W", "T2W"))
    t1_to_t2 = voxwarp.register(t1, t2, transform="rigid").transform
    to_t1, to_t2 = (voxwarp.register("mni152", path).transform for path in (t1, t2))
    points = sample_tissue_points(read_brain())
    points = points[(points[:, 2] > -20) & (points[:, 2] < 60)]
    assert compute_mean_distance(lambda x: t1_to_t2(to_t1(x)), to_t2, points) < 1.8


def test_head_with_low_contrast_is_aligned_by_its_interior(data):
    t1, pd = (voxwarp.read_image(data / f"raw_heads/chris_{name}.nii.gz") for name in ("t1", "PD"))
    space = voxwarp.load_model("brain").space
    t1_to_pd = voxwarp.register(t1, pd, transform="rigid").transform
    points = sample_tissue_points(space.reference)
    t1_points, pd_points = (space.align_image(preprocess_image(image))(points) for image in (t1, pd))
    assert np.linalg.norm(t1_to_pd(t1_points) - pd_points, axis=1).mean() < 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::voxwarp.InputWarning")  # One step may not improve the model.
def test_model_can_be_fine_tuned(brain, tmp_path):
    for index in range(2):
        save_image(Image(brain.data, brain.grid.apply_affine(make_affine((index, 0, 0)))), tmp_path / f"{index}.nii")
    model = fine_tune_and_check_weights(tmp_path, tmp_path / "m.safetensors", "brain")
    assert model.domain is None  # The new training images may show any anatomy.
