"""Sampling the pairs of a training step from label maps alone."""

import numpy as np
import torch
from numpy.typing import NDArray

from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import DeviceArray, FloatArray
from voxwarp.kernels.reference import get_constant
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.networks.blocks import space_to_depth
from voxwarp.networks.pyramid import PRIOR_CELL_SIZE
from voxwarp.nn.conversion import to_batch
from voxwarp.nn.networks import TorchPredictor
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.training.augmentation import sample_affine, sample_elastic_field
from voxwarp.training.dataset import CachedDataset
from voxwarp.training.sampling import Sample, resample_labels, to_grid_order
from voxwarp.training.split import DatasetSplit
from voxwarp.training.synthesis.label_scheme import LabelScheme
from voxwarp.training.synthesis.synthesizer import ImageSynthesizer

_CPU_PATCH_SIDES = {2: (224, 288), 3: (64, 80, 96)}  # On a CPU, small patches give the most progress per second.
_MAX_GPU_PATCH_VOXELS = 176**3  # An adult brain at 1 mm
_PATCH_OVERSHOOT = 0.15  # Relative positions are sampled this far out of range and clipped, to oversample the borders.
_SHARED_AFFINE_SD = 0.02  # Of the affine that transforms both images
_INDIVIDUAL_AFFINE_SD = 0.016
_ELASTIC_SCALES = ((2.6, 24), (1.0, 9))  # The maximum SD and the knot spacing of each elastic field, in voxels
_PRIOR_SAMPLES_PER_AXIS = 2  # In each cell of the spatial prior


class SyntheticSampler:
    """The source of samples from label maps. Each image is new, with its own deformation and contrast."""

    def __init__(
        self,
        split: DatasetSplit,
        dataset: CachedDataset,
        space: ModelInputSpace,
        size_multiple: tuple[int, ...],
        seed: int,
        label_scheme: LabelScheme,
    ) -> None:
        self._map_indices = split.training_indices
        self._dataset = dataset
        self._space = space
        self._size_multiple = to_grid_order(size_multiple)
        self._seed = seed
        self._label_scheme = label_scheme
        self._reflection = _estimate_reflection(space) if label_scheme.is_brain else None
        self._label_means: dict[int, FloatArray] = {}

    def get_synthesizer(self, map_index: int) -> ImageSynthesizer:
        """Return the synthesizer of a label map. Only its label means are cached here, since its volumes are large."""
        item = self._dataset[map_index]
        arguments = (item.level, item.labels, self._label_scheme, self._dataset.backend)
        if map_index not in self._label_means:
            self._label_means[map_index] = ImageSynthesizer.from_base_image(*arguments).label_means
        return ImageSynthesizer(*arguments, self._label_means[map_index])

    def initialize_spatial_prior(self, network: TorchPredictor) -> None:
        """Fill the spatial prior of `network` from the training maps, if it has an empty one."""
        prior_shape = network.empty_prior_shape
        if prior_shape is None:
            return
        counts = self._count_classes(prior_shape)
        # The prior is stored in the model file, so it may reveal no more of the maps than the reference does.
        assert self._space.reference is not None
        max_shape = np.ceil(self._space.grid.extent / self._space.reference.grid.spacing).astype(int)
        network.set_spatial_prior(counts / counts.sum(0), max_shape[::-1][-len(prior_shape) :].tolist())

    def draw_sample(self, step: int, batch_index: int) -> Sample:
        """Return the sample at `batch_index` in the batch of `step`."""
        # NumPy pads seeds with zeros, so index 0 would repeat the random numbers of `_sample_patch_shape`.
        rng = np.random.default_rng([self._seed, step, batch_index + 1])
        grid = self._space.grid
        shape = self._sample_patch_shape(step)
        max_start = np.array(grid.shape) - shape
        start = np.rint(rng.uniform(-_PATCH_OVERSHOOT, 1 + _PATCH_OVERSHOOT, 3).clip(0, 1) * max_start)
        patch = grid.crop_to_bounds(start, start + shape)
        shared_affine = sample_affine(grid, _SHARED_AFFINE_SD, rng)
        map_indices = rng.choice(self._map_indices, 2, replace=False).tolist()
        results = [self._synthesize_patch(index, patch, shared_affine, rng) for index in map_indices]
        images, labels = map(to_batch, zip(*results, strict=True))
        images *= self._space.intensity_scale
        foreground_classes = tuple(range(1, self._label_scheme.class_count))
        return Sample(
            inputs=images,
            images=images,
            labels=labels,
            present_labels=(foreground_classes, foreground_classes),
            patch_centre=get_constant((start - max_start / 2)[grid.spatial_axis_mask][::-1], images),
            subsampling_seed=None,
            is_synthetic=True,
        )

    def _synthesize_patch(
        self, map_index: int, patch: Grid, shared_affine: FloatArray, rng: np.random.Generator
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return a synthetic image of the randomly deformed label map on `patch`, and its classes."""
        variants = self._list_variants(map_index)
        affine, classes = variants[rng.integers(len(variants))]
        grid = patch.apply_affine(affine @ sample_affine(self._space.grid, _INDIVIDUAL_AFFINE_SD, rng) @ shared_affine)
        field = sum(
            sample_elastic_field(patch, rng, self._dataset.backend, max_sd * rng.random(), knot_spacing)
            for max_sd, knot_spacing in _ELASTIC_SCALES
        )
        return self.get_synthesizer(map_index).synthesize_image(grid, field, classes, rng)

    def _list_variants(self, map_index: int) -> list[tuple[FloatArray, np.ndarray]]:
        """Return the affine and the class of each label for a map and, if it is a brain, for its mirror image."""
        affine = self._dataset[map_index].affine
        variants = [(affine, self._label_scheme.classes)]
        if self._reflection is not None:
            variants.append((affine @ self._reflection, self._label_scheme.mirrored_classes))
        return variants

    def _count_classes(self, prior_shape: tuple[int, ...]) -> torch.Tensor:
        """Return how often each class occurs in each cell of a spatial prior, as (class count, *prior_shape)."""
        backend = self._dataset.backend
        grid = self._space.grid.with_spacing(self._space.grid.spacing * PRIOR_CELL_SIZE / _PRIOR_SAMPLES_PER_AXIS)
        excess = np.array(grid.shape) - to_grid_order([_PRIOR_SAMPLES_PER_AXIS * size for size in prior_shape])
        grid = grid.crop_to_bounds(excess / 2, grid.shape - excess / 2)
        counts = torch.zeros(self._label_scheme.class_count, *prior_shape)
        for map_index in self._map_indices:
            for affine, classes in self._list_variants(map_index):
                labels = resample_labels(self._dataset[map_index], grid.apply_affine(affine), None, backend)
                class_map = to_batch([classes[backend.to_host(labels).astype(int)]])
                cell_classes = space_to_depth(class_map, [_PRIOR_SAMPLES_PER_AXIS] * len(prior_shape))[0]
                counts.scatter_add_(0, cell_classes, torch.ones(cell_classes.shape))
        return counts

    def _sample_patch_shape(self, step: int) -> NDArray[np.int_]:
        """Return one shape for all pairs of `step`, so that they take equally long."""
        grid = self._space.grid
        if self._dataset.backend is cpu:
            # Permuting fixed sides keeps the allocation sizes constant, so that the heap does not fragment.
            rng = np.random.default_rng([self._seed, step])
            sides = np.ones(3)
            sides[grid.spatial_axis_mask] = rng.permutation(_CPU_PATCH_SIDES[grid.ndim])
        else:  # The shape is constant, since each shape needs its own CUDA graph.
            sides = np.array(grid.shape) * (_MAX_GPU_PATCH_VOXELS / grid.size) ** (1 / grid.ndim)
        max_block_counts = -(-np.array(grid.shape) // self._size_multiple)
        return np.clip(np.rint(sides / self._size_multiple), 1, max_block_counts).astype(int) * self._size_multiple


def _estimate_reflection(space: ModelInputSpace) -> FloatArray:
    """Return the affine that maps the left side of the reference onto its right side."""
    assert space.reference is not None
    flip = np.diag([-1.0, 1, 1, 1])
    flipped = Image(space.reference.data, space.reference.grid.apply_affine(flip))
    return flip @ space.align_image(preprocess_image(flipped, space.grid)).matrix
