"""Multi-atlas segmentation, by registration of each atlas and label fusion."""

import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxwarp.errors import ExecutionError, InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import LabelMap
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine
from voxwarp.io.files import PathLike, to_path
from voxwarp.io.images.dispatch import ImageLike, is_path
from voxwarp.io.subjects import Subject, find_images, match_labels
from voxwarp.kernels import cpu
from voxwarp.kernels.devices import Device, get_backend
from voxwarp.operations.label_fusion import WeightedLabelMap, compute_local_weights, fuse_labels
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.inputs import InputImage, InputPair
from voxwarp.registration.pipeline import open_model, register_inputs
from voxwarp.runtime.progress import AdvanceCallback, StageTimer
from voxwarp.runtime.threads import get_thread_count, limit_threads, map_in_threads, set_thread_budget

if TYPE_CHECKING:
    from voxwarp.models.model import Model

_MAX_CONCURRENT_VOXELS = 30e6  # The sum over the registrations that run concurrently, which bounds their memory
_FOREGROUND_MARGIN_VOXELS = 8  # Labels are assigned up to this far outside the image's foreground bounding box.

logger = logging.getLogger(__name__)


def fuse_atlases(
    atlases: list[Subject],
    sources: dict[str, ImageLike],
    config: RegistrationConfig,
    model: "PathLike | Model | None",
    device: Device,
    threads: int | None,
    timer: StageTimer,
) -> tuple[LabelMap | None, list[Path], dict[Path, str]]:
    """Return the fused labels of `sources["fixed"]`, the atlases used, and the error message of each other atlas.

    The labels are None if every atlas fails.
    """
    with limit_threads(threads), timer("read"):
        propagator = _LabelPropagator.from_sources(sources, config, model, device)
    with limit_threads(threads):  # The limit is set again, since selecting a GPU imports torch.
        with timer("atlases") as advance:
            propagated, failed = propagator.propagate_atlases(atlases, advance)
        if not propagated:
            return None, [], failed
        with timer("fuse"):
            fused = LabelMap.from_array(fuse_labels(list(propagated.values())), propagator.fusion_grid, "labels")
            labels = resample(fused, Affine(np.eye(4)), propagator.fixed.image.grid, "nearest")
    assert isinstance(labels, LabelMap)
    return labels, list(propagated), failed


def find_atlases(directory: Path) -> list[Subject]:
    """Return the images in `directory`/images, each with its label map in `directory`/labels if it has one."""
    children = {path.name.casefold(): path for path in directory.iterdir()} if directory.is_dir() else {}
    if not {"images", "labels"} <= children.keys():
        raise InputError(f"{directory}: expected the subdirectories images and labels. Give the directory with both.")
    return match_labels(find_images([children["images"]]), children["labels"])


def select_usable_atlases(atlases: list[Subject], image: ImageLike) -> list[Subject]:
    """Return the `atlases` that have a label map and are not `image`."""
    usable_atlases = []
    for atlas in atlases:
        if is_path(image) and to_path(image).resolve() == atlas.image.resolve():
            logger.info("Skipped %s: it is the image to segment.", atlas.image)
        elif atlas.labels is None:
            logger.info("Skipped %s: it has no label map.", atlas.image)
        else:
            usable_atlases.append(atlas)
    return usable_atlases


@dataclass(frozen=True)
class _LabelPropagator:
    """Registers atlases to one fixed image, and resamples their labels onto `fusion_grid`."""

    sources: dict[str, ImageLike]  # The fixed image and its masks, by role
    config: RegistrationConfig
    model: "Model | None"
    fixed: InputImage
    fusion_grid: Grid  # The fixed grid, cropped to the foreground

    @classmethod
    def from_sources(
        cls, sources: dict[str, ImageLike], config: RegistrationConfig, model: "PathLike | Model | None", device: Device
    ) -> "_LabelPropagator":
        fixed = InputImage.read("fixed", sources, config, get_backend(device))
        loaded_model = open_model(model)
        grid = fixed.pyramid.grid
        bounds = grid.find_bounds(fixed.pyramid.foreground_bounds.corners, _FOREGROUND_MARGIN_VOXELS)
        return cls(sources, config, loaded_model, fixed, grid.crop_to_bounds(*bounds))

    def propagate_atlases(
        self, atlases: list[Subject], advance: AdvanceCallback
    ) -> tuple[dict[Path, WeightedLabelMap], dict[Path, str]]:
        """Return the labels of the atlases that succeed and the error messages of the others, by image path."""
        concurrency = self._select_concurrency(len(atlases))
        threads_per_atlas = max(get_thread_count() // concurrency, 1)
        semaphore = threading.Semaphore(concurrency)
        completed_atlases = []

        def run_task(atlas: Subject) -> WeightedLabelMap | str:
            with semaphore, set_thread_budget(threads_per_atlas):
                try:
                    return self._propagate_atlas(atlas)
                except InputError as error:
                    return str(error)
                finally:
                    completed_atlases.append(atlas)
                    advance(len(completed_atlases) / len(atlases))

        results = dict(zip((atlas.image for atlas in atlases), map_in_threads(run_task, atlases), strict=True))
        propagated = {path: result for path, result in results.items() if isinstance(result, WeightedLabelMap)}
        failed = {path: result for path, result in results.items() if isinstance(result, str)}
        return propagated, failed

    def _select_concurrency(self, atlas_count: int) -> int:
        if self.fixed.backend is not cpu:
            return 1
        return int(np.clip(_MAX_CONCURRENT_VOXELS // self.fusion_grid.size, 1, min(get_thread_count(), atlas_count)))

    def _propagate_atlas(self, atlas: Subject) -> WeightedLabelMap:
        """Return the atlas's weighted labels, or raise `InputError` if it is unreadable or its registration fails."""
        backend = self.fixed.backend
        grid = self.fusion_grid
        inputs = InputPair.read(self.sources | atlas.get_sources("moving"), self.config, backend, self.fixed)
        result = register_inputs(inputs, self.config, self.model, StageTimer())
        if result.verdict == "failed":
            raise ExecutionError(" ".join(result.typed_summary.reasons))
        assert inputs.moving.labels
        transform = result.transform.on(grid, backend)
        labels = resample(inputs.moving.labels, transform, grid, "label", backend).array
        fixed_pyramid, moving_pyramid = inputs.pyramids
        fixed_volume = backend.to_host(fixed_pyramid.finest_level.resample(grid, backend).volume)
        moved_volume = backend.to_host(moving_pyramid.warp(transform, grid))
        return WeightedLabelMap(labels, compute_local_weights(fixed_volume, moved_volume, grid))
