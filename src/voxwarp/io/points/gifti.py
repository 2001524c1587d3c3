"""The vertices of GIFTI surfaces, through nibabel."""

import re
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.grid import apply_matrix, build_affine, is_invertible_affine
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.points.coordinates import PointFile
from voxwarp.kernels.backend import FloatArray

_SCANNER_SPACE = 1  # NIFTI_XFORM_SCANNER_ANAT
# FreeSurfer's metadata for the three axes and the centre of a surface's volume, in the rows of a 3×4 matrix
_VOLUME_KEYS = [f"VolGeom{column}_{row}" for row in "RAS" for column in "XYZC"]
# The same matrix in FreeSurfer's surface coordinates, whatever the volume's own axes are
_SURFACE_GEOMETRY = build_affine([[-1, 0, 0], [0, 0, 1], [0, -1, 0]])
# nibabel loops over the declared dimensions, so a count of four digits or more could make it hang.
_EXCESSIVE_DIMENSIONALITY = re.compile(rb"""Dimensionality\s*=\s*["'][^"']{4}""")


def read_surface(path: Path) -> PointFile:
    """Read the vertices of a surface. They are written back in scanner coordinates."""
    with translate_parse_errors(path, "a GIFTI surface"):
        if _EXCESSIVE_DIMENSIONALITY.search(path.read_bytes()):
            raise ValueError("an array declares too many dimensions")
        surface: Any = nib.load(path)
        point_sets = surface.get_arrays_from_intent("pointset")
        if len(point_sets) != 1:
            raise InputError(
                f"{path}: holds {len(point_sets)} sets of vertices, but one is needed. Give a surface, not its data."
            )
        vertices = point_sets[0]
        with np.errstate(all="ignore"):
            points = apply_matrix(_get_scanner_matrix(vertices), np.reshape(vertices.data, (len(vertices.data), 3)))

    def write_points(new_points: FloatArray, output_path: Path) -> None:
        vertices.data = new_points.astype(np.float32)
        vertices.coordsys = nib.gifti.GiftiCoordSystem(_SCANNER_SPACE, _SCANNER_SPACE)
        for key, value in zip(_VOLUME_KEYS, _SURFACE_GEOMETRY[:3].flat, strict=True):
            if key in vertices.meta:  # A reader that ignores the data space then applies the identity.
                vertices.meta[key] = f"{value:f}"
        surface.to_filename(output_path)

    return PointFile(points, "GIFTI, RAS mm", write_points)


def _get_scanner_matrix(vertices: Any) -> FloatArray:
    """Return the 4×4 matrix from the stored `vertices` to scanner coordinates: the file's own, or else FreeSurfer's."""
    system = vertices.coordsys
    if system.dataspace == _SCANNER_SPACE:
        return np.eye(4)
    if system.xformspace == _SCANNER_SPACE and not np.array_equal(system.xform, np.eye(4)):
        matrix = np.reshape(system.xform, (4, 4))
    else:
        defaults = zip(_VOLUME_KEYS, _SURFACE_GEOMETRY[:3].flat, strict=True)
        volume_geometry = np.reshape([float(vertices.meta.get(key, default)) for key, default in defaults], (3, 4))
        matrix = np.vstack([volume_geometry, [0, 0, 0, 1]]) @ _SURFACE_GEOMETRY.T
    if not is_invertible_affine(matrix):
        raise ValueError("its matrix to scanner coordinates is singular")
    return matrix
