"""The values of DICOM attributes, converted from the raw elements that pydicom parses.

pydicom's `Dataset` takes 20 µs to convert and validate a value, which is too slow for a series of thousands of files.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydicom import charset, datadict
from pydicom.values import convert_SQ

_STRUCT_CODES = {"US": "H", "UL": "I", "FL": "f", "FD": "d"}  # By value representation. Other numbers are text.
_PADDING = b" \0"


@cache
def get_tag(keyword: str) -> int:
    """Return the tag of the attribute `keyword`."""
    return datadict.keyword_dict[keyword]


@cache
def _get_tag_and_struct_code(keyword: str) -> tuple[int, str | None]:
    return get_tag(keyword), _STRUCT_CODES.get(datadict.dictionary_VR(keyword))


@dataclass(slots=True)
class Attributes:
    """A data set. An attribute that is absent and one that is empty are alike."""

    values: dict[int, Any]  # By tag: bytes, or pydicom's `Sequence` for a sequence of undefined length
    is_implicit: bool
    is_little_endian: bool

    def get_text(self, keyword: str) -> str:
        """Return an ASCII value without its padding."""
        return (self.values.get(get_tag(keyword)) or b"").strip(_PADDING).decode("ascii", "replace")

    def decode_text(self, keyword: str) -> str:
        """Return a value in the character set of the data set, as one printable line."""
        encodings = charset.convert_encodings(self.get_text("SpecificCharacterSet").split("\\"))
        text = charset.decode_bytes(self.values.get(get_tag(keyword)) or b"", encodings, set())
        return "".join(filter(str.isprintable, text)).strip()

    def get_numbers(self, keyword: str) -> tuple[float, ...]:
        """Return the values of a numeric attribute."""
        tag, code = _get_tag_and_struct_code(keyword)
        if not (value := self.values.get(tag)):
            return ()
        if code:
            return struct.unpack(f"{'><'[self.is_little_endian]}{len(value) // struct.calcsize(code)}{code}", value)
        value = value.strip(_PADDING + b"\\")
        return tuple(map(float, value.split(b"\\"))) if value else ()

    def get_number(self, keyword: str, default: float = 0) -> float:
        """Return the first value of a numeric attribute."""
        numbers = self.get_numbers(keyword) if get_tag(keyword) in self.values else ()
        return numbers[0] if numbers else default

    def list_items(self, keyword: str) -> list["Attributes"]:
        """Return the items of a sequence."""
        items = self.values.get(get_tag(keyword)) or ()
        if isinstance(items, bytes):
            items = convert_SQ(items, self.is_implicit, self.is_little_endian)
        return [
            Attributes({int(tag): raw.value for tag, raw in item.items()}, self.is_implicit, self.is_little_endian)
            for item in items
        ]

    def merge_items(self, parent: "Attributes", keywords: Iterable[str]) -> "Attributes":
        """Return these attributes, overridden by those of the first item of each sequence `keywords` of `parent`."""
        values = self.values.copy()
        for keyword in keywords:
            for item in parent.list_items(keyword)[:1]:
                values |= item.values
        return Attributes(values, self.is_implicit, self.is_little_endian)
