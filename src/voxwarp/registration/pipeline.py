"""`register`: read the inputs, estimate the transform, resample the moving image, and evaluate the result."""

from functools import partial
from typing import TYPE_CHECKING, Unpack, cast

from voxwarp.arguments import require_callable, require_type, to_pair
from voxwarp.errors import record_warnings
from voxwarp.evaluation.quality_control import classify_quality
from voxwarp.geometry.background import estimate_background
from voxwarp.geometry.resample import resample
from voxwarp.geometry.resampling_plan import plan_resampling
from voxwarp.geometry.transform import Dense
from voxwarp.io.bundled import AUTO_MODEL, NO_MODEL
from voxwarp.io.files import PathLike
from voxwarp.io.images.dispatch import ImageLike, is_path
from voxwarp.kernels import cpu
from voxwarp.kernels.devices import Device, get_backend, translate_gpu_memory_errors
from voxwarp.registration.config import RegisterOptions, RegistrationConfig
from voxwarp.registration.estimate import TransformEstimate, estimate_transform
from voxwarp.registration.inputs import InitialTransform, InputPair
from voxwarp.registration.metrics import compute_metrics
from voxwarp.registration.report import render_report
from voxwarp.registration.restriction import resolve_restriction
from voxwarp.registration.result import Registration
from voxwarp.registration.schema import RunDetails, Summary
from voxwarp.registration.signatures import expand_options
from voxwarp.runtime.progress import ProgressCallback, StageTimer, ignore_event
from voxwarp.runtime.threads import limit_threads

if TYPE_CHECKING:
    from voxwarp.models.model import Model


@expand_options
def register(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    model: "PathLike | Model | None" = AUTO_MODEL,
    labels: tuple[ImageLike, ImageLike] | None = None,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    fixed_exclude: ImageLike | None = None,
    moving_exclude: ImageLike | None = None,
    init: InitialTransform | None = None,
    device: Device = "auto",
    threads: int | None = None,
    progress: ProgressCallback = ignore_event,
    **options: Unpack[RegisterOptions],
) -> Registration:
    """Estimate the transform T for which `moving(T(x))` matches `fixed(x)`, and return it with its evaluation.

    Args:
        fixed, moving: The images, in any form that `read_image` accepts. Both are 2-D, or both are 3-D.
        labels: The fixed and the moving label map. They are used for Dice scores, never for the optimisation.
        fixed_mask, moving_mask: The region of that image in which the similarity metric is evaluated.
        fixed_exclude, moving_exclude: A region to exclude from the similarity metric, such as a lesion. Its
            displacement is interpolated from its surroundings.
        init: The initial transform, which replaces the global search: a `Registration`, a `Transform`, a 4×4 matrix in
            RAS mm, or a result directory or transform file with the prefixes that `apply` accepts.
        device: "cpu", "cuda" or "cuda:N". "auto" is the CPU.
        threads: The number of threads. None uses every available core. The result does not depend on it.
        progress: A function that is called with the name of a stage and its completed fraction, from 0 to 1.

    Raises:
        InputError: An input or an argument cannot be used. The message names it, the cause and the remedy.
    """
    require_callable("progress", progress)
    fixed_labels, moving_labels = (
        (None, None) if labels is None else to_pair("labels", labels, "the fixed and the moving label map")
    )
    config = RegistrationConfig(model=get_model_name(model), **options)
    optional_sources = {
        "fixed_mask": fixed_mask,
        "moving_mask": moving_mask,
        "fixed_exclude": fixed_exclude,
        "moving_exclude": moving_exclude,
        "init": init,
        "fixed_labels": fixed_labels,
        "moving_labels": moving_labels,
    }
    sources = {"fixed": fixed, "moving": moving}
    sources |= {role: source for role, source in optional_sources.items() if source is not None}
    timer = StageTimer(progress)
    with limit_threads(threads), translate_gpu_memory_errors(), timer("read"), record_warnings() as warnings:
        inputs = InputPair.read(sources, config, get_backend(device))
        loaded_model = open_model(model)
    # The thread limit is applied again, because selecting a GPU imports torch.
    with limit_threads(threads), translate_gpu_memory_errors('`preset="fast"`'):
        return register_inputs(inputs.append_warnings(warnings), config, loaded_model, timer)


def register_inputs(
    inputs: InputPair, config: RegistrationConfig, model: "Model | None", timer: StageTimer
) -> Registration:
    """Register a pair that has been read, and evaluate the result."""
    grids = {"fixed": inputs.fixed.image.grid, "moving": inputs.moving.image.grid}
    with record_warnings() as warnings:
        estimate = estimate_transform(
            *inputs.pyramids,
            inputs.fixed.image.grid,
            config,
            model,
            timer,
            inputs.initial_transform,
            inputs.fixed_encodings,
            resolve_restriction(config.restrict, grids, inputs.input_paths) if config.restrict else None,
        )
    return build_result(inputs.append_warnings(warnings), estimate, config, timer)


def build_result(
    inputs: InputPair, estimate: TransformEstimate, config: RegistrationConfig, timer: StageTimer
) -> Registration:
    """Resample the moving image through the estimated transform, evaluate it, and return the result."""
    fixed, moving = inputs.fixed, inputs.moving
    with timer("resample"):
        fill = plan_resampling([moving.image], "linear").fill
        moved = resample(moving.image, estimate.transform, fixed.image.grid, "linear", fixed.backend, fill)
    with timer("score"):
        has_affine_stage = config.linear_transform_type == "affine"
        metrics = compute_metrics(estimate, has_affine_stage, inputs.labels)
    mean_dice = (metrics.dice.before, metrics.dice.after) if metrics.dice else None
    verdict, reasons = classify_quality(metrics.quality, mean_dice, inputs.unoriented_roles)
    summary = Summary(
        input_paths=inputs.input_paths,
        options=config.to_json(),
        run=RunDetails(
            metric_name=estimate.metric_name,
            model_name=estimate.model_name,
            stripped_role=estimate.stripped_role,
            masked_role=estimate.alignment.masked_role,
            device=fixed.backend.device,
            fill_value=estimate_background(moving.image) if fill is None else fill,
            init_prefix=inputs.init_prefix,
            hypotheses=estimate.hypotheses,
        ),
        stage_seconds=dict(timer.seconds),
        warnings=list(dict.fromkeys(inputs.warnings)),
        verdict=verdict,
        reasons=reasons,
        similarity=metrics.similarity,
        folded_percent=metrics.regularity.folded_percent,
        folded_strict_percent=metrics.regularity.folded_strict_percent,
        sd_log_j=metrics.regularity.sd_log_j,
        quality=metrics.quality,
        dice=metrics.dice,
    )
    # A result holds no GPU memory, so that a caller can keep any number of them.
    transform = estimate.transform.to(cpu) if isinstance(estimate.transform, Dense) else estimate.transform
    report = partial(
        render_report,
        fixed.image,
        moving.image,
        (fixed.regions, moving.regions),
        fixed.pyramid.foreground_bounds,
        transform,
        summary,
    )
    return Registration(transform, moved, moving.image.grid, summary.to_json(), report, inputs.moving_for_itk)


def get_model_name(model: "PathLike | Model | None") -> str | None:
    """Return the name under which results record `model`. Raise `ArgumentError` if it is not a path or a model."""
    if model is None:
        return None
    if is_path(model):  # A model file has a suffix, so no file competes with these keywords.
        return {AUTO_MODEL: AUTO_MODEL, NO_MODEL: None}.get(str(model).lower(), str(model))
    from voxwarp.models.model import Model

    description = (
        'a model file, "auto", "brain", None, or what train or load_model returns. For a network of your own, '
        "convert its field with nn.to_transform"
    )
    require_type("model", model, Model, description)
    return str(cast(Model, model).name)


def open_model(model: "PathLike | Model | None") -> "Model | None":
    """Return `model`, loaded from its file if it is a path. For `auto`, which each pair resolves, return None."""
    if get_model_name(model) in (AUTO_MODEL, None):
        return None
    from voxwarp.models.model import Model
    from voxwarp.models.serialization import load_model

    return model if isinstance(model, Model) else load_model(cast(PathLike, model))
