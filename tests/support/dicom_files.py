"""Writers of DICOM files, through pydicom. Geometry is in LPS mm, and pixels are indexed (row, column)."""

import struct

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from scipy.spatial.transform import Rotation

DIRECTIONS = Rotation.from_rotvec([10, -20, 30], degrees=True).as_matrix()
AXES = DIRECTIONS * [0.5, 0.8, 2]  # The steps of one column, one row and one slice
ORIGIN = np.array([-12.5, 30.25, 7])
VOLUMES = np.random.default_rng(0).integers(1, 4000, (3, 4, 6, 8), np.uint16)  # (volume, slice, row, column)


def build_item(**attributes):
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def format_decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def get_position(slice_index, axes=AXES):
    return format_decimals(ORIGIN + axes[:, 2] * slice_index)


def get_plane_attributes(axes=AXES):
    spacing = np.linalg.norm(axes[:, :2], axis=0)
    return {
        "ImageOrientationPatient": format_decimals((axes[:, :2] / spacing).T),
        "PixelSpacing": format_decimals(spacing[::-1]),
    }


def build_data_set(pixels, syntax=uid.ExplicitVRLittleEndian, **attributes):
    """Return an MR image of (row, column) or (frame, row, column) `pixels`, unless `attributes` say otherwise."""
    bit_count = 8 * pixels.itemsize
    defaults = {
        "SOPClassUID": uid.MRImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "Modality": "MR",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": "1.2.3.1",
        "SeriesNumber": 1,
        "Manufacturer": "SIEMENS",
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": bit_count,
        "BitsStored": bit_count,
        "HighBit": bit_count - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.astype(pixels.dtype.newbyteorder("><"[syntax.is_little_endian])).tobytes(),
        **({"NumberOfFrames": len(pixels)} if pixels.ndim == 3 else {}),
    }
    data_set = build_item(**defaults | attributes)
    data_set.file_meta = FileMetaDataset()
    data_set.file_meta.TransferSyntaxUID = syntax
    return data_set


def save_data_set(data_set, path):
    path.parent.mkdir(exist_ok=True)
    data_set.save_as(path, enforce_file_format=True)
    return path


def write_series(directory, volumes=VOLUMES[:1], axes=AXES, number=1, edit=None, **attributes):
    """Write a file without a suffix for each slice, under names that are not in order.

    `edit(data_set, index)` may change each before it is saved.
    """
    for index, pixels in enumerate(volumes.reshape(-1, *volumes.shape[2:])):
        geometry = get_plane_attributes(axes) | {"ImagePositionPatient": get_position(index % volumes.shape[1], axes)}
        identity = {"SeriesInstanceUID": f"1.2.3.{number}", "SeriesNumber": number, "InstanceNumber": index + 1}
        data_set = build_data_set(pixels, **geometry | identity | attributes)
        if edit:
            edit(data_set, index)
        save_data_set(data_set, directory / f"IM{number}_{index * 7 % 11}_{index}")
    return directory


def build_enhanced(frames, slice_indices, frame_groups, **attributes):
    """Return an enhanced MR image. `frame_groups` has the other functional groups of each frame."""
    plane = get_plane_attributes()
    measures = build_item(PixelSpacing=plane.pop("PixelSpacing"), SliceThickness=2, SpacingBetweenSlices=2)
    shared_groups = build_item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[build_item(**plane)])
    per_frame_groups = [
        build_item(
            PlanePositionSequence=[build_item(ImagePositionPatient=get_position(slice_index))],
            **{keyword: [build_item(**values)] for keyword, values in groups.items()},
        )
        for slice_index, groups in zip(slice_indices, frame_groups, strict=True)
    ]
    return build_data_set(
        frames,
        **{"SOPClassUID": uid.EnhancedMRImageStorage} | attributes,
        SharedFunctionalGroupsSequence=[shared_groups],
        PerFrameFunctionalGroupsSequence=per_frame_groups,
    )


def build_csa_header(fields):
    content = b"SV10\4\3\2\1" + struct.pack("<2i", len(fields), 77)
    for name, values in fields.items():
        content += struct.pack("<64si4s3i", name.encode(), len(values), b"FD", 4, len(values), 77)
        for text in (f"{value} \0".encode() for value in values):
            content += struct.pack("<4i", len(text), len(text), 77, len(text)) + text + bytes(-len(text) % 4)
    return content


def write_mosaics(directory, volumes, axes):
    """Write `volumes` of three or four slices as Siemens mosaics of 2×2 tiles."""
    _, slice_count, row_count, column_count = volumes.shape
    csa_header = build_csa_header({"NumberOfImagesInMosaic": [slice_count], "SliceNormalVector": axes[:, 2] / 2})
    for index, volume in enumerate(volumes):
        tiles = [*volume, np.zeros_like(volume[0])]
        data_set = build_data_set(
            np.block([tiles[:2], tiles[2:4]]),
            **get_plane_attributes(axes),
            ImagePositionPatient=format_decimals(ORIGIN - axes[:, :2] @ [column_count, row_count] / 2),
            ImageType=["ORIGINAL", "PRIMARY", "M", "ND", "MOSAIC"],
            SpacingBetweenSlices=2,
            SliceThickness=1.5,
            InstanceNumber=index + 1,
            AcquisitionNumber=index + 1,
            RepetitionTime=2000,
        )
        data_set.private_block(0x0029, "SIEMENS CSA HEADER", create=True).add_new(0x10, "OB", csa_header)
        save_data_set(data_set, directory / f"{index}.IMA")
    return directory
