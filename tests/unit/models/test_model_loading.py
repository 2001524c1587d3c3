"""`load_model` rejects invalid sources and files, and imports no more than it needs."""

import numpy as np
import pytest
import torch
from released import FIXTURE_DIRECTORY

from voxwarp import InputError, load_model
from voxwarp.models.serialization import read_tensors, write_tensors

MODEL_PATH = FIXTURE_DIRECTORY / "project/models/pyramid.safetensors"


@pytest.mark.parametrize("source", [None, 3, torch.nn.Identity(), b"brain"], ids=lambda source: type(source).__name__)
def test_source_that_is_not_a_path_is_rejected(source):
    with pytest.raises(InputError, match=f"got {type(source).__name__}"):
        load_model(source)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"architecture": {"ndim": 2, "widths": [10**6]}}, "corrupt"),
        ({"training": None}, "corrupt"),
        ({"brightness": float("nan")}, "corrupt"),
        ({"brightness": 0}, "corrupt"),
        ({"reference_affine": None}, "corrupt"),
    ],
    ids=str,
)
def test_newer_or_invalid_header_is_rejected(tmp_path, change, expected):
    tensors, header = read_tensors(MODEL_PATH)
    write_tensors(path := tmp_path / "model.safetensors", tensors, header | change)
    with pytest.raises(InputError, match=rf"model\.safetensors: .*{expected}"):
        load_model(path)


def test_reference_of_another_dimension_is_rejected(tmp_path):
    tensors, header = read_tensors(MODEL_PATH)
    write_tensors(
        path := tmp_path / "model.safetensors", tensors | {"reference": np.arange(210.0).reshape(5, 6, 7)}, header
    )
    with pytest.raises(InputError, match="its reference"):
        load_model(path)
