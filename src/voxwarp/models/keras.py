"""The paper's released weights, which are Keras files. Only their arrays are read."""

from pathlib import Path

import h5py
import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.limits import require_enough_data
from voxwarp.models.input_space import PAPER_INTENSITY_SCALE, ModelInputSpace
from voxwarp.models.model import Model
from voxwarp.networks.voxelmorph import VoxelMorphNetwork

# The weights were trained on 1 mm arrays in FreeSurfer's LIA order. A grid lists its axes in reverse: A, I, L.
_INPUT_GRID = Grid((224, 192, 160), build_affine([[0, 0, -1], [1, 0, 0], [0, -1, 0]]))
_ENCODER_LAYER_COUNT = 4


def read_keras(path: Path) -> Model:
    """Return the model in a Keras file of the paper's VoxelMorph-1 or VoxelMorph-2."""
    arrays = _read_weight_arrays(path)
    try:
        widths = tuple(len(bias) for bias in arrays[1::2])
        network = VoxelMorphNetwork(3, widths[:_ENCODER_LAYER_COUNT], widths[_ENCODER_LAYER_COUNT:-1])
        # Keras orders a kernel's axes as (*spatial, input, output), and PyTorch as (output, input, *spatial).
        weights = (array.transpose(4, 3, 0, 1, 2) if array.ndim == 5 else array for array in arrays)
        network.set_weights(dict(zip(network.get_weights(), weights, strict=True)))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path}: contains a network other than the paper's VoxelMorph-1 or -2. Give a cvpr2018_vm*.h5 file."
        ) from error
    return Model(network, ModelInputSpace(_INPUT_GRID, PAPER_INTENSITY_SCALE), name=str(path))


def _read_weight_arrays(path: Path) -> list[np.ndarray]:
    """Return the kernel and the bias of each layer, in the order of the layers."""
    with translate_parse_errors(path, "a Keras file of VoxelMorph weights"), h5py.File(path) as file:
        root = file.get("model_weights", file)
        layers = (root[name] for name in root.attrs["layer_names"])
        datasets = [layer[name] for layer in layers for name in layer.attrs["weight_names"]]
        require_enough_data(sum(dataset.nbytes for dataset in datasets), path.stat().st_size, path, compressed=True)
        return [np.asarray(dataset, np.float32) for dataset in datasets]
