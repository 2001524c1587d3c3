"""Callbacks on voxwarp's log messages, with which a test acts at a known point of a run."""

import logging
from contextlib import contextmanager


@contextmanager
def call_on_message(prefix, callback):
    """Call `callback()` for each message that starts with `prefix`. Its exceptions propagate into the logging code."""

    class CallbackHandler(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(prefix):
                callback()

    logger = logging.getLogger("voxwarp")
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := CallbackHandler())
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
