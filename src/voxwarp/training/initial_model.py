"""The model with which a run starts: a new one, or one that is adapted from an existing model."""

from dataclasses import replace
from typing import cast

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid
from voxwarp.io.subjects import Subject
from voxwarp.models.input_space import PAPER_INTENSITY_SCALE
from voxwarp.models.model import Model
from voxwarp.models.refinement import RefinementConfig
from voxwarp.models.stored_names import get_network_name
from voxwarp.nn.networks import Pyramid, VoxelMorph, to_module
from voxwarp.training.config import NetworkName, TrainingConfig
from voxwarp.training.losses import MAX_CLASS_COUNT
from voxwarp.training.reference import build_input_space

_INITIAL_REFINEMENT = RefinementConfig(regularize_residual_only=True)  # Until validation selects one


def select_network_name(network: NetworkName | None, spacing: float | None, start_model: Model | None) -> NetworkName:
    """Return the architecture to train. `network` and `spacing` must not contradict `start_model`."""
    if start_model is None:
        return network or "pyramid"
    name = cast(NetworkName, get_network_name(start_model.network))
    if network not in (None, name) or spacing is not None:
        raise InputError(
            f"{start_model.name}: has its own network ({name}) and spacing. Leave out `network` and `spacing`."
        )
    return name


def build_initial_model(
    subjects: list[Subject], bounds: list[Grid], structure_count: int, config: TrainingConfig, start_model: Model | None
) -> Model:
    """Return the model for the training `subjects`, whose foregrounds are `bounds`. Weights use PyTorch's RNG."""
    if start_model is None:
        return _build_new_model(subjects, bounds, structure_count, config)
    network = to_module(start_model.network)
    if start_model.space.reference is None:
        return _add_reference(replace(start_model, network=network), subjects, bounds, config.aligned)
    if structure_count and network.has_segmentation_head and structure_count + 1 != network.settings["class_count"]:
        network.reset_segmentation_head(min(structure_count + 1, MAX_CLASS_COUNT))
    return replace(start_model, network=network, refinement=_INITIAL_REFINEMENT, domain=None, class_labels=())


def _build_new_model(
    subjects: list[Subject], bounds: list[Grid], structure_count: int, config: TrainingConfig
) -> Model:
    spacing = config.spacing
    if spacing is None and config.synthesize:  # Synthetic training uses patches, so it needs no coarser grid.
        spacing = float(np.median([grid.finest_spacing for grid in bounds]))
    if config.network_name == "voxelmorph":
        space = build_input_space(subjects, bounds, spacing, config.aligned, PAPER_INTENSITY_SCALE)
        return Model(VoxelMorph(space.grid.ndim), space, _INITIAL_REFINEMENT)
    space = build_input_space(subjects, bounds, spacing, config.aligned, 1.0)
    class_count = min(structure_count + 1, MAX_CLASS_COUNT) if structure_count and config.label_weight else 0
    return Model(Pyramid.for_grid(space.grid, class_count, config.synthesize), space, _INITIAL_REFINEMENT)


def _add_reference(model: Model, subjects: list[Subject], bounds: list[Grid], aligned: bool) -> Model:
    """Return a model without a reference, such as the paper's, with its axes and spacing around `subjects`."""
    grid = model.space.grid
    space = build_input_space(subjects, bounds, grid.finest_spacing, aligned, model.space.intensity_scale)
    if space.grid.ndim != grid.ndim:
        raise InputError(
            f"{model.name}: is {grid.ndim}-D, but the images are {space.grid.ndim}-D. Leave out `start_from`."
        )
    return Model(model.network, replace(space, grid=space.grid.reorient(grid.directions)))
