"""The description of one pair's registration, and the per-process cache of the inputs that pairs have in common."""

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from voxwarp.cohort.worker import select_worker_device
from voxwarp.errors import collect_warnings, warn
from voxwarp.io.files import PathLike
from voxwarp.io.identity import get_file_signature, list_input_files
from voxwarp.kernels.backend import Backend
from voxwarp.kernels.devices import get_backend
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.inputs import InputImage, InputPair
from voxwarp.registration.pipeline import open_model

if TYPE_CHECKING:
    from voxwarp.models.model import Model

_cache_lock = threading.Lock()  # Concurrent tasks must not both load what is not cached yet.


@dataclass(frozen=True)
class PairJob:
    """Everything that a worker needs to register one pair."""

    name: str
    sources: dict[str, Path]  # By the roles that `register` gives them
    config: RegistrationConfig
    device: str  # It is not in the fingerprint, because it affects the result too little to recompute a pair.
    digests: dict[str, str] = field(default_factory=dict)  # The content digests of `sources`, by role
    fingerprint: str = ""

    def read_shared_inputs(self, backend: Backend) -> tuple[InputImage, "Model | None"]:
        """Return the fixed image and the explicit model. A process caches them until a job's files differ."""
        fixed_sources = tuple((role, path) for role, path in self.sources.items() if role.startswith("fixed"))
        read_config = RegistrationConfig(
            volume=self.config.volume, spacing=self.config.spacing, series=self.config.series
        )
        model_path = self.config.explicit_model
        with _cache_lock:
            signatures = _get_signatures(path for _, path in fixed_sources)
            fixed, warnings = _read_fixed_image(fixed_sources, read_config, backend, signatures)
            model = _read_model(model_path, _get_signatures([model_path])) if model_path else None
        for message in warnings:
            warn(message)
        return fixed, model

    def read_inputs(self) -> tuple[InputPair, "Model | None"]:
        """Return the preprocessed pair on the current worker's device, and the model."""
        backend = get_backend(select_worker_device(self.device))
        fixed, model = self.read_shared_inputs(backend)
        return InputPair.read(self.sources, self.config, backend, fixed), model


def _get_signatures(sources: Iterable[PathLike]) -> Hashable:
    return tuple(get_file_signature(path) for source in sources for path in list_input_files(source))


@lru_cache(maxsize=1)
def _read_fixed_image(
    sources: tuple[tuple[str, Path], ...], config: RegistrationConfig, backend: Backend, _signatures: Hashable
) -> tuple[InputImage, list[str]]:
    with collect_warnings() as warnings:
        fixed = InputImage.read("fixed", dict(sources), config, backend)
        _ = fixed.pyramid  # Preprocess now, so that its errors are raised now.
    return fixed, warnings


@lru_cache(maxsize=1)
def _read_model(path: str, _signatures: Hashable) -> "Model | None":
    return open_model(path)


def clear_shared_cache() -> None:
    """Release the fixed image and the model that this process has cached."""
    _read_fixed_image.cache_clear()
    _read_model.cache_clear()
