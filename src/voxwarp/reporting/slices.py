"""Figures of image slices and their overlays, in anatomical orientation and with the true aspect ratio.

Arrays of slices have the shape (planes, rows, columns), with a last axis of RGB once they are coloured.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from voxwarp.geometry.background import estimate_background
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image, Picture
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, FloatArray, build_gaussian_kernel

_IDENTITY = Affine(np.eye(4))
_FIGURE_PIXELS = 320
_FIELD_OF_VIEW_SCALE = 1.04  # It leaves a margin around the image.
# The RAS directions towards a figure's right and bottom, in the radiological convention. Raster images lie axially.
_PLANE_DIRECTIONS = {
    "axial": ((-1, 0, 0), (0, -1, 0)),
    "coronal": ((-1, 0, 0), (0, 0, -1)),
    "sagittal": ((0, -1, 0), (0, 0, -1)),
}
_WINDOW_PERCENTILES = (0.5, 99.7)  # The intensities that become black and white

_EDGE_SIGMA_PIXELS = 1.3
_MIN_EDGE_PERCENTILE = 45  # Of the squared gradient magnitude, among its local maxima
_OUTLINE_PIXELS = 2
_GRID_LINE_COUNT = 24
_GRID_LINE_RADIUS_PIXELS = 1.1
_MAX_DISPLAYED_VOLUME_RATIO = 3

_LETTER_COLOUR = "#ffd54a"
_EDGE_COLOUR = (255, 60, 40)
_MASK_COLOUR = (60, 230, 80)
_EXCLUSION_COLOUR = (255, 50, 50)
_GRID_COLOUR = (80, 220, 255)
_EXPANSION_COLOUR = (255, 50, 30)
_CONTRACTION_COLOUR = (30, 100, 255)
_FOLD_COLOUR = (255, 240, 0)


@dataclass(frozen=True)
class SliceView:
    """Square planes through the centre of an image: three orthogonal ones, or the plane of a 2-D image."""

    planes: list[Grid]
    has_orientation: bool  # Whether the image has an anatomical orientation, which the figures then show

    @classmethod
    def from_image(cls, image: Image, bounds: Grid | None = None, pixel_count: int = _FIGURE_PIXELS) -> "SliceView":
        """Return the view of `image` that covers `bounds`, by default its grid, with `pixel_count` pixels per side.

        The planes follow the image's own axes, so that they do not cut an oblique slab at an angle.
        """
        bounds = bounds or image.grid
        pixel_size_mm = _FIELD_OF_VIEW_SCALE * bounds.extent[image.grid.spatial_axis_mask].max() / pixel_count
        planes = []
        alignments = []
        for right, down in _PLANE_DIRECTIONS.values():
            anatomical_directions = np.column_stack([right, down, np.cross(right, down)])
            directions = image.grid.reorient(anatomical_directions).directions
            axes = directions * pixel_size_mm
            origin = bounds.centre - axes[:, :2].sum(1) * ((pixel_count - 1) / 2)
            planes.append(Grid((pixel_count, pixel_count, 1), build_affine(axes, origin)))
            alignments.append(np.trace(directions[:, :2].T @ anatomical_directions[:, :2]))
        if image.grid.ndim == 2:
            planes = [planes[int(np.argmax(alignments))]]
        return cls(planes, not isinstance(image, Picture))

    @property
    def pixel_count(self) -> int:
        """The width and the height of each plane, in pixels."""
        return self.planes[0].shape[0]

    def sample_values(self, image: Image, transform: Transform = _IDENTITY, fill: float = 0) -> FloatArray:
        """Return `image(transform(x))` on the planes, with `fill` wherever `image` has no value."""
        scalar_image = Image(image.data, image.grid)  # The colour channels of a raster image are not needed.
        return np.array([resample(scalar_image, transform, plane, fill=fill).array[0, 0] for plane in self.planes])

    def render_intensities(self, image: Image, transform: Transform = _IDENTITY) -> FloatArray:
        """Return `image(transform(x))` on the planes, windowed to grey values from 0 to 255."""
        values = self.sample_values(image, transform, estimate_background(image))
        low, high = np.percentile(values[:, ::3, ::3], _WINDOW_PERCENTILES)
        return np.clip((values - float(low)) * float(255 / (high - low or 1)), 0, 255)

    def draw_figures(self, slices: FloatArray) -> list[Pillow.Image]:
        """Return a figure for each plane of grey or RGB `slices` from 0 to 255, with its orientation letters."""
        figures = [Pillow.fromarray(pixels.astype(np.uint8)).convert("RGB") for pixels in slices]
        if self.has_orientation:
            for figure, plane in zip(figures, self.planes, strict=False):
                _draw_orientation_letters(figure, plane)
        return figures

    def overlay_edges(self, fixed: FloatArray, base: FloatArray) -> FloatArray:
        """Return the slices `base` with the strongest edges of the slices `fixed` in red."""
        smoothed = cpu.empty((1, *fixed.shape))
        kernel = build_gaussian_kernel(np.array([0, _EDGE_SIGMA_PIXELS, _EDGE_SIGMA_PIXELS]))
        cpu.convolve(cpu.to_device(fixed[None]), kernel, BoundaryMode.EDGE, smoothed)
        vertical_gradient, horizontal_gradient = np.gradient(smoothed[0], axis=(1, 2))
        strength = vertical_gradient**2 + horizontal_gradient**2
        # Non-maximum suppression, along the axis of the larger gradient
        is_vertical_peak, is_horizontal_peak = (
            (strength >= np.roll(strength, 1, axis)) & (strength > np.roll(strength, -1, axis)) for axis in (1, 2)
        )
        is_vertical = np.abs(vertical_gradient) > np.abs(horizontal_gradient)
        edge_mask = np.where(is_vertical, is_vertical_peak, is_horizontal_peak)
        if edge_mask.any():
            edge_mask &= strength > np.percentile(strength[edge_mask], _MIN_EDGE_PERCENTILE)
        return _blend_colour(base, edge_mask, _EDGE_COLOUR)

    def overlay_regions(self, regions: list[tuple[str, FloatArray]], base: FloatArray) -> FloatArray:
        """Return the slices `base` with each "mask" among `regions` outlined in green, and any other region in red."""
        for region_type, values in regions:
            is_inside = values > 0.5
            if region_type == "mask":
                vertical_outline, horizontal_outline = (
                    is_inside != np.roll(is_inside, _OUTLINE_PIXELS, axis) for axis in (1, 2)
                )
                base = _blend_colour(base, vertical_outline | horizontal_outline, _MASK_COLOUR)
            else:
                base = _blend_colour(base, 0.5 * is_inside, _EXCLUSION_COLOUR)
        return base

    def overlay_grid(self, transform: Dense, base: FloatArray) -> FloatArray:
        """Return the slices `base` under a square grid that is warped by `transform`, without its linear part."""
        period = np.float32(self.pixel_count / _GRID_LINE_COUNT)
        pixel_indices = np.indices((self.pixel_count, self.pixel_count), np.float32)
        positions = np.array(
            [pixel_indices + transform.on(plane).to_affine_and_field().field[1:, 0] for plane in self.planes]
        )
        line_distance = np.abs(positions % period - period / 2).min(1)
        return _blend_colour(0.6 * base, np.clip(_GRID_LINE_RADIUS_PIXELS - line_distance, 0, 1), _GRID_COLOUR)

    def overlay_jacobian(self, transform: Dense, base: FloatArray) -> FloatArray:
        """Return the slices `base` coloured by the Jacobian determinant of `transform`, without its linear part.

        The moving image is smaller where it is blue and larger where it is red, up to threefold. Folds are yellow.
        """
        volume_change = cpu.empty((2, *transform.grid.array_shape))
        cpu.compute_jacobian_determinants(transform.to_affine_and_field().field, volume_change)
        volume_change[0] -= 1  # The fill value 0 outside the grid then means no change.
        determinants = self.sample_values(Image.from_array(volume_change[:1], transform.grid)) + 1
        log_determinants = np.log(np.maximum(determinants, 1e-3))
        signed_opacity = np.clip(log_determinants / np.float32(np.log(_MAX_DISPLAYED_VOLUME_RATIO)), -1, 1)
        slices = _blend_colour(0.7 * base, np.maximum(signed_opacity, 0), _EXPANSION_COLOUR)
        slices = _blend_colour(slices, np.maximum(-signed_opacity, 0), _CONTRACTION_COLOUR)
        return _blend_colour(slices, determinants <= 0, _FOLD_COLOUR)


def build_montage(rows: dict[str, list[Pillow.Image]]) -> Pillow.Image:
    """Return one figure that tiles the figures in `rows`, each row with its key as a caption."""
    row_pixels = [np.hstack([np.asarray(figure) for figure in figures]) for figures in rows.values()]
    montage = Pillow.fromarray(np.vstack(row_pixels))
    for index, caption in enumerate(rows):
        ImageDraw.Draw(montage).text((8, index * _FIGURE_PIXELS + 6), caption, "white", _load_font(15))
    return montage


@cache
def _load_font(size: int) -> Any:
    return ImageFont.load_default(size)


def _draw_orientation_letters(figure: Pillow.Image, plane: Grid) -> None:
    """Draw the anatomical directions of `plane` at the left, right and top edges of `figure`."""
    font = _load_font(14)
    size = plane.shape[0]
    right, down = plane.directions.T[:2]
    for position, direction in [((9, size // 2), -right), ((size - 9, size // 2), right), ((size // 2, 10), -down)]:
        letter = _get_orientation_letter(direction)
        ImageDraw.Draw(figure).text(position, letter, _LETTER_COLOUR, font, "mm", stroke_width=1, stroke_fill="black")


def _get_orientation_letter(direction: FloatArray) -> str:
    axis = int(np.abs(direction).argmax())
    return ("RAS" if direction[axis] > 0 else "LPI")[axis]


def _blend_colour(base: FloatArray, opacity: NDArray[Any], colour: tuple[int, int, int]) -> FloatArray:
    """Return the grey or RGB slices `base` as RGB, blended with `colour` by an `opacity` from 0 to 1."""
    if base.ndim == 3:
        base = base[..., None]
    return base + opacity[..., None] * (np.array(colour, np.float32) - base)
