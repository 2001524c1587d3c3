"""The command line prints the package's log records, and no others."""

import logging
import subprocess
import sys

import pytest

from voxwarp.cli.log_records import print_log_records

LOGGER = logging.getLogger("voxwarp.example")


@pytest.mark.parametrize(
    ("level", "expected"),
    [(logging.DEBUG, ""), (logging.INFO, "Pass --fill 0.\n"), (logging.WARNING, "warning: Pass --fill 0.\n")],
)
def test_record_is_printed_according_to_its_level(capsys, level, expected):
    with print_log_records():
        LOGGER.log(level, "Pass `fill=%d`.", 0)
    assert capsys.readouterr() == ("", expected)


def test_logger_is_restored_after_the_block():
    package_logger = logging.getLogger("voxwarp")
    expected = package_logger.level, list(package_logger.handlers)
    with print_log_records():
        pass
    assert (package_logger.level, package_logger.handlers) == expected


def test_main_hides_dask_tracebacks_but_not_package_records():
    script = (
        "import logging, voxwarp.cli as cli\n"
        "@cli.app.command()\n"
        "def emit():\n"
        "    import distributed\n"
        "    logging.getLogger('distributed.scheduler').error('hidden', exc_info=ValueError())\n"
        "    logging.getLogger('voxwarp.example').info('shown')\n"
        "cli.main()"
    )
    process = subprocess.run([sys.executable, "-c", script, "emit"], capture_output=True, text=True, check=True)
    assert process.stderr == "shown\n"
