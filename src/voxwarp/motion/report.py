"""The HTML report of a motion correction."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image as Pillow

from voxwarp.errors import unquote_keywords
from voxwarp.geometry.image import Image
from voxwarp.kernels.backend import FloatArray
from voxwarp.motion import confounds as columns
from voxwarp.motion.directory import MotionSummary
from voxwarp.motion.statistics import TemporalStatistics
from voxwarp.reporting.html import load_template, render_template, to_data_url
from voxwarp.reporting.slices import SliceView

_TEMPLATE = "motion.html"
_FIGURE_PIXELS = 200
_CARPET_WIDTH_PIXELS = 900
_CARPET_RANGE = 3  # Black to white is ± this many standard deviations.
_SNR_WINDOW = 2  # White is this multiple of the median after correction.
_MIN_TRACE_RANGE = 1e-3  # A constant curve would divide by zero.


@dataclass(frozen=True)
class _TracePlot:
    """Curves over the volumes on one y axis, with an optional horizontal `threshold`."""

    title: str
    curves: Mapping[str, FloatArray]
    threshold: float | None = None

    @property
    def limits(self) -> tuple[float, float]:
        """The values at the bottom and at the top of the y axis, which includes 0."""
        values = np.nan_to_num(np.concatenate([*self.curves.values(), [0, self.threshold or 0]]))
        return values.min(), max(values.max(), values.min() + _MIN_TRACE_RANGE)

    def to_svg_y(self, value: float | FloatArray) -> float | FloatArray:
        """Return the SVG y coordinate of `value`, from 0 at the top to 100."""
        bottom, top = self.limits
        return np.round(100 * (top - value) / (top - bottom), 1)

    def format_points(self, name: str) -> str:
        """Return the SVG points of the curve `name`. The x coordinate is the volume's index."""
        coordinates = np.asarray(self.to_svg_y(self.curves[name])).tolist()
        return " ".join(f"{index},{y}" for index, y in enumerate(coordinates) if y == y)


def prepare_report() -> None:
    """Compile the templates, so that `render_report` need not."""
    for name in (_TEMPLATE, "page.html"):
        load_template(name)


def render_report(
    summary: MotionSummary,
    confounds: Mapping[str, FloatArray],
    reference: Image,
    statistics: Mapping[str, TemporalStatistics],
) -> str:
    """Return the report. `statistics` has the keys "before" and "after"."""
    view = SliceView.from_image(reference, pixel_count=_FIGURE_PIXELS)
    snr_limit = _SNR_WINDOW * summary.snr_after or 1
    figures = {"Reference": view.render_intensities(reference)}
    for stage, stage_statistics in statistics.items():
        snr = view.sample_values(stage_statistics.build_snr_map())
        figures[f"Temporal SNR {stage} correction"] = np.clip(snr * (255 / snr_limit), 0, 255)
    carpets = _draw_carpets([stage_statistics.carpet for stage_statistics in statistics.values()])
    series_path = summary.input_paths["series"]
    return render_template(
        _TEMPLATE,
        name=Path(series_path).name if series_path else "a series",
        summary=summary,
        warnings=list(map(unquote_keywords, summary.warnings)),
        confounds=confounds,
        grid=reference.grid,
        plots=_build_plots(confounds, summary.transform != "deformable"),
        carpets=dict(zip(statistics, map(to_data_url, carpets), strict=True)),
        figures={caption: list(map(to_data_url, view.draw_figures(pixels))) for caption, pixels in figures.items()},
        snr_limit=snr_limit,
    )


def _build_plots(confounds: Mapping[str, FloatArray], is_linear: bool) -> list[_TracePlot]:
    dvars = confounds[columns.DVARS_COLUMN]
    displacements = confounds[columns.DISPLACEMENT_COLUMN]
    return [
        _TracePlot("Translation, mm", {name[-1]: confounds[name] for name in columns.TRANSLATION_COLUMNS}),
        _TracePlot("Rotation, degrees", {name[-1]: np.degrees(confounds[name]) for name in columns.ROTATION_COLUMNS}),
        _TracePlot(
            "Framewise displacement, mm", {"": displacements}, columns.MAX_DISPLACEMENT_MM if is_linear else None
        ),
        _TracePlot("DVARS after correction", {"": dvars}, columns.compute_dvars_threshold(dvars)),
    ]


def _draw_carpets(carpets: list[FloatArray]) -> list[Pillow.Image]:
    """Return each carpet less each voxel's mean. They share one grey scale, so that they can be compared."""
    centred = [carpet - carpet.mean(0) for carpet in carpets]
    scale = 127.5 / (_CARPET_RANGE * float(centred[-1].std()) or 1)
    figures = [Pillow.fromarray(np.clip(127.5 + scale * carpet.T, 0, 255).astype(np.uint8)) for carpet in centred]
    return [figure.resize((_CARPET_WIDTH_PIXELS, figure.height), Pillow.Resampling.BOX) for figure in figures]
