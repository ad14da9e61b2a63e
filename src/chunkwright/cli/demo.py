"""Plan, rechunk and verify a temporary copy of a file, and time a read before and after."""

import argparse

from chunkwright.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="default: a synthetic field")
    parser.add_argument("--scratch", metavar="DIR", help="where the temporary copy goes")


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.cli.demonstration import demonstrate
    from chunkwright.storage.locations import location_of

    location = None if arguments.file is None else location_of(arguments.file)
    show(demonstrate(location, scratch=arguments.scratch), as_json=arguments.json)
    return 0
