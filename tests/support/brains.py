"""Images that the brain model recognises, derived from the MNI152 template."""

from functools import cache

import numpy as np
from phantoms import compute_voxel_centres
from scipy import ndimage

import voxwarp
from voxwarp import Affine, Image
from voxwarp.geometry.resample import resample

IDENTITY = Affine(np.eye(4))


@cache
def read_brain():
    """Return the template at 2 mm, with intensities from 0 to 1."""
    template = voxwarp.read_image("mni152")
    coarse = resample(template, IDENTITY, template.grid.with_spacing(2))
    return Image(coarse.data / coarse.data.max(), coarse.grid)


def sample_tissue_points(image):
    return image.grid.to_world(2 * np.argwhere(image.data[::2, ::2, ::2] > 0.3))


def deform_image(image, transform):
    coordinates = np.moveaxis(image.grid.to_voxels(transform(compute_voxel_centres(image.grid))), -1, 0)
    return Image(ndimage.map_coordinates(image.data, coordinates, order=1), image.grid)


def to_t2(brain):
    return Image(np.interp(brain.data, [0, 0.1, 0.3, 0.65, 0.9], [0, 0.9, 1, 0.55, 0.3]), brain.grid)


def add_scalp(brain):
    """Return `brain` inside a dark skull and a bright scalp, and the mask of that scalp."""
    distances = ndimage.distance_transform_edt(brain.data < 0.05, brain.grid.spacing)
    is_scalp = (distances > 6) & (distances <= 12)
    return Image(np.where(is_scalp, 1.3, np.maximum(brain.data, 0.06 * (distances <= 6))), brain.grid), is_scalp


def compute_mean_distance(first, second, points):
    return np.linalg.norm(first(points) - second(points), axis=1).mean()
