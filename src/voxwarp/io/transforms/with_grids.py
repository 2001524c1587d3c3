"""What every transform reader returns."""

from dataclasses import dataclass

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import invert
from voxwarp.geometry.grid import Grid, is_invertible_affine
from voxwarp.io.limits import require_within_limit


@dataclass(frozen=True)
class TransformWithGrids:
    """A transform that resamples images from `source` onto `target`, and so maps points from `target` to `source`."""

    transform: Transform
    source: Grid | None  # The moving grid, if it is known
    target: Grid | None  # The fixed grid, if it is known
    name: str  # For messages

    def __post_init__(self) -> None:
        for grid in filter(None, (self.source, self.target)):
            require_within_limit(grid.shape, self.name)
            if not grid.is_regular:
                raise InputError(f"{self.name}: is corrupt: the affine of a grid is singular. Check the file.")
        if not is_invertible_affine(self.transform.linear.matrix):
            raise InputError(f"{self.name}: its matrix is singular or not finite. Check its values.")

    def invert(self) -> "TransformWithGrids":
        """Return the inverse transform, with `source` and `target` swapped."""
        return TransformWithGrids(invert(self.transform), self.target, self.source, f"inv:{self.name}")
