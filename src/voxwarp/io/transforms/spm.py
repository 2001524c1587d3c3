"""SPM's deformation fields, such as y_T1.nii, which hold the position of each voxel's match in RAS mm."""

from pathlib import Path
from typing import Any

from voxwarp.geometry.transform import Dense
from voxwarp.io.images import nifti
from voxwarp.io.transforms import fields
from voxwarp.io.transforms.with_grids import TransformWithGrids

_INTENT_NAME = "Mapping"


def is_deformation(file: Any) -> bool:
    """Return whether the nibabel image `file` has SPM's intent name or, with no intent, its shape and file name."""
    if fields.get_header_text(file, "intent_name").endswith(_INTENT_NAME):
        return True
    has_spm_name = Path(file.get_filename()).name.startswith(("y_", "iy_"))
    has_spm_description = fields.get_header_text(file, "descrip").endswith("Deformation")
    return file.header["intent_code"] == 0 and file.shape[3:] == (1, 3) and (has_spm_name or has_spm_description)


def read_deformation(path: Path) -> TransformWithGrids:
    """Read a deformation field. NaN marks a voxel without a match."""
    values, grid = fields.read_vector_image(nifti.open_file(path), path)
    transform = fields.RAS_POSITIONS.decode_field(fields.append_zero_component(values), grid, path)
    return TransformWithGrids(transform, None, grid, str(path))


def write_deformation(transform: Dense, path: Path) -> None:
    """Write `transform` as (X, Y, Z, 1, 3) positions."""
    values = fields.RAS_POSITIONS.encode_field(transform)
    header_fields = {"intent_code": fields.VECTOR_INTENT, "intent_name": _INTENT_NAME, "descrip": "Deformation"}
    fields.write_vector_image(path, values, transform.grid, True, **header_fields)
