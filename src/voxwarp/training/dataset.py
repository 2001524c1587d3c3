"""The training images, preprocessed and aligned once and cached on disk. Only the pair in use must be in memory."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.alignment import compute_header_affine
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import LabelMap, locate_raster
from voxwarp.geometry.labels import list_label_values
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine
from voxwarp.io.files import write_atomically
from voxwarp.io.images.dispatch import read_grid, read_labels
from voxwarp.io.subjects import Subject
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, DeviceArray, FloatArray
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel, preprocess_image
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.inputs import InputImage
from voxwarp.runtime.progress import AdvanceCallback
from voxwarp.runtime.threads import map_in_threads
from voxwarp.similarity.pair_statistics import PairStatistics
from voxwarp.training.schema import CachedItemHeader
from voxwarp.training.subjects import IndexPair

_MIN_MONOMODAL_CORRELATION = 0.3


@dataclass(frozen=True)
class DatasetItem:
    """An image on its own grid, so that training resamples it only once, through `affine` and the augmentation."""

    level: PyramidLevel
    labels: DeviceArray | None  # (1, Z, Y, X) label indices, as `encode_labels` gives them
    present_labels: list[int]  # The label indices that occur, without 0
    affine: FloatArray  # From the model's space to that of the image


def read_pyramid(subject: Subject, orientation: Grid | None = None, backend: Backend = cpu) -> ImagePyramid:
    """Return the image of `subject`, masked and preprocessed as in `register`, with the axes of `orientation`."""
    sources = replace(subject, labels=None).get_sources("training")
    image = InputImage.read("training", sources, RegistrationConfig()).apply_masks()
    return preprocess_image(image, orientation, backend)


def read_subject_labels(subject: Subject) -> LabelMap:
    """Return the label map of `subject`. A raster one gets the pixel size of the subject's image."""
    labels = read_labels(subject.labels)
    return locate_raster(labels, read_grid(subject.image)) if labels.header_info.is_raster else labels


def encode_labels(labels: np.ndarray, label_values: np.ndarray) -> np.ndarray:
    """Return the index of each of `labels` in the sorted `label_values`, counted from 1. The background stays 0."""
    return (np.searchsorted(label_values, labels) + 1) * (labels != 0)


class CachedDataset:
    """The items in `directory`. Those that are read stay on the device, until they fill `max_resident_bytes`."""

    def __init__(self, directory: Path, backend: Backend = cpu, max_resident_bytes: float = 0) -> None:
        self.backend = backend
        self._directory = directory
        self._free_bytes = max_resident_bytes
        self._resident_items: dict[int, DatasetItem] = {}

    def __getitem__(self, index: int) -> DatasetItem:
        if index in self._resident_items:
            return self._resident_items[index]
        header = msgspec.json.decode(self._get_header_path(index).read_bytes(), type=CachedItemHeader)
        # The mapping is copy-on-write, since kernels are compiled for writable arrays.
        volumes = self.backend.to_device(np.load(self._get_array_path(index), mmap_mode="c"))
        level = PyramidLevel(volumes[:1], Grid.from_json(header.grid))
        labels = volumes[1:] if len(volumes) > 1 else None
        item = DatasetItem(level, labels, header.present_labels, np.array(header.affine))
        if volumes.nbytes <= self._free_bytes:
            self._free_bytes -= volumes.nbytes
            self._resident_items[index] = item
        return item

    def is_monomodal(self, pairs: list[IndexPair], space: ModelInputSpace) -> bool:
        """Return whether the intensities of the two images of `pairs` correlate positively, on average."""
        correlations = []
        for pair in pairs:
            items = (self[index] for index in pair)
            fixed, moving = (space.resample_input(item.level, space.grid.apply_affine(item.affine)) for item in items)
            correlations.append(PairStatistics(fixed, moving, np.ones(3)).correlation)
        return bool(np.mean(correlations) > _MIN_MONOMODAL_CORRELATION)

    def find_lost_labels(self, subject_count: int, label_values: list[int]) -> list[int]:
        """Return those of the sorted `label_values` that resampling removed from every label map."""
        present = {label_index for index in range(subject_count) for label_index in self[index].present_labels}
        return [value for label_index, value in enumerate(label_values, 1) if label_index not in present]

    def add_subjects(
        self,
        subjects: list[Subject],
        label_values: np.ndarray,
        space: ModelInputSpace,
        aligned: bool,
        advance: AdvanceCallback,
    ) -> None:
        """Preprocess, align and store those of `subjects` that are not in the cache. `label_values` are sorted."""

        def add_if_missing(index: int) -> None:
            if not self._get_header_path(index).exists():
                self._write_item(index, _build_item(subjects[index], label_values, space, aligned))
            advance(index / len(subjects))

        map_in_threads(add_if_missing, range(len(subjects)))

    def _write_item(self, index: int, item: DatasetItem) -> None:
        """Write the header last, since it marks the item as complete."""
        volumes = [item.level.volume] if item.labels is None else [item.level.volume, item.labels]
        with write_atomically(self._get_array_path(index)) as temporary_path:
            np.save(temporary_path, np.concatenate(volumes, dtype=np.float32))
        header = CachedItemHeader(
            grid=item.level.grid.to_json(), present_labels=item.present_labels, affine=item.affine.tolist()
        )
        with write_atomically(self._get_header_path(index)) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(header))

    def _get_header_path(self, index: int) -> Path:
        return self._directory / f"{index}.json"

    def _get_array_path(self, index: int) -> Path:
        return self._directory / f"{index}.npy"


def _build_item(subject: Subject, label_values: np.ndarray, space: ModelInputSpace, aligned: bool) -> DatasetItem:
    image = read_pyramid(subject, space.grid)
    space.check_dimensions(image)
    affine = compute_header_affine(space.grid, image.grid) if aligned else space.align_image(image).matrix
    if not image.foreground_bounds.overlaps(space.grid.apply_affine(affine)):
        raise InputError(
            f"{subject.image}: does not overlap the other images, so it is not aligned. Leave out `aligned=True`."
        )
    level = space.select_level(image)
    if subject.labels is None:
        return DatasetItem(level, None, [], affine)
    labels = resample(read_subject_labels(subject), Affine(np.eye(4)), level.grid, "label")
    present_labels = (1 + np.flatnonzero(np.isin(label_values, list_label_values(labels)))).tolist()
    return DatasetItem(level, encode_labels(labels.array, label_values), present_labels, affine)


def inspect_dataset(subjects: list[Subject], advance: AdvanceCallback) -> tuple[list[Grid], list[int]]:
    """Return the foreground bounds of each image, and the sorted label values of all label maps.

    It reads every file, so that an invalid one is reported before training starts.
    """

    def inspect_subject(index: int) -> tuple[Grid, list[int]]:
        advance(index / len(subjects))
        subject = subjects[index]
        bounds = read_pyramid(subject).foreground_bounds
        if subject.labels is None:
            return bounds, []
        labels = read_subject_labels(subject)
        if not labels.grid.overlaps(bounds):
            raise InputError(f"{subject.labels}: does not overlap {subject.image}. Give it the header of that image.")
        return bounds, list_label_values(labels).tolist()

    all_bounds, label_lists = zip(*map_in_threads(inspect_subject, range(len(subjects))), strict=True)
    expected_ndim = round(np.median([bounds.ndim for bounds in all_bounds]))
    for subject, bounds in zip(subjects, all_bounds, strict=True):
        if bounds.ndim != expected_ndim:
            raise InputError(
                f"{subject.image}: is {bounds.ndim}-D, but other images are {expected_ndim}-D. "
                "Give only 2-D or only 3-D images."
            )
    return list(all_bounds), sorted(set(map(int, set().union(*label_lists))) - {0})
