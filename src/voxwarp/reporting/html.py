"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

import base64
import io
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image as Pillow

_JPEG_QUALITY = 88
_CHART_SIZE = 100  # In SVG user units
_MIN_CHART_RANGE = 1e-3  # A constant curve would divide by zero.


@cache
def _get_template_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("voxwarp"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )


def load_template(template_name: str) -> jinja2.Template:
    """Return a template in `voxwarp/templates`, which is compiled on the first call."""
    return _get_template_environment().get_template(template_name)


def render_template(template_name: str, /, **values: Any) -> str:
    """Return the HTML of a Jinja template in `voxwarp/templates`, rendered with `values`."""
    return load_template(template_name).render(values)


def to_data_url(figure: Pillow.Image) -> str:
    """Return `figure` as a JPEG data URL. Chroma subsampling is off, because it would blur coloured overlays."""
    buffer = io.BytesIO()
    figure.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@dataclass(frozen=True)
class Chart:
    """A line chart of `y` against `x` with an optional horizontal `baseline`, in SVG coordinates from 0 to 100."""

    title: str
    x: Any  # An ascending, non-negative array
    y: Any
    baseline: float | None = None

    @property
    def limits(self) -> tuple[float, float]:
        """The values at the bottom and at the top of the y axis."""
        values = list(self.y) if self.baseline is None else [*self.y, self.baseline]
        return min(values), max(max(values), min(values) + _MIN_CHART_RANGE)

    def to_svg_y(self, values: ArrayLike) -> Any:
        """Return the SVG y coordinates of `values`, which increase downwards."""
        bottom, top = self.limits
        return (_CHART_SIZE * (top - np.asarray(values)) / (top - bottom)).round(1)

    @property
    def points(self) -> list[tuple[float, float]]:
        """The vertices of the curve, in SVG coordinates."""
        svg_x = (_CHART_SIZE * self.x / max(self.x[-1], 1)).round(1)
        return list(zip(svg_x, self.to_svg_y(self.y), strict=True))
