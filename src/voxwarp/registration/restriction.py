"""The option `restrict`: its syntax, and the directions that it names in an image or in a BIDS sidecar."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxwarp.arguments import format_value
from voxwarp.errors import ArgumentError, InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine
from voxwarp.kernels.backend import FloatArray

_SIDECAR = "sidecar"
_AXIS_INDICES = {name: index for names in ("ijk", "xyz") for index, name in enumerate(names)}
_SYNTAX = re.compile(rf"(?:(fixed|moving):)?({_SIDECAR}|(?:[ijkxyz]-?,?){{1,3}})")


@dataclass(frozen=True, eq=False)
class AxisRestriction:
    """The (3, N) directions in RAS to which a deformation is confined, in the space of the image with this `role`."""

    role: str
    directions: FloatArray

    def map_to_fixed_space(self, linear: Affine) -> FloatArray:
        """Return the directions in which the field may displace, if `linear` follows it."""
        return self.directions if self.role == "fixed" else np.linalg.solve(linear.matrix[:3, :3], self.directions)


def normalize_restriction(text: object) -> str:
    """Return `text` in its canonical spelling, such as "moving:ij", or raise `ArgumentError`."""
    if not (isinstance(text, str) and (match := _SYNTAX.fullmatch("".join(text.lower().split())))):
        raise ArgumentError(
            f'restrict: got {format_value(text)}. Give voxel axes such as "j" or "ij", or "{_SIDECAR}", '
            'with the prefix "fixed:" for those of the fixed image.'
        )
    axes = match[2]
    if axes != _SIDECAR:
        axes = "".join(sorted({"ijk"[_AXIS_INDICES[name]] for name in axes if name in _AXIS_INDICES}))
    return f"{match[1] or 'moving'}:{axes}"


def resolve_restriction(text: str, grids: dict[str, Grid], paths: dict[str, str | None]) -> AxisRestriction:
    """Return the directions that the normalised `text` names. `grids` and `paths` are those of the images, by role."""
    role, axes = text.split(":")
    if axes == _SIDECAR:
        axes = _read_phase_encoding_axis(role, paths.get(role))
    grid = grids[role]
    indices = [index for index in map(_AXIS_INDICES.__getitem__, axes) if grid.spatial_axis_mask[index]]
    if not indices:
        raise InputError(f"`restrict`: the {role} image has one voxel along {axes}. Give an axis within its plane.")
    return AxisRestriction(role, grid.directions[:, indices])


def _read_phase_encoding_axis(role: str, image_path: str | None) -> str:
    remedy = "Give the axis as i, j or k."
    if image_path is None:
        raise InputError(f"`restrict`: the {role} image is not a file, so it has no sidecar. {remedy}")
    path = Path(image_path.removesuffix(".gz")).with_suffix(".json")
    try:
        sidecar = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not JSON"
        raise InputError(f"{path}: cannot be read as the {role} image's BIDS sidecar: {cause}. {remedy}") from error
    direction = sidecar.get("PhaseEncodingDirection") if isinstance(sidecar, dict) else None
    if not (isinstance(direction, str) and re.fullmatch("[ijkxyz]-?", direction, re.IGNORECASE)):
        raise InputError(f"{path}: has no valid PhaseEncodingDirection. {remedy}")
    return direction[0].lower()
