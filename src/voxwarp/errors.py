"""The errors and warnings that the user can act on. Any other exception is a bug in voxwarp.

A message names a parameter by its Python keyword in backticks, with or without a value: `overwrite=True`,
`preset="fast"` or `model`. The command line prints the equivalent flag instead.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The groups are the keyword and its value. Backticks within a path do not match.
KEYWORD_PATTERN = re.compile(r"""(?<![\w/.])`([a-z][a-z_]*)(?:=["']?([^`"']*)["']?)?`(?![\w/])""")

_collected_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class InputError(ValueError):
    """An input cannot be used. The message is one line with the file, the cause and the remedy."""


class ArgumentError(InputError):
    """An argument has an invalid type, shape or value. The message names the parameter, and no file."""


class ResourceError(InputError):
    """The job needs more memory, disk space or devices than are available."""


class ExecutionError(InputError):
    """A valid job failed while it ran: a cluster or a worker died, or training diverged."""


class OutOfDomainError(InputError):
    """An image does not show the anatomy that a model was trained on."""


class MissingExtraError(InputError, ImportError):
    """A feature needs an optional dependency. The message names the extra that installs it."""


class InputWarning(UserWarning):
    """An input was repaired, or may give an unreliable result."""


def unquote_keywords(message: str) -> str:
    """Return `message` without the backticks around its keywords, for a report or a table."""
    return KEYWORD_PATTERN.sub(lambda match: match[0].strip("`"), message)


def warn(message: str) -> None:
    """Issue an `InputWarning`, or append `message` to the list of the enclosing `collect_warnings` block."""
    messages = _collected_warnings.get()
    if messages is None:
        warnings.warn(message, InputWarning, stacklevel=3)
    elif message not in messages:
        messages.append(message)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the block's warnings. `warnings.catch_warnings` would mix those of concurrent jobs."""
    messages: list[str] = []
    token = _collected_warnings.set(messages)
    try:
        yield messages
    finally:
        _collected_warnings.reset(token)


@contextmanager
def record_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the block's warnings, and also issue them to the caller when the block ends."""
    messages: list[str] = []
    try:
        with collect_warnings() as messages:
            yield messages
    finally:
        for message in messages:
            warn(message)
