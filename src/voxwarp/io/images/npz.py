"""VoxelMorph's .npz files, which hold an array `vol`, optionally a label map `seg`, and no geometry."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.geometry.grid import build_affine
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.images.stored import StoredImage
from voxwarp.io.limits import require_enough_data, require_within_limit

SUFFIXES = (".npz",)

_LIA_DIRECTIONS = np.array([[-1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


def open_image(path: Path, options: ReadOptions) -> StoredImage:
    """Read an .npz image with VoxelMorph's geometry: 1 mm voxels in LIA order, centred on the origin."""
    data = _read_array(path, "seg" if options.is_label_map else "vol")
    shape = np.array((*data.shape, 0, 0, 0)[:3])
    return StoredImage.from_array(data, build_affine(_LIA_DIRECTIONS, -_LIA_DIRECTIONS @ shape / 2), str(path))


def _read_array(path: Path, key: str) -> NDArray[Any]:
    """Return the array named `key`, or the only array, after checking the size that its header declares."""
    with translate_parse_errors(path, "a NumPy archive"), np.load(path, allow_pickle=False) as arrays:
        if key not in arrays and len(arrays) != 1:
            raise InputError(
                f"{path}: has arrays named {', '.join(arrays)}, but none named {key}. Save it under that name."
            )
        member = arrays.zip.getinfo(f"{key if key in arrays else arrays.files[0]}.npy")
        with arrays.zip.open(member) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        require_within_limit(shape, str(path))
        require_enough_data(math.prod(shape) * dtype.itemsize, member.file_size, path)
        return arrays[member.filename]
