"""`train`: from directories of images to a model file."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from voxwarp.errors import ArgumentError
from voxwarp.io.files import PathLike, to_path
from voxwarp.io.images.dispatch import is_path
from voxwarp.kernels.backend import Backend
from voxwarp.kernels.devices import Device, get_backend, is_gpu, list_visible_gpus, translate_gpu_memory_errors
from voxwarp.models.model import Model
from voxwarp.models.serialization import load_model
from voxwarp.runtime.progress import ProgressCallback, StageTimer, ignore_event
from voxwarp.runtime.threads import limit_threads
from voxwarp.training.checkpoint import load_checkpoint
from voxwarp.training.config import DEFAULT_MINUTES, NetworkName, TrainingConfig, TrainingMetric
from voxwarp.training.distributed import DistributedContext, initialize_process_group
from voxwarp.training.initial_model import select_network_name
from voxwarp.training.inputs import TrainingInputs
from voxwarp.training.job import TrainingJob
from voxwarp.training.preparation import prepare_workspace
from voxwarp.training.split import ValidationSpec
from voxwarp.training.trainer import Trainer
from voxwarp.training.workspace import Workspace

_MIN_DEFAULT_BATCH_SIZE = 2


@translate_gpu_memory_errors("a larger `spacing`")
def train(
    images: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    synthesize: bool = False,
    texture: PathLike | None = None,
    labels: PathLike | None = None,
    atlas: PathLike | None = None,
    atlas_labels: PathLike | None = None,
    pairs: PathLike | None = None,
    network: NetworkName | None = None,
    metric: TrainingMetric = "auto",
    smoothness: float = 1.0,
    label_weight: float = 1.0,
    minutes: float | None = None,
    steps: int | None = None,
    batch: int | None = None,
    validation: ValidationSpec = None,
    aligned: bool = False,
    spacing: float | None = None,
    start_from: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_event,
    started: float | None = None,
) -> Model:
    """Train a network, write it to `output`, and return it. The same call resumes an interrupted run.

    Status messages are logged at the INFO level, to the logger `voxwarp.training`.

    Args:
        images: A directory of images, or several files and directories.
        output: The model file, which ends in .safetensors. The report (.html) and the log (.csv) are written beside it.
        synthesize: Whether `images` are label maps, from which images of any contrast are synthesised.
        texture: With `synthesize`, a real image whose detail is added inside the structures.
        labels: A directory of label maps, named as their images. Some images or structures may lack labels.
        atlas: The fixed image of every pair. By default, any two images are paired.
        atlas_labels: The label map of `atlas`.
        pairs: A table of the pairs to train on, with the columns fixed and moving.
        network: The architecture. By default `"pyramid"`, or that of `start_from`.
        metric: The similarity loss. `"auto"` is LNCC, with some MSE added for a pyramid on monomodal pairs.
        smoothness: A multiple of the default weight λ of the diffusion regulariser.
        label_weight: A multiple of the default weight γ of the Dice loss.
        minutes: The duration of the whole call. By default 10, unless `steps` is given.
        steps: The number of optimiser steps, which makes the run repeatable.
        batch: The number of pairs in a step, over all processes. By default one for each process, and at least two.
        validation: The fraction of the images to hold out, their names, or a text file of their names.
        aligned: Whether the images are already affinely aligned, so that no affine is estimated.
        spacing: The network's voxel size in mm. By default that of the images, coarsened for large volumes.
        start_from: A model whose weights and input space initialise the run.
        seed: The seed of the validation split, the initial weights and the sampling of pairs.
        device: As for `register`. The resulting model works on any device.
        threads: The maximum number of CPU threads.
        overwrite: Whether to replace an existing model, or an unfinished run with other inputs or options.
        progress: A function that is called with the name of a stage and its completed fraction.
        started: The value of `time.perf_counter` from which `minutes` count. By default, the start of the call.
    """
    start_time = time.perf_counter() if started is None else started
    inputs = TrainingInputs(
        images=list(images) if isinstance(images, Iterable) and not is_path(images) else [images],  # type: ignore[list-item]
        labels=labels,
        atlas=atlas,
        atlas_labels=atlas_labels,
        pairs=pairs,
        validation=validation,
        texture=texture,
        start_from=start_from,
    )
    workspace = Workspace(to_path(output), overwrite)
    start_model = load_model(start_from) if start_from else None
    use_gpus = is_gpu(device) and bool(list_visible_gpus(device))
    with initialize_process_group(use_gpus) as context, limit_threads(threads or context.core_count):
        backend = get_backend(context.select_device(device))
        config = TrainingConfig(
            network_name=select_network_name(network, spacing, start_model),
            metric=metric,
            smoothness=smoothness,
            label_weight=label_weight,
            minutes=DEFAULT_MINUTES if minutes is None and steps is None else minutes,
            step_count=steps,
            batch_size=max(context.world_size, _MIN_DEFAULT_BATCH_SIZE) if batch is None else batch,
            aligned=aligned,
            spacing=spacing,
            seed=seed,
            synthesize=synthesize,
            has_texture=texture is not None,
        )
        if config.batch_size % context.world_size:
            raise ArgumentError(
                f"`batch`: {batch} pairs cannot be divided among {context.world_size} processes. "
                f"Give a multiple of {context.world_size}."
            )
        job = TrainingJob.from_inputs(inputs, config, workspace, start_model)
        timer = StageTimer(progress if context.is_main_process else ignore_event)
        _run_job(job, context, backend, timer, start_time)
    return load_model(workspace.model)


def _run_job(
    job: TrainingJob, context: DistributedContext, backend: Backend, timer: StageTimer, start_time: float
) -> None:
    """Run `job` in every process of `context`. When it returns in any of them, the model file is complete."""
    with ExitStack() as stack:
        if context.is_main_process:
            stack.enter_context(job.workspace.lock_outputs(job.compute_identity(), job.input_paths))
            prepare_workspace(job, timer)
        context.wait_for_main_process()
        state = load_checkpoint(job.workspace.checkpoint, backend)
        context.wait_for_main_process()  # The main process must not replace the checkpoint while another reads it.
        Trainer(job, state, context, backend, start_time).run_training(timer)
    context.wait_for_main_process()
