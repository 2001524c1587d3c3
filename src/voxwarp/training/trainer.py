"""The training loop, with its validations and checkpoints."""

import copy
import logging
import math
import time
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxwarp.errors import ExecutionError
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend
from voxwarp.kernels.devices import get_free_memory
from voxwarp.runtime.progress import AdvanceCallback, StageTimer
from voxwarp.runtime.threads import get_thread_count, limit_torch_threads, map_in_threads, set_thread_budget
from voxwarp.training.checkpoint import TrainingState, save_checkpoint
from voxwarp.training.dataset import CachedDataset
from voxwarp.training.distributed import DistributedContext
from voxwarp.training.export import export_finished_model, export_unfinished_model
from voxwarp.training.job import TrainingJob
from voxwarp.training.losses import compute_sample_loss
from voxwarp.training.optimizer import LEARNING_RATES, SYNTHETIC_LEARNING_RATES
from voxwarp.training.report import format_metrics
from voxwarp.training.sampling import Sample, Sampler
from voxwarp.training.schema import ValidationRecord
from voxwarp.training.selection import list_refinements
from voxwarp.training.synthesis.label_scheme import LabelScheme
from voxwarp.training.synthesis.sampler import SyntheticSampler
from voxwarp.training.validation import REGISTRATIONS_PER_COMPARISON, Validator

_VALIDATION_COUNT = 10
_CHECKPOINT_INTERVAL_SECONDS = 10
_RESIDENT_MEMORY_FRACTION = 0.4  # Of a GPU's free memory, for the dataset
# Synthetic fine-tuning starts here in the schedule, since the full learning rate would undo the initial weights.
_FINE_TUNING_SCHEDULE_START = 0.75

# The time that is reserved for the work after the last step
_REGISTRATION_TIME_MARGIN = 1.1
_RESERVED_VALIDATION_COUNT = 8
_RESERVED_OUTPUT_SECONDS = 2

_logger = logging.getLogger(__name__)


class Trainer:
    """One process's part of `job`, from `state` onwards. `start_time` is the call's start, by `time.perf_counter`."""

    def __init__(
        self, job: TrainingJob, state: TrainingState, context: DistributedContext, backend: Backend, start_time: float
    ) -> None:
        self.job = job
        self.state = state
        self._context = context
        self._backend = backend
        self._start_time = start_time
        self._previous_seconds = state.run.elapsed_seconds  # Of the earlier calls of this run
        self._checkpoint_seconds = 0.0
        self._pending_statistics: list[Tensor] = []  # The loss and gradient norm of recent steps, still on the device
        max_resident_bytes = 0 if backend is cpu else _RESIDENT_MEMORY_FRACTION * get_free_memory(backend.device)
        self.dataset = CachedDataset(job.workspace.cache_directory, backend, max_resident_bytes)
        self._loss = job.config.build_loss(
            state.model.space.grid,
            state.run.is_monomodal,
            state.network.has_segmentation_head,
            len(state.run.label_values) + 1,
        )
        self.sampler = self._build_sampler()
        self._captured_sample_gradient = backend.capture_graph(self._compute_sample_gradient)

    def run_training(self, timer: StageTimer) -> None:
        """Run the remaining steps. The main process also validates, and writes the outputs."""
        if self._context.is_main_process and self.state.baseline is None:
            with timer("baseline"):
                self._run_initial_validation()
        threads_per_pair = max(get_thread_count() * self._context.world_size // self.job.config.batch_size, 1)
        with timer("train") as advance, limit_torch_threads(threads_per_pair):
            self._run_steps(advance)
        if self._context.is_main_process:
            with timer("refinement"):
                export_finished_model(self.job, self.state, self._validator)

    def _build_sampler(self) -> Sampler | SyntheticSampler:
        network = self.state.network
        arguments = (self.job.split, self.dataset, self.state.model.space, network.size_multiple, self.job.config.seed)
        if not self.job.config.synthesize:
            # Without strong augmentation, a segmentation head would overfit its few labelled images.
            return Sampler(*arguments, strong_augmentation=network.has_segmentation_head)
        sampler = SyntheticSampler(*arguments, LabelScheme(self.state.run.label_values))
        if self.state.run.step == 0:
            sampler.initialize_spatial_prior(network)
        return sampler

    @cached_property
    def _validator(self) -> Validator:
        # With `synthesize`, the training subjects are base images of one contrast, which say little about the model.
        training_pairs = [] if self.job.config.synthesize else self.job.split.list_training_pairs()
        return Validator(self.job.split, self.dataset, self.state.model.space, self._loss, training_pairs)

    @property
    def _schedule_fraction(self) -> float:
        """The position in the learning rate schedule, from 0 to 1."""
        start = _FINE_TUNING_SCHEDULE_START if self.job.start_model and self.job.config.synthesize else 0
        return start + (1 - start) * self.state.run.progress_fraction

    def _get_elapsed_seconds(self) -> float:
        return self._previous_seconds + time.perf_counter() - self._start_time

    def _run_initial_validation(self) -> None:
        """Score the baseline and the initial weights, whose durations predict that of the work after the last step."""
        state = self.state
        validator = self._validator
        state.baseline = validator.score_baseline(self.job.config.aligned)
        refinements = list_refinements(self.job.config.synthesize, state.network.has_segmentation_head)
        registration_count = len(refinements) * validator.pair_count
        registration_count += REGISTRATIONS_PER_COMPARISON * validator.comparison_pair_count
        seconds_per_registration = validator.last_duration_seconds / validator.pair_count
        state.run.reserved_seconds = _REGISTRATION_TIME_MARGIN * registration_count * seconds_per_registration
        if validator.pair_count < (available_count := len(self.job.split.validation_pairs)):
            _logger.info("Validation uses the first %d of %d pairs", validator.pair_count, available_count)
        _logger.info("Without a model: %s", format_metrics(state.baseline))
        self._validate_model()
        state.run.reserved_seconds += _RESERVED_VALIDATION_COUNT * validator.last_duration_seconds
        state.run.reserved_seconds += _RESERVED_OUTPUT_SECONDS

    def _run_steps(self, advance: AdvanceCallback) -> None:
        run = self.state.run
        learning_rates = SYNTHETIC_LEARNING_RATES if self.job.config.synthesize else LEARNING_RATES
        start_seconds = self._get_elapsed_seconds()
        start_fraction = run.progress_fraction
        while run.progress_fraction < 1:
            gradient = self._compute_batch_gradient()
            run.step += 1
            self.state.optimizer.step(gradient, run.step, self._schedule_fraction, learning_rates)
            previous_fraction = run.progress_fraction
            run.progress_fraction = self._compute_progress(start_seconds, start_fraction)
            self._finish_step(_count_validations(run.progress_fraction) > _count_validations(previous_fraction))
            advance(run.progress_fraction)

    def _compute_progress(self, start_seconds: float, start_fraction: float) -> float:
        """Return the completed fraction of the run, whose loop began at `start_seconds` and `start_fraction`."""
        config = self.job.config
        if config.step_count:
            return self.state.run.step / config.step_count
        # The remaining fraction is spread over the remaining time, however long the preparation took.
        available_seconds = max(60 * (config.minutes or 0) - self.state.run.reserved_seconds - start_seconds, 1e-9)
        time_fraction = (self._get_elapsed_seconds() - start_seconds) / available_seconds
        return self._context.broadcast_value(min(start_fraction + (1 - start_fraction) * time_fraction, 1))

    def _finish_step(self, is_validation_due: bool) -> None:
        """Validate or save if it is due. Otherwise, a GPU is not synchronised."""
        is_main_process = self._context.is_main_process
        checkpoint_deadline = self._checkpoint_seconds + _CHECKPOINT_INTERVAL_SECONDS
        is_checkpoint_due = is_main_process and self._get_elapsed_seconds() > checkpoint_deadline
        if is_validation_due or is_checkpoint_due or self._backend is cpu:
            self._collect_losses()
        if is_main_process and is_validation_due:
            self._validate_model()
        elif is_checkpoint_due:
            self._save_checkpoint()

    def _compute_batch_gradient(self) -> Tensor:
        """Return the mean gradient of the next step's pairs, over all processes.

        On a CPU the pairs run in parallel, since small layers use one thread more efficiently than several.
        """
        batch_size = self.job.config.batch_size
        batch_indices = range(self._context.rank, batch_size, self._context.world_size)
        thread_count = max(get_thread_count() // len(batch_indices), 1)

        def process_pair(batch_index: int) -> Tensor:
            with set_thread_budget(thread_count):
                return self._captured_sample_gradient(*self.sampler.draw_sample(self.state.run.step, batch_index))

        if self._backend is cpu:
            results = map_in_threads(process_pair, batch_indices)
        else:
            results = list(map(process_pair, batch_indices))
        mean = self._context.all_reduce_sum(sum(results[1:], results[0])) / batch_size
        gradient = mean[:-1]
        self._pending_statistics.append(torch.stack([mean[-1], gradient.norm()]))
        return gradient

    def _compute_sample_gradient(self, *sample_fields: Any) -> Tensor:
        """Return the flat gradient of a sample, followed by its loss. As a CUDA graph, it cannot read the device."""
        loss = compute_sample_loss(self.state.network, self._loss, Sample(*sample_fields))
        return torch.cat([self.state.optimizer.compute_gradient(loss), loss.detach()[None]])

    def _collect_losses(self) -> None:
        """Copy the pending losses to the host. This precedes every save, so non-finite weights are never written."""
        statistics = torch.stack(self._pending_statistics).tolist()
        self._pending_statistics.clear()
        for step, (loss, gradient_norm) in enumerate(statistics, self.state.run.step - len(statistics) + 1):
            if not math.isfinite(loss + gradient_norm):
                raise ExecutionError(self._describe_divergence("gradient" if math.isfinite(loss) else "loss", step))
            self.state.run.recent_losses.append(loss)

    def _describe_divergence(self, quantity: str, step: int) -> str:
        workspace = self.job.workspace
        message = f"{workspace.model}: the {quantity} is not finite at step {step}, so training diverged. "
        if self.state.records:
            path = workspace.staged.model if workspace.staged.model.exists() else workspace.model
            message += f"The model of step {self.state.best_record.step} is kept in {path}. "
        return message + "Try `smoothness` and `label_weight` nearer to 1."

    def _save_checkpoint(self) -> None:
        self.state.run.elapsed_seconds = self._get_elapsed_seconds()
        self._checkpoint_seconds = self.state.run.elapsed_seconds
        save_checkpoint(self.state, self.job.workspace.checkpoint)

    def _validate_model(self) -> None:
        """Record the metrics of the current weights, and write the checkpoint and the best model so far."""
        state = self.state
        loss = float(np.mean(state.run.recent_losses)) if state.run.recent_losses else None
        elapsed_seconds = self._get_elapsed_seconds()
        record = ValidationRecord(state.run.step, elapsed_seconds, loss, self._validator.score_network(state.model))
        state.records.append(record)
        state.run.recent_losses.clear()
        if state.best_record is record:
            state.best_weights = copy.deepcopy(state.network.state_dict())
        self._save_checkpoint()
        export_unfinished_model(self.job, state)
        _logger.info("Step %d: %s", record.step, format_metrics(record.metrics))


def _count_validations(progress_fraction: float) -> int:
    """Return the number of validations after the initial one that are due by `progress_fraction`."""
    return int(progress_fraction * _VALIDATION_COUNT + 1e-9)
