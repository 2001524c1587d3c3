"""Fast, accurate registration of medical images. Names load on first use, so importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Affine": "geometry.transform",
    "Dense": "geometry.transform",
    "Grid": "geometry.grid",
    "Image": "geometry.image",
    "InputError": "errors",
    "InputWarning": "errors",
    "LabelMap": "geometry.image",
    "Picture": "geometry.image",
    "Registration": "registration.result",
    "Regularizer": "optimization.regularizer",
    "SimilarityMetric": "similarity.metric",
    "register_tensors": "registration.tensors",
    "Segmentation": "operations.segment",
    "Study": "cohort.study",
    "Transform": "geometry.composite",
    "apply": "operations.apply",
    "apply_to_points": "operations.apply",
    "apply_to_study": "cohort.propagation",
    "batch": "cohort.batch",
    "convert": "operations.convert",
    "evaluate": "operations.measure",
    "invert": "geometry.composite",
    "jacobian": "operations.measure",
    "load_model": "models.serialization",
    "load_result": "registration.result",
    "load_study": "cohort.study",
    "make_image": "io.images.dispatch",
    "read_image": "io.images.dispatch",
    "read_labels": "io.images.dispatch",
    "register": "registration.pipeline",
    "segment": "operations.segment",
    "template": "cohort.templates.api",
    "to_nibabel": "io.images.dispatch",
    "train": "training.api",
    "write_image": "io.images.dispatch",
}

if TYPE_CHECKING:
    from voxwarp.cohort.batch import batch
    from voxwarp.cohort.propagation import apply_to_study
    from voxwarp.cohort.study import Study, load_study
    from voxwarp.cohort.templates.api import template
    from voxwarp.errors import InputError, InputWarning
    from voxwarp.geometry.composite import Transform, invert
    from voxwarp.geometry.grid import Grid
    from voxwarp.geometry.image import Image, LabelMap, Picture
    from voxwarp.geometry.transform import Affine, Dense
    from voxwarp.io.images.dispatch import make_image, read_image, read_labels, to_nibabel, write_image
    from voxwarp.models.serialization import load_model
    from voxwarp.operations.apply import apply, apply_to_points
    from voxwarp.operations.convert import convert
    from voxwarp.operations.measure import evaluate, jacobian
    from voxwarp.operations.segment import Segmentation, segment
    from voxwarp.optimization.regularizer import Regularizer
    from voxwarp.registration.pipeline import register
    from voxwarp.registration.result import Registration, load_result
    from voxwarp.registration.tensors import register_tensors
    from voxwarp.similarity.metric import SimilarityMetric
    from voxwarp.training.api import train

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("voxwarp.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'voxwarp' has no attribute {name!r}")
    return getattr(import_module(f"voxwarp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "nn"]
