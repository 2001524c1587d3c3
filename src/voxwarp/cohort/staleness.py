"""Detection of the moving images that have changed since a study registered them."""

from pathlib import Path

import numpy as np

from voxwarp.cohort.fingerprints import compute_v1_fingerprint
from voxwarp.cohort.study import PAIRS_DIRECTORY, PairRecord, Study
from voxwarp.errors import InputError, collect_warnings
from voxwarp.geometry.image import Image
from voxwarp.geometry.resample import resample
from voxwarp.io.identity import DigestCache
from voxwarp.io.images.conversion import to_volume_selector
from voxwarp.io.images.dispatch import read_image
from voxwarp.registration.result import load_result
from voxwarp.registration.result_directory import load_summary
from voxwarp.registration.schema import Summary

_MAX_RELATIVE_DIFFERENCE = 1e-4  # Of the mean intensity difference to the intensity range, for float32 rounding


def list_changed_images(study: Study, digest_cache: DigestCache) -> list[Path]:
    """Return the moving images of usable results whose content has changed. Missing files are not listed."""
    rows = [row for row in study.rows if row.verdict != "failed"]
    paths = [Path(row.inputs["moving"]) for row in rows]
    changed_paths = []
    for row, path, digest in zip(rows, paths, digest_cache.get_digests(paths), strict=True):
        directory = study.folder / PAIRS_DIRECTORY / row.name
        if not digest or not (summary := load_summary(directory)):
            continue
        if summary.study and summary.study.digests:
            is_unchanged = summary.study.digests["moving"] == digest
        else:  # voxwarp 0.1.0 stored no digests.
            is_unchanged = _has_v1_signatures(row, summary) or _reproduces_moved_image(path, directory)
        if not is_unchanged:
            changed_paths.append(path)
    return changed_paths


def _has_v1_signatures(row: PairRecord, summary: Summary) -> bool:
    """Return whether the pair's files have the sizes and modification times that voxwarp 0.1.0 recorded."""
    paths = map(Path, filter(None, [*row.inputs.values(), summary.config.explicit_model]))
    return row.fingerprint == compute_v1_fingerprint(((path, path) for path in paths), [row.inputs, summary.options])


def _reproduces_moved_image(moving_path: Path, result_directory: Path) -> bool:
    """Return whether the result's transform maps `moving_path` to the result's moved image."""
    result = load_result(result_directory)
    summary = result.typed_summary
    try:
        with collect_warnings():  # The study has already reported them.
            moving = read_image(
                moving_path,
                volume=to_volume_selector(summary.config.volume),
                spacing=summary.config.spacing,
                series=summary.config.series,
            )
    except InputError:
        return False
    if not moving.grid.matches(result.moving_grid):
        return False
    fill = summary.run.fill_value or 0.0
    actual = resample(Image(moving.data, moving.grid), result.transform, result.fixed_grid, "linear", fill=fill).data
    return np.abs(actual - result.moved.data).mean() <= _MAX_RELATIVE_DIFFERENCE * np.ptp(result.moved.data)
