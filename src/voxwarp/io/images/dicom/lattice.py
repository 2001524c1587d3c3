"""The regular grid on which the frames of a DICOM stack lie. Coordinates are in LPS mm."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.io.images.dicom.frames import Frame
from voxwarp.kernels.backend import FloatArray

_MAX_ERROR_VOXELS = 0.05
_MAX_ROUNDING_SHEAR_VOXELS = 0.02  # A smaller offset of the last slice from the normal is rounding, and not a tilt.
_REMEDY = "Export the complete series again, or resample it with dcm2niix."


@dataclass(frozen=True)
class Lattice:
    """The geometry of a stack, and the slice that each of its frames belongs to."""

    axes: FloatArray  # (3, 3): the steps of one column, one row and one slice
    origin: FloatArray
    slice_indices: NDArray[np.intp]

    @property
    def slice_count(self) -> int:
        """The number of slices."""
        return int(self.slice_indices.max()) + 1


def fit_lattice(frames: list[Frame], name: str, allow_gaps: bool = False) -> Lattice:
    """Return the lattice of `frames`, which is sheared if the gantry was tilted.

    Args:
        allow_gaps: Whether slices may be absent, as the empty ones of a segmentation are.

    Raises:
        InputError: If any pixel is further than a twentieth of a voxel from its position on the lattice.
    """
    frame_format = frames[0].format
    normal = frame_format.normal
    column_direction = frame_format.directions[:, 0] / np.linalg.norm(frame_format.directions[:, 0])
    plane_axes = np.transpose([column_direction, np.cross(normal, column_direction)]) * frame_format.spacing_mm
    positions = np.array([frame.position for frame in frames], float)
    if not (np.isfinite(positions).all() and np.isfinite(plane_axes).all() and (frame_format.spacing_mm > 0).all()):
        raise ValueError("it has an invalid ImagePositionPatient or PixelSpacing")
    distances = positions @ normal
    order = np.argsort(distances, kind="stable")
    steps = np.diff(distances[order], prepend=distances.min())
    is_new_slice = steps > _MAX_ERROR_VOXELS * frame_format.spacing_mm.min()
    gaps = steps[is_new_slice]
    slice_indices = np.empty(len(frames), np.intp)
    slice_indices[order] = np.cumsum(is_new_slice)
    attributes = frames[0].attributes
    stated_spacings = [abs(attributes.get_number(keyword)) for keyword in ("SpacingBetweenSlices", "SliceThickness")]
    if allow_gaps and len(gaps):
        slice_indices = _index_sparse_slices(distances - distances.min(), gaps.min(), stated_spacings)
    origin = positions[order[0]]
    slice_axis = normal * (stated_spacings[0] or stated_spacings[1] or 1)
    if len(gaps):
        extent = positions[order[-1]] - origin
        if np.abs(np.linalg.pinv(plane_axes) @ extent).max() < _MAX_ROUNDING_SHEAR_VOXELS:
            extent = normal * (extent @ normal)
        slice_axis = extent / slice_indices.max()
    lattice = Lattice(np.column_stack([plane_axes, slice_axis]), origin, slice_indices)
    _require_frames_on_lattice(frames, positions, lattice, gaps, name)
    return lattice


def _index_sparse_slices(distances: FloatArray, min_gap: float, stated_spacings: list[float]) -> NDArray[np.intp]:
    """Return `distances` in units of the stated slice spacing, of `min_gap` or of the stated slice thickness.

    The first of those that divides all distances is used, or else `min_gap`.
    """

    def divides_distances(spacing: float) -> bool:
        if not 0 < spacing <= min_gap * (1 + _MAX_ERROR_VOXELS):
            return False
        return bool(np.abs((distances / spacing + 0.5) % 1 - 0.5).max() < _MAX_ERROR_VOXELS)

    slice_spacing, slice_thickness = stated_spacings
    spacing = next(filter(divides_distances, (slice_spacing, min_gap, slice_thickness)), min_gap)
    return np.rint(distances / spacing).astype(np.intp)


def _require_frames_on_lattice(
    frames: list[Frame], positions: FloatArray, lattice: Lattice, gaps: FloatArray, name: str
) -> None:
    """Raise `InputError` unless the four corner pixels of each frame are within `_MAX_ERROR_VOXELS` of the lattice."""
    to_voxels = np.linalg.inv(lattice.axes)
    row_count, column_count = frames[0].format.pixel_format.shape
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * [column_count - 1, row_count - 1]
    format_indices = {frame_format: index for index, frame_format in enumerate({frame.format for frame in frames})}
    plane_axes = np.array([item.directions * item.spacing_mm for item in format_indices])
    corner_errors = corners @ (to_voxels @ (plane_axes - lattice.axes[:, :2])).swapaxes(1, 2)  # (format, corner, 3)
    position_errors = (positions - lattice.origin) @ to_voxels.T - np.outer(lattice.slice_indices, [0, 0, 1])
    errors = np.abs(position_errors[:, None] + corner_errors[[format_indices[frame.format] for frame in frames]])
    if errors.max() <= _MAX_ERROR_VOXELS:
        return
    if np.abs(position_errors[:, 2]).max() > _MAX_ERROR_VOXELS and len(gaps):
        cause = f"slices are missing or uneven: their spacing ranges from {gaps.min():.4g} to {gaps.max():.4g} mm"
    elif np.abs(position_errors).max() > _MAX_ERROR_VOXELS:
        cause = "slices are shifted against each other within their plane"
    else:
        cause = "slices differ in orientation or pixel spacing"
    worst_frame = frames[int(errors.max((1, 2)).argmax())]
    raise InputError(
        f"{name}: its {cause}. {worst_frame.header.path} is {errors.max():.2g} voxels off a regular grid, and the "
        f"limit is {_MAX_ERROR_VOXELS}. {_REMEDY}"
    )


def arrange_volumes(frames: list[Frame], lattice: Lattice, name: str) -> list[tuple[Frame, ...]]:
    """Return the frames of each volume in slice order, or raise `InputError` unless all volumes are complete."""
    slices: list[list[Frame]] = [[] for _ in range(lattice.slice_count)]
    for frame, slice_index in zip(frames, lattice.slice_indices.tolist(), strict=True):
        slices[slice_index].append(frame)
    counts = list(map(len, slices))
    if min(counts) < max(counts):
        raise InputError(
            f"{name}: its slices are missing or repeated: some positions have {min(counts)} images, and others "
            f"{max(counts)}. Export the complete series again, or remove the files of the incomplete volume."
        )
    if counts[0] > 1:
        slices = [sorted(slice_frames, key=Frame.get_order_key) for slice_frames in slices]
    return list(zip(*slices, strict=True))
