"""Parsing of DICOM headers, up to their pixel data.

pydicom takes 0.5 ms for a header. Those of one series differ only in the values of a few elements, so pydicom parses
one as a template, and the others are compared with it: the bytes between the varying values must be equal.
"""

import io
import mmap
import os
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydicom.filereader import data_element_generator
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from voxwarp.io.images.dicom import SIGNATURE, SIGNATURE_OFFSET, SUFFIXES
from voxwarp.io.images.dicom.attributes import Attributes, get_tag

_META_GROUP = 0x0002
_FIRST_GROUPS = (b"\x02\0", b"\x08\0")  # Of a file without a preamble
_IMPLICIT_PIXEL_VRS = {
    get_tag("PixelData"): "OW",
    get_tag("FloatPixelData"): "OF",
    get_tag("DoubleFloatPixelData"): "OD",
}
_MAX_TEMPLATE_COUNT = 4  # Files with different elements may alternate, as magnitude and phase images do.
_READ_MARGIN_BYTES = 2**12  # A header may be this much longer than its template.


@dataclass(slots=True)
class FileHeader:
    """The attributes of one file, and the location of its pixel data."""

    path: str
    attributes: Attributes
    pixel_offset: int | None  # In `DataSet.content`. None if the file has no pixel data.
    stream_bytes: int
    pixel_vr: str  # The value representation of the pixel data


@dataclass(frozen=True)
class _Template:
    """A header with the varying values removed."""

    # The constant bytes before a varying element's length field, that field's size and byte order, and the element's
    # tag if its value is needed
    segments: list[tuple[bytes, int, Literal["little", "big"], int | None]]
    last_bytes: bytes
    header: FileHeader

    def match_file(self, path: str, content: bytes, file_bytes: int) -> FileHeader | None:
        """Return the header of a file that starts with `content`, or None if it differs from this template."""
        attributes = self.header.attributes
        values = attributes.values.copy()
        position = 0
        for constant_bytes, length_size, byte_order, tag in self.segments:
            if not content.startswith(constant_bytes, position):
                return None
            start = position + len(constant_bytes) + length_size
            position = start + int.from_bytes(content[start - length_size : start], byte_order)
            if tag:
                values[tag] = content[start:position]
        if not content.startswith(self.last_bytes, position):
            return None
        attributes = Attributes(values, attributes.is_implicit, attributes.is_little_endian)
        return FileHeader(path, attributes, position + len(self.last_bytes), file_bytes, self.header.pixel_vr)


class HeaderReader:
    """Reads the attributes `keywords` of any number of files."""

    def __init__(self, keywords: Collection[str]) -> None:
        self._tags = frozenset(map(get_tag, keywords))
        self._templates: deque[_Template] = deque(maxlen=_MAX_TEMPLATE_COUNT)
        self._previous_values: dict[int, list[bytes]] = {}  # Of the last parsed file, at any depth
        self._varying_tags: set[int] = set()
        self._read_bytes = _READ_MARGIN_BYTES

    def read_header(self, path: str) -> FileHeader | None:
        """Return the header of `path`, or None if neither its content nor its suffix is that of a DICOM file."""
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (A Path for each file would cost 10% more time.)
            content = file.read(self._read_bytes)
            file_bytes = os.fstat(file.fileno()).st_size
        for template in self._templates:
            if header := template.match_file(path, content, file_bytes):
                return header
        is_dicom = content.startswith(SIGNATURE, SIGNATURE_OFFSET) or path.lower().endswith(SUFFIXES)
        if not is_dicom and not (content.startswith(_FIRST_GROUPS) and b"1.2.840.10008." in content):
            return None
        return self._parse_file(path)

    def _parse_file(self, path: str) -> FileHeader:
        data_set = DataSet.read(path)
        values = {int(element.tag): element.value for element in data_set.elements if element.tag in self._tags}
        header = FileHeader(
            path,
            Attributes(values, data_set.is_implicit, data_set.is_little_endian),
            data_set.pixel_offset,
            len(data_set.content),
            data_set.pixel_vr,
        )
        has_only_raw_values = all(isinstance(value, bytes | None) for value in values.values())
        if header.pixel_offset and has_only_raw_values and isinstance(data_set.content, mmap.mmap):
            self._add_template(header, data_set)
        return header

    def _add_template(self, header: FileHeader, data_set: "DataSet") -> None:
        leaves = list(_iterate_leaves(data_set.elements))
        values: dict[int, list[bytes]] = {}
        for leaf in leaves:
            values.setdefault(int(leaf.tag), []).append(leaf.value)
        self._varying_tags.update(tag for tag in values if self._previous_values.get(tag, values[tag]) != values[tag])
        self._previous_values = values
        top_level_ids = set(map(id, data_set.elements))
        segments = []
        position = 0
        for leaf in sorted(leaves, key=lambda leaf: leaf.value_tell):
            if leaf.tag in self._varying_tags:
                length_size = 4 if leaf.VR is None or leaf.VR in EXPLICIT_VR_LENGTH_32 else 2
                byte_order: Any = "little" if leaf.is_little_endian else "big"
                tag = int(leaf.tag) if leaf.tag in self._tags and id(leaf) in top_level_ids else None
                segments.append(
                    (data_set.content[position : leaf.value_tell - length_size], length_size, byte_order, tag)
                )
                position = leaf.value_tell + leaf.length
        self._templates.appendleft(_Template(segments, data_set.content[position : header.pixel_offset], header))
        self._read_bytes = max(template.header.pixel_offset or 0 for template in self._templates) + _READ_MARGIN_BYTES


def _iterate_leaves(elements: Iterable[Any]) -> Iterator[Any]:
    """Yield the elements that have a length field and raw bytes, also from within sequences of undefined length."""
    for element in elements:
        if element.is_raw:
            if element.length == len(element.value or b""):
                yield element
        elif element.VR == "SQ":
            for item in element.value:
                yield from _iterate_leaves(item.values())


@dataclass(frozen=True)
class DataSet:
    """The top-level elements of a file, as pydicom parses them, from its meta information up to its pixel data."""

    content: mmap.mmap | bytes  # The file, or its inflated data set
    elements: list[Any]
    is_implicit: bool
    is_little_endian: bool
    pixel_offset: int | None
    pixel_vr: str

    @classmethod
    def read(cls, path: str) -> "DataSet":
        """Parse `path`. It is mapped into memory, so that a false length cannot make a read allocate that much."""
        with Path(path).open("rb") as file:
            content: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        stream = content
        if content[SIGNATURE_OFFSET : SIGNATURE_OFFSET + len(SIGNATURE)] == SIGNATURE:
            stream.seek(SIGNATURE_OFFSET + len(SIGNATURE))
        elements: list[Any] = []
        if content[stream.tell() : stream.tell() + 2] == _FIRST_GROUPS[0]:
            is_implicit = _is_implicit(content, stream.tell())
            elements += data_element_generator(stream, is_implicit, True, lambda tag, *_: tag.group != _META_GROUP)
        meta = Attributes({int(element.tag): element.value for element in elements}, False, True)
        syntax = meta.get_text("TransferSyntaxUID")
        if syntax == DeflatedExplicitVRLittleEndian:
            content = zlib.decompress(stream.read(), -zlib.MAX_WBITS)
            stream = io.BytesIO(content)
        is_implicit = _is_implicit(content, stream.tell())
        is_little_endian = syntax != ExplicitVRBigEndian
        pixel_elements = []

        def is_pixel_data(tag: int, vr: str | None, _length: int) -> bool:
            if tag in _IMPLICIT_PIXEL_VRS:
                pixel_elements.append((stream.tell(), vr or _IMPLICIT_PIXEL_VRS[tag]))
            return bool(pixel_elements)

        elements += data_element_generator(stream, is_implicit, is_little_endian, is_pixel_data)
        pixel_offset, pixel_vr = pixel_elements[0] if pixel_elements else (None, "")
        if pixel_offset is None:
            _require_no_image(Attributes({int(element.tag): element.value for element in elements}, False, True))
        return cls(content, elements, is_implicit, is_little_endian, pixel_offset, pixel_vr)


def _is_implicit(content: Any, position: int) -> bool:
    """Return whether the element at `position` has no value representation. Some files declare the wrong syntax."""
    representation = content[position + 4 : position + 6]
    return not (representation.isalpha() and representation.isupper())


def _require_no_image(attributes: Attributes) -> None:
    """Raise `EOFError` unless the storage class of a file without pixel data is one that needs none."""
    class_uid = attributes.get_text("SOPClassUID") or attributes.get_text("MediaStorageSOPClassUID")
    if not class_uid or "Image Storage" in UID(class_uid, validation_mode=0).name:
        raise EOFError("it ends before its pixel data")
