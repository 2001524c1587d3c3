"""Validation of the arguments of the public API, before any computation starts."""

import itertools
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import ArgumentError

_MAX_REPR_LENGTH = 60


def require_type(name: str, value: object, expected_type: Any, description: str) -> None:
    """Raise `ArgumentError` unless `value` is an `expected_type`, which `description` names for the message."""
    if not isinstance(value, expected_type):
        raise ArgumentError(f"{name}: got {type(value).__name__}. Give {description}.")


def require_choice(name: str, value: object, choices: object) -> None:
    """Raise `ArgumentError` unless `value` is one of the strings of the `Literal` type `choices`."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise ArgumentError(f"{name}: {format_value(value)} is not known. Choose from {', '.join(get_args(choices))}.")


def require_flags(**flags: object) -> None:
    """Raise `ArgumentError` unless each keyword's value is a boolean, 0 or 1. The string "False" would be true."""
    for name, value in flags.items():
        if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
            raise ArgumentError(f"{name}: {format_value(value)} is not a boolean. Give True or False.")


def require_callable(name: str, value: object) -> None:
    """Raise `ArgumentError` unless `value` can be called."""
    if not callable(value):
        raise ArgumentError(f"{name}: got {type(value).__name__}. Give a function.")


def require_run_options(overwrite: object, progress: object) -> None:
    """Validate the options that all commands on many images have."""
    require_flags(overwrite=overwrite)
    require_callable("progress", progress)


def to_pair(name: str, value: Any, description: str) -> tuple[Any, Any]:
    """Return the two items of an iterable, or raise `ArgumentError` if it has another length or an item is None."""
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    is_iterable = isinstance(value, Iterable) and not is_scalar
    items = tuple(itertools.islice(value, 3)) if is_iterable else ()
    if len(items) != 2 or any(item is None for item in items):
        raise ArgumentError(f"{name}: expected two items, got {format_value(value)}. Give {description}.")
    return items[0], items[1]


def to_positive_float(name: str, value: object, description: str) -> float:
    """Return `value` as a Python float, or raise `ArgumentError` unless it is a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{name}: {format_value(value)} is not a positive number. Give {description}.")
    return float(value)


def to_real_array(name: str, value: Any) -> NDArray[Any]:
    """Return an array, a nested sequence or a tensor on any device as a NumPy array. It may share memory."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16.
            value = value.float()
    try:
        array = np.asanyarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name}: is not a regular array of numbers. Give rows of equal length.") from error
    if array.dtype.kind not in "biuf":
        content = f"{array.dtype} values" if array.ndim else type(value).__name__
        raise ArgumentError(f"{name}: got {content}. Give an array of real numbers.")
    return array


def format_value(value: object) -> str:
    """Return `repr(value)` if it is one short line, and otherwise the name of its type."""
    text = repr(value)
    return text if len(text) <= _MAX_REPR_LENGTH and "\n" not in text else type(value).__name__
