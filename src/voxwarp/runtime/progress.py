"""Progress reporting, and the timing of stages."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

ProgressCallback = Callable[[str, float], None]  # Called with a stage's name and its completed fraction
AdvanceCallback = Callable[[float], None]  # Called with the completed fraction of the current stage

_MAX_RUNNING_FRACTION = 0.999  # A fraction of 1 marks the end of a stage, so only the timer reports it.


def ignore_event(*_: object) -> None:
    """Do nothing. It is the default of every callback."""


@dataclass
class StageTimer:
    """Reports the progress of named stages, and accumulates their wall-clock times in `seconds`."""

    progress: ProgressCallback = ignore_event
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def __call__(self, name: str) -> Iterator[AdvanceCallback]:
        """Time the block as the stage `name`, and yield the callback for its progress."""
        start_time = time.perf_counter()
        self.progress(name, 0)
        yield lambda fraction: self.progress(name, min(fraction, _MAX_RUNNING_FRACTION))
        self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start_time, 3)
        self.progress(name, 1)
