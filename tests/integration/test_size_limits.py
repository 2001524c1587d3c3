"""A file whose header declares too much data is rejected before that memory is allocated."""

import gzip
import io
import json
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import nibabel as nib
import numpy as np
import pytest
import tifffile
from dicom_files import VOLUMES, build_data_set, save_data_set
from pydicom.encaps import encapsulate
from pydicom.uid import JPEG2000, ExplicitVRLittleEndian

# It opens each file with 512 MB of free address space, and prints each error.
READER_SCRIPT = """
import resource, sys
import psutil, SimpleITK
from voxwarp import InputError, apply_to_points, load_model, load_result, read_image

limit_bytes = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
for name in sys.argv[1:]:
    try:
        if ".itk." in name:
            apply_to_points([0, 0, 0], name)
        elif name.endswith(".h5"):
            load_model(name)
        elif "." in name:
            read_image(name)
        else:
            load_result(name)
    except InputError as error:
        print(error)
"""
OVERSIZED = 30000  # Voxels along each axis, above the limit
LARGE = 1000  # Within the limit, but far more than the files hold
PADDING = np.random.default_rng(0).bytes(9_000_000)  # By its size alone, it could decompress to a `LARGE` image.


def write_image_files(directory, size):
    """Write an image of each format whose header declares `size`³ voxels."""
    nifti_header = nib.Nifti1Header()
    nifti_header.set_data_shape((size,) * 3)
    nifti_header.set_data_offset(352)
    nifti_header.set_sform(np.eye(4), 1)
    compressed_nifti = gzip.compress(nifti_header.binaryblock + PADDING, 1)
    sizes = f"{size} {size} {size}"
    contents = {
        "nii": nifti_header.binaryblock + PADDING,
        "nii.gz": compressed_nifti,
        "truncated.nii.gz": compressed_nifti[:-1000],
        "nrrd": f"NRRD0004\ntype: float\ndimension: 3\nsizes: {sizes}\nendian: little\nencoding: raw\n\n".encode(),
        "mha": f"NDims = 3\nDimSize = {sizes}\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n".encode() + PADDING,
    }
    contents["gz.nrrd"] = contents["nrrd"].replace(b"raw", b"gzip") + compressed_nifti
    contents["zlib.mha"] = b"CompressedData = True\n" + contents["mha"].removesuffix(PADDING) + compressed_nifti
    if size == LARGE:
        nifti_header.set_data_offset(2**31)
        contents["extension.nii"] = (
            nifti_header.binaryblock + struct.pack("=4B2i", 1, 0, 0, 0, 2**31 - 512, 4) + PADDING
        )
    for suffix, content in contents.items():
        (directory / f"{size}.{suffix}").write_bytes(content)
    npy_header = io.BytesIO()
    np.lib.format.write_array_header_1_0(npy_header, {"descr": "<f4", "fortran_order": False, "shape": (size,) * 3})
    with zipfile.ZipFile(directory / f"{size}.npz", "w") as archive:
        archive.writestr("vol.npy", npy_header.getvalue() + PADDING)


def write_2d_files(directory, size):
    """Write raster and DICOM images whose headers declare a square of about `size`³ pixels."""
    side = min(int(size**1.5), 2**16 - 1)
    data = zlib.compress(PADDING, 1)
    chunks = [b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0), b"IDAT" + data, b"IEND"]
    content = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    (directory / f"{size}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    for compression in ("none", "zlib"):
        pixels = np.frombuffer(PADDING, "u2").reshape(1000, -1)
        tifffile.imwrite(
            path := directory / f"{size}.{compression}.tif",
            pixels,
            compression=compression,
            metadata=None,
            rowsperstrip=1000,
        )
        with tifffile.TiffFile(path, mode="r+b") as file:
            for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                file.pages[0].tags[name].overwrite(side)
    for syntax in (ExplicitVRLittleEndian, JPEG2000):
        data_set = build_data_set(VOLUMES[0, 0], syntax, Rows=side, Columns=side, PixelData=encapsulate([bytes(99)]))
        save_data_set(data_set, directory / f"{size}.{syntax.keyword}.dcm")


def write_transform_files(directory, size):
    """Write ITK displacement fields, as HDF5 and as text, that declare `size`³ voxels."""
    transform_type = "DisplacementFieldTransform_double_3_3"
    fixed_parameters = [size] * 3 + [0, 0, 0, 1, 1, 1, *np.eye(3).ravel()]
    with h5py.File(directory / f"{size}.itk.h5", "w") as file:
        file.create_group("TransformGroup/0").update(
            TransformType=[transform_type], TransformFixedParameters=fixed_parameters, TransformParameters=np.zeros(9)
        )
    (directory / f"{size}.itk.tfm").write_text(
        f"Transform: {transform_type}\nParameters: 0\nFixedParameters: {' '.join(map(str, fixed_parameters))}\n"
    )


def write_keras_model(path, size):
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = ["layer"]
        file.create_group("layer").attrs["weight_names"] = ["kernel"]
        file["layer"].create_dataset("kernel", (size,) * 3, "f4", chunks=True)


def copy_result(source, directory, size):
    """Copy the result directory `source`, with a moving grid of `size`³ voxels."""
    summary_path = shutil.copytree(source, directory) / "summary.json"
    summary = json.loads(summary_path.read_text())
    summary["grids"]["moving"]["shape"] = [size] * 3
    summary_path.write_text(json.dumps(summary))


def get_expected_cause(name):
    if name.startswith(str(OVERSIZED)):
        return "the limit is"
    if "extension" in name:
        return "extension declares"
    return "ended before" if "truncated" in name else "truncated file"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_declared_sizes_are_rejected_before_allocation(saved_result, tmp_path):
    for size in (OVERSIZED, LARGE):
        write_image_files(tmp_path, size)
        write_2d_files(tmp_path, size)
        write_transform_files(tmp_path, size)
    write_keras_model(tmp_path / f"{LARGE}.h5", LARGE)
    (tmp_path / f"{LARGE}.itk.mat").write_bytes(struct.pack("<5i", 0, LARGE**3, 1, 0, 2) + b"a\0" + bytes(96))
    copy_result(saved_result, tmp_path / str(OVERSIZED), OVERSIZED)
    names = sorted(path.name for path in tmp_path.iterdir())
    process = subprocess.run(
        [sys.executable, "-c", READER_SCRIPT, *names], cwd=tmp_path, capture_output=True, errors="replace"
    )
    assert process.stderr == ""
    for name, message in zip(names, process.stdout.splitlines(), strict=True):
        assert message.startswith(name)
        assert get_expected_cause(name) in message
