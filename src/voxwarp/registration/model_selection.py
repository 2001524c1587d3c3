"""Selecting the models to try on a pair. The first test is geometric, so other anatomy never loads a network."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import safetensors

from voxwarp.errors import warn
from voxwarp.geometry.alignment import compute_mean_extent
from voxwarp.geometry.base import Transform
from voxwarp.geometry.transform import Dense
from voxwarp.io.bundled import AUTO_MODEL, BUNDLED_MODELS
from voxwarp.kernels.backend import FloatArray
from voxwarp.models.schema import HEADER_KEY, DomainCheck, ModelHeader
from voxwarp.preprocessing.pyramid import TISSUE_THRESHOLD, ImagePyramid
from voxwarp.registration.config import RegistrationConfig

if TYPE_CHECKING:
    from voxwarp.models.model import Model

_MAX_AIR_HU = -500  # An image with a lower background is a CT, and the bundled models are for MR.
_SAMPLES_ACROSS = 32  # For the shape of the tissue


def is_worth_using(model: "Model", fixed: ImagePyramid, config: RegistrationConfig) -> bool:
    """Return False, with a warning, if the network would worsen the result and the caller does not insist on it."""
    model.space.check_dimensions(fixed)
    if model.beats_baseline or config.refine is False:
        return True
    warn(
        f"{model.name}: is no better than no model, as it did not improve its validation pairs, so its network "
        "is not used. Train it for longer, or pass `refine=False` for the network's own field."
    )
    return False


def iterate_automatic_models(
    fixed: ImagePyramid, moving: ImagePyramid, config: RegistrationConfig, initial: Transform | None
) -> Iterator["Model"]:
    """Yield the bundled models that `model="auto"` may use. Each still has to recognise the anatomy."""
    # A network is not symmetric, and cannot continue or confine a deformation.
    if config.model != AUTO_MODEL or config.same_subject or config.restrict or isinstance(initial, Dense):
        return
    for name in BUNDLED_MODELS:
        domain = _read_domain(name)
        if domain and _is_plausible(fixed, domain) and _is_plausible(moving, domain):
            yield _load_shared_model(name)


def _is_plausible(image: ImagePyramid, domain: DomainCheck) -> bool:
    """Return whether `image` is an MR image whose tissue has the size of the domain's anatomy."""
    if image.grid.ndim != len(domain.diameter_ranges_mm) or image.intensity_range[0] < _MAX_AIR_HU:
        return False
    diameters = compute_tissue_diameters(image)
    lower_bounds, upper_bounds = np.transpose(domain.diameter_ranges_mm)
    return bool(((lower_bounds <= diameters) & (diameters <= upper_bounds)).all())


def compute_tissue_diameters(image: ImagePyramid) -> FloatArray:
    """Return the diameters in mm, shortest first, of the solid ellipsoid with the second moments of the tissue."""
    bounds = image.foreground_bounds
    grid = bounds.with_spacing(np.maximum(bounds.spacing, compute_mean_extent(bounds) / _SAMPLES_ACROSS))
    samples = image.backend.to_host(image.finest_level.resample(grid, image.backend).volume)
    points = grid.to_world(np.argwhere(samples[0].T > TISSUE_THRESHOLD))
    ndim = grid.ndim
    if len(points) <= ndim:
        return np.zeros(ndim)
    variances = np.linalg.eigvalsh(np.cov(points.T))[-ndim:]
    return 2 * np.sqrt((ndim + 2) * variances.clip(0))


@cache
def _read_domain(name: str) -> DomainCheck | None:
    with safetensors.safe_open(BUNDLED_MODELS[name], "np") as file:
        return msgspec.json.decode(file.metadata()[HEADER_KEY], type=ModelHeader).domain


@cache  # One instance serves all pairs, so that the encoding of a study's fixed image is reused.
def _load_shared_model(name: str) -> "Model":
    from voxwarp.models.serialization import load_bundled_model

    return load_bundled_model(name)
