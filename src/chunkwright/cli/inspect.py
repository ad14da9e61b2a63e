"""Show a file's tree, how each array is stored and read, and the layouts that hurt."""

import argparse

from chunkwright.cli.output import show, tell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an HDF5 or netCDF file, or a Zarr store")
    parser.add_argument(
        "--follow-links", action="store_true", help="show what lies in linked files too"
    )


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.advice.inspection import inspect

    inspection = inspect(arguments.file, follow_links=arguments.follow_links)
    show(inspection, as_json=arguments.json)
    for why in inspection.damaged.values():
        tell(f"error: {why}")
    return 1 if inspection.damaged else 0
