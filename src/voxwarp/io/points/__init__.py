"""Point and surface formats, one module each. A file is written back with only its coordinates changed."""

from voxwarp.io.points.coordinates import CoordinateSystem, PointFile, require_planar_transform
from voxwarp.io.points.readers import SUFFIXES, read_points

__all__ = ["SUFFIXES", "CoordinateSystem", "PointFile", "read_points", "require_planar_transform"]
