"""The HTML report of a registration."""

from pathlib import PurePath

import numpy as np

from voxwarp.errors import unquote_keywords
from voxwarp.geometry.alignment import compute_header_affine
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.registration.schema import Summary
from voxwarp.reporting.html import render_template, to_data_url
from voxwarp.reporting.slices import SliceView
from voxwarp.runtime.threads import map_in_threads


def render_report(
    fixed: Image,
    moving: Image,
    regions: tuple[dict[str, Image], dict[str, Image]],
    foreground_bounds: Grid,
    transform: Transform,
    summary: Summary,
) -> str:
    """Return the HTML page, with slices through `foreground_bounds`. `regions` has the fixed and the moving masks."""
    view = SliceView.from_image(fixed, foreground_bounds)
    fixed_slices = view.render_intensities(fixed)
    moved_slices = view.render_intensities(moving, transform)
    renderers = {
        "fixed": lambda: fixed_slices,
        "before": lambda: view.render_intensities(moving, Affine(compute_header_affine(fixed.grid, moving.grid))),
        "after": lambda: moved_slices,
        "edges": lambda: view.overlay_edges(fixed_slices, moved_slices),
    }
    if any(regions):
        region_slices = [
            (name, view.sample_values(region, to_region))
            for masks, to_region in zip(regions, (Affine(np.eye(4)), transform), strict=True)
            for name, region in masks.items()
        ]
        renderers["masks"] = lambda: view.overlay_regions(region_slices, fixed_slices)
    if isinstance(transform, Dense):
        renderers["grid"] = lambda: view.overlay_grid(transform, fixed_slices)
        renderers["jacobian"] = lambda: view.overlay_jacobian(transform, fixed_slices)
    data_urls = map_in_threads(lambda render: list(map(to_data_url, view.draw_figures(render()))), renderers.values())
    return render_template(
        "report.html",
        summary=summary,
        warnings=list(map(unquote_keywords, summary.warnings)),
        fixed_name=PurePath(fixed.name).name,
        moving_name=PurePath(moving.name).name,
        is_radiological=view.has_orientation,
        figures=dict(zip(renderers, data_urls, strict=True)),
    )
