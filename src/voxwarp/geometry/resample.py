"""Resampling of an image through a transform, with a single interpolation."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import ArgumentError
from voxwarp.geometry.background import estimate_background
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import HeaderInfo, Image, LabelMap, Picture
from voxwarp.geometry.labels import list_label_values, to_label_map
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, FloatArray, SamplingMap

Interpolation = Literal["linear", "cubic", "label", "nearest"]
InterpolationChoice = Literal["auto", Interpolation]

# The filter from samples to cubic B-spline coefficients. The taps beyond these 25 are below float32's precision.
_SPLINE_PREFILTER = np.sqrt(3) * (np.sqrt(3) - 2) ** np.abs(np.arange(-12, 13))
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_MIN_VALID_WEIGHT = 0.5  # An output voxel has a value if valid input voxels have this much of its interpolation weight.


def resample(
    image: Image,
    transform: Transform,
    grid: Grid,
    interpolation: Interpolation = "linear",
    backend: Backend = cpu,
    fill: float | None = 0.0,
) -> Image:
    """Return `image(transform(x))` on `grid`.

    Args:
        interpolation: `linear` and `cubic` give float32. `label` selects the label with the largest sum of linear
            weights, which gives smoother boundaries than `nearest`. Both keep the data type if it can hold `fill`.
        fill: The value wherever `image` has none. None stands for the image's background, and for the `pixels` of a
            raster image the colour of its border.
    """
    field, sampling_map = transform.get_sampling_map(grid, image.grid, backend)
    resampler = _Resampler(field, sampling_map, grid, interpolation, backend)
    fill_value = estimate_background(image) if fill is None else fill
    if interpolation in ("label", "nearest"):
        array = resampler.resample_labels(to_label_map(image) if interpolation == "label" else image)
        image_class = LabelMap if interpolation == "label" or isinstance(image, LabelMap) else Image
        moved = image_class.from_array(resampler.fill_missing(array, image, fill_value), grid, image.name)
        if interpolation == "label" or not (isinstance(image, Picture) and image.pixels.ndim == 3):
            return replace(moved, header_info=HeaderInfo(palette=image.header_info.palette))
    else:
        array = resampler.resample_intensities(image)
        moved = Image.from_array(resampler.fill_missing(array, image, fill_value), grid, image.name)
    if isinstance(image, Picture) and grid.shape[2] == 1:
        return Picture(moved.data, grid, image.name, pixels=resampler.resample_pixels(image, fill))
    return moved


@dataclass(frozen=True)
class _Resampler:
    """Resamples host arrays onto `grid` through one transform, on the device of `backend`."""

    field: DeviceArray | None
    sampling_map: SamplingMap
    grid: Grid
    interpolation: Interpolation
    backend: Backend

    def resample_array(self, array: NDArray[Any]) -> FloatArray:
        """Return a (1, Z, Y, X) `array` resampled as float32, with 0 outside its field of view."""
        backend = self.backend
        source = backend.to_device(array)
        output = backend.empty((1, *self.grid.array_shape))
        if self.interpolation == "linear":
            backend.warp(source, self.field, self.sampling_map, BoundaryMode.ITK, output)
        elif self.interpolation == "cubic":
            prefilter = tuple(_SPLINE_PREFILTER if size > 1 else np.ones(1) for size in source.shape[1:])
            coefficients = backend.empty(source.shape)
            backend.convolve(source, prefilter, BoundaryMode.MIRROR, coefficients)
            backend.warp_cubic(coefficients, self.field, self.sampling_map, output)
        else:
            backend.warp_labels(source, self.field, self.sampling_map, self.interpolation == "label", output)
        return backend.to_host(output)

    def resample_intensities(self, image: Image) -> FloatArray:
        """Resample with weights normalised over the valid voxels, so that missing ones neither spread nor darken."""
        source = cpu.to_device(image.array)
        if image.data.dtype.kind != "f" or np.isfinite(source).all():
            return self.resample_array(source)
        valid_mask = np.isfinite(source)
        valid_weight = self.resample_array(valid_mask)
        normalization = (valid_weight >= _MIN_VALID_WEIGHT) / np.maximum(valid_weight, _MIN_VALID_WEIGHT)
        return self.resample_array(np.where(valid_mask, source, np.float32(0))) * normalization

    def resample_labels(self, image: Image) -> NDArray[Any]:
        """Resample without averaging. Integers that float32 cannot represent are resampled as their ranks."""
        array = image.array
        if array.dtype.kind == "f":
            return np.nan_to_num(self.resample_array(array), copy=False, posinf=0, neginf=0)
        if max(-int(array.min()), int(array.max())) <= _MAX_EXACT_FLOAT32_INTEGER:
            return self.resample_array(array).astype(array.dtype)
        values = list_label_values(image)
        ranks = self.resample_array(np.searchsorted(values, array) + 1)  # Rank 0 marks the outside.
        return np.insert(values, 0, 0)[ranks.astype(np.int32)]

    def resample_pixels(self, image: Picture, fill: float | None) -> NDArray[Any]:
        """Resample each colour channel, keeping an integer type. If `fill` is None, it is the border's median."""
        dtype = image.pixels.dtype
        if fill is not None and dtype.kind != "f" and not np.isfinite(fill):
            raise ArgumentError(f"`fill`: {fill} is not finite, but the raster image holds integers. Give an integer.")
        channels = []
        for channel in np.atleast_3d(image.pixels).T:
            border = np.concatenate([channel[[0, -1]].ravel(), channel[:, [0, -1]].ravel()])
            channel_fill = float(np.median(border)) if fill is None else fill
            channels.append(self.fill_missing(self.resample_array(channel[None, None]), image, channel_fill)[0, 0])
        pixels = np.array(channels).T if len(channels) > 1 else channels[0].T
        if dtype.kind == "f":
            return pixels
        return np.rint(pixels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    def fill_missing(self, array: NDArray[Any], image: Image, fill: float) -> NDArray[Any]:
        """Set to `fill` the voxels of the resampled `array` at which `image` has no value. They hold 0 before."""
        if fill == 0:
            return array
        array = _promote_for_fill(array, fill)
        array[self.resample_array(np.isfinite(image.array)) < _MIN_VALID_WEIGHT] = fill
        return array


def _promote_for_fill(array: NDArray[Any], fill: float) -> NDArray[Any]:
    """Return `array` in a data type that can hold `fill`."""
    if array.dtype.kind == "f":
        return array
    if not float(fill).is_integer():
        raise ArgumentError(f"`fill`: {fill} is not an integer, but the output holds integers. Give an integer.")
    minimum = min(int(array.min()), int(fill))
    maximum = max(int(array.max()), int(fill))
    for dtype in (array.dtype, np.promote_types(array.dtype, np.int32), np.dtype(np.int64)):
        if dtype.kind != "f" and np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            return array.astype(dtype, copy=False)
    raise ArgumentError(f"`fill`: no integer type holds both {fill:g} and the image's values. Give another value.")
