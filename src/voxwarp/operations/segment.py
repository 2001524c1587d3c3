"""`segment`: the labels of an image, from a model's network or from atlases."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from voxwarp.arguments import require_run_options
from voxwarp.errors import ArgumentError, InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import LabelMap
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine
from voxwarp.io.bundled import AUTO_MODEL, list_model_files
from voxwarp.io.files import PathLike, require_existing_path, to_path
from voxwarp.io.images.dispatch import ImageLike, read_image, require_writable_format, write_image
from voxwarp.io.outputs import claim_output_file
from voxwarp.kernels.devices import Device, get_backend, translate_gpu_memory_errors
from voxwarp.operations.atlas_segmentation import find_atlases, fuse_atlases, select_usable_atlases
from voxwarp.operations.label_volumes import (
    FREESURFER_NAMES,
    claim_volumes_file,
    compute_label_volumes,
    get_volumes_path,
    write_volumes,
)
from voxwarp.operations.model_segmentation import compute_brain_mask, encode_for_segmentation, remove_islands
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.registration.config import AtlasOptions, RegistrationConfig
from voxwarp.registration.pipeline import get_model_name, open_model
from voxwarp.registration.signatures import expand_options
from voxwarp.runtime.progress import ProgressCallback, StageTimer, ignore_event
from voxwarp.runtime.threads import limit_threads

if TYPE_CHECKING:
    from voxwarp.models.model import Model

_REGISTRATION_OPTIONS = ("aligned", "preset", "metric", "smoothness")


@dataclass(frozen=True)
class Segmentation:
    """The result of `segment`.

    Attributes:
        labels: The label map, on the image's grid.
        used: The paths of the atlas images whose labels were fused.
        failed: The error message of each atlas that could not be read or registered, by its path.
        volumes: The volume in mm³ of each of the model's labels. It is empty with atlases.
        structure_names: FreeSurfer's name of each label, if the model is a brain model with FreeSurfer's values.
        brain_mask: The binary brain mask on the image's grid, if `brain_mask` was given.
        model_name: The name of the model whose labels these are. It is None with atlases.
    """

    labels: LabelMap
    used: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)
    volumes: dict[int, float] = field(default_factory=dict)
    structure_names: dict[int, str] = field(default_factory=dict)
    brain_mask: LabelMap | None = None
    model_name: str | None = None


@expand_options
@translate_gpu_memory_errors('`preset="fast"`')
def segment(
    image: ImageLike,
    atlases: PathLike | None = None,
    output: PathLike | None = None,
    *,
    brain_mask: PathLike | None = None,
    mask: ImageLike | None = None,
    exclude: ImageLike | None = None,
    model: "PathLike | Model | None" = AUTO_MODEL,
    device: Device = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_event,
    **options: Unpack[AtlasOptions],
) -> Segmentation:
    """Segment `image` with the network of `model` or, given `atlases`, by registering them and fusing their labels.

    The bundled model segments MR images of a whole human brain, in any contrast, by FreeSurfer's label values.
    `mask`, `exclude`, `aligned`, `preset`, `metric` and `smoothness` apply only with `atlases`.

    Args:
        image: The image to segment.
        atlases: A directory with the subdirectories images/ and labels/. Each label map has the name of its image.
        output: The file to write the label map to. Without `atlases`, NAME_volumes.csv is written beside it.
        brain_mask: The file to write the model's binary brain mask to.
        mask: The region of `image` to which registration is restricted.
        exclude: A region of `image` that registration ignores, such as a lesion.
        device: The device to compute on, as for `register`.
        threads: The thread count. By default, every core that the process may use.
        overwrite: Replace the output files if they exist.
        progress: Called with the name of a stage and its completed fraction.
    """
    require_run_options(overwrite, progress)
    config = RegistrationConfig(model=get_model_name(model), **options)
    sources_by_role = {"fixed": image, "fixed_mask": mask, "fixed_exclude": exclude}
    sources = {role: source for role, source in sources_by_role.items() if source is not None}
    labels_path = None if output is None else to_path(output, "output")
    mask_path = None if brain_mask is None else to_path(brain_mask, "brain_mask")
    volumes_path = None
    timer = StageTimer(progress)
    with ExitStack() as stack:
        if atlases is None:
            _check_model_arguments(config, mask=mask, exclude=exclude)
            _claim_images(stack, [labels_path, mask_path], overwrite, [image, *list_model_files(model)])
            if labels_path:
                volumes_path = get_volumes_path(labels_path)
                stack.enter_context(claim_volumes_file(volumes_path, overwrite))
            result = _segment_with_model(image, config, model, mask_path is not None, device, threads, timer)
        else:
            if mask_path:
                raise ArgumentError("`brain_mask`: is an output of the model's own segmentation. Omit `atlases`.")
            all_atlases = find_atlases(require_existing_path(to_path(atlases, "atlases")))
            if not (usable_atlases := select_usable_atlases(all_atlases, image)):
                raise InputError(
                    f"{atlases}: contains no labelled image other than the one to segment. Add other atlases."
                )
            atlas_paths = [path for atlas in all_atlases for path in atlas.get_sources("moving").values()]
            _claim_images(stack, [labels_path], overwrite, [*sources.values(), *atlas_paths, *list_model_files(model)])
            labels, used, failed = fuse_atlases(usable_atlases, sources, config, model, device, threads, timer)
            if labels is None:
                raise InputError(f"{atlases}: every atlas failed. The first error: {next(iter(failed.values()))}")
            result = Segmentation(labels, used, failed)
        if mask_path and result.brain_mask:
            write_image(result.brain_mask, mask_path, overwrite)
        if labels_path:
            write_image(result.labels, labels_path, overwrite)
        if volumes_path:
            write_volumes(volumes_path, result.volumes, result.structure_names)
    return result


def _check_model_arguments(config: RegistrationConfig, **regions: ImageLike | None) -> None:
    """Raise `ArgumentError` for an argument that only segmentation from atlases would use."""
    if config.model is None:
        raise ArgumentError("`model`: is none, so nothing can segment the image. Omit it, or give `atlases`.")
    defaults = RegistrationConfig()
    names = [name for name, region in regions.items() if region is not None]
    names += [name for name in _REGISTRATION_OPTIONS if getattr(config, name) != getattr(defaults, name)]
    if names:
        raise ArgumentError(f"`{names[0]}`: applies only to the registration of atlases. Omit it, or give `atlases`.")


def _claim_images(stack: ExitStack, paths: Iterable[Path | None], overwrite: bool, inputs: list[object]) -> None:
    """Check and lock each of the output `paths` that is not None, until `stack` closes."""
    claimed_paths = set()
    for path in filter(None, paths):
        if path.resolve() in claimed_paths:
            raise InputError(f"{path}: is both `output` and `brain_mask`. Give two different files.")
        claimed_paths.add(path.resolve())
        require_writable_format(path)
        stack.enter_context(claim_output_file(path, overwrite, inputs))


def _segment_with_model(
    source: ImageLike,
    config: RegistrationConfig,
    model: "PathLike | Model | None",
    needs_brain_mask: bool,
    device: Device,
    threads: int | None,
    timer: StageTimer,
) -> Segmentation:
    from voxwarp.models.segmentation import predict_labels

    backend = get_backend(device)
    with limit_threads(threads), timer("read"):
        image = read_image(source, "image", volume=config.volume, spacing=config.spacing, series=config.series)
        pyramid = preprocess_image(image, None, backend)
        explicit_model = open_model(model)
    with limit_threads(threads):  # The limit is set again, since selecting a GPU imports torch.
        with timer("encode"):
            selected_model, encoding = encode_for_segmentation(pyramid, explicit_model, config)
        with timer("label"):
            labels = predict_labels(selected_model, pyramid, encoding)
            # Training gives a model a domain only if its labels are FreeSurfer's. Other anatomy may have many parts.
            is_brain = selected_model.domain is not None
            if is_brain:
                labels = remove_islands(labels)
            volumes = compute_label_volumes(labels, sorted(selected_model.class_labels[1:]))
            return Segmentation(
                _to_grid(labels, image.grid),
                volumes=volumes,
                structure_names={label: name for label, name in FREESURFER_NAMES.items() if is_brain},
                brain_mask=_to_grid(compute_brain_mask(labels), image.grid) if needs_brain_mask else None,
                model_name=selected_model.name,
            )


def _to_grid(labels: LabelMap, grid: Grid) -> LabelMap:
    result = resample(labels, Affine(np.eye(4)), grid, "nearest")
    assert isinstance(result, LabelMap)
    return result
