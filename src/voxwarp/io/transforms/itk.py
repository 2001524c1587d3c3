"""The transforms of ITK and ANTs, whose coordinates are LPS mm. `itk_records` has their containers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import compose_transforms, invert
from voxwarp.geometry.grid import LPS_TO_RAS, MAX_COORDINATE_MM, Grid, build_affine, is_invertible_affine
from voxwarp.geometry.image import Image
from voxwarp.geometry.spline import SplineTransform
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.geometry.transform_series import TransformSeries
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images import nifti, nifti_header, simpleitk
from voxwarp.io.images.formats import select_writer
from voxwarp.io.images.series import open_series
from voxwarp.io.images.stored import VolumeLayout, VolumeStream
from voxwarp.io.limits import require_within_limit
from voxwarp.io.transforms import fields
from voxwarp.io.transforms.itk_records import Record, read_text_records, write_records
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray

_MAX_OUT_OF_PLANE_COEFFICIENT = 1e-5
_MATRIX_CLASSES = ("AffineTransform", "MatrixOffsetTransformBase", "Rigid3DTransform")
# The parameter counts of the other linear classes that SimpleITK reads, by dimension. With fewer, it would crash.
_PARAMETER_COUNTS = {
    "IdentityTransform": {2: 0, 3: 0},
    "TranslationTransform": {2: 2, 3: 3},
    "ScaleTransform": {2: 2, 3: 3},
    "ScaleLogarithmicTransform": {3: 3},
    "Rigid2DTransform": {2: 3},
    "Euler2DTransform": {2: 3},
    "Similarity2DTransform": {2: 4},
    "CenteredRigid2DTransform": {2: 5},
    "VersorTransform": {3: 3},
    "Euler3DTransform": {3: 6},
    "VersorRigid3DTransform": {3: 6},
    "QuaternionRigidTransform": {3: 7},
    "Similarity3DTransform": {3: 7},
    "ScaleVersor3DTransform": {3: 9},
    "ScaleSkewVersor3DTransform": {3: 15},
}
_ITK3_SPLINE_CLASS = "BSplineDeformableTransform"


def is_planar(grid: Grid, linear: Affine) -> bool:
    """Return whether `grid` is an axial slice that `linear` maps to an axial slice, which ITK can treat as 2-D."""
    matrices = np.array([grid.directions, linear.matrix[:3, :3]])
    return grid.shape[2] == 1 and bool(np.abs(matrices[:, 2, :2]).max() < _MAX_OUT_OF_PLANE_COEFFICIENT)


def build_affine_record(transform: Affine, planar: bool = False) -> Record:
    """Return `transform` as an AffineTransform about the origin, which is 2-D if `planar`."""
    ndim = 2 if planar else 3
    matrix = _swap_ras_and_lps(transform.matrix)
    return Record("AffineTransform", ndim, np.append(matrix[:ndim, :ndim], matrix[:ndim, 3]), np.zeros(ndim))


def write_affine(transform: Affine, path: Path, planar: bool = False) -> None:
    """Write `transform` to a .mat, .h5 or text file. With `planar`, it is 2-D."""
    write_records([build_affine_record(transform, planar)], path)


def write_affine_list(transforms: Sequence[Affine], path: Path) -> None:
    """Write one 3-D transform for each volume of a series, as fMRIPrep does."""
    write_records([build_affine_record(transform) for transform in transforms], path)


def read_affine_list(path: Path) -> list[Affine]:
    """Read a text file that `write_affine_list` wrote."""
    with translate_parse_errors(path, "a list of ITK transforms"):
        return [_convert_linear_record(record, path) for record in read_text_records(path)]


def write_field(transform: Dense, path: Path) -> None:
    """Write `transform` as a NIfTI vector image of shape (X, Y, Z, 1, 3), or (X, Y, 1, 1, 2) if it is planar."""
    ndim = 2 if is_planar(transform.grid, transform.linear) else 3
    header = nifti_header.build_header((*transform.grid.shape, 1, ndim), np.float32, transform.grid)
    header.set_intent(fields.VECTOR_INTENT)
    # Subtracting from 0 gives no negative zeros, as negating would.
    planes = (0 - plane if axis < 2 else plane for axis in range(ndim) for plane in transform.vectors[axis])
    nifti.write_blocks(path, header, planes)


def write_field_record(transform: Dense, path: Path) -> None:
    """Write `transform` as a DisplacementFieldTransform to an .h5 file."""
    vectors = _convert_to_lps(transform)
    geometry = np.concatenate(get_lps_geometry(transform.grid, len(vectors)), None)
    write_records(
        [Record("DisplacementFieldTransform", len(vectors), np.moveaxis(vectors, 0, -1).ravel(), geometry)], path
    )


def write_field_image(transform: Dense, path: Path) -> None:
    """Write `transform` as a NRRD or MetaImage vector image."""
    vectors = _convert_to_lps(transform)
    grid = replace(transform.grid, is_flat=len(vectors) == 2)
    components = (Image.from_array(component[None], grid) for component in vectors)
    layout = VolumeLayout(shape=(len(vectors),), components="lps_vector", is_interleaved=True)
    select_writer(path, layout.components)(VolumeStream(next(components), components, layout), path)


def _convert_to_lps(transform: Dense) -> FloatArray:
    """Return the (3, Z, Y, X) displacements in LPS mm, with two components if `transform` is planar."""
    vectors = transform.vectors[: 2 if is_planar(transform.grid, transform.linear) else 3].copy()
    vectors[:2] *= -1
    return vectors


def get_lps_geometry(grid: Grid, ndim: int) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return ITK's size, origin, spacing and direction matrix for the first `ndim` axes of `grid`."""
    lps_grid = grid.apply_affine(LPS_TO_RAS)
    size = np.array(grid.shape[:ndim], float)
    return size, lps_grid.affine[:ndim, 3], lps_grid.spacing[:ndim], lps_grid.directions[:ndim, :ndim]


def is_field(file: Any) -> bool:
    """Return whether the nibabel image `file` has the shape and the intent of a displacement field."""
    has_vector_intent = file.header["intent_code"] in (fields.VECTOR_INTENT, fields.DISPLACEMENT_INTENT)
    return has_vector_intent and file.shape[3:] in [(1, 2), (1, 3)]


def read_field(path: Path, grid: Grid | None = None, linear: Affine | None = None) -> Dense:
    """Read a displacement field from a NIfTI vector image: in RAS with the intent DISPVECT, and otherwise in LPS.

    Args:
        grid: The exact grid, if it is known. The file stores it only in float32.
        linear: The linear part, if it is known. The file does not store it, so by default it is fitted.
    """
    file = nifti.open_file(path)
    vectors, stored_grid = fields.read_vector_image(file, path)
    if file.header["intent_code"] != fields.DISPLACEMENT_INTENT:
        np.negative(vectors[:2], out=vectors[:2])
    if grid is None or linear is None:
        return fields.build_field(fields.append_zero_component(vectors), stored_grid, path)
    if stored_grid.shape != grid.shape or not np.isfinite([vectors.min(), vectors.max()]).all():
        raise InputError(f"{path}: is corrupt: it is not a finite field on {grid}. Register the pair again.")
    if len(vectors) == 2:  # The linear part supplies the displacement along z.
        vectors = np.concatenate([vectors, linear.on(grid).vectors[2:]])
    return Dense(grid, vectors, linear)


def read_field_image(path: Path) -> Dense:
    """Read a displacement field from a NRRD or MetaImage vector image."""
    series = open_series(path)
    if series is None or series.components != "lps_vector" or series.volume_count not in (2, 3):
        raise InputError(f"{path}: is an image, not a field with a vector in each voxel. Give a transform.")
    vectors = cpu.zeros((3, *series.grid.array_shape))
    for axis, component in enumerate(series.read_volumes()):
        vectors[axis] = component.array[0]
    vectors[:2] *= -1
    return fields.build_field(vectors, series.grid, path)


def read_transforms(path: Path, read_records: Callable[[Path], list[Record]]) -> TransformWithGrids:
    """Read a single transform or a composite. A list without a composite is a `TransformSeries`."""
    with translate_parse_errors(path, "an ITK transform"):
        records = read_records(path)
        if not records:
            raise ValueError("it lists no transform")
        is_composite = records[0].class_name == "CompositeTransform"
        steps: list[Any] = [convert_record(record, path) for record in records[is_composite:]]
        if records[0].class_name == _ITK3_SPLINE_CLASS and len(steps) == 2 and isinstance(steps[1], Affine):
            steps = [steps[0].add_affine(steps[1])]  # ITK 3 stores the bulk transform of a B-spline after it.
        if len(steps) > 1 and not is_composite:
            return TransformWithGrids(TransformSeries(steps, str(path)), None, None, str(path))
        target = getattr(steps[-1], "grid", None) if steps else None
        return TransformWithGrids(compose_transforms(*reversed(steps)), None, target, str(path))


def convert_record(record: Record, path: Path) -> Transform:
    """Return the transform of `record`. Raise `ValueError` if it is invalid, and `InputError` if it is unsupported."""
    if record.ndim not in (2, 3):
        raise InputError(f"{path}: holds a {record.ndim}-D transform. Give a 2-D or 3-D one.")
    if record.class_name.endswith("DisplacementFieldTransform"):
        transform = _convert_field_record(record, path)
    elif record.class_name.endswith(("BSplineTransform", _ITK3_SPLINE_CLASS)):
        transform = _convert_spline_record(record, path)
    else:
        return _convert_linear_record(record, path)
    return invert(transform) if record.class_name.startswith("Inverse") else transform  # As 3D Slicer saves it


def build_grid(geometry: FloatArray, ndim: int, path: Path) -> Grid:
    """Return the grid of the concatenated size, origin, spacing and direction matrix, as `get_lps_geometry` gives."""
    if len(geometry) != ndim * (ndim + 3) or not (np.abs(geometry) < MAX_COORDINATE_MM).all():
        raise ValueError("the size, origin, spacing and direction of a grid are incomplete or not finite")
    size, origin, spacing, directions = np.split(geometry.astype(np.float64), [ndim, 2 * ndim, 3 * ndim])
    require_within_limit(tuple(size.astype(int)), str(path))
    grid = Grid(tuple(size), simpleitk.build_ras_affine(spacing, origin, directions))
    if not grid.is_regular:
        raise ValueError("a grid is singular")
    return grid


def _convert_field_record(record: Record, path: Path) -> Transform:
    grid = build_grid(record.fixed_parameters, record.ndim, path)
    _require_parameter_count(record, grid.size * record.ndim)
    vectors = _convert_to_ras(np.moveaxis(record.parameters.reshape(*grid.array_shape, record.ndim), -1, 0))
    field = fields.build_field(vectors, grid, path)
    # As in ITK, it is the identity outside its grid. The file holds any linear part as a separate transform.
    return replace(field, linear=Affine(np.eye(4)))


def _convert_spline_record(record: Record, path: Path) -> Transform:
    grid = build_grid(record.fixed_parameters, record.ndim, path)
    _require_parameter_count(record, grid.size * record.ndim)
    _require_finite(record.parameters)
    coefficients = _convert_to_ras(record.parameters.reshape(record.ndim, *grid.array_shape))
    return SplineTransform(grid, coefficients, Affine(np.eye(4)), record.spline_order)


def _convert_to_ras(lps_vectors: FloatArray) -> FloatArray:
    """Return (2 or 3, Z, Y, X) LPS vectors as a new float32 array of three RAS components."""
    vectors = fields.append_zero_component(np.array(lps_vectors, np.float32, order="C"))
    vectors[:2] *= -1
    return vectors


def _convert_linear_record(record: Record, path: Path) -> Affine:
    ndim = record.ndim
    _require_finite(np.append(record.parameters, record.fixed_parameters))
    if not len(record.fixed_parameters):
        record = replace(record, fixed_parameters=np.zeros(ndim))
    if len(record.fixed_parameters) < ndim:
        raise ValueError("its centre of rotation is incomplete")
    if record.class_name in _MATRIX_CLASSES:
        _require_parameter_count(record, ndim * (ndim + 1))
        linear: FloatArray = record.parameters[:-ndim].reshape(ndim, ndim).astype(np.float64)
        centre = record.fixed_parameters[:ndim]
        offset: FloatArray = record.parameters[-ndim:] + centre - linear @ centre
    else:
        linear, offset = _evaluate_with_itk(record, path)
    matrix = build_affine(np.eye(3))
    matrix[:ndim, :ndim] = linear
    matrix[:ndim, 3] = offset
    if not is_invertible_affine(matrix):
        raise InputError(f"{path}: its matrix is singular or not finite. Check its values.")
    return Affine(_swap_ras_and_lps(matrix))


def _evaluate_with_itk(record: Record, path: Path) -> tuple[FloatArray, FloatArray]:
    """Return the matrix and the offset of any other linear parametrisation, from the points to which ITK maps it."""
    parameter_count = _PARAMETER_COUNTS.get(record.class_name, {}).get(record.ndim)
    if parameter_count is None:
        raise InputError(f"{path}: holds a {record.class_name}, which is not supported. Convert it to a field.")
    _require_parameter_count(record, parameter_count)
    import SimpleITK

    with TemporaryDirectory() as directory:  # SimpleITK builds a transform of any class only from a file.
        write_records([record], record_path := Path(directory, "transform.tfm"))
        itk_transform = SimpleITK.ReadTransform(str(record_path))
    points = np.array([itk_transform.TransformPoint(point) for point in np.eye(record.ndim + 1, record.ndim).tolist()])
    return (points[:-1] - points[-1]).T, points[-1]


def _require_parameter_count(record: Record, expected_count: int) -> None:
    if len(record.parameters) != expected_count:
        cause = "truncated file: " * (len(record.parameters) < expected_count)
        raise ValueError(f"{cause}its {record.class_name} has {len(record.parameters)} of {expected_count} parameters")


def _require_finite(parameters: FloatArray) -> None:
    if not (np.abs(parameters) < MAX_COORDINATE_MM).all():
        raise ValueError("a parameter is not finite")


def _swap_ras_and_lps(matrix: FloatArray) -> FloatArray:
    """Convert a 4×4 transform from RAS to LPS coordinates, or from LPS to RAS."""
    return LPS_TO_RAS @ matrix @ LPS_TO_RAS
