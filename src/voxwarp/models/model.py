"""A trained network, with everything that is needed to run it on a user's images."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from voxwarp.errors import InputError, OutOfDomainError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend
from voxwarp.models.class_maps import ClassMaps
from voxwarp.models.encoding import ImageEncoding
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.models.refinement import RefinementConfig
from voxwarp.models.schema import DomainCheck
from voxwarp.networks.conversion import to_affine_and_field
from voxwarp.networks.predictor import Predictor
from voxwarp.preprocessing.pyramid import ImagePyramid

_MAX_AUGMENTED_VOXELS = 1e6  # Test-time augmentation would take too long on a larger grid.


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network with its input space and its refinement. `train` and `load_model` return one."""

    network: Predictor
    space: ModelInputSpace
    # None if the network is best alone
    refinement: RefinementConfig | None = dataclasses.field(default_factory=RefinementConfig)
    name: str = "model"
    domain: DomainCheck | None = None
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # The training settings and scores
    class_labels: tuple[int, ...] = ()  # The label value of each class of the segmentation head, if known
    _network_copies: dict[str, Predictor] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {type(self.network).__name__}, on {self.space.grid})"

    @property
    def beats_baseline(self) -> bool:
        """False if training found the network to be no better than no model."""
        return bool(self.training.get("beats_baseline", True))

    @property
    def class_stride(self) -> tuple[int, ...]:
        """The number of input voxels per voxel of the segmentation, along each array axis."""
        return tuple(self.network.settings["strides"][0])

    def get_network(self, device: str) -> Predictor:
        """Return the network on `device`. `network` itself is never moved: other devices get a cached PyTorch copy."""
        if self.network.device == device:
            return self.network
        if device not in self._network_copies:
            from voxwarp.nn.networks import to_module

            self._network_copies[device] = to_module(self.network, device)
        return self._network_copies[device]

    def align_and_encode(self, image: ImagePyramid, skipped_level_count: int = 0) -> ImageEncoding:
        """Return the encoding of `image` after its affine alignment to the model's reference."""
        return self.encode_image(image, self.space.align_grid(image), skipped_level_count)

    def encode_image(self, image: ImagePyramid, grid: Grid, skipped_level_count: int = 0) -> ImageEncoding:
        """Return the encoding of `image`, resampled on `grid`. See `Predictor.encode_image`."""
        backend = image.backend
        network = self.get_network(backend.device)
        operations = network.operations
        batch = operations.to_batch([self.space.resample_input(self.space.select_level(image), grid, None, backend)])
        with operations.enter_inference(backend.device):
            return ImageEncoding(grid, network.encode_image(batch, skipped_level_count), operations)

    def check_domain(self, image: ImagePyramid, encoding: ImageEncoding) -> None:
        """Raise `OutOfDomainError` if the network's confidence shows that `image` is not the model's anatomy."""
        if self.domain and self.network.has_segmentation_head and encoding.confidence < self.domain.min_confidence:
            raise OutOfDomainError(
                f"{image.name}: does not look like a whole {self.domain.anatomy_name}, which is all that the "
                "model was trained on. Check the spacing and orientation in its header, or leave out `model`."
            )

    def predict_field(
        self, fixed: ImageEncoding, moving: ImageEncoding, backend: Backend = cpu, augment: bool = True
    ) -> AffineAndField:
        """Return the network's transform, on the grid of `fixed`. `augment` permits test-time augmentation."""
        augment = augment and fixed.grid.size <= _MAX_AUGMENTED_VOXELS
        network = self.get_network(backend.device)
        with network.operations.enter_inference(backend.device):
            field = network.predict_field(fixed.features, moving.features, augment)
            is_finite = math.isfinite(field.sum())
        if not is_finite:
            raise InputError(
                f"{self.name}: predicts a non-finite field, so its weights are corrupt. Use another model."
            )
        return to_affine_and_field(field, fixed.grid, moving.grid, backend)

    def build_class_maps(self, images: Sequence[ImagePyramid], encodings: Sequence[ImageEncoding]) -> ClassMaps | None:
        """Return the class maps of the fixed and the moving image, or None if the network does not segment."""
        if not self.network.has_segmentation_head:
            return None
        weights = encodings[0].compute_class_weights()
        pairs = zip(images, encodings, strict=True)
        return ClassMaps(
            *(encoding.build_class_pyramid(image, weights, self.class_stride) for image, encoding in pairs)
        )
