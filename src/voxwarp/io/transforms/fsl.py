"""FSL's matrices, warps and spline coefficients, and MCFLIRT's directories of matrices.

FSL's coordinates are voxel indices times the voxel size, with the first axis reversed on a right-handed grid.
"""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.composite import compose_transforms
from voxwarp.geometry.grid import MAX_COORDINATE_MM, Grid, build_affine, is_invertible_affine
from voxwarp.geometry.reorientation import is_flipped_by_fsl
from voxwarp.geometry.spline import SplineTransform
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.geometry.transform_series import TransformSeries
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images import nifti
from voxwarp.io.limits import require_within_limit
from voxwarp.io.transforms import fields
from voxwarp.io.transforms.fields import FieldEncoding
from voxwarp.io.transforms.text_matrix import read_matrix, write_matrix
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.kernels.backend import FloatArray

_FIELD_INTENT = 2006  # FSL_FNIRT_DISPLACEMENT_FIELD
_CUBIC_SPLINE_INTENT = 2007  # FSL_CUBIC_SPLINE_COEFFICIENTS
_OTHER_INTENTS = (2008, 2009, 2016, 2017, 2018)  # DCT and quadratic coefficients, and the outputs of topup
_RELATIVE_INTENT_NAME = "relative warp"  # It marks our exports, whose content need not be inspected.
_KNOT_PADDING = 2
_MATRIX_NAME = re.compile(r"MAT_(\d+)")

logger = logging.getLogger(__name__)


def read_affine(path: Path, moving: Grid | None, fixed: Grid | None) -> TransformWithGrids:
    """Read a FLIRT matrix, which maps FSL's coordinates of `moving` to those of `fixed`."""
    moving, fixed = _require_grids(path, moving, fixed)
    matrix = np.linalg.solve(read_matrix(path) @ _build_ras_to_fsl(moving), _build_ras_to_fsl(fixed))
    return TransformWithGrids(Affine(matrix), moving, fixed, str(path))


def write_affine(transform: Affine, moving: Grid, fixed: Grid, path: Path) -> None:
    """Write `transform` as a FLIRT matrix."""
    write_matrix(_build_ras_to_fsl(fixed) @ np.linalg.inv(_build_ras_to_fsl(moving) @ transform.matrix), path)


def list_matrix_files(directory: Path) -> list[Path]:
    """Return the files MAT_0000, MAT_0001 and so on in `directory`, in the order of their numbers."""
    with translate_parse_errors(directory, "a directory of transforms"):
        paths = [path for path in directory.iterdir() if _MATRIX_NAME.fullmatch(path.name)]
    return sorted(paths, key=_get_matrix_index)


def _get_matrix_index(path: Path) -> int:
    return int(path.name.removeprefix("MAT_"))


def read_matrix_directory(directory: Path, moving: Grid | None, fixed: Grid | None) -> TransformWithGrids:
    """Read the output of `mcflirt -mats`. If only one grid is known, the reference is taken to be on the series'."""
    paths = list_matrix_files(directory)
    indices = list(map(_get_matrix_index, paths))
    for index, stored_index in enumerate(indices or [-1]):
        if stored_index != index:
            raise InputError(f"{directory}: lacks the matrix MAT_{index:04}. Copy the directory again.")
    moving, fixed = _require_grids(directory, moving or fixed, fixed or moving)
    series = TransformSeries([read_affine(path, moving, fixed).transform for path in paths], str(directory))
    return TransformWithGrids(series, moving, fixed, str(directory))


def is_warp(file: Any) -> bool:
    """Return whether the nibabel image `file` has one of FSL's intent codes."""
    return file.header["intent_code"] in (_FIELD_INTENT, _CUBIC_SPLINE_INTENT, *_OTHER_INTENTS)


def read_warp(path: Path, moving: Grid | None, fixed: Grid | None) -> TransformWithGrids:
    """Read a relative or an absolute warp, or FNIRT's coefficients.

    As in `applywarp`, `fixed` may have another voxel size than the warp: the two share FSL's coordinates.
    """
    file = nifti.open_file(path)
    intent = file.header["intent_code"]
    if intent == _CUBIC_SPLINE_INTENT:
        return _read_coefficients(file, path, *_require_grids(path, moving, fixed))
    if intent not in (0, _FIELD_INTENT) or file.shape[3:] != (3,):
        raise InputError(
            f"{path}: is neither an FSL warp of three volumes, nor cubic coefficients of FNIRT. "
            "Make a warp with convertwarp."
        )
    values, grid = fields.read_vector_image(file, path)
    moving, fixed = _require_grids(path, moving, fixed or grid)
    is_marked_relative = fields.get_header_text(file, "intent_name") == _RELATIVE_INTENT_NAME
    is_absolute = not is_marked_relative and _is_absolute(values, grid)
    logger.info("%s: read as FSL's %s warp.", path, "absolute" if is_absolute else "relative")
    ras_to_fixed = _build_ras_to_fsl(fixed)
    grid = grid.apply_affine(np.linalg.solve(ras_to_fixed, _build_ras_to_fsl(grid)))
    encoding = FieldEncoding(_build_ras_to_fsl(moving), ras_to_fixed * (not is_absolute))
    return TransformWithGrids(encoding.decode_field(values, grid, path), moving, fixed, str(path))


def write_warp(transform: Dense, moving: Grid, fixed: Grid, path: Path) -> None:
    """Write `transform` as a relative warp."""
    values = FieldEncoding(_build_ras_to_fsl(moving), _build_ras_to_fsl(fixed)).encode_field(transform)
    header_fields: dict[str, Any] = {"intent_code": _FIELD_INTENT, "intent_name": _RELATIVE_INTENT_NAME}
    if not fixed.space_code:  # With an orientation, FSL would mirror the warp but not its reference.
        header_fields |= {"qform_code": 0, "sform_code": 0}
    fields.write_vector_image(path, values, fixed, False, **header_fields)


def _is_absolute(values: FloatArray, grid: Grid) -> bool:
    """Return whether subtracting each voxel's coordinates reduces the spread of `values`, which is FSL's test."""
    stride = max(min(grid.shape) // 16, 1)
    samples = values[:, ::stride, ::stride, ::stride].astype(np.float64)
    voxel_to_fsl = (_build_ras_to_fsl(grid) @ grid.array_affine)[:3, :3]
    coordinates = np.tensordot(voxel_to_fsl, np.indices(samples.shape[1:]) * stride, 1)
    is_valid = np.isfinite(samples).all(0)
    return bool(
        is_valid.any() and (samples - coordinates)[:, is_valid].std(1).sum() < samples[:, is_valid].std(1).sum()
    )


def _read_coefficients(file: Any, path: Path, moving: Grid, fixed: Grid) -> TransformWithGrids:
    """Read the output of `fnirt --cout`.

    Its pixdim is the knot spacing in voxels, its intent parameters are the voxel size, and its sform is the FLIRT
    matrix from which FNIRT started.
    """
    if is_flipped_by_fsl(fixed):
        raise InputError(
            f"{path}: FNIRT's coefficients are supported only for a reference in radiological order. "
            "Make a warp with convertwarp."
        )
    require_within_limit(file.shape, str(path))
    with translate_parse_errors(path, "a coefficient file of FNIRT"):
        header = file.header
        knot_spacing = header["pixdim"][1:4] * [header[f"intent_p{axis}"] for axis in "123"]
        flirt_matrix = header.get_sform()
        if file.shape[3:] != (3,) or not is_invertible_affine(flirt_matrix):
            raise ValueError("it does not have three volumes and an invertible sform")
        # The first control point is one interval before the first voxel. Those that FNIRT omits are zero.
        coefficients = np.pad(nifti.read_vectors(file, str(path)), [(0, 0), *[(_KNOT_PADDING, _KNOT_PADDING)] * 3])
        if not (np.abs(coefficients) < MAX_COORDINATE_MM).all():
            raise ValueError("a coefficient is not finite")
        control_affine = build_affine(np.diag(knot_spacing), -(1 + _KNOT_PADDING) * knot_spacing)
        spline = SplineTransform(Grid(coefficients.shape[:0:-1], control_affine), coefficients, Affine(np.eye(4)))
    transform = compose_transforms(
        Affine(_build_ras_to_fsl(fixed)),
        spline.add_affine(Affine(flirt_matrix).inverse),
        Affine(_build_ras_to_fsl(moving)).inverse,
    )
    return TransformWithGrids(transform, moving, fixed, str(path))


def _require_grids(path: Path, moving: Grid | None, fixed: Grid | None) -> tuple[Grid, Grid]:
    if moving is None or fixed is None:
        raise InputError(
            f"{path}: FSL's transforms need both of their images. "
            "Give `reference` and, unless the input is the other image, `source`."
        )
    return moving, fixed


def _build_ras_to_fsl(grid: Grid) -> FloatArray:
    """Return the 4×4 matrix from RAS mm to FSL's coordinates of `grid`."""
    flip = build_affine(np.diag([-1, 1, 1]), [grid.shape[0] - 1, 0, 0]) if is_flipped_by_fsl(grid) else np.eye(4)
    return build_affine(np.diag(grid.spacing)) @ flip @ np.linalg.inv(grid.affine)
