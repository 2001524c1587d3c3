"""From a network's coarse class probabilities to a label map at the resolution of the image.

Each voxel takes the class with the highest posterior. The network's interpolated probability is the prior, and the
likelihood is the histogram of the image's own intensities in that class, so no contrast is assumed.
"""

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import LabelMap
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, FloatArray, build_box_kernel, build_gaussian_kernel
from voxwarp.kernels.cpu.classification import classify_voxels, select_candidates
from voxwarp.models.encoding import ImageEncoding
from voxwarp.models.model import Model
from voxwarp.preprocessing.pyramid import ImagePyramid

# Training weights the cross-entropy of a class by 1 / sqrt(its size), which inflates small structures by that factor.
_CLASS_SIZE_EXPONENT = 0.5
_BIN_COUNT = 64
_BIN_WIDTH = 0.02  # Of normalised intensities
_HISTOGRAM_SIGMA_BINS = 1.5
_MIN_LIKELIHOOD = 1e-3  # It bounds the evidence of an outlier, such as a lesion, against the network.
_ITERATION_COUNT = 2  # Of classifying a subsample and estimating the histograms from it


def predict_labels(model: Model, image: ImagePyramid, encoding: ImageEncoding) -> LabelMap:
    """Return the labels of `image`, on the part of its grid that the network's input covers."""
    probabilities = encoding.features.class_probabilities
    assert probabilities is not None
    class_grid = encoding.get_class_grid(model.class_stride)
    candidates = select_candidates(cpu.to_device(probabilities).reshape(-1, *class_grid.array_shape))
    start, stop = image.grid.find_bounds(class_grid.corners, 1)
    grid = image.grid.crop_to_bounds(start, stop)
    intensities = image.backend.to_host(image.finest_level.volume)[0][tuple(map(slice, start[::-1], stop[::-1]))]
    bins = np.fmin(np.fmax(intensities, 0) / _BIN_WIDTH, _BIN_COUNT - 1).astype(np.uint8)
    log_priors = _CLASS_SIZE_EXPONENT * np.log1p(encoding.class_sizes)[:, None]

    index_map = grid.get_index_map(class_grid)
    steps = _select_subsampling_steps(grid, class_grid)
    sampled_bins = bins[:: steps[0], :: steps[1], :: steps[2]]
    log_likelihoods: FloatArray = np.zeros((len(log_priors), _BIN_COUNT))
    for _ in range(_ITERATION_COUNT):
        classes = classify_voxels(candidates, index_map * (*steps, 1), sampled_bins, log_priors + log_likelihoods)
        log_likelihoods = _estimate_log_likelihoods(classes, sampled_bins, len(log_priors))
    classes = classify_voxels(candidates, index_map, bins, log_priors + log_likelihoods)
    label_values = np.array(model.class_labels)
    dtype = np.uint8 if 0 <= label_values.min() <= label_values.max() <= np.iinfo(np.uint8).max else np.int32
    return LabelMap.from_array(label_values.astype(dtype)[classes][None], grid, "labels")


def _select_subsampling_steps(grid: Grid, class_grid: Grid) -> list[int]:
    """Return the steps along (Z, Y, X) that leave about one voxel of `grid` for each of `class_grid`."""
    return np.rint(grid.mm_to_voxels(class_grid.finest_spacing)).clip(1).astype(int).tolist()


def _estimate_log_likelihoods(classes: np.ndarray, bins: np.ndarray, class_count: int) -> FloatArray:
    """Return the (class, bin) log-histograms. That of the background has only the voxels that touch a structure."""
    dilated = cpu.empty((1, *classes.shape))
    cpu.convolve(cpu.to_device(classes[None] > 0), build_box_kernel((1, 1, 1)), BoundaryMode.ZERO, dilated)
    is_counted = dilated[0] > 0
    counts = np.bincount(classes[is_counted] * _BIN_COUNT + bins[is_counted], minlength=class_count * _BIN_COUNT)
    histograms = cpu.empty((1, 1, class_count, _BIN_COUNT))
    kernel = build_gaussian_kernel(np.array([0, 0, _HISTOGRAM_SIGMA_BINS]))
    cpu.convolve(cpu.to_device(counts.reshape(histograms.shape)), kernel, BoundaryMode.EDGE, histograms)
    return np.log(histograms[0, 0] / histograms[0, 0].sum(1, keepdims=True).clip(1) + _MIN_LIKELIHOOD)
