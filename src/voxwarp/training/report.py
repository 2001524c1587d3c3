"""The log of a run as CSV, and its learning curves and an example registration as HTML."""

from pathlib import Path

import msgspec
import numpy as np

from voxwarp.io.files import write_atomically
from voxwarp.io.tables import write_table
from voxwarp.reporting.html import Chart, render_template, to_data_url
from voxwarp.reporting.slices import SliceView
from voxwarp.training.checkpoint import TrainingState
from voxwarp.training.schema import TrainingSummary, ValidationMetrics
from voxwarp.training.validation import ExampleRegistration

_CHART_TITLES = {"dice": "Dice", "similarity": "LNCC", "folded_percent": "Folded voxels, %", "sd_log_j": "SD log J"}
# These identify the files of every released version, so they must stay in the outputs.
_LOG_PREFIX = b"step,seconds,training_loss,validation_dice,validation_similarity,validation_loss,"
_REPORT_MARKERS = (b"<h1>Training of ", b"<th>Loss (eq. 4)</th>")
_MAX_MARKER_OFFSET = 2**14


def is_training_log(path: Path) -> bool:
    """Return whether the file starts with the header that `write_log` writes."""
    with path.open("rb") as file:
        return file.read(len(_LOG_PREFIX)) == _LOG_PREFIX


def is_training_report(path: Path) -> bool:
    """Return whether the file has the headings that `write_report` writes."""
    with path.open("rb") as file:
        content = file.read(_MAX_MARKER_OFFSET)
    return all(marker in content for marker in _REPORT_MARKERS)


def format_metrics(metrics: ValidationMetrics) -> str:
    """Return the main values of `metrics` as a phrase for a status message."""
    accuracy = f"LNCC {metrics.similarity:.3f}" if metrics.dice is None else f"Dice {metrics.dice:.3f}"
    return f"{accuracy}, folded {metrics.folded_percent:.2g}%, SD log J {metrics.sd_log_j:.2f}"


def write_log(path: Path, state: TrainingState) -> None:
    """Write a CSV row for each validation, with its metrics and those of registration without a model."""
    baseline = msgspec.to_builtins(state.baseline)
    metric_columns = [f"{prefix}_{key}" for prefix in ("validation", "no_model") for key in baseline]
    rows = []
    for record in state.records:
        metric_values = [*msgspec.to_builtins(record.metrics).values(), *baseline.values()]
        rows.append([record.step, round(record.elapsed_seconds, 1), record.training_loss, *metric_values])
    write_table(path, ["step", "seconds", "training_loss", *metric_columns], rows)


def write_report(
    path: Path,
    state: TrainingState,
    summary: TrainingSummary,
    has_held_out_subjects: bool,
    method_metrics: dict[str, ValidationMetrics],
    example: ExampleRegistration | None,
) -> None:
    """Write the HTML report, whose table compares the named `method_metrics` with the baseline."""
    html = render_template(
        "training.html",
        name=path.stem,
        summary=summary,
        step_count=state.run.step,
        has_held_out_subjects=has_held_out_subjects,
        rows={"no model": state.baseline} | method_metrics,
        charts=_build_charts(state),
        figures=_render_example(example) if example else {},
        options=msgspec.to_builtins(summary.config),
        grid=state.model.space.grid,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="replace")


def _build_charts(state: TrainingState) -> list[Chart]:
    steps = np.array([record.step for record in state.records])
    charts = []
    if len(steps) > 1:  # The first record precedes the first step, so it has no training loss.
        charts.append(Chart("Training loss", steps[1:], [record.training_loss for record in state.records[1:]]))
    for name, title in _CHART_TITLES.items():
        if (baseline := getattr(state.baseline, name)) is not None:
            charts.append(Chart(title, steps, [getattr(record.metrics, name) for record in state.records], baseline))
    return charts


def _render_example(example: ExampleRegistration) -> dict[str, list[str]]:
    """Return the data URLs of the slices of each figure, by caption."""
    view = SliceView.from_image(example.fixed)
    fixed_pixels = view.render_intensities(example.fixed)
    figures = {
        "Fixed": fixed_pixels,
        "Moving, affinely aligned": view.render_intensities(example.aligned),
        "Moved by the network": view.render_intensities(example.moved),
        "Deformation": view.overlay_grid(example.transform, fixed_pixels),
    }
    return {caption: list(map(to_data_url, view.draw_figures(pixels))) for caption, pixels in figures.items()}
