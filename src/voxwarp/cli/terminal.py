"""Terminal output: results go to standard output, and messages and progress to standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from voxwarp.cli.keywords import translate_keywords
from voxwarp.runtime.progress import ProgressCallback, ignore_event

EXIT_INVALID_INPUT = 1
EXIT_INVALID_USAGE = 2
EXIT_FAILED_REGISTRATION = 3

_LABEL_WIDTH = 12


def print_field(label: str, value: object) -> None:
    """Print one line of a command's result, with `value` in the second column."""
    print(f"{label:<{_LABEL_WIDTH}}{value}")


def print_message(message: str) -> None:
    """Print one line, with keywords translated to flags, and with control characters in file names escaped."""
    characters = (
        character if character.isprintable() else repr(character)[1:-1] for character in translate_keywords(message)
    )
    print("".join(characters), file=sys.stderr, flush=True)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Print a warning on one line. It has the signature of `warnings.showwarning`."""
    print_message(f"warning: {message}")


@contextmanager
def show_resume_hint(overwrite: bool) -> Iterator[None]:
    """If Ctrl-C or SIGTERM interrupts the block, print how to resume. Use it only around work that resumes."""
    try:
        yield
    except KeyboardInterrupt:
        print_message(f"Interrupted. To resume, repeat the command{' without --overwrite' if overwrite else ''}.")
        raise


@contextmanager
def display_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that prints each finished stage and, on a terminal, shows a bar for the running one."""
    from voxwarp.kernels.cpu.jit import is_first_run

    start_times: dict[str, float] = {}
    will_compile_kernels = is_first_run()
    with _display_bars() if sys.stderr.isatty() else nullcontext(ignore_event) as update_bar:

        def update_stage(stage: str, fraction: float) -> None:
            start_times.setdefault(stage, time.perf_counter())
            update_bar(stage, fraction)
            if fraction < 1:
                return
            print_message(f"  {stage:<11}{time.perf_counter() - start_times.pop(stage):6.2f} s")
            if stage == "read" and will_compile_kernels:
                print_message("  The first run is slower, because it compiles the kernels. Later runs reuse them.")

        yield update_stage


@contextmanager
def _display_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that shows a bar for each running stage."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

    columns = (TextColumn("  {task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:

        def update_bar(stage: str, fraction: float) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=1)
            bars.update(tasks[stage], completed=fraction)
            if fraction >= 1:
                bars.remove_task(tasks.pop(stage))

        yield update_bar
