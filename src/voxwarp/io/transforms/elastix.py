"""The transform parameter files of elastix, as text or TOML. Each may name the file of an initial transform."""

import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import compose_transforms
from voxwarp.geometry.fields import compute_affine_vectors
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.spline import SplineTransform
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.io.files import path_exists, translate_parse_errors
from voxwarp.io.tables import read_text
from voxwarp.io.transforms import itk
from voxwarp.io.transforms.itk_records import Record
from voxwarp.io.transforms.text_matrix import read_first_bytes
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.kernels.backend import FloatArray

_SIGNATURE = re.compile(
    rb"^\W*(FixedImageDimension|NumberOfParameters|Transform|TransformParameters)[ \t]", re.MULTILINE
)
_SIGNATURE_BYTES = 2**16
_ENTRY = re.compile(r"^[ \t]*\([ \t]*(\w+)(.*)", re.MULTILINE)
_TOKEN = re.compile(r'"([^"]*)"|(\))|([^\s")]+)')
_INITIAL_KEYS = ("InitialTransformParameterFileName", "InitialTransformParametersFileName")  # The second is older.
_EXTERNAL_KEYS = ("DeformationFieldFileName", "TransformFileName")
_NO_INITIAL_TRANSFORM = "NoInitialTransform"
_MAX_FILE_COUNT = 100  # In one chain of initial transforms
_SPLINE_NAMES = ("BSplineTransform", "RecursiveBSplineTransform")
_ITK_CLASSES = {  # The classes that have the same parameters, by elastix's name
    "TranslationTransform": "TranslationTransform",
    "EulerTransform": "Euler{ndim}DTransform",
    "SimilarityTransform": "Similarity{ndim}DTransform",
    "AffineTransform": "AffineTransform",
}


@dataclass(frozen=True)
class _ParameterFile:
    """The values of each key of one file, as text."""

    path: Path
    entries: dict[str, list[str]]

    def get_text(self, *keys: str, default: str = "") -> str:
        return next((self.entries[key][0] for key in keys if self.entries.get(key)), default)

    def get_numbers(self, key: str, default: Any = None) -> FloatArray:
        if key not in self.entries and default is None:
            raise ValueError(f"{key} is missing")
        return np.array(self.entries.get(key, default), float).ravel()

    @property
    def ndim(self) -> int:
        ndim = int(self.get_text("FixedImageDimension", default="3"))
        if ndim not in (2, 3):
            raise InputError(f"{self.path}: holds a {ndim}-D transform. Give a 2-D or 3-D one.")
        return ndim

    def get_geometry(self, prefix: str = "") -> FloatArray:
        """Return ITK's fixed parameters of the image grid or, with the `prefix` Grid, of the control points."""
        ndim = self.ndim
        spacing = self.get_numbers(f"{prefix}Spacing", np.ones(ndim))
        directions = self.get_numbers(f"{prefix}Direction", np.eye(ndim)).reshape(ndim, ndim).T  # Stored by column
        first_index = self.get_numbers(f"{prefix}Index", np.zeros(ndim))
        origin = self.get_numbers(f"{prefix}Origin", np.zeros(ndim)) + directions @ (spacing * first_index)
        return np.concatenate([self.get_numbers(f"{prefix}Size"), origin, spacing, directions], None)

    def find_linked_file(self, keys: tuple[str, ...]) -> Path | None:
        """Return the file that one of `keys` names, or None.

        elastix stores paths from its working directory, so a file of that name beside this one takes precedence: it
        is the right one after the output directory has been moved or copied.
        """
        name = self.get_text(*keys, default=_NO_INITIAL_TRANSFORM)
        if name == _NO_INITIAL_TRANSFORM:
            return None
        stored_path = PureWindowsPath(name)  # It accepts both separators.
        directory = self.path.absolute().parent
        sibling = directory / stored_path.name
        candidates = [Path(name), directory / stored_path.as_posix(), directory.parent / stored_path.as_posix()]
        # The initial transform of the first file of a run is in another directory, whatever its name is.
        is_first_of_run = self.path.name.startswith("TransformParameters.0.")
        candidates.insert(len(candidates) if is_first_of_run else 0, sibling)
        for candidate in candidates:
            if path_exists(candidate) and candidate.is_file() and not candidate.samefile(self.path):
                return candidate
        raise InputError(f"{self.path}: refers to {name!r}, which does not exist. Copy it here, or correct the path.")


def is_parameter_file(path: Path) -> bool:
    """Return whether `path` has one of the keys of a transform parameter file near its start."""
    return bool(_SIGNATURE.search(read_first_bytes(path, _SIGNATURE_BYTES)))


def list_linked_files(path: Path) -> list[Path]:
    """Return `path`, and all the files that are read with it."""
    with translate_parse_errors(path, "an elastix parameter file"):
        files = list(_read_chain(path))
        external_paths = [file.find_linked_file(_EXTERNAL_KEYS) for file in files]
    return [*(file.path for file in files), *filter(None, external_paths)]


def read_parameter_file(path: Path, read_external: Callable[[Path], Transform]) -> TransformWithGrids:
    """Read a file with its initial transforms. `read_external` reads a field or an ITK file that one of them names."""
    with translate_parse_errors(path, "an elastix parameter file"):
        files = list(_read_chain(path))
        grid = itk.build_grid(files[0].get_geometry(), files[0].ndim, path) if "Size" in files[0].entries else None
        transform = _convert_file(files[-1], read_external)
        for file in reversed(files[:-1]):
            step = _convert_file(file, read_external)
            is_sum = file.get_text("HowToCombineTransforms") == "Add"
            transform = _add_transforms(transform, step, grid) if is_sum else compose_transforms(transform, step)
        return TransformWithGrids(transform, None, grid, str(path))


def _read_chain(path: Path) -> Iterator[_ParameterFile]:
    """Yield the file `path`, then that of its initial transform, and so on."""
    next_path: Path | None = path
    visited_paths: set[Path] = set()
    while next_path:
        if next_path.resolve() in visited_paths or len(visited_paths) == _MAX_FILE_COUNT:
            raise ValueError("its initial transforms form a cycle, or are too many")
        visited_paths.add(next_path.resolve())
        yield (file := _ParameterFile(next_path, _parse_entries(next_path)))
        next_path = file.find_linked_file(_INITIAL_KEYS)


def _parse_entries(path: Path) -> dict[str, list[str]]:
    text = read_text(path)
    if path.suffix.lower() == ".toml":
        return {
            key: [
                str(item).lower() if isinstance(item, bool) else str(item) for item in np.ravel(np.array(value, object))
            ]
            for key, value in tomllib.loads(text).items()
        }
    entries = {}
    for key, remainder in _ENTRY.findall(text):
        tokens = _TOKEN.findall(remainder)
        end = next((index for index, (_, parenthesis, _) in enumerate(tokens) if parenthesis), None)
        if end is None:
            raise ValueError(f"the line of {key} has no closing parenthesis")
        entries[key] = [quoted or word for quoted, _, word in tokens[:end]]
    return entries


def _convert_file(file: _ParameterFile, read_external: Callable[[Path], Transform]) -> Transform:
    """Return the transform of `file` alone."""
    name = file.get_text("Transform")
    if file.get_text("UseDirectionCosines") == "false":
        raise InputError(
            f"{file.path}: was estimated with UseDirectionCosines false, so it is not in physical space. "
            "Run elastix again with true."
        )
    if external_path := file.find_linked_file(_EXTERNAL_KEYS):
        return read_external(external_path)
    if not file.entries.keys() & {"TransformParameters", "ITKTransformParameters"}:
        raise InputError(
            f"{file.path}: has no TransformParameters. Give a TransformParameters file that elastix wrote."
        )
    is_spline = name in _SPLINE_NAMES and file.get_text("UseCyclicTransform") != "true"
    if not (is_spline or name in _ITK_CLASSES) or file.get_text("UseBinaryFormatForTransformationParameters") == "true":
        raise InputError(
            f"{file.path}: its transform {name!r} is not supported, or is stored in binary. "
            "Write a field with transformix -def all."
        )
    if "ITKTransformParameters" in file.entries:
        parameters = file.get_numbers("ITKTransformParameters")
        fixed_parameters = file.get_numbers("ITKTransformFixedParameters", ())
    else:
        parameters = file.get_numbers("TransformParameters")
        fixed_parameters = file.get_geometry("Grid") if is_spline else _get_centre_parameters(file, name)
    class_name = "BSplineTransform" if is_spline else _ITK_CLASSES[name].format(ndim=file.ndim)
    order = int(file.get_text("BSplineTransformSplineOrder", default="3"))
    return itk.convert_record(Record(class_name, file.ndim, parameters, fixed_parameters, order), file.path)


def _get_centre_parameters(file: _ParameterFile, name: str) -> FloatArray:
    if name == "TranslationTransform":
        return np.empty(0)
    centre = file.get_numbers("CenterOfRotationPoint").reshape(file.ndim)
    is_euler_3d = name == "EulerTransform" and file.ndim == 3
    return np.append(centre, file.get_text("ComputeZYX") == "true") if is_euler_3d else centre


def _add_transforms(first: Transform, second: Transform, grid: Grid | None) -> Transform:
    """Return the sum of two displacements. Where no single transform equals it, it is sampled on `grid`."""
    linear = Affine(first.linear.matrix + second.linear.matrix - np.eye(4))
    if isinstance(first, Affine) and isinstance(second, Affine):
        return linear
    if isinstance(first, Affine) and isinstance(second, SplineTransform):
        return second.add_affine(first)
    if grid is None:
        raise ValueError("Size is missing")
    first_vectors, second_vectors = (
        compute_affine_vectors(step.matrix, grid) if isinstance(step, Affine) else step.on(grid).vectors
        for step in (first, second)
    )
    return Dense(grid, first_vectors + second_vectors, linear)


def write_parameter_file(transform: Affine | Dense, fixed: Grid, path: Path, field_path: Path | None = None) -> None:
    """Write the file with which transformix resamples onto `fixed`. A `Dense` must be in the file `field_path`."""
    record = itk.build_affine_record(transform.linear, itk.is_planar(fixed, transform.linear))
    size, origin, spacing, directions = itk.get_lps_geometry(fixed, record.ndim)
    entries: dict[str, Any] = {
        "Transform": "AffineTransform",
        "NumberOfParameters": len(record.parameters),
        "TransformParameters": record.parameters,
        "CenterOfRotationPoint": record.fixed_parameters,
    }
    if field_path:
        entries = {
            "Transform": "DeformationFieldTransform",
            "NumberOfParameters": 0,
            "DeformationFieldFileName": str(field_path.absolute()),
            "DeformationFieldInterpolationOrder": 1,
        }
    entries |= {
        "HowToCombineTransforms": "Compose",
        "FixedImageDimension": record.ndim,
        "MovingImageDimension": record.ndim,
        "FixedInternalImagePixelType": "float",
        "MovingInternalImagePixelType": "float",
        "Size": size.astype(int),
        "Index": [0] * record.ndim,
        "Spacing": spacing,
        "Origin": origin,
        "Direction": directions.T,
        "UseDirectionCosines": "true",
        "ResampleInterpolator": "FinalBSplineInterpolator",
        "FinalBSplineInterpolationOrder": 1,
        "Resampler": "DefaultResampler",
        "DefaultPixelValue": 0,
        "ResultImageFormat": "nii.gz",
        "ResultImagePixelType": "float",
    }
    path.write_text("".join(f"({key} {_format_value(value)})\n" for key, value in entries.items()), "utf-8")


def _format_value(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else " ".join(map(repr, np.ravel(value).tolist()))
