"""The table of structure volumes that accompanies a model's label map."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from voxwarp.geometry.image import Image
from voxwarp.geometry.labels import count_label_voxels
from voxwarp.io.outputs import OutputState, check_replaceable, claim_output_file
from voxwarp.io.tables import write_table

_HEADER = ("label", "structure", "volume_mm3")
_VOLUME_DECIMALS = 9

_MIDLINE_NAMES = {14: "3rd-Ventricle", 15: "4th-Ventricle", 16: "Brain-Stem"}
_BILATERAL_NAMES = {  # By the left and the right label
    (2, 41): "Cerebral-White-Matter",
    (3, 42): "Cerebral-Cortex",
    (4, 43): "Lateral-Ventricle",
    (5, 44): "Inf-Lat-Vent",
    (7, 46): "Cerebellum-White-Matter",
    (8, 47): "Cerebellum-Cortex",
    (10, 49): "Thalamus",
    (11, 50): "Caudate",
    (12, 51): "Putamen",
    (13, 52): "Pallidum",
    (17, 53): "Hippocampus",
    (18, 54): "Amygdala",
    (26, 58): "Accumbens-area",
    (28, 60): "VentralDC",
    (30, 62): "vessel",
    (31, 63): "choroid-plexus",
}
FREESURFER_NAMES = _MIDLINE_NAMES | {
    label: f"{side}-{name}"
    for labels, name in _BILATERAL_NAMES.items()
    for side, label in zip(("Left", "Right"), labels, strict=True)
}


def compute_label_volumes(labels: Image, label_values: Iterable[int]) -> dict[int, float]:
    """Return the volume in mm³ of each of `label_values` in `labels`."""
    voxel_counts = count_label_voxels(labels)
    voxel_volume = abs(float(np.linalg.det(labels.affine[:3, :3])))
    return {label: round(voxel_counts.get(label, 0) * voxel_volume, _VOLUME_DECIMALS) for label in label_values}


def get_volumes_path(labels_path: Path) -> Path:
    """Return the path of the table beside the label map at `labels_path`."""
    uncompressed_path = labels_path.with_suffix("") if labels_path.suffix.lower() == ".gz" else labels_path
    return labels_path.with_name(f"{uncompressed_path.stem}_volumes.csv")


@contextmanager
def claim_volumes_file(path: Path, overwrite: bool) -> Iterator[None]:
    """Like `claim_output_file`, but a file that is not a table of volumes is never replaced."""
    if os.path.lexists(path) and not (path.is_file() and path.read_bytes().startswith(",".join(_HEADER).encode())):
        check_replaceable(path, OutputState.FOREIGN, overwrite)
    with claim_output_file(path, overwrite):
        yield


def write_volumes(path: Path, volumes: Mapping[int, float], structure_names: Mapping[int, str]) -> None:
    """Write one row for each label of `volumes`. A label that `structure_names` lacks has an empty name."""
    write_table(path, _HEADER, [(label, structure_names.get(label, ""), volume) for label, volume in volumes.items()])
