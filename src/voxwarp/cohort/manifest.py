"""Updates of a study's rows, manifest and overview files while its tasks finish."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta

from voxwarp.cohort.directory import StudyLock
from voxwarp.cohort.study import PairRecord, Study
from voxwarp.cohort.worker import TaskResult
from voxwarp.runtime.progress import AdvanceCallback

logger = logging.getLogger(__name__)

_MIN_PUBLISH_INTERVAL_SECONDS = 60
_PUBLISH_INTERVAL_FACTOR = 30  # The minimum ratio of the interval to the time that publishing takes
_MAX_LOGGED_WARNINGS = 10


def collect_results(
    study: Study,
    results: Iterable[tuple[str, TaskResult]],
    commit_output: Callable[[PairRecord, TaskResult], PairRecord],
    lock: StudyLock,
    advance: AdvanceCallback,
) -> Study:
    """Return `study` with its pending rows completed from `results`.

    `commit_output` moves a task's files from the staging directory into the study, and returns the finished row. The
    overview files are published first, so that they never describe an earlier run, and then periodically.
    """
    rows = {row.name: row for row in study.rows}
    logged_warnings: set[str] = set()
    task_count = sum(row.verdict == "pending" for row in study.rows)
    start_time = time.perf_counter()

    def publish_rows() -> float:
        """Publish the current rows, and return the time of the next update. A large table is written less often."""
        publish_start_time = time.perf_counter()
        lock.publish(replace(study, rows=list(rows.values())))
        now = time.perf_counter()
        return now + max(_MIN_PUBLISH_INTERVAL_SECONDS, _PUBLISH_INTERVAL_FACTOR * (now - publish_start_time))

    next_publish_time = publish_rows()
    try:
        for finished_count, (name, result) in enumerate(results, 1):
            if result.error:
                rows[name] = replace(rows[name], verdict="failed", reason=result.error, warnings=result.warnings)
            else:
                rows[name] = commit_output(rows[name], result)
            _log_new_warnings(result.warnings, logged_warnings)
            advance(finished_count / task_count)
            if time.perf_counter() > next_publish_time:
                next_publish_time = publish_rows()
                _log_progress(finished_count, task_count, time.perf_counter() - start_time)
    finally:
        if task_count:
            publish_rows()
    return replace(study, rows=list(rows.values()))


def _log_new_warnings(messages: list[str], logged_messages: set[str]) -> None:
    for message in messages:
        if message not in logged_messages and len(logged_messages) < _MAX_LOGGED_WARNINGS:
            logged_messages.add(message)
            logger.warning("%s", message)


def _log_progress(finished_count: int, task_count: int, elapsed_seconds: float) -> None:
    remaining_time = timedelta(seconds=round(elapsed_seconds * (task_count - finished_count) / finished_count))
    logger.info("%d of %d finished; estimated time remaining: %s", finished_count, task_count, remaining_time)
