"""The default network: one encoder shared by both images, and a field that is estimated from coarse to fine."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from voxwarp.errors import ArgumentError
from voxwarp.geometry.grid import Grid
from voxwarp.kernels.backend import get_namespace
from voxwarp.networks.blocks import crop_spatial_axes, space_to_depth
from voxwarp.networks.embedding import EMBEDDING_SIZE, embed_classes
from voxwarp.networks.operations import Batch
from voxwarp.networks.predictor import NetworkFeatures, Predictor
from voxwarp.networks.pyramid_level import ResolutionLevel

PRIOR_CELL_SIZE = 4  # Voxels

_MAX_LEVEL_COUNT = 10
_INTEGRATION_STEPS = 3
_POSITION_SCALE = 40  # Voxels
_EMBEDDING_GAIN = 4
_FEATURE_GAIN = 0.1
_SHIFTS = ((0, 1, 1), (1, 0, 1), (1, 1, 0))  # With the zero shift, they give each pair of axes every parity.

# The architectures that `for_grid` selects
_MAX_FULL_RESOLUTION_VOXELS = 40_000
_MAX_COARSEST_SIZE = 13
_MIN_LARGE_VOLUME_VOXELS = 1e6
_WIDTHS = {
    "slice": (8, 16, 32, 48, 48, 48),
    "small": (12, 24, 32, 48, 48, 48),
    "large": (8, 24, 40, 48, 48, 48),
    "any_contrast": (24, 48, 72, 72, 72, 72),
}
_MATCHING_WIDTHS = (12, 24, 32, 32, 32, 32)


class PyramidNetwork(Predictor):
    """A coarse-to-fine registration network.

    On each level, the moving features are warped by the current field and compared with the fixed features. That
    gives a velocity, which is integrated and composed with the field, so the result rarely folds. There are no
    normalisation layers, so the network acts on a whole image as it does on training patches.

    Args:
        ndim: 2 or 3.
        widths: The channel count of each level, finest first. Multiples of 4.
        strides: The downsampling of each level along each axis, 1 or 2. By default 2.
        class_count: If not 0, a head segments the finest features. Supervising that teaches anatomy much faster
            than Dice through the warp does.
        matching_widths: If given, the encoder is deeper, and its features are projected to these widths for matching.
        prior_shape: The shape of a spatial prior of the classes, in cells of `PRIOR_CELL_SIZE` voxels.
    """

    level_type: ClassVar[type[ResolutionLevel]] = ResolutionLevel

    def __init__(
        self,
        ndim: int = 3,
        widths: Sequence[int] = (12, 24, 32),
        strides: Sequence[Sequence[int]] | None = None,
        class_count: int = 0,
        matching_widths: Sequence[int] | None = None,
        prior_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        strides = strides or [[2] * ndim] * len(widths)
        has_valid_strides = np.shape(strides) == (len(widths), ndim) and np.isin(strides, (1, 2)).all()
        if not (0 < len(widths) <= _MAX_LEVEL_COUNT and has_valid_strides):
            raise ArgumentError(
                f"Expected 1 to {_MAX_LEVEL_COUNT} widths, each with a stride of 1 or 2 for each of {ndim} axes. "
                f"Got {widths=} and {strides=}."
            )
        if matching_widths and not class_count:
            raise ArgumentError(
                "The matched features include the class probabilities: matching_widths needs class_count."
            )
        self.settings = {
            "ndim": ndim,
            "widths": widths,
            "strides": strides,
            "matching_widths": matching_widths,
            "prior_shape": prior_shape,
        }
        self.size_multiple = tuple(np.prod(strides, 0).tolist())
        self.spatial_prior: Any
        self.operations.register_buffer(self, "spatial_prior", prior_shape and (EMBEDDING_SIZE, *prior_shape))
        encoder_widths = [1, *widths, 0]
        decoder_widths = [*(matching_widths or widths), 0]
        self.levels = self.operations.create_layer_list(
            self.level_type(
                stride,
                encoder_widths[index : index + 3],
                decoder_widths[index : index + 2],
                ndim + (EMBEDDING_SIZE if prior_shape else 0),
                has_projection=bool(matching_widths),
            )
            for index, stride in enumerate(strides)
        )
        self.reset_segmentation_head(class_count)

    @classmethod
    def for_grid(cls, grid: Grid, class_count: int = 0, any_contrast: bool = False) -> Self:
        """Return a network whose depth and width suit `grid`. `any_contrast` gives most capacity to segmentation."""
        strides = _select_strides(grid)
        level_count = len(strides)
        if any_contrast:
            widths = _WIDTHS["any_contrast"][:level_count]
            prior_shape = [math.ceil(size / PRIOR_CELL_SIZE) for size in grid.array_shape[-grid.ndim :]]
            return cls(grid.ndim, widths, strides, class_count, _MATCHING_WIDTHS[:level_count], prior_shape)
        is_large = grid.ndim == 3 and grid.size >= _MIN_LARGE_VOLUME_VOXELS
        size_class = "slice" if strides[0] == [1, 1] else "large" if is_large else "small"
        return cls(grid.ndim, _WIDTHS[size_class][:level_count], strides, class_count)

    @property
    def has_segmentation_head(self) -> bool:
        return self.segmentation_head is not None

    def reset_segmentation_head(self, class_count: int) -> None:
        """Replace the segmentation head by an untrained one, or remove it if `class_count` is 0."""
        self.settings["class_count"] = class_count
        ndim = self.settings["ndim"]
        width = self.settings["widths"][0]
        self.segmentation_head = (
            self.operations.create_conv(ndim, width, class_count, size=1, linear=True) if class_count else None
        )

    def forward(self, fixed: Batch, moving: Batch) -> Batch:
        """Return the (B, ndim, *spatial) field that warps the (B, 1, *spatial) image `moving` onto `fixed`."""
        self.check_image_pair(fixed, moving)
        features = self.extract_features(get_namespace(fixed).concatenate([fixed, moving]))
        return self.decode_field(self.project_features(features), fixed.shape[2:])

    def encode_image(self, image: Batch, skipped_level_count: int = 0) -> NetworkFeatures:
        features = self.extract_features(image)
        probabilities = self.predict_class_probabilities(features) if self.has_segmentation_head else None
        return NetworkFeatures(
            image, self.project_features(features, probabilities, skipped_level_count), probabilities
        )

    def predict_field(self, fixed: NetworkFeatures, moving: NetworkFeatures, augment: bool = False) -> Batch:
        xp = get_namespace(fixed.image)
        field = self._decode_pairs(zip(fixed.levels, moving.levels, strict=True), fixed.image.shape[2:])
        return (
            self._average_shifted_predictions(xp.concatenate([fixed.image, moving.image]), field) if augment else field
        )

    def extract_features(self, images: Batch, centre: Batch | Sequence[float] = (0, 0, 0)) -> list[Batch]:
        """Return the features of each level, coarsest first.

        Images are affinely aligned, so the coarser levels also receive their position. For a patch, `centre` is
        its offset in voxels from the centre of the whole image.
        """
        operations = self.operations
        padded = self.pad_images(images)
        corner = [centre[axis] - size / 2 for axis, size in enumerate(images.shape[2:])]
        x = 3 * padded - 1.5
        encoded = []
        for index, level in enumerate(self.levels):
            x = space_to_depth(x, level.stride)
            if index:
                x = self._append_positions(x, operations.build_positions(corner, padded.shape[2:], x))
            x = operations.apply_layers(level.encoder, x)
            encoded.append(x)
        merged: list[Batch] = []
        for level, x in zip(self.levels[::-1], encoded[::-1], strict=True):
            merged.append(level.merge_features(x, merged[-1] if merged else None))
        return merged

    def predict_class_probabilities(self, features: list[Batch]) -> Batch:
        """Return the probability of each class, at the resolution of the finest `features`."""
        return self.operations.softmax(self.compute_class_logits(features[-1]))

    def compute_class_logits(self, features: Batch) -> Batch:
        """Return the logits of the classes for the finest of the extracted features."""
        assert self.segmentation_head is not None
        return self.segmentation_head(features)

    def project_features(
        self, features: list[Batch], class_probabilities: Batch | None = None, skipped_level_count: int = 0
    ) -> list[Batch]:
        """Return the input of `decode_field`. It includes the embedded classes, which no contrast changes."""
        level_count = len(features) - skipped_level_count
        if not (self.settings["matching_widths"] and level_count):
            return features[:level_count]
        operations = self.operations
        if class_probabilities is None:
            class_probabilities = self.predict_class_probabilities(features)
        embedding = _EMBEDDING_GAIN * embed_classes(operations, operations.stop_gradient(class_probabilities))
        projected = []
        for index, (level, x) in enumerate(zip(self.levels, features[::-1], strict=True)):
            if index:
                embedding = operations.average_pool(embedding, level.stride)
            if index >= skipped_level_count:
                inputs = [_FEATURE_GAIN * x, operations.cast(embedding, x)]
                projected.append(level.projection(get_namespace(x).concatenate(inputs, 1)))
        return projected[::-1]

    def decode_field(self, features: list[Batch], shape: Sequence[int]) -> Batch:
        """Return the field of `shape`, from the projected features of the fixed images followed by the moving ones."""
        return self._decode_pairs(((pair[: len(pair) // 2], pair[len(pair) // 2 :]) for pair in features), shape)

    def _decode_pairs(self, pairs: Iterable[tuple[Batch, Batch]], shape: Sequence[int]) -> Batch:
        """Return the field of `shape`, from the fixed and the moving projected features of the coarsest levels."""
        operations = self.operations
        field = state = None
        for index, (level, (fixed, moved)) in enumerate(zip(self.levels[::-1], pairs, strict=False)):
            if field is not None:
                field = operations.resize_field(field, fixed.shape[2:])
                moved = operations.warp(moved, field)
            state = level.decode_state(fixed, moved, state)
            # Velocities are in voxels of the finest level, so that coarse levels do not dominate the gradient.
            velocity = level.velocity(state) * 0.5 ** (len(self.levels) - 1 - index)
            update = operations.integrate(velocity, _INTEGRATION_STEPS)
            field = update if field is None else operations.compose(field, update)
        assert field is not None
        padded_shape = tuple(size + -size % multiple for size, multiple in zip(shape, self.size_multiple, strict=True))
        return crop_spatial_axes(operations.resize_field(field, padded_shape), list(map(slice, shape)))

    def _append_positions(self, x: Batch, positions: Batch) -> Batch:
        """Return `x` with further channels: `positions`, in voxels from the image centre, and the prior there."""
        xp = get_namespace(x)
        channels = [positions / _POSITION_SCALE]
        if self.spatial_prior is not None:
            channels.append(self.operations.sample_centred(self.spatial_prior, positions, PRIOR_CELL_SIZE))
        encoded = self.operations.cast(xp.concatenate(channels, 1), x)
        return xp.concatenate([x, xp.broadcast_to(encoded, (len(x), *encoded.shape[1:]))], 1)

    def _average_shifted_predictions(self, images: Batch, field: Batch) -> Batch:
        """Return the mean of `field` and the fields of `images` shifted by a voxel, which cancels stride aliasing."""
        total = field
        for shift in (shift[-len(self.size_multiple) :] for shift in _SHIFTS):
            shifted = self.operations.pad(images, [(offset, 0) for offset in shift])
            features = self.extract_features(shifted, [-offset / 2 for offset in shift])
            shifted_field = self.decode_field(self.project_features(features), shifted.shape[2:])
            total = total + crop_spatial_axes(shifted_field, [slice(offset, None) for offset in shift])
        return total / (1 + len(_SHIFTS))


def _select_strides(grid: Grid) -> list[list[int]]:
    """Return the stride of each level. An axis of thick slices is strided once the other axes have its spacing."""
    shape = np.array(grid.shape)[grid.spatial_axis_mask][::-1]
    spacing = grid.spacing[grid.spatial_axis_mask][::-1]
    strides = [[1] * grid.ndim] if grid.size <= _MAX_FULL_RESOLUTION_VOXELS else []
    while len(strides) < 2 or (shape.max() > _MAX_COARSEST_SIZE and len(strides) < len(_MATCHING_WIDTHS)):
        stride = np.where((spacing < 1.5 * spacing[shape.argmax()]) & (shape > 3), 2, 1)
        shape = -(-shape // stride)
        spacing = spacing * stride
        strides.append(stride.tolist())
    return strides
