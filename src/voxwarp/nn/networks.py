"""The networks as PyTorch modules. Their forward passes are those of `voxwarp.networks`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxwarp.kernels.backend import FloatArray
from voxwarp.networks.blocks import depth_to_space, space_to_depth
from voxwarp.networks.embedding import embed_classes
from voxwarp.networks.operations import Operations
from voxwarp.networks.predictor import Predictor
from voxwarp.networks.pyramid import PyramidNetwork
from voxwarp.networks.pyramid_level import ResolutionLevel
from voxwarp.networks.voxelmorph import VoxelMorphNetwork
from voxwarp.nn import operations as torch_operations
from voxwarp.nn.convolution import Conv


@dataclass(frozen=True, eq=False)
class TrainingOutputs:
    """What the training loss needs from a forward pass. Tensors are (B, C, *spatial)."""

    field: Tensor
    finest_features: Tensor | None = None  # The input of `TorchPredictor.compute_class_logits`


class TorchPredictor(Predictor, nn.Module):
    """A network whose weights are PyTorch parameters."""

    operations: ClassVar[Operations] = torch_operations

    @property
    def device(self) -> str:
        return str(next(self.parameters()).device)

    def get_weights(self) -> dict[str, FloatArray]:
        return {key: tensor.cpu().numpy() for key, tensor in self.state_dict().items()}

    def set_weights(self, weights: Mapping[str, FloatArray]) -> None:
        self.load_state_dict({key: torch.tensor(array) for key, array in weights.items()}, assign=True)

    @property
    def empty_prior_shape(self) -> tuple[int, ...] | None:
        """The shape, in cells, of a spatial prior that `set_spatial_prior` has yet to fill, or None."""
        return None

    def predict_training_outputs(self, images: Tensor, centre: Tensor) -> TrainingOutputs:
        """Return the outputs for the fixed followed by the moving `images`, which are patches at offset `centre`."""
        return TrainingOutputs(self(*images.chunk(2)))

    def compute_class_logits(self, features: Tensor) -> Tensor:
        """Return the logits of the classes for `finest_features`. It requires `has_segmentation_head`."""
        raise NotImplementedError

    def reset_segmentation_head(self, class_count: int) -> None:
        """Replace the segmentation head by an untrained one. It requires `has_segmentation_head`."""
        raise NotImplementedError

    def set_spatial_prior(self, class_fractions: Tensor, max_shape: Sequence[int]) -> None:
        """Fill the spatial prior. It requires `empty_prior_shape`."""
        raise NotImplementedError


class _TorchLevel(ResolutionLevel, nn.Module):
    operations: ClassVar[Operations] = torch_operations


class Pyramid(PyramidNetwork, TorchPredictor):
    """The default network: one encoder for both images, and a field that is estimated from coarse to fine.

    Call it with a fixed and a moving image of shape (B, 1, *spatial), of any size. It returns the field that warps
    the moving image onto the fixed one. `Pyramid.for_grid(grid)` selects a depth and widths for your images.
    """

    level_type = _TorchLevel

    @property
    def empty_prior_shape(self) -> tuple[int, ...] | None:
        is_empty = self.spatial_prior is not None and not self.spatial_prior.any()
        return tuple(self.settings["prior_shape"]) if is_empty else None

    def predict_training_outputs(self, images: Tensor, centre: Tensor) -> TrainingOutputs:
        features = self.extract_features(images, centre)
        return TrainingOutputs(self.decode_field(self.project_features(features), images.shape[2:]), features[-1])

    def set_spatial_prior(self, class_fractions: Tensor, max_shape: Sequence[int]) -> None:
        """Fill the prior from each class's fraction of each cell, keeping the detail of at most `max_shape` cells.

        The square root amplifies small structures.
        """
        shape = self.spatial_prior.shape[1:]
        prior = 2 * embed_classes(self.operations, class_fractions[None].sqrt())
        prior = F.interpolate(prior, tuple(map(min, shape, max_shape)), mode="area")
        self.spatial_prior.copy_(F.interpolate(prior, shape, mode="bilinear" if len(shape) == 2 else "trilinear")[0])


class VoxelMorph(VoxelMorphNetwork, TorchPredictor):
    """The paper's U-Net (Balakrishnan et al., IEEE TMI 2019, fig. 3). The default widths are those of VoxelMorph-2.

    Call it with a fixed and a moving image of shape (B, 1, *spatial), of any size. It returns the field that warps
    the moving image onto the fixed one.
    """

    def decode_full_resolution(self, layers: list[Conv], pair: Tensor, coarse: Tensor) -> Tensor:
        """Return the output of `layers`. A GPU computes it at half resolution, on space-to-depth blocks."""
        if pair.is_cpu and torch.is_grad_enabled():  # Autograd would keep every slab anyway.
            return self.operations.apply_layers(layers, pair, coarse)
        if pair.is_cpu:
            return super().decode_full_resolution(layers, pair, coarse)
        stride = (2,) * (pair.ndim - 2)
        blocks = layers[0].convolve_blocks(space_to_depth(pair, stride), coarse)
        for layer in layers[1:]:
            blocks = layer.convolve_blocks(blocks)
        return depth_to_space(blocks, stride)


def to_module(network: Predictor, device: str = "cpu") -> Pyramid | VoxelMorph:
    """Return a copy of `network` as a PyTorch module on `device`."""
    module_type = Pyramid if isinstance(network, PyramidNetwork) else VoxelMorph
    with torch.device("meta"):  # Random initial weights would consume the caller's random state.
        module = module_type(**network.settings)
    module.set_weights(network.get_weights())
    return module.to(device).eval()
