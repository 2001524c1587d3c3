"""The operations that the networks are written in."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import ArrayLike

from voxwarp.kernels.backend import DeviceArray

type Batch = Any  # A NumPy array or a tensor of shape (B, C, *spatial), with two or three spatial axes
type Layer = Any  # A convolution, which is called as `layer(x)` or `layer(x, coarse)`

LEAKY_RELU_SLOPE = 0.2


class Operations(Protocol):
    """Implemented by `networks.numpy_operations` for inference on the CPU, and by `nn.operations` for PyTorch.

    Channel k of a field is the displacement along spatial axis k, in voxels. Beyond an image, its edge is repeated.
    """

    def create_conv(
        self, ndim: int, in_channels: int, out_channels: int, *, size: int = 3, stride: int = 1, linear: bool = False
    ) -> Layer:
        """Return a convolution with the arguments of `nn.Conv`."""

    def create_field_conv(self, ndim: int, in_channels: int, initial_sd: float = 0) -> Layer:
        """Return a linear convolution whose output is a field."""

    def create_layer_list(self, layers: Iterable[Any]) -> Any:
        """Return a sequence whose items count as parts of the network."""

    def register_buffer(self, network: Any, name: str, shape: Sequence[int] | None) -> None:
        """Give `network` a stored, untrained attribute of zeros, or of None without a `shape`."""

    def enter_inference(self, device: str) -> AbstractContextManager[Any]:
        """Return a context without gradients, in the fastest precision of `device`."""

    def to_batch(self, volumes: Iterable[DeviceArray]) -> Batch:
        """Return (C, Z, Y, X) volumes as one batch, which lacks the Z axis if they are 2-D."""

    def to_constant(self, values: ArrayLike, like: Batch) -> Batch:
        """Return `values` with the data type and the device of `like`."""

    def cast(self, x: Batch, like: Batch) -> Batch:
        """Return `x` with the data type of `like`."""

    def stop_gradient(self, x: Batch) -> Batch:
        """Return `x` as a constant for differentiation."""

    def pad(self, x: Batch, counts: Sequence[tuple[int, int]]) -> Batch:
        """Return `x` with these counts of zeros before and after each spatial axis."""

    def apply_layers(self, layers: Sequence[Layer], x: Batch, coarse: Batch | None = None) -> Batch:
        """Return the output of `layers` in sequence. `coarse` is upsampled by 2, and precedes the channels of `x`."""

    def add_upsampled(self, x: Batch, coarse: Batch) -> Batch:
        """Return `x` plus `coarse` upsampled to its shape by nearest neighbour. It may overwrite `x`."""

    def average_pool(self, x: Batch, stride: Sequence[int]) -> Batch:
        """Return the mean of each block of `stride` voxels."""

    def softmax(self, logits: Batch) -> Batch:
        """Return the softmax over the channels, in float32. It may overwrite `logits`."""

    def central_difference(self, x: Batch, axis: int) -> Batch:
        """Return the next voxel minus the previous one along a spatial `axis`."""

    def build_positions(self, corner: Sequence[Any], extent: Sequence[int], like: Batch) -> Batch:
        """Return (1, ndim, *spatial): the centres of the voxels of `like`, in a box of `extent` from `corner`."""

    def sample_centred(self, volume: Any, positions: Batch, cell_size: float) -> Batch:
        """Return the (C, *spatial) `volume` at `positions`, which are measured from its centre in 1 / `cell_size`."""

    def warp(self, source: Batch, field: Batch) -> Batch:
        """Return `source` linearly interpolated at each voxel plus `field`."""

    def compose(self, outer: Batch, inner: Batch) -> Batch:
        """Return the field that displaces a point by `inner`, and from there by `outer`."""

    def integrate(self, velocity: Batch, steps: int) -> Batch:
        """Return the displacement after unit time in a stationary `velocity`, by scaling and squaring."""

    def resize_field(self, field: Batch, shape: tuple[int, ...]) -> Batch:
        """Return the same displacement on `shape` voxels over the same field of view."""
