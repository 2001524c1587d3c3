"""The registry of the models that are bundled with the package. Their constants are in their files."""

import os
from pathlib import Path

from voxwarp.io.files import is_reserved_name

AUTO_MODEL = "auto"  # Selects the first bundled model whose domain contains both images, or none.
NO_MODEL = "none"

BUNDLED_MODELS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "models").glob("*.safetensors"))}


def get_bundled_name(source: object) -> str | None:
    """Return the key in `BUNDLED_MODELS` that `source` names, or None. An existing file takes precedence."""
    return next((name for name in BUNDLED_MODELS if is_reserved_name(source, name)), None)


def is_bundled(source: object) -> bool:
    """Return whether `source` names a bundled model."""
    return get_bundled_name(source) is not None


def list_model_files(model: object) -> list[Path]:
    """Return the caller's file that the argument `model` names, or [] for a keyword, a bundled name or an object."""
    if not isinstance(model, str | os.PathLike) or is_bundled(model) or str(model).lower() in (AUTO_MODEL, NO_MODEL):
        return []
    return [Path(model)]
