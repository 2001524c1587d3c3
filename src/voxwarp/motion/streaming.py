"""The one pass over a series in which its volumes are read, fitted and resampled."""

import itertools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.motion.estimator import IDENTITY, MotionEstimator, VolumeFit
from voxwarp.motion.interpolation import resample_volume
from voxwarp.motion.records import FitRecords
from voxwarp.motion.statistics import TemporalStatistics
from voxwarp.runtime.threads import get_thread_count, map_in_threads, set_thread_budget

_BATCH_VOXELS = 800_000  # Threads wait for each other once per batch, and up to four batches are in memory.
_MAX_MMAP_THRESHOLD_BYTES = 2**25 - 2**16


@dataclass(kw_only=True)
class SeriesCorrector:
    """Corrects the volumes of one series in order.

    Reading, fitting and the caller's writing are each sequential, so they run as a pipeline: each works on another
    batch of volumes, while the remaining threads resample. The result does not depend on the thread count.
    """

    estimator: MotionEstimator
    reference_index: int | None  # The volume that is the reference, if any
    reference_grid: Grid
    fill: float
    raw_statistics: TemporalStatistics
    corrected_statistics: TemporalStatistics
    records: FitRecords
    _previous_fit: VolumeFit = field(default=VolumeFit(IDENTITY), init=False)

    def correct_volumes(self, volumes: Iterable[Image]) -> Generator[Image, None, None]:
        """Yield the corrected volumes. The statistics are complete when the iterator is exhausted."""
        _retain_freed_memory()
        batches = self._correct_batches(volumes)
        for batch in _prefetch(batches) if get_thread_count() > 1 else batches:
            for volume in batch:
                self.corrected_statistics.add_volume(volume)
                yield volume

    def _correct_batches(self, volumes: Iterable[Image]) -> Iterator[list[Image]]:
        batch_size = max(_BATCH_VOXELS // self.reference_grid.size, 1)
        # Only the kernels of a large volume are worth dividing among threads.
        run_task = operator.call if batch_size < get_thread_count() else _run_serially
        batches = itertools.batched(enumerate(volumes), batch_size)
        raw_batch = self._read_batch(batches)
        fitted_batch: list[tuple[Image, VolumeFit]] = []
        while raw_batch or fitted_batch:
            tasks: list[Callable[[], Any]] = [  # The longest come first.
                partial(self._fit_batch, raw_batch),
                partial(self._read_batch, batches),
                *(partial(self._resample_volume, *item) for item in fitted_batch),
            ]
            fitted_batch, raw_batch, *corrected_batch = map_in_threads(run_task, tasks)
            yield corrected_batch

    def _read_batch(self, batches: Iterator[tuple[tuple[int, Image], ...]]) -> Sequence[tuple[int, Image]]:
        batch = next(batches, ())
        for _, volume in batch:
            self.raw_statistics.add_volume(volume)
        return batch

    def _fit_batch(self, batch: Sequence[tuple[int, Image]]) -> list[tuple[Image, VolumeFit]]:
        fitted_batch = []
        for index, volume in batch:
            if index == self.reference_index:
                fit = VolumeFit(IDENTITY)
            else:
                fit = self.estimator.fit_volume(volume, self._previous_fit.transform)
            self._previous_fit = fit
            self.records.add_fit(fit)
            fitted_batch.append((volume, fit))
        return fitted_batch

    def _resample_volume(self, volume: Image, fit: VolumeFit) -> Image:
        return resample_volume(volume, fit.transform, self.reference_grid, self.fill)


def _prefetch(batches: Iterator[list[Image]]) -> Iterator[list[Image]]:
    """Yield `batches`, each while another thread computes the next."""
    compute_next = partial(copy_context().run, lambda: next(batches, None))  # The context holds the thread limit.
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(compute_next)
        while (batch := future.result()) is not None:
            future = executor.submit(compute_next)
            yield batch


def _retain_freed_memory() -> None:
    """Raise glibc's dynamic mmap and trim thresholds, which follow the largest freed block (see mallopt(3)).

    Otherwise the memory of each batch goes back to the system, and faulting it in again takes a tenth of the time.
    """
    np.empty(_MAX_MMAP_THRESHOLD_BYTES, np.uint8)


def _run_serially(task: Callable[[], Any]) -> Any:
    with set_thread_budget(1):
        return task()
