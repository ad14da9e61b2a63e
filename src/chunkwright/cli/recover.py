"""Finish or undo what a killed writer left in an HDF5 or netCDF-4 file or a Zarr store.

Opening a file does this unasked for Chunkwright's own writers, if it is opened for writing or lies
on a local disk. This command also removes an unfinished new output, and clears the status flag
that another program's killed writer left.
"""

import argparse
from dataclasses import asdict
from typing import Any

from chunkwright.cli import source_options
from chunkwright.cli.output import show
from chunkwright.model.frozen import frozen


@frozen
class _Report:
    file: str
    actions: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if not self.actions:
            return f"{self.file!r} needs no recovery."
        return "\n".join([f"Recovered {self.file!r}:", *(f"  {each}" for each in self.actions)])


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the file or store")
    parser.add_argument(
        "--force",
        action="store_true",
        help="clear another program's status flag even where there is no telling whether that "
        "program has ended, as on a network file system",
    )
    source_options.configure_storage(parser)


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.formats.opening import recover
    from chunkwright.storage.locations import location_of

    location = location_of(arguments.file, source_options.storage_options(arguments))
    actions = recover(location, force=arguments.force)
    show(_Report(location, actions), as_json=arguments.json)
    return 0
