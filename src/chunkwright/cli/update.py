"""Add new steps to an archive in place, as one commit. Steps that it has already are skipped.

For example: chunkwright update cube.zarr today.nc --dim time
"""

import argparse

from chunkwright.cli import source_options
from chunkwright.cli.output import show

_AS_GIVEN = ("verify", "dry_run", "memory", "threads", "scratch", "executor", "progress")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("archive", metavar="ARCHIVE", help="a netCDF-4 or HDF5 file, or a Zarr store or its URL")
    add("locations", nargs="+", metavar="SRC", help=f"the new data: {source_options.SOURCES}")
    add("--dim", default="time", help="the dimension that grows, or its coordinate (default: time)")
    source_options.configure(parser)
    source_options.configure_limits(parser, "start rounding (a rounded archive needs neither)")

    add = parser.add_argument_group("the run").add_argument
    add("--dry-run", action="store_true", help="make every check, and write nothing")
    add("--verify", action="store_true", help="read the new steps back before the commit")
    add("--memory", metavar="SIZE", help="for the whole process (default: half of what is free)")
    add("--threads", type=int, metavar="N", help="default: one for each core, up to 16")
    add("--scratch", metavar="DIR", help="for two passes (default: the folder of ARCHIVE)")
    add("--scheduler", dest="executor", metavar="URL", help="encode on this Dask cluster")
    add("--resume", action="store_true", help="not needed: any rerun finishes a killed update")
    add("--no-progress", dest="progress", action="store_false", help="show no progress bar")


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.updating import update

    request = update.update_request(
        arguments.archive,
        arguments.locations,
        source_options.options(arguments, [arguments.archive]),
        whole_process=True,
        **{name: getattr(arguments, name) for name in _AS_GIVEN},
    )
    dim = int(arguments.dim) if arguments.dim.isdecimal() else arguments.dim
    show(update.run(request, dim), as_json=arguments.json)
    return 0
