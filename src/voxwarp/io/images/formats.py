"""The table of image formats, which decides the reader of every file and the writer of every output."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from voxwarp.errors import InputError
from voxwarp.io.files import has_suffix, translate_parse_errors
from voxwarp.io.images import dicom, metaimage, mgh, nifti, nifti_header, npz, nrrd, png_jpeg, tiff
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.images.stored import Components, StoredImage, VolumeStream

_SIGNATURE_BYTES = 132  # DICOM's signature is the one that ends last.

Writer = Callable[[VolumeStream, Path], None]


@dataclass(frozen=True)
class _InputFormat:
    name: str
    suffixes: tuple[str, ...]
    open_file: Callable[[Path, ReadOptions], StoredImage]
    signatures: tuple[bytes, ...] = ()  # A file with one of these has this format, whatever its suffix is.
    signature_offset: int = 0

    def matches(self, path: Path, first_bytes: bytes) -> bool:
        if self.signatures:
            return first_bytes.startswith(self.signatures, self.signature_offset)
        return has_suffix(path, self.suffixes)


@dataclass(frozen=True)
class _OutputFormat:
    suffixes: tuple[str, ...]
    write_file: Writer
    components: tuple[Components, ...]  # Those whose meaning the format keeps


# The first match decides, so the raw voxels of an .img file are never mistaken for a short signature.
_INPUT_FORMATS = (
    _InputFormat("DICOM", dicom.SUFFIXES, dicom.open_path, (dicom.SIGNATURE,), dicom.SIGNATURE_OFFSET),
    _InputFormat("NIfTI, MGZ, Analyze", nifti.SUFFIXES, nifti.open_image),
    _InputFormat("MHA", metaimage.SUFFIXES, metaimage.open_image),
    _InputFormat("NPZ", npz.SUFFIXES, npz.open_image),
    _InputFormat("NRRD", nrrd.SUFFIXES, nrrd.open_image, (nrrd.SIGNATURE,)),
    _InputFormat("TIFF", tiff.SUFFIXES, tiff.open_image, tiff.SIGNATURES),
    _InputFormat("PNG, JPEG", png_jpeg.SUFFIXES, png_jpeg.open_image, png_jpeg.SIGNATURES),
)
_ITK_COMPONENTS: tuple[Components, ...] = ("volumes", "colors", "vector", "lps_vector", "lps_tensor")
_OUTPUT_FORMATS = (
    _OutputFormat(nifti.SINGLE_FILE_SUFFIXES, nifti.write_file, ("volumes", *nifti_header.INTENT_CODES)),
    _OutputFormat(mgh.SUFFIXES, mgh.write_file, ("volumes",)),
    _OutputFormat((".nrrd",), nrrd.write_file, _ITK_COMPONENTS),
    _OutputFormat((".mha",), metaimage.write_file, _ITK_COMPONENTS),
    _OutputFormat((".png",), png_jpeg.write_png, ("volumes", "colors")),
    _OutputFormat(tiff.SUFFIXES, tiff.write_file, ("volumes", "colors")),
)
# An .img file holds only the voxels of a .hdr file, so it does not count as another image.
_IMAGE_SUFFIXES = [suffix for row in _INPUT_FORMATS for suffix in row.suffixes if not suffix.startswith(".img")]


def get_image_stem(path: Path) -> str | None:
    """Return the name of `path` without its image suffix, or None if it has none or is the .img file of a pair."""
    name = path.name
    lowercase_name = name.lower()
    return next((name[: -len(suffix)] for suffix in _IMAGE_SUFFIXES if lowercase_name.endswith(suffix)), None)


def open_path(path: Path, options: ReadOptions) -> StoredImage:
    """Open a DICOM directory, or a file by its signature, or else by its suffix."""
    if path.is_dir():
        return dicom.open_path(path, options)
    with translate_parse_errors(path, "an image"), path.open("rb") as file:
        first_bytes = file.read(_SIGNATURE_BYTES)
    matches = [row for row in _INPUT_FORMATS if row.matches(path, first_bytes)]
    matches += [row for row in _INPUT_FORMATS if has_suffix(path, row.suffixes)]
    if not matches:
        names = ", ".join(row.name for row in _INPUT_FORMATS)
        raise InputError(f"{path}: is not an image file that voxwarp reads. Give one of {names}.")
    return matches[0].open_file(path, options)


def select_writer(path: Path, components: Components = "volumes") -> Writer:
    """Return the writer for the suffix of `path`, or raise `InputError` if there is none that holds `components`."""
    candidates = [row for row in _OUTPUT_FORMATS if components in row.components]
    for row in candidates:
        if has_suffix(path, row.suffixes):
            return row.write_file
    content = "" if components == "volumes" else " with these colours, vectors or tensors"
    supported = ", ".join(suffix for row in candidates for suffix in row.suffixes)
    raise InputError(f"{path.name}: unsupported suffix for an output image{content}. Use {supported}.")
