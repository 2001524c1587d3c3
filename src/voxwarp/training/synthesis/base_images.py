"""The images that the rest of training needs for label maps: a base image of each, and synthetic validation pairs."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.image import Image, LabelMap
from voxwarp.geometry.labels import list_label_values
from voxwarp.io.files import PathLike
from voxwarp.io.images.dispatch import read_labels, write_image
from voxwarp.io.subjects import Subject
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray
from voxwarp.preprocessing.pyramid import PyramidLevel
from voxwarp.registration.pipeline import register
from voxwarp.runtime.progress import AdvanceCallback
from voxwarp.runtime.threads import map_in_threads
from voxwarp.training.augmentation import blur_volume
from voxwarp.training.dataset import encode_labels
from voxwarp.training.losses import MAX_CLASS_COUNT
from voxwarp.training.split import DatasetSplit
from voxwarp.training.synthesis.label_scheme import LabelScheme
from voxwarp.training.synthesis.synthesizer import ImageSynthesizer, compute_label_means

_MARGIN = 24  # Voxels around the foreground, which keep the skull
_MAX_VALIDATION_PAIR_COUNT = 4
_TARGET_BLUR_SIGMA = 0.8  # Voxels. It gives the fixed image of the texture's registration partial volumes.
_TEXTURE_SCALE_PERCENTILE = 99.5
_MAX_TEXTURE_AMPLITUDE = 0.08  # Relative to the brightest tissue. Larger deviations are misregistered edges.


def add_base_images(map_split: DatasetSplit, directory: Path) -> DatasetSplit:
    """Return the split of the files in `directory` that `write_base_images` derives from those of `map_split`.

    Its subjects are the base image of each label map, followed by the images of the validation pairs.
    """
    subjects = [Subject(directory / f"{index}.nii", subject.image) for index, subject in enumerate(map_split.subjects)]
    map_count = len(subjects)
    image_count = 2 * min(len(map_split.validation_pairs), _MAX_VALIDATION_PAIR_COUNT)
    for index in range(image_count):
        subjects.append(Subject(directory / f"check{index}.nii", directory / f"check{index}_labels.nii"))
    pairs = [(index, index + 1) for index in range(map_count, len(subjects), 2)]
    return replace(map_split, subjects=subjects, validation_pairs=pairs)


def write_base_images(
    map_split: DatasetSplit, split: DatasetSplit, texture: PathLike | None, seed: int, advance: AdvanceCallback
) -> None:
    """Write the missing files of `split`, which is the result of `add_base_images` for `map_split`."""
    map_paths = [subject.image for subject in map_split.subjects]
    label_scheme = _read_label_scheme(map_paths)
    source_indices = [index for pair in map_split.validation_pairs for index in pair]
    validation_subjects = split.subjects[len(map_paths) :]

    def write_images_of_map(map_index: int) -> None:
        advance(map_index / len(map_paths))
        base_path = split.subjects[map_index].image
        if base_path.exists():  # It is written last, so the validation images of this map exist too.
            return
        synthesizer = _build_synthesizer(read_labels(map_paths[map_index]), label_scheme, texture)
        for index, subject in enumerate(validation_subjects):
            if source_indices[index] == map_index:
                _write_synthetic_subject(synthesizer, subject, np.random.default_rng([seed, index]))
        write_image(Image.from_array(synthesizer.base_image.volume, synthesizer.base_image.grid), base_path)

    map_in_threads(write_images_of_map, range(len(map_paths)))


def _read_label_scheme(map_paths: list[Path]) -> LabelScheme:
    label_lists = map_in_threads(lambda path: list_label_values(read_labels(path)).tolist(), map_paths)
    label_scheme = LabelScheme(sorted(set().union(*label_lists) - {0}))
    if label_scheme.class_count > MAX_CLASS_COUNT:
        raise InputError(
            f"{map_paths[0].parent}: has {label_scheme.class_count - 1} labels, and `synthesize=True` takes up to "
            f"{MAX_CLASS_COUNT - 1}. Give label maps, not intensity images, and merge small structures."
        )
    return label_scheme


def _write_synthetic_subject(synthesizer: ImageSynthesizer, subject: Subject, rng: np.random.Generator) -> None:
    assert subject.labels is not None
    grid = synthesizer.base_image.grid
    image, classes = synthesizer.synthesize_image(grid, None, synthesizer.label_scheme.classes, rng)
    labels = np.array(synthesizer.label_scheme.class_labels, np.int32)[classes.astype(int)]
    write_image(Image.from_array(image, grid), subject.image, overwrite=True)
    write_image(LabelMap.from_array(labels, grid), subject.labels, overwrite=True)


def _build_synthesizer(labels: LabelMap, label_scheme: LabelScheme, texture: PathLike | None) -> ImageSynthesizer:
    """Return the synthesizer of `labels`, cropped to their foreground and a margin."""
    label_indices = encode_labels(labels.array, label_scheme.label_values[1:])
    foreground = label_scheme.is_foreground[label_indices][0].T
    if not foreground.any():
        raise InputError(f"{labels.name}: has no labels. Leave it out.")
    start, stop = labels.grid.find_bounds(labels.grid.to_world(np.argwhere(foreground)), _MARGIN)
    grid = labels.grid.crop_to_bounds(start, stop)
    label_indices = label_indices[(slice(None), *map(slice, start[::-1], stop[::-1]))]
    base_image = PyramidLevel(cpu.to_device(label_scheme.get_canonical_intensities()[label_indices]), grid)
    if texture:
        volume = _register_texture(texture, base_image, labels.name)
        means = compute_label_means(label_indices, volume, len(label_scheme.label_values))[label_indices]
        deviations = (volume - means).clip(-_MAX_TEXTURE_AMPLITUDE, _MAX_TEXTURE_AMPLITUDE)
        base_image = PyramidLevel(cpu.to_device((means + deviations) * (base_image.volume > 0)), grid)
    return ImageSynthesizer.from_base_image(base_image, cpu.to_device(label_indices), label_scheme, cpu)


def _register_texture(texture: PathLike, base_image: PyramidLevel, name: str) -> FloatArray:
    """Return the image `texture`, registered to `base_image` and normalised in its foreground."""
    blurred = blur_volume(base_image.volume, base_image.grid, _TARGET_BLUR_SIGMA, cpu)
    moved = np.nan_to_num(register(Image.from_array(blurred, base_image.grid, name), texture).moved.array)
    return moved / np.percentile(moved[base_image.volume > 0], _TEXTURE_SCALE_PERCENTILE)
