"""The Triton kernels behind autograd and the optimiser: on a GPU if there is one, and otherwise interpreted."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from phantoms import compute_mean_error_mm, make_grid, make_head_phantom, make_smooth_deformation
from tensors import has_fused_backward, make_noise_tensor

import voxwarp
from voxwarp import nn
from voxwarp.geometry.grid import build_affine
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels import cpu, reference
from voxwarp.kernels.backend import IDENTITY_MAP, BoundaryMode, SamplingMap
from voxwarp.nn import functional
from voxwarp.optimization.deformable import DeformableObjective, bind_similarity_term, optimize_deformation
from voxwarp.optimization.schedule import LevelSchedule
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.similarity.registry import METRICS

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
network_types = pytest.mark.parametrize("network_type", [nn.Pyramid, nn.VoxelMorph])


def to_labels(image):
    return (2 * image[:, :1]).abs().floor().detach()


def upsample_integrated_field(field):
    return functional.resize_field(functional.integrate(field, 1), tuple(size + 3 for size in field.shape[2:]))


LAYERS = {
    "warp": lambda fixed, moving, field: functional.warp(fixed, field),
    "warp_edge": lambda fixed, moving, field: functional.warp(fixed, field, "edge"),
    "integrate_and_resize": lambda fixed, moving, field: upsample_integrated_field(field),
    "central_difference": lambda fixed, moving, field: functional.central_difference(fixed, 1),
    "local_cc": lambda fixed, moving, field: functional.local_cc(fixed, moving, field[:, :1].abs(), 5),
    "mse": lambda fixed, moving, field: functional.mse(fixed, moving),
    "diffusion": lambda fixed, moving, field: functional.diffusion(field),
    "label_dice": lambda fixed, moving, field: functional.label_dice(to_labels(fixed), to_labels(moving), field),
}


def make_perturbed_network(network_type, ndim):
    """Return a seeded network whose last layers, which start at zero, give a field."""
    torch.manual_seed(0)
    network = network_type(ndim)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize("shape", [(6, 9, 19), (11, 21)])
@pytest.mark.parametrize("layer_name", LAYERS)
def test_layer_matches_its_reference_in_value_and_gradient(triton, monkeypatch, shape, layer_name):
    monkeypatch.setattr("voxwarp.nn.autograd.get_gradient_backend", lambda tensor: triton)
    results = []
    for dtype, device in ((torch.float32, triton.device), (torch.float64, "cpu")):
        inputs = [
            make_noise_tensor(2, channel_count, *shape, seed=seed).to(device, dtype).requires_grad_()
            for seed, channel_count in enumerate((2, 2, len(shape)))
        ]
        output = LAYERS[layer_name](*inputs)
        assert has_fused_backward(output) == (dtype == torch.float32)
        output_gradient = make_noise_tensor(output.numel(), seed=9).view(output.shape).to(output)
        results.append([output, *torch.autograd.grad(output, inputs, output_gradient, materialize_grads=True)])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual.detach().cpu(), expected.detach(), atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("metric_name", ["cc", "mi"])
def test_deformable_iterations_match_the_cpu(triton, monkeypatch, metric_name):
    """On a GPU, this level is replayed as a graph."""
    monkeypatch.setattr("voxwarp.kernels.gpu.launch.BLOCK", 256 if HAS_GPU else 16384)
    grid = make_grid((20, 24, 18), 6)
    images = [make_head_phantom(grid, make_smooth_deformation(size))[0] for size in (4, 0)]
    schedule = [LevelSchedule(shrink_factor=1, iteration_count=6, window_radius=2, update_sigma=1, field_sigma=1)]
    initial = AffineAndField(grid, None, Affine(np.eye(4)))
    fields = []
    for backend in (triton, cpu):
        fixed, moving = (preprocess_image(image, None, backend) for image in images)
        objective = DeformableObjective(bind_similarity_term(fixed, moving, METRICS[metric_name], initial))
        fields.append(backend.to_host(optimize_deformation(objective, initial, schedule, 6).field))
    actual, expected = fields
    assert np.abs(expected).max() > 0.3
    assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("boundary", [BoundaryMode.ZERO, BoundaryMode.EDGE])
@pytest.mark.parametrize("displacement", [np.nan, np.inf, -1e30])
def test_no_displacement_reads_or_writes_out_of_bounds(triton, displacement, boundary):
    """The source lies between two guard channels, which would show in the result or be modified."""
    guarded = triton.zeros((3, 3, 4, 5)) + torch.nan
    source = guarded[1:2].fill_(1)
    field = triton.zeros((3, 3, 4, 5)) + displacement
    moved = triton.empty(source.shape)
    triton.warp(source, field, IDENTITY_MAP, boundary, moved)
    assert moved.isfinite().all()
    guarded_gradient = triton.zeros(guarded.shape)
    triton.accumulate_warp_source_gradient(field, IDENTITY_MAP, boundary, source, guarded_gradient[1:2])
    assert not guarded_gradient[::2].any()


@pytest.mark.slow
def test_every_kernel_compiles_for_an_h100(triton):
    """The interpreter accepts much that the compiler rejects."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parents[1] / "support/compile_triton.py"
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert process.stdout == "never compiled: []\n", process.stderr[-3000:]


@network_types
def test_mixed_precision_gives_a_float32_field_near_the_exact_one(network_type):
    device = "cuda" if HAS_GPU else "cpu"
    grid = make_grid((48, 56), 2.5)
    phantoms = [make_head_phantom(grid, make_smooth_deformation(size, flat=True))[0] for size in (0, 3)]
    images = [torch.tensor(phantom.data, device=device)[None, None] for phantom in phantoms]
    network = make_perturbed_network(network_type, 2).to(device)
    expected = network(*images)
    with torch.autocast(device, torch.bfloat16):
        field = network(*images)
        loss = nn.RegistrationLoss()(*images, field)
    assert field.dtype == loss.dtype == torch.float32
    assert 0 < (field - expected).abs().mean() < 0.05 * expected.abs().mean()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, list(network.parameters())))


@needs_gpu
@network_types
@pytest.mark.parametrize("shape", [(40, 52), (20, 36, 28)])
def test_network_on_gpu_matches_cpu_in_value_and_gradient(network_type, shape):
    network = make_perturbed_network(network_type, len(shape)).double()
    images = torch.rand(2, 1, 1, *shape, dtype=torch.float64)
    results = []
    for device in ("cuda", "cpu"):
        field = network.to(device)(*images.to(device))
        results.append([field, *torch.autograd.grad(field.square().sum(), list(network.parameters()))])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"metric": "mind"}, {"same_subject": True}])
def test_registration_on_gpu_matches_cpu(pair, options):
    actual, expected = (voxwarp.register(pair.fixed, pair.moving, device=name, **options) for name in ("cuda", "cpu"))
    assert actual.summary["found"]["device"].startswith("cuda")
    assert compute_mean_error_mm(actual.transform, expected.transform, voxwarp.read_image(pair.fixed)) < 0.1


@needs_gpu
def test_captured_graph_follows_its_arguments_and_keeps_its_constants(triton):
    evaluate = triton.capture_graph(lambda x, power: x**power * reference.get_constant([3.0], x))
    ones = triton.zeros((4,)) + 1
    results = [evaluate(ones * base, power) for base, power in ((1, 2), (1, 3), (2, 2), (2, 3))]
    for index in range(5000):  # Evict the constant from its cache.
        reference.get_constant([-index], ones)
    results.append(evaluate(ones * 3, 2))
    assert [float(result[0]) for result in results] == [3, 3, 12, 24, 27]


@needs_gpu
def test_captured_graph_follows_its_sampling_map(triton):
    ramp = triton.to_device(np.arange(8).reshape(1, 1, 1, 8))
    moved = triton.empty((1, 1, 1, 1))
    sample_ramp = triton.capture_graph(lambda mapping: triton.warp(ramp, None, mapping, BoundaryMode.EDGE, moved))
    for shift in (1.5, 4.25, 2):
        sample_ramp(SamplingMap.from_matrix(build_affine(np.eye(3), (0, 0, shift))))
        assert float(moved) == shift


@needs_gpu
@pytest.mark.filterwarnings("ignore::voxwarp.InputWarning")  # So short a run may be no better than no model.
def test_model_trained_on_gpu_runs_on_cpu_and_in_a_gpu_study(cohort, tmp_path):
    model = tmp_path / "model.safetensors"
    images = cohort / "images"
    voxwarp.train(images, model, labels=cohort / "labels", steps=60, device="cuda")
    assert voxwarp.register(*sorted(images.iterdir())[:2], model=model, refine=False, device="cpu").verdict == "ok"
    atlas = cohort / "atlas_images.nii.gz"
    study = voxwarp.batch(atlas, images, tmp_path / "study", model=model, refine=False, device="cuda")
    assert [row.verdict for row in study.rows] == ["ok"] * 6
