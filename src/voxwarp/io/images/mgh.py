"""Writing of FreeSurfer's MGH and MGZ images. `nifti` reads them, with nibabel's other formats."""

from pathlib import Path

import nibabel as nib
import numpy as np

from voxwarp.errors import InputError
from voxwarp.io.images.stored import VolumeStream

SUFFIXES = (".mgz", ".mgh")

_INTEGER_DTYPES = (np.uint8, np.int16, np.int32)
_MS_PER_TIME_UNIT = {"sec": 1000, "msec": 1, "usec": 0.001}


def write_file(volumes: VolumeStream, path: Path) -> None:
    """Write `volumes` as float32 if they have a floating-point type, and otherwise in an integer type without loss."""
    data = volumes.interleave_arrays().transpose(2, 1, 0, 3)
    if data.dtype.kind == "f":
        stored = data.astype(np.float32)
    else:
        stored = data.astype(data.dtype if data.dtype in _INTEGER_DTYPES else np.int32)
        if not np.array_equal(data, stored):
            raise InputError(f"{path.name}: MGZ cannot hold integers beyond 32 bits. Write .nii.gz.")
    file = nib.MGHImage(stored if stored.shape[3] > 1 else stored[..., 0], volumes.grid.affine)
    file.header["tr"] = volumes.layout.time_step * _MS_PER_TIME_UNIT.get(volumes.layout.time_unit, 0)
    file.to_filename(path)
