"""The logging configuration of the command line. The library only emits records."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from voxwarp.cli.terminal import print_message

_PACKAGE_NAME = "voxwarp"


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print_message(prefix + record.getMessage())


class _PackageOnlyLogger(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        is_package_logger = self.name.partition(".")[0] == _PACKAGE_NAME
        return (is_package_logger or level >= logging.CRITICAL) and super().isEnabledFor(level)


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print the package's records of level INFO and above within the block."""
    logger = logging.getLogger(_PACKAGE_NAME)
    previous_level = logger.level
    handler = _TerminalHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def silence_other_loggers() -> None:
    """Discard other libraries' records below CRITICAL, for the rest of the process.

    Dask logs a traceback for each failure that a command reports in one line. Such libraries set their own levels and
    handlers when they are imported, which is later, and `logging.disable` would silence this package too.
    """
    logging.setLoggerClass(_PackageOnlyLogger)
    logging.getLogger().addHandler(logging.NullHandler())  # For the loggers that already exist
