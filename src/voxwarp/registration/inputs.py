"""Reading and preprocessing the inputs of a registration: images, label maps, masks and the initial transform."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from voxwarp.errors import ArgumentError, InputError, record_warnings, warn
from voxwarp.evaluation.overlap import find_shared_labels
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid, is_invertible_affine, to_affine_matrix
from voxwarp.geometry.image import Image, LabelMap, locate_raster
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.io.files import require_existing_path, to_path
from voxwarp.io.images.dispatch import ImageLike, has_header, is_itk_compatible, is_path, read_image, read_labels
from voxwarp.io.images.nifti_header import is_sheared
from voxwarp.io.images.templates import get_template_name, is_template
from voxwarp.io.transforms.readers import parse_transform_spec, read_transform
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, BoundaryMode, build_box_kernel
from voxwarp.preprocessing.pyramid import ImagePyramid, preprocess_image
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.initialization import EncodingCache
from voxwarp.registration.result import Registration, load_result_transform
from voxwarp.runtime.threads import map_in_threads

InitialTransform: TypeAlias = Any  # A path, a Registration, a Transform, or a 4×4 matrix

_SOFT_MASK_THRESHOLD = 0.5  # The fraction of its maximum at which a mask with values in [0, 1] is binarised


@dataclass(frozen=True)
class InputImage:
    """The fixed or the moving image, with its label map and masks."""

    image: Image
    labels: LabelMap | None = None
    regions: dict[str, Image] = field(default_factory=dict)  # "mask" and "exclude", binary and on the image's grid
    backend: Backend = cpu  # Of `pyramid`
    warnings: tuple[str, ...] = ()  # About its files' headers, even if the caller read them earlier

    encodings: EncodingCache = field(default_factory=dict, init=False)  # Reused by every pair with this image

    @classmethod
    def read(
        cls, role: str, sources: dict[str, ImageLike], config: RegistrationConfig, backend: Backend = cpu
    ) -> "InputImage":
        """Read `sources[role]`, and `{role}_labels`, `{role}_mask` and `{role}_exclude` if `sources` has them."""
        image = read_image(
            sources[role], f"{role} image", volume=config.volume, spacing=config.spacing, series=config.series
        )
        if not is_path(sources[role]):  # The report is rendered later, when the caller may have reused its buffer.
            image = image.copy()
        annotations = {}
        for name, read_annotation in (("labels", read_labels), ("mask", read_image), ("exclude", read_image)):
            if (source := sources.get(f"{role}_{name}")) is not None:
                annotation = read_annotation(source, f"{role} {name}", spacing=config.spacing)
                annotations[name] = _locate_annotation(annotation, image, has_header(source), role)
        warnings = tuple(message for item in (image, *annotations.values()) for message in item.header_info.warnings)
        labels: Any = annotations.pop("labels", None)
        regions = {name: _binarize_mask(mask, image.grid) for name, mask in annotations.items()}
        if "mask" in regions and not regions["mask"].data.any():
            raise InputError(
                f"{annotations['mask'].name}: marks no voxel of {image.name}. "
                "Give a mask that is above 0 in the region to use."
            )
        return cls(image, labels, regions, backend, warnings)

    @cached_property
    def pyramid(self) -> ImagePyramid:
        """The preprocessed image, in its own axis order."""
        return preprocess_image(self.apply_masks(), None, self.backend)

    def apply_masks(self) -> Image:
        """Return the image with NaN outside its mask and inside its exclusion mask."""
        if not self.regions:
            return self.image
        data = np.array(self.image.array, np.float32)
        if "mask" in self.regions:
            data[self.regions["mask"].array == 0] = np.nan
        if "exclude" in self.regions:
            # Dilate by one voxel. Otherwise the metric would deform the rim of a lesion towards its centre.
            dilated = cpu.empty(data.shape)
            exclusion_mask = cpu.to_device(self.regions["exclude"].array)
            cpu.convolve(exclusion_mask, build_box_kernel((1, 1, 1)), BoundaryMode.ZERO, dilated)
            data[dilated > 0] = np.nan
        if np.isnan(data).all():
            raise InputError(
                f"{self.image.name}: its masks exclude every voxel. "
                "Give an exclusion mask that is above 0 only in the region to ignore."
            )
        return Image.from_array(data, self.image.grid, self.image.name)


@dataclass(frozen=True)
class InputPair:
    """The inputs of one registration, read and preprocessed."""

    fixed: InputImage
    moving: InputImage
    pyramids: tuple[ImagePyramid, ImagePyramid]  # Both in the axis order of the fixed image
    initial_transform: Affine | Dense | None
    input_paths: dict[str, str | None]  # By role; None for an input in memory
    moving_for_itk: Image | None  # Set if ITK cannot read the moving file, or would give it another geometry
    warnings: tuple[str, ...] = ()
    init_prefix: str = ""  # Such as "inv:" or "ras:", if `init` is a path with one
    fixed_encodings: EncodingCache | None = None  # Those of `fixed`, if other pairs share it

    @classmethod
    def read(
        cls,
        sources: dict[str, ImageLike],
        config: RegistrationConfig,
        backend: Backend,
        fixed: InputImage | None = None,
    ) -> "InputPair":
        """Read `sources`, whose keys are the roles that `register` has. Pass `fixed` if it has been read already."""
        fixed_encodings = fixed.encodings if fixed else None
        roles = ["moving"] if fixed else ["fixed", "moving"]
        images = map_in_threads(lambda role: InputImage.read(role, sources, config, backend), roles)
        fixed, moving = fixed or images[0], images[-1]
        fixed_grid = fixed.image.grid
        if fixed.labels and moving.labels:
            find_shared_labels(fixed.labels, moving.labels)  # Raises before the registration, not after it.

        def build_pyramid(item: InputImage) -> ImagePyramid:
            return item.pyramid if item is fixed else preprocess_image(item.apply_masks(), fixed_grid, backend)

        fixed_pyramid, moving_pyramid = map_in_threads(build_pyramid, (fixed, moving))
        init = sources.get("init")
        with record_warnings() as warnings:
            for image in (fixed.image, moving.image):
                if is_sheared(image.grid):
                    warn(f"{image.name}: its voxels are sheared. voxwarp supports that, but ITK and ANTs do not.")
            initial_transform = None if init is None else _read_initial_transform(init, fixed_grid, moving.image.grid)
        input_paths = {role: _get_source_path(source) for role, source in sources.items()}
        init_spec = parse_transform_spec(sources["init"]) if is_path(init) else None
        if init_spec:
            input_paths["init"] = str(init_spec.path.absolute())
        needs_itk_copy = is_path(sources["moving"]) and not is_itk_compatible(sources["moving"], moving.image)
        return cls(
            fixed=fixed,
            moving=moving,
            pyramids=(fixed_pyramid, moving_pyramid),
            initial_transform=initial_transform,
            input_paths=input_paths,
            moving_for_itk=moving.image if needs_itk_copy else None,
            warnings=(*fixed.warnings, *moving.warnings, *warnings),
            init_prefix=init_spec.prefix if init_spec else "",
            fixed_encodings=fixed_encodings,
        )

    @property
    def labels(self) -> tuple[LabelMap, LabelMap] | None:
        """The fixed and the moving label map, if both were given."""
        return (self.fixed.labels, self.moving.labels) if self.fixed.labels and self.moving.labels else None

    @property
    def unoriented_roles(self) -> tuple[str, ...]:
        """The roles of the images whose headers give no orientation."""
        images = {"fixed": self.fixed.image, "moving": self.moving.image}
        return tuple(role for role, image in images.items() if not image.header_info.has_orientation)

    def append_warnings(self, messages: Iterable[str]) -> "InputPair":
        """Return a copy whose `warnings` end with `messages`."""
        return replace(self, warnings=(*self.warnings, *messages))


def _read_initial_transform(init: InitialTransform, fixed_grid: Grid, moving_grid: Grid) -> Affine | Dense:
    if is_path(init):
        spec = parse_transform_spec(init)
        path = require_existing_path(spec.path)
        grids = (fixed_grid, moving_grid) if spec.is_inverted else (moving_grid, fixed_grid)
        stored = load_result_transform(path) if path.is_dir() else read_transform(path, spec.convention, *grids)
        transform = (stored.invert() if spec.is_inverted else stored).transform
    elif isinstance(init, Registration):
        transform = init.transform
    elif isinstance(init, Transform):
        transform = init
    elif isinstance(init, list | tuple) or hasattr(init, "shape"):
        transform = Affine(to_affine_matrix("init", init))
    else:
        raise ArgumentError(
            f"init: got {type(init).__name__}. Give a file, a result, a Transform, or a 4×4 matrix in RAS mm."
        )
    if not is_invertible_affine(transform.linear.matrix):
        raise ArgumentError("init: its matrix is singular or not finite, so it is not a transform. Check its values.")
    if isinstance(transform, Affine):
        return transform
    displacement_field = transform.on(fixed_grid)
    if not np.isfinite(displacement_field.vectors).all():
        raise ArgumentError("init: has displacements that are not finite. Give every voxel a vector.")
    return displacement_field


def _locate_annotation(annotation: Image, image: Image, has_own_header: bool, role: str) -> Image:
    """Return a label map or mask in the space of `image`. One without a header gets the grid of `image`."""
    annotation = locate_raster(annotation, image.grid)
    if not has_own_header and annotation.grid.shape == image.grid.shape:
        return type(annotation).from_array(annotation.array, image.grid, annotation.name)
    if not has_own_header or not annotation.grid.overlaps(image.grid):
        raise InputError(
            f"{annotation.name}: does not lie on the {role} image, {image.name}. Give it that image's grid or header."
        )
    return annotation


def _binarize_mask(mask: Image, grid: Grid) -> Image:
    """Return `mask` as 0 and 1 on `grid`."""
    threshold = 0
    if mask.data.dtype.kind == "f" and (maximum := np.nanmax(mask.data, initial=0)) <= 1:
        threshold = _SOFT_MASK_THRESHOLD * maximum
    binary_mask = Image((mask.data > threshold).view(np.uint8), mask.grid)
    return resample(binary_mask, Affine(np.eye(4)), grid, "nearest")


def _get_source_path(source: ImageLike) -> str | None:
    if is_template(source):
        return get_template_name(source)
    return str(to_path(source).absolute()) if is_path(source) else None
