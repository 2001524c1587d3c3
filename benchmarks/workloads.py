"""The input files of everything.py, generated from subjects on which nothing was tuned."""

import shutil
from typing import NamedTuple

import nibabel as nib
import numpy as np
from degradations import simulate_thick_slices, upsample_with_noise
from subjects import list_lpba40_names

import voxwarp
from voxwarp import Image, LabelMap
from voxwarp.geometry.alignment import build_rotation_matrix
from voxwarp.geometry.grid import build_affine

PAIR_TITLES = {
    "slice": "a 160×192 slice",
    "crop": "a 35×50×35 crop",
    "brain": "a 1 mm brain",
    "thick": "a brain in 5 mm slices",
    "fine": "a 0.5 mm brain",
    "ct": "a 512×512×400 CT",
}
OVERSIZED_HEADERS = {"huge": 30_000, "short": 1000}  # The axis length that each file's header declares
_ROLES = ("fixed", "moving")
_PARCEL_COUNT = 2000
_PARCELS_PER_AXIS = 16
_RAS_TO_LPS = [-1, -1, 1]


class WorkloadSizes(NamedTuple):
    """The sizes of the inputs that do not follow from the data."""

    ct_shape: tuple[int, int, int] = (512, 512, 400)
    point_count: int = 10**6
    volume_count: int = 200
    atlas_count: int = 4
    crop_count: int = 20
    step_count: int = 100
    template_round_count: int = 3


FULL_SIZES = WorkloadSizes()
QUICK_SIZES = WorkloadSizes(
    (32, 32, 25), point_count=100, volume_count=2, atlas_count=2, crop_count=2, step_count=1, template_round_count=1
)


def write_inputs(data, sizes, directory):
    """Write all inputs into `directory`, unless an earlier run has."""
    if (directory / "series.nii.gz").exists():  # It is written last.
        return
    rng = np.random.default_rng(0)
    brains = data.select_subjects("miccai2012", ["1101", "1003"])
    _write_pairs(data, brains, sizes.ct_shape, directory)
    _write_label_maps(brains, directory)
    _write_points(voxwarp.read_labels(brains[1].labels), sizes.point_count, rng, directory / "points.csv")
    target, *atlases = _select_target_and_atlases(data, sizes.atlas_count)
    shutil.copy(target.image, directory / "target.nii.gz")
    shutil.copy(target.labels, directory / "target_labels.nii.gz")
    _copy_subjects(atlases, directory / "atlases")
    _copy_subjects(data.select_range("hippocampus", 110, sizes.crop_count, sizes.crop_count), directory / "crops")
    _write_oversized_headers(directory)
    _write_series(data.get_raw_head("niivue_register_fmri"), sizes.volume_count, rng, directory)


def _write_pairs(data, brains, ct_shape, directory):
    def drop_third_axis(image):
        return voxwarp.make_image(image.data[..., 0], image.affine)

    def double_resolution(image):
        return upsample_with_noise(image, 2 * np.array(image.shape), noise_sd=image.data.max() / 200)

    def upsample_ct(image):
        return upsample_with_noise(image, ct_shape, noise_sd=10)

    sources = {
        "slice": (data.select_range("oasis2d", 100, 2), drop_third_axis),
        "crop": (data.select_range("hippocampus", 100, 2), None),
        "brain": (brains, None),
        "thick": (brains, simulate_thick_slices),
        "fine": (brains, double_resolution),
        "ct": (data.select_subjects("lung_ct_pair", ["baseline", "followup"]), upsample_ct),
    }
    for name, (subjects, convert_image) in sources.items():
        for role, subject in zip(_ROLES, subjects, strict=True):
            image = voxwarp.read_image(subject.image)
            path = directory / f"{name}_{role}.nii.gz"
            voxwarp.write_image(convert_image(image) if convert_image else image, path, overwrite=True)


def _write_label_maps(brains, directory):
    """Copy the brains' label maps, and divide each brain into `_PARCEL_COUNT` cubic parcels."""
    for role, subject in zip(_ROLES, brains, strict=True):
        labels = voxwarp.read_labels(shutil.copy(subject.labels, directory / f"labels_{role}.nii.gz"))
        voxels = np.argwhere(labels.data > 0)
        cells = _PARCELS_PER_AXIS * (voxels - voxels.min(0)) // (np.ptp(voxels, axis=0) + 1)
        parcels = np.zeros(labels.shape, np.int16)
        parcels[labels.data > 0] = 1 + np.ravel_multi_index(cells.T, (_PARCELS_PER_AXIS,) * 3) % _PARCEL_COUNT
        voxwarp.write_image(LabelMap(parcels, labels.grid), directory / f"parcels_{role}.nii.gz", overwrite=True)


def _write_points(labels, point_count, rng, path):
    """Write a table of random points in LPS mm, inside the labelled voxels."""
    voxels = rng.choice(np.argwhere(labels.data > 0), point_count) + rng.random((point_count, 3))
    np.savetxt(path, labels.grid.to_world(voxels) * _RAS_TO_LPS, "%.4f", ",", header="x,y,z", comments="")


def _select_target_and_atlases(data, atlas_count):
    return data.select_subjects("lpba40", ["S34", *list_lpba40_names(29, 28 + atlas_count)], 1 + atlas_count)


def _copy_subjects(subjects, directory):
    for index, subject in enumerate(subjects):
        for path in (subject.image, subject.labels):
            (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / path.parent.name / f"{index}.nii.gz")


def _write_oversized_headers(directory):
    header = nib.Nifti1Header()
    for name, axis_length in OVERSIZED_HEADERS.items():
        header.set_data_shape((axis_length,) * 3)
        (directory / f"{name}.nii").write_bytes(header.binaryblock + bytes(4000))


def _write_series(volume_path, volume_count, rng, directory):
    """Write a series of noisy copies of one volume, and the result `bold` that resamples it."""
    source = nib.load(volume_path)
    image = voxwarp.read_image(source)
    rotated = Image(image.data, image.grid.apply_affine(build_affine(build_rotation_matrix([0.05] * 3), 2)))
    voxwarp.register(rotated, source).save(directory / "bold", overwrite=True)
    noise = rng.integers(20, size=(*source.shape, volume_count), dtype=np.int16)
    volumes = np.asanyarray(source.dataobj)[..., None] + noise
    nib.Nifti1Image(volumes.astype(np.int16), source.affine).to_filename(directory / "series.nii.gz")
