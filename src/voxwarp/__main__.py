"""The entry point of `python -m voxwarp`."""

from voxwarp.cli import main

main()
