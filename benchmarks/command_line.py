"""The command-line options that all benchmark scripts share."""

import argparse
from pathlib import Path

from subjects import DataDirectory


def create_parser(description, dataset_names, peer_packages=None):
    """Return a parser with the shared options. It has `--peer-python` if the script names its `peer_packages`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=f"a directory with the data sets {', '.join(dataset_names)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--publish", action="store_true", help="also write the results into docs/")
    mode.add_argument(
        "--quick",
        action="store_true",
        help="check that the script works: run a minimal workload on the first subjects of each data set",
    )
    if peer_packages:
        parser.add_argument(
            "--peer-python", help=f"an interpreter with {peer_packages}; without it, only voxwarp is measured"
        )
    return parser


def parse_options(parser, arguments=None, keeps_peer_results=False):
    """Return the parsed options, with `data` as a `DataDirectory`.

    Publishing without the peers would erase their results from the docs, so it is rejected unless the script
    `keeps_peer_results`.
    """
    options = parser.parse_args(None if arguments is None else list(map(str, arguments)))
    if options.publish and "peer_python" in options and not options.peer_python and not keeps_peer_results:
        parser.error("--publish needs --peer-python, since the published tables include the peers")
    options.data = DataDirectory(options.data.resolve(), options.quick)
    return options
