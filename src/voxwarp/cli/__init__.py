"""The command line, which parses arguments, calls the public API and prints the results.

Each command imports the library only when it runs, so that `--help` is fast.
"""

import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from voxwarp import __version__
from voxwarp.cli import apply, demo, measure, motion, register, segment, study, train
from voxwarp.cli.log_records import print_log_records, silence_other_loggers
from voxwarp.cli.terminal import EXIT_INVALID_INPUT, EXIT_INVALID_USAGE, print_message, show_warning
from voxwarp.errors import InputError, InputWarning

_EXIT_SIGNAL_OFFSET = 128  # By shell convention, the exit status is this plus the signal number.
_GC_THRESHOLD = 200_000  # Imports allocate many objects and no garbage, so frequent collections only cost time.

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # Rendering the help with Rich takes longer than the rest of the start-up.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _expand_user(value: Any) -> Any:
    """Expand ~ in the paths in an argument's value. Shells leave it unexpanded in `--output=~/name`."""
    if isinstance(value, list | tuple):
        return type(value)(map(_expand_user, value))
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # noqa: PTH111


def _import_nibabel() -> None:
    """Import nibabel without pydicom, which it would import at a cost of 0.15 s for an extension that is not used."""
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        try:
            import nibabel
        finally:
            del sys.modules["pydicom"]


def _add_command(name: str, command: Callable[..., None]) -> None:
    @wraps(command)
    def run_command(**arguments: Any) -> None:
        _import_nibabel()
        command(**{keyword: _expand_user(value) for keyword, value in arguments.items()})

    app.command(name)(run_command)


_add_command("register", register.run_register)
_add_command("motion", motion.run_motion)
_add_command("apply", apply.run_apply)
_add_command("convert", apply.run_convert)
_add_command("jacobian", measure.run_jacobian)
_add_command("evaluate", measure.run_evaluate)
_add_command("batch", study.run_batch)
_add_command("template", study.run_template)
_add_command("segment", segment.run_segment)
_add_command("train", train.run_train)
_add_command("demo", demo.run_demo)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Register medical images."""
    if version or context.invoked_subcommand is None:
        print(f"voxwarp {__version__}" if version else context.get_help())
        raise typer.Exit


def run(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status."""
    with warnings.catch_warnings(action="default", category=InputWarning), print_log_records():
        warnings.showwarning = show_warning
        try:
            return app(arguments, prog_name="voxwarp", standalone_mode=False) or 0
        except InputError as error:
            print_message(f"error: {error}")
        except OSError as error:  # Such as a name that is too long, or an unreadable directory
            print_message(
                f"error: {error.filename or 'the system'}: {error.strerror or error}. "
                "Check the path and its permissions."
            )
        except MemoryError:
            print_message("error: out of memory. Close other programs, crop the images, or use --preset fast.")
        except typer.TyperException as error:
            print_message(f"error: {' '.join(error.format_message().split())} See --help.")
            return EXIT_INVALID_USAGE
    return EXIT_INVALID_INPUT


def main() -> None:
    """Configure this process for the command line, run the command in `sys.argv`, and exit with its status."""
    received_signals: list[int] = []

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        """Unwind as for Ctrl-C, so that staging directories and locks are removed."""
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    _set_environment_defaults()
    silence_other_loggers()
    signal.signal(signal.SIGTERM, raise_interrupt)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(_GC_THRESHOLD)
    status = run()
    gc.freeze()  # Otherwise the interpreter traverses every object again at exit.
    sys.exit(_EXIT_SIGNAL_OFFSET + received_signals[0] if received_signals else status)


def _set_environment_defaults() -> None:
    # Idle OpenBLAS threads busy-wait, and the only matrices are 4×4.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Idle OpenMP threads of torch busy-wait for milliseconds, which takes CPU time from the Numba kernels.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # loky starts its resource trackers with `python -c`, which would import modules from the working directory.
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    if sys.platform == "linux":  # Transparent huge pages, which NumPy uses too, make a new tensor much faster to fill.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
