"""The optional dependencies, and the extras of this package that install them."""

from importlib.machinery import ModuleSpec
from importlib.util import find_spec

from voxwarp.errors import MissingExtraError

_EXTRAS = {"torch": "train", "nilearn": "mni", "templateflow": "templateflow"}


def require_package(name: str, feature: str) -> ModuleSpec:
    """Return the spec of the optional package `name` without importing it, or raise `MissingExtraError`."""
    spec = find_spec(name)
    if spec is None:
        raise MissingExtraError(
            f"{feature}: needs the package {name}, which is not installed. Install voxwarp with its extra "
            f"'{_EXTRAS[name]}', as in: pip install '.[{_EXTRAS[name]}]'"
        )
    return spec
