"""Resampling of images whose volumes are components: of colours, of vectors or of tensors."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from voxwarp.arguments import require_choice, require_flags
from voxwarp.errors import ArgumentError, InputError, warn
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.geometry.partial_field import exclude_unmatched_voxels
from voxwarp.geometry.reorientation import (
    DIAGONAL_FIRST,
    LOWER_TRIANGLE,
    UPPER_TRIANGLE,
    ComponentLayout,
    TensorOrder,
    VectorFrame,
    reorient_components,
    resample_directions,
)
from voxwarp.geometry.resample import Interpolation, InterpolationChoice, resample
from voxwarp.io.images.series import Series
from voxwarp.kernels.backend import Backend, FloatArray
from voxwarp.operations.flattening import flatten_transform

_DECLARED_LAYOUTS = {
    "vector": ComponentLayout("lps"),
    "lps_vector": ComponentLayout("lps"),
    "ras_vector": ComponentLayout("ras"),
    "tensor": ComponentLayout("voxel", LOWER_TRIANGLE),
    "lps_tensor": ComponentLayout("lps", UPPER_TRIANGLE),
}
# The frame of the tool that stores a tensor as six volumes in each order: FSL, MRtrix and DIPY
_TENSOR_FRAMES: dict[TensorOrder, VectorFrame] = {UPPER_TRIANGLE: "fsl", DIAGONAL_FIRST: "ras", LOWER_TRIANGLE: "voxel"}
_FSL_VECTOR_NAME = re.compile(r".*_V[123]\.|dyads\d+[._]")  # As dtifit and bedpostx name their outputs
_UNIT_NORM_TOLERANCE = 0.01
_MIN_UNIT_FRACTION = 0.95  # Of the voxels that are not zero
_MIN_POSITIVE_FRACTION = 0.5  # Of the tensors. A fit to noise gives some negative eigenvalues.

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ComponentImage:
    """All the components of an image, in memory.

    Attributes:
        values: The (C, Z, Y, X) components.
        layout: Their meaning. Colours are resampled without rotation.
    """

    values: FloatArray
    layout: ComponentLayout | Literal["colors"]
    grid: Grid

    def resample_volumes(
        self,
        transform: Transform,
        grid: Grid,
        interpolation: InterpolationChoice,
        fill: float | None,
        backend: Backend,
    ) -> list[Image]:
        """Return the components on `grid`. `auto` is `linear`, and `label` is `nearest`, which mixes no components."""
        method: Interpolation = "linear" if interpolation == "auto" else interpolation
        method = "nearest" if method == "label" else method
        flattened = flatten_transform(transform, grid, backend, is_exported=False)
        sampled = exclude_unmatched_voxels(flattened, transform, backend)

        def resample_array(array: FloatArray, method: Interpolation = method, fill: float | None = 0) -> FloatArray:
            image = Image.from_array(array[None], self.grid)
            return resample(image, sampled, grid, method, backend, fill).array[0]

        if self.layout == "colors":
            moved = _round_to_dtype(np.array([resample_array(array, fill=fill) for array in self.values]), self.values)
        else:
            first_method = "nearest" if self.layout.is_direction else method
            moved = np.array([resample_array(array, first_method) for array in self.values])
            if first_method != method:
                moved = resample_directions(self.values, moved, resample_array)
            reorient_components(moved, self.layout, flattened, self.grid, grid)
            if fill:
                moved[:, resample_array(np.ones_like(self.values[0]), "nearest") == 0] = fill
        return [Image.from_array(array[None], grid) for array in moved]


def _round_to_dtype(moved: FloatArray, original: NDArray[Any]) -> FloatArray:
    if original.dtype.kind == "f":
        return moved
    limits = np.iinfo(original.dtype)
    return np.rint(np.nan_to_num(moved)).clip(limits.min, limits.max).astype(original.dtype)


def resolve_vector_options(vectors: bool | None, frame: VectorFrame | None) -> bool | None:
    """Validate both options, and return `vectors`, which a `frame` implies."""
    if vectors is not None:
        require_flags(vectors=vectors)
    if frame is None:
        return vectors
    require_choice("vector_frame", frame, VectorFrame)
    if vectors is False:
        raise ArgumentError("`vector_frame`: has no meaning with `vectors=False`. Omit one of them.")
    return True


def read_components(series: Series, vectors: bool | None, frame: VectorFrame | None) -> ComponentImage | None:
    """Return the colours, vectors or tensors of `series`, or None if its volumes are independent scalar images.

    Args:
        vectors: Whether the volumes are vectors or tensors. None decides by the header, and then by their norm.
        frame: The axes of the components, in place of those that the header or the file's name implies.
    """
    layout = _DECLARED_LAYOUTS.get(series.components)
    expected_counts = (6,) if layout and layout.tensor_order else (3, 2 if series.grid.shape[2] == 1 else 3)
    layout = layout if series.volume_count in expected_counts else None
    if series.components == "colors" or (layout and not vectors and series.first_volume.data.dtype == np.uint8):
        return ComponentImage(_read_values(series), "colors", series.grid)  # ITK gives RGB in NIfTI a vector intent.
    if vectors is False or not (vectors or layout or series.volume_count == 3):
        return None
    if not layout and series.volume_count % 3:
        raise InputError(
            f"{series.name}: has {series.volume_count} volumes, but `vectors` needs 3 for each vector, "
            "or 6 for a tensor. Omit it."
        )
    values = _read_values(series).astype(np.float32, copy=False)
    if len(values) == 2:
        values = np.concatenate([values, np.zeros_like(values[:1])])
    is_direction = len(values) == 3 and _has_unit_norm(values)
    is_inferred = not (vectors or layout)
    if is_inferred and not is_direction:
        return None
    if is_inferred and np.isin(values, (0, 1)).all():
        warn(
            f"{series.name}: holds three masks or unit vectors along the axes, and is resampled as scalars. "
            "Pass `vectors=True` to rotate them, or `vectors=False` to confirm."
        )
        return None
    layout = layout or _infer_layout(values, series.name)
    layout = replace(layout, frame=frame or layout.frame, is_direction=is_direction)
    content = "tensors" if layout.tensor_order else "unit vectors" if is_direction else "vectors"
    message = f"{series.name}: holds {content}, which are rotated with the tissue, in the {layout.frame} frame."
    if is_inferred:
        warn(f"{message} Set `vector_frame` if that is not their frame, or pass `vectors=False` for scalars.")
    else:
        logger.info("%s", message)
    return ComponentImage(values, layout, series.grid)


def _read_values(series: Series) -> FloatArray:
    return np.concatenate([volume.array for volume in series.read_volumes()])


def _has_unit_norm(values: FloatArray) -> bool:
    squared_norms = np.einsum("i...,i...->...", values, values)
    squared_norms = squared_norms[squared_norms > 0]
    unit_count = np.count_nonzero(np.abs(squared_norms - 1) < 2 * _UNIT_NORM_TOLERANCE)
    return bool(unit_count > _MIN_UNIT_FRACTION * squared_norms.size)


def _infer_layout(values: FloatArray, name: str) -> ComponentLayout:
    """Return the layout of volumes without an intent. Six are a tensor if some order makes it positive."""
    if len(values) == 6:
        samples = values[:, np.isfinite(values).all(0) & values.any(0)]
        positive_counts = {order: _count_positive_tensors(samples, order) for order in _TENSOR_FRAMES}
        order = max(positive_counts, key=positive_counts.__getitem__)
        if positive_counts[order] >= _MIN_POSITIVE_FRACTION * samples.shape[1]:
            return ComponentLayout(_TENSOR_FRAMES[order], order)
    return ComponentLayout("fsl" if _FSL_VECTOR_NAME.match(PurePath(name).name) else "ras")


def _count_positive_tensors(samples: FloatArray, order: TensorOrder) -> int:
    """Return how many of the (6, n) `samples` have a positive trace and no negative 2×2 principal minor."""
    diagonal = {row: samples[index] for index, (row, column) in enumerate(order) if row == column}
    has_valid_minors = [
        diagonal[row] * diagonal[column] >= samples[index] ** 2 for index, (row, column) in enumerate(order)
    ]
    return int(np.count_nonzero(np.all(has_valid_minors, 0) & (sum(diagonal.values()) > 0)))
