"""ITK's three containers of transforms: text, MATLAB version 4 and HDF5. Each is a list of the same records.

SimpleITK is not used for these, since it reads only the first record of a list, and allocates any declared size.
"""

import math
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.io.limits import require_enough_data, require_within_limit
from voxwarp.io.tables import read_text
from voxwarp.io.transforms.text_matrix import read_first_bytes
from voxwarp.kernels.backend import FloatArray

# The type code, row count, column count, imaginary flag and name length of a MATLAB variable
_MATLAB_HEADER = struct.Struct("<5I")
_MATLAB_FLOAT64 = 0
_MATLAB_DTYPES: dict[int, np.dtype[Any]] = {_MATLAB_FLOAT64: np.dtype("<f8"), 10: np.dtype("<f4")}
_HDF5_SIGNATURE = b"\x89HDF"
# In HDF5's global heap, a reference is a length, an address and an index. An object starts with its index and size.
_HEAP_REFERENCE = struct.Struct("<IQI")
_HEAP_OBJECT_HEADER = struct.Struct("<H6xQ")
_HEAP_HEADER_BYTES = 16
_MAX_HEAP_OBJECTS = 2**16
_MAX_TYPE_NAME_BYTES = 256
_TYPE_NAME = re.compile(r"([A-Za-z]\w*?)_(?:double|float)_(\d)_\d(?:_(\d))?", re.ASCII)
_TEXT_FIELD = re.compile(r"^[ \t]*(Transform|Parameters|FixedParameters)[ \t]*:(.*)", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Record:
    """One transform as ITK serialises it."""

    class_name: str  # Such as AffineTransform
    ndim: int
    parameters: FloatArray
    fixed_parameters: FloatArray
    spline_order: int = 3

    @classmethod
    def from_type_name(cls, type_name: str, parameters: Any = (), fixed_parameters: Any = ()) -> "Record":
        """Return the record of a name such as AffineTransform_double_3_3. A suffix is the order of a B-spline."""
        match = _TYPE_NAME.fullmatch(type_name.strip())
        if match is None:
            raise ValueError("the type of a transform is invalid")
        return cls(match[1], int(match[2]), np.ravel(parameters), np.ravel(fixed_parameters), int(match[3] or 3))

    @property
    def type_name(self) -> str:
        """The name under which ITK stores the record in double precision."""
        return f"{self.class_name}_double_{self.ndim}_{self.ndim}"


def is_text_file(path: Path) -> bool:
    """Return whether `path` starts as ITK's text files do."""
    return bool(re.search(rb"#Insight Transform File|^\s*Transform\s*:", read_first_bytes(path), re.MULTILINE))


def is_matlab_file(path: Path) -> bool:
    """Return whether `path` is a binary .mat file without the text header of MATLAB's version 5 and later."""
    return path.suffix.lower() == ".mat" and b"\0" in read_first_bytes(path, _MATLAB_HEADER.size)


def is_hdf5_file(path: Path) -> bool:
    """Return whether `path` has HDF5's signature, and is not an X5 file."""
    return read_first_bytes(path).startswith(_HDF5_SIGNATURE) and path.suffix.lower() != ".x5"


def read_text_records(path: Path) -> list[Record]:
    """Return the records of a .tfm or .txt file."""
    entries: list[dict[str, str]] = []
    for key, value in _TEXT_FIELD.findall(read_text(path)):
        if key == "Transform":
            entries.append({})
        if not entries or key in entries[-1]:
            raise ValueError(f"a line of {key} belongs to no transform")
        entries[-1][key] = value
    return [
        Record.from_type_name(
            entry["Transform"],
            *(np.array(entry.get(key, "").split(), float) for key in ("Parameters", "FixedParameters")),
        )
        for entry in entries
    ]


def read_matlab_records(path: Path) -> list[Record]:
    """Return the records of a .mat file, each of which is two variables."""
    content = path.read_bytes()
    variables = []
    offset = 0
    while offset < len(content):
        type_code, row_count, column_count, is_complex, name_length = _MATLAB_HEADER.unpack_from(content, offset)
        if type_code not in _MATLAB_DTYPES or column_count != 1 or is_complex:
            raise ValueError("it does not hold vectors of numbers")
        name_offset = offset + _MATLAB_HEADER.size
        data_offset = name_offset + name_length
        offset = data_offset + row_count * _MATLAB_DTYPES[type_code].itemsize
        require_enough_data(offset, len(content), path)
        name = content[name_offset:data_offset].rstrip(b"\0").decode("latin-1")
        variables.append((name, np.frombuffer(content, _MATLAB_DTYPES[type_code], row_count, data_offset)))
    return [
        Record.from_type_name(name, parameters, fixed_parameters)
        for (name, parameters), (_, fixed_parameters) in zip(variables[::2], variables[1::2], strict=True)
    ]


def read_hdf5_records(path: Path) -> list[Record]:
    """Return the records of an .h5 file."""
    import h5py

    def read_dataset(group: Any, name: str) -> Any:
        dataset = group.get(f"Transform{name}", group.get(f"Tranform{name}"))  # ITK 4 misspelt two of the names.
        if dataset is None:
            return ()
        if dataset.external or dataset.is_virtual:
            raise ValueError("its data is stored in another file")
        require_within_limit((dataset.size // 3,), str(path))
        require_enough_data(dataset.nbytes, dataset.id.get_storage_size(), path, compressed=bool(dataset.compression))
        require_enough_data(dataset.id.get_storage_size(), path.stat().st_size, path)
        if dataset.dtype.kind == "O":
            return _read_heap_string(dataset, path)
        if dataset.chunks:  # HDF5 would fill the chunks that were never written.
            stored_count = dataset.id.get_num_chunks() * math.prod(dataset.chunks)
            require_enough_data(dataset.nbytes, stored_count * dataset.dtype.itemsize, path)
        return dataset[()]

    with h5py.File(path) as file:
        groups = [file["TransformGroup"][key] for key in sorted(file["TransformGroup"], key=int)]
        return [
            Record.from_type_name(
                np.ravel(read_dataset(group, "Type"))[0].decode(),
                read_dataset(group, "Parameters"),
                read_dataset(group, "FixedParameters"),
            )
            for group in groups
        ]


def _read_heap_string(dataset: Any, path: Path) -> bytes:
    """Return the first variable-length string of `dataset`. The HDF5 library can loop for ever on a corrupt heap."""
    if dataset.id.get_offset() is None:
        raise ValueError("a string is not stored contiguously")
    with path.open("rb") as file:
        file.seek(dataset.id.get_offset())
        length, heap_address, expected_index = _HEAP_REFERENCE.unpack(file.read(_HEAP_REFERENCE.size))
        file.seek(heap_address + _HEAP_HEADER_BYTES)
        for _ in range(_MAX_HEAP_OBJECTS):
            index, size = _HEAP_OBJECT_HEADER.unpack(file.read(_HEAP_OBJECT_HEADER.size))
            if index == expected_index:
                return file.read(min(length, _MAX_TYPE_NAME_BYTES))
            file.seek(size + -size % 8, os.SEEK_CUR)
    raise ValueError("a string is missing from its heap")


def write_records(records: Sequence[Record], path: Path) -> None:
    """Write `records` in the container that the suffix of `path` names: .mat, .h5, or otherwise text."""
    {".mat": _write_matlab, ".h5": _write_hdf5}.get(path.suffix.lower(), _write_text)(records, path)


def _write_text(records: Sequence[Record], path: Path) -> None:
    lines = ["#Insight Transform File V1.0"]
    for index, record in enumerate(records):
        lines += [
            f"#Transform {index}",
            f"Transform: {record.type_name}",
            f"Parameters: {' '.join(map(repr, record.parameters.tolist()))}",
            f"FixedParameters: {' '.join(map(repr, record.fixed_parameters.tolist()))}",
        ]
    path.write_text("\n".join(lines) + "\n")


def _write_matlab(records: Sequence[Record], path: Path) -> None:
    """`scipy.io.savemat` writes this format too, but takes 0.2 s to import."""
    with path.open("wb") as file:
        for record in records:
            for name, vector in ((record.type_name, record.parameters), ("fixed", record.fixed_parameters)):
                encoded_name = f"{name}\0".encode()
                file.write(_MATLAB_HEADER.pack(_MATLAB_FLOAT64, len(vector), 1, 0, len(encoded_name)) + encoded_name)
                file.write(vector.astype("<f8").tobytes())


def _write_hdf5(records: Sequence[Record], path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        for index, record in enumerate(records):
            group = file.create_group(f"TransformGroup/{index}")
            group.create_dataset("TransformType", data=[record.type_name], dtype=h5py.string_dtype("ascii"))
            group.create_dataset("TransformFixedParameters", data=record.fixed_parameters)
            group.create_dataset("TransformParameters", data=record.parameters, compression="gzip", compression_opts=1)
