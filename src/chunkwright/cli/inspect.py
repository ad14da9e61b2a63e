"""Show a file's tree, how each array is stored and read, and the layouts that hurt."""

import argparse

from chunkwright.cli import source_options
from chunkwright.cli.output import show, tell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("locations", nargs="+", metavar="SRC", help=source_options.SOURCES)
    source_options.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.advice.inspection import inspect

    inspection = inspect(
        arguments.locations, source_options.flags(arguments), **source_options.options(arguments)
    )
    show(inspection, as_json=arguments.json)
    for why in inspection.damaged.values():
        tell(f"error: {why}")
    return 1 if inspection.damaged else 0
