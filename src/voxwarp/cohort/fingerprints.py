"""Fingerprints, which decide whether a stored result belongs to the current run.

A fingerprint is `INPUTS-ALGORITHM`. `INPUTS` hashes the content of the input files and the options. `ALGORITHM`
hashes what an upgrade of voxwarp can change: `ALGORITHM_REVISION` and the bundled weights, if they may be used.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from numbers import Real
from pathlib import Path
from typing import Any

from voxwarp.io.bundled import AUTO_MODEL, BUNDLED_MODELS, is_bundled
from voxwarp.io.files import write_atomically
from voxwarp.io.identity import DigestCache, compute_fingerprint
from voxwarp.io.images.templates import is_template
from voxwarp.io.v1_fingerprints import list_v1_file_signatures
from voxwarp.registration.config import RegistrationConfig

# Increment this whenever the same inputs and options give a materially different transform.
ALGORITHM_REVISION = 2

_V1_ALGORITHM_REVISION = 1
_V1_BRAIN_DIGEST = "40b30b8a5311a700bc3996c0651e0ae0b3502425f620759d9ff56c8dc8fa5cf7"
_V1_OPTION_NAMES = (
    *("transform", "aligned", "preset", "metric", "same_subject"),
    *("smoothness", "model", "refine", "volume", "spacing"),
)


def compute_model_digest(config: RegistrationConfig, digest_cache: DigestCache) -> str | None:
    """Return the content digest of the weights that registrations with `config` may use, or None if there are none."""
    if config.explicit_model:
        return digest_cache.get_digests([config.explicit_model])[0]
    if config.model == AUTO_MODEL and not config.same_subject:
        return compute_fingerprint(digest_cache.get_digests(BUNDLED_MODELS.values()))
    return None


def compute_registration_fingerprint(inputs: object, config: RegistrationConfig, model_digest: str | None) -> str:
    """Return the fingerprint of registrations with `config`, where `inputs` holds their files' content digests.

    Options that have their default are omitted, so that a new option does not invalidate stored results.
    """
    options = {
        name: float(value) if isinstance(value, Real) else value
        for name, value in _get_non_default_options(config).items()
    }
    uses_bundled_model = config.model in (AUTO_MODEL, *BUNDLED_MODELS)
    if config.model and not uses_bundled_model:
        options["model"] = model_digest
    algorithm_hash = _compute_algorithm_hash(ALGORITHM_REVISION, model_digest if uses_bundled_model else None)
    return f"{compute_fingerprint([inputs, options])}-{algorithm_hash}"


def compute_derived_fingerprint(inputs: object) -> str:
    """Return the fingerprint of an output that is resampled through stored results."""
    return f"{compute_fingerprint(inputs)}-{_compute_algorithm_hash(ALGORITHM_REVISION, None)}"


def _get_non_default_options(config: RegistrationConfig) -> dict[str, Any]:
    defaults = RegistrationConfig().to_json()
    return {name: value for name, value in config.to_json().items() if value != defaults.get(name)}


def _compute_algorithm_hash(revision: int, bundled_model_digest: str | None) -> str:
    return compute_fingerprint([revision, bundled_model_digest])[:12]


def have_same_inputs(first: str, second: str) -> bool:
    """Return whether two fingerprints agree in their inputs and options, whatever their algorithms are."""
    return first.partition("-")[0] == second.partition("-")[0]


def is_v1_fingerprint(fingerprint: str) -> bool:
    """Return whether `fingerprint` has the format of voxwarp 0.1.0, which has no algorithm part."""
    return bool(fingerprint) and "-" not in fingerprint


def get_v1_options(config: RegistrationConfig) -> dict[str, Any]:
    """Return `config` as voxwarp 0.1.0 serialised it. A later option appears only if it is not the default."""
    return {name: getattr(config, name) for name in _V1_OPTION_NAMES} | _get_non_default_options(config)


def compute_v1_fingerprint(locations: Iterable[tuple[Path, Path]], description: object) -> str:
    """Return the fingerprint of voxwarp 0.1.0, which hashed each file's path, size and modification time.

    Args:
        locations: Each input's current path and the path that it had then. They differ in a moved project.
        description: The JSON-serialisable options.
    """
    signatures = [
        [
            (name.replace(str(path.parent), str(stored_path.parent), 1), *status)
            for name, *status in list_v1_file_signatures(path)
        ]
        if not (is_bundled(path) or is_template(path))
        else []
        for path, stored_path in locations
    ]
    return hashlib.sha256(json.dumps([signatures, description], default=str).encode()).hexdigest()


class FingerprintMigration:
    """The current equivalents of the verified fingerprints of voxwarp 0.1.0, stored in `path`.

    Results keep their stored fingerprints, so migration changes none of their files. The file exists for as long as
    the study continues one that voxwarp 0.1.0 started, which is until a run with `overwrite` replaces it.
    """

    def __init__(self, path: Path, manifest_fingerprints: Iterable[str], overwrite: bool) -> None:
        self._path = path
        has_file = path.exists()
        self.continues_v1_study = not overwrite and (has_file or any(map(is_v1_fingerprint, manifest_fingerprints)))
        self._equivalents: dict[str, str] = json.loads(path.read_bytes()) if has_file else {}
        self._saved_count = len(self._equivalents) if has_file else None

    def migrate_fingerprint(
        self, stored_fingerprint: str, current_fingerprint: str, compute_v1: Callable[[], str], model: str | None = None
    ) -> str:
        """Return `stored_fingerprint` in the current format, or unchanged if its inputs cannot be verified.

        Args:
            stored_fingerprint: The fingerprint of a stored result, in either format.
            current_fingerprint: The fingerprint of the current inputs.
            compute_v1: Returns the fingerprint of the current inputs in the format of voxwarp 0.1.0.
            model: The current run's explicit model.
        """
        if (
            is_v1_fingerprint(stored_fingerprint)
            and stored_fingerprint not in self._equivalents
            and stored_fingerprint == compute_v1()
        ):
            model_digest = _V1_BRAIN_DIGEST if model == "brain" else None
            algorithm_hash = _compute_algorithm_hash(_V1_ALGORITHM_REVISION, model_digest)
            self._equivalents[stored_fingerprint] = f"{current_fingerprint.partition('-')[0]}-{algorithm_hash}"
        return self.get_equivalent(stored_fingerprint)

    def get_equivalent(self, stored_fingerprint: str) -> str:
        """Return the current equivalent of `stored_fingerprint` if it is verified, or else return it unchanged."""
        return self._equivalents.get(stored_fingerprint, stored_fingerprint)

    def save(self) -> None:
        """Bring the file up to date atomically."""
        if not self.continues_v1_study:
            self._path.unlink(missing_ok=True)
        elif len(self._equivalents) != self._saved_count:
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_text(json.dumps(self._equivalents))
            self._saved_count = len(self._equivalents)
