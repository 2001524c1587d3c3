"""Sampling and augmenting the pairs of a training step. A pair depends only on the seed, the step and its index."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from voxwarp.geometry.grid import Grid
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, DeviceArray, SamplingMap
from voxwarp.kernels.reference import get_constant
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.nn.conversion import to_batch
from voxwarp.training.augmentation import augment_intensity, sample_affine, sample_elastic_field
from voxwarp.training.dataset import CachedDataset, DatasetItem
from voxwarp.training.split import DatasetSplit
from voxwarp.training.subjects import IndexPair

# Larger images are trained on in patches, since many fast steps converge sooner than a few slow ones.
_MAX_CPU_PATCH_VOXELS = {2: 256**2, 3: 96**3}
_GPU_PATCH_FACTOR = 8
_SHARED_AFFINE_SD = 0.04  # Of the affine that transforms both images
_INDIVIDUAL_AFFINE_SD = 0.01
_CONTRAST_SD = 0.06  # Of the gain, and of the curvature of the intensity mapping
_LABELLED_PAIR_PROBABILITY = 0.5
_SUBSAMPLING_SEED_LIMIT = 2**30


class Sample(NamedTuple):
    """A fixed and a moving image, as a batch of two. On a GPU, a change in a non-tensor field captures a new graph."""

    inputs: Tensor  # For the network
    images: Tensor  # For the loss: without the intensity augmentation, which MSE would penalise
    labels: Tensor  # 0 throughout for an image without labels
    present_labels: tuple[tuple[int, ...], ...]  # The label indices in each whole image
    patch_centre: Tensor  # In voxels from the centre of the model's grid
    subsampling_seed: int | None  # It selects the voxels of the segmentation loss. With None, all are used.
    is_synthetic: bool = False


class Sampler:
    """The source of samples from real images.

    The affine alignment and the contrast are always augmented. `strong_augmentation` adds an elastic deformation,
    blur, a bias field and noise. Patch sizes are multiples of `size_multiple`.
    """

    def __init__(
        self,
        split: DatasetSplit,
        dataset: CachedDataset,
        space: ModelInputSpace,
        size_multiple: tuple[int, ...],
        seed: int,
        strong_augmentation: bool,
    ) -> None:
        self._split = split
        self._dataset = dataset
        self._space = space
        self._seed = seed
        self._strong_augmentation = strong_augmentation
        self._labelled_indices = [index for index in split.training_indices if split.is_labelled(index)]
        self._labelled_pairs = [pair for pair in split.training_pairs or [] if split.is_labelled(*pair)]
        self._patch_shape = _select_patch_shape(space.grid, size_multiple, dataset.backend)

    def draw_sample(self, step: int, batch_index: int) -> Sample:
        """Return the sample at `batch_index` in the batch of `step`."""
        rng = np.random.default_rng([self._seed, step, batch_index])
        grid = self._space.grid
        backend = self._dataset.backend
        max_start = np.array(grid.shape) - self._patch_shape
        start = np.where(max_start > 0, rng.integers(0, np.maximum(max_start, 0) + 1), 0)
        patch = grid.crop_to_bounds(start, start + self._patch_shape)
        shared_affine = sample_affine(grid, _SHARED_AFFINE_SD, rng)
        items = [self._dataset[index] for index in self._sample_pair(rng)]
        affines = [item.affine @ sample_affine(grid, _INDIVIDUAL_AFFINE_SD, rng) @ shared_affine for item in items]
        fields = [sample_elastic_field(patch, rng, backend) if self._strong_augmentation else None for _ in items]
        images = []
        labels = []
        for item, affine, field in zip(items, affines, fields, strict=True):
            item_patch = patch.apply_affine(affine)
            images.append(self._space.resample_input(item.level, item_patch, field, backend))
            labels.append(resample_labels(item, item_patch, field, backend))
        inputs = to_batch(self._augment_intensities(images, patch, rng))
        return Sample(
            inputs=inputs,
            images=to_batch(images),
            labels=to_batch(labels),
            present_labels=tuple(tuple(item.present_labels) for item in items),
            patch_centre=get_constant((start - max_start / 2)[grid.spatial_axis_mask][::-1], inputs),
            subsampling_seed=int(rng.integers(_SUBSAMPLING_SEED_LIMIT)) if backend is cpu else None,
        )

    def _sample_pair(self, rng: np.random.Generator) -> IndexPair:
        """Return a random pair. Labelled pairs are oversampled, since they are rare if few images have labels."""
        prefer_labelled = rng.random() < _LABELLED_PAIR_PROBABILITY
        if self._split.training_pairs is not None:
            pairs = self._labelled_pairs if prefer_labelled and self._labelled_pairs else self._split.training_pairs
            return pairs[rng.integers(len(pairs))]
        use_labelled = prefer_labelled and len(self._labelled_indices) > 1
        indices = self._labelled_indices if use_labelled else self._split.training_indices
        fixed, moving = rng.choice(len(indices), 2, replace=False)
        return indices[fixed], indices[moving]

    def _augment_intensities(
        self, images: list[DeviceArray], patch: Grid, rng: np.random.Generator
    ) -> list[DeviceArray]:
        scale = self._space.intensity_scale
        if self._strong_augmentation:
            images = [augment_intensity(image, patch, scale, rng, self._dataset.backend) for image in images]
        gains, curvatures = rng.normal(0, _CONTRAST_SD, (2, 2)).tolist()
        return [
            image * (1 + gain + 2 * curvature * (scale - image))
            for image, gain, curvature in zip(images, gains, curvatures, strict=True)
        ]


def _select_patch_shape(grid: Grid, size_multiple: tuple[int, ...], backend: Backend) -> NDArray[np.int_]:
    """Return the shape of `grid`, with its longest axes shortened to the voxel limit of the device."""
    shape = np.array(grid.shape)
    multiple = to_grid_order(size_multiple)
    max_voxels = _MAX_CPU_PATCH_VOXELS[grid.ndim] * (1 if backend is cpu else _GPU_PATCH_FACTOR)
    max_size = shape.max()
    while np.minimum(shape, max_size).prod() > max_voxels:
        max_size -= 1
    block_counts = np.where(shape > max_size, np.maximum(np.rint(max_size / multiple), 1), -(-shape // multiple))
    return block_counts.astype(int) * multiple


def to_grid_order(sizes: Sequence[int]) -> NDArray[np.int_]:
    """Return the sizes of a tensor's two or three spatial axes in the order (X, Y, Z), with Z = 1 in 2-D."""
    return np.array((*sizes[::-1], 1)[:3])


def resample_labels(item: DatasetItem, grid: Grid, field: DeviceArray | None, backend: Backend) -> DeviceArray:
    """Return the label indices of `item` on `grid`, displaced by `field`. They are 0 if it has no labels."""
    labels = backend.zeros((1, *grid.array_shape))
    if item.labels is not None:
        sampling_map = SamplingMap.from_matrix(grid.get_index_map(item.level.grid))
        backend.warp_labels(item.labels, field, sampling_map, True, labels)
    return labels
