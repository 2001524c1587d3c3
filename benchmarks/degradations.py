"""Simulated changes of acquisition, which make a registration harder but keep its ground truth."""

import numpy as np
from scipy import ndimage

from voxwarp import Affine, Image
from voxwarp.geometry.resample import resample

# From the 8-bit intensities of an oasis3d brain to those of another contrast
_CONTRAST_CURVE = {0: 0, 5: 0.5, 30: 0.6, 70: 1, 110: 0.2, 255: 0.1}


def remap_contrast(image):
    """Return an oasis3d brain in which grey matter is brightest, cerebrospinal fluid next, and white matter darkest."""
    return Image(np.interp(255 * image.data, list(_CONTRAST_CURVE), list(_CONTRAST_CURVE.values())), image.grid)


def simulate_thick_slices(image, world_axis=2, slice_count=5):
    """Return `image` with every `slice_count` slices averaged into one, along the voxel axis nearest `world_axis`."""
    factors = np.where(np.arange(3) == np.abs(image.affine[world_axis, :3]).argmax(), slice_count, 1)
    averaged = Image(ndimage.uniform_filter(image.data.astype(np.float32), factors), image.grid)
    return resample(averaged, Affine(np.eye(4)), image.grid.resize(np.array(image.shape) // factors))


def upsample_with_noise(image, shape, noise_sd):
    """Return `image` on `shape` voxels as noisy 16-bit integers, which compress no better than an acquired image."""
    grid = image.grid.resize(shape)
    data = resample(image, Affine(np.eye(4)), grid).data
    data += noise_sd * np.random.default_rng(0).standard_normal(data.shape[::-1], np.float32).T * (data != data.min())
    return Image(data.astype(np.int16), grid)
