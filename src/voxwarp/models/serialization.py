"""Model files: safetensors, with the architecture and the input space as JSON in the header. They hold no code."""

import json
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from voxwarp import __version__
from voxwarp.errors import InputError, warn
from voxwarp.geometry.grid import Grid
from voxwarp.io.bundled import BUNDLED_MODELS, get_bundled_name
from voxwarp.io.files import PathLike, require_existing_path, translate_parse_errors, write_atomically
from voxwarp.io.images.conversion import make_image
from voxwarp.io.limits import require_known_format
from voxwarp.models.input_space import MAX_INPUT_VOXELS, ModelInputSpace
from voxwarp.models.model import Model
from voxwarp.models.schema import FORMAT_VERSION, HEADER_KEY, ModelHeader
from voxwarp.models.stored_names import build_network, get_network_name, rename_tensors, to_stored_architecture
from voxwarp.networks.predictor import Predictor

type Tensor = NDArray[Any]

_WEIGHTS_PREFIX = "network."
_REFERENCE_KEY = "reference"


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write `tensors` and the JSON `header` atomically as a safetensors file."""
    host_tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(host_tensors, {HEADER_KEY: json.dumps(header)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header of a file that `write_tensors` wrote."""
    with safetensors.safe_open(path, "np") as file:
        if HEADER_KEY not in (file.metadata() or {}):
            raise InputError(f"{path}: was not written by voxwarp. Give a file that voxwarp train wrote.")
        tensors = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        return tensors, json.loads(file.metadata()[HEADER_KEY])


def pack_tensors(network: Predictor, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors`, which are keyed by the parameter names of `network`, under `prefix` and their stored keys."""
    return {prefix + key: tensor for key, tensor in rename_tensors(network, tensors, to_stored=True).items()}


def unpack_tensors(network: Predictor, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the inverse of `pack_tensors`, for those of `tensors` whose keys start with `prefix`."""
    selected = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    return rename_tensors(network, selected, to_stored=False)


def serialize_model(model: Model) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the JSON header that represent `model`."""
    tensors = pack_tensors(model.network, _WEIGHTS_PREFIX, model.network.get_weights())
    reference = model.space.reference
    if reference is not None:
        tensors[_REFERENCE_KEY] = reference.data
    header = ModelHeader(
        format_version=FORMAT_VERSION,
        voxwarp_version=__version__,
        network_name=get_network_name(model.network),
        architecture=to_stored_architecture(model.network),
        grid=model.space.grid.to_json(),
        intensity_scale=model.space.intensity_scale,
        reference_affine=None if reference is None else reference.affine.tolist(),
        refinement=model.refinement,
        domain=model.domain,
        training=model.training,
        class_labels=model.class_labels,
    )
    return tensors, msgspec.to_builtins(header)


def deserialize_model(tensors: dict[str, Tensor], stored_header: dict[str, Any], name: str) -> Model:
    """Return the model that `serialize_model` gave `tensors` and `stored_header` for."""
    require_known_format(name, stored_header["format_version"], FORMAT_VERSION)
    header = msgspec.convert(stored_header, ModelHeader)
    network = build_network(header.network_name, header.architecture)
    network.set_weights(unpack_tensors(network, _WEIGHTS_PREFIX, tensors))
    grid = Grid.from_json(header.grid)
    if not 0 < grid.size <= MAX_INPUT_VOXELS or grid.ndim != network.settings["ndim"] or not grid.is_regular:
        raise ValueError(f"its grid has {grid}")
    reference = None
    if _REFERENCE_KEY in tensors:
        if header.reference_affine is None:
            raise ValueError("its reference has no affine")
        reference = make_image(tensors[_REFERENCE_KEY], header.reference_affine, name)
        if reference.grid.ndim != grid.ndim:
            raise ValueError(f"its reference is not {grid.ndim}-D")
    if header.class_labels and len(header.class_labels) != network.settings.get("class_count"):
        raise ValueError("its class labels do not match its segmentation head")
    if not 0 < header.intensity_scale < math.inf:
        raise ValueError(f"its intensity scale is {header.intensity_scale}")
    space = ModelInputSpace(grid, header.intensity_scale, reference)
    return Model(network, space, header.refinement, name, header.domain, header.training, header.class_labels)


def save_model(model: Model, path: Path, half: bool = False) -> None:
    """Write `model` to `path`. With `half`, the weights are rounded to float16, which halves the file."""
    tensors, header = serialize_model(model)
    if half:
        tensors |= {
            key: tensor.astype(np.float16) for key, tensor in tensors.items() if key.startswith(_WEIGHTS_PREFIX)
        }
    write_tensors(path, tensors, header)


def load_bundled_model(name: str) -> Model:
    """Return the model `name` of `BUNDLED_MODELS`."""
    return deserialize_model(*read_tensors(BUNDLED_MODELS[name]), name)


def load_model(path: PathLike) -> Model:
    """Return a model that `train` wrote, the bundled `"brain"`, or the paper's released .h5 weights."""
    if name := get_bundled_name(path):
        return load_bundled_model(name)
    path = require_existing_path(path)
    if path.suffix.lower() in (".h5", ".hdf5"):
        from voxwarp.models.keras import read_keras

        return read_keras(path)
    if path.suffix.lower() != ".safetensors":
        raise InputError(
            f"{path}: is not a model file. Give brain, a trained .safetensors file, or the paper's .h5 weights."
        )
    with translate_parse_errors(path, "a voxwarp model"):
        model = deserialize_model(*read_tensors(path), str(path))
    if not model.training.get("finished", True):
        warn(
            f"{path}: is an unfinished model, with the weights of step {model.training.get('step')}. "
            "Repeat its train command to finish it."
        )
    return model
