"""Write docs/api.md from the public signatures and docstrings: `python docs/generate_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path
from types import ModuleType

import torch

import voxwarp
import voxwarp.nn

PAGE_PATH = Path(__file__).with_name("api.md")

_INTRODUCTION = """# API reference

This page is generated from the docstrings by `python docs/generate_api.py`. [The Python guide](python.md) has examples.
Names that are not listed here are internal, and may change in any release."""

# The supported methods and properties of each class. Others are public only to the rest of the package.
_CLASS_MEMBERS = {
    "Affine": ("inverse",),
    "Dense": ("from_displacement", "displacement"),
    "Grid": ("spacing", "directions", "to_world", "to_voxels"),
    "Image": ("shape", "affine"),
    "Registration": ("verdict", "typed_summary", "inverse", "apply", "save"),
    "Regularizer": ("smooth_update", "smooth_field"),
    "SimilarityMetric": ("compute_loss_and_gradient", "prepare_level"),
    "Study": ("failed", "template"),
    "Transform": ("__call__", "on"),
}
_FUNCTIONAL_NAMES = (
    "compose",
    "diffusion",
    "integrate",
    "label_dice",
    "local_cc",
    "mse",
    "resize_field",
    "soft_dice",
    "warp",
)
_SECTION_PATTERN = re.compile(r"^(Args|Keyword Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
_LINE_WIDTH = 100


def escape_markdown(text: str) -> str:
    """Return `text` with the characters escaped that Markdown would interpret outside code spans."""
    return re.sub(r"`[^`]*`|([*<])", lambda match: f"\\{match[1]}" if match[1] else match[0], text)


def format_section(match: re.Match[str]) -> str:
    """Return one section of a Google-style docstring as a paragraph or, if it has named entries, as a list."""
    title = match[1]
    body = textwrap.dedent(match[2]).strip()
    if title == "Returns":
        return f"**Returns:** {' '.join(body.split())}\n"
    entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body))
    return f"**{title}:**\n\n" + "".join(f"- `{name}`: {description}\n" for name, _, description in entries)


def format_docstring(value: object) -> str:
    """Return the docstring of `value` as Markdown. An inherited one, such as PyTorch's for `forward`, is not used."""
    return _SECTION_PATTERN.sub(format_section, escape_markdown(inspect.cleandoc(value.__doc__ or "")))


def format_parameter(parameter: inspect.Parameter) -> str:
    """Return the name and the default of `parameter`. A default that is not a literal is shown as an ellipsis."""
    if parameter.default is parameter.empty:
        return str(parameter.replace(annotation=parameter.empty))
    is_literal = isinstance(parameter.default, str | int | float | tuple | None)
    return f"{parameter.name}={repr(parameter.default) if is_literal else '...'}"


def format_signature(name: str, function: object) -> str:
    """Return the call signature of `function`, without annotations and private parameters."""
    if inspect.isclass(function) and function.__init__ is torch.nn.Module.__init__:
        return f"{name}()"  # The inherited constructor declares `*args`, but accepts none.
    arguments = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        arguments.append(format_parameter(parameter))
    return f"{name}({', '.join(arguments)})"


def format_member(owner: type, name: str) -> str:
    """Return the Markdown for one method or property of `owner`."""
    member = getattr(owner, name)
    heading = format_signature(name, member) if inspect.isroutine(member) else name
    return f"#### `{heading}`\n\n{format_docstring(member)}"


def format_entry(module: ModuleType, name: str) -> str:
    """Return the Markdown for one exported name: its signature, its docstring and its supported members."""
    value = getattr(module, name)
    parts = [f"### `{module.__name__}.{name}`"]
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    if is_exception or (inspect.isclass(value) and value.__base__.__name__ in voxwarp.__all__):
        parts.append(f"A subclass of `{value.__base__.__name__}`.")
    if not (is_exception or inspect.isabstract(value)):
        signature = format_signature(name, value)
        parts.append(f"```text\n{textwrap.fill(signature, _LINE_WIDTH, subsequent_indent='    ')}\n```")
    parts.append(format_docstring(value))
    member_names = ("forward",) if hasattr(value, "forward") else _CLASS_MEMBERS.get(name, ())
    parts += [format_member(value, member_name) for member_name in member_names]
    return "\n\n".join(part.strip() for part in parts)


def format_module(module: ModuleType, names: list[str] | tuple[str, ...]) -> str:
    """Return the Markdown for `names` in `module`: an index, then the functions, then the classes."""
    names = [name for name in names if not inspect.ismodule(getattr(module, name))]
    names.sort(key=lambda name: (name[0].isupper(), name))
    anchor_prefix = module.__name__.replace(".", "")
    index = ", ".join(f"[`{name}`](#{anchor_prefix}{name.lower()})" for name in names)
    return "\n\n".join([f"## Module `{module.__name__}`", index, *(format_entry(module, name) for name in names)])


def render_page() -> str:
    """Return the contents of docs/api.md."""
    sections = [
        format_module(voxwarp, voxwarp.__all__),
        format_module(voxwarp.nn, voxwarp.nn.__all__),
        format_module(voxwarp.nn.functional, _FUNCTIONAL_NAMES),
    ]
    return "\n\n".join([_INTRODUCTION, *sections]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
