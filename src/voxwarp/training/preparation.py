"""The work before the first step: reading every input, creating the first checkpoint, and filling the cache."""

import logging

import numpy as np
import torch

from voxwarp.errors import InputError, warn
from voxwarp.nn.networks import TorchPredictor
from voxwarp.runtime.progress import AdvanceCallback, StageTimer
from voxwarp.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint
from voxwarp.training.dataset import CachedDataset, inspect_dataset
from voxwarp.training.initial_model import build_initial_model
from voxwarp.training.inputs import abbreviate_list
from voxwarp.training.job import TrainingJob
from voxwarp.training.optimizer import Optimizer
from voxwarp.training.schema import RunState
from voxwarp.training.split import DatasetSplit
from voxwarp.training.synthesis.base_images import write_base_images
from voxwarp.training.synthesis.label_scheme import LabelScheme

_MODALITY_PAIR_COUNT = 8  # The validation pairs that decide whether the dataset is monomodal

_logger = logging.getLogger(__name__)


def prepare_workspace(job: TrainingJob, timer: StageTimer) -> None:
    """Ensure that the workspace has a checkpoint and a complete cache. The work of an interrupted run is kept."""
    _logger.info(_describe_split(job.input_split, job.config.synthesize))
    job.inputs.warn_of_unused_files([*job.input_paths, job.workspace.model])
    if job.config.synthesize:
        with timer("synthesize") as advance:
            write_base_images(job.input_split, job.split, job.inputs.texture, job.config.seed, advance)
    if job.workspace.checkpoint.exists():
        state = load_checkpoint(job.workspace.checkpoint)
        _logger.info("Resuming from step %d", state.run.step)
    else:
        state = _create_state(job, timer)
    _logger.info("Network input: %s", state.model.space.grid)
    dataset = CachedDataset(job.workspace.cache_directory)
    with timer("align") as advance:
        _fill_cache(job, state, dataset, advance)
    _warn_of_lost_labels(job, dataset, state.run.label_values)
    if not state.records:
        pairs = job.split.validation_pairs[:_MODALITY_PAIR_COUNT]
        state.run.is_monomodal = dataset.is_monomodal(pairs, state.model.space)
        save_checkpoint(state, job.workspace.checkpoint)


def _describe_split(split: DatasetSplit, synthesize: bool) -> str:
    subject_count = len(split.subjects)
    labelled_count = sum(subject.labels is not None for subject in split.subjects)
    content = f"{subject_count} label maps" if synthesize else f"{subject_count} images, {labelled_count} labelled"
    if split.has_held_out_subjects:
        return f"{content}; {subject_count - len(split.training_indices)} held out"
    return f"{content}; none held out, so validation is on training pairs"


def _create_state(job: TrainingJob, timer: StageTimer) -> TrainingState:
    with timer("read") as advance:
        foreground_bounds, label_values = inspect_dataset(job.split.subjects, advance)
    with timer("reference"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(job.config.seed)
        structure_count = LabelScheme(label_values).class_count - 1 if job.config.synthesize else len(label_values)
        subjects = [job.split.subjects[index] for index in job.split.training_indices]
        bounds = [foreground_bounds[index] for index in job.split.training_indices]
        model = build_initial_model(subjects, bounds, structure_count, job.config, job.start_model)
    assert isinstance(model.network, TorchPredictor)
    return TrainingState(model, Optimizer(model.network), RunState(label_values=label_values))


def _fill_cache(job: TrainingJob, state: TrainingState, dataset: CachedDataset, advance: AdvanceCallback) -> None:
    if not state.records:  # The cache is kept only beside a checkpoint.
        save_checkpoint(state, job.workspace.checkpoint)
    label_values = np.array(state.run.label_values)
    try:
        dataset.add_subjects(job.split.subjects, label_values, state.model.space, job.config.aligned, advance)
    except InputError:
        if not state.records:  # No step would be lost, and the corrected call may have another fingerprint.
            job.workspace.checkpoint.unlink()
        raise


def _warn_of_lost_labels(job: TrainingJob, dataset: CachedDataset, label_values: list[int]) -> None:
    lost_labels = dataset.find_lost_labels(len(job.split.subjects), label_values)
    if job.config.synthesize:  # Labels that are no class may lie outside the cropped maps.
        lost_labels = sorted(set(lost_labels).intersection(LabelScheme(label_values).class_labels))
    if lost_labels:
        warn(
            f"`spacing`: labels {abbreviate_list(lost_labels)} have no voxel on the network's grid, so they are not "
            "trained on. Give a smaller `spacing`."
        )
