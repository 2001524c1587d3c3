"""The mapping between Python names and the keys in model files."""

import json

import safetensors.numpy
from numpy.testing import assert_equal

import voxwarp
from voxwarp.io.bundled import BUNDLED_MODELS
from voxwarp.models.serialization import read_tensors, serialize_model


def test_serialized_tensors_equal_those_of_the_released_file():
    expected = safetensors.numpy.load_file(BUNDLED_MODELS["brain"])
    assert_equal(serialize_model(voxwarp.load_model("brain"))[0], expected)


def test_serialized_header_has_every_key_of_the_released_file():
    expected = read_tensors(BUNDLED_MODELS["brain"])[1]
    actual = json.loads(json.dumps(serialize_model(voxwarp.load_model("brain"))[1]))  # Tuples are stored as lists.
    assert actual.keys() == expected.keys()
    for key in ("architecture", "refinement", "organ", "grid", "training"):
        assert actual[key].items() >= expected[key].items()
