"""`evaluate`: the accuracy and the regularity of a transform."""

import json
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from voxwarp.arguments import require_choice, to_pair
from voxwarp.errors import ArgumentError, InputError
from voxwarp.evaluation.distance import compute_hausdorff_95
from voxwarp.evaluation.overlap import compute_dice_on_grid, find_shared_labels, find_unmatched_labels
from voxwarp.evaluation.regularity import Regularity, compute_regularity
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import trace_points
from voxwarp.geometry.grid import Grid, to_points
from voxwarp.geometry.image import LabelMap, locate_raster
from voxwarp.geometry.labels import to_label_map
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine
from voxwarp.geometry.transform_series import require_single_transform
from voxwarp.io.files import PathLike, require_existing_path, to_path, write_atomically
from voxwarp.io.images.dispatch import ImageLike, is_path, read_grid, read_labels
from voxwarp.io.points import CoordinateSystem, read_points, require_planar_transform
from voxwarp.io.tables import write_table
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.kernels.backend import Backend, FloatArray
from voxwarp.kernels.devices import Device, get_backend, translate_gpu_memory_errors
from voxwarp.operations.transform_spec import TransformSpecs, require_fixed_grid, resolve_transforms
from voxwarp.runtime.threads import map_in_threads


class LabelScores(TypedDict):
    """The scores of one label. The distance is None if the moved label map lacks the label."""

    dice: float
    hd95_mm: float | None


class Scores(TypedDict, total=False):
    """The result of `evaluate`. Its keys are those of the JSON file, and each is present only if its inputs are."""

    dice: float
    hd95_mm: float | None
    labels: dict[str, LabelScores]
    unmatched_labels: dict[str, list[int]]
    landmark_mm: float
    landmarks_outside_field: int
    landmarks: list[float | None]
    folded_percent: float
    folded_strict_percent: float
    sd_log_j: float


@translate_gpu_memory_errors()
def evaluate(
    transforms: TransformSpecs = (),
    *,
    labels: tuple[ImageLike, ImageLike] | None = None,
    landmarks: tuple[Any, Any] | None = None,
    reference: ImageLike | None = None,
    source: ImageLike | None = None,
    coordinates: CoordinateSystem | None = None,
    force: bool = False,
    device: Device = "auto",
) -> Scores:
    """Compute the label overlap, the landmark error and the regularity of a transform.

    Args:
        transforms: Results, transforms or their files, as for `apply`. With none, the inputs are compared as they are.
        labels: The fixed and the moving label map, for Dice and the 95th-percentile Hausdorff distance.
        landmarks: The fixed and the moving points, paired by their order: files, or (n, 3) arrays in RAS mm.
            A pair in which a point of a Slicer file is unset has no error.
        reference: The fixed image, for a transform that does not store its grid.
        source: The moving image, for a transform that does not store its grid.
        coordinates: The coordinate system of a table's x, y and z columns. By default LPS, as in ANTs.
        force: Do not check that the label maps and the transforms are in matching spaces.
        device: The device on which the label map is resampled and the regularity is computed.

    Returns:
        The dictionary that the command writes as JSON. `labels` gives the keys `dice`, `hd95_mm`, `labels` and
        `unmatched_labels`. `landmarks` gives `landmark_mm`, `landmarks_outside_field` and `landmarks`. A transform
        gives `folded_percent`, `folded_strict_percent` and `sd_log_j`, over the fixed labels or else the whole grid.
    """
    if labels is not None:
        labels = to_pair("labels", labels, "the fixed and the moving label map")
    if landmarks is not None:
        landmarks = to_pair("landmarks", landmarks, "the fixed and the moving points")
    if coordinates is not None:
        require_choice("coordinates", coordinates, CoordinateSystem)
    has_transform = transforms is not None and not (isinstance(transforms, Sequence) and len(transforms) == 0)
    if not has_transform and labels is None and landmarks is None:
        raise ArgumentError("evaluate: there is nothing to score. Give a transform, `labels` or `landmarks`.")
    fixed_labels, moving_labels = (None, None) if labels is None else map_in_threads(read_labels, labels)
    backend = get_backend(device)
    fixed_grid = _select_grid(reference, fixed_labels)
    moving_grid = _select_grid(source, moving_labels)
    if has_transform:
        resolved = resolve_transforms(transforms, source=moving_grid, target=fixed_grid, force=force)
        require_single_transform(resolved.transform)
    else:
        resolved = TransformWithGrids(Affine(np.eye(4)), None, None, "")
    fixed_grid = resolved.target or fixed_grid
    moving_grid = resolved.source or moving_grid

    scores: Scores = {}
    if fixed_labels is not None and moving_labels is not None:
        fixed_labels = locate_raster(fixed_labels, fixed_grid)
        moving_labels = locate_raster(moving_labels, moving_grid)
        if not force:
            _require_label_order(fixed_labels, moving_labels, resolved)
        scores |= _score_labels(fixed_labels, moving_labels, resolved.transform, backend)
    if landmarks is not None:
        scores |= _score_landmarks(landmarks, (fixed_grid, moving_grid), resolved.transform, coordinates)
    if has_transform:
        scores |= _score_regularity(resolved, fixed_grid, fixed_labels, backend)
    return scores


def _select_grid(image: ImageLike | None, label_map: LabelMap | None) -> Grid | None:
    """Return the grid of `image`, or else that of `label_map`."""
    if image is not None:
        return read_grid(image)
    return None if label_map is None else label_map.grid


def _require_label_order(fixed: LabelMap, moving: LabelMap, resolved: TransformWithGrids) -> None:
    if resolved.source and resolved.source.matches(fixed.grid) and not resolved.source.matches(moving.grid):
        raise InputError(
            f"{fixed.name}: is on the transform's moving grid. Give the fixed label map first, or pass `force=True`."
        )


def _score_labels(fixed: LabelMap, moving: LabelMap, transform: Transform, backend: Backend) -> Scores:
    labels = find_shared_labels(fixed, moving)
    moved = to_label_map(resample(moving, transform, fixed.grid, "nearest", backend))
    dice_by_label = compute_dice_on_grid(fixed, moved, labels)
    distances_mm = compute_hausdorff_95(fixed, moved, labels)
    valid_distances_mm = [distance_mm for distance_mm in distances_mm if distance_mm is not None]
    return {
        "dice": float(np.mean(list(dice_by_label.values()))),
        "hd95_mm": float(np.mean(valid_distances_mm)) if valid_distances_mm else None,
        "labels": {
            str(label): {"dice": dice, "hd95_mm": distance_mm}
            for (label, dice), distance_mm in zip(dice_by_label.items(), distances_mm, strict=True)
        },
        "unmatched_labels": find_unmatched_labels(fixed, moving),
    }


def _score_landmarks(
    landmarks: tuple[Any, Any],
    grids: tuple[Grid | None, Grid | None],
    transform: Transform,
    coordinates: CoordinateSystem | None,
) -> Scores:
    """Return the distances from the transformed fixed landmarks to the moving ones. Both pairs start with `fixed`."""

    def read_landmarks(source: Any, grid: Grid | None) -> FloatArray:
        """Return a row for each landmark, with NaN for one that is unset."""
        if not is_path(source):
            points = to_points("landmarks", source)
            if not (points.ndim == 2 and points.size and np.isfinite(points).all()):
                raise ArgumentError(
                    "`landmarks`: expected finite coordinates of shape (n, 3). Give one row for each point."
                )
            return points
        path = require_existing_path(source)
        point_file = read_points(path, coordinates, grid)
        if not point_file.has_z:
            require_planar_transform(path, transform, grids)
        return point_file.list_all_points()

    fixed, moving = map(read_landmarks, landmarks, grids)
    if fixed.shape != moving.shape:
        raise ArgumentError(
            f"`landmarks`: got {len(fixed)} fixed and {len(moving)} moving points, counting any that are unset. "
            "Give corresponding points, in the same order."
        )
    is_paired = np.isfinite(fixed + moving).all(1)
    if not is_paired.any():
        raise ArgumentError("`landmarks`: no point is set in both files. Place corresponding points.")
    transformed, outside_mask = trace_points(transform, fixed[is_paired])
    errors_mm = np.linalg.norm(transformed - moving[is_paired], axis=1)
    paired_errors_mm = iter(errors_mm.tolist())
    return {
        "landmark_mm": float(errors_mm.mean()),
        "landmarks_outside_field": int(outside_mask.sum()),
        "landmarks": [next(paired_errors_mm) if has_pair else None for has_pair in is_paired],
    }


def _score_regularity(
    resolved: TransformWithGrids, fixed_grid: Grid | None, fixed_labels: LabelMap | None, backend: Backend
) -> Scores:
    """Return the folding and SD log J over the foreground of `fixed_labels`, or else over the whole grid."""
    if isinstance(resolved.transform, Affine):
        regularity = Regularity(0.0, 0.0, 0.0)
    else:
        grid = require_fixed_grid(fixed_grid, resolved.name)
        if fixed_labels is None:
            mask = np.ones(grid.array_shape, bool)
        else:
            mask = resample(fixed_labels, Affine(np.eye(4)), grid, "nearest").array[0] != 0
        transform = resolved.transform.on(grid, backend).to_affine_and_field(backend)
        regularity = compute_regularity(transform, backend.to_device(mask) > 0, backend)
    return {
        "folded_percent": regularity.folded_percent,
        "folded_strict_percent": regularity.folded_strict_percent,
        "sd_log_j": regularity.sd_log_j,
    }


def list_score_rows(scores: Scores) -> list[tuple[str, str, Any]]:
    """Return `scores` as (measure, item, value) rows: the overall values, then those of each label and landmark."""
    rows: list[tuple[str, str, Any]] = [
        (measure, "all", value) for measure, value in scores.items() if not isinstance(value, dict | list)
    ]
    for label, label_scores in scores.get("labels", {}).items():
        rows += [(measure, label, value) for measure, value in label_scores.items()]
    for unmatched_labels in scores.get("unmatched_labels", {}).values():
        rows += [("dice", str(label), None) for label in unmatched_labels]
    rows += [("landmark_mm", str(index), error_mm) for index, error_mm in enumerate(scores.get("landmarks", []), 1)]
    return rows


def write_scores(scores: Scores, path: PathLike) -> None:
    """Write `scores` as JSON if the suffix of `path` is .json, and otherwise as CSV."""
    output_path = to_path(path)
    if output_path.suffix.lower() == ".json":
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(json.dumps(scores, indent=2) + "\n")
    else:
        write_table(output_path, ("measure", "item", "value"), list_score_rows(scores))
