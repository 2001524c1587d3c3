"""The command line mirrors the Python API, and is the only package that names flags."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import typer

import voxwarp
from voxwarp.cli import app
from voxwarp.cli.keywords import translate_keywords
from voxwarp.errors import KEYWORD_PATTERN
from voxwarp.registration.config import RegistrationConfig

PACKAGE_DIRECTORY = Path(voxwarp.__file__).parent
LIBRARY_PATHS = [
    path
    for pattern in ("*.py", "*.html")
    for path in PACKAGE_DIRECTORY.rglob(pattern)
    if not path.is_relative_to(PACKAGE_DIRECTORY / "cli")
]
COMMANDS = typer.main.get_command(app).commands
PARAMETERS = [parameter for command in COMMANDS.values() for parameter in command.params]
FLAGS = {name for parameter in PARAMETERS for name in (*parameter.opts, *parameter.secondary_opts) if "--" in name}
ARGUMENT_NAMES = {parameter.metavar.rstrip(".") for parameter in PARAMETERS if parameter.param_type_name == "argument"}
OPTION_NAMES = {option.name for option in dataclasses.fields(RegistrationConfig)}
REGISTRATION_COMMANDS = ["register", "batch", "template", "segment"]


def find_literal_choices(annotation):
    """Return the strings of an annotation that is a `Literal`, or an `Annotated` or a union that has one."""
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal:
            return get_args(member)
    return None


def get_option_parameters(command_name):
    """Return the registration options of a command and of its Python function, by name."""
    (command,) = (command.callback for command in app.registered_commands if command.name == command_name)
    flags = inspect.signature(command).parameters
    parameters = inspect.signature(getattr(voxwarp, command_name)).parameters
    return (
        {name: flags[name] for name in flags.keys() & OPTION_NAMES},
        {name: parameters[name] for name in parameters.keys() & OPTION_NAMES - {"regularizer"}},
    )


def list_message_strings(path):
    """Return the string literals of a module, except for docstrings and annotations."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    annotations = {child for node in nodes if isinstance(node, ast.AnnAssign) for child in ast.walk(node.annotation)}
    constants = {node for node in nodes if isinstance(node, ast.Constant)} - docstrings - annotations
    return [node.value for node in constants if isinstance(node.value, str)]


@pytest.mark.parametrize("command_name", REGISTRATION_COMMANDS)
def test_flags_have_the_names_and_defaults_of_the_python_options(command_name):
    flags, parameters = get_option_parameters(command_name)
    expected = {name: parameter.default for name, parameter in parameters.items()}
    assert {name: flag.default for name, flag in flags.items()} == expected


@pytest.mark.parametrize("command_name", REGISTRATION_COMMANDS)
def test_flags_have_the_choices_of_the_python_options(command_name):
    flags, parameters = get_option_parameters(command_name)
    for name in parameters.keys() - {"volume"}:  # It is "mean" or any index.
        assert find_literal_choices(flags[name].annotation) == find_literal_choices(parameters[name].annotation), name
    assert "mind" in find_literal_choices(flags["metric"].annotation)


def test_no_source_file_outside_the_cli_names_a_flag():
    occurrences = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}: {flag}"
        for path in LIBRARY_PATHS
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", path.read_text("utf-8"))
        if flag in FLAGS
    ]
    assert {"--overwrite", "--no-refine"} <= FLAGS
    assert occurrences == []


def test_every_keyword_in_a_message_has_a_flag_or_an_argument():
    spellings = {
        (path.name, match[0]): translate_keywords(match[0]).split()[0]
        for path in LIBRARY_PATHS
        if path.suffix == ".py"
        for message in list_message_strings(path)
        for match in KEYWORD_PATTERN.finditer(message)
    }
    assert "--overwrite" in spellings.values()
    assert [key for key, spelling in spellings.items() if spelling not in FLAGS | ARGUMENT_NAMES] == []


@pytest.mark.parametrize(("text", "expected"), [("2", 2), ("MEAN", "mean")])
def test_volume_flag_is_parsed(run_cli, monkeypatch, tmp_path, text, expected):
    def reject_options(*_images, volume, **_options):
        raise voxwarp.InputError(repr(volume))

    monkeypatch.setattr(voxwarp, "register", reject_options)
    assert run_cli("register", "a", "b", "-o", tmp_path / "result", "--volume", text)[2] == f"error: {expected!r}\n"
