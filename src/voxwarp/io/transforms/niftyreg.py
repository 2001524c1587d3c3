"""NiftyReg's fields and control point grids, in RAS mm. The header's `intent_p1` tells them apart."""

from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.spline import SplineTransform
from voxwarp.geometry.transform import Dense
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images import nifti
from voxwarp.io.transforms import fields
from voxwarp.io.transforms.itk import is_planar
from voxwarp.io.transforms.with_grids import TransformWithGrids

_INTENT_NAME = "NREG_TRANS"
_POSITION_FIELD = 0  # DEF_FIELD
_DISPLACEMENT_FIELD = 1  # DISP_FIELD
_CUBIC_SPLINE_GRID = 2  # CUB_SPLINE_GRID, whose values are positions


def is_transform(file: Any) -> bool:
    """Return whether the nibabel image `file` has NiftyReg's intent name."""
    return fields.get_header_text(file, "intent_name") == _INTENT_NAME


def read_transform(path: Path) -> TransformWithGrids:
    """Read a deformation field, a displacement field, or the control points of `reg_f3d -cpp`."""
    file = nifti.open_file(path)
    transform_type = file.header["intent_p1"]
    if transform_type not in (_POSITION_FIELD, _DISPLACEMENT_FIELD, _CUBIC_SPLINE_GRID):
        raise InputError(
            f"{path}: is a velocity field or a linear spline of NiftyReg, which is not supported. "
            "Convert it with reg_transform -def."
        )
    values, grid = fields.read_vector_image(file, path)
    to_fixed = np.eye(4) * (transform_type == _DISPLACEMENT_FIELD)
    if len(values) == 2:  # A 2-D transform leaves z unchanged.
        to_fixed[2, 2] = 1
    field = fields.FieldEncoding(np.eye(4), to_fixed).decode_field(fields.append_zero_component(values), grid, path)
    if transform_type != _CUBIC_SPLINE_GRID:
        return TransformWithGrids(field, None, grid, str(path))
    with translate_parse_errors(path, "a control point grid of NiftyReg"):
        spline: Transform = SplineTransform(grid, field.vectors, field.linear)
    return TransformWithGrids(spline, None, None, str(path))


def write_field(transform: Dense, path: Path) -> None:
    """Write `transform` as a deformation field, which has two components on an axial slice."""
    values = fields.RAS_POSITIONS.encode_field(transform)[: 2 if is_planar(transform.grid, transform.linear) else 3]
    header_fields = {"intent_code": fields.VECTOR_INTENT, "intent_name": _INTENT_NAME, "intent_p1": _POSITION_FIELD}
    fields.write_vector_image(path, values, transform.grid, True, **header_fields)
