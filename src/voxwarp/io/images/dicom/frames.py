"""The 2-D frames of DICOM files: classic, enhanced multi-frame, RT dose and nuclear medicine."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images.dicom import pixels
from voxwarp.io.images.dicom.attributes import Attributes, get_tag
from voxwarp.io.images.dicom.headers import FileHeader, HeaderReader
from voxwarp.io.images.dicom.pixels import PixelFormat
from voxwarp.kernels.backend import FloatArray

# The images at one position are sorted into volumes by these attributes, in this order of precedence.
_ORDER_KEYWORDS = (
    *("EchoTime", "EffectiveEchoTime", "TemporalPositionIdentifier", "TemporalPositionIndex"),
    *("AcquisitionNumber", "FrameReferenceTime", "InstanceNumber", "TriggerTime"),
)
_FORMAT_KEYWORDS = (
    *pixels.KEYWORDS,
    *("SeriesInstanceUID", "ImageType", "FrameType", "ImageOrientationPatient", "PixelSpacing", "ImagerPixelSpacing"),
)
_FORMAT_TAGS = tuple(map(get_tag, _FORMAT_KEYWORDS))
_KEYWORDS = (
    *_FORMAT_KEYWORDS,
    *_ORDER_KEYWORDS,
    *("SpecificCharacterSet", "SeriesNumber", "SeriesDescription", "ProtocolName", "Modality", "SOPInstanceUID"),
    *("ImagePositionPatient", "SpacingBetweenSlices", "SliceThickness", "GridFrameOffsetVector", "SliceVector"),
    *("RescaleSlope", "RescaleIntercept", "DoseGridScaling", "ModalityLUTSequence"),
    *("AcquisitionTime", "RepetitionTime", "FrameTime", "SegmentationType", "MaximumFractionalValue"),
    *("NumberOfFrames", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    "DetectorInformationSequence",
)
# The functional groups of an enhanced file that hold any of the attributes in use (PS3.3 C.7.6.16)
_FUNCTIONAL_GROUPS = (
    *("PixelMeasuresSequence", "PlanePositionSequence", "PlaneOrientationSequence", "FrameContentSequence"),
    *("PixelValueTransformationSequence", "SegmentIdentificationSequence", "CTImageFrameTypeSequence"),
    *("MRImageFrameTypeSequence", "MREchoSequence", "MRTimingAndRelatedParametersSequence"),
)
_AXIAL_ORIENTATION = (1, 0, 0, 0, 1, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameFormat:
    """The properties that the frames of a series usually share."""

    series_uid: str
    image_types: frozenset[str]
    pixel_format: PixelFormat
    has_orientation: bool
    directions: FloatArray  # (3, 2) in LPS: of increasing column index, and of increasing row index
    spacing_mm: FloatArray  # Along those two

    @classmethod
    def from_attributes(cls, header: FileHeader, attributes: Attributes) -> "FrameFormat":
        """Return the format of a frame of the file `header`."""
        orientation = attributes.get_numbers("ImageOrientationPatient")
        spacing = attributes.get_numbers("PixelSpacing") or attributes.get_numbers("ImagerPixelSpacing")
        image_type = attributes.get_text("FrameType") or attributes.get_text("ImageType")
        directions = np.reshape(orientation if any(orientation) else _AXIAL_ORIENTATION, (2, 3)).T.astype(float)
        if not np.allclose(directions.T @ directions, np.eye(2), atol=0.01):
            raise ValueError(f"ImageOrientationPatient {orientation} is not two perpendicular unit vectors")
        return cls(
            series_uid=attributes.get_text("SeriesInstanceUID"),
            image_types=frozenset(map(str.strip, image_type.split("\\"))),
            pixel_format=PixelFormat.from_header(header),
            has_orientation=any(orientation),
            directions=directions,
            spacing_mm=np.broadcast_to(spacing[::-1] if any(spacing) else 1.0, 2),  # The rows' spacing comes first.
        )

    @property
    def normal(self) -> FloatArray:
        """The unit normal that makes the axes right-handed."""
        normal = np.cross(*self.directions.T)
        return normal / np.linalg.norm(normal)


@dataclass(slots=True)
class Frame:
    """One 2-D image of a file."""

    header: FileHeader
    index: int
    attributes: Attributes  # Those of the file, overridden by the frame's functional groups
    format: FrameFormat
    position: tuple[float, ...]  # Of the first pixel, in LPS mm

    def get_order_key(self) -> tuple[Any, ...]:
        """Return the key that sorts the frames at one position by their volume."""
        attributes = self.attributes
        numbers = map(attributes.get_number, _ORDER_KEYWORDS)
        return (
            *numbers,
            attributes.get_text("AcquisitionTime"),
            attributes.get_numbers("DimensionIndexValues"),
            self.index,
        )

    def get_rescaling(self) -> tuple[float, float]:
        """Return the slope and the intercept that convert the stored values."""
        attributes = self.attributes
        if pixels.has_modality_lut(attributes):
            return 1, 0
        slope = attributes.get_number("DoseGridScaling") or attributes.get_number("RescaleSlope") or 1
        return slope, attributes.get_number("RescaleIntercept")


def read_frames(path: Path) -> list[Frame]:
    """Return the frames of a file, or of the DICOM files directly in a directory. Copies of a file count once."""
    paths = [str(path)]
    if path.is_dir():
        with os.scandir(path) as entries:
            paths = sorted(entry.path for entry in entries if entry.is_file() and not entry.name.startswith("."))
    reader = HeaderReader(_KEYWORDS)
    formats: dict[tuple[Any, ...], FrameFormat] = {}
    frames: list[Frame] = []
    seen_values = set()
    for file_path in paths:
        with translate_parse_errors(file_path, "a DICOM image"):
            header = reader.read_header(file_path)
            if header is None or header.pixel_offset is None:
                continue
            values = tuple(value for value in header.attributes.values.values() if value and isinstance(value, bytes))
            if values not in seen_values or not header.attributes.get_text("SOPInstanceUID"):
                frames += _iterate_frames(header, formats)
            seen_values.add(values)
    return frames


def _iterate_frames(header: FileHeader, formats: dict[tuple[Any, ...], FrameFormat]) -> Iterator[Frame]:
    """Yield the frames of a file. `formats` caches each `FrameFormat` by the raw values that determine it."""
    frame_count = int(header.attributes.get_number("NumberOfFrames")) or 1
    if frame_count < 0:
        raise ValueError("NumberOfFrames is negative")
    offsets_mm = None
    for index, attributes in enumerate(_iterate_frame_attributes(header.attributes, frame_count)):
        key = (header.pixel_vr, *map(attributes.values.get, _FORMAT_TAGS))
        frame_format = formats.get(key) or formats.setdefault(key, FrameFormat.from_attributes(header, attributes))
        position = attributes.get_numbers("ImagePositionPatient") or (0, 0, 0)
        if len(position) != 3:
            raise ValueError("ImagePositionPatient does not have three values")
        if index == 0:
            frame_format.pixel_format.require_frames(header, frame_count)
            if frame_count > 1 and get_tag("PerFrameFunctionalGroupsSequence") not in attributes.values:
                offsets_mm = _compute_frame_offsets(attributes, frame_count)[:, None] * frame_format.normal
        if offsets_mm is not None:
            position = tuple(position + offsets_mm[index])
        yield Frame(header, index, attributes, frame_format, position)


def _iterate_frame_attributes(attributes: Attributes, frame_count: int) -> Iterator[Attributes]:
    if get_tag("NumberOfFrames") in attributes.values:
        attributes = attributes.merge_items(attributes, ["DetectorInformationSequence"])  # Of nuclear medicine
        for shared_groups in attributes.list_items("SharedFunctionalGroupsSequence")[:1]:
            attributes = attributes.merge_items(shared_groups, _FUNCTIONAL_GROUPS)
        if frame_groups := attributes.list_items("PerFrameFunctionalGroupsSequence"):
            if len(frame_groups) != frame_count:
                raise ValueError(f"it has {frame_count} frames, but functional groups for {len(frame_groups)}")
            return (attributes.merge_items(groups, _FUNCTIONAL_GROUPS) for groups in frame_groups)
    return (attributes for _ in range(frame_count))


def _compute_frame_offsets(attributes: Attributes, frame_count: int) -> FloatArray:
    """Return the distance of each frame from the first, along the normal. It is 0 for the frames of a time series."""
    if offsets := attributes.get_numbers("GridFrameOffsetVector"):  # RT dose. They are relative, or z coordinates.
        return np.subtract(offsets, offsets[0]).reshape(frame_count)
    slice_numbers = attributes.get_numbers("SliceVector")
    if not slice_numbers and attributes.get_number("FrameTime"):
        return np.zeros(frame_count)
    indices = np.subtract(slice_numbers, 1).reshape(frame_count) if slice_numbers else np.arange(frame_count)
    return indices * (attributes.get_number("SpacingBetweenSlices") or attributes.get_number("SliceThickness"))
