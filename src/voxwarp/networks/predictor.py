"""The interface through which registration runs a network."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from voxwarp.errors import ArgumentError
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray
from voxwarp.networks import numpy_operations
from voxwarp.networks.operations import Batch, Operations


@dataclass(frozen=True, eq=False)
class NetworkFeatures:
    """What a network computes from one image alone."""

    image: Batch
    levels: list[Batch] = field(default_factory=list)  # Feature maps, coarsest first
    class_probabilities: Batch | None = None  # At the resolution of the finest feature map


class Predictor(ABC):
    """A network that predicts a displacement field from a pair of images.

    Each image is encoded separately, so that a caller can cache the encoding of an image that occurs in many pairs.
    The classes in this package run on NumPy arrays. Their subclasses in `voxwarp.nn` are PyTorch modules.

    Attributes:
        operations: The array operations that the forward pass is written in.
        settings: The keyword arguments that construct an equal network.
        size_multiple: Images are padded to a multiple of this size along each spatial axis.
    """

    operations: ClassVar[Operations] = numpy_operations
    settings: dict[str, Any]
    size_multiple: tuple[int, ...]

    @property
    def device(self) -> str:
        """The device of the weights, as PyTorch names it."""
        return "cpu"

    @property
    def has_segmentation_head(self) -> bool:
        """Whether `encode_image` gives class probabilities."""
        return False

    @abstractmethod
    def encode_image(self, image: Batch, skipped_level_count: int = 0) -> NetworkFeatures:
        """Return the features of a (B, 1, *spatial) image.

        A network with several levels may omit the finest `skipped_level_count`, and then predicts a coarser field.
        """

    @abstractmethod
    def predict_field(self, fixed: NetworkFeatures, moving: NetworkFeatures, augment: bool = False) -> Batch:
        """Return the (B, ndim, *spatial) field, in voxels, that warps the moving onto the fixed image.

        With `augment`, the network may spend more time on test-time augmentation.
        """

    def get_weights(self) -> dict[str, FloatArray]:
        """Return the weights on the host, under the keys and in the order of PyTorch's `state_dict`."""
        return {key: getattr(owner, name) for key, owner, name in _find_arrays(self)}

    def set_weights(self, weights: Mapping[str, FloatArray]) -> None:
        """Replace the weights. Raise ValueError unless `weights` has exactly the keys and shapes of `get_weights`."""
        expected = {key: array.shape for key, array in self.get_weights().items()}
        if mismatches := expected.items() ^ {key: array.shape for key, array in weights.items()}.items():
            raise ValueError(f"the weights do not fit the architecture at {min(mismatches)[0]}")
        for key, owner, name in list(_find_arrays(self)):
            setattr(owner, name, cpu.to_device(weights[key]))

    def check_image_pair(self, fixed: Batch, moving: Batch) -> None:
        """Raise `ArgumentError` unless both images have one shape, (B, 1, *spatial), that suits this network."""
        ndim = len(self.size_multiple)
        if fixed.shape != moving.shape or fixed.ndim != ndim + 2 or fixed.shape[1] != 1 or 0 in fixed.shape:
            raise ArgumentError(
                f"Expected fixed and moving of one non-empty shape (B, 1, *spatial) with {ndim} spatial axes, "
                f"got {tuple(fixed.shape)} and {tuple(moving.shape)}."
            )

    def pad_images(self, images: Batch) -> Batch:
        """Return `images` with zeros appended along each spatial axis, up to a multiple of `size_multiple`."""
        sizes = zip(images.shape[2:], self.size_multiple, strict=True)
        return self.operations.pad(images, [(0, -size % multiple) for size, multiple in sizes])


def _find_arrays(owner: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield the dotted path, the owner and the attribute name of each array in the attributes of `owner`."""
    for name, value in enumerate(owner) if isinstance(owner, list) else getattr(owner, "__dict__", {}).items():
        if isinstance(value, np.ndarray):
            yield f"{prefix}{name}", owner, str(name)
        else:
            yield from _find_arrays(value, f"{prefix}{name}.")
