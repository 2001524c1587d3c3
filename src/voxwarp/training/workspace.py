"""The files of a training run: the model, its report and its log, and a hidden directory for the run's state."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from voxwarp.arguments import require_flags
from voxwarp.errors import InputError
from voxwarp.io.files import PathLike, check_output_path, write_atomically
from voxwarp.io.identity import DigestCache, compute_file_digest, compute_fingerprint
from voxwarp.io.outputs import OutputJournal, OutputState, check_replaceable, lock_output
from voxwarp.training.report import is_training_log, is_training_report


@dataclass(frozen=True)
class OutputPaths:
    """The path of a model file, from which those of its report and its log are derived."""

    model: Path

    def __post_init__(self) -> None:
        if self.model.suffix.lower() != ".safetensors":
            raise InputError(f"{self.model}: is not a valid name for a model file. End it with .safetensors.")

    @property
    def report(self) -> Path:
        """The HTML report."""
        return self.model.with_suffix(".html")

    @property
    def log(self) -> Path:
        """The CSV log."""
        return self.model.with_suffix(".csv")

    @property
    def paths(self) -> tuple[Path, Path, Path]:
        """All three outputs."""
        return self.model, self.report, self.log


@dataclass(frozen=True)
class RunIdentity:
    """The values that must be equal for a checkpoint to be resumed."""

    sources: Sequence[PathLike]  # Compared by content, in order
    description: object  # The configuration and the dataset split, as a JSON value without paths
    version_1_fingerprint: str  # Of paths and modification times, as checkpoints of voxwarp 0.1 store it


@dataclass(frozen=True)
class Workspace(OutputPaths):
    """The outputs and the hidden directory of a run. Released runs have these file names, so they must not change."""

    overwrite: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flags(overwrite=self.overwrite)

    @property
    def directory(self) -> Path:
        """The hidden directory, which exists until the run ends."""
        return self.model.with_name(f".{self.model.name}.training")

    @property
    def cache_directory(self) -> Path:
        """The directory of the preprocessed images."""
        return self.directory / "scans"

    @property
    def base_image_directory(self) -> Path:
        """The directory of the images that synthetic training derives from its label maps."""
        return self.cache_directory / "portraits"

    @property
    def checkpoint(self) -> Path:
        """The checkpoint file."""
        return self.directory / "checkpoint.safetensors"

    @property
    def staged(self) -> OutputPaths:
        """The paths to which the outputs are written before they are committed."""
        return OutputPaths(self.directory / "outputs" / self.model.name)

    @contextmanager
    def lock_outputs(self, identity: RunIdentity, inputs: Sequence[object]) -> Iterator[None]:
        """Lock the outputs for one run. The checkpoint and cache of an earlier run with this `identity` are kept."""
        with lock_output(self.model):
            for path in self.paths:
                check_output_path(path, True, inputs)
            try:
                self._start_run(identity)
                yield
                self.checkpoint.unlink()
            finally:
                if not self.checkpoint.exists():
                    shutil.rmtree(self.directory, ignore_errors=True)

    def commit_unfinished_outputs(self) -> None:
        """Move the staged outputs to their final paths, unless that would replace another run's or a user's file."""
        if all(state in (OutputState.ABSENT, OutputState.UNCHANGED) for state in self._get_states().values()):
            self._move_staged_outputs()

    def commit_finished_outputs(self) -> None:
        """Move the staged outputs to their final paths. If one may not be replaced, the run stays resumable."""
        self._check_outputs()
        self._move_staged_outputs()

    def _start_run(self, identity: RunIdentity) -> None:
        fingerprint_path = self.directory / "fingerprint"
        has_checkpoint = self.checkpoint.exists()
        stored_fingerprint = fingerprint_path.read_text() if has_checkpoint and fingerprint_path.exists() else None
        if stored_fingerprint == identity.version_1_fingerprint:
            self._record_version_1_outputs(fingerprint_path.stat().st_mtime_ns)
        if not has_checkpoint or self.overwrite:
            self._check_outputs()  # This fails early, before every input is read for its digest.
        digests = DigestCache(self.directory / "digests.json").get_digests(identity.sources)
        fingerprint = compute_fingerprint([digests, identity.description])
        if stored_fingerprint in (fingerprint, identity.version_1_fingerprint):
            self._check_outputs()
        elif has_checkpoint and not self.overwrite:
            raise InputError(
                f"{self.model}: has an unfinished run with other images or options. "
                "Repeat that run to resume it, or pass `overwrite=True`."
            )
        else:
            self.checkpoint.unlink(missing_ok=True)
            self._journal_path.unlink(missing_ok=True)
            for directory in (self.cache_directory, self.staged.model.parent):
                shutil.rmtree(directory, ignore_errors=True)
        with write_atomically(fingerprint_path) as temporary_path:
            temporary_path.write_text(fingerprint)

    def _record_version_1_outputs(self, start_ns: int) -> None:
        """Enter the outputs in the journal, which version 1 lacks, if they were written since the run's start."""
        paths = [path for path, state in self._get_states().items() if state is OutputState.OUTDATED]
        self._open_journal().record_digests(
            {path.name: compute_file_digest(path) for path in paths if path.stat().st_mtime_ns >= start_ns}
        )

    @property
    def _journal_path(self) -> Path:
        return self.directory / "journal.jsonl"

    def _open_journal(self) -> OutputJournal:
        return OutputJournal(self.model.parent, self._journal_path)

    def _get_states(self) -> dict[Path, OutputState]:
        """Return each output's state. Files that are not in this run's journal are identified by their content."""
        journal = self._open_journal()
        states = {path: journal.get_state(path.name) for path in self.paths}
        for path, state in states.items():
            if state in (OutputState.FOREIGN, OutputState.MODIFIED):
                is_training_output = is_training_log if path == self.log else is_training_report
                if path != self.model and not (path.is_file() and is_training_output(path)):
                    states[path] = OutputState.FOREIGN
                elif state is OutputState.FOREIGN:
                    states[path] = OutputState.OUTDATED
        return states

    def _check_outputs(self) -> None:
        states = self._get_states()
        for path, state in states.items():  # Foreign files come first, since `overwrite` does not replace them.
            check_replaceable(path, state, True)
        for path, state in states.items():
            if state is OutputState.OUTDATED:
                check_output_path(path, self.overwrite)
            check_replaceable(path, state, self.overwrite)

    def _move_staged_outputs(self) -> None:
        self._open_journal().record_digests({path.name: compute_file_digest(path) for path in self.staged.paths})
        for path in self.staged.paths:
            path.replace(self.model.with_name(path.name))
