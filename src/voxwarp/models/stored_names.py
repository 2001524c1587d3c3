"""The names under which model files and checkpoints store each network's arguments and tensors."""

from collections.abc import Mapping
from typing import Any

from voxwarp.networks.predictor import Predictor
from voxwarp.networks.pyramid import PyramidNetwork
from voxwarp.networks.voxelmorph import VoxelMorphNetwork

NETWORK_TYPES: dict[str, type[Predictor]] = {"pyramid": PyramidNetwork, "voxelmorph": VoxelMorphNetwork}

# Python names and their stored keys. A name that is not listed is stored unchanged.
_PYRAMID_ARGUMENTS = {
    "class_count": "classes",
    "matching_widths": "compared",
    "prior_shape": "atlas",
}
_PYRAMID_ATTRIBUTES = {
    "encoder": "encode",
    "top_down": "context",
    "extra_layers": "deepen",
    "projection": "narrow",
    "matching": "compare",
    "state_projection": "hint",
    "decoder": "decide",
    "segmentation_head": "head",
    "spatial_prior": "atlas",
}


def get_network_name(network: Predictor) -> str:
    """Return the key of the type of `network` in `NETWORK_TYPES`."""
    return next(name for name, network_type in NETWORK_TYPES.items() if isinstance(network, network_type))


def to_stored_architecture(network: Predictor) -> dict[str, Any]:
    """Return the constructor arguments of `network` under their stored keys."""
    return {_PYRAMID_ARGUMENTS.get(name, name): value for name, value in network.settings.items()}


def build_network(name: str, architecture: Mapping[str, Any]) -> Predictor:
    """Return a network of the type `name` with placeholder weights, from the result of `to_stored_architecture`."""
    argument_names = {key: argument for argument, key in _PYRAMID_ARGUMENTS.items()}
    return NETWORK_TYPES[name](**{argument_names.get(key, key): value for key, value in architecture.items()})


def rename_tensors[T](network: Predictor, tensors: Mapping[str, T], *, to_stored: bool) -> dict[str, T]:
    """Return `tensors`, whose keys are dotted attribute paths in `network`, with stored keys or with Python names."""
    names = _PYRAMID_ATTRIBUTES if isinstance(network, PyramidNetwork) else {}
    if not to_stored:
        names = {key: name for name, key in names.items()}
    return {".".join(names.get(part, part) for part in path.split(".")): tensor for path, tensor in tensors.items()}
