"""One transform for each volume of a 4-D series, which may be a step of a composite transform."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import compose_transforms, invert, list_steps
from voxwarp.geometry.transform import Affine, LazyTransform
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, DeviceArray


@dataclass(frozen=True, eq=False, repr=False)
class TransformSeries(LazyTransform):
    """The transforms from a reference to each volume of a series. Only those of single volumes can map points.

    Attributes:
        transforms: One for each volume. The sequence may load each one when it is accessed.
        name: The name in messages.
        is_inverted: Whether the inverses of `transforms` are meant.
    """

    transforms: Sequence[Transform]
    name: str
    is_inverted: bool = False

    def get_transform(self, index: int) -> Transform:
        """Return the transform of the volume `index`."""
        return invert(self.transforms[index]) if self.is_inverted else self.transforms[index]

    @cached_property
    def linear(self) -> Affine:
        """The linear part of the first volume's transform."""
        return self.get_transform(0).linear

    @property
    def inverse(self) -> "TransformSeries":
        """The series of the inverse transforms."""
        return replace(self, is_inverted=not self.is_inverted)

    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        raise self.build_usage_error()

    def build_usage_error(self) -> InputError:
        """Return the error for an operation that needs a single transform."""
        return InputError(
            f"{self.name}: lists {len(self.transforms)} separate transforms, one for each volume of a series. "
            "Apply it to that series, or give one transform."
        )


def list_series(transform: Transform) -> list[TransformSeries]:
    """Return the steps of `transform` that differ between volumes."""
    return [step for step in list_steps(transform) if isinstance(step, TransformSeries)]


def require_single_transform(transform: Transform) -> None:
    """Raise `InputError` if a step of `transform` differs between volumes."""
    for series in list_series(transform):
        raise series.build_usage_error()


def split_shared_steps(transform: Transform) -> tuple[Transform, list[Transform]]:
    """Return the composition of the steps that act on a point before the first series, and the remaining steps."""
    steps = list_steps(transform)
    index = next((index for index, step in enumerate(steps) if isinstance(step, TransformSeries)), len(steps))
    return compose_transforms(*steps[:index]), steps[index:]


def iterate_volume_transforms(steps: Sequence[Transform], volume_count: int) -> Iterator[Transform]:
    """Return an iterator over the composition of `steps` for each volume.

    Raises:
        InputError: If a series among `steps` does not have `volume_count` transforms.
    """
    for step in steps:
        if isinstance(step, TransformSeries) and len(step.transforms) != volume_count:
            raise InputError(
                f"{step.name}: has transforms for {len(step.transforms)} volumes, but the series has {volume_count}. "
                "Give the series from which they were estimated."
            )
    return (
        compose_transforms(
            *(step.get_transform(index) if isinstance(step, TransformSeries) else step for step in steps)
        )
        for index in range(volume_count)
    )
