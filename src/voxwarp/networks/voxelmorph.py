"""The paper's network (Balakrishnan et al., IEEE TMI 2019, fig. 3), in 2-D and 3-D."""

import math

from voxwarp.errors import ArgumentError
from voxwarp.kernels.backend import get_namespace
from voxwarp.networks.blocks import crop_spatial_axes
from voxwarp.networks.operations import Batch, Layer
from voxwarp.networks.predictor import NetworkFeatures, Predictor

_SKIP_LAYER_INDICES = (1, 2, 3, 5)  # The decoder's layers that take an upsampled input and a skip connection
_FIRST_FULL_RESOLUTION_INDEX = _SKIP_LAYER_INDICES[-1]
_MAX_SLAB_VOXELS = 3_500_000
_MIN_SLAB_THICKNESS = 8  # Voxels at half resolution


class VoxelMorphNetwork(Predictor):
    """A U-Net from a pair of images to a displacement field. The default widths are those of VoxelMorph-2."""

    def __init__(
        self,
        ndim: int = 3,
        encoder: tuple[int, ...] = (16, 32, 32, 32),
        decoder: tuple[int, ...] = (32, 32, 32, 32, 32, 16, 16),
    ) -> None:
        super().__init__()
        if len(encoder) != 4 or len(decoder) <= _FIRST_FULL_RESOLUTION_INDEX:
            raise ArgumentError(f"Expected 4 encoder and at least 6 decoder widths, got {encoder=} and {decoder=}.")
        self.settings = {"ndim": ndim, "encoder": encoder, "decoder": decoder}
        self.size_multiple = (16,) * ndim
        skip_widths = [2, *encoder[:-1]]
        operations = self.operations
        self.encoder = operations.create_layer_list(
            operations.create_conv(ndim, *widths, stride=2) for widths in zip(skip_widths, encoder, strict=True)
        )
        input_widths = [
            width + (skip_widths.pop() if index in _SKIP_LAYER_INDICES else 0)
            for index, width in enumerate((encoder[-1], *decoder[:-1]))
        ]
        self.decoder = operations.create_layer_list(
            operations.create_conv(ndim, *widths) for widths in zip(input_widths, decoder, strict=True)
        )
        self.flow = operations.create_field_conv(ndim, decoder[-1], 1e-5)

    def forward(self, fixed: Batch, moving: Batch) -> Batch:
        """Return the (B, ndim, *spatial) field that warps the (B, 1, *spatial) image `moving` onto `fixed`."""
        self.check_image_pair(fixed, moving)
        x = self.pad_images(get_namespace(fixed).concatenate([moving, fixed], 1))
        skips = []
        for layer in self.encoder:
            skips.append(x)
            x = layer(x)
        for index, layer in enumerate(self.decoder[:_FIRST_FULL_RESOLUTION_INDEX]):
            x = layer(skips.pop(), x) if index in _SKIP_LAYER_INDICES else layer(x)
        field = self.decode_full_resolution([*self.decoder[_FIRST_FULL_RESOLUTION_INDEX:], self.flow], skips.pop(), x)
        return crop_spatial_axes(field, list(map(slice, fixed.shape[2:])))

    def encode_image(self, image: Batch, skipped_level_count: int = 0) -> NetworkFeatures:
        return NetworkFeatures(image)  # The first layer already mixes the two images.

    def predict_field(self, fixed: NetworkFeatures, moving: NetworkFeatures, augment: bool = False) -> Batch:
        return self.forward(fixed.image, moving.image)

    def decode_full_resolution(self, layers: list[Layer], pair: Batch, coarse: Batch) -> Batch:
        """Return `apply_layers(layers, pair, coarse)`, computed in slabs to bound the memory."""
        apply_layers = self.operations.apply_layers
        slab_count = math.ceil(math.prod(pair[:, 0].shape) / _MAX_SLAB_VOXELS)
        if slab_count == 1:
            return apply_layers(layers, pair, coarse)
        depth = coarse.shape[2]
        halo = (len(layers) + 1) // 2
        thickness = max(math.ceil(depth / slab_count), _MIN_SLAB_THICKNESS)
        slabs = []
        for start in range(0, depth, thickness):
            low, high = max(start - halo, 0), start + thickness + halo
            x = apply_layers(layers, pair[:, :, 2 * low : 2 * high], coarse[:, :, low:high])
            slabs.append(x[:, :, 2 * (start - low) :][:, :, : 2 * thickness])
        return get_namespace(pair).concatenate(slabs, 2)
