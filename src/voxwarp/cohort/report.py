"""The overview files of a study (its tables and its HTML page), and the detection of outliers among its pairs."""

from collections import Counter
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
from PIL import Image as Pillow

from voxwarp.cohort.study import PAGE_FILE, TABLE_FILE, VOLUMES_FILE, PairRecord, Study
from voxwarp.errors import unquote_keywords
from voxwarp.geometry.image import Image
from voxwarp.io.tables import write_table
from voxwarp.registration.inputs import InputImage
from voxwarp.reporting.html import render_template
from voxwarp.reporting.slices import SliceView


class _OutlierRule(NamedTuple):
    score_name: str
    sign: int  # 1 if high scores are outliers, and -1 if low scores are
    min_deviation: float  # The lower bound of the standard deviation: smaller differences are not meaningful.


# The keys are the values of the column `outlier` in results.csv.
_OUTLIER_RULES = {
    "low similarity": _OutlierRule("similarity", -1, 0.01),
    "low Dice": _OutlierRule("dice", -1, 0.01),
    "rough": _OutlierRule("sd_log_j", 1, 0.02),
    "large": _OutlierRule("size_ratio", 1, 0.03),
    "small": _OutlierRule("size_ratio", -1, 0.03),
}
_OUTLIER_THRESHOLD = 3.5  # In robust standard deviations
_MAD_TO_STANDARD_DEVIATION = 1.4826  # For the median absolute deviation of a normal distribution
_MIN_OUTLIER_SAMPLE_SIZE = 8

_TABLE_SCORES = ("similarity_before", "similarity", "dice_before", "dice", "folded_percent", "sd_log_j", "size_ratio")
_TABLE_DECIMALS = 6
_PAGE_SCORE_TITLES = {
    "similarity": "LNCC",
    "dice": "Dice",
    "folded_percent": "Folded %",
    "sd_log_j": "SD log J",
    "size_ratio": "Size ratio",
}
_MAX_PAGE_ROWS = 10_000
_VERDICT_ORDER = {"failed": 0, "check": 1, "ok": 2, "pending": 3}
_THUMBNAIL_PIXELS = 128


def render_thumbnail(fixed: InputImage, moved: Image) -> Pillow.Image:
    """Return slices of the moved image side by side, overlaid with the edges of the fixed image."""
    view = SliceView.from_image(fixed.image, fixed.pyramid.foreground_bounds, _THUMBNAIL_PIXELS)
    planes = view.overlay_edges(view.render_intensities(fixed.image), view.render_intensities(moved))
    return Pillow.fromarray(np.hstack(list(planes)).astype(np.uint8))


def find_outliers(rows: list[PairRecord]) -> list[list[str]]:
    """Return for each row the names of the outlier rules that it meets, relative to the pairs that did not fail."""
    rule_names_by_row: list[list[str]] = [[] for _ in rows]
    for rule_name, (score_name, sign, min_deviation) in _OUTLIER_RULES.items():
        sample = [row.scores[score_name] for row in rows if score_name in row.scores and row.verdict != "failed"]
        if len(sample) < _MIN_OUTLIER_SAMPLE_SIZE:
            continue
        median = float(np.median(sample))
        median_absolute_deviation = float(np.median(np.abs(np.subtract(sample, median))))
        deviation = max(_MAD_TO_STANDARD_DEVIATION * median_absolute_deviation, min_deviation)
        for row, rule_names in zip(rows, rule_names_by_row, strict=True):
            if sign * (row.scores.get(score_name, median) - median) > _OUTLIER_THRESHOLD * deviation:
                rule_names.append(rule_name)
    return rule_names_by_row


def list_overview_files(study: Study) -> list[str]:
    """Return the names of the overview files that `study` has in its current state."""
    if study.kind != "apply":
        return [TABLE_FILE, PAGE_FILE]
    return [VOLUMES_FILE] if study.is_finished and any(row.scores for row in study.rows) else []


def write_overview_file(study: Study, path: Path) -> None:
    """Write the overview file of `study` that has the name of `path`."""
    writers = {TABLE_FILE: _write_results_table, PAGE_FILE: _write_page, VOLUMES_FILE: _write_volumes_table}
    writers[path.name](study, path)


def _annotate_outliers(study: Study) -> list[tuple[PairRecord, str]]:
    """Return each row with the comma-separated names of the outlier rules that it meets."""
    return list(zip(study.rows, map(", ".join, find_outliers(study.rows)), strict=True))


def _write_volumes_table(study: Study, path: Path) -> None:
    rows = [row for row in study.rows if row.output]
    write_table(
        path,
        ["moving", "file", "verdict", *(f"{label}_mm3" for label in rows[0].scores)],
        ([row.inputs["moving"], row.output, row.verdict, *row.scores.values()] for row in rows),
    )


def _write_results_table(study: Study, path: Path) -> None:
    optional_roles = sorted({role for row in study.rows for role in row.inputs} - {"fixed", "moving"})
    header = ["fixed", "moving", "folder", "verdict", *_TABLE_SCORES, "outlier", "seconds", "reason", "warnings"]
    has_models = any(row.model for row in study.rows)  # The table of voxwarp 0.1.0 must be reproduced exactly.

    def list_cells(row: PairRecord, outlier_text: str) -> list[object]:
        return [
            *(row.inputs["fixed"], row.inputs["moving"], row.output, row.verdict),
            *(round(row.scores[name], _TABLE_DECIMALS) if name in row.scores else None for name in _TABLE_SCORES),
            *(outlier_text, row.seconds, unquote_keywords(row.reason), unquote_keywords(" ".join(row.warnings))),
            *map(row.inputs.get, optional_roles),
            *([row.model] if has_models else []),
        ]

    cells = (list_cells(row, outlier_text) for row, outlier_text in _annotate_outliers(study))
    write_table(path, [*header, *optional_roles, *(["model"] if has_models else [])], cells)


def _get_review_order(annotated_row: tuple[PairRecord, str]) -> tuple[int, bool, float]:
    """Return a sort key that puts the worst pairs first: by verdict, then outliers, then by similarity."""
    row, outlier_text = annotated_row
    return _VERDICT_ORDER[row.verdict], not outlier_text, row.scores.get("similarity", -1)


def _shorten_path(path: str) -> str:
    """Return the file name with its two parent directories."""
    return str(PurePath(*PurePath(path).parts[-3:]))


def _write_page(study: Study, path: Path) -> None:
    annotated_rows = sorted(_annotate_outliers(study), key=_get_review_order)
    score_names = {name for row in study.rows for name in row.scores}
    page = render_template(
        "study.html",
        study=study,
        annotated_rows=annotated_rows[:_MAX_PAGE_ROWS],
        verdict_counts=Counter(row.verdict for row in study.rows),
        outlier_count=sum(bool(outlier_text) for _, outlier_text in annotated_rows),
        warning_count=sum(bool(row.warnings) for row in study.rows),
        score_titles={name: title for name, title in _PAGE_SCORE_TITLES.items() if name in score_names},
        has_models=any(row.model for row in study.rows),
        fixed_paths={row.inputs["fixed"] for row in study.rows},
        shorten_path=_shorten_path,
        unquote_keywords=unquote_keywords,
    )
    path.write_text(page, "utf-8", errors="replace")
