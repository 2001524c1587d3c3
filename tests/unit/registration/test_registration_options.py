"""The public functions take their registration options from the one declaration."""

import dataclasses
import inspect
from typing import get_args

import pytest

import voxwarp
from voxwarp import ArgumentError
from voxwarp.optimization.regularizer import GAUSSIAN_REGULARIZER
from voxwarp.registration.config import RegistrationConfig
from voxwarp.similarity.lncc import LNCC

OPTIONS = {option.name: option for option in dataclasses.fields(RegistrationConfig)}
UNSUPPORTED_OPTIONS = {
    "register": set(),
    "register_tensors": {"same_subject", "restrict", "volume", "spacing", "series"},
    "batch": {"regularizer"},
    "template": {"regularizer", "transform", "refine", "same_subject", "restrict"},
    "segment": {"regularizer", "transform", "refine", "same_subject", "restrict"},
}


@pytest.mark.parametrize("function_name", UNSUPPORTED_OPTIONS)
def test_signature_lists_the_supported_options_with_their_defaults(function_name):
    parameters = inspect.signature(getattr(voxwarp, function_name)).parameters
    actual = {name: parameter.default for name, parameter in parameters.items() if name in OPTIONS}
    assert actual == {name: OPTIONS[name].default for name in OPTIONS.keys() - UNSUPPORTED_OPTIONS[function_name]}


@pytest.mark.parametrize("function_name", UNSUPPORTED_OPTIONS)
def test_docstring_describes_the_supported_options(function_name):
    docstring = " ".join(getattr(voxwarp, function_name).__doc__.split())
    described = {name for name, option in OPTIONS.items() if f"{name}: {get_args(option.type)[1]}" in docstring}
    assert described == OPTIONS.keys() - UNSUPPORTED_OPTIONS[function_name]


@pytest.mark.parametrize("function_name", UNSUPPORTED_OPTIONS)
def test_misspelled_keyword_gets_a_suggestion(function_name):
    with pytest.raises(ArgumentError, match=rf"^smothness: .* of {function_name}\(\)\. Did you mean smoothness\?$"):
        getattr(voxwarp, function_name)("a", "b", smothness=2)


def test_unknown_keyword_refers_to_the_help():
    with pytest.raises(ArgumentError, match=r"See help\(voxwarp\.register\)"):
        voxwarp.register("a", "b", xyz=2)


@pytest.mark.parametrize(
    ("function_name", "keyword", "value"),
    [
        ("template", "transform", "rigid"),
        ("register_tensors", "volume", 0),
        *((name, "regularizer", GAUSSIAN_REGULARIZER) for name in ("batch", "template", "segment")),
        *((name, "metric", LNCC) for name in ("batch", "template", "segment")),
    ],
)
def test_option_that_only_register_supports_is_rejected(function_name, keyword, value):
    with pytest.raises(ArgumentError, match=rf"^{keyword}: .*{function_name}\(\).* or call register\(\)\.$"):
        getattr(voxwarp, function_name)("a", "b", **{keyword: value})


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"transform": "rigid", "aligned": True}, "`aligned=True` skips that stage"),
        ({"transform": "affine", "model": "brain", "refine": False}, "applies to a deformation"),
        ({"refine": False}, "Add `model`"),
        ({"refine": 0}, "Add `model`"),
        ({"same_subject": True, "model": "brain"}, "not symmetric"),
        ({"smoothness": 101}, "out of range"),
    ],
)
def test_invalid_options_are_rejected(options, expected_message):
    with pytest.raises(ArgumentError, match=expected_message):
        RegistrationConfig(**options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "affine"),
        ({"aligned": True}, None),
        ({"transform": "rigid"}, "rigid"),
        ({"same_subject": True}, "rigid"),
        ({"same_subject": True, "transform": "affine"}, "affine"),
    ],
)
def test_options_determine_the_linear_transform_type(options, expected):
    assert RegistrationConfig(**options).linear_transform_type == expected
