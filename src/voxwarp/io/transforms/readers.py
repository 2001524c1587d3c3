"""The table of transform readers, and the prefixes with which a path states its convention and direction."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.errors import ArgumentError, InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.io.files import PathLike, has_suffix, path_exists, to_path
from voxwarp.io.images import metaimage, mgh, nifti, npz, nrrd
from voxwarp.io.transforms import (
    elastix,
    fields,
    freesurfer,
    fsl,
    itk,
    itk_records,
    lta,
    niftyreg,
    spm,
    text_matrix,
    voxel_displacement,
)
from voxwarp.io.transforms.with_grids import TransformWithGrids

_NIFTI_SUFFIXES = nifti.SINGLE_FILE_SUFFIXES
_VOXEL_CONVENTIONS = ("voxelmorph", "learn2reg")


@dataclass(frozen=True, kw_only=True)
class TransformReader:
    """The reader of one format.

    Attributes:
        read: Called with the path and, if `needs_grids`, the moving and the fixed grid, which may be None.
        suffixes: The file must have one of them. Any file name matches the default.
        is_match: Whether a file with such a suffix states that it is in this format.
        conventions: The prefixes that select this reader in place of `is_match`.
        needs_grids: Whether the format is relative to images that it does not describe.
        is_directory: Whether the format is a directory.
        may_be_chain: Whether a list of transforms is composed, if it is not applied to a series.
        list_files: Returns all the files that `read` opens.
    """

    read: Callable[..., TransformWithGrids]
    suffixes: tuple[str, ...] = ("",)
    is_match: Callable[[Path], bool] = lambda path: True
    conventions: tuple[str, ...] = ()
    needs_grids: bool = False
    is_directory: bool = False
    may_be_chain: bool = False
    list_files: Callable[[Path], list[Path]] = lambda path: [path]


def _build_nifti_reader(read: Callable[..., Any], is_match: Callable[[Any], bool], **options: Any) -> TransformReader:
    """Return the reader of the NIfTI files whose nibabel image satisfies `is_match`."""
    return TransformReader(
        read=read, suffixes=_NIFTI_SUFFIXES, is_match=lambda path: is_match(nifti.open_file(path)), **options
    )


def _build_itk_reader(read_records: Callable[[Path], Any], **options: Any) -> TransformReader:
    return TransformReader(read=partial(itk.read_transforms, read_records=read_records), **options)


def _read_itk_field(read_field: Callable[[Path], Dense], path: Path) -> TransformWithGrids:
    field = read_field(path)
    return TransformWithGrids(field, None, field.grid, str(path))


def _read_ras_matrix(path: Path) -> TransformWithGrids:
    return TransformWithGrids(Affine(text_matrix.read_matrix(path)), None, None, str(path))


def _read_external_transform(path: Path) -> Transform:
    """Read the ITK file or the field that an elastix parameter file names."""
    if select_reader(path) is _ELASTIX_READER:
        raise ValueError("it names a parameter file as its field")
    return read_transform(path).transform


_ELASTIX_READER = TransformReader(
    read=partial(elastix.read_parameter_file, read_external=_read_external_transform),
    is_match=elastix.is_parameter_file,
    list_files=elastix.list_linked_files,
)

# The first reader that matches is used.
_READERS = [
    TransformReader(
        read=fsl.read_matrix_directory,
        is_match=lambda path: bool(fsl.list_matrix_files(path)),
        conventions=("fsl",),
        needs_grids=True,
        is_directory=True,
        list_files=fsl.list_matrix_files,
    ),
    _build_nifti_reader(fsl.read_warp, fsl.is_warp, conventions=("fsl",), needs_grids=True),
    _build_nifti_reader(freesurfer.read_nifti_warp, freesurfer.is_nifti_warp, conventions=("ras",)),
    _build_nifti_reader(spm.read_deformation, spm.is_deformation, conventions=("spm",)),
    _build_nifti_reader(niftyreg.read_transform, niftyreg.is_transform),
    _build_nifti_reader(
        voxel_displacement.read_field,
        voxel_displacement.is_marked_field,
        conventions=_VOXEL_CONVENTIONS,
        needs_grids=True,
    ),
    _build_nifti_reader(partial(_read_itk_field, itk.read_field), itk.is_field, conventions=("itk",)),
    TransformReader(
        read=partial(_read_itk_field, itk.read_field_image), suffixes=(*nrrd.SUFFIXES, *metaimage.SUFFIXES)
    ),
    TransformReader(read=freesurfer.read_mgh_warp, suffixes=mgh.SUFFIXES),
    TransformReader(
        read=partial(freesurfer.read_mgh_warp, is_ras_field=True), suffixes=mgh.SUFFIXES, conventions=("ras",)
    ),
    TransformReader(read=voxel_displacement.read_field, suffixes=npz.SUFFIXES, needs_grids=True),
    TransformReader(read=lta.read_lta, suffixes=(".lta",)),
    TransformReader(
        read=fsl.read_affine, is_match=lambda path: has_suffix(path, ".fsl"), conventions=("fsl",), needs_grids=True
    ),
    TransformReader(read=_read_ras_matrix, is_match=lambda path: False, conventions=("ras",)),
    _build_itk_reader(itk_records.read_hdf5_records, is_match=itk_records.is_hdf5_file, may_be_chain=True),
    _build_itk_reader(itk_records.read_matlab_records, is_match=itk_records.is_matlab_file, may_be_chain=True),
    _build_itk_reader(itk_records.read_text_records, is_match=itk_records.is_text_file),
    _ELASTIX_READER,
]
_CONVENTIONS = {convention for reader in _READERS for convention in reader.conventions}


@dataclass(frozen=True)
class TransformSpec:
    """A transform argument such as `inv:ras:matrix.txt`, split into its path and the meaning of its prefixes."""

    path: Path
    is_inverted: bool = False
    convention: str | None = None  # Such as "fsl" or "ras"

    @property
    def prefix(self) -> str:
        """The prefixes in canonical form, such as `inv:ras:`."""
        return "inv:" * self.is_inverted + (f"{self.convention}:" if self.convention else "")


def parse_transform_spec(argument: PathLike) -> TransformSpec:
    """Split the prefixes from `argument`, unless they are part of an existing file's name. The path may not exist."""
    text = os.fspath(argument)
    is_inverted = False
    convention = None
    while (
        not path_exists(text) and ":" in text and (prefix := text.partition(":")[0].lower()) in {"inv", *_CONVENTIONS}
    ):
        text = text.partition(":")[2]
        if prefix == "inv":
            is_inverted = not is_inverted
        else:
            convention = prefix
    return TransformSpec(to_path(text), is_inverted, convention)


def find_reader(path: Path, convention: str | None = None) -> TransformReader | None:
    """Return the reader that `convention` selects for `path`, else the one that recognises it, else None."""
    candidates = [
        reader for reader in _READERS if reader.is_directory == path.is_dir() and has_suffix(path, reader.suffixes)
    ]
    selected = next((reader for reader in candidates if convention in reader.conventions), None)
    return selected or next((reader for reader in candidates if reader.is_match(path)), None)


def select_reader(path: Path, convention: str | None = None) -> TransformReader:
    """Return the result of `find_reader`, or raise an `InputError` that says why there is none."""
    if reader := find_reader(path, convention):
        return reader
    if has_suffix(path, _NIFTI_SUFFIXES) and not path.is_dir():
        if fields.count_components(nifti.open_file(path)) not in (2, 3):
            raise InputError(
                f"{path}: is not an ITK displacement field, which has shape (X, Y, Z, 1, 3). Give a transform or, "
                f"for a field in voxels with its components first, write voxelmorph:{path}."
            )
        raise InputError(
            f"{path}: its header does not state the convention of its vectors. Write fsl:{path} for FSL's, or use "
            "the prefix voxelmorph: or learn2reg: for voxels, spm: for RAS positions, and ras: or itk: for RAS or "
            "LPS displacements."
        )
    if not text_matrix.read_first_bytes(path):
        raise InputError(f"{path}: is empty. Copy or export it again.")
    if text_matrix.is_matrix_file(path):
        raise InputError(
            f"{path}: is a bare 4×4 matrix, whose convention differs between tools. "
            f"Write fsl:{path} for FLIRT's, or ras:{path} for greedy's or NiftyReg's."
        )
    raise InputError(
        f"{path}: is not in a transform format that voxwarp reads. Give a result directory, or convert it with "
        "its own tool to a matrix or a field of ITK, FSL, FreeSurfer, elastix, SPM or NiftyReg."
    )


def read_transform(
    path: Path, convention: str | None = None, source: Grid | None = None, target: Grid | None = None
) -> TransformWithGrids:
    """Read a transform of another tool.

    Args:
        convention: The prefix of a file that does not state its convention, such as "fsl".
        source: The moving grid, which FSL's transforms and fields in voxels need.
        target: The fixed grid, which they may need too.
    """
    reader = select_reader(path, convention)
    try:
        with np.errstate(all="ignore"):  # The readers check their results for values that are not finite.
            return reader.read(path, source, target) if reader.needs_grids else reader.read(path)
    except ArgumentError as error:
        raise InputError(f"{path}: is corrupt: its grid or matrix is invalid. Export it again.") from error
