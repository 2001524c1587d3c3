"""The table of transform writers, by convention and file suffix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.io.files import has_suffix
from voxwarp.io.images import mgh, nifti, npz
from voxwarp.io.transforms import elastix, freesurfer, fsl, itk, lta, niftyreg, spm, text_matrix, voxel_displacement

Convention = Literal["itk", "fsl", "freesurfer", "elastix", "spm", "niftyreg", "learn2reg", "voxelmorph"]

_NIFTI_SUFFIXES = nifti.SINGLE_FILE_SUFFIXES


@dataclass(frozen=True, kw_only=True)
class TransformWriter:
    """The writer of one file format.

    Attributes:
        suffixes: The file suffixes that select this writer within its convention.
        write: Called with the transform, the moving grid, the fixed grid and the path. A grid that the format does
            not need may be None.
        is_field: Whether the transform must be a `Dense` on the fixed grid. Otherwise it must be an `Affine`.
        field_suffix: For a format that refers to an ITK field in a second file, what replaces the suffix in that
            file's name. `write` then also gets its path, as `field_path`.
    """

    suffixes: tuple[str, ...]
    write: Callable[..., None]
    is_field: bool
    needs_moving_grid: bool = True
    needs_fixed_grid: bool = True
    field_suffix: str | None = None


def _build_field_writer(suffixes: tuple[str, ...], write_field: Callable[[Dense, Path], None]) -> TransformWriter:
    """Return the writer of a field in physical space, which does not describe the moving image."""
    return TransformWriter(
        suffixes=suffixes,
        write=lambda field, moving, fixed, path: write_field(field, path),
        is_field=True,
        needs_moving_grid=False,
    )


def _build_matrix_writer(suffixes: tuple[str, ...], write: Callable[..., None]) -> TransformWriter:
    """Return the writer of a matrix in physical space, which describes neither image."""
    return TransformWriter(
        suffixes=suffixes, write=write, is_field=False, needs_moving_grid=False, needs_fixed_grid=False
    )


def _build_voxel_writer(npz_key: str) -> TransformWriter:
    write = partial(voxel_displacement.write_field, npz_key=npz_key)
    return TransformWriter(suffixes=(*_NIFTI_SUFFIXES, *npz.SUFFIXES), write=write, is_field=True)


def _write_itk_affine(transform: Affine, moving: Grid | None, fixed: Grid | None, path: Path) -> None:
    itk.write_affine(transform, path, fixed is not None and itk.is_planar(fixed, transform))


def _write_ras_matrix(transform: Affine, moving: Grid | None, fixed: Grid | None, path: Path) -> None:
    text_matrix.write_matrix(transform.matrix, path)


def _write_elastix(transform: Any, moving: Grid | None, fixed: Grid, path: Path, field_path: Any = None) -> None:
    elastix.write_parameter_file(transform, fixed, path, field_path)


_WRITERS: dict[Convention, list[TransformWriter]] = {
    "itk": [
        _build_field_writer(_NIFTI_SUFFIXES, itk.write_field),
        _build_field_writer((".nrrd", ".mha"), itk.write_field_image),
        _build_matrix_writer((".mat", ".tfm", ".txt", ".h5"), _write_itk_affine),
        _build_field_writer((".h5",), itk.write_field_record),
    ],
    "fsl": [
        TransformWriter(suffixes=_NIFTI_SUFFIXES, write=fsl.write_warp, is_field=True),
        TransformWriter(suffixes=(".mat", ".fsl", ".txt"), write=fsl.write_affine, is_field=False),
    ],
    "freesurfer": [
        TransformWriter(suffixes=_NIFTI_SUFFIXES, write=freesurfer.write_nifti_warp, is_field=True),
        TransformWriter(suffixes=mgh.SUFFIXES, write=freesurfer.write_mgh_warp, is_field=True),
        TransformWriter(suffixes=(".lta",), write=lta.write_lta, is_field=False),
    ],
    "elastix": [
        TransformWriter(suffixes=(".txt",), write=_write_elastix, is_field=False, needs_moving_grid=False),
        TransformWriter(
            suffixes=(".txt",),
            write=_write_elastix,
            is_field=True,
            needs_moving_grid=False,
            field_suffix="_field.nii.gz",
        ),
    ],
    "spm": [_build_field_writer(_NIFTI_SUFFIXES, spm.write_deformation)],
    "niftyreg": [
        _build_field_writer(_NIFTI_SUFFIXES, niftyreg.write_field),
        _build_matrix_writer((".txt",), _write_ras_matrix),
    ],
    "learn2reg": [_build_voxel_writer("arr_0")],
    "voxelmorph": [_build_voxel_writer("vol")],
}


def select_transform_writer(path: Path, convention: Convention, is_linear: bool = True) -> TransformWriter:
    """Return the writer of `convention` for the suffix of `path`, or raise `InputError` if it has none.

    Where a suffix can hold a matrix or a field, `is_linear` selects between them.
    """
    writers = _WRITERS[convention]
    if matches := [writer for writer in writers if has_suffix(path, writer.suffixes)]:
        return min(matches, key=lambda writer: writer.is_field == is_linear)
    suffixes = ", ".join(dict.fromkeys(suffix for writer in writers for suffix in writer.suffixes))
    raise InputError(f"{path}: unsupported suffix for the {convention} convention. Use {suffixes}.")
