"""The decorator that turns `**options` into documented, validated keyword parameters."""

import difflib
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import wraps
from typing import ParamSpec, TypeVar, get_args, get_type_hints

from voxwarp.errors import ArgumentError
from voxwarp.registration.config import MetricChoice, RegisterOptions, RegistrationConfig
from voxwarp.similarity.metric import SimilarityMetric

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_DOCSTRING_WIDTH = 112


def expand_options(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function whose last parameter is `**options: Unpack[...]` with a subset from `config.py`.

    The result lists each option in its signature and at the end of its docstring, and raises `ArgumentError` for any
    other keyword. `model` is an ordinary parameter of `function`, because its type depends on the function.
    """
    signature = inspect.signature(function)
    *parameters, options_parameter = signature.parameters.values()
    option_types = get_type_hints(get_args(options_parameter.annotation)[0])
    parameters += [
        inspect.Parameter(
            option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option_types[option.name]
        )
        for option in fields(RegistrationConfig)
        if option.name in option_types
    ]
    signature = signature.replace(parameters=parameters)

    @wraps(function)
    def call_function(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        _validate_keywords(function.__name__, keywords, signature.parameters)
        return function(*arguments, **keywords)

    call_function.__signature__ = signature  # type: ignore[attr-defined]
    call_function.__doc__ = f"{inspect.getdoc(function)}\n\n{_describe_options(signature.parameters)}"
    return call_function


def _validate_keywords(
    function_name: str, keywords: Mapping[str, object], parameters: Mapping[str, inspect.Parameter]
) -> None:
    for name in keywords:
        if name in parameters:
            continue
        if name in RegisterOptions.__optional_keys__:
            raise ArgumentError(f"{name}: is not supported by {function_name}(). Omit it, or call register().")
        matches = difflib.get_close_matches(name, parameters, n=1)
        remedy = f"Did you mean {matches[0]}?" if matches else f"See help(voxwarp.{function_name})."
        raise ArgumentError(f"{name}: is not a parameter of {function_name}(). {remedy}")
    if isinstance(keywords.get("metric"), SimilarityMetric) and parameters["metric"].annotation == MetricChoice:
        raise ArgumentError(
            f"metric: {function_name}() does not support a SimilarityMetric object. "
            f"Choose from {', '.join(get_args(MetricChoice))}, or call register()."
        )


def _describe_options(names: Collection[str]) -> str:
    """Return the docstring section that describes the options among `names`."""
    descriptions = [
        textwrap.fill(
            f"{option.name}: {get_args(option.type)[1]}",
            _DOCSTRING_WIDTH,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for option in fields(RegistrationConfig)
        if option.name in names
    ]
    return "\n".join(["Keyword Args:", *descriptions])
