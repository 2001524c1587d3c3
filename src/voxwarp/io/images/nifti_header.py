"""The geometry in NIfTI, MGZ and Analyze headers. `image` is a nibabel image throughout."""

import math
from dataclasses import replace
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import HeaderDataError

from voxwarp.errors import InputError, warn
from voxwarp.geometry.grid import SCANNER_SPACE, SPACE_CODES, Grid
from voxwarp.geometry.image import HeaderInfo
from voxwarp.io.images.conversion import build_grid
from voxwarp.io.images.stored import COLOR_CHANNEL_COUNTS, Components, VolumeLayout, VolumeStream
from voxwarp.kernels.backend import FloatArray

# ITK stores LPS vectors with the intent 1007, which names no coordinate system.
INTENT_CODES: dict[Components, int] = {
    "lps_vector": 1007,
    "vector": 1007,
    "ras_vector": 1006,
    "tensor": 1005,
    "colors": 2003,
}

_RGBA_INTENT = 2004
_COMPONENTS_BY_INTENT: dict[int, Components] = {code: name for name, code in INTENT_CODES.items()} | {
    _RGBA_INTENT: "colors"
}
_TIME_UNIT_MASK = 0x38  # Of xyzt_units
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # By NIfTI's codes for metres and micrometres. Any other code is taken as mm.
_SPATIAL_UNIT_MASK = 0x07  # Of xyzt_units
_LABEL_INTENTS = (1002, 1003)  # NIFTI_INTENT_LABEL and NIFTI_INTENT_NEURONAME
_MAX_NIFTI1_SIZE = 2**15 - 1  # Along one axis
_MATRIX_TOLERANCE = 1e-4  # Headers round to float32.
_SPACING_TOLERANCE = 1e-3  # Relative to the voxel size


def read_grid(image: Any, name: str) -> Grid:
    """Return the grid of `image`, with the space code of the form that `read_affine` uses."""
    header = image.header
    space_code = SCANNER_SPACE if _has_orientation(image) else 0
    if isinstance(header, nib.Nifti1Header):
        space_code = int(header["sform_code"] or header["qform_code"] or space_code)
    grid = build_grid(tuple(map(int, image.shape)), read_affine(image, name), name)
    return replace(grid, space_code=space_code if space_code in SPACE_CODES else SCANNER_SPACE)


def read_header_info(image: Any) -> HeaderInfo:
    """Return the facts that the header of `image` states besides its grid."""
    declares_labels = isinstance(image.header, nib.Nifti1Header) and image.header["intent_code"] in _LABEL_INTENTS
    return HeaderInfo(has_orientation=_has_orientation(image), declares_labels=declares_labels)


def read_layout(image: Any, name: str) -> VolumeLayout:
    """Return the meaning and the timing of the volumes of `image`."""
    header = image.header
    layout = VolumeLayout(shape=tuple(map(int, image.shape[3:])))
    if channel_names := image.dataobj.dtype.names:
        if layout.volume_count > 1 or len(channel_names) not in COLOR_CHANNEL_COUNTS:
            raise InputError(f"{name}: is a series of colour volumes, which is not supported. Save one volume.")
        return VolumeLayout(shape=(len(channel_names),), components="colors")
    if layout.volume_count == 1:
        return layout
    layout = replace(layout, time_step=float(header.get_zooms()[3]))
    if not isinstance(header, nib.Nifti1Header):
        return replace(layout, time_unit="msec" if isinstance(image, nib.MGHImage) else "sec")
    components = _COMPONENTS_BY_INTENT.get(int(header["intent_code"]), "volumes")
    if components == "colors" and layout.volume_count not in COLOR_CHANNEL_COUNTS:
        components = "volumes"
    time_unit = nib.nifti1.unit_codes.label.get(int(header["xyzt_units"]) & _TIME_UNIT_MASK, "unknown")
    return replace(layout, components=components, time_unit=time_unit, time_offset=float(header["toffset"]))


def read_affine(image: Any, name: str) -> FloatArray:
    """Return the matrix from voxel indices to RAS mm: for NIfTI the sform, else the qform, with pixdim's spacing."""
    header = image.header
    affine = np.array(header.get_best_affine() if image.affine is None else image.affine, np.float64)
    if not isinstance(header, nib.Nifti1Header):
        return affine
    pixdim = _get_pixdim(header)
    if not _has_orientation(image):
        warn(f"{name}: its header gives no orientation, so left and right are unknown. Using LPS axes, as ITK does.")
        affine = np.diag([-1, -1, 1, 1] * np.append(pixdim, 1))
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    spatial_axis_mask = np.append(image.shape, (1, 1))[:3] > 1
    # An in-memory image may have an affine that its header does not have yet.
    is_header_affine = np.allclose(affine, header.get_best_affine(), atol=_MATRIX_TOLERANCE)
    matches_pixdim = np.allclose(spacing[spatial_axis_mask], pixdim[spatial_axis_mask], _SPACING_TOLERANCE, atol=0)
    if is_header_affine and spacing.all() and not matches_pixdim:
        warn(
            f"{name}: its sform and pixdim disagree on the voxel size. "
            f"Using pixdim, {pixdim.round(4).tolist()}, as ITK does."
        )
        affine[:3, :3] *= pixdim / spacing
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_MASK, 1.0)
    return affine


def is_sheared(grid: Grid) -> bool:
    """Return whether the axes of `grid` are not orthogonal, which a qform cannot represent."""
    return not np.allclose(grid.directions.T @ grid.directions, np.eye(3), atol=_MATRIX_TOLERANCE)


def is_itk_compatible(image: Any) -> bool:
    """Return whether ITK can read `image` and gives it our geometry: it is NIfTI-1, with no conflicting forms."""
    header = image.header
    if not isinstance(header, nib.Nifti1Header) or isinstance(header, nib.Nifti2Header):
        return False
    if header["sform_code"] == 0 or header["qform_code"] == 0:
        return True
    tolerance_mm = _SPACING_TOLERANCE * _get_pixdim(header).min()
    with np.errstate(all="ignore"):
        try:
            return bool(np.allclose(header.get_sform(), header.get_qform(), atol=tolerance_mm))
        except (ValueError, HeaderDataError):  # Its quaternion is not a rotation.
            return False


def build_header(shape: tuple[int, ...], dtype: Any, grid: Grid) -> Any:
    """Return a NIfTI header with equal qform and sform, so that every program reads the same geometry."""
    header = nib.Nifti1Header() if max(shape) <= _MAX_NIFTI1_SIZE else nib.Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    space_code = grid.space_code or SCANNER_SPACE  # With 0, readers would ignore the matrix.
    header.set_qform(grid.affine, code=space_code)
    header.set_sform(grid.affine, code=space_code)
    header.set_xyzt_units("mm", "sec")
    header.set_slope_inter(1, 0)
    return header


def build_layout_header(volumes: VolumeStream) -> Any:
    """Return the header for `volumes`. Colours of 8 bits have an RGB type, and other components are on axis 5."""
    grid = volumes.grid
    layout = volumes.layout
    if layout.volume_count == 1:
        return build_header(grid.data_shape, volumes.dtype, grid)
    if layout.components == "volumes":
        header = build_header((*grid.shape, *layout.shape), volumes.dtype, grid)
        header["pixdim"][4] = layout.time_step
        header["toffset"] = layout.time_offset
        header.set_xyzt_units("mm", layout.time_unit)
        return header
    has_alpha = layout.components == "colors" and layout.volume_count == 4
    if layout.components == "colors" and volumes.dtype == np.uint8:
        return build_header(grid.shape, "RGBA" if has_alpha else "RGB", grid)
    component_shape = (
        layout.shape if layout.components != "colors" and len(layout.shape) > 1 else (1, layout.volume_count)
    )
    header = build_header((*grid.shape, *component_shape), volumes.dtype, grid)
    header["intent_code"] = _RGBA_INTENT if has_alpha else INTENT_CODES[layout.components]
    if layout.components == "tensor":
        header["intent_p1"] = math.isqrt(2 * layout.volume_count)  # The number of rows
    return header


def _has_orientation(image: Any) -> bool:
    """Return False for Analyze without SPM's .mat file, and for NIfTI whose qform and sform codes are both 0."""
    header = image.header
    if not isinstance(header, nib.AnalyzeHeader):  # NIfTI's header is a subclass.
        return True
    if isinstance(header, nib.Nifti1Header) and (header["sform_code"] or header["qform_code"]):
        return True
    return image.affine is not None and not np.allclose(image.affine, header.get_best_affine())


def _get_pixdim(header: Any) -> FloatArray:
    """Return the voxel size in the header's pixdim field, with 1 in place of 0 or NaN."""
    pixdim = np.abs(header["pixdim"][1:4]).astype(np.float64)
    return np.where(pixdim > 0, pixdim, 1)
