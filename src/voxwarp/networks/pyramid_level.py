"""The layers of the pyramid network at one resolution."""

import math
from collections.abc import Sequence
from typing import ClassVar

from voxwarp.kernels.backend import get_namespace
from voxwarp.networks import numpy_operations
from voxwarp.networks.embedding import EMBEDDING_SIZE
from voxwarp.networks.operations import Batch, Layer, Operations

_FLOW_GROUP_COUNT = 4


class ResolutionLevel:
    """One level of the encoder, of the top-down pathway, and of the decoder.

    Args:
        stride: The downsampling from the next finer level, along each axis.
        widths: The encoder's channel counts on the finer level, on this one, and on the coarser one (0 if none).
        matching_widths: The decoder's channel counts on this level and on the coarser one.
        position_width: The number of channels that encode the position.
        has_projection: Whether the features and the embedded classes are projected to the decoder's width. The
            top-down pathway then has a second convolution, except on the finest level.
    """

    operations: ClassVar[Operations] = numpy_operations

    def __init__(
        self,
        stride: Sequence[int],
        widths: Sequence[int],
        matching_widths: Sequence[int],
        position_width: int,
        has_projection: bool,
    ) -> None:
        super().__init__()
        operations = self.operations
        self.stride = stride
        ndim = len(stride)
        finer_width, width, coarser_width = widths
        matching_width, coarser_matching_width = matching_widths
        input_width = finer_width * math.prod(stride)
        is_finest = finer_width == 1

        def create_projection(in_channels: int, out_channels: int) -> Layer | None:
            return operations.create_conv(ndim, in_channels, out_channels, size=1, linear=True) if in_channels else None

        if is_finest:
            first_layer = operations.create_conv(ndim, input_width, width)
        else:
            first_layer = operations.create_conv(ndim, input_width + position_width, width, size=1)
        self.encoder = operations.create_layer_list([first_layer, operations.create_conv(ndim, width, width)])
        self.top_down = create_projection(coarser_width, width)
        self.merge = operations.create_conv(ndim, width, width)
        extra_layers = [operations.create_conv(ndim, width, width)] if has_projection and not is_finest else []
        self.extra_layers = operations.create_layer_list(extra_layers)
        self.projection = create_projection(width + EMBEDDING_SIZE, matching_width) if has_projection else None
        self.matching = operations.create_conv(ndim, 2 * matching_width + ndim * _FLOW_GROUP_COUNT, matching_width)
        self.state_projection = create_projection(coarser_matching_width, matching_width)
        self.decoder = operations.create_conv(ndim, matching_width, matching_width)
        self.velocity = operations.create_field_conv(ndim, matching_width)

    def merge_features(self, features: Batch, coarser_features: Batch | None) -> Batch:
        """Return the encoder's `features`, which may be overwritten, combined with those of the coarser level."""
        if self.top_down is not None:
            features = self.operations.add_upsampled(features, self.top_down(coarser_features))
        return self.operations.apply_layers([self.merge, *self.extra_layers], features)

    def decode_state(self, fixed: Batch, moved: Batch, coarser_state: Batch | None) -> Batch:
        """Return the decoder's state, from which `velocity` predicts this level's update of the field."""
        total = fixed + moved
        difference = fixed - moved
        inputs = [total, difference, *self._compute_flow_features(total, difference)]
        state = self.matching(get_namespace(total).concatenate(inputs, 1))
        if self.state_projection is not None:
            state = self.operations.add_upsampled(state, self.state_projection(coarser_state))
        return self.decoder(state)

    def _compute_flow_features(self, total: Batch, difference: Batch) -> list[Batch]:
        """Return, for each axis, the optical flow term `difference` × ∇`total`, averaged over groups of channels.

        Convolutions learn such products slowly.
        """
        batch_size, channel_count, *shape = total.shape
        grouped_shape = (batch_size, _FLOW_GROUP_COUNT, -1, *shape)
        weights = (difference * (_FLOW_GROUP_COUNT / channel_count)).reshape(grouped_shape)
        gradients = (self.operations.central_difference(total, axis) for axis in range(len(shape)))
        return [self.operations.cast((part.reshape(grouped_shape) * weights).sum(2), total) for part in gradients]
