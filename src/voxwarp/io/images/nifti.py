"""The voxels of NIfTI-1, NIfTI-2, MGZ and Analyze files, through nibabel. `nifti_header` has their geometry.

A parameter `file` is a nibabel image, whose voxels may still be on disk.
"""

import io
import math
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, igzip_threaded
from nibabel import imageglobals
from nibabel.spatialimages import SpatialImage
from nibabel.volumeutils import apply_read_scaling
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.io.files import capture_log_records, has_suffix, translate_parse_errors
from voxwarp.io.images import nifti_header
from voxwarp.io.images.conversion import ReadOptions, require_image_shape
from voxwarp.io.images.raw_data import write_arrays
from voxwarp.io.images.stored import StoredImage, VolumeStream
from voxwarp.io.limits import MAX_UNVERIFIED_BYTES, require_enough_data
from voxwarp.io.stored_gzip import StoredGzipWriter, is_compressible
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray
from voxwarp.runtime.threads import get_thread_count

SINGLE_FILE_SUFFIXES = (".nii", ".nii.gz")
SUFFIXES = (*SINGLE_FILE_SUFFIXES, ".mgz", ".mgh", ".hdr", ".img", ".hdr.gz", ".img.gz")

_CHUNK_BYTES = 2**17
_MAX_FOOTER_BYTES = 2**20  # MGZ has a footer after its voxels.
_COMPRESSION_LEVEL = 1
_MAX_SINGLE_THREAD_VOXELS = 10**6  # Compressing these takes less time than starting and stopping threads.


def open_image(path: Path, options: ReadOptions) -> StoredImage:
    """Open a NIfTI, MGZ or Analyze image."""
    return convert_image(open_file(path), str(path))


def convert_image(file: Any, default_name: str) -> StoredImage:
    """Return the `StoredImage` of a nibabel image. Of a series, only one volume is in memory at a time."""
    name = file.get_filename() or default_name
    grid = nifti_header.read_grid(file, name)
    layout = nifti_header.read_layout(file, name)
    return StoredImage(
        name=name,
        grid=grid,
        read_arrays=partial(read_volumes, file, name),
        layout=layout,
        header_info=nifti_header.read_header_info(file),
        is_itk_compatible=layout.volume_count == 1 and nifti_header.is_itk_compatible(file),
    )


def open_file(path: Path) -> Any:
    """Return the nibabel image of `path`. Only its header is read, and nibabel's log of its errors is dropped."""
    with translate_parse_errors(path, "a NIfTI, MGZ or Analyze image"), capture_log_records(imageglobals.logger):
        is_compressed_pair = has_suffix(path, (".hdr.gz", ".img.gz"))
        try:
            file = _load_compressed_pair(path) if is_compressed_pair else nib.load(path, mmap=False)
        except MemoryError:  # nibabel allocates the size that an extension declares.
            raise ValueError("a header extension declares more data than the file holds") from None
    if not isinstance(file, SpatialImage):
        raise InputError(f"{path}: holds no voxel grid. Give a 2-D or 3-D image.")
    return file


def _load_compressed_pair(path: Path) -> Any:
    """Load a .hdr.gz and .img.gz pair. On Python 3.14, nibabel prints a traceback if it opens a missing .gz file."""
    file_map = nib.Spm2AnalyzeImage.filespec_to_file_map(path)
    Path(file_map["header"].filename).stat()  # Raises if the header is missing.
    if Path(file_map["mat"].filename).exists() or not _is_analyze(path):
        return nib.load(path, mmap=False)
    file_map["mat"].fileobj = io.BytesIO()  # SPM's optional matrix file
    return nib.Spm2AnalyzeImage.from_file_map(file_map, mmap=False)


def _is_analyze(path: Path) -> bool:
    return not any(image_class.path_maybe_image(path)[0] for image_class in (nib.Nifti1Pair, nib.Nifti2Pair))


def read_data(file: Any, name: str) -> NDArray[Any]:
    """Return all voxels, scaled by the header's slope and intercept."""
    require_image_shape(file.shape, name)
    (data,) = _read_blocks(file, name, file.shape)
    return data


def read_volumes(file: Any, name: str, indices: range) -> Iterator[NDArray[Any]]:
    """Yield the scaled (X, Y, Z) volumes with the consecutive `indices`. Each channel of an RGB type is a volume."""
    selection = slice(indices.start, indices.stop)
    if channel_names := file.dataobj.dtype.names:
        colors = read_data(file, name)
        return (colors[channel_name].copy("F") for channel_name in channel_names[selection])
    return _read_blocks(file, name, file.shape[:3], selection)


def read_vectors(file: Any, name: str) -> FloatArray:
    """Return all voxels as float32, with the axes reversed. Values beyond the range of float32 become infinite."""
    with np.errstate(over="ignore"):
        return cpu.to_device(read_data(file, name).T)


def _read_blocks(
    file: Any, name: str, block_shape: tuple[int, ...], selection: slice = slice(None)
) -> Iterator[NDArray[Any]]:
    """Yield the voxels in blocks of `block_shape`, in file order. `selection` is a contiguous range of blocks.

    A compressed file is always read to its end, where its checksum is.
    """
    proxy = file.dataobj
    block_size = math.prod(map(int, block_shape))
    block_count = math.prod(map(int, file.shape)) // max(block_size, 1)
    is_on_disk = nib.is_proxy(proxy) and isinstance(getattr(proxy, "file_like", None), str)
    if not is_on_disk:
        blocks = np.asanyarray(proxy).reshape((*block_shape, block_count), order="F")
        yield from np.moveaxis(blocks, -1, 0)[selection]
        return
    path = Path(proxy.file_like)
    is_compressed = has_suffix(path, (".gz", ".mgz"))
    block_bytes = block_size * proxy.dtype.itemsize
    expected_bytes = proxy.offset + block_count * block_bytes
    open_stream = igzip.open if is_compressed else open
    with translate_parse_errors(path, "a complete image"), open_stream(path, "rb") as stream:
        require_enough_data(expected_bytes, path.stat().st_size, name, is_compressed)
        if is_compressed and block_bytes > MAX_UNVERIFIED_BYTES:
            require_enough_data(expected_bytes, _measure_decompressed_size(path, expected_bytes), name)
        block_indices = range(block_count)[selection]
        stream.seek(proxy.offset + block_indices.start * block_bytes)
        for _ in block_indices:
            block = _read_bytes(stream, block_bytes).view(proxy.dtype).reshape(block_shape, order="F")
            yield block if block.dtype.names else apply_read_scaling(block, proxy.slope, proxy.inter)
        if is_compressed:
            while stream.read(_CHUNK_BYTES):  # gzip verifies its checksum only at the end.
                pass
            require_enough_data(expected_bytes, stream.tell(), name)


def _read_bytes(stream: Any, byte_count: int) -> NDArray[np.uint8]:
    """Read exactly `byte_count` bytes in chunks, because gzip makes a temporary copy of all that one call reads."""
    buffer = np.empty(byte_count, np.uint8)
    chunks = (buffer[start : start + _CHUNK_BYTES].data for start in range(0, byte_count, _CHUNK_BYTES))
    if sum(map(stream.readinto, chunks)) < byte_count:
        raise EOFError("the data is truncated")
    return buffer


def _measure_decompressed_size(path: Path, expected_bytes: int) -> int:
    """Return `expected_bytes` if gzip's trailer confirms it, and otherwise the size that decompressing gives.

    The trailer holds the size modulo 2³², and only that of the last member of a file with several.
    """
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        trailer_bytes = int.from_bytes(file.read(), "little")
    if (trailer_bytes - expected_bytes) % 2**32 < _MAX_FOOTER_BYTES:
        return expected_bytes
    with igzip.open(path) as stream:
        return sum(map(len, iter(lambda: stream.read(_CHUNK_BYTES), b"")))


def build_nibabel_image(volumes: VolumeStream) -> Any:
    """Return `volumes` as a nibabel NIfTI image. That of a single volume shares its data."""
    header = nifti_header.build_layout_header(volumes)
    data = volumes.first_volume.data
    if volumes.layout.volume_count > 1:
        data = np.empty(header.get_data_shape(), header.get_data_dtype(), order="F")
        for target, block in zip(
            data.T.reshape(-1, *volumes.grid.array_shape), _iterate_blocks(volumes, header), strict=True
        ):
            target[...] = block
    image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    return image_class(data, volumes.grid.affine, header)


def write_file(volumes: VolumeStream, path: Path) -> None:
    """Write `volumes` as a .nii or .nii.gz file."""
    header = nifti_header.build_layout_header(volumes)
    planes = (plane for block in _iterate_blocks(volumes, header) for plane in block)
    is_series = volumes.layout.volume_count > 1
    write_blocks(path, header, planes, compress=not is_series or is_compressible(volumes.first_volume.array[0]))


def _iterate_blocks(volumes: VolumeStream, header: Any) -> Iterable[NDArray[Any]]:
    """Return the (Z, Y, X) arrays that a file with `header` stores."""
    dtype = header.get_data_dtype()
    return [volumes.interleave_arrays().view(dtype)[..., 0]] if dtype.names else volumes.iterate_arrays()


def write_blocks(path: Path, header: Any, blocks: Iterable[NDArray[Any]], compress: bool = True) -> None:
    """Write `header`, and then `blocks` in C order, whose concatenation must be the voxels in NIfTI's order."""
    header.set_data_offset(header.single_vox_offset + int(header.extensions.get_sizeondisk()))
    header_buffer = io.BytesIO()  # nibabel needs a stream that can tell its position.
    header.write_to(header_buffer)
    with _open_output_stream(path, math.prod(header.get_data_shape()), compress) as stream:
        stream.write(header_buffer.getvalue())
        write_arrays(stream, blocks, header.get_data_dtype())


def _open_output_stream(path: Path, voxel_count: int, compress: bool) -> Any:
    if not has_suffix(path, ".gz"):
        return path.open("wb")
    if not compress:
        return StoredGzipWriter(path)
    thread_count = get_thread_count()
    if thread_count == 1 or voxel_count <= _MAX_SINGLE_THREAD_VOXELS:
        thread_count = 0  # isal then compresses in the calling thread.
    return igzip_threaded.open(path, "wb", _COMPRESSION_LEVEL, threads=thread_count)
